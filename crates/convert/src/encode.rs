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

    /// The mean squared error that `kind` would give a weight, with each column counted by its importance.
    ///
    /// It is estimated from evenly spaced rows that hold about `sample` values in all.
    pub fn error(&self, weight: &Weight, kind: TensorType, sample: usize) -> Result<f64> {
        let stride = weight.info.values().div_ceil(sample.max(1)).max(1);
        let (mut sum, mut count) = (0.0, 0);
        let work = |slab: Result<Slab>| slab?.squared_error(stride);
        pipeline::in_order(self.threads, self.slabs(weight, kind, stride), work, |(error, values)| {
            (sum, count) = (sum + error, count + values);
            Ok(())
        })?;
        Ok(sum / count.max(1) as f64)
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

    /// The sum of squared errors in every `stride`th row, and the number of values in those rows.
    fn squared_error(&self, stride: usize) -> Result<(f64, usize)> {
        let mut values = Vec::new();
        for row in (0..self.rows.rows()).step_by(stride) {
            values.extend(floats(&self.rows.slice_rows(row..row + 1))?);
        }
        self.rows.release();
        let mut restored = vec![0.0; values.len()];
        dequantize(self.kind, &self.pack(&values)?, &mut restored)?;
        let weights = self.importance.unwrap_or(&[1.0]).iter().cycle();
        let errors = values.iter().zip(&restored).zip(weights).map(|((a, b), weight)| weight * (a - b) * (a - b));
        Ok((errors.map(f64::from).sum(), values.len()))
    }
}

/// A tensor's values.
pub fn floats(tensor: &Tensor) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.values()];
    dequantize(tensor.kind(), tensor.data(), &mut values)?;
    Ok(values)
}
