//! Finds the mix of types with the least KL divergence at a given size.
//!
//! Small errors in different tensors add up in the output's KL divergence, each in proportion to the tensor's
//! imatrix-weighted squared error. One run for each tensor, with only that tensor quantized, gives its constant of
//! proportionality. A sample of its rows gives the error of every other type, including that of quantizing the
//! activations. Choosing the types is then a knapsack problem.

mod knapsack;

use packwise_convert::{ConversionPlan, Encoder, QuantizationError, Source, Weight};
use packwise_engine::{Feed, Model, Options, Want};
use packwise_gguf::Gguf;
use packwise_gguf::TensorType::{self, *};

use self::knapsack::Choice;
use crate::distribution::Reference;
use crate::{Corpus, Error, Progress, Result};

/// Smallest first.
const TYPES: &[TensorType] = &[Q2_K, Q3_K, IQ4_XS, Q4_K, IQ4_NL, Q4_1, Q5_K, Q5_0, Q5_1, Q6_K, Q8_0, F16];
/// Coarse enough to stand out from rounding noise, and fine enough for errors to add.
const PROBE: TensorType = IQ4_NL;
/// How much of the text each tensor's run covers.
const PROBE_TOKENS: usize = 768;
/// The most probabilities of the unquantized model that are kept.
const REFERENCE_VALUES: usize = 1 << 26;
const SAMPLE_VALUES: usize = 1 << 17;

#[derive(Clone, Copy, Debug)]
pub enum Budget {
    /// The bits of tensor data for each of the model's values.
    BitsPerWeight(f64),
    /// The size of the whole file.
    Bytes(u64),
}

/// For each weight, the types that it can have, and what each would cost in bytes and in KL divergence.
pub struct Sensitivities(Vec<Vec<Choice>>);

impl Budget {
    /// The bytes that tensors may take. Fails if no mix is that small. `overhead` is the rest of the file.
    pub fn tensor_bytes(self, source: &Source, overhead: u64) -> Result<u64> {
        let values = source.weights().iter().map(|weight| weight.info().values()).sum::<usize>() as f64;
        let smallest: u64 = source.weights().iter().map(|weight| bytes(weight, kinds(source, weight)[0])).sum();
        let allowed = match self {
            Self::BitsPerWeight(bits) => (bits * values / 8.0) as u64,
            Self::Bytes(bytes) => bytes.saturating_sub(overhead),
        };
        if allowed < smallest {
            let bits = (800.0 * smallest as f64 / values).ceil() / 100.0;
            return Err(Error::Budget { bytes: smallest + overhead, bits });
        }
        Ok(allowed)
    }
}

impl Sensitivities {
    /// `file` is the source as a file that can be run.
    pub fn measure(
        file: &Gguf,
        source: &Source,
        encoder: Encoder,
        corpus: &Corpus,
        progress: Progress,
    ) -> Result<Self> {
        let probe = Probe::new(file, encoder.threads().get(), corpus)?;
        let weights = source.weights().iter().enumerate().map(|(done, weight)| {
            progress(done, source.weights().len());
            let kinds = kinds(source, weight);
            if let [kind] = kinds[..] {
                return Ok(vec![Choice { kind, bytes: bytes(weight, kind), kl: 0.0 }]);
            }
            let quantization_error = |kind| encoder.quantization_error(weight, kind, SAMPLE_VALUES);
            let probed = if weight.info().kind() == PROBE { Q4_0 } else { PROBE };
            let changed = file.with_tensors([encoder.tensor(weight, probed)?]);
            let sensitivity = probe.divergence(&changed)?.max(1e-9) / quantization_error(probed)?.weights.max(1e-30);
            let choice = |kind| {
                let QuantizationError { weights, activations, .. } = quantization_error(kind)?;
                Ok(Choice { kind, bytes: bytes(weight, kind), kl: sensitivity * (weights + activations) })
            };
            kinds.into_iter().map(choice).collect()
        });
        weights.collect::<Result<_>>().map(Self)
    }

    /// The best plan whose tensors take at most `tensor_bytes`, and the KL divergence that it should have.
    pub fn plan<'a>(
        &self,
        source: &'a Source,
        encoder: Encoder<'a>,
        tensor_bytes: u64,
    ) -> Result<(ConversionPlan<'a>, f64)> {
        let chosen = knapsack::solve(&self.0, tensor_bytes);
        let kinds: Vec<TensorType> = chosen.iter().map(|choice| choice.kind).collect();
        Ok((ConversionPlan::with_kinds(source, encoder, &kinds)?, chosen.iter().map(|choice| choice.kl).sum()))
    }
}

/// The types worth trying, smallest first.
fn kinds(source: &Source, weight: &Weight) -> Vec<TensorType> {
    if let Some(kind) = weight.fixed_kind() {
        return vec![kind];
    }
    // Nothing larger than the source's own type can be better than it.
    let (row_len, stored) = (weight.info().row_len(), weight.info().kind());
    let is_smaller = |kind: &TensorType| kind.row_bytes(row_len).is_some_and(|row| row < weight.info().row_bytes());
    if source.is_mtp(weight) {
        // The MTP block does not affect the logits, so it would get the smallest type and draft poorly.
        return vec![[Q4_K, IQ4_NL].into_iter().find(is_smaller).unwrap_or(stored)];
    }
    let mut kinds: Vec<TensorType> = TYPES.iter().copied().filter(is_smaller).collect();
    if stored != F32 {
        kinds.push(stored);
    }
    kinds
}

fn bytes(weight: &Weight, kind: TensorType) -> u64 {
    (weight.info().values() / kind.block_values() * kind.block_bytes()) as u64
}

/// A short text, and the unquantized model's distributions on it.
struct Probe {
    options: Options,
    corpus: Corpus,
    /// Only every `stride`th position is scored, if the vocabulary is large.
    stride: usize,
    reference: Vec<Reference>,
}

impl Probe {
    fn new(file: &Gguf, threads: usize, corpus: &Corpus) -> Result<Self> {
        // Eight-bit activations would round differently after any change, and that noise would drown the change.
        let mut options = Options::default();
        (options.exact, options.threads, options.context) = (true, Some(threads), Some(corpus.chunks[0].len()));
        let corpus = corpus.spread(PROBE_TOKENS.div_ceil(corpus.chunks[0].len()));
        let stride = (corpus.tokens() * Model::load(file, &options)?.vocabulary()).div_ceil(REFERENCE_VALUES);
        let mut probe = Self { options, corpus, stride, reference: Vec::new() };
        let mut reference = Vec::new();
        probe.run(file, |logits| reference.push(Reference::new(logits)))?;
        probe.reference = reference;
        Ok(probe)
    }

    fn run(&self, file: &Gguf, mut receive: impl FnMut(&[f32])) -> Result<()> {
        let mut model = Model::load(file, &self.options)?;
        for chunk in &self.corpus.chunks {
            let mut sequence = model.sequence();
            model.forward_each(&mut [Feed::new(&mut sequence, chunk, Want::All)], None, |_, position, logits| {
                if (chunk.len() - 1 - position).is_multiple_of(self.stride) {
                    receive(logits);
                }
            })?;
        }
        Ok(())
    }

    fn divergence(&self, file: &Gguf) -> Result<f64> {
        let (mut rows, mut sum) = (self.reference.iter(), 0.0);
        self.run(file, |logits| sum += rows.next().map_or(0.0, |reference| reference.divergence(logits)))?;
        if sum.is_finite() { Ok(sum / self.reference.len() as f64) } else { Err(Error::NotFinite) }
    }
}
