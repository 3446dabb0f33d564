//! The queue of texts to embed. Requests take turns by the batch, and a batch takes as many steps as it needs.

use std::collections::VecDeque;
use std::time::Duration;

use crate::model::{EmbeddingBatch, PendingEmbedding, Slice};
use crate::{Model, Result};

/// How long an encoder computes in one step.
const ENCODER_STEP: Duration = Duration::from_millis(50);

/// Receives the result of [`Scheduler::submit_embedding`](super::Scheduler::submit_embedding).
pub trait EmbeddingClient: Send {
    /// Called before each step. A request that is cancelled gets no result.
    fn is_cancelled(&self) -> bool;

    /// Receives what [`Model::embed`] would return.
    fn finish(self: Box<Self>, result: Result<Vec<Vec<f32>>>);
}

struct Request {
    vectors: Vec<Vec<f32>>,
    batch: EmbeddingBatch,
    later_texts: Vec<PendingEmbedding>,
    client: Box<dyn EmbeddingClient>,
}

/// Only the first request's batch is ever under way.
#[derive(Default)]
pub(super) struct EmbeddingQueue(VecDeque<Request>);

impl EmbeddingQueue {
    /// There must be at least one text.
    pub fn push(&mut self, mut texts: Vec<PendingEmbedding>, client: Box<dyn EmbeddingClient>) {
        let batch = EmbeddingBatch::take_from(&mut texts);
        self.0.push_back(Request { vectors: Vec::new(), batch, later_texts: texts, client });
    }

    pub fn next_batch(&self) -> Option<&EmbeddingBatch> {
        self.0.front().map(|request| &request.batch)
    }

    /// The cache memory of the next batch, when it is complete.
    pub fn reserved_bytes(&self) -> usize {
        self.next_batch().map_or(0, |batch| batch.bytes() + batch.bytes_to_finish())
    }

    /// Starts every unfinished text again, on a model that has been reloaded.
    pub fn restart(&mut self, model: &Model) {
        for request in &mut self.0 {
            request.batch.restart(model);
            request.later_texts.iter_mut().for_each(|text| text.restart(model));
        }
    }

    pub fn drop_cancelled(&mut self) {
        self.0.retain(|request| !request.client.is_cancelled());
    }

    /// Computes one step's share of the next batch.
    pub fn step(&mut self, model: &mut Model, max_tokens: usize) -> Result<()> {
        let Some(request) = self.0.front_mut() else { return Ok(()) };
        let slice = Slice { tokens: max_tokens, time: ENCODER_STEP };
        let Some(vectors) = model.advance_embedding(&mut request.batch, slice)? else { return Ok(()) };
        let mut request = self.0.pop_front().expect("the request is still first");
        request.vectors.extend(vectors);
        if request.later_texts.is_empty() {
            request.client.finish(Ok(request.vectors));
        } else {
            request.batch = EmbeddingBatch::take_from(&mut request.later_texts);
            self.0.push_back(request);
        }
        Ok(())
    }
}
