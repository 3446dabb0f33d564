//! Pooled embeddings of texts.

use packwise_arch::blueprint::Pooling;

use super::{CHUNK_TOKENS, Feed, Model, Want};
use crate::Result;

impl Model {
    /// One vector for each text, pooled from the last hidden states as the model says, or else the last token's.
    /// The vectors are not normalized.
    pub fn embed(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        texts.iter().try_for_each(|text| self.check(0, text, Want::Last))?;
        let mut embeddings = Vec::with_capacity(texts.len());
        while embeddings.len() < texts.len() {
            // Short texts share a batch, and free their KV pages before the next ones begin.
            let rest = &texts[embeddings.len()..];
            embeddings.extend(self.embed_together(&rest[..texts_in_one_batch(rest)])?);
        }
        Ok(embeddings)
    }

    fn embed_together(&mut self, texts: &[&[u32]]) -> Result<Vec<Vec<f32>>> {
        let blueprint = self.description.blueprint();
        let (hidden, pooling) = (blueprint.hidden, blueprint.pooling.unwrap_or(Pooling::Last));
        let want = if pooling == Pooling::Last { Want::Last } else { Want::All };
        let mut sequences = vec![self.sequence(); texts.len()];
        let mut feeds: Vec<Feed> =
            sequences.iter_mut().zip(texts).map(|(sequence, text)| Feed::new(sequence, text, want)).collect();

        let mut pooled = vec![vec![0.0; hidden]; texts.len()];
        self.run(&mut feeds, None, &mut |runner, tokens| {
            let states = runner.backend.read(runner.graph.output).chunks_exact(hidden);
            for (&(text, index), state) in tokens.iter().zip(states) {
                let weight = match pooling {
                    Pooling::Mean => (texts[text].len() as f32).recip(),
                    Pooling::First if index > 0 => continue,
                    Pooling::First | Pooling::Last => 1.0,
                };
                pooled[text].iter_mut().zip(state).for_each(|(sum, value)| *sum += weight * value);
            }
        })?;
        Ok(pooled)
    }
}

/// How many of the first texts fit in one batch. A longer first text goes alone.
fn texts_in_one_batch(texts: &[&[u32]]) -> usize {
    let mut tokens = 0;
    let fitting = texts.iter().take_while(|text| {
        tokens += text.len();
        tokens <= CHUNK_TOKENS
    });
    fitting.count().max(1)
}
