//! compressed-tensors, which llm-compressor writes. Its modules may differ in format, and each one's tensors tell which.
//!
//! In `pack-quantized`, each row of `weight_packed` is a bit stream of signed codes, stored with half their range
//! added. Zero points are packed in the same way down the columns, or in older versions not at all. The other formats
//! are [bytes](super::fp8), [NVFP4](super::nvfp4) and [MXFP4](super::mxfp4).

use packwise_gguf::TensorType;
use safetensors::Dtype;
use serde_json::Value as Json;

use super::groups::{self, Groups, ScaleGrid};
use super::numbers::{self, words_for};
use super::{Layout, Pieces, Quantization, block_size, fp8, is_unset, misfit, mxfp4, nvfp4, size};
use crate::Result;
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;

const LAYOUTS: &[Layout] = &[
    Layout {
        codes: "_packed",
        others: &["_scale", "_shape", "_zero_point", "_g_idx", "_global_scale"],
        parameter: "",
        read: read_packed,
    },
    Layout { codes: "", others: &["_scale", "_zero_point", "_g_idx"], parameter: "", read: read_bytes },
];

const FORMATS: &[&str] = &[
    "pack-quantized",
    "int-quantized",
    "float-quantized",
    "naive-quantized",
    "mxfp8-quantized",
    "nvfp4-pack-quantized",
    "mxfp4-pack-quantized",
    "mixed-precision",
];

struct PackedIntegers {
    shape: Vec<usize>,
    kind: TensorType,
    bits: usize,
    codes: SafeTensor,
    scales: ScaleGrid,
    zeros: Option<SafeTensor>,
}

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut method = Quantization::new("compressed-tensors", config, LAYOUTS);
    let config = &method.config;
    // Pruned weights that are stored dense are ordinary ones.
    if !is_unset(&config["sparsity_config"]) && config["sparsity_config"]["format"] != "dense" {
        return Err(method.refusal("sparsity_config.format", &config["sparsity_config"]["format"]));
    }
    method.allow(config, "moe_sparsity_config", &[])?;
    // A transform is folded into the weights at these two locations, and applied to activations at any other.
    for transform in members(&config["transform_config"]["config_groups"]) {
        for target in transform["apply"].as_array().into_iter().flatten() {
            if target["location"] != "weight_input" && target["location"] != "weight_output" {
                return Err(method.refusal("transform_config's location", &target["location"]));
            }
        }
    }
    for group in members(&config["config_groups"]) {
        if !group.is_object() {
            return Err(method.refusal("config_groups", &config["config_groups"]));
        }
        let weights = &group["weights"];
        if weights.is_null() {
            continue;
        }
        method.allow(if group["format"].is_null() { config } else { group }, "format", FORMATS)?;
        method.allow(weights, "type", &["int", "float"])?;
        method.allow(weights, "strategy", &["tensor", "channel", "group", "tensor_group", "block"])?;
        if weights["type"] == "float" {
            method.allow(weights, "num_bits", &["4", "8"])?;
        } else {
            method.allow(weights, "num_bits", &["1", "2", "3", "4", "5", "6", "7", "8"])?;
            method.bits.push(size(&weights["num_bits"]).unwrap_or(8));
        }
        method.blocks.extend(size(&weights["group_size"]).map(|size| [1, size]));
        method.blocks.extend(block_size(&weights["block_structure"]));
    }
    Ok(method)
}

fn members(object: &Json) -> impl Iterator<Item = &Json> {
    object.as_object().into_iter().flat_map(|object| object.values())
}

/// The zero points and the order of columns. Either is required if every group of modules calls for it.
fn zeros_and_order(pieces: &mut Pieces, settings: &Quantization) -> Result<[Option<SafeTensor>; 2]> {
    let weights = || members(&settings.config["config_groups"]).map(|group| &group["weights"]).filter(|w| !w.is_null());
    let is_asymmetric = weights().all(|weights| weights["symmetric"] == false);
    let is_reordered = weights().all(|weights| weights["actorder"] == "group" || weights["actorder"] == true);
    let mut take =
        |ending, required| if required { pieces.take(ending).map(Some) } else { Ok(pieces.optional(ending)) };
    Ok([take("_zero_point", is_asymmetric)?, take("_g_idx", is_reordered)?])
}

fn read_bytes(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let (codes, scales) = (pieces.take("")?, pieces.take("_scale")?);
    let [zeros, order] = zeros_and_order(pieces, settings)?;
    let scales = ScaleGrid::new(scales, order, &codes.shape, &settings.blocks)?;
    fp8::new(codes, scales, zeros)
}

fn read_packed(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let (codes, scales) = (pieces.take("_packed")?, pieces.take("_scale")?);
    if codes.dtype == Dtype::U8 {
        if let Some(zeros) = pieces.optional("_zero_point").filter(|zeros| zeros.bytes().iter().any(|&byte| byte != 0))
        {
            return Err(misfit(&zeros));
        }
        return match scales.dtype {
            // This library divides by its global scale.
            Dtype::F8_E4M3 => nvfp4::new(codes, scales, &pieces.take("_global_scale")?, f32::recip),
            _ => mxfp4::new(codes, scales),
        };
    }

    let shape = numbers::indices(&pieces.take("_shape")?)?;
    let bits = match (shape.split_last(), codes.shape.split_last(), codes.dtype) {
        (Some((&inputs, outer)), Some((&words, stored)), Dtype::I32) if outer == stored => {
            settings.bits.iter().copied().find(|&bits| words_for(inputs, bits) == words)
        }
        _ => None,
    };
    let bits = bits.ok_or_else(|| misfit(&codes))?;
    let [zeros, order] = zeros_and_order(pieces, settings)?;
    let scales = ScaleGrid::new(scales, order, &shape, &settings.blocks)?;
    let matrices = 0..shape.iter().rev().skip(2).product();
    let layer = PackedIntegers { shape, kind: TensorType::F32, bits, codes, scales, zeros };
    let kinds = matrices.map(|index| Ok(layer.groups(index)?.exact_kind(0.0..=((1 << bits) - 1) as f32)));
    Ok(Parameter::quantized(PackedIntegers { kind: groups::common_kind(kinds)?, ..layer }))
}

impl PackedIntegers {
    fn groups(&self, index: usize) -> Result<Groups> {
        let middle = (1 << (self.bits - 1)) as f32;
        let mut groups = self.scales.groups(index, middle)?;
        match &self.zeros {
            None => {}
            Some(zeros) if zeros.dtype == Dtype::I32 => groups.zeros = self.packed_zeros(zeros, index)?,
            Some(zeros) => groups.zeros = self.scales.share(zeros, index)?.iter().map(|zero| zero + middle).collect(),
        }
        Ok(groups)
    }

    fn packed_zeros(&self, zeros: &SafeTensor, index: usize) -> Result<Vec<f32>> {
        let [rows, count] = self.scales.shape;
        let words = words_for(rows, self.bits);
        if zeros.shape != [&self.shape[..self.shape.len() - 2], &[words, count]].concat() {
            return Err(misfit(zeros));
        }
        let streams = numbers::word_columns(&zeros.bytes()[4 * index * words * count..][..4 * words * count], count);
        let mut columns = vec![0.0; count * rows];
        for (column, stream) in columns.chunks_exact_mut(rows).zip(streams.chunks_exact(words)) {
            numbers::unpack(stream.iter().copied(), self.bits, column);
        }
        zeros.release();
        Ok(numbers::transposed(&columns, rows))
    }
}

impl Quantized for PackedIntegers {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn kind(&self) -> TensorType {
        self.kind
    }

    fn matrix(&self, index: usize) -> Result<Vec<u8>> {
        let &[.., outputs, words] = &self.codes.shape[..] else { return Err(misfit(&self.codes)) };
        let matrix = self.groups(index)?.decode(self.kind, outputs, |output, codes| {
            let row = &self.codes.bytes()[4 * words * (index * outputs + output)..];
            numbers::unpack(numbers::words(row), self.bits, codes);
        });
        self.codes.release();
        Ok(matrix)
    }
}
