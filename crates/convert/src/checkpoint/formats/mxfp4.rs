//! MXFP4: four-bit floats with one exponent for each 32, which GGUF holds without loss.

use packwise_gguf::TensorType;
use safetensors::Dtype;

use super::{Layout, Pieces, Quantization, misfit};
use crate::Result;
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;

/// The experts of gpt-oss as published: codes `[experts, outputs, blocks, 16]` and exponents for each block.
pub(super) const GPT_OSS: Layout = Layout { codes: "_blocks", others: &["_scales"], parameter: "", read };

struct Mxfp4 {
    shape: Vec<usize>,
    codes: SafeTensor,
    exponents: SafeTensor,
    is_gpt_oss: bool,
}

fn read(pieces: &mut Pieces, _: &Quantization) -> Result<Parameter> {
    let (mut codes, exponents) = (pieces.take("_blocks")?, pieces.take("_scales")?);
    let [experts, outputs, blocks, 16] = codes.shape[..] else { return Err(misfit(&codes)) };
    codes.shape = vec![experts, outputs, blocks * 16];
    Ok(Parameter::quantized(Mxfp4::new(codes, exponents, true)?))
}

pub(super) fn new(codes: SafeTensor, exponents: SafeTensor) -> Result<Parameter> {
    Ok(Parameter::quantized(Mxfp4::new(codes, exponents, false)?))
}

/// The shape of a matrix or stack that has two codes in each byte, and one of `scales` for each `group` of a row.
pub(super) fn unpacked_shape(codes: &SafeTensor, scales: &SafeTensor, group: usize) -> Result<Vec<usize>> {
    let (outer, inputs) = match codes.shape.split_last() {
        Some((bytes, outer @ ([_] | [_, _]))) if codes.dtype == Dtype::U8 => (outer, 2 * bytes),
        _ => return Err(misfit(codes)),
    };
    if !inputs.is_multiple_of(group) || scales.shape != [outer, &[inputs / group]].concat() {
        return Err(misfit(scales));
    }
    Ok([outer, &[inputs]].concat())
}

/// A checkpoint pairs neighbours in a byte, and GGUF pairs codes that are half a group apart.
pub(super) fn in_gguf_order<const BYTES: usize>(group: &[u8; BYTES]) -> [u8; BYTES] {
    let code = |index: usize| group[index / 2] >> (index % 2 * 4) & 15;
    std::array::from_fn(|index| code(index) | code(index + BYTES) << 4)
}

impl Mxfp4 {
    fn new(codes: SafeTensor, exponents: SafeTensor, is_gpt_oss: bool) -> Result<Self> {
        if !matches!(exponents.dtype, Dtype::U8 | Dtype::F8_E8M0) {
            return Err(misfit(&exponents));
        }
        Ok(Self { shape: unpacked_shape(&codes, &exponents, 32)?, codes, exponents, is_gpt_oss })
    }
}

impl Quantized for Mxfp4 {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn kind(&self) -> TensorType {
        TensorType::MXFP4
    }

    fn matrix(&self, index: usize) -> Result<Vec<u8>> {
        let count = self.shape.iter().rev().take(2).product::<usize>() / 32;
        let (codes, exponents) = (self.codes.bytes().as_chunks::<16>().0, self.exponents.bytes());
        let mut bytes = Vec::with_capacity(count * self.kind().block_bytes());
        for block in index * count..(index + 1) * count {
            bytes.push(exponents[block]);
            bytes.extend(in_gguf_order(&codes[block]));
        }
        self.codes.release();
        self.exponents.release();
        Ok(bytes)
    }

    fn has_fixed_axes(&self) -> bool {
        self.is_gpt_oss
    }
}
