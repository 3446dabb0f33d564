//! Finds how much KL divergence each tensor's quantization causes, in a time that is linear in the model's size.
//!
//! A run of the whole model for each tensor would be quadratic. Instead a short text passes through the model once, a
//! layer at a time:
//!
//! - Each tensor is quantized by itself, and only its own layer is run. That gives its error in the residual stream.
//! - A fixed number of variants of the model go along to the end, each with one group of tensors quantized: those of one
//!   role in every layer, or all those of one range of layers. That gives each group's KL divergence.
//!
//! A tensor's divergence is then its error times a factor for its role and one for its range, fitted to the groups'.
//!
//! That fails for the few tensors that make a model's massive activations. Their error falls on an attention sink, where
//! it is small beside the token's norm and yet reaches every other token. Each of these gets a variant of its own.

use std::collections::{BTreeMap, HashMap};

use packwise_convert::{Encoder, Source, Weight};
use packwise_engine::{Model, Options, StageValues};
use packwise_gguf::{Gguf, Metadata, Tensor, TensorType};

use crate::distribution::Reference;
use crate::{Corpus, Error, Journal, Progress, Result};

const CHUNKS: usize = 4;
const CHUNK_TOKENS: usize = 256;
/// The first layer and the last are ranges of their own, and the rest are divided into at most this many.
const INNER_RANGES: usize = 8;
/// A tensor is singled out if one token of each chunk has this share of its error, and fewer than this many are yet.
const CONCENTRATION: f64 = 0.5;
const MAX_SINGLED_OUT: usize = 12;
/// The most probabilities of the unquantized model that are kept.
const REFERENCE_VALUES: usize = 1 << 26;
const FITTING_ROUNDS: usize = 50;
const ENTRY: &str = "probe";

/// The type that a weight is tried in: coarse enough to stand out from rounding noise, and fine enough for errors to add.
pub(super) fn probe_type(weight: &Weight) -> TensorType {
    if weight.info().kind() == TensorType::IQ4_NL { TensorType::Q4_0 } else { TensorType::IQ4_NL }
}

struct Probe<'a> {
    file: &'a Gguf,
    encoder: Encoder<'a>,
    options: Options,
    chunks: Vec<&'a [u32]>,
    weights: &'a [&'a Weight],
    /// The indices in `weights` of each stage's.
    stages: Vec<Vec<usize>>,
    /// The same for each variant. The first is the unquantized model.
    groups: Vec<Vec<usize>>,
    /// The weights that have left their groups for one of their own, in that order.
    singled_out: Vec<u32>,
}

/// The divergence that each of `weights` causes in its [`probe_type`]. `file` is the source as a file that can be run.
pub(super) fn divergences(
    (file, source): (&Gguf, &Source),
    weights: &[&Weight],
    encoder: Encoder,
    corpus: &Corpus,
    journal: Option<&Journal>,
    progress: Progress,
) -> Result<Vec<f64>> {
    let corpus = corpus.spread(CHUNKS);
    let chunks: Vec<&[u32]> = corpus.chunks.iter().map(|chunk| &chunk[..chunk.len().min(CHUNK_TOKENS)]).collect();
    // Eight-bit activations would round differently after any change, and that noise would drown the change.
    let mut options = Options::default();
    (options.exact, options.threads, options.context) = (true, Some(encoder.threads().get()), Some(chunks[0].len()));
    let mut model = Model::load(file, &options)?;
    let index_of: HashMap<&str, usize> = weights.iter().map(|weight| weight.info().name()).zip(0..).collect();
    let of_stage =
        |stage| model.stage_tensors(stage).iter().filter_map(|name| index_of.get(&**name).copied()).collect();
    let stages: Vec<Vec<usize>> = (0..model.stages()).map(of_stage).collect();
    let (groups, singled_out) = (groups(weights, &stages), Vec::new());
    let mut probe = Probe { file, encoder, options, chunks, weights, stages, groups, singled_out };

    let journal = journal.map(|journal| journal.depending_on((&probe.chunks, encoder.imatrix_digest(source))));
    let mut texts = vec![StageValues::new(); probe.groups.len() * probe.chunks.len()];
    let (mut first_stage, mut errors) = (0, vec![0.0; weights.len()]);
    if let Some((stage, saved_texts, found)) = journal.as_ref().and_then(|journal| journal.get_texts(ENTRY))
        && let (Ok(saved_errors), Ok(singled_out)) = (found.require("errors"), found.require::<Vec<u32>>("singled_out"))
    {
        (first_stage, texts, errors) = (stage, saved_texts, saved_errors);
        singled_out.into_iter().for_each(|index| probe.single_out(index as usize));
    }
    for stage in first_stage..model.stages() {
        progress(stage, model.stages());
        if stage + 1 < model.stages() {
            probe.advance(&mut model, stage, &mut texts, &mut errors)?;
        } else {
            errors = fit(errors, &probe.groups, &probe.finish(&mut model, &std::mem::take(&mut texts))?);
        }
        if let Some(journal) = &journal {
            let found = [("errors", errors.clone().into()), ("singled_out", probe.singled_out.clone().into())];
            journal.put_texts(ENTRY, stage + 1, &texts, Metadata::from_iter(found))?;
        }
        model.release_stage(stage);
    }
    Ok(errors)
}

/// No weights; each weight outside the layers by itself; each role; and each range of layers.
fn groups(weights: &[&Weight], stages: &[Vec<usize>]) -> Vec<Vec<usize>> {
    let layers = &stages[1..stages.len() - 1];
    let mut roles = BTreeMap::<&str, Vec<usize>>::new();
    for (index, weight) in weights.iter().enumerate() {
        let name = weight.info().name();
        let role = name.strip_prefix("blk.").and_then(|rest| rest.split_once('.')).map_or(name, |(_, role)| role);
        roles.entry(role).or_default().push(index);
    }
    let mut ranges = BTreeMap::<usize, Vec<usize>>::new();
    for (layer, members) in layers.iter().enumerate() {
        let range = match layer {
            0 => 0,
            _ if layer + 1 == layers.len() => INNER_RANGES + 1,
            _ => 1 + (layer - 1) * INNER_RANGES / (layers.len() - 2),
        };
        ranges.entry(range).or_default().extend(members);
    }
    [Vec::new()].into_iter().chain(roles.into_values()).chain(ranges.into_values()).collect()
}

/// Scales the errors of each group in turn, so that they add up to its divergence: iterative proportional fitting.
fn fit(mut errors: Vec<f64>, groups: &[Vec<usize>], divergences: &[f64]) -> Vec<f64> {
    errors.iter_mut().for_each(|error| *error = error.max(1e-12));
    for (group, divergence) in groups.iter().zip(divergences).cycle().take(FITTING_ROUNDS * groups.len()) {
        let factor = divergence.max(1e-9) / group.iter().map(|&index| errors[index]).sum::<f64>();
        group.iter().for_each(|&index| errors[index] *= factor);
    }
    errors
}

impl Probe<'_> {
    /// Takes each variant's texts through a stage, and measures the error of each of the stage's weights.
    /// A variant's texts are empty for as long as they equal the unquantized model's.
    fn advance(
        &mut self,
        model: &mut Model,
        stage: usize,
        texts: &mut Vec<StageValues>,
        errors: &mut [f64],
    ) -> Result<()> {
        let quantized = self.quantize(stage)?;
        let after = self.run(model, stage, texts, &mut |_| {})?;
        for (index, tensor) in quantized.iter().filter(|_| stage > 0) {
            let mut changed = Model::load(&self.file.with_tensors([tensor.clone()]), &self.options)?;
            let mut error = StreamError::default();
            for ((a, b), tokens) in
                after.iter().zip(self.run(&mut changed, stage, texts, &mut |_| {})?).zip(&self.chunks)
            {
                error.add(&a[0], &b[0], tokens.len());
            }
            errors[*index] = error.relative;
            if error.in_worst_tokens > CONCENTRATION * error.absolute && self.singled_out.len() < MAX_SINGLED_OUT {
                self.single_out(*index);
                texts.resize(self.groups.len() * self.chunks.len(), StageValues::new());
            }
        }
        let (before, variants) = texts.split_at_mut(self.chunks.len());
        for (group, texts) in self.groups[1..].iter().zip(variants.chunks_mut(self.chunks.len())) {
            let (mut changed, has_diverged) = (self.variant(group, &quantized)?, !texts[0].is_empty());
            if changed.is_some() || has_diverged {
                let inputs = if has_diverged { &*texts } else { &*before };
                let outputs = self.run(changed.as_mut().unwrap_or(model), stage, inputs, &mut |_| {})?;
                texts.iter_mut().zip(outputs).for_each(|(text, output)| *text = output);
            }
        }
        before.iter_mut().zip(after).for_each(|(text, output)| *text = output);
        Ok(())
    }

    fn single_out(&mut self, index: usize) {
        self.groups.iter_mut().for_each(|group| group.retain(|&member| member != index));
        self.groups.push(vec![index]);
        self.singled_out.push(index as u32);
    }

    /// Runs the head, and returns each variant's mean KL divergence.
    fn finish(&self, model: &mut Model, texts: &[StageValues]) -> Result<Vec<f64>> {
        let (stage, before) = (self.stages.len() - 1, &texts[..self.chunks.len()]);
        let quantized = self.quantize(stage)?;
        // With a large vocabulary, only some positions are scored.
        let tokens: usize = self.chunks.iter().map(|chunk| chunk.len()).sum();
        let stride = (tokens * model.vocabulary()).div_ceil(REFERENCE_VALUES);
        let mut reference = Vec::new();
        self.run(model, stage, before, &mut |logits| {
            reference.push(reference.len().is_multiple_of(stride).then(|| Reference::new(logits)));
        })?;

        let mut divergences = vec![0.0];
        for (group, texts) in self.groups.iter().zip(texts.chunks(self.chunks.len())).skip(1) {
            let (mut changed, mut rows, mut sum) = (self.variant(group, &quantized)?, reference.iter(), 0.0);
            let inputs = if texts[0].is_empty() { before } else { texts };
            self.run(changed.as_mut().unwrap_or(model), stage, inputs, &mut |logits| {
                sum += rows.next().and_then(Option::as_ref).map_or(0.0, |row| row.divergence(logits));
            })?;
            divergences.push(sum / tokens.div_ceil(stride) as f64);
        }
        if divergences.iter().all(|divergence| divergence.is_finite()) {
            Ok(divergences)
        } else {
            Err(Error::NotFinite)
        }
    }

    fn quantize(&self, stage: usize) -> Result<Vec<(usize, Tensor)>> {
        let quantize =
            |&index: &usize| Ok((index, self.encoder.tensor(self.weights[index], probe_type(self.weights[index]))?));
        self.stages[stage].iter().map(quantize).collect()
    }

    /// The model with those of `quantized` that are in the group, if any are.
    fn variant(&self, group: &[usize], quantized: &[(usize, Tensor)]) -> Result<Option<Model>> {
        let members = quantized.iter().filter(|(index, _)| group.contains(index));
        let tensors: Vec<Tensor> = members.map(|(_, tensor)| tensor.clone()).collect();
        if tensors.is_empty() {
            return Ok(None);
        }
        Ok(Some(Model::load(&self.file.with_tensors(tensors), &self.options)?))
    }

    fn run(
        &self,
        model: &mut Model,
        stage: usize,
        texts: &[StageValues],
        receive: &mut dyn FnMut(&[f32]),
    ) -> Result<Vec<StageValues>> {
        let texts = self.chunks.iter().copied().zip(texts);
        texts.map(|text| Ok(model.run_stage(stage, text, None, receive)?)).collect()
    }
}

/// Squared errors in the residual stream, summed over tokens.
#[derive(Default)]
struct StreamError {
    /// Each token's is relative to its own norm.
    relative: f64,
    absolute: f64,
    /// The part of `absolute` that is in the worst token of each chunk.
    in_worst_tokens: f64,
}

impl StreamError {
    fn add(&mut self, reference: &[f32], other: &[f32], tokens: usize) {
        let (width, mut worst) = (reference.len() / tokens, 0.0_f64);
        for (a, b) in reference.chunks_exact(width).zip(other.chunks_exact(width)) {
            let error = f64::from(a.iter().zip(b).map(|(a, b)| (a - b) * (a - b)).sum::<f32>());
            self.relative += error / f64::from(a.iter().map(|a| a * a).sum::<f32>() + f32::MIN_POSITIVE);
            self.absolute += error;
            worst = worst.max(error);
        }
        self.in_worst_tokens += worst;
    }
}
