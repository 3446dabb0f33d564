//! Pooled embeddings of texts, and a classifier's logits.

use std::ops::Range;
use std::time::{Duration, Instant};

use packwise_arch::blueprint::{Pooling, Truncation};
use packwise_graph::Op;

use super::{CHUNK_TOKENS, Feed, Model, Want};
use crate::runner::GraphRunner;
use crate::{Error, Result, Sequence};

/// A text that is being embedded piece by piece. Dropping it frees its KV pages.
pub(crate) struct PendingEmbedding {
    sequence: Sequence,
    tokens: Vec<u32>,
    /// The tokens whose last hidden states are averaged.
    pooled: Range<usize>,
    mean: Vec<f32>,
}

/// Texts that go through the model together.
pub(crate) struct EmbeddingBatch {
    texts: Vec<PendingEmbedding>,
    /// Where an encoder's pass has paused.
    next_step: Option<usize>,
}

/// How much of an [`EmbeddingBatch`] to compute in one call.
#[derive(Clone, Copy)]
pub(crate) struct Slice {
    /// For a causal model.
    pub tokens: usize,
    /// For an encoder, which takes a text whole, and so pauses between the steps of its graph.
    pub time: Duration,
}

impl PendingEmbedding {
    pub fn restart(&mut self, model: &Model) {
        self.sequence = model.sequence();
        self.mean.fill(0.0);
    }
}

impl EmbeddingBatch {
    /// Takes as many of the first texts as fit in one batch. A longer first text goes alone.
    pub fn take_from(texts: &mut Vec<PendingEmbedding>) -> Self {
        let mut tokens = 0;
        let fitting = texts.iter().take_while(|text| {
            tokens += text.tokens.len();
            tokens <= CHUNK_TOKENS
        });
        let count = fitting.count().max(1);
        Self { texts: texts.drain(..count).collect(), next_step: None }
    }

    /// Forgets what has been computed.
    pub fn restart(&mut self, model: &Model) {
        self.texts.iter_mut().for_each(|text| text.restart(model));
        self.next_step = None;
    }

    pub fn has_begun(&self) -> bool {
        !self.texts[0].sequence.is_empty()
    }

    /// The cache memory that it holds.
    pub fn bytes(&self) -> usize {
        self.texts.iter().map(|text| text.sequence.bytes()).sum()
    }

    /// The cache memory that the rest of it may add.
    pub fn bytes_to_finish(&self) -> usize {
        self.texts.iter().map(|text| text.sequence.bytes_to_extend(text.tokens.len() - text.sequence.len())).sum()
    }
}

impl Model {
    /// One vector for each text, pooled from the last hidden states as the model says, or else the last token's.
    ///
    /// A model's Dense modules and `truncate_dim` are applied, and a classifier gives the logits of its labels. The
    /// vectors are not normalized, unless the model does that before it truncates them.
    pub fn embed(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let mut pending = texts.iter().map(|text| self.start_embedding(text, 0)).collect::<Result<Vec<_>>>()?;
        let mut embeddings = Vec::with_capacity(texts.len());
        while !pending.is_empty() {
            // Short texts share a batch, and free their KV pages before the next ones begin.
            let mut batch = EmbeddingBatch::take_from(&mut pending);
            let whole = Slice { tokens: usize::MAX, time: Duration::MAX };
            embeddings.extend(self.advance_embedding(&mut batch, whole)?.expect("the slice is the whole batch"));
        }
        Ok(embeddings)
    }

    /// Checks a text. Pooling leaves out the first `unpooled` tokens.
    pub(crate) fn start_embedding(&self, tokens: &[u32], unpooled: usize) -> Result<PendingEmbedding> {
        self.check(0, tokens, Want::Last)?;
        if unpooled >= tokens.len() {
            return Err(Error::NoTokens);
        }
        let blueprint = self.description.blueprint();
        let pooled = match blueprint.pooling.unwrap_or(Pooling::Last) {
            Pooling::Mean => unpooled..tokens.len(),
            Pooling::First => unpooled..unpooled + 1,
            Pooling::Last => tokens.len() - 1..tokens.len(),
        };
        let mean = vec![0.0; blueprint.hidden];
        Ok(PendingEmbedding { sequence: self.sequence(), tokens: tokens.to_vec(), pooled, mean })
    }

    /// Computes a slice of the batch, and after the last returns its embeddings, which do not depend on the slicing.
    /// Until then, an encoder must run nothing else.
    pub(crate) fn advance_embedding(
        &mut self,
        batch: &mut EmbeddingBatch,
        slice: Slice,
    ) -> Result<Option<Vec<Vec<f32>>>> {
        let hidden = self.description.blueprint().hidden;
        let mut budget = if self.is_causal { slice.tokens } else { usize::MAX };
        let (mut feeds, mut means) = (Vec::new(), Vec::new());
        for PendingEmbedding { sequence, tokens, pooled, mean } in &mut batch.texts {
            let fed = sequence.len()..tokens.len().min(sequence.len().saturating_add(budget));
            budget -= fed.len();
            let want = match fed.end.saturating_sub(pooled.start) {
                _ if fed.is_empty() => Want::Nothing,
                0 => Want::Nothing,
                1 => Want::Last,
                _ => Want::All,
            };
            feeds.push(Feed::new(sequence, &tokens[fed], want));
            means.push((pooled, mean));
        }
        let mut pool = |runner: &mut GraphRunner, tokens: &[(usize, usize)]| {
            let states = runner.backend.read(runner.graph.output).chunks_exact(hidden);
            for (&(text, index), state) in tokens.iter().zip(states) {
                let (pooled, mean) = &mut means[text];
                if pooled.contains(&index) {
                    let weight = (pooled.len() as f32).recip();
                    mean.iter_mut().zip(state).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        };
        if self.is_causal {
            self.run(&mut feeds, None, &mut pool)?;
        } else {
            let start = Instant::now();
            batch.next_step =
                self.run_pausing(&mut feeds, batch.next_step, &|| start.elapsed() > slice.time, &mut pool)?;
        }
        if batch.next_step.is_some() || batch.texts.iter().any(|text| text.sequence.len() < text.tokens.len()) {
            return Ok(None);
        }
        self.run_pooled_head(&batch.texts).map(Some)
    }

    fn run_pooled_head(&mut self, texts: &[PendingEmbedding]) -> Result<Vec<Vec<f32>>> {
        let blueprint = self.description.blueprint();
        let truncation = blueprint.pooled_head.truncation;
        let mut rows: Vec<f32> = texts.iter().flat_map(|text| &text.mean).copied().collect();
        if let Some(head) = &self.pooled_head {
            for step in &head.steps {
                match step.op {
                    Op::Host(_) => self.backend.write(&rows, blueprint.hidden, step.outputs[0]),
                    _ => self.backend.run(head, step, &self.batch, None),
                }
            }
            rows = self.backend.read(head.output).to_vec();
            self.end_batch()?;
        }
        let rows = rows.chunks_exact(rows.len() / texts.len());
        Ok(rows.map(|row| truncated(row, truncation)).collect())
    }
}

fn truncated(embedding: &[f32], truncation: Option<Truncation>) -> Vec<f32> {
    let Some(truncation) = truncation else { return embedding.to_vec() };
    let norm = embedding.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    let divisor = if truncation.normalizes_first { norm } else { 1.0 };
    embedding[..truncation.width].iter().map(|value| value / divisor).collect()
}
