//! Models that come and go while the server runs, such as those that have been pulled.

use std::fmt::Debug;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, PoisonError};

use packwise_generation::ModelKind;
use tokio::task::spawn_blocking;

use crate::catalog::CatalogEntry;
use crate::config::ModelSpec;
use crate::error::{ApiError, LoadError, LoadFailure};
use crate::server::Server;
use crate::terminal::printable;

/// A store of models. The server reads it again when a client lists the models or names an unknown one.
pub trait Library: Debug + Send + Sync {
    /// It must neither download nor convert.
    fn list(&self) -> Result<Vec<LibraryModel>, String>;

    /// Opens a model under its listed name, and converts it first if it has no file.
    fn open(&self, model: &LibraryModel) -> Result<ModelSpec, String>;
}

#[derive(Clone, Debug, PartialEq)]
pub struct LibraryModel {
    pub name: String,
    /// Other names that requests may use.
    pub aliases: Vec<String>,
    /// Its GGUF file, or `None` for a checkpoint that has not been converted.
    pub file: Option<PathBuf>,
    /// Its size on disk.
    pub bytes: u64,
    /// For a checkpoint, whether it has a chat template, and whether it has a vision tower.
    pub can_chat: bool,
    pub can_see: bool,
}

#[derive(Default)]
pub(crate) struct LibraryState {
    /// Held while the library is read.
    reading: Arc<tokio::sync::Mutex<()>>,
    /// Held during a conversion, so that conversions take only one of the blocking threads.
    converting: Arc<tokio::sync::Mutex<()>>,
    /// Models that could not be opened, and why. Each is warned of once.
    refused: Mutex<Vec<(LibraryModel, String)>>,
}

impl Server {
    /// Brings the catalog up to date with the library, if there is one. Returns the models that are not in the catalog
    /// because they must be converted first.
    pub async fn read_library(self: &Arc<Self>) -> Result<Vec<LibraryModel>, ApiError> {
        let Some(library) = self.config.library.clone() else { return Ok(Vec::new()) };
        let (server, reading) = (self.clone(), self.library.reading.clone().lock_owned().await);
        let read = move || {
            let _reading = reading;
            server.update_catalog(&*library)
        };
        spawn_blocking(read).await?
    }

    /// As [`Catalog::find_preferring`](crate::catalog::Catalog::find_preferring), but it also looks in the library, and
    /// converts a model that needs it.
    pub async fn find_or_convert(self: &Arc<Self>, name: &str, kind: ModelKind) -> Result<Arc<CatalogEntry>, ApiError> {
        let find = || self.catalog.find_preferring(name, kind);
        // An alias may have become another model's name since the library was read.
        let is_known = || find().is_ok_and(|entry| name.is_empty() || entry.name == name);
        let Some(library) = self.config.library.clone().filter(|_| !is_known()) else { return find() };
        let unconverted = self.read_library().await?;
        if let Some(entry) = find().ok().filter(|_| unconverted.iter().all(|model| model.name != name)) {
            return Ok(entry);
        }
        let failure = |model: &LibraryModel, cause| LoadError {
            model: model.name.clone(),
            cause: Box::new(LoadFailure::Library(cause)),
        };
        let Some(model) = unconverted.iter().find(|model| model.is_named(name) || name.is_empty()) else {
            let refused = self.library.refused.lock().unwrap_or_else(PoisonError::into_inner);
            if let Some((model, cause)) = refused.iter().find(|(model, _)| model.is_named(name)) {
                return Err(failure(model, cause.clone()).into());
            }
            let served = self.catalog.names().into_iter().chain(unconverted.into_iter().map(|model| model.name));
            return Err(ApiError::ModelNotFound { name: name.into(), served: served.collect() });
        };
        let _slot = self.take_slots(1)?;
        let (wanted, converting) = (model.clone(), self.library.converting.clone().lock_owned().await);
        let convert = move || {
            let _converting = converting;
            library.open(&wanted).map(drop)
        };
        spawn_blocking(convert).await?.map_err(|cause| failure(model, cause))?;
        self.read_library().await?;
        self.catalog.find(&model.name)
    }

    fn update_catalog(&self, library: &dyn Library) -> Result<Vec<LibraryModel>, ApiError> {
        let listed = library.list().map_err(ApiError::Library)?;
        self.catalog.retain(|entry| {
            listed.iter().any(|model| model.name == entry.name && model.file.as_deref() == Some(entry.file().path()))
        });
        let (mut unconverted, served) = (Vec::new(), self.catalog.names());
        let refused = || self.library.refused.lock().unwrap_or_else(PoisonError::into_inner);
        for model in listed.into_iter().filter(|model| !served.contains(&model.name)) {
            if model.file.is_none() {
                unconverted.push(model);
            } else if refused().iter().all(|(other, _)| *other != model) {
                match library.open(&model) {
                    Ok(spec) => self.catalog.add(spec),
                    Err(cause) => {
                        tracing::warn!("{} is not served: {}", printable(&model.name), printable(&cause));
                        refused().push((model, cause));
                    }
                }
            }
        }
        Ok(unconverted)
    }
}

impl LibraryModel {
    pub(crate) fn is_named(&self, name: &str) -> bool {
        let name = name.strip_suffix(":latest").filter(|_| name != self.name).unwrap_or(name);
        self.name == name || self.aliases.iter().any(|alias| alias == name)
    }
}
