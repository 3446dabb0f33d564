//! NVFP4: four-bit floats, with an E4M3 scale for each 16 and one more scale for the whole matrix.

use packwise_gguf::TensorType;

use super::mxfp4::{in_gguf_order, unpacked_shape};
use super::{misfit, numbers};
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;
use crate::{Error, Result};

const GROUP: usize = 16;
const LEVELS: [f32; 16] = [0., 0.5, 1., 1.5, 2., 3., 4., 6., 0., -0.5, -1., -1.5, -2., -3., -4., -6.];

struct Nvfp4 {
    shape: Vec<usize>,
    codes: SafeTensor,
    scales: SafeTensor,
    /// One for each matrix, or one for them all.
    global_scales: Vec<f32>,
}

/// `factor` turns a stored global scale into the number that multiplies the matrix.
pub(super) fn new(
    codes: SafeTensor,
    scales: SafeTensor,
    global: &SafeTensor,
    factor: fn(f32) -> f32,
) -> Result<Parameter> {
    let shape = unpacked_shape(&codes, &scales, GROUP)?;
    let global_scales: Vec<f32> = numbers::floats(global, 0..global.count())?.into_iter().map(factor).collect();
    let matrices = shape.iter().rev().skip(2).product();
    if ![1, matrices].contains(&global_scales.len()) || !global_scales.iter().all(|scale| scale.is_finite()) {
        return Err(misfit(global));
    }
    Ok(Parameter::quantized(Nvfp4 { shape, codes, scales, global_scales }))
}

impl Quantized for Nvfp4 {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    /// GGUF's block is four groups.
    fn kind(&self) -> TensorType {
        let fills_blocks = self.shape.last().is_some_and(|inputs| inputs.is_multiple_of(4 * GROUP));
        if fills_blocks { TensorType::NVFP4 } else { TensorType::F32 }
    }

    fn matrix(&self, index: usize) -> Result<Vec<u8>> {
        let count = self.shape.iter().rev().take(2).product::<usize>() / GROUP;
        let codes = &self.codes.bytes().as_chunks::<{ GROUP / 2 }>().0[index * count..][..count];
        let scales = &self.scales.bytes()[index * count..][..count];
        if scales.iter().any(|&scale| scale >= 0x7F) {
            return Err(Error::tensor(&self.scales.name, "holds NaN or a negative scale, so the source is damaged"));
        }
        let mut bytes = Vec::with_capacity(count * GROUP / self.kind().block_values() * self.kind().block_bytes());
        if self.kind() == TensorType::NVFP4 {
            for (codes, scales) in codes.as_chunks::<4>().0.iter().zip(scales.as_chunks::<4>().0) {
                bytes.extend(scales);
                bytes.extend(codes.iter().flat_map(in_gguf_order));
            }
        } else {
            for (pairs, scale) in codes.iter().zip(scales.iter().copied().map(numbers::e4m3)) {
                let codes = pairs.iter().flat_map(|pair| [pair & 15, pair >> 4]);
                bytes.extend(codes.flat_map(|code| (LEVELS[usize::from(code)] * scale).to_le_bytes()));
            }
        }
        self.codes.release();
        self.scales.release();
        Ok(bytes)
    }

    fn scale(&self, index: usize) -> Option<f32> {
        Some(self.global_scales[index % self.global_scales.len()])
    }
}
