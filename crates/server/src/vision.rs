//! A model's projector, which is fetched and loaded when its first image comes.

use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::Duration;

use packwise_arch::Description;
use packwise_engine::Options;
use packwise_generation::{Vision, cannot_see};
use packwise_gguf::Gguf;
use packwise_text::Tokenizer;

use crate::catalog::CatalogEntry;
use crate::error::ApiError;

/// How long a request waits while another loads the projector. Few threads prepare requests, and a download would
/// otherwise hold them all.
const MAX_WAIT: Duration = Duration::from_secs(5);

/// Loads the projector for a language model, given the model's options and its tokenizer.
pub type VisionLoader = dyn Fn(&Description, &Options, &Tokenizer) -> Result<Vision, String> + Send + Sync;

/// Opens a projector's file, and fetches it first if need be.
pub type ProjectorOpener = dyn Fn() -> Result<Gguf, String> + Send + Sync;

pub(crate) struct LazyVision {
    loader: Option<Arc<VisionLoader>>,
    opener: Option<Arc<ProjectorOpener>>,
    /// Why no memory was set aside for the projector, which therefore cannot be loaded.
    failure: Option<String>,
    model: Description,
    options: Options,
    state: Mutex<State>,
    loaded: Condvar,
}

#[derive(Default)]
struct State {
    vision: Option<Arc<Vision>>,
    /// The projector's file, for its size.
    file: Option<Gguf>,
    is_loading: bool,
}

impl LazyVision {
    pub fn new(entry: &CatalogEntry, failure: Option<String>, model: Description, options: Options) -> Self {
        let (loader, opener) = (entry.vision.clone(), entry.projector.clone());
        Self { loader, opener, failure, model, options, state: Mutex::default(), loaded: Condvar::new() }
    }

    /// The projector's file, once it is loaded.
    pub fn file(&self) -> Option<Gguf> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner).file.clone()
    }

    /// A load that failed is tried again, and so is one whose file has changed since.
    pub fn get(&self, name: &str, tokenizer: &Tokenizer) -> Result<Arc<Vision>, ApiError> {
        let loader =
            self.loader.as_ref().ok_or_else(|| ApiError::invalid("messages", cannot_see(name, &self.model)))?;
        if let Some(failure) = &self.failure {
            return Err(ApiError::Projector(failure.clone()));
        }
        let lock = || self.state.lock().unwrap_or_else(PoisonError::into_inner);
        let waited = self.loaded.wait_timeout_while(lock(), MAX_WAIT, |state| state.is_loading);
        let (mut state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        if let Some(vision) = state.vision.as_ref().filter(|vision| vision.projector().check_unchanged().is_ok()) {
            return Ok(vision.clone());
        }
        if std::mem::replace(&mut state.is_loading, true) {
            return Err(ApiError::ProjectorLoading);
        }
        drop(state);

        let load = std::panic::AssertUnwindSafe(|| loader(&self.model, &self.options, tokenizer).map(Arc::new));
        let vision = std::panic::catch_unwind(load).unwrap_or_else(|_| Err("the projector's loader failed".into()));
        let file = self.opener.as_ref().filter(|_| vision.is_ok()).and_then(|open| open().ok());
        *lock() = State { vision: vision.as_ref().ok().cloned(), file, is_loading: false };
        self.loaded.notify_all();
        vision.map_err(ApiError::Projector)
    }
}
