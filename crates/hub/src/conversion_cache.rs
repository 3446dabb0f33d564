//! The cache of checkpoints that have been converted to GGUF.
//!
//! Each source folder has one folder in the cache. The file in it is named after the recipe and the size and
//! modification time of every source file, so a changed source is converted again, and the stale conversion is then
//! removed. Conversions to other types than Q8_0 are each in a folder inside that one, named for the type.

use std::fs;
use std::path::{Path, PathBuf};
use std::time::UNIX_EPOCH;

use aws_lc_rs::digest::{SHA256, digest};

use crate::cache::{self, remove_empty_folders};
use crate::cached_repo::{CachedRepo, files_under};
use crate::choice::base_name;
use crate::download::hex;
use crate::name::MAIN;
use crate::resolve::with_tag;
use crate::{Error, Lock, Result, listing};

/// The type that a checkpoint is converted to unless its name gives another, and that its projector always has.
pub(crate) const DEFAULT_TYPE: &str = "Q8_0";
const ROOT: &str = "packwise/converted";
const LOCK: &str = "lock";
/// The file that holds the path of a source that is not a repository.
const SOURCE: &str = "source";

/// The cache entry for a GGUF file converted from a checkpoint.
#[derive(Debug)]
pub struct CachedConversion {
    folder: PathBuf,
    path: PathBuf,
    projector: PathBuf,
    name: String,
    /// The checkpoint's folder, unless it is a snapshot.
    local_source: Option<PathBuf>,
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
        let folder = assets.join(ROOT).join(folder_name(&name, &identity));
        let file = format!("{}.gguf", fingerprint(state.as_bytes()));
        let local_source = repo_of(&source).is_none().then_some(source);
        Ok(Self {
            path: folder.join(&file),
            projector: folder.join(format!("mmproj-{file}")),
            folder,
            name,
            local_source,
        })
    }

    /// The entry for the same source in another type. It shares this one's projector.
    pub(crate) fn in_type(self, kind: &str) -> Self {
        Self { path: self.folder.join(kind).join(self.path.file_name().unwrap_or_default()), ..self }
    }

    /// The file. If it exists, it is complete and up to date.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The projector file that goes with it, which is made only when it is needed.
    pub fn projector_path(&self) -> PathBuf {
        self.projector.clone()
    }

    /// Keeps other processes from making the file too, until the result is dropped.
    pub fn lock(&self) -> Result<Lock> {
        let lock = lock(&self.folder, &self.name)?;
        cache::make_parent(&self.path)?;
        self.record_source();
        Ok(lock)
    }

    /// Lets an existing entry be listed under its checkpoint's path. The cache may be read-only, so it may do nothing.
    pub(crate) fn record_source(&self) {
        let record = self.folder.join(SOURCE);
        if let Some(source) = self.local_source.as_ref().and_then(|source| source.to_str())
            && self.folder.is_dir()
            && !record.exists()
        {
            let _ = cache::save(&record, source);
        }
    }

    /// Removes the conversions of earlier states of the source. A process that has one open is not disturbed.
    pub fn remove_stale(&self) {
        let current = [self.path.file_name(), self.projector.file_name()];
        for file in files_under(&self.folder).iter().filter(|file| is_conversion(base_name(file))) {
            let path = self.folder.join(file);
            if !current.contains(&path.file_name()) {
                let _ = fs::remove_file(path);
            }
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
    let Some(repo) = repo_of(source) else {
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

/// The repository's folder, if `source` is a snapshot.
fn repo_of(source: &Path) -> Option<&Path> {
    let repo = source.parent().filter(|parent| parent.ends_with("snapshots"))?.parent()?;
    repo.file_name()?.to_str()?.starts_with("models--").then_some(repo)
}

fn fingerprint(bytes: &[u8]) -> String {
    hex(&digest(&SHA256, bytes).as_ref()[..8])
}

/// The name of the checkpoint that `file` was converted from, if it is a file of this cache.
pub(crate) fn name_of(file: &Path) -> Option<String> {
    let file = file.canonicalize().ok()?;
    let is_entry = |folder: &&Path| folder.parent().is_some_and(|parent| parent.ends_with(ROOT));
    let folder = ConversionFolder::at(file.ancestors().find(is_entry)?)?;
    let kind = folder.files().into_iter().find(|converted| converted.path == file)?.kind;
    Some(with_tag(folder.model_name(), Some(&*kind).filter(|kind| *kind != DEFAULT_TYPE)))
}

/// The conversions of one source, as they are found on disk.
pub(crate) struct ConversionFolder {
    pub(crate) path: PathBuf,
    /// `MODEL-HASH`
    pub(crate) name: String,
}

pub(crate) struct ConvertedFile {
    pub(crate) path: PathBuf,
    /// Its type, such as `Q8_0`.
    pub(crate) kind: String,
    pub(crate) is_projector: bool,
}

impl ConvertedFile {
    pub(crate) fn what(&self) -> String {
        if self.is_projector { "projector conversion".into() } else { format!("{} conversion", self.kind) }
    }
}

impl ConversionFolder {
    fn at(path: &Path) -> Option<Self> {
        let name = path.file_name()?.to_str()?;
        let is_ours = is_fingerprint(name.rsplit_once('-')?.1) && path.is_dir();
        is_ours.then(|| Self { path: path.to_owned(), name: name.into() })
    }

    pub(crate) fn all(assets: &Path) -> Vec<Self> {
        listing::entries(&assets.join(ROOT)).iter().filter_map(|(_, path)| Self::at(path)).collect()
    }

    /// That of the checkpoint in `source`, if it has one.
    pub(crate) fn of(assets: &Path, source: &Path) -> Option<Self> {
        let (identity, name) = identify(&source.canonicalize().ok()?);
        Self::at(&assets.join(ROOT).join(folder_name(&name, &identity)))
    }

    /// Moves a repository's folders out of `folders`, each with the revision that it is for.
    pub(crate) fn take_for(folders: &mut Vec<Self>, repo: &CachedRepo) -> Vec<(String, Self)> {
        let Ok(root) = repo.folder.canonicalize() else { return Vec::new() };
        let mut identities = vec![(MAIN, root.clone())];
        for snapshot in &repo.snapshots {
            identities.push((snapshot.revision(), root.join("snapshots").join(&snapshot.commit)));
            identities.extend(snapshot.refs.iter().map(|name| (snapshot.revision(), root.join("refs").join(name))));
        }
        let take = |(revision, identity): (&str, PathBuf)| {
            let name = folder_name(base_name(&repo.id), &identity);
            let index = folders.iter().position(|folder| folder.name == name)?;
            Some((revision.to_owned(), folders.remove(index)))
        };
        identities.into_iter().filter_map(take).collect()
    }

    pub(crate) fn model_name(&self) -> &str {
        self.name.rsplit_once('-').map_or(&self.name, |(model, _)| model)
    }

    /// The checkpoint's folder, if it was recorded and is still there.
    pub(crate) fn source(&self) -> Option<PathBuf> {
        Some(PathBuf::from(fs::read_to_string(self.path.join(SOURCE)).ok()?)).filter(|source| source.is_dir())
    }

    /// Only the files that packwise wrote.
    pub(crate) fn files(&self) -> Vec<ConvertedFile> {
        let converted = |file: String| {
            let (kind, name) = file.split_once('/').unwrap_or((DEFAULT_TYPE, &file));
            let hash = name.strip_prefix("mmproj-");
            is_conversion(name).then(|| ConvertedFile {
                path: self.path.join(&file),
                kind: kind.into(),
                is_projector: hash.is_some(),
            })
        };
        files_under(&self.path).into_iter().filter_map(converted).collect()
    }

    pub(crate) fn lock(&self) -> Result<Lock> {
        lock(&self.path, self.model_name())
    }

    /// Deletes the folder if no conversion is left in it. Anyone else's file keeps it.
    pub(crate) fn remove_if_unused(&self) {
        if self.files().is_empty() {
            let _ = fs::remove_file(self.path.join(SOURCE));
            let _ = fs::remove_file(self.path.join(LOCK));
        }
        remove_empty_folders(&self.path);
    }
}

fn lock(folder: &Path, model: &str) -> Result<Lock> {
    Lock::take(&folder.join(LOCK), &format!("converting {model}"))
}

fn folder_name(model: &str, identity: &Path) -> String {
    format!("{model}-{}", fingerprint(identity.as_os_str().as_encoded_bytes()))
}

fn is_conversion(name: &str) -> bool {
    name.strip_prefix("mmproj-").unwrap_or(name).strip_suffix(".gguf").is_some_and(is_fingerprint)
}

fn is_fingerprint(text: &str) -> bool {
    listing::is_hex(text, 16)
}
