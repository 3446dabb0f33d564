//! The cache of checkpoints that have been converted to GGUF.
//!
//! Each source folder has one folder in the cache. The file in it is named after the recipe and the size and
//! modification time of every source file, so a changed source is converted again, and the stale conversion is then
//! removed.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use aws_lc_rs::digest::{SHA256, digest};

use crate::download::hex;
use crate::{Error, Result, cache, listing};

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
        // This covers every file that could matter, since converting again is better than a stale model. GGUF files are
        // left out, because people write their conversions beside the source.
        for file in listing::walk(&source)?.iter().filter(|file| could_matter(file)) {
            let path = source.join(file);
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

    /// Keeps other processes from making the file too, until the result is dropped.
    pub fn lock(&self) -> Result<File> {
        cache::lock(&self.folder.join("lock"), &format!("converting {}", self.name))
    }

    /// Removes the conversions of earlier states of the source. A process that has one open is not disturbed.
    pub fn remove_stale(&self) {
        let files = fs::read_dir(&self.folder).into_iter().flatten().flatten().map(|entry| entry.path());
        for stale in files.filter(|file| *file != self.path && file.extension().is_some_and(|end| end == "gguf")) {
            let _ = fs::remove_file(stale);
        }
    }
}

/// The name of the repository or the folder that a checkpoint is in.
pub fn model_name(folder: &Path) -> String {
    identify(&folder.canonicalize().unwrap_or_else(|_| folder.to_owned())).1
}

fn could_matter(file: &str) -> bool {
    [".safetensors", ".json", ".jinja", ".model"].iter().any(|suffix| file.ends_with(suffix))
}

/// The folder that stands for a source, and its name. All the snapshots of a repository are one source.
fn identify(source: &Path) -> (&Path, String) {
    let name = |folder: &Path| folder.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let repo = source.parent().filter(|parent| parent.ends_with("snapshots")).and_then(Path::parent);
    match repo.filter(|repo| name(repo).starts_with("models--")) {
        Some(repo) => (repo, name(repo).rsplit("--").next().unwrap_or_default().to_owned()),
        None => (source, name(source).chars().take(50).collect()),
    }
}

fn fingerprint(bytes: &[u8]) -> String {
    hex(&digest(&SHA256, bytes).as_ref()[..8])
}
