//! Turns weights into the bytes of another type, a slab of rows at a time.

use std::num::NonZeroUsize;

use packwise_gguf::{Tensor, TensorInfo, TensorType};
use packwise_kernels::{dequantize, quantize_weights};

use crate::source::matrix_rows;
use crate::{Error, Importance, Result, Weight, pipeline};

/// Small enough for a core's cache, and large enough that handing it over costs nothing.
const SLAB_VALUES: usize = 1 << 17;
const LARGEST_HALF: f32 = 65504.0;

/// How weights are quantized: on how many threads, and with which importance matrix.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub(crate) threads: NonZeroUsize,
    pub(crate) importance: Option<&'a Importance>,
}

/// Squared errors in a weight's products with the activations that its importance matrix describes, on any one scale.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Noise {
    /// From rounding the weights.
    pub weights: f64,
    /// From rounding the activations, which packed kernels do in blocks as long as the weights'.
    pub activations: f64,
}

/// Some rows of one matrix, and what they are to become.
struct Slab<'a> {
    rows: Tensor,
    name: &'a str,
    kind: TensorType,
    importance: Option<&'a [f32]>,
}

impl<'a> Encoder<'a> {
    pub fn new(threads: NonZeroUsize, importance: Option<&'a Importance>) -> Self {
        Self { threads, importance }
    }

    pub fn threads(&self) -> NonZeroUsize {
        self.threads
    }

    /// One weight in another type, in memory.
    pub fn tensor(&self, weight: &Weight, kind: TensorType) -> Result<Tensor> {
        let info = TensorInfo::new(weight.info.name(), kind, weight.info.dims())?;
        let mut bytes = Vec::with_capacity(info.byte_len());
        self.stream([(weight, kind)].into_iter(), |piece| {
            bytes.extend_from_slice(piece);
            Ok(())
        })?;
        Ok(Tensor::from_bytes(info, bytes)?)
    }

    /// The noise that `kind` would add to a weight's products, from evenly spaced rows with about `sample` values.
    pub fn noise(&self, weight: &Weight, kind: TensorType, sample: usize) -> Result<Noise> {
        let stride = weight.info.values().div_ceil(sample.max(1)).max(1);
        let mut total = Noise::default();
        let work = |slab: Result<Slab>| slab?.noise(stride);
        pipeline::in_order(self.threads, self.slabs(weight, kind, stride), work, |noise| {
            total.weights += noise.weights;
            total.activations += noise.activations;
            Ok(())
        })?;
        Ok(total)
    }

    /// Passes the bytes of each weight in turn to `sink`, in pieces.
    pub(crate) fn stream<'w>(
        &self,
        weights: impl Iterator<Item = (&'w Weight, TensorType)> + Send,
        mut sink: impl FnMut(&[u8]) -> Result<()>,
    ) -> Result<()> {
        let slabs = weights.flat_map(|(weight, kind)| self.slabs(weight, kind, 1));
        pipeline::in_order(self.threads, slabs, |slab| slab?.encode(), |bytes| sink(&bytes))
    }

    fn slabs<'s>(
        &'s self,
        weight: &'s Weight,
        kind: TensorType,
        stride: usize,
    ) -> impl Iterator<Item = Result<Slab<'s>>> + Send {
        let (name, height) = (weight.info.name(), matrix_rows(&weight.info));
        let step = SLAB_VALUES.div_ceil(weight.info.row_len().max(1)) * stride;
        (0..weight.matrices()).flat_map(move |index| {
            let importance = self.importance.and_then(|importance| importance.columns(name, index));
            let cut = |matrix: &Tensor, start| {
                Ok(Slab { rows: matrix.slice_rows(start..height.min(start + step)), name, kind, importance })
            };
            match weight.matrix(index) {
                Ok(matrix) => (0..height).step_by(step).map(|start| cut(&matrix, start)).collect(),
                Err(error) => vec![Err(error)],
            }
        })
    }
}

impl Slab<'_> {
    fn encode(&self) -> Result<Vec<u8>> {
        let bytes =
            if self.rows.kind() == self.kind { self.rows.data().to_vec() } else { self.pack(&floats(&self.rows)?)? };
        self.rows.release();
        Ok(bytes)
    }

    fn pack(&self, values: &[f32]) -> Result<Vec<u8>> {
        // The bits of magnitudes order as the magnitudes do, with infinity and then NaN above all others.
        let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
        if !largest.is_finite() {
            return Err(Error::tensor(self.name, format!("holds {largest}, so the source is damaged")));
        }
        if largest > LARGEST_HALF && !matches!(self.kind, TensorType::F32 | TensorType::BF16) {
            return Err(Error::TooLarge { name: self.name.into(), value: largest, kind: self.kind });
        }
        let mut bytes = vec![0; values.len() / self.kind.block_values() * self.kind.block_bytes()];
        quantize_weights(self.kind, values, self.importance, &mut bytes)?;
        Ok(bytes)
    }

    /// The noise of every `stride`th row.
    fn noise(&self, stride: usize) -> Result<Noise> {
        let mut values = Vec::new();
        for row in (0..self.rows.rows()).step_by(stride) {
            values.extend(floats(&self.rows.slice_rows(row..row + 1))?);
        }
        self.rows.release();
        let mut restored = vec![0.0; values.len()];
        dequantize(self.kind, &self.pack(&values)?, &mut restored)?;
        let uniform = vec![1.0; self.rows.row_len()];
        let importance = self.importance.unwrap_or(&uniform);

        let errors = values.iter().zip(&restored).map(|(a, b)| (a - b) * (a - b));
        let weights = errors.zip(importance.iter().cycle()).map(|(error, weight)| f64::from(error * weight)).sum();
        let block = self.kind.block_values();
        let sizes = values.chunks(block).map(|block| block.iter().map(|value| value * value).sum::<f32>());
        let rounding = importance.chunks(block).map(rounding_variance).cycle();
        let multiplied = block > 1 && self.importance.is_some();
        let activations = if multiplied { sizes.zip(rounding).map(|(a, b)| f64::from(a * b)).sum() } else { 0.0 };
        Ok(Noise { weights, activations })
    }
}

/// The variance that rounding to eight bits adds to each of a block of activations with these mean squares.
///
/// The step is a 127th of the largest in the block. That is the strongest channel, if one stands out, and otherwise
/// about the largest of so many normal variables.
fn rounding_variance(mean_squares: &[f32]) -> f32 {
    let count = mean_squares.len() as f32;
    let typical = 1.5 * count.ln() * mean_squares.iter().sum::<f32>() / count;
    mean_squares.iter().copied().fold(typical, f32::max) / (12.0 * 127.0 * 127.0)
}

/// A tensor's values.
pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.values()];
    dequantize(tensor.kind(), tensor.data(), &mut values)?;
    Ok(values)
}
