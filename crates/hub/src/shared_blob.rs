//! The store in which `huggingface_hub` keeps one copy of a file that several repositories may have.
//!
//! A repository's blob is then a link to `blobs/XX/HASH` in the cache's root, and `HASH.refs` lists all such links.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use crate::removal::remove;
use crate::{Lock, Result};

pub(crate) struct SharedBlob {
    root: PathBuf,
    path: PathBuf,
}

impl SharedBlob {
    /// The entry of the store that a repository's blob links to.
    pub(crate) fn behind(root: &Path, blob: &Path) -> Option<Self> {
        let (path, store) = (blob.canonicalize().ok()?, root.join("blobs").canonicalize().ok()?);
        let is_in_store = path.parent()?.parent()? == store && store.join(".huggingface-shared-blobs").is_file();
        is_in_store.then(|| Self { root: root.to_owned(), path })
    }

    /// Without a readable list of its links, it counts as used.
    pub(crate) fn is_unused_without(&self, going: &BTreeSet<PathBuf>) -> bool {
        let still_links = |link: PathBuf| {
            !going.contains(&link)
                && match link.canonicalize() {
                    Ok(target) => target == self.path,
                    Err(cause) => cause.kind() != std::io::ErrorKind::NotFound,
                }
        };
        let links = fs::read_to_string(self.path.with_added_extension("refs"));
        links.is_ok_and(|links| !links.lines().map(|link| self.root.join(link)).any(still_links))
    }

    pub(crate) fn remove_if_unused(&self) -> Result<()> {
        let _lock = Lock::take(&self.path.with_added_extension("lock"), "linking a shared file")?;
        if self.is_unused_without(&BTreeSet::new()) {
            remove(&self.path)?;
            remove(&self.path.with_added_extension("refs"))?;
        }
        Ok(())
    }
}
