//! SigLIP, with the connectors of Gemma 3, of Idefics3 and SmolVLM, and of LFM2-VL.

use super::{Class, Projector};
use crate::blueprint::{
    Activation, Block, Body, ConnectorStep, ImageAttention, ImageMarkup, Layer, PerHead, PositionKind, Resample,
    Sizing, Tower,
};
use crate::describer::{Describer, MAX_SIDE, TowerSizes};
use crate::{Blueprint, Result, Role, Transform, Values};

pub(super) const GEMMA3: Projector = Projector {
    name: "gemma3",
    classes: &[("gemma3", siglip_class("gemma3", "Gemma3ForConditionalGeneration"))],
    describe: gemma3,
};
pub(super) const IDEFICS3: Projector = Projector {
    name: "idefics3",
    classes: &[
        ("llama", Class::new("idefics3", "Idefics3ForConditionalGeneration", IDEFICS3_DEFAULTS)),
        ("llama", Class::new("smolvlm", "SmolVLMForConditionalGeneration", IDEFICS3_DEFAULTS)),
    ],
    describe: idefics3,
};
pub(super) const LFM2: Projector = Projector {
    name: "lfm2",
    classes: &[("lfm2", siglip_class("lfm2_vl", "Lfm2VlForConditionalGeneration"))],
    describe: lfm2,
};

const IDEFICS3_DEFAULTS: &str = r#"{"vision_config": {"hidden_size": 1152, "intermediate_size": 3072,
    "num_hidden_layers": 12, "num_attention_heads": 16, "image_size": 224, "patch_size": 32, "layer_norm_eps": 1e-6}}"#;
const SCALE_FACTOR: &str = "vision.projector.scale_factor";

const fn siglip_class(model_type: &'static str, name: &'static str) -> Class {
    let defaults = r#"{"vision_config": {"hidden_size": 768, "intermediate_size": 3072, "num_hidden_layers": 12,
        "num_attention_heads": 12, "image_size": 224, "patch_size": 16, "num_patches": 256, "layer_norm_eps": 1e-6},
        "mm_tokens_per_image": 256, "projector_hidden_size": 2560, "projector_use_layernorm": true,
        "projector_bias": true}"#;
    Class { renamed: &[("vision_tower.vision_model.", "vision_tower.")], ..Class::new(model_type, name, defaults) }
}

fn gemma3(d: &mut Describer) -> Result<Blueprint> {
    const MARKUP: ImageMarkup = ImageMarkup {
        placeholder: "<start_of_image>",
        // Some files' vocabulary ends before the first of these.
        fillers: &["<image_soft_token>", "<pad>"],
        open: "\n\n<start_of_image>",
        close: "<end_of_image>\n\n",
        ..ImageMarkup::PLAIN
    };
    let sizes = sizes(d)?;
    let size = d.bounded("vision.image_size", "vision_config.image_size", None, MAX_SIDE)?;
    let side = size / sizes.patch_size;
    let tokens = d.config_value("mm_tokens_per_image").optional(|tokens| tokens.count())?;
    let merge = d.merge(SCALE_FACTOR, "pooling_kernel_size", tokens.map_or(4, |tokens| side / tokens.isqrt()))?;
    d.unset_config("pooling_kernel_size");
    require_whole_tokens(d, side, merge)?;
    d.set_config("mm_tokens_per_image", (side / merge).pow(2));
    d.require_config("image_processor.size.height", size)?;
    d.require_config("image_processor.size.width", size)?;
    d.config_value("image_processor.do_pan_and_scan").require_absent_or(false)?;
    let processing = d.processing(Sizing::Square(size), Resample::Bilinear)?;
    let (hidden, output) = (d.hidden, d.projection_width("mm.input_projection.weight", 1)?);

    let patches = d.patch_projection("model.vision_tower.embeddings.patch_embedding", sizes.patch_size, true, true);
    let mut tower = Tower::new([sizes.patch_size, merge, output], patches, processing, &MARKUP);
    d.norm_values = Values::PlusOne;
    let norm = d.norm("mm.soft_emb_norm", "model.multi_modal_projector.mm_soft_emb_norm");
    d.norm_values = Values::Same;
    let parameter = "model.multi_modal_projector.mm_input_projection_weight";
    let weight = d.link("mm.input_projection.weight", parameter, &[hidden, output], Role::Precise, Transform::NONE);
    let projection = PerHead { weight, heads: 1, first_row: 0, rows: hidden, columns: output, transposed: true };
    tower.connector = vec![ConnectorStep::Average, ConnectorStep::Norm(norm), ConnectorStep::Transposed(projection)];
    tower.image_attention = ImageAttention::AllLayers;
    d.set_config("vision_config.vision_use_head", false);
    Ok(encoder(d, "model.vision_tower", sizes, side, tower))
}

fn idefics3(d: &mut Describer) -> Result<Blueprint> {
    const MARKUP: ImageMarkup = ImageMarkup {
        before_tile: "<fake_token_around_image><row_{row}_col_{column}>",
        after_row_of_tiles: "\n",
        after_tiles: "\n",
        before_whole: "<fake_token_around_image><global-img>",
        close: "<fake_token_around_image>",
        ..ImageMarkup::PLAIN
    };
    let sizes = sizes(d)?;
    let tile = d.bounded("vision.image_size", "vision_config.image_size", None, MAX_SIDE)?;
    let (side, merge) = (tile / sizes.patch_size, d.merge(SCALE_FACTOR, "scale_factor", 2)?);
    require_whole_tokens(d, side, merge)?;
    d.require_config("image_processor.max_image_size.longest_edge", tile)?;
    // Early files lack this key. All the published processors have four tiles along the longest edge.
    let longest_edge =
        d.bounded("vision.preproc_image_size", "image_processor.size.longest_edge", 4 * tile, MAX_SIDE)?;
    let splits = d.switch("vision.preproc_splitting", "image_processor.do_image_splitting", true)?;
    let processing = d.processing(Sizing::Split { longest_edge, tile, splits }, Resample::Lanczos)?;
    let output = d.projection_width("mm.model.fc.weight", 0)?;

    let patches = d.patch_projection("model.vision_model.embeddings.patch_embedding", sizes.patch_size, true, true);
    let mut tower = Tower::new([sizes.patch_size, merge, output], patches, processing, &MARKUP);
    let shape = [output, d.hidden * merge * merge];
    let projection = d.linear("mm.model.fc", "model.connector.modality_projection.proj", shape, false);
    tower.connector = vec![ConnectorStep::Concatenate, ConnectorStep::Linear(projection)];
    Ok(encoder(d, "model.vision_model", sizes, side, tower))
}

fn lfm2(d: &mut Describer) -> Result<Blueprint> {
    const MARKUP: ImageMarkup = ImageMarkup {
        open: "<|image_start|>",
        before_tile: "<|img_row_{row}_col_{column}|>",
        after_tiles: "<|img_thumbnail|>",
        close: "<|image_end|>",
        ..ImageMarkup::PLAIN
    };
    let sizes = sizes(d)?;
    let (side, merge) = (d.position_side("vision_config.num_patches")?, d.merge(SCALE_FACTOR, "downsample_factor", 2)?);
    d.ignore_keys(&["vision.image_size"]);
    d.set_gguf_count("vision.image_size", side * sizes.patch_size);
    d.require_config("projector_hidden_act", "gelu")?;
    d.config_value("vision_feature_layer").require_absent_or(-1)?;
    d.config_value("use_image_special_tokens").require_absent_or(true)?;
    let sizing = lfm2_sizing(d, sizes.patch_size, merge)?;
    let processing = d.processing(sizing, Resample::Bilinear)?;
    let (merged, output) = (d.hidden * merge * merge, d.projection_width("mm.2.weight", 0)?);
    let width = d.size_or_stored("projector_hidden_size", "mm.2.weight", 1)?;
    let bias = d.flag_or_tensor("mm.1.bias", "projector_bias")?;

    let patches = d.patch_projection("model.vision_tower.embeddings.patch_embedding", sizes.patch_size, false, true);
    let mut tower = Tower::new([sizes.patch_size, merge, output], patches, processing, &MARKUP);
    tower.connector.push(ConnectorStep::Concatenate);
    if d.flag_or_tensor("mm.input_norm.weight", "projector_use_layernorm")? {
        let norm = d.layer_norm_of("mm.input_norm", "model.multi_modal_projector.layer_norm", merged, 1e-5);
        tower.connector.push(ConnectorStep::Norm(norm));
    }
    tower.connector.extend([
        ConnectorStep::Linear(d.linear("mm.1", "model.multi_modal_projector.linear_1", [width, merged], bias)),
        ConnectorStep::Activation(Activation::GeluErf),
        ConnectorStep::Linear(d.linear("mm.2", "model.multi_modal_projector.linear_2", [output, width], bias)),
    ]);
    d.set_config("vision_config.vision_use_head", false);
    // For a model that takes its features from an earlier layer, llama.cpp's converter leaves the next one in the file.
    d.ignore(Some(&format!("v.blk.{}.", d.layers)), "model.vision_tower.head.");
    Ok(encoder(d, "model.vision_tower", sizes, side, tower))
}

/// The defaults are those of the published processors. llama.cpp's converter stores none of these.
fn lfm2_sizing(d: &mut Describer, patch_size: usize, merge: usize) -> Result<Sizing> {
    const MAX_TILES: usize = 64;
    d.require_config("image_processor.encoder_patch_size", patch_size)?;
    d.require_config("image_processor.downsample_factor", merge)?;
    let mut count = |name: &str, default, most| {
        d.bounded(&format!("vision.preproc_{name}"), &format!("image_processor.{name}"), default, most)
    };
    let tokens = [count("min_image_tokens", 64, MAX_SIDE)?, count("max_image_tokens", 256, MAX_SIDE)?];
    let fewest_tiles = count("min_tiles", 2, MAX_TILES)?;
    let tiles = [fewest_tiles, count("max_tiles", 10, MAX_TILES)?.max(fewest_tiles)];
    let tile = count("tile_size", 512, MAX_SIDE)?;
    if !tile.is_multiple_of(patch_size * merge) {
        let setting = d.setting("vision.preproc_tile_size", "image_processor.tile_size").or_value(tile);
        return Err(setting.bad(format!("a multiple of {}", patch_size * merge)));
    }
    let splits = d.switch("vision.preproc_splitting", "image_processor.do_image_splitting", true)?;
    let thumbnail = d.switch("vision.preproc_thumbnail", "image_processor.use_thumbnail", true)?;
    let tolerance = d.factor("vision.preproc_pixels_tolerance", "image_processor.max_pixels_tolerance", 2.0)?;
    Ok(Sizing::Grid { tokens, tolerance, tile, tiles: if splits { tiles } else { [1, 1] }, thumbnail })
}

fn sizes(d: &mut Describer) -> Result<TowerSizes> {
    d.norm_epsilon("vision.attention.layer_norm_epsilon", "vision_config.layer_norm_eps")?;
    d.require_gelu("vision_config.hidden_act", "gelu_pytorch_tanh")?;
    d.tower_sizes(["num_hidden_layers", "num_attention_heads", "num_channels"])
}

fn require_whole_tokens(d: &mut Describer, side: usize, merge: usize) -> Result<()> {
    let setting = d.setting("vision.image_size", "vision_config.image_size");
    let is_whole = side > 0 && side.is_multiple_of(merge);
    if is_whole { Ok(()) } else { Err(setting.bad(format!("a size whose patches form squares of {merge}"))) }
}

fn encoder(d: &mut Describer, module: &str, sizes: TowerSizes, side: usize, mut tower: Tower) -> Blueprint {
    let hidden = d.hidden;
    let table = format!("{module}.embeddings.position_embedding");
    tower.positions = Some(d.position_grid(&table, side, PositionKind::Resized));
    // The pooling head served SigLIP's own training.
    d.ignore(None, &format!("{module}.head."));
    let layers = d.each_tower_layer(&format!("{module}.encoder.layers"), |d, _| {
        let qkv = ["q", "k", "v"]
            .map(|part| d.linear(&format!("attn_{part}"), &format!("self_attn.{part}_proj"), [hidden; 2], true));
        let attention = sizes.attention(qkv, d.linear("attn_out", "self_attn.out_proj", [hidden; 2], true), None);
        let mlp = d.ungated_mlp(["mlp.fc1", "mlp.fc2"], sizes.width, Activation::GeluTanh);
        Layer::new([
            Block::new(d.layer_norm("ln1", "layer_norm1"), Body::Attention(attention)),
            Block::new(d.layer_norm("ln2", "layer_norm2"), Body::Mlp(mlp)),
        ])
    });
    let norm = d.layer_norm("v.post_ln", &format!("{module}.post_layernorm"));
    d.tower(tower, layers, [None, Some(norm)])
}
