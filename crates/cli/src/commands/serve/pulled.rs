//! The models that have been pulled, as the server's library. Nothing here makes a request to the Hub.

use std::collections::HashMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, PoisonError};

use anyhow::{Context, Result};
use packwise_hub::{Origin, Pulled};
use packwise_server::{Library, LibraryModel, ModelSpec};
use tracing::subscriber::NoSubscriber;

use super::models::{ModelOpener, OpenFiles, runnable, shorter_names};
use crate::{input, source};

pub(super) struct PulledModels {
    opener: Arc<ModelOpener>,
    /// Whether each checkpoint can be converted. The cache also holds what Python has downloaded, of any kind.
    is_supported: Mutex<HashMap<PathBuf, bool>>,
}

impl PulledModels {
    pub fn new(opener: Arc<ModelOpener>) -> Self {
        Self { opener, is_supported: Mutex::default() }
    }

    fn can_convert(&self, folder: PathBuf) -> bool {
        let check = |folder: &PathBuf| {
            tracing::subscriber::with_default(NoSubscriber::new(), || packwise_convert::check_config(folder).is_ok())
        };
        *self.is_supported.lock().unwrap_or_else(PoisonError::into_inner).entry(folder).or_insert_with_key(check)
    }

    fn open_listed(&self, listed: &LibraryModel) -> Result<ModelSpec> {
        let all = source::pulled()?;
        let pulled = all.iter().find(|model| model.name == listed.name).context("it has been removed")?;
        let checkpoint = checkpoint_of(pulled, &all);
        // A repository's name could send a request to the Hub, so it is opened by its path.
        let model = match (&pulled.gguf, &checkpoint) {
            _ if pulled.origin == Origin::Ollama => pulled.name.clone(),
            (Some(path), _) | (None, Some(path)) => path.to_string_lossy().into_owned(),
            (None, None) => anyhow::bail!("its weights are missing; pull it again"),
        };
        let mut spec = runnable(self.opener.spec(&model, OpenFiles::default().open(&model)?)?)?;
        (spec.name, spec.alias) = (listed.name.clone(), listed.name.clone());
        spec.more_aliases.clone_from(&listed.aliases);
        let projector_owner = match (&pulled.gguf, checkpoint) {
            (Some(path), _) if pulled.origin == Origin::Hub && has_cached_listing(path) => pulled.name.clone(),
            (Some(path), Some(folder)) if snapshot_of(path).is_none() => folder.to_string_lossy().into_owned(),
            _ => model,
        };
        self.opener.add_projector(&mut spec, &projector_owner, None, None)?;
        Ok(spec)
    }
}

impl Library for PulledModels {
    fn list(&self) -> Result<Vec<LibraryModel>, String> {
        let mut models = source::pulled().map_err(|error| format!("{error:#}"))?;
        models.retain(|model| model.gguf.is_some() || own_checkpoint(model).is_some_and(|path| self.can_convert(path)));
        let is_unambiguous = |alias: &String| {
            let has_it = |other: &&Pulled| other.name == *alias || shorter_names(&other.name).contains(alias);
            models.iter().filter(has_it).count() == 1
        };
        let listed = |model: &Pulled| {
            let checkpoint = own_checkpoint(model).filter(|_| model.gguf.is_none());
            LibraryModel {
                name: model.name.clone(),
                aliases: shorter_names(&model.name).into_iter().filter(is_unambiguous).collect(),
                file: model.gguf.clone(),
                bytes: model.bytes(),
                can_chat: checkpoint.as_deref().is_some_and(can_chat),
                can_see: checkpoint.is_some_and(|folder| packwise_convert::has_vision_tower(&folder).unwrap_or(false)),
            }
        };
        Ok(models.iter().map(listed).collect())
    }

    fn open(&self, model: &LibraryModel) -> Result<ModelSpec, String> {
        self.open_listed(model).map_err(|error| format!("{error:#}"))
    }
}

impl fmt::Debug for PulledModels {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PulledModels").finish_non_exhaustive()
    }
}

/// The folder of the checkpoint that the entry stands for, if it is one.
fn own_checkpoint(model: &Pulled) -> Option<PathBuf> {
    let named = (model.origin == Origin::Folder).then(|| PathBuf::from(&model.name));
    let mut folders = named.into_iter().chain(model.parts.iter().map(|part| part.path.clone()));
    folders.find(|folder| folder.join("config.json").is_file())
}

/// Whether a checkpoint has a chat template, and is not one of sentence-transformers' embedders.
fn can_chat(folder: &Path) -> bool {
    let has = |name: &str| folder.join(name).is_file();
    let config = || input::read_text(&folder.join("tokenizer_config.json")).unwrap_or_default();
    let has_template =
        has("chat_template.jinja") || has("chat_template.json") || config().contains("\"chat_template\"");
    has_template && !has("modules.json")
}

/// As [`own_checkpoint`], or for a name that ends in a type, the checkpoint that is listed without it.
fn checkpoint_of(model: &Pulled, all: &[Pulled]) -> Option<PathBuf> {
    own_checkpoint(model).or_else(|| {
        let (place, _tag) = model.name.rsplit_once(':')?;
        let in_folder = (model.origin == Origin::Folder).then(|| PathBuf::from(place));
        in_folder.or_else(|| own_checkpoint(all.iter().find(|other| other.name == place)?))
    })
}

fn snapshot_of(file: &Path) -> Option<&Path> {
    file.ancestors().find(|folder| folder.parent().is_some_and(|parent| parent.ends_with("snapshots")))
}

/// Whether the cache knows all the files of a download's repository. Its name then resolves with no request, and finds
/// a projector that has not been downloaded yet.
fn has_cached_listing(file: &Path) -> bool {
    let listing = |snapshot: &Path| {
        Some(snapshot.parent()?.with_file_name("trees").join(snapshot.file_name()?).with_extension("json"))
    };
    snapshot_of(file).and_then(listing).is_some_and(|path| path.is_file())
}
