//! The files of a repository at one commit, or of a folder.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};

use crate::{Error, Result};

/// Paths, hashes and the commit come from a server and end up in local paths, so each is checked on the way in.
pub(crate) struct Listing {
    pub(crate) commit: String,
    pub(crate) files: BTreeMap<String, Entry>,
}

pub(crate) struct Entry {
    pub(crate) size: u64,
    git_id: String,
    /// Present for Git LFS files.
    sha256: Option<String>,
}

impl Entry {
    /// The hash that names the file in the cache: 64 digits of SHA-256, or 40 of Git's SHA-1.
    ///
    /// The Hub masks it in a gated repository that the caller may not read.
    pub(crate) fn hash(&self) -> Option<&str> {
        match &self.sha256 {
            Some(hash) => is_hex(hash, 64).then_some(hash),
            None => is_hex(&self.git_id, 40).then_some(&self.git_id),
        }
    }
}

pub(crate) fn is_hex(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

/// A full commit hash: SHA-1, or SHA-256.
pub(crate) fn is_commit(text: &str) -> bool {
    is_hex(text, 40) || is_hex(text, 64)
}

pub(crate) fn is_plain_path(path: &str) -> bool {
    path.split('/').all(|part| !matches!(part, "" | "." | "..") && !part.contains(['\\', ':']))
        && !path.contains(char::is_control)
}

impl Listing {
    pub(crate) fn paths(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    /// Adds one page of the Hub's `tree` route. A path that would leave the snapshot's folder is left out.
    pub(crate) fn add_page(&mut self, page: &Value) -> Option<()> {
        for item in page.as_array()?.iter().filter(|item| item["type"] == "file") {
            let path = item["path"].as_str()?;
            let entry = Entry {
                size: item["size"].as_u64()?,
                git_id: item["oid"].as_str()?.to_owned(),
                sha256: item["lfs"]["oid"].as_str().map(str::to_owned),
            };
            if is_plain_path(path) {
                self.files.insert(path.to_owned(), entry);
            }
        }
        Some(())
    }

    /// The form in which `huggingface_hub` caches a listing.
    pub(crate) fn to_cached(&self) -> Value {
        let describe = |Entry { size, git_id, sha256 }: &Entry| match sha256 {
            Some(hash) => json!({"size": size, "blob_id": git_id, "lfs_sha256": hash, "lfs_size": size}),
            None => json!({"size": size, "blob_id": git_id}),
        };
        let files: Value = self.files.iter().map(|(path, entry)| (path.as_str(), describe(entry))).collect();
        json!({"format_version": 1, "files": files})
    }
}

/// The paths in a cached listing.
pub(crate) fn cached_paths(cached: &Value) -> Option<Vec<String>> {
    let files = cached["files"].as_object().filter(|_| cached["format_version"] == 1)?;
    Some(files.keys().filter(|path| is_plain_path(path)).cloned().collect())
}

/// The names and paths of what a folder holds, in order; none if it cannot be read.
pub(crate) fn entries(folder: &Path) -> Vec<(String, PathBuf)> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let mut named: Vec<_> =
        entries.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path()))).collect();
    named.sort();
    named
}

/// The files in a folder and in the folders directly inside it, except hidden ones.
pub(crate) fn walk(folder: &Path) -> Result<Vec<String>> {
    let names = |folder: &Path| -> Result<Vec<String>> {
        let entries = fs::read_dir(folder).map_err(Error::io("list", folder))?;
        let names = entries.filter_map(|entry| entry.ok()?.file_name().into_string().ok());
        Ok(names.filter(|name| !name.starts_with('.')).collect())
    };
    let mut files = Vec::new();
    for name in names(folder)? {
        match folder.join(&name) {
            inner if inner.is_dir() => {
                files.extend(names(&inner).unwrap_or_default().iter().map(|file| format!("{name}/{file}")));
            }
            _ => files.push(name),
        }
    }
    files.retain(|file| folder.join(file).is_file());
    files.sort();
    Ok(files)
}
