//! The server's shared state, and the running of typed requests. Nothing here knows a protocol.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};
use std::time::SystemTime;

use packwise_generation::Generation;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::catalog::{Catalog, ModelLease};
use crate::config::Config;
use crate::error::ApiError;
use crate::event::EventStream;
use crate::library::LibraryState;
use crate::log::{Log, RequestLog};
use crate::metrics::{Metrics, ModelMetrics};
use crate::prepare::prepare;
use crate::request::GenerationRequest;
use crate::worker::Worker;

pub(crate) struct Server {
    pub config: Config,
    pub address: SocketAddr,
    pub started_at: SystemTime,
    pub catalog: Arc<Catalog>,
    pub library: LibraryState,
    /// Held by the one request that may claim memory under [`Config::memory`].
    pub turn: Arc<tokio::sync::Mutex<()>>,
    pub metrics: Metrics,
    /// By name, registered when a model is first loaded.
    pub model_metrics: Mutex<HashMap<String, ModelMetrics>>,
    pub log: Log,
    pub worker: Worker,
    /// One permit for each KiB of [`Config::request_memory`].
    pub request_memory: Arc<Semaphore>,
    slots: Arc<Semaphore>,
}

impl Server {
    pub fn new(address: SocketAddr, catalog: Arc<Catalog>, config: Config, worker: Worker, log: Log) -> Self {
        Self {
            address,
            started_at: SystemTime::now(),
            catalog,
            library: LibraryState::default(),
            turn: Arc::default(),
            model_metrics: Mutex::default(),
            metrics: Metrics::new(),
            log,
            worker,
            request_memory: Arc::new(Semaphore::new(config.request_memory() >> 10)),
            slots: Arc::new(Semaphore::new(config.slots())),
            config,
        }
    }

    pub fn free_slots(&self) -> usize {
        self.slots.available_permits()
    }

    /// Takes slots, which are freed when the permit is dropped. It does not wait for them.
    pub fn take_slots(&self, count: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.slots.clone().try_acquire_many_owned(count as u32).map_err(|_| ApiError::QueueFull)
    }

    /// Queues `request.n` sequences for each prompt. `slot` is the one that the request took before it was parsed.
    ///
    /// This tokenizes and compiles grammars, so call it on a blocking thread.
    pub fn generate(
        &self,
        model: &Arc<ModelLease>,
        request: GenerationRequest,
        mut slot: OwnedSemaphorePermit,
        log: &RequestLog,
    ) -> Result<EventStream, ApiError> {
        let (n, context) = (request.n, request.context.unwrap_or(usize::MAX).min(model.context));
        let sequences = request.input.prompts() * n;
        self.config.check_sequences(sequences)?;
        slot.merge(self.take_slots(sequences - 1)?);
        let (inputs, params) = prepare(request, model, log)?;
        let prompt_tokens = inputs.iter().map(|input| input.prompt.len()).sum();
        let (events, sinks) = EventStream::new(model.clone(), log.clone(), slot, n, prompt_tokens);
        let choices = inputs.into_iter().flat_map(|input| std::iter::repeat_n(input, n).zip(0..));
        let jobs = choices.zip(sinks).map(|((input, choice), sink)| {
            let mut params = params.clone();
            // With one seed, all of a prompt's choices would be the same.
            params.sampling.seed = params.sampling.seed.map(|seed| seed.wrapping_add(choice));
            Generation::job(input, params, model.tokenizer.clone(), context, sink)
        });
        model.runner.submit(jobs.collect());
        Ok(events)
    }
}
