//! DeepSeek V4 as published: `NAME.scale` beside `NAME.weight`, which is FP8, or for experts pairs of MXFP4 codes.

use safetensors::Dtype;
use serde_json::Value as Json;

use super::groups::ScaleGrid;
use super::{Layout, Pieces, Quantization, block_size, fp8, mxfp4};
use crate::Result;
use crate::checkpoint::parameter::Parameter;

const LAYOUTS: &[Layout] = &[Layout { codes: ".weight", others: &[".scale"], parameter: ".weight", read }];

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut fp8 = Quantization::new("FP8", config, LAYOUTS);
    fp8.allow(&fp8.config, "expert_dtype", &["fp8", "fp4"])?;
    fp8.blocks.extend(fp8.config.get("weight_block_size").map_or(Some([128, 128]), block_size));
    Ok(fp8)
}

fn read(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let (mut codes, scales) = (pieces.take(".weight")?, pieces.take(".scale")?);
    if codes.dtype == Dtype::I8 {
        codes.dtype = Dtype::U8;
        return mxfp4::new(codes, scales);
    }
    let scales = ScaleGrid::new(scales, None, &codes.shape, &settings.blocks)?;
    fp8::new(codes, scales, None)
}
