//! The experts of gpt-oss as published: MXFP4 blocks, which GGUF holds without loss.

use packwise_arch::{Link, Order, Values};
use packwise_gguf::{Tensor, TensorInfo, TensorType};
use safetensors::Dtype;

use super::shards::SafeTensor;
use crate::{Error, Result};

/// Codes `[experts, outputs, blocks, 16]` and exponents `[experts, outputs, blocks]`.
#[derive(Clone)]
pub(super) struct Mxfp4 {
    /// The loaded parameter is transposed: `[experts, inputs, outputs]`.
    pub shape: [usize; 3],
    codes: SafeTensor,
    exponents: SafeTensor,
}

impl Mxfp4 {
    pub fn new(codes: SafeTensor, exponents: SafeTensor) -> Result<Self> {
        match (&codes.shape[..], codes.dtype, exponents.dtype) {
            (&[experts, outputs, blocks, 16], Dtype::U8, Dtype::U8) if exponents.shape == codes.shape[..3] => {
                Ok(Self { shape: [experts, blocks.saturating_mul(32), outputs], codes, exponents })
            }
            _ => Err(Error::tensor(&codes.name, "and its scales are not laid out as MXFP4")),
        }
    }

    pub fn matrix(&self, expert: usize, link: &Link) -> Result<Tensor> {
        let ([_, inputs, outputs], how) = (self.shape, link.transform);
        if !how.transposed || how.columns.is_some() || how.values != Values::Same {
            return Err(Error::tensor(&self.codes.name, "is MXFP4, which this architecture is not published in"));
        }
        let rows = how.rows.map_or_else(|| (0..outputs).collect(), Order::indices);
        let info = TensorInfo::new(&link.tensor, TensorType::MXFP4, &[inputs, rows.len()])?;
        let (codes, exponents) = (self.codes.bytes().as_chunks::<16>().0, self.exponents.bytes());
        let mut bytes = Vec::with_capacity(info.byte_len());
        for first in rows.iter().map(|row| (expert * outputs + row) * (inputs / 32)) {
            for block in first..first + inputs / 32 {
                // The checkpoint pairs neighbours in a byte, and GGUF pairs values that are 16 apart.
                let code = |index: usize| codes[block][index / 2] >> (index % 2 * 4) & 15;
                bytes.push(exponents[block]);
                bytes.extend((0..16).map(|index| code(index) | code(index + 16) << 4));
            }
        }
        self.codes.release();
        self.exponents.release();
        Ok(Tensor::from_bytes(info, bytes)?)
    }
}
