//! The models that are served, which of them are loaded, and when those expire.

use std::ops::Deref;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use packwise_arch::Description;
use packwise_generation::ModelKind;
use packwise_gguf::Gguf;
use packwise_text::ChatTemplate;
use tokio::sync::Notify;

use crate::config::{ModelSettings, ModelSpec};
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::vision::{ProjectorOpener, VisionLoader};

pub(crate) struct Catalog {
    entries: Mutex<Vec<Arc<CatalogEntry>>>,
    idle_unload: Option<Duration>,
    /// Is notified when a model's last request ends.
    pub became_idle: Arc<Notify>,
}

pub(crate) struct CatalogEntry {
    pub name: String,
    aliases: Vec<String>,
    pub settings: ModelSettings,
    pub mtp_file: Option<Gguf>,
    pub vision: Option<Arc<VisionLoader>>,
    pub projector: Option<Arc<ProjectorOpener>>,
    /// Held while the model loads.
    pub loading: Arc<tokio::sync::Mutex<()>>,
    idle_unload: Option<Duration>,
    became_idle: Arc<Notify>,
    state: Mutex<State>,
}

struct State {
    file: Gguf,
    kind: ModelKind,
    model: Option<Arc<LoadedModel>>,
    /// The number of leases.
    requests: usize,
    /// What a request has asked for in place of `idle_unload`. It lasts until the model is unloaded.
    keep_alive: Option<Duration>,
    last_used: Instant,
}

/// A loaded model and its use at one moment.
pub(crate) struct ModelStatus {
    pub model: Arc<LoadedModel>,
    pub requests: usize,
    /// How long until it is unloaded if no request comes, counted for a busy model from the end of its requests.
    pub time_left: Option<Duration>,
    last_used: Instant,
}

impl Catalog {
    pub fn new(specs: Vec<ModelSpec>, idle_unload: Option<Duration>) -> Self {
        let catalog = Self { entries: Mutex::default(), idle_unload, became_idle: Arc::default() };
        specs.into_iter().for_each(|spec| catalog.add(spec));
        catalog
    }

    pub fn add(&self, spec: ModelSpec) {
        let ModelSpec { name, alias, more_aliases, file, vision, projector, mtp_file, settings } = spec;
        file.watch();
        // A file that cannot be described is refused when it is loaded.
        let kind = Description::from_gguf(&file).map_or(ModelKind::Generator, |model| ModelKind::of(&model));
        let state = State { file, kind, model: None, requests: 0, keep_alive: None, last_used: Instant::now() };
        self.list().push(Arc::new(CatalogEntry {
            name,
            aliases: [alias].into_iter().chain(more_aliases).collect(),
            settings,
            mtp_file,
            vision,
            projector,
            loading: Arc::default(),
            idle_unload: self.idle_unload,
            became_idle: self.became_idle.clone(),
            state: Mutex::new(state),
        }));
    }

    /// Stops serving the models that fail the test. A busy one stays until a later call.
    pub fn retain(&self, keeps: impl Fn(&CatalogEntry) -> bool) {
        self.list().retain(|entry| keeps(entry) || entry.state().requests > 0);
    }

    pub fn entries(&self) -> Vec<Arc<CatalogEntry>> {
        self.list().clone()
    }

    pub fn names(&self) -> Vec<String> {
        self.list().iter().map(|entry| entry.name.clone()).collect()
    }

    /// The model with this name, or the only one with this alias. Ollama's clients may add `:latest`.
    pub fn find(&self, name: &str) -> Result<Arc<CatalogEntry>, ApiError> {
        self.find_preferring(name, ModelKind::Generator)
    }

    /// An empty name means the first model of this kind, or else the first language model, or else the first.
    pub fn find_preferring(&self, name: &str, kind: ModelKind) -> Result<Arc<CatalogEntry>, ApiError> {
        let entries = self.entries();
        let first = |kind| entries.iter().find(|entry| entry.kind() == kind);
        let aliased = |name: &str| {
            let mut matches = entries.iter().filter(|entry| entry.aliases.iter().any(|alias| alias == name));
            matches.next().filter(|_| matches.next().is_none())
        };
        let named = |name: &str| match name {
            "" => first(kind).or_else(|| first(ModelKind::Generator)).or(entries.first()),
            _ => entries.iter().find(|entry| name == entry.name).or_else(|| aliased(name)),
        };
        let found = named(name).or_else(|| named(name.strip_suffix(":latest")?));
        found.cloned().ok_or_else(|| ApiError::ModelNotFound { name: name.into(), served: self.names() })
    }

    /// The models that are loaded. Those that have expired are unloaded first.
    pub fn loaded(&self) -> Vec<ModelStatus> {
        self.entries().iter().filter_map(|entry| entry.status()).collect()
    }

    /// Unloads the idle model that was used least recently, and returns the id of its runner.
    pub fn unload_least_recent(&self) -> Option<usize> {
        let mut entries = self.entries();
        entries.sort_by_cached_key(|entry| entry.status().map(|status| status.last_used));
        entries.iter().find_map(|entry| {
            let mut state = entry.state();
            let id = state.model.as_ref().filter(|_| state.requests == 0)?.runner.id();
            state.unload();
            Some(id)
        })
    }

    fn list(&self) -> MutexGuard<'_, Vec<Arc<CatalogEntry>>> {
        self.entries.lock().unwrap_or_else(PoisonError::into_inner)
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

    /// The Jinja source of the chat template in use.
    pub fn template_source(&self) -> Option<String> {
        let own = || Some(ChatTemplate::source(self.file().metadata()).ok()??.to_owned());
        self.settings.template.clone().or_else(own)
    }

    pub fn loaded(&self) -> Option<Arc<LoadedModel>> {
        self.checked_state().model.clone()
    }

    pub fn status(&self) -> Option<ModelStatus> {
        let state = self.checked_state();
        let (requests, last_used) = (state.requests, state.last_used);
        Some(ModelStatus { model: state.model.clone()?, requests, time_left: self.time_left(&state), last_used })
    }

    /// The model for a request that will run it, if it is loaded.
    pub fn lease(self: &Arc<Self>) -> Option<Arc<ModelLease>> {
        let mut state = self.checked_state();
        let model = state.model.clone()?;
        state.requests += 1;
        Some(Arc::new(ModelLease { entry: self.clone(), model }))
    }

    /// Takes a model that has just been loaded, and leases it to the request that asked for it.
    pub fn set_loaded(self: &Arc<Self>, file: Gguf, model: LoadedModel) -> Arc<ModelLease> {
        let (mut state, model) = (self.state(), Arc::new(model));
        (state.file, state.kind, state.model) = (file, model.kind, Some(model.clone()));
        state.requests += 1;
        Arc::new(ModelLease { entry: self.clone(), model })
    }

    /// Sets how long the model stays without a request, if it is loaded. `Duration::MAX` is for ever.
    pub fn set_keep_alive(&self, keep_alive: Duration) {
        let mut state = self.state();
        state.keep_alive = state.model.is_some().then_some(keep_alive);
        self.expire(&mut state);
    }

    fn time_left(&self, state: &State) -> Option<Duration> {
        let time = state.keep_alive.or(self.idle_unload).filter(|&time| time != Duration::MAX)?;
        Some(if state.requests > 0 { time } else { time.saturating_sub(state.last_used.elapsed()) })
    }

    fn expire(&self, state: &mut State) {
        if state.requests == 0 && self.time_left(state) == Some(Duration::ZERO) {
            state.unload();
        }
    }

    /// A model that has failed, has expired or whose file has changed is unloaded first. The requests that hold it keep
    /// it until they end.
    fn checked_state(&self) -> MutexGuard<'_, State> {
        let mut state = self.state();
        if state.model.as_ref().is_some_and(|model| model.runner.has_failed() || state.file.check_unchanged().is_err())
        {
            state.unload();
        }
        self.expire(&mut state);
        state
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl State {
    fn unload(&mut self) {
        (self.model, self.keep_alive) = (None, None);
    }
}

/// A request's hold on a model. The model is busy, and is not unloaded, until every lease is dropped.
pub(crate) struct ModelLease {
    entry: Arc<CatalogEntry>,
    model: Arc<LoadedModel>,
}

impl Deref for ModelLease {
    type Target = LoadedModel;

    fn deref(&self) -> &LoadedModel {
        &self.model
    }
}

impl Drop for ModelLease {
    fn drop(&mut self) {
        let mut state = self.entry.state();
        state.requests -= 1;
        state.last_used = Instant::now();
        if state.requests == 0 {
            self.entry.expire(&mut state);
            self.entry.became_idle.notify_one();
        }
    }
}
