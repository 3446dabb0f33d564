//! Perplexity by llama.cpp's method: each chunk starts afresh, and only its second half is scored.

use packwise_engine::{Feed, Model, Want};
use serde::Serialize;

use crate::distribution::log_sum_exp;
use crate::{Corpus, Error, Progress, Result};

#[derive(Clone, Copy, Debug, Serialize)]
#[non_exhaustive]
pub struct Perplexity {
    pub perplexity: f64,
    pub standard_error: f64,
    pub chunks: usize,
    /// The number of tokens whose prediction was scored.
    pub tokens: usize,
}

/// The corpus's chunks must each have four tokens or more.
pub fn perplexity(model: &mut Model, corpus: &Corpus, progress: Progress) -> Result<Perplexity> {
    let mut losses = Vec::new();
    for (done, chunk) in corpus.chunks.iter().enumerate() {
        progress(done, corpus.chunks.len());
        let (context, scored) = chunk[..chunk.len() - 1].split_at(chunk.len() / 2);
        let mut sequence = model.sequence();
        model.forward(&mut [Feed::new(&mut sequence, context, Want::Nothing)])?;
        model.forward_each(&mut [Feed::new(&mut sequence, scored, Want::All)], None, |_, position, logits| {
            let next = logits.get(chunk[position + 1] as usize).copied().unwrap_or(f32::NAN);
            losses.push(log_sum_exp(logits) - f64::from(next));
        })?;
    }
    let count = losses.len() as f64;
    let mean = losses.iter().sum::<f64>() / count;
    if !mean.is_finite() {
        return Err(Error::NotFinite);
    }
    let variance = losses.iter().map(|loss| (loss - mean).powi(2)).sum::<f64>() / count;
    let standard_error = mean.exp() * (variance / (count - 1.0).max(1.0)).sqrt();
    Ok(Perplexity { perplexity: mean.exp(), standard_error, chunks: corpus.chunks.len(), tokens: losses.len() })
}
