//! The models that are on this machine already, and the disk space that each takes.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use crate::cached_repo::{CachedRepo, Snapshot};
use crate::choice::{self, Choice, choose, has_suffix};
use crate::conversion_cache::{ConversionFolder, DEFAULT_TYPE};
use crate::name::Repo;
use crate::resolve::with_tag;
use crate::{Hub, Result, projector_file};

/// A model in the Hugging Face cache or in Ollama's store.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Pulled {
    /// As [`Hub::resolve`] takes it.
    pub name: String,
    pub origin: Origin,
    /// The file that runs, if it needs no download or conversion first.
    pub gguf: Option<PathBuf>,
    /// Its projector, if that is on disk.
    pub projector: Option<PathBuf>,
    pub parts: Vec<Part>,
    /// `name` without its revision and tag.
    pub(crate) place: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Origin {
    Hub,
    /// A checkpoint in a folder of the user's. Only its conversions are in the cache.
    Folder,
    /// Conversions whose checkpoint is gone or was never recorded.
    Orphan,
    Ollama,
}

/// Some of a model's files.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Part {
    /// Such as `safetensors` or `Q8_0 conversion`.
    pub what: String,
    /// The file, the first shard, or the folder.
    pub path: PathBuf,
    pub bytes: u64,
}

const CHECKPOINT: &str = "safetensors";

impl Part {
    pub(crate) fn file(what: impl Into<String>, path: &Path) -> Self {
        Self { what: what.into(), path: path.to_owned(), bytes: file_bytes(path) }
    }
}

impl Pulled {
    fn new(name: String, place: &str, origin: Origin) -> Self {
        Self { name, origin, gguf: None, projector: None, parts: Vec::new(), place: place.into() }
    }

    pub fn bytes(&self) -> u64 {
        self.parts.iter().map(|part| part.bytes).sum()
    }

    /// Whether it can be opened with no download.
    pub(crate) fn has_weights(&self) -> bool {
        self.gguf.is_some() || self.parts.iter().any(|part| part.what == CHECKPOINT)
    }

    fn add_projector(&mut self, path: PathBuf) {
        self.parts.push(Part::file("projector", &path));
        self.projector = Some(path);
    }
}

impl Hub {
    /// Makes no request, and changes nothing.
    pub fn pulled(&self) -> Result<Vec<Pulled>> {
        let mut folders = ConversionFolder::all(&self.settings.assets()?);
        let mut models = Vec::new();
        for repo in CachedRepo::all(&self.settings.cache()?) {
            add_downloads(&mut models, &repo);
            for (revision, folder) in ConversionFolder::take_for(&mut folders, &repo) {
                let snapshot = repo.snapshots.iter().find(|snapshot| snapshot.revision() == revision);
                let name = Repo { id: &repo.id, revision: &revision }.to_string();
                let source = snapshot.map(|snapshot| snapshot.folder.as_path());
                self.add_conversions(&mut models, &Pulled::new(name, &repo.id, Origin::Hub), &folder, source);
            }
        }
        for folder in &folders {
            let source = folder.source();
            let (name, origin) = match &source {
                Some(source) => (source.to_string_lossy().into_owned(), Origin::Folder),
                None => (orphan_name(folder, &folders, &models), Origin::Orphan),
            };
            self.add_conversions(&mut models, &Pulled::new(name.clone(), &name, origin), folder, source.as_deref());
        }
        models.sort_by_cached_key(|model| model.name.to_lowercase());

        let store = self.ollama();
        for (name, found) in store.names().filter_map(|name| Some((name, store.read(name).ok()?))) {
            let mut model = Pulled::new(name.into(), name, Origin::Ollama);
            model.parts.push(Part::file("GGUF in Ollama's store", &found.gguf));
            model.parts.extend(found.adapter.map(|adapter| Part::file("adapter", &adapter)));
            found.projector.into_iter().for_each(|projector| model.add_projector(projector));
            models.push(Pulled { gguf: Some(found.gguf), ..model });
        }
        Ok(models)
    }

    /// `checkpoint` is the entry that the default conversion goes under, and `source` its folder.
    fn add_conversions(
        &self,
        models: &mut Vec<Pulled>,
        checkpoint: &Pulled,
        folder: &ConversionFolder,
        source: Option<&Path>,
    ) {
        for file in folder.files() {
            let current = source.and_then(|source| self.conversion(source, &file.kind).ok());
            let projector = current.as_ref().map(|current| current.projector_path()).filter(|path| path.is_file());
            let is_current_model = current.as_ref().is_some_and(|current| current.path() == file.path);
            let is_outdated = current.is_some() && !is_current_model && projector.as_ref() != Some(&file.path);

            let name = with_tag(&checkpoint.name, Some(&*file.kind).filter(|kind| *kind != DEFAULT_TYPE));
            let model = entry(models, Pulled { name, ..checkpoint.clone() });
            let what = format!("{}{}", if is_outdated { "outdated " } else { "" }, file.what());
            model.parts.push(Part::file(what, &file.path));
            if is_current_model {
                (model.gguf, model.projector) = (Some(file.path), projector);
            }
        }
    }
}

/// The model in `models` that has the name of `new`, which is added if there is none.
fn entry(models: &mut Vec<Pulled>, new: Pulled) -> &mut Pulled {
    let index = models.iter().position(|model| model.name == new.name).unwrap_or_else(|| {
        models.push(new);
        models.len() - 1
    });
    &mut models[index]
}

/// The checkpoint's name, with the hash after it only if that is needed to tell it from another.
fn orphan_name(folder: &ConversionFolder, folders: &[ConversionFolder], models: &[Pulled]) -> String {
    let is_same = |other: &str| other.eq_ignore_ascii_case(folder.model_name());
    let is_unique = folders.iter().filter(|other| is_same(other.model_name())).count() == 1
        && !models.iter().any(|model| is_same(choice::base_name(&model.place)));
    if is_unique { folder.model_name() } else { &folder.name }.to_owned()
}

fn add_downloads(models: &mut Vec<Pulled>, repo: &CachedRepo) {
    // Snapshots share blobs, so files are told apart by where their contents are.
    let mut counted = BTreeSet::new();
    for snapshot in &repo.snapshots {
        let (at, present) = (Repo { id: &repo.id, revision: snapshot.revision() }, snapshot.present());
        let contents = |file: &str| snapshot.folder.join(file).canonicalize().unwrap_or_default();
        for (selector, choice) in downloaded_models(snapshot, &present) {
            let mut weights = choice.files().iter().filter(|file| is_weights(file));
            let is_repeat = snapshot.refs.is_empty() && weights.all(|file| counted.contains(&contents(file)));
            counted.extend(choice.files().iter().map(|file| contents(file)));
            if is_repeat {
                continue;
            }
            let mut model = Pulled::new(at.with(selector.as_deref()), &repo.id, Origin::Hub);
            let path = choice.under(&snapshot.folder).path().to_owned();
            let bytes = choice.files().iter().map(|file| file_bytes(&snapshot.folder.join(file))).sum();
            if let Choice::Gguf(shards) = &choice {
                model.parts.push(Part { what: "GGUF".into(), path: path.clone(), bytes });
                model.gguf = Some(path);
                let projector = projector_file(snapshot.listed.as_ref().unwrap_or(&present), &shards[0]);
                if let Some(file) = projector.filter(|file| snapshot.folder.join(file).is_file()) {
                    counted.insert(contents(file));
                    model.add_projector(snapshot.folder.join(file));
                }
            } else {
                model.parts.push(Part { what: CHECKPOINT.into(), path, bytes });
            }
            models.push(model);
        }
    }

    let in_snapshots =
        repo.snapshots.iter().flat_map(|snapshot| snapshot.files.iter().map(|file| snapshot.folder.join(file)));
    let unfinished = repo.blobs().into_iter().filter(|blob| blob.extension().is_some_and(|end| end == "incomplete"));
    let other_weights = in_snapshots.filter(|file| is_weights(&file.to_string_lossy()));
    for (what, files) in
        [("other weights", other_weights.collect::<Vec<_>>()), ("unfinished download", unfinished.collect())]
    {
        let contents = files.iter().filter_map(|file| file.canonicalize().ok());
        let bytes = contents.filter(|file| counted.insert(file.clone())).map(|file| file_bytes(&file)).sum();
        if bytes > 0 {
            let part = Part { what: what.into(), path: repo.folder.clone(), bytes };
            entry(models, Pulled::new(repo.id.clone(), &repo.id, Origin::Hub)).parts.push(part);
        }
    }
}

/// Each model that a snapshot has all the files of, with the selector that names it.
fn downloaded_models(snapshot: &Snapshot, present: &[String]) -> Vec<(Option<String>, Choice)> {
    let mut all = snapshot.listed.clone().unwrap_or_default();
    all.extend(present.iter().cloned());
    all.sort();
    all.dedup();
    let checkpoint = choose("", present, None).ok().filter(|choice| matches!(choice, Choice::Checkpoint(_)));
    let ggufs = choice::gguf_models(&all).into_iter().filter(|file| present.contains(file));
    let ggufs = ggufs
        .filter_map(|file| Some((Some(choice::selector_for(&all, &file)), choose("", present, Some(&file)).ok()?)));
    checkpoint.map(|choice| (None, choice)).into_iter().chain(ggufs).collect()
}

pub(crate) fn is_weights(file: &str) -> bool {
    has_suffix(file, ".gguf") || has_suffix(file, ".safetensors")
}

pub(crate) fn file_bytes(path: &Path) -> u64 {
    path.metadata().map_or(0, |info| info.len())
}
