//! What one repository has on disk, whichever program downloaded it. See [`crate::cache`] for the layout.

use std::fs;
use std::path::{Path, PathBuf};

use crate::cache::{self, RepoCache};
use crate::listing::{entries, is_hex};
use crate::name::{MAIN, Repo, is_repo_id};

pub(crate) struct CachedRepo {
    /// `owner/name`
    pub(crate) id: String,
    pub(crate) folder: PathBuf,
    /// That of the main branch is first, then those of other refs.
    pub(crate) snapshots: Vec<Snapshot>,
}

pub(crate) struct Snapshot {
    pub(crate) commit: String,
    pub(crate) folder: PathBuf,
    /// The branches and tags at this commit, `main` first.
    pub(crate) refs: Vec<String>,
    /// What is in the folder, at any depth, broken links included.
    pub(crate) files: Vec<String>,
    /// Every file of the commit, if its listing is cached.
    pub(crate) listed: Option<Vec<String>>,
}

impl CachedRepo {
    pub(crate) fn all(root: &Path) -> Vec<Self> {
        let id = |name: &str| Some(name.strip_prefix("models--")?.replace("--", "/")).filter(|id| is_repo_id(id));
        entries(root).into_iter().filter_map(|(name, _)| Some(Self::read(root, &id(&name)?))).collect()
    }

    pub(crate) fn read(root: &Path, id: &str) -> Self {
        let folder = root.join(Repo { id, revision: MAIN }.folder());
        let all_refs = cache::refs(&folder);
        let read = |(commit, folder): (String, PathBuf)| {
            let at_commit = all_refs.iter().filter(|(_, target)| *target == commit);
            let mut refs: Vec<String> = at_commit.map(|(name, _)| name.to_string_lossy().replace('\\', "/")).collect();
            refs.sort_by_key(|name| name != MAIN);
            let listed = RepoCache::new(root, Repo { id, revision: &commit }).listed();
            Snapshot { files: files_under(&folder), commit, folder, refs, listed }
        };
        let folders = entries(&folder.join("snapshots")).into_iter().filter(|(_, path)| is_real_folder(path));
        let mut snapshots: Vec<Snapshot> = folders.map(read).collect();
        snapshots.sort_by_key(|snapshot| (snapshot.revision() != MAIN, snapshot.refs.is_empty()));
        Self { id: id.into(), folder, snapshots }
    }

    /// Every blob, unfinished downloads included.
    pub(crate) fn blobs(&self) -> Vec<PathBuf> {
        let is_blob = |name: &str| name.split('.').next().is_some_and(|hash| is_hex(hash, 40) || is_hex(hash, 64));
        entries(&self.folder.join("blobs"))
            .into_iter()
            .filter(|(name, _)| is_blob(name))
            .map(|(_, path)| path)
            .collect()
    }
}

impl Snapshot {
    /// What to write after `@` to name it.
    pub(crate) fn revision(&self) -> &str {
        self.refs.first().unwrap_or(&self.commit)
    }

    /// The files that can be read.
    pub(crate) fn present(&self) -> Vec<String> {
        self.files.iter().filter(|file| self.folder.join(file).is_file()).cloned().collect()
    }
}

pub(crate) fn is_real_folder(path: &Path) -> bool {
    fs::symlink_metadata(path).is_ok_and(|info| info.is_dir())
}

/// Relative paths with `/` between their parts. Links are not followed.
pub(crate) fn files_under(folder: &Path) -> Vec<String> {
    let expand = |(name, path): (String, PathBuf)| match is_real_folder(&path) {
        true => files_under(&path).iter().map(|file| format!("{name}/{file}")).collect(),
        false => vec![name],
    };
    entries(folder).into_iter().flat_map(expand).collect()
}
