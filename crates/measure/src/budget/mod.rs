//! Finds the mix of types with the least KL divergence at a given size.
//!
//! Small errors in different tensors add up in the output's KL divergence, each in proportion to the tensor's
//! imatrix-weighted squared error. [`probe`] finds each tensor's divergence in one type, and so its constant of
//! proportionality. A sample of its rows gives the error of every other type, including that of quantizing the
//! activations. Choosing the types is then a knapsack problem.

mod knapsack;
mod probe;

use packwise_convert::{ConversionPlan, Encoder, QuantizationError, Source, Weight};
use packwise_gguf::Gguf;
use packwise_gguf::TensorType::{self, *};

use self::knapsack::Choice;
use self::probe::probe_type;
use crate::{Corpus, Error, Journal, Progress, Result};

/// Smallest first.
const TYPES: &[TensorType] = &[
    IQ2_XXS, IQ2_XS, IQ2_S, Q2_K, IQ3_XXS, IQ3_S, Q3_K, IQ4_XS, Q4_K, IQ4_NL, Q4_1, Q5_K, Q5_0, Q5_1, Q6_K, Q8_0, F16,
];
/// A type's error is measured on about this many of a weight's values, but on no more than a share of them.
const SAMPLE_VALUES: usize = 1 << 17;
const SAMPLE_SHARE: usize = 4;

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
        Self::measure_resuming(file, source, encoder, corpus, None, progress)
    }

    #[doc(hidden)]
    pub fn measure_resuming(
        file: &Gguf,
        source: &Source,
        encoder: Encoder,
        corpus: &Corpus,
        journal: Option<&Journal>,
        progress: Progress,
    ) -> Result<Self> {
        let has_choice = |weight: &&Weight| kinds(source, weight).len() > 1;
        let probed: Vec<&Weight> = source.weights().iter().filter(has_choice).collect();
        let mut divergences =
            probe::divergences((file, source), &probed, encoder, corpus, journal, progress)?.into_iter();
        let weights = source.weights().iter().map(|weight| {
            let kinds = kinds(source, weight);
            if let [kind] = kinds[..] {
                return Ok(vec![Choice { kind, bytes: bytes(weight, kind), kl: 0.0 }]);
            }
            let sample = SAMPLE_VALUES.min(weight.info().values() / SAMPLE_SHARE);
            let quantization_error = |kind| encoder.quantization_error(weight, kind, sample);
            let divergence = divergences.next().expect("each weight with a choice was probed");
            let sensitivity = divergence / quantization_error(probe_type(weight))?.weights.max(1e-30);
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
