//! Compares two models' outputs on the same tokens.

use std::time::Instant;

use packwise_engine::{Feed, Model, Observer, Want};
use serde::Serialize;

use super::Difference;
use crate::distribution::Reference;
use crate::{Corpus, Progress, Result};

/// The models alternate on batches of this many tokens, which bounds the logits and hidden states that are held.
const BATCH_TOKENS: usize = 128;
const POSITION_BANDS: usize = 16;
const TIMED_TOKENS: usize = 32;
/// Neighbouring tokens have similar divergences, so the standard error is taken from the means of runs of this many.
const ERROR_RUN_TOKENS: usize = 64;

/// A figure is absent where it could not be measured.
#[derive(Debug, Default, Serialize)]
pub(crate) struct Outputs {
    pub tokens: usize,
    pub mean_kl: Option<f64>,
    /// The standard error of `mean_kl`.
    pub mean_kl_error: Option<f64>,
    pub p99_kl: Option<f64>,
    /// The mean over the last quarter of a chunk's positions, where faults in RoPE show.
    pub late_kl: Option<f64>,
    pub top1_agreement: Option<f64>,
    /// For a model without logits, the mean cosine between the two embeddings of each chunk.
    pub embedding_cosine: Option<f64>,
    pub decode_tok_s: Option<f64>,
    /// The first and the third quartile.
    pub decode_tok_s_range: Option<[f64; 2]>,
    /// The first layer at which a fault changes the residual stream; -1 is the embedding.
    pub first_parting_layer: Option<isize>,
    /// The mean relative error of the residual stream after the embedding and after each layer.
    pub stream_errors: Vec<f64>,
    pub kl_by_position: Vec<Band>,
}

#[derive(Debug, Serialize)]
pub(crate) struct Band {
    pub first_position: usize,
    pub mean_kl: f64,
}

/// Keeps the reference's residual stream at each depth.
#[derive(Default)]
struct ResidualRecorder(Vec<Vec<f32>>);

impl Observer for ResidualRecorder {
    fn stream(&mut self, layers: usize, rows: &[f32]) {
        self.0.resize(self.0.len().max(layers + 1), Vec::new());
        self.0[layers].extend(rows);
    }
}

impl ResidualRecorder {
    /// Adds each token's relative error at each depth to `sums`. Errors are relative to each token's own norm, because
    /// a few tokens have huge activations.
    fn add_errors(&self, other: &Self, tokens: usize, sums: &mut Vec<f64>) {
        let depths = self.0.iter().zip(&other.0).take_while(|(a, b)| a.len() == b.len());
        sums.resize(depths.clone().count(), 0.0);
        for (sum, (a, b)) in sums.iter_mut().zip(depths) {
            for (a, b) in a.chunks_exact(a.len() / tokens).zip(b.chunks_exact(a.len() / tokens)) {
                let squared_error: f32 = a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum();
                *sum += f64::from(squared_error / (dot(a, a) + f32::MIN_POSITIVE)).sqrt();
            }
        }
    }
}

impl Outputs {
    pub fn measure(a: &mut Model, b: &mut Model, corpus: &Corpus, progress: Progress) -> Result<Self> {
        let tokens = corpus.tokens();
        if !a.has_logits() || !b.has_logits() {
            return Ok(Self { tokens, embedding_cosine: Some(embedding_cosine(a, b, corpus)?), ..Self::default() });
        }
        let (mut divergences, mut agreed, mut stream_errors) = (Vec::new(), 0, Vec::new());
        for chunk in &corpus.chunks {
            let (mut a_sequence, mut b_sequence) = (a.sequence(), b.sequence());
            for batch in chunk.chunks(BATCH_TOKENS) {
                progress(divergences.len(), tokens);
                let (mut rows, mut a_streams, mut b_streams) =
                    (Vec::new(), ResidualRecorder::default(), ResidualRecorder::default());
                let feed = Feed::new(&mut a_sequence, batch, Want::All);
                a.forward_each(&mut [feed], Some(&mut a_streams), |_, _, logits| rows.push(Reference::new(logits)))?;
                let feed = Feed::new(&mut b_sequence, batch, Want::All);
                b.forward_each(&mut [feed], Some(&mut b_streams), |_, position, logits| {
                    let reference = &rows[position % BATCH_TOKENS];
                    divergences.push((position, reference.divergence(logits)));
                    agreed += usize::from(reference.agrees(logits));
                })?;
                a_streams.add_errors(&b_streams, batch.len(), &mut stream_errors);
            }
        }
        stream_errors.iter_mut().for_each(|sum| *sum /= tokens as f64);

        let length = corpus.chunks[0].len();
        let mean_over = |positions: std::ops::Range<usize>| {
            let inside = divergences.iter().filter(|(position, _)| positions.contains(position));
            inside.clone().map(|(_, divergence)| divergence).sum::<f64>() / inside.count() as f64
        };
        let width = length.div_ceil(POSITION_BANDS);
        let band = |first_position| Band { first_position, mean_kl: mean_over(first_position..first_position + width) };
        let mut sorted: Vec<f64> = divergences.iter().map(|&(_, divergence)| divergence).collect();
        let mean_kl_error = standard_error(&sorted);
        sorted.sort_by(f64::total_cmp);
        let [slow, median, fast] = decode_speeds(b, &corpus.chunks[0])?;
        Ok(Self {
            tokens,
            mean_kl: Some(mean_over(0..length)),
            mean_kl_error,
            p99_kl: Some(sorted[sorted.len() * 99 / 100]),
            late_kl: Some(mean_over(length * 3 / 4..length)),
            top1_agreement: Some(agreed as f64 / tokens as f64),
            embedding_cosine: None,
            decode_tok_s: Some(median),
            decode_tok_s_range: Some([slow, fast]),
            first_parting_layer: None,
            kl_by_position: (0..length).step_by(width).map(band).collect(),
            stream_errors,
        })
    }

    pub(super) fn fault(&self) -> Option<Difference> {
        let is_finite = self.mean_kl.or(self.embedding_cosine).is_none_or(f64::is_finite);
        (!is_finite).then(|| Difference::fault("output", "output", "one of the two models gives NaN or infinity"))
    }
}

/// The first layer after which two models' residual streams differ at all on `chunk`; -1 is the embedding.
pub(super) fn first_parting_layer(a: &mut Model, b: &mut Model, chunk: &[u32]) -> Result<Option<isize>> {
    let (mut a_sequence, mut b_sequence, mut errors) = (a.sequence(), b.sequence(), Vec::new());
    for batch in chunk.chunks(BATCH_TOKENS) {
        let (mut a_streams, mut b_streams) = (ResidualRecorder::default(), ResidualRecorder::default());
        a.forward_each(&mut [Feed::new(&mut a_sequence, batch, Want::Nothing)], Some(&mut a_streams), |_, _, _| {})?;
        b.forward_each(&mut [Feed::new(&mut b_sequence, batch, Want::Nothing)], Some(&mut b_streams), |_, _, _| {})?;
        a_streams.add_errors(&b_streams, batch.len(), &mut errors);
    }
    Ok(errors.iter().position(|&error| error != 0.0).map(|depth| depth as isize - 1))
}

/// That of the mean of `values`, if they fill at least two runs.
fn standard_error(values: &[f64]) -> Option<f64> {
    let runs = values.chunks_exact(ERROR_RUN_TOKENS);
    let means: Vec<f64> = runs.map(|run| run.iter().sum::<f64>() / run.len() as f64).collect();
    let (count, mean) = (means.len() as f64, means.iter().sum::<f64>() / means.len() as f64);
    let squares: f64 = means.iter().map(|each| (each - mean) * (each - mean)).sum();
    (means.len() >= 2).then(|| (squares / (count - 1.0) / count).sqrt())
}

/// The quartiles of tokens a second, from the time of each token.
fn decode_speeds(model: &mut Model, chunk: &[u32]) -> Result<[f64; 3]> {
    let (mut sequence, mut times) = (model.sequence(), Vec::new());
    for token in chunk.chunks(1).take(TIMED_TOKENS) {
        let start = Instant::now();
        model.forward(&mut [Feed::last(&mut sequence, token)])?;
        times.push(start.elapsed());
    }
    times.sort();
    Ok([3, 2, 1].map(|quarters| times[times.len() * quarters / 4].as_secs_f64().recip()))
}

fn embedding_cosine(a: &mut Model, b: &mut Model, corpus: &Corpus) -> Result<f64> {
    let chunks: Vec<&[u32]> = corpus.chunks.iter().map(Vec::as_slice).collect();
    let cosine = |(a, b): (Vec<f32>, Vec<f32>)| f64::from(dot(&a, &b) / (dot(&a, &a) * dot(&b, &b)).sqrt());
    Ok(a.embed(&chunks)?.into_iter().zip(b.embed(&chunks)?).map(cosine).sum::<f64>() / chunks.len() as f64)
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}
