//! The checkpoints that NVIDIA's Model Optimizer exports. Its modules may differ in format, and each one's tensors tell
//! which: [bytes](super::fp8), [NVFP4](super::nvfp4) or [MXFP4](super::mxfp4).

use std::convert::identity;

use safetensors::Dtype;
use serde_json::Value as Json;

use super::groups::ScaleGrid;
use super::{Layout, Pieces, Quantization, fp8, mxfp4, nvfp4, size};
use crate::Result;
use crate::checkpoint::parameter::Parameter;

/// The scales of a stack of experts have `_weight` in their names, which a module's have from its parameter.
const LAYOUTS: &[Layout] = &[Layout {
    codes: "",
    others: &["_scale", "_scale_inv", "_scale_2", "_weight_scale", "_weight_scale_2"],
    parameter: "",
    read,
}];

/// The others scale their inputs (AWQ, SmoothQuant), add a low-rank term (SVDQuant) or pack in other ways.
const ALGORITHMS: &[&str] = &[
    "FP8",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_PB_WO",
    "MXFP8",
    "W8A16",
    "NVFP4",
    "W4A16_NVFP4",
    "MXFP4",
    "W4A16_MXFP4",
    "W4A8_MXFP4_FP8",
    "MIXED_PRECISION",
];

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut modelopt = Quantization::new("ModelOpt", config, LAYOUTS);
    let modules = modelopt.config["quantized_layers"].as_object().into_iter().flat_map(|modules| modules.values());
    for settings in [&modelopt.config].into_iter().chain(modules) {
        modelopt.allow(settings, "quant_algo", ALGORITHMS)?;
        modelopt.allow(settings, "pre_quant_scale", &[])?;
        let algorithm = settings["quant_algo"].as_str().unwrap_or_default().to_ascii_uppercase();
        if algorithm.ends_with("NVFP4") {
            modelopt.allow(settings, "group_size", &["16"])?;
        }
        let block = [size(&settings["group_size"]).unwrap_or(128); 2];
        if algorithm == "FP8_PB_WO" && !modelopt.blocks.contains(&block) {
            modelopt.blocks.push(block);
        }
    }
    Ok(modelopt)
}

fn read(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let codes = pieces.take("")?;
    let scales = pieces.optional("_weight_scale").or_else(|| pieces.optional("_scale_inv"));
    let scales = scales.map_or_else(|| pieces.take("_scale"), Ok)?;
    match (codes.dtype, scales.dtype) {
        (Dtype::U8, Dtype::F8_E4M3) => {
            let global = pieces.optional("_weight_scale_2").map_or_else(|| pieces.take("_scale_2"), Ok)?;
            nvfp4::new(codes, scales, &global, identity)
        }
        (Dtype::U8, _) => mxfp4::new(codes, scales),
        _ => {
            let scales = ScaleGrid::new(scales, None, &codes.shape, &settings.blocks)?;
            fp8::new(codes, scales, None)
        }
    }
}
