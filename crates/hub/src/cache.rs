//! One repository's part of the cache, laid out as `huggingface_hub` lays it out:
//!
//! ```text
//! models--OWNER--NAME/blobs/HASH               the contents
//!                     snapshots/COMMIT/PATH    a link to a blob
//!                     trees/COMMIT.json        every file that the commit has, fetched or not
//!                     refs/REVISION            the commit in use for a branch, a tag or `refs/pr/1`
//! .locks/models--OWNER--NAME/HASH.lock
//! ```

use std::fs;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use packwise_gguf::StagedFile;

use crate::cached_repo::is_real_folder;
use crate::choice::Chooser;
use crate::listing::{self, Listing};
use crate::name::{MAIN, Repo};
use crate::{Error, Located, Lock, Result};

pub(crate) struct RepoCache<'a> {
    folder: PathBuf,
    locks: PathBuf,
    revision: &'a str,
}

impl<'a> RepoCache<'a> {
    pub(crate) fn new(root: &Path, repo: Repo<'a>) -> Self {
        Self {
            folder: root.join(repo.folder()),
            locks: root.join(".locks").join(repo.folder()),
            revision: repo.revision,
        }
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

    pub(crate) fn lock_blob(&self, hash: &str, file: &str) -> Result<Lock> {
        Lock::take(&self.locks.join(format!("{hash}.lock")), &format!("downloading {file}"))
    }

    fn current_commit(&self) -> Option<String> {
        if listing::is_commit(self.revision) { Some(self.revision.to_owned()) } else { read_ref(&self.ref_path()) }
    }

    fn ref_path(&self) -> PathBuf {
        self.folder.join("refs").join(self.revision)
    }

    /// Every file of the commit in use, if its listing is cached.
    pub(crate) fn listed(&self) -> Option<Vec<String>> {
        listing::cached_paths(&serde_json::from_slice(&fs::read(self.tree(&self.current_commit()?)).ok()?).ok()?)
    }

    /// The model, if the repository's full listing is cached and so are the files that `choose` picks from it.
    pub(crate) fn current(&self, choose: Chooser) -> Option<Located> {
        let (commit, paths) = (self.current_commit()?, self.listed()?);
        let (choice, snapshot) = (choose("", &paths).ok()?, self.snapshot(&commit));
        choice.files().iter().all(|file| snapshot.join(file).is_file()).then(|| choice.under(&snapshot))
    }

    /// The model, chosen from whatever has been downloaded of the commit in use, or else of an earlier main branch.
    pub(crate) fn find_downloaded(&self, choose: Chooser) -> Option<Located> {
        let current = self.snapshot(&self.current_commit()?);
        let mut snapshots = Vec::new();
        // A snapshot does not say which branch it came from, and another branch may hold another model.
        if self.revision == MAIN && refs(&self.folder).len() == 1 {
            let entries = fs::read_dir(self.folder.join("snapshots")).ok()?;
            snapshots.extend(entries.filter_map(|entry| Some(entry.ok()?.path())));
            snapshots.sort_by_cached_key(|snapshot| snapshot.metadata().and_then(|info| info.modified()).ok());
        }
        snapshots.push(current);
        let look = |snapshot: &PathBuf| Some(choose("", &listing::walk(snapshot).ok()?).ok()?.under(snapshot));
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
        save(&self.ref_path(), &listing.commit)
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

fn read_ref(path: &Path) -> Option<String> {
    Some(fs::read_to_string(path).ok()?.trim().to_owned()).filter(|commit| listing::is_commit(commit))
}

/// Every cached ref of the repository in `folder`, with its commit, in the order of their names.
pub(crate) fn refs(folder: &Path) -> Vec<(PathBuf, String)> {
    let root = folder.join("refs");
    let (mut refs, mut folders) = (Vec::new(), vec![PathBuf::new()]);
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(root.join(&folder)).into_iter().flatten().flatten() {
            let name = folder.join(entry.file_name());
            match entry.file_type().is_ok_and(|kind| kind.is_dir()) {
                true => folders.push(name),
                false => refs.extend(read_ref(&entry.path()).map(|commit| (name, commit))),
            }
        }
    }
    refs.sort();
    refs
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

/// Deletes `folder` and the folders in it, as far as they hold no file.
pub(crate) fn remove_empty_folders(folder: &Path) {
    for (_, inner) in listing::entries(folder).iter().filter(|(_, inner)| is_real_folder(inner)) {
        remove_empty_folders(inner);
    }
    let _ = fs::remove_dir(folder);
}

pub(crate) fn save(path: &Path, text: &str) -> Result<()> {
    make_parent(path)?;
    let mut file = StagedFile::create(path)?;
    file.write_all(text.as_bytes()).map_err(Error::io("write", path))?;
    Ok(file.commit()?)
}
