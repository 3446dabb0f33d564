//! Weights of one byte each, FP8 or int8, in the parameter's own shape and with a grid of scales beside them.
//!
//! `weight_scale` and `weight_scale_inv` both multiply the codes.

use packwise_gguf::TensorType;
use safetensors::Dtype;
use serde_json::Value as Json;

use super::groups::{self, Groups, ScaleGrid};
use super::{Layout, Pieces, Quantization, block_size, misfit, numbers};
use crate::Result;
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;

const LAYOUTS: &[Layout] = &[Layout { codes: "", others: &["_scale", "_scale_inv"], parameter: "", read }];

struct ScaledBytes {
    kind: TensorType,
    codes: SafeTensor,
    scales: ScaleGrid,
    zeros: Option<SafeTensor>,
}

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut fp8 = Quantization::new("FP8", config, LAYOUTS);
    fp8.allow(&fp8.config, "expert_dtype", &["fp8"])?;
    // GPTQModel's FP8 has this setting, and divides by its scales.
    fp8.allow(&fp8.config, "weight_scale_semantics", &[])?;
    fp8.blocks.extend(fp8.config.get("weight_block_size").map_or(Some([128, 128]), block_size));
    Ok(fp8)
}

fn read(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let codes = pieces.take("")?;
    // Under these methods, int8 stands for pairs of FP4 codes.
    if codes.dtype == Dtype::I8 {
        return Err(misfit(&codes));
    }
    let scales = pieces.optional("_scale_inv").map_or_else(|| pieces.take("_scale"), Ok)?;
    let scales = ScaleGrid::new(scales, None, &codes.shape, &settings.blocks)?;
    new(codes, scales, None)
}

pub(super) fn new(codes: SafeTensor, scales: ScaleGrid, zeros: Option<SafeTensor>) -> Result<Parameter> {
    if !matches!(codes.dtype, Dtype::F8_E4M3 | Dtype::F8_E5M2 | Dtype::I8) {
        return Err(misfit(&codes));
    }
    let mut layer = ScaledBytes { kind: TensorType::F32, codes, scales, zeros };
    if layer.codes.dtype == Dtype::I8 {
        let matrices = 0..layer.codes.shape.iter().rev().skip(2).product();
        layer.kind = groups::common_kind(matrices.map(|index| Ok(layer.groups(index)?.exact_kind(-128.0..=127.0))))?;
    }
    Ok(Parameter::quantized(layer))
}

impl ScaledBytes {
    fn groups(&self, index: usize) -> Result<Groups> {
        let mut groups = self.scales.groups(index, 0.0)?;
        if let Some(zeros) = &self.zeros {
            groups.zeros = self.scales.share(zeros, index)?;
        }
        Ok(groups)
    }
}

impl Quantized for ScaledBytes {
    fn shape(&self) -> &[usize] {
        &self.codes.shape
    }

    fn kind(&self) -> TensorType {
        self.kind
    }

    fn matrix(&self, index: usize) -> Result<Vec<u8>> {
        let (Some(values), &[.., outputs, inputs]) = (numbers::byte_values(self.codes.dtype), self.shape()) else {
            return Err(misfit(&self.codes));
        };
        let matrix = self.groups(index)?.decode(self.kind, outputs, |output, codes| {
            let bytes = &self.codes.bytes()[(index * outputs + output) * inputs..];
            codes.iter_mut().zip(bytes).for_each(|(code, &byte)| *code = values[usize::from(byte)]);
        });
        self.codes.release();
        Ok(matrix)
    }
}
