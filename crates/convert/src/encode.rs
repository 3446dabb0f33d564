//! Quantizes weights to another type, a slab of rows at a time.

use std::num::NonZeroUsize;

use packwise_gguf::{Tensor, TensorInfo, TensorType};
use packwise_kernels::{Cpu, Feedback, dequantize, quantize_weights};

use crate::{Error, Imatrix, Result, Source, Weight, pipeline};

/// Small enough for a core's cache, and large enough that handing it over costs nothing.
const SLAB_VALUES: usize = 1 << 17;
/// With error feedback, enough rows for efficient matmuls.
const FEEDBACK_ROWS: usize = 512;
const F16_MAX: f32 = 65504.0;

/// How weights are quantized: on how many threads, and with which imatrix.
#[derive(Clone, Copy)]
pub struct Encoder<'a> {
    pub(crate) threads: NonZeroUsize,
    pub(crate) imatrix: Option<&'a Imatrix>,
}

/// The squared error in a weight's outputs, for the activations that its imatrix describes. Only ratios are meaningful.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct QuantizationError {
    /// From rounding the weights.
    pub weights: f64,
    /// From rounding the activations, which the kernels quantize to int8: in blocks of 256 if the weights' blocks are
    /// that long, and otherwise of 32.
    pub activations: f64,
}

/// Some rows of one matrix, and what they are to become.
struct Slab<'a> {
    rows: Tensor,
    name: &'a str,
    kind: TensorType,
    imatrix: Option<&'a [f32]>,
}

impl<'a> Encoder<'a> {
    pub fn new(threads: NonZeroUsize, imatrix: Option<&'a Imatrix>) -> Self {
        Self { threads, imatrix }
    }

    pub fn threads(&self) -> NonZeroUsize {
        self.threads
    }

    /// One weight in another type, in memory.
    pub fn tensor(&self, weight: &Weight, kind: TensorType) -> Result<Tensor> {
        self.tensor_from(weight, kind, |_| None)
    }

    /// The same, where `ready` may have the blocks of a matrix already.
    #[doc(hidden)]
    pub fn tensor_from(
        &self,
        weight: &Weight,
        kind: TensorType,
        mut ready: impl FnMut(usize) -> Option<Vec<u8>>,
    ) -> Result<Tensor> {
        let info = TensorInfo::new(weight.info.name(), kind, weight.info.dims())?;
        let mut bytes = Vec::with_capacity(info.byte_len());
        for index in 0..weight.matrices() {
            match ready(index) {
                Some(blocks) => bytes.extend(blocks),
                None => pipeline::in_order(
                    self.threads,
                    self.matrix_slabs(weight, index, kind, 1).into_iter(),
                    |slab| slab?.encode(),
                    |blocks| {
                        bytes.extend(blocks);
                        Ok(())
                    },
                )?,
            }
        }
        Ok(Tensor::from_bytes(info, bytes)?)
    }

    /// Sums that tell this encoder's imatrix from another.
    #[doc(hidden)]
    pub fn imatrix_digest(&self, source: &Source) -> Vec<f32> {
        let columns = source.weights.iter().filter_map(|weight| self.imatrix?.columns(weight.info.name(), 0));
        columns.map(|means| means.iter().sum()).collect()
    }

    /// The error that `kind` would add to a weight's outputs, from evenly spaced rows with about `sample` values.
    pub fn quantization_error(&self, weight: &Weight, kind: TensorType, sample: usize) -> Result<QuantizationError> {
        let stride = weight.info.values().div_ceil(sample.max(1)).max(1);
        let mut total = QuantizationError::default();
        let work = |slab: Result<Slab>| slab?.quantization_error(stride);
        pipeline::in_order(self.threads, self.slabs(weight, kind, stride), work, |quantization_error| {
            total.weights += quantization_error.weights;
            total.activations += quantization_error.activations;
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
        (0..weight.matrices()).flat_map(move |index| self.matrix_slabs(weight, index, kind, stride))
    }

    fn matrix_slabs<'s>(
        &'s self,
        weight: &'s Weight,
        index: usize,
        kind: TensorType,
        stride: usize,
    ) -> Vec<Result<Slab<'s>>> {
        let name = weight.info.name();
        let step = SLAB_VALUES.div_ceil(weight.info.row_len().max(1)) * stride;
        let imatrix = self.imatrix.and_then(|imatrix| imatrix.columns(name, index));
        let cut = |matrix: &Tensor, start| {
            Ok(Slab { rows: matrix.slice_rows(start..matrix.rows().min(start + step)), name, kind, imatrix })
        };
        match weight.matrix(index) {
            Ok(matrix) => (0..matrix.rows()).step_by(step).map(|start| cut(&matrix, start)).collect(),
            Err(error) => vec![Err(error)],
        }
    }
}

impl Weight {
    /// The blocks of one matrix, by GPTQ.
    #[doc(hidden)]
    pub fn quantize_with_feedback(
        &self,
        index: usize,
        kind: TensorType,
        cpu: &mut Cpu,
        feedback: &Feedback,
    ) -> Result<Vec<u8>> {
        let matrix = self.matrix(index)?;
        let row_bytes = TensorInfo::new(self.info.name(), kind, matrix.dims())?.row_bytes();
        let mut bytes = vec![0; matrix.rows() * row_bytes];
        for (first, out) in (0..).step_by(FEEDBACK_ROWS).zip(bytes.chunks_mut(FEEDBACK_ROWS * row_bytes)) {
            let values = floats(&matrix.slice_rows(first..first + out.len() / row_bytes))?;
            check_values(self.info.name(), &values, kind)?;
            feedback.quantize(cpu, kind, &values, out)?;
        }
        matrix.release();
        Ok(bytes)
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
        check_values(self.name, values, self.kind)?;
        let mut bytes = vec![0; values.len() / self.kind.block_values() * self.kind.block_bytes()];
        quantize_weights(self.kind, values, self.imatrix, &mut bytes)?;
        Ok(bytes)
    }

    /// The error of every `stride`th row.
    fn quantization_error(&self, stride: usize) -> Result<QuantizationError> {
        let mut values = Vec::new();
        for row in (0..self.rows.rows()).step_by(stride) {
            values.extend(floats(&self.rows.slice_rows(row..row + 1))?);
        }
        self.rows.release();
        let mut restored = vec![0.0; values.len()];
        dequantize(self.kind, &self.pack(&values)?, &mut restored)?;
        let uniform = vec![1.0; self.rows.row_len()];
        let imatrix = self.imatrix.unwrap_or(&uniform);

        let errors = values.iter().zip(&restored).map(|(a, b)| (a - b) * (a - b));
        let weights = errors.zip(imatrix.iter().cycle()).map(|(error, weight)| f64::from(error * weight)).sum();
        let block = if self.kind.block_values() == 256 { 256 } else { 32 };
        let sizes = values.chunks(block).map(|block| block.iter().map(|value| value * value).sum::<f32>());
        let rounding = imatrix.chunks(block).map(rounding_variance).cycle();
        let multiplied = self.kind.block_values() > 1 && self.imatrix.is_some();
        let activations = if multiplied { sizes.zip(rounding).map(|(a, b)| f64::from(a * b)).sum() } else { 0.0 };
        Ok(QuantizationError { weights, activations })
    }
}

/// Fails unless the values are finite, and small enough for the type.
pub(crate) fn check_values(name: &str, values: &[f32], kind: TensorType) -> Result<()> {
    // The bits of magnitudes order as the magnitudes do, with infinity and then NaN above all others.
    let largest = f32::from_bits(values.iter().map(|value| value.abs().to_bits()).max().unwrap_or(0));
    if !largest.is_finite() {
        return Err(Error::tensor(name, format!("holds {largest}, so the source is damaged")));
    }
    if largest > F16_MAX && !matches!(kind, TensorType::F32 | TensorType::BF16) {
        return Err(Error::TooLarge { name: name.into(), value: largest, kind });
    }
    Ok(())
}

/// The variance that rounding to eight bits adds to each of a block of activations with these mean squares.
///
/// The int8 scale is the block's largest magnitude over 127. That is an outlier channel if there is one, and otherwise
/// about the maximum of that many normal variables.
fn rounding_variance(mean_squares: &[f32]) -> f32 {
    let count = mean_squares.len() as f32;
    let typical = 1.5 * count.ln() * mean_squares.iter().sum::<f32>() / count;
    mean_squares.iter().copied().fold(typical, f32::max) / (12.0 * 127.0 * 127.0)
}

/// A tensor's values.
pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    if tensor.kind() == TensorType::I32 {
        return Ok(tensor.data().as_chunks().0.iter().map(|&bytes| i32::from_le_bytes(bytes) as f32).collect());
    }
    let mut values = vec![0.0; tensor.values()];
    dequantize(tensor.kind(), tensor.data(), &mut values)?;
    Ok(values)
}
