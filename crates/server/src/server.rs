//! The server's shared state, and the running of typed requests. Nothing here knows a protocol.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::SystemTime;

use packwise_generation::Generation;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::task::spawn_blocking;

use crate::catalog::{Catalog, CatalogEntry, LoadedModel};
use crate::config::{Config, ModelSpec};
use crate::error::{ApiError, LoadError};
use crate::event::EventStream;
use crate::metrics::Metrics;
use crate::prepare::{check_length, prepare};
use crate::request::{EmbeddingRequest, GenerationRequest};
use crate::worker::Worker;

/// How many texts are embedded at once. Between batches, generation goes on and a disconnect is noticed.
const EMBEDDING_BATCH: usize = 8;

pub(crate) struct Server {
    pub config: Config,
    pub address: SocketAddr,
    pub started_at: SystemTime,
    pub catalog: Catalog,
    pub metrics: Metrics,
    worker: Worker,
    slots: Arc<Semaphore>,
}

impl Server {
    pub fn new(address: SocketAddr, models: Vec<ModelSpec>, config: Config, worker: Worker) -> Self {
        Self {
            address,
            started_at: SystemTime::now(),
            catalog: Catalog::new(models),
            metrics: Metrics::new(),
            worker,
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

    /// The model that a request names, or the first if it names none.
    pub async fn model(self: &Arc<Self>, name: Option<&str>) -> Result<Arc<LoadedModel>, ApiError> {
        Ok(self.load(self.catalog.find(name.unwrap_or_default())?).await?)
    }

    /// Loads a model unless it is loaded. After a failure, the next call tries again.
    pub async fn load(self: &Arc<Self>, entry: &CatalogEntry) -> Result<Arc<LoadedModel>, LoadError> {
        let load = async || {
            let (server, id) = (self.clone(), entry.id);
            let (model, scheduler) =
                spawn_blocking(move || LoadedModel::load(&server.catalog.entries()[id], &server.config)).await??;
            self.worker.add(id, scheduler, self.metrics.add_model(&model.name));
            Ok(Arc::new(model))
        };
        let loaded = entry.loaded.get_or_try_init(load).await;
        loaded.cloned().map_err(|cause| LoadError { model: entry.spec.name.clone(), cause })
    }

    /// Queues `request.n` sequences for each prompt. `slot` is the one that the request took before it was parsed.
    ///
    /// This tokenizes and compiles grammars, so call it on a blocking thread.
    pub fn generate(
        &self,
        model: &LoadedModel,
        request: GenerationRequest,
        mut slot: OwnedSemaphorePermit,
    ) -> Result<EventStream, ApiError> {
        let n = request.n;
        let (inputs, params) = prepare(request, model)?;
        let sequences = inputs.len() * n;
        if sequences > self.config.slots() {
            return Err(ApiError::TooManySequences { sequences, slots: self.config.slots() });
        }
        slot.merge(self.take_slots(sequences - 1)?);
        let (events, sinks) = EventStream::new(slot, n);
        let choices = inputs.into_iter().flat_map(|input| std::iter::repeat_n(input, n).zip(0..));
        let jobs = choices.zip(sinks).map(|((input, choice), sink)| {
            let mut params = params.clone();
            // With one seed, all of a prompt's choices would be the same.
            params.sampling.seed = params.sampling.seed.map(|seed| seed.wrapping_add(choice));
            Generation::job(input, params, model.tokenizer.clone(), model.context, sink)
        });
        self.worker.submit(model.id, jobs.collect());
        Ok(events)
    }

    /// A unit vector for each input.
    pub async fn embed(&self, model: &LoadedModel, request: &EmbeddingRequest) -> Result<Vec<Vec<f32>>, ApiError> {
        request.inputs.iter().try_for_each(|input| check_length("input", input, 0, model))?;
        let mut vectors = Vec::new();
        for batch in request.inputs.chunks(EMBEDDING_BATCH) {
            for vector in self.worker.embed(model.id, batch.to_vec()).await? {
                let Some(kept) = vector.get(..request.dimensions.unwrap_or(vector.len())) else {
                    let message = format!("this model's vectors have only {} dimensions", vector.len());
                    return Err(ApiError::invalid("dimensions", message));
                };
                let norm = kept.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
                vectors.push(kept.iter().map(|x| x / norm).collect());
            }
        }
        Ok(vectors)
    }
}
