//! What a trial runs on each device.

use std::time::{Duration, Instant};

use super::Times;
use crate::model::{CHUNK_TOKENS, Progress};
use crate::sampler::likeliest;
use crate::{Feed, Model, Result, Sequence, Want};

/// The tokens of each step. They cover every width of the GEMV and the GEMM, and attention with and without splits.
const STEPS: [usize; 9] = [7, 1, 4, 2, 1, CHUNK_TOKENS, 1, 1, 24];
const TOP_K: usize = 40;
const TIMED_PREFILL_TOKENS: usize = 128;
/// Each phase is timed for this long, after one run that compiles its kernels, and twice at least.
const TIME_PER_PHASE: Duration = Duration::from_millis(150);

/// Rows of results that should agree between devices, in groups that come from the same kernels.
pub(super) type Results = Vec<Vec<Vec<f32>>>;

fn tokens(model: &Model, count: usize, seed: usize) -> Vec<u32> {
    let mut random = fastrand::Rng::with_seed(seed as u64);
    (0..count.min(model.context() / 2).max(1)).map(|_| random.u32(..model.vocabulary() as u32)).collect()
}

/// Every token's last hidden state.
fn hidden_states(model: &mut Model, feeds: &mut [Feed]) -> Result<Vec<Vec<f32>>> {
    let (width, mut rows) = (model.description().blueprint().hidden, Vec::new());
    model.run(feeds, None, &mut |runner, _| {
        rows.extend(runner.backend.read(runner.graph.output).chunks_exact(width).map(<[f32]>::to_vec));
    })?;
    Ok(rows)
}

pub(super) fn results(model: &mut Model, seed: usize) -> Result<Results> {
    let (mut groups, mut sequence, mut fork) = (Results::new(), model.sequence(), model.sequence());
    let mut decoded = Vec::new();
    for (index, count) in STEPS.into_iter().enumerate() {
        let tokens = tokens(model, count, seed * STEPS.len() + index);
        if !model.has_logits() || sequence.len() + tokens.len() >= model.context() {
            sequence = model.sequence();
        }
        // The fork makes the step copy the last page and the recurrent state.
        fork = sequence.clone();
        let feeds = &mut [Feed::new(&mut sequence, &tokens, Want::All)];
        let rows = if model.has_logits() && count < CHUNK_TOKENS {
            let vocabulary = model.vocabulary();
            model.forward(feeds)?.chunks_exact(vocabulary).map(<[f32]>::to_vec).collect()
        } else {
            hidden_states(model, feeds)?
        };
        if count == 1 { decoded.extend(rows) } else { groups.push(rows) }
    }
    groups.push(decoded);

    let (first, second) = (tokens(model, 1, seed), tokens(model, 20, seed));
    if model.has_logits() {
        let mut other = model.sequence();
        let batch = &mut [Feed::last(&mut fork, &first), Feed::new(&mut other, &second, Want::All)];
        groups.push(hidden_states(model, batch)?);
    } else {
        groups.push(model.embed(&[&first, &second])?);
    }
    Ok(groups)
}

/// Whether the device finds the same largest logits as the host does.
pub(super) fn has_right_top_k(model: &mut Model) -> Result<bool> {
    if !model.has_logits() {
        return Ok(true);
    }
    let (tokens, mut found) = (tokens(model, 1, 0), [Vec::new(), Vec::new()]);
    for (candidates, largest) in [None, Some(TOP_K)].into_iter().zip(&mut found) {
        model.forward_reporting(
            &mut [Feed::last(&mut model.sequence(), &tokens)],
            None,
            candidates,
            &mut |progress| {
                if let Progress::Rows(_, logits) = progress {
                    likeliest(logits, TOP_K, largest);
                }
            },
        )?;
    }
    Ok(found[0] == found[1])
}

pub(super) fn times(model: &mut Model) -> Result<Times> {
    let (prompt, mut sequence) = (tokens(model, TIMED_PREFILL_TOKENS, 0), model.sequence());
    let prefill = shortest(|| {
        sequence = model.sequence();
        hidden_states(model, &mut [Feed::new(&mut sequence, &prompt, Want::All)]).map(drop)
    })?;
    // An encoder has no decoding, and a short text takes its place.
    let decode = shortest(|| match model.has_logits() {
        true => decode_step(model, &mut sequence, prompt.len()),
        false => model.embed(&[&prompt[..prompt.len().div_ceil(8)]]).map(drop),
    })?;
    Ok(Times { prefill, decode })
}

fn decode_step(model: &mut Model, sequence: &mut Sequence, prompt_length: usize) -> Result<()> {
    if sequence.len() >= 2 * prompt_length {
        *sequence = model.sequence();
    }
    let token = tokens(model, 1, sequence.len());
    model.forward(&mut [Feed::last(sequence, &token)]).map(drop)
}

/// The seconds of the quickest run.
fn shortest(mut run: impl FnMut() -> Result<()>) -> Result<f64> {
    run()?;
    let (first_start, mut best, mut runs) = (Instant::now(), f64::INFINITY, 0);
    while runs < 2 || first_start.elapsed() < TIME_PER_PHASE {
        let start = Instant::now();
        run()?;
        best = best.min(start.elapsed().as_secs_f64());
        runs += 1;
    }
    Ok(best)
}
