//! One repository's part of the cache, laid out as `huggingface_hub` lays it out:
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH               the contents
//!                     snapshots/COMMIT/PATH    a link to a blob
//!                     trees/COMMIT.json        every file that the commit has, fetched or not
//!                     refs/main                the commit in use
//! .locks/models--OWNER--NAME/HASH.lock
//! ```

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use packwise_gguf::StagedFile;

use crate::choice::choose;
use crate::listing::{self, Listing};
use crate::name::Repo;
use crate::{Error, Located, Result, note};

pub(crate) struct RepoCache {
    folder: PathBuf,
    locks: PathBuf,
}

impl RepoCache {
    pub(crate) fn new(root: &Path, repo: Repo) -> Self {
        Self { folder: root.join(repo.folder()), locks: root.join(".locks").join(repo.folder()) }
    }

    pub(crate) fn snapshot(&self, commit: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit)
    }

    pub(crate) fn blob(&self, hash: &str) -> PathBuf {
        self.folder.join("blobs").join(hash)
    }

    fn tree(&self, commit: &str) -> PathBuf {
        self.folder.join("trees").join(format!("{commit}.json"))
    }

    pub(crate) fn lock_blob(&self, hash: &str, file: &str) -> Result<File> {
        lock(&self.locks.join(format!("{hash}.lock")), &format!("downloading {file}"))
    }

    fn current_commit(&self) -> Option<String> {
        let commit = fs::read_to_string(self.folder.join("refs/main")).ok()?;
        Some(commit.trim().to_owned()).filter(|commit| listing::is_hex(commit, 40))
    }

    /// The model, if the repository's full listing is cached and so are the files that `selector` picks from it.
    pub(crate) fn current(&self, selector: Option<&str>) -> Option<Located> {
        let commit = self.current_commit()?;
        let paths = listing::cached_paths(&serde_json::from_slice(&fs::read(self.tree(&commit)).ok()?).ok()?)?;
        let (choice, snapshot) = (choose("", &paths, selector).ok()?, self.snapshot(&commit));
        choice.files().iter().all(|file| snapshot.join(file).is_file()).then(|| choice.under(&snapshot))
    }

    /// The model, chosen from whatever has been downloaded: at the commit in use, or else the latest that has it.
    pub(crate) fn find_downloaded(&self, selector: Option<&str>) -> Option<Located> {
        let entries = fs::read_dir(self.folder.join("snapshots")).ok()?;
        let mut snapshots: Vec<PathBuf> = entries.filter_map(|entry| Some(entry.ok()?.path())).collect();
        snapshots.sort_by_cached_key(|snapshot| snapshot.metadata().and_then(|info| info.modified()).ok());
        snapshots.extend(self.current_commit().map(|commit| self.snapshot(&commit)));
        let look =
            |snapshot: &PathBuf| Some(choose("", &listing::walk(snapshot).ok()?, selector).ok()?.under(snapshot));
        snapshots.iter().rev().find_map(look)
    }

    pub(crate) fn make_current(&self, listing: &Listing) -> Result<()> {
        // A shared cache may be read-only, so a failure to save the listing is ignored.
        let tree = self.tree(&listing.commit);
        if !tree.exists() {
            let _ = save(&tree, &listing.to_cached().to_string());
        }
        if self.current_commit().as_ref() == Some(&listing.commit) {
            return Ok(());
        }
        save(&self.folder.join("refs/main"), &listing.commit)
    }

    /// Links a blob into a snapshot, under the name `path`.
    pub(crate) fn link(&self, hash: &str, commit: &str, path: &str) -> Result<()> {
        let link = self.snapshot(commit).join(path);
        make_parent(&link)?;
        if link.symlink_metadata().is_ok() {
            fs::remove_file(&link).map_err(Error::io("replace", &link))?;
        }
        let relative = Path::new(&"../".repeat(path.split('/').count() + 1)).join("blobs").join(hash);
        // Where links cannot be made, the snapshot holds the file itself.
        symlink(&relative, &link).or_else(|_| fs::rename(self.blob(hash), &link)).map_err(Error::io("create", &link))
    }
}

#[cfg(unix)]
fn symlink(target: &Path, link: &Path) -> io::Result<()> {
    std::os::unix::fs::symlink(target, link)
}

#[cfg(not(unix))]
fn symlink(_target: &Path, _link: &Path) -> io::Result<()> {
    Err(io::ErrorKind::Unsupported.into())
}

pub(crate) fn make_parent(path: &Path) -> Result<()> {
    path.parent().map_or(Ok(()), |folder| fs::create_dir_all(folder).map_err(Error::io("create", folder)))
}

fn save(path: &Path, text: &str) -> Result<()> {
    make_parent(path)?;
    let mut file = StagedFile::create(path)?;
    file.write_all(text.as_bytes()).map_err(Error::io("write", path))?;
    Ok(file.commit()?)
}

/// Holds the lock until the file is dropped or the process ends.
pub(crate) fn lock(path: &Path, activity: &str) -> Result<File> {
    make_parent(path)?;
    let file = File::options().create(true).append(true).open(path).map_err(Error::io("create", path))?;
    // Some network file systems cannot lock. Work is then repeated, but hashes and renames still guard the result.
    if let Err(TryLockError::WouldBlock) = file.try_lock() {
        note(format_args!("waiting for another process that is {activity}"));
        file.lock().map_err(Error::io("lock", path))?;
    }
    Ok(file)
}
