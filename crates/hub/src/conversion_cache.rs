//! The cache of checkpoints that have been converted to GGUF.
//!
//! Each source folder has one folder in the cache. The file in it is named after the recipe and the size and
//! modification time of every source file, so a changed source is converted again, and the stale conversion is then
//! removed.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use aws_lc_rs::digest::{SHA256, digest};

use crate::download::hex;
use crate::name::MAIN;
use crate::{Error, Lock, Result, cache, listing};

/// The cache entry for a GGUF file converted from a checkpoint.
#[derive(Debug)]
pub struct CachedConversion {
    folder: PathBuf,
    path: PathBuf,
    name: String,
}

impl CachedConversion {
    pub(crate) fn new(assets: &Path, source: &Path, recipe: &str) -> Result<Self> {
        let source = source.canonicalize().map_err(Error::io("open", source))?;
        let mut state = recipe.to_owned();
        for file in relevant_files(&source)? {
            let path = source.join(&file);
            let info = path.metadata().map_err(Error::io("read", &path))?;
            let changed = info.modified().ok().and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            state += &format!("\n{file} {} {changed:?}", info.len());
        }
        let (identity, name) = identify(&source);
        let place = format!("{name}-{}", fingerprint(identity.as_os_str().as_encoded_bytes()));
        let folder = assets.join("packwise/converted").join(place);
        Ok(Self { path: folder.join(format!("{}.gguf", fingerprint(state.as_bytes()))), folder, name })
    }

    /// The file. If it exists, it is complete and up to date.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The projector file that goes with it, which is made only when it is needed.
    pub fn projector_path(&self) -> PathBuf {
        self.folder.join(format!("mmproj-{}", self.path.file_name().unwrap_or_default().display()))
    }

    /// Keeps other processes from making the file too, until the result is dropped.
    pub fn lock(&self) -> Result<Lock> {
        Lock::take(&self.folder.join("lock"), &format!("converting {}", self.name))
    }

    /// Removes the conversions of earlier states of the source. A process that has one open is not disturbed.
    pub fn remove_stale(&self) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        let current = [self.path.clone(), self.projector_path()];
        for stale in files.filter(|file| !current.contains(file) && file.extension().is_some_and(|end| end == "gguf")) {
            let _ = fs::remove_file(stale);
        }
    }
}

/// The name of the repository or the folder that a checkpoint is in.
pub fn model_name(folder: &Path) -> String {
    identify(&folder.canonicalize().unwrap_or_else(|_| folder.to_owned())).1
}

/// Every file that reading the checkpoint or adapter in `folder` may depend on, relative to it.
///
/// GGUF files are left out, because people write their conversions beside the source.
pub fn relevant_files(folder: &Path) -> Result<Vec<String>> {
    let could_matter =
        |file: &String| [".safetensors", ".json", ".jinja", ".model"].iter().any(|end| file.ends_with(end));
    Ok(listing::walk(folder)?.into_iter().filter(could_matter).collect())
}

/// The path that stands for a source, and its name. All the snapshots of one branch of a repository are one source.
fn identify(source: &Path) -> (PathBuf, String) {
    let name = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let repo = source.parent().filter(|parent| parent.ends_with("snapshots")).and_then(Path::parent);
    let Some(repo) = repo.filter(|repo| name(repo).starts_with("models--")) else {
        return (source.to_owned(), name(source).chars().take(50).collect());
    };
    let refs = cache::refs(repo).into_iter().filter(|(_, commit)| source.ends_with(commit));
    let identity = match refs.map(|(branch, _)| branch).min_by_key(|branch| branch != Path::new(MAIN)) {
        Some(branch) if branch == Path::new(MAIN) => repo.to_owned(),
        Some(branch) => repo.join("refs").join(branch),
        None => source.to_owned(),
    };
    (identity, name(repo).rsplit("--").next().unwrap_or_default().to_owned())
}

fn fingerprint(bytes: &[u8]) -> String {
    hex(&digest(&SHA256, bytes).as_ref()[..8])
}
