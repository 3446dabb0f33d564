//! The models named at start-up, and which of them are loaded.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use packwise_arch::Description;
use packwise_generation::ModelKind;
use packwise_gguf::{Gguf, Tensor};

use crate::config::ModelSpec;
use crate::error::ApiError;
use crate::metrics::ModelMetrics;
use crate::model::LoadedModel;
use crate::vision::VisionLoader;

pub(crate) struct Catalog(Vec<Arc<CatalogEntry>>);

pub(crate) struct CatalogEntry {
    pub name: String,
    alias: String,
    pub vision: Option<Arc<VisionLoader>>,
    /// Registered when the model is first loaded.
    pub metrics: OnceLock<ModelMetrics>,
    /// Held while the model loads.
    pub loading: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

struct State {
    file: Gguf,
    kind: ModelKind,
    model: Option<Arc<LoadedModel>>,
    /// How long the model stays loaded without a request. `None` is for ever.
    keep_alive: Option<Duration>,
    last_used: Instant,
}

impl Catalog {
    pub fn new(specs: Vec<ModelSpec>) -> Self {
        let entry = |ModelSpec { name, alias, file, vision }| {
            file.watch();
            // A file that cannot be described is refused when it is loaded.
            let kind = Description::from_gguf(&file).map_or(ModelKind::Generator, |model| ModelKind::of(&model));
            let state = Mutex::new(State { file, kind, model: None, keep_alive: None, last_used: Instant::now() });
            Arc::new(CatalogEntry { name, alias, vision, metrics: OnceLock::new(), loading: Arc::default(), state })
        };
        Self(specs.into_iter().map(entry).collect())
    }

    pub fn entries(&self) -> &[Arc<CatalogEntry>] {
        &self.0
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|entry| entry.name.clone()).collect()
    }

    /// The model with this name or alias, to which Ollama's clients may add `:latest`.
    pub fn find(&self, name: &str) -> Result<&Arc<CatalogEntry>, ApiError> {
        self.find_preferring(name, ModelKind::Generator)
    }

    /// An empty name means the first model of this kind, or else the first language model, or else the first.
    pub fn find_preferring(&self, name: &str, kind: ModelKind) -> Result<&Arc<CatalogEntry>, ApiError> {
        let first = |kind| self.0.iter().find(|entry| entry.kind() == kind);
        let named = |name: &str| match name {
            "" => first(kind).or_else(|| first(ModelKind::Generator)).or(self.0.first()),
            _ => self.0.iter().find(|entry| name == entry.name || name == entry.alias),
        };
        let found = named(name).or_else(|| named(name.strip_suffix(":latest")?));
        found.ok_or_else(|| ApiError::ModelNotFound { name: name.into(), served: self.names() })
    }
}

impl CatalogEntry {
    /// The file as it was last opened.
    pub fn file(&self) -> Gguf {
        self.state().file.clone()
    }

    pub fn kind(&self) -> ModelKind {
        self.state().kind
    }

    /// The model, if it is loaded. One that has failed, has expired or whose file has changed is unloaded first; the
    /// requests that hold it keep it until they end.
    pub fn loaded(&self) -> Option<Arc<LoadedModel>> {
        let mut state = self.state();
        let model = state.model.as_ref()?;
        let is_broken = model.runner.has_failed() || state.file.check_unchanged().is_err();
        if Arc::strong_count(model) > 1 {
            state.last_used = Instant::now();
        } else if state.keep_alive.is_some_and(|time| state.last_used.elapsed() >= time) {
            state.model = None;
            state.file.tensors().iter().for_each(Tensor::release);
        }
        if is_broken {
            state.model = None;
        }
        state.model.clone()
    }

    /// As [`loaded`](Self::loaded), for a request that will run it.
    pub fn acquire(&self) -> Option<Arc<LoadedModel>> {
        let model = self.loaded();
        self.state().last_used = Instant::now();
        model
    }

    pub fn set_loaded(&self, file: Gguf, model: Arc<LoadedModel>) {
        let mut state = self.state();
        (state.file, state.kind, state.last_used) = (file, model.kind, Instant::now());
        state.model = Some(model);
    }

    pub fn set_keep_alive(&self, keep_alive: Option<Duration>) {
        self.state().keep_alive = keep_alive;
    }

    /// How long until the model is unloaded, if no request comes.
    pub fn time_left(&self) -> Option<Duration> {
        let state = self.state();
        Some(state.keep_alive?.saturating_sub(state.last_used.elapsed()))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
