//! The models named at start-up, and which of them are loaded.

use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use packwise_gguf::{Gguf, Tensor, Value};

use crate::config::ModelSpec;
use crate::error::ApiError;
use crate::metrics::ModelMetrics;
use crate::model::LoadedModel;

pub(crate) struct Catalog(Vec<Arc<CatalogEntry>>);

pub(crate) struct CatalogEntry {
    pub name: String,
    alias: String,
    /// Registered when the model is first loaded.
    pub metrics: OnceLock<ModelMetrics>,
    /// Held while the model loads.
    pub loading: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<State>,
}

struct State {
    file: Gguf,
    model: Option<Arc<LoadedModel>>,
    /// How long the model stays loaded without a request. `None` is for ever.
    keep_alive: Option<Duration>,
    last_used: Instant,
}

impl Catalog {
    pub fn new(specs: Vec<ModelSpec>) -> Self {
        let entry = |ModelSpec { name, alias, file }| {
            file.watch();
            let state = Mutex::new(State { file, model: None, keep_alive: None, last_used: Instant::now() });
            Arc::new(CatalogEntry { name, alias, metrics: OnceLock::new(), loading: Arc::default(), state })
        };
        Self(specs.into_iter().map(entry).collect())
    }

    pub fn entries(&self) -> &[Arc<CatalogEntry>] {
        &self.0
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|entry| entry.name.clone()).collect()
    }

    /// The model with this name or alias, to which Ollama's clients may add `:latest`. An empty name means the first.
    pub fn find(&self, name: &str) -> Result<&Arc<CatalogEntry>, ApiError> {
        let named =
            |name: &str| self.0.iter().find(|entry| name.is_empty() || name == entry.name || name == entry.alias);
        let found = named(name).or_else(|| named(name.strip_suffix(":latest")?));
        found.ok_or_else(|| ApiError::ModelNotFound { name: name.into(), served: self.names() })
    }
}

impl CatalogEntry {
    /// The file as it was last opened.
    pub fn file(&self) -> Gguf {
        self.state().file.clone()
    }

    /// Whether the file says that its model is for embeddings.
    pub fn is_embedder(&self) -> bool {
        let file = self.file();
        let architecture: &str = file.metadata().optional("general.architecture").ok().flatten().unwrap_or_default();
        let get = |key: &str| file.get(&format!("{architecture}.{key}"));
        get("pooling_type").and_then(Value::as_integer).is_some_and(|kind| kind > 0)
            || get("attention.causal") == Some(&Value::Bool(false))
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
        (state.file, state.model, state.last_used) = (file, Some(model), Instant::now());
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
