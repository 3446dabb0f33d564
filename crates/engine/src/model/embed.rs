//! Pooled embeddings of texts, and a classifier's logits.

use std::ops::Range;

use packwise_arch::blueprint::{Pooling, Truncation};
use packwise_graph::Op;

use super::{CHUNK_TOKENS, Feed, Model, Want};
use crate::{Error, Result, Sequence};

/// A text that is being embedded piece by piece. Dropping it frees its KV pages.
pub struct PendingEmbedding {
    sequence: Sequence,
    tokens: Vec<u32>,
    /// The tokens whose last hidden states are averaged.
    pooled: Range<usize>,
    mean: Vec<f32>,
}

impl Model {
    /// One vector for each text, pooled from the last hidden states as the model says, or else the last token's.
    ///
    /// A model's Dense modules and `truncate_dim` are applied, and a classifier gives the logits of its labels. The
    /// vectors are not normalized, unless the model does that before it truncates them.
    pub fn embed(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        self.embed_prompted(&texts.iter().map(|&text| (text, 0)).collect::<Vec<_>>())
    }

    /// As [`embed`](Self::embed), with the number of each text's first tokens that pooling leaves out.
    pub fn embed_prompted(&mut self, texts: &[(&[u32], usize)]) -> Result<Vec<Vec<f32>>> {
        texts.iter().try_for_each(|(text, _)| self.check(0, text, Want::Last))?;
        let mut embeddings = Vec::with_capacity(texts.len());
        while embeddings.len() < texts.len() {
            // Short texts share a batch, and free their KV pages before the next ones begin.
            let rest = &texts[embeddings.len()..];
            let together = rest[..texts_in_one_batch(rest)].iter();
            let pending = together.map(|&(text, unpooled)| self.start_embedding(text, unpooled));
            let mut pending = pending.collect::<Result<Vec<_>>>()?;
            self.pool(&mut pending, usize::MAX)?;
            embeddings.extend(self.run_pooled_head(&pending)?);
        }
        Ok(embeddings)
    }

    /// Checks a text for [`advance_embedding`](Self::advance_embedding). Pooling leaves out the first `unpooled` tokens.
    pub fn start_embedding(&self, tokens: &[u32], unpooled: usize) -> Result<PendingEmbedding> {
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

    /// Feeds at most `limit` more tokens, and after the last returns what [`embed`](Self::embed) would, to the bit. An
    /// encoder takes the whole text whatever the limit.
    pub fn advance_embedding(&mut self, text: &mut PendingEmbedding, limit: usize) -> Result<Option<Vec<f32>>> {
        self.pool(std::slice::from_mut(text), if self.is_causal { limit } else { usize::MAX })?;
        if text.sequence.len() < text.tokens.len() {
            return Ok(None);
        }
        Ok(self.run_pooled_head(std::slice::from_ref(text))?.pop())
    }

    /// Feeds each text's next `limit` tokens, and adds their states to its mean.
    fn pool(&mut self, texts: &mut [PendingEmbedding], limit: usize) -> Result<()> {
        let hidden = self.description.blueprint().hidden;
        let (mut feeds, mut means) = (Vec::new(), Vec::new());
        for PendingEmbedding { sequence, tokens, pooled, mean } in texts {
            let fed = sequence.len()..tokens.len().min(sequence.len().saturating_add(limit));
            let want = match fed.end.saturating_sub(pooled.start) {
                _ if fed.is_empty() => Want::Nothing,
                0 => Want::Nothing,
                1 => Want::Last,
                _ => Want::All,
            };
            feeds.push(Feed::new(sequence, &tokens[fed], want));
            means.push((pooled, mean));
        }
        self.run(&mut feeds, None, &mut |runner, tokens| {
            let states = runner.backend.read(runner.graph.output).chunks_exact(hidden);
            for (&(text, index), state) in tokens.iter().zip(states) {
                let (pooled, mean) = &mut means[text];
                if pooled.contains(&index) {
                    let weight = (pooled.len() as f32).recip();
                    mean.iter_mut().zip(state).for_each(|(sum, value)| *sum += weight * value);
                }
            }
        })
    }

    fn run_pooled_head(&mut self, texts: &[PendingEmbedding]) -> Result<Vec<Vec<f32>>> {
        let blueprint = self.description.blueprint();
        let mut rows: Vec<f32> = texts.iter().flat_map(|text| &text.mean).copied().collect();
        if let Some(head) = &self.pooled_head {
            for step in &head.steps {
                match step.op {
                    Op::Host(_) => self.backend.write(&rows, blueprint.hidden, step.outputs[0]),
                    _ => self.backend.run(head, step, &self.batch, None),
                }
            }
            rows = self.backend.read(head.output).to_vec();
            self.backend.end()?;
        }
        let rows = rows.chunks_exact(rows.len() / texts.len());
        Ok(rows.map(|row| truncated(row, blueprint.pooled_head.truncation)).collect())
    }
}

fn truncated(embedding: &[f32], truncation: Option<Truncation>) -> Vec<f32> {
    let Some(truncation) = truncation else { return embedding.to_vec() };
    let norm = embedding.iter().map(|value| value * value).sum::<f32>().sqrt().max(1e-12);
    let divisor = if truncation.normalizes_first { norm } else { 1.0 };
    embedding[..truncation.width].iter().map(|value| value / divisor).collect()
}

/// How many of the first texts fit in one batch. A longer first text goes alone.
fn texts_in_one_batch(texts: &[(&[u32], usize)]) -> usize {
    let mut tokens = 0;
    let fitting = texts.iter().take_while(|(text, _)| {
        tokens += text.len();
        tokens <= CHUNK_TOKENS
    });
    fitting.count().max(1)
}
