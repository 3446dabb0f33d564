//! Deletes models from the cache, and leaves it as `huggingface_hub` expects to find it.
//!
//! No link is followed out of the cache, and a file that someone saved among the downloads is kept.

use std::collections::BTreeSet;
use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};

use crate::cache::{RepoCache, remove_empty_folders};
use crate::cached_repo::{CachedRepo, Snapshot, files_under};
use crate::choice::{self, Choice, base_name, choose, has_suffix};
use crate::conversion_cache::ConversionFolder;
use crate::inventory::{Origin, Part, Pulled, file_bytes, is_weights};
use crate::name::{MAIN, Name, Repo};
use crate::resolve::Target;
use crate::shared_blob::SharedBlob;
use crate::{Error, Hub, Result};

/// What removing a model would delete. Nothing changes before [`Removal::execute`].
#[derive(Default)]
pub struct Removal {
    parts: Vec<Part>,
    kept: Vec<PathBuf>,
    conversions: Vec<(ConversionFolder, Vec<PathBuf>)>,
    downloads: Option<Downloads>,
}

/// The files to delete from one repository.
struct Downloads {
    root: PathBuf,
    id: String,
    /// Entries of snapshots.
    links: Vec<PathBuf>,
    blobs: BTreeSet<PathBuf>,
}

impl Hub {
    /// A name with no revision stands for every revision, and one with no tag for every file.
    pub fn removal(&self, model: &str) -> Result<Removal> {
        let planned = self.plan_removal(model).and_then(|removal| match removal.parts.is_empty() {
            true => {
                Err(removal.kept.first().map_or(Error::NotPulled(model.into()), |file| Error::OwnFile(file.clone())))
            }
            false => Ok(removal),
        });
        planned.map_err(|error| self.with_suggestions(model, error))
    }

    fn plan_removal(&self, model: &str) -> Result<Removal> {
        let mut removal = Removal::default();
        let assets = self.settings.assets()?;
        let name = match self.target(model) {
            Ok(Target::Name(name)) => name,
            Ok(Target::Ollama(name)) => return Err(Error::InOllama(name)),
            Ok(Target::Orphan(name)) => return self.orphan_removal(&name),
            Err(Error::NoSuchPath(_)) => return Ok(removal),
            Err(error) => return Err(error),
        };
        match Name::parse(&name)? {
            Name::File(path) => return Err(Error::OwnFile(path)),
            Name::Folder(source, selector) => {
                let folder = ConversionFolder::of(&assets, &source).ok_or_else(|| Error::OwnFile(source.clone()))?;
                removal.add_conversions(folder, self.type_named(selector));
            }
            Name::Repo(repo, selector) => {
                let names_main = model.contains("@main");
                let revision = Some(repo.revision).filter(|&revision| revision != MAIN || names_main);
                let root = self.settings.cache()?;
                let cached = CachedRepo::read(&root, repo.id);
                let mut snapshots: Vec<&Snapshot> = cached.snapshots.iter().collect();
                if let Some(revision) = revision {
                    snapshots.retain(|snapshot| {
                        snapshot.commit == revision || snapshot.refs.iter().any(|name| name == revision)
                    });
                }
                let is_everything = revision.is_none() && selector.is_none();
                removal.add_downloads(root, &cached, &snapshots, selector, is_everything)?;
                for (at, folder) in ConversionFolder::take_for(&mut ConversionFolder::all(&assets), &cached) {
                    if revision.is_none() || snapshots.iter().any(|snapshot| snapshot.revision() == at) {
                        removal.add_conversions(folder, self.type_named(selector));
                    }
                }
            }
        }
        Ok(removal)
    }

    fn orphan_removal(&self, name: &str) -> Result<Removal> {
        let (mut removal, pulled) = (Removal::default(), self.pulled()?);
        for folder in ConversionFolder::all(&self.settings.assets()?) {
            let is_in_folder = |model: &&Pulled| model.parts.iter().any(|part| part.path.starts_with(&folder.path));
            let orphan = pulled.iter().filter(|model| model.origin == Origin::Orphan).find(is_in_folder);
            let suffix = orphan.and_then(|orphan| name.strip_prefix(&orphan.place));
            if let Some(suffix) = suffix.filter(|suffix| suffix.is_empty() || suffix.starts_with(':')) {
                removal.add_conversions(folder, self.type_named(suffix.strip_prefix(':')));
            }
        }
        Ok(removal)
    }

    /// The usual spelling of a tag that is a type.
    fn type_named(&self, tag: Option<&str>) -> Option<String> {
        tag.map(|tag| (self.converter.parse_type)(tag).unwrap_or_else(|_| tag.to_owned()))
    }
}

impl Removal {
    /// What will be deleted, each with the bytes that this frees.
    pub fn parts(&self) -> &[Part] {
        &self.parts
    }

    /// Files among the model's that were not downloaded, and so stay.
    pub fn kept(&self) -> &[PathBuf] {
        &self.kept
    }

    /// Waits for any download or conversion of the same files. A process that has one open is not disturbed.
    pub fn execute(self) -> Result<()> {
        // Conversions go first, since they are found through their repository.
        for (folder, files) in &self.conversions {
            let _lock = folder.lock()?;
            files.iter().try_for_each(|file| remove(file))?;
            folder.remove_if_unused();
        }
        self.downloads.as_ref().map_or(Ok(()), Downloads::delete)
    }

    fn add_conversions(&mut self, folder: ConversionFolder, kind: Option<String>) {
        let mut files = folder.files();
        // Every type shares the projector.
        let is_last = files.iter().all(|file| file.is_projector || kind.as_ref().is_none_or(|kind| *kind == file.kind));
        files.retain(|file| if file.is_projector { is_last } else { is_last || kind.as_ref() == Some(&file.kind) });
        self.parts.extend(files.iter().map(|file| Part::file(file.what(), &file.path)));
        self.conversions.push((folder, files.into_iter().map(|file| file.path).collect()));
    }

    fn add_downloads(
        &mut self,
        root: PathBuf,
        repo: &CachedRepo,
        snapshots: &[&Snapshot],
        selector: Option<&str>,
        is_everything: bool,
    ) -> Result<()> {
        let mut links = Vec::new();
        for snapshot in snapshots {
            for file in selected_files(&repo.id, snapshot, selector)? {
                let path = snapshot.folder.join(&file);
                // Where links cannot be made, as is usual on Windows, a snapshot holds the downloads themselves.
                let is_download =
                    path.is_symlink() || snapshot.listed.as_ref().map_or(cfg!(windows), |all| all.contains(&file));
                if is_download { links.push(path) } else { self.kept.push(path) }
            }
        }
        let in_use = linked_blobs(repo, &links);
        let mut blobs: BTreeSet<PathBuf> = match is_everything {
            true => repo.blobs().into_iter().collect(),
            false => links.iter().filter_map(|link| blob_of(repo, link)).collect(),
        };
        blobs.retain(|blob| !in_use.contains(blob));
        if links.is_empty() && blobs.is_empty() {
            return Ok(());
        }

        let mut uncounted = blobs.clone();
        let (mut other_count, mut other_bytes) = (0, 0);
        for link in &links {
            let bytes = match blob_of(repo, link) {
                Some(blob) if uncounted.remove(&blob) => freed_bytes(&root, &blob, &blobs),
                _ if link.is_symlink() => 0,
                _ => file_bytes(link),
            };
            let name = link.file_name().unwrap_or_default().to_string_lossy();
            if is_weights(&name) {
                self.parts.push(Part { what: name.into_owned(), path: link.clone(), bytes });
            } else {
                (other_count, other_bytes) = (other_count + 1, other_bytes + bytes);
            }
        }
        other_count += uncounted.len();
        other_bytes += uncounted.iter().map(|blob| freed_bytes(&root, blob, &blobs)).sum::<u64>();
        if other_count > 0 {
            let what = format!("{other_count} other file{}", if other_count == 1 { "" } else { "s" });
            self.parts.push(Part { what, path: repo.folder.clone(), bytes: other_bytes });
        }
        self.downloads = Some(Downloads { root, id: repo.id.clone(), links, blobs });
        Ok(())
    }
}

impl Downloads {
    /// Links go before blobs, so that an interrupted removal leaves no broken link.
    fn delete(&self) -> Result<()> {
        let cache = RepoCache::new(&self.root, Repo { id: &self.id, revision: MAIN });
        self.links.iter().try_for_each(|link| remove(link))?;
        for blob in &self.blobs {
            let name = blob.file_name().unwrap_or_default().to_string_lossy();
            let _lock =
                cache.lock_blob(name.split('.').next().unwrap_or_default(), &format!("a file of {}", self.id))?;
            // A download may have linked it since the plan was made.
            if !linked_blobs(&CachedRepo::read(&self.root, &self.id), &[]).contains(blob) {
                let shared = SharedBlob::behind(&self.root, blob);
                remove(blob)?;
                shared.map_or(Ok(()), |shared| shared.remove_if_unused())?;
            }
        }
        remove_empty_snapshots(&CachedRepo::read(&self.root, &self.id))
    }
}

/// The files of a snapshot that `selector` names. With the last GGUF model go its projectors and drafts.
fn selected_files(id: &str, snapshot: &Snapshot, selector: Option<&str>) -> Result<Vec<String>> {
    let Some(selector) = selector else { return Ok(snapshot.files.clone()) };
    let files = match choose(id, &snapshot.files, Some(selector)) {
        Ok(Choice::Gguf(files)) => files,
        Err(error @ Error::Choose { .. }) if choice::is_ambiguous(&snapshot.files, selector) => return Err(error),
        _ => return Ok(Vec::new()),
    };
    if choice::gguf_models(&snapshot.files) != files[..1] {
        return Ok(files);
    }
    let is_sidecar = |file: &String| has_suffix(file, ".gguf") && choice::is_sidecar(base_name(file));
    Ok(snapshot.files.iter().filter(|file| files.contains(file) || is_sidecar(file)).cloned().collect())
}

/// The blob that a snapshot's entry links to.
fn blob_of(repo: &CachedRepo, link: &Path) -> Option<PathBuf> {
    let target = link.parent()?.join(fs::read_link(link).ok()?);
    let blobs = repo.folder.join("blobs");
    (target.parent()?.canonicalize().ok()? == blobs.canonicalize().ok()?).then_some(blobs.join(target.file_name()?))
}

/// The blobs that the snapshots link to, apart from the links in `except`.
fn linked_blobs(repo: &CachedRepo, except: &[PathBuf]) -> BTreeSet<PathBuf> {
    let links = repo.snapshots.iter().flat_map(|snapshot| snapshot.files.iter().map(|file| snapshot.folder.join(file)));
    links.filter(|link| !except.contains(link)).filter_map(|link| blob_of(repo, &link)).collect()
}

/// What deleting `blob` frees, when all of `going` are deleted.
fn freed_bytes(root: &Path, blob: &Path, going: &BTreeSet<PathBuf>) -> u64 {
    let is_freed =
        !blob.is_symlink() || SharedBlob::behind(root, blob).is_some_and(|shared| shared.is_unused_without(going));
    if is_freed { file_bytes(blob) } else { 0 }
}

/// With a snapshot go its refs and records, and with the last snapshot and blob, the repository's folder.
fn remove_empty_snapshots(repo: &CachedRepo) -> Result<()> {
    let remove_under = |folder: PathBuf| files_under(&folder).iter().try_for_each(|file| remove(&folder.join(file)));
    for snapshot in repo.snapshots.iter().filter(|snapshot| snapshot.files.is_empty()) {
        snapshot.refs.iter().try_for_each(|name| remove(&repo.folder.join("refs").join(name)))?;
        remove(&repo.folder.join("trees").join(format!("{}.json", snapshot.commit)))?;
        remove_under(repo.folder.join(".no_exist").join(&snapshot.commit))?;
    }
    repo.snapshots.iter().for_each(|snapshot| remove_empty_folders(&snapshot.folder));
    remove_empty_folders(&repo.folder.join("refs"));
    if repo.snapshots.iter().all(|snapshot| snapshot.files.is_empty()) && repo.blobs().is_empty() {
        ["refs", "trees", ".no_exist"].iter().try_for_each(|records| remove_under(repo.folder.join(records)))?;
        remove_empty_folders(&repo.folder);
        // A stray file, or a link to another disk, keeps the folder. It must then still be a repository's.
        if repo.folder.exists() {
            let snapshots = repo.folder.join("snapshots");
            fs::create_dir_all(&snapshots).map_err(Error::io("create", &snapshots))?;
        }
    }
    Ok(())
}

pub(crate) fn remove(file: &Path) -> Result<()> {
    match fs::remove_file(file) {
        Err(cause) if cause.kind() != ErrorKind::NotFound => Err(Error::io("delete", file)(cause)),
        _ => Ok(()),
    }
}
