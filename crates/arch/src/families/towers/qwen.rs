//! The tower of Qwen3-VL and Qwen3.5: any image size, learned positions as well as RoPE, and in Qwen3-VL deepstack.

use super::{Class, Projector};
use crate::blueprint::{
    Activation, Block, Body, ConnectorStep, ImageMarkup, Layer, Linear, PatchEmbedding, PositionKind, Resample, Sizing,
    Tower,
};
use crate::describer::{Describer, Setting, TowerSizes};
use crate::{Blueprint, Order, Result, Role, Transform};

pub(super) const QWEN3_VL: Projector = Projector {
    name: "qwen3vl_merger",
    classes: &[
        ("qwen3vl", Class::new("qwen3_vl", "Qwen3VLForConditionalGeneration", DEFAULTS)),
        ("qwen3vlmoe", Class::new("qwen3_vl_moe", "Qwen3VLMoeForConditionalGeneration", DEFAULTS)),
        ("qwen35", Class::new("qwen3_5", "Qwen3_5ForConditionalGeneration", DEFAULTS)),
        ("qwen35moe", Class::new("qwen3_5_moe", "Qwen3_5MoeForConditionalGeneration", DEFAULTS)),
    ],
    describe,
};

const DEFAULTS: &str = r#"{"vision_config": {"patch_size": 16, "num_position_embeddings": 2304}}"#;
const MARKUP: ImageMarkup = ImageMarkup {
    placeholder: "<|image_pad|>",
    around_placeholder: ["<|vision_start|>", "<|vision_end|>"],
    fillers: &["<|image_pad|>"],
    ..ImageMarkup::PLAIN
};
/// An image is a video of this many equal frames.
const FRAMES: usize = 2;
/// What the published processors allow. llama.cpp's converter does not store it.
const PIXELS: [usize; 2] = [1 << 16, 1 << 24];

fn describe(d: &mut Describer) -> Result<Blueprint> {
    let sizes = d.tower_sizes(["depth", "num_heads", "in_channels"])?;
    d.fixed_epsilon(1e-6);
    d.require_gelu("vision_config.hidden_act", "gelu_pytorch_tanh")?;
    d.require_config("vision_config.temporal_patch_size", FRAMES)?;
    let merge = d.merge("vision.spatial_merge_size", "vision_config.spatial_merge_size", 2)?;
    let (hidden, output) = (d.hidden, d.projection_width("mm.2.weight", 0)?);
    d.require_config("vision_config.out_hidden_size", output)?;
    let dim = sizes.heads.dim;
    let rope = d.axial_rope((dim, false), 1e4, [0, 1], |_, pair| (4 * pair) as f32 / dim as f32)?;
    let side = d.position_side("vision_config.num_position_embeddings")?;
    d.ignore_keys(&["vision.image_size"]);
    d.set_gguf_count("vision.image_size", side * sizes.patch_size);
    let sizing = sizing(d, sizes.patch_size, merge)?;
    let processing = d.processing(sizing, Resample::Bicubic)?;

    let mut tower = Tower::new([sizes.patch_size, merge, output], patches(d, sizes.patch_size), processing, &MARKUP);
    tower.positions = Some(d.position_grid("model.visual.pos_embed", side, PositionKind::CornerAligned));
    let layers = d.each_tower_layer("model.visual.blocks", |d, _| layer(d, sizes, rope));
    let merged = hidden * merge * merge;
    let mlp = |d: &mut Describer, [first, second]: [&str; 2], module: &str| {
        [
            ConnectorStep::Linear(d.linear(first, &format!("{module}.linear_fc1"), [merged, merged], true)),
            ConnectorStep::Activation(Activation::GeluErf),
            ConnectorStep::Linear(d.linear(second, &format!("{module}.linear_fc2"), [output, merged], true)),
        ]
    };
    for (index, layer) in deepstack_layers(d)?.into_iter().enumerate() {
        let (tensor, module) = (format!("v.deepstack.{layer}"), format!("model.visual.deepstack_merger_list.{index}"));
        let norm = d.layer_norm_of(&format!("{tensor}.norm"), &format!("{module}.norm"), merged, d.epsilon);
        let mut steps = vec![ConnectorStep::Concatenate, ConnectorStep::Norm(norm)];
        steps.extend(mlp(d, [&format!("{tensor}.fc1"), &format!("{tensor}.fc2")], &module));
        tower.deepstack.push((layer, steps));
    }
    let norm = d.layer_norm("v.post_ln", "model.visual.merger.norm");
    tower.connector.push(ConnectorStep::Concatenate);
    tower.connector.extend(mlp(d, ["mm.0", "mm.2"], "model.visual.merger"));
    Ok(d.tower(tower, layers, [None, Some(norm)]))
}

fn sizing(d: &mut Describer, patch_size: usize, merge: usize) -> Result<Sizing> {
    for (name, value) in [("patch_size", patch_size), ("merge_size", merge), ("temporal_patch_size", FRAMES)] {
        d.require_config(&format!("image_processor.{name}"), value)?;
    }
    let mut pixels = |end: &str, edge: &str, default: usize| {
        let (key, name) = (format!("vision.image_{end}_pixels"), format!("image_processor.size.{edge}"));
        d.config_alias(&name, &format!("image_processor.{end}_pixels"));
        let pixels = d.setting(&key, &name).or_value(default).length()?;
        d.set_gguf_count(&key, pixels);
        d.set_config(&name, pixels);
        Result::Ok(pixels)
    };
    Ok(Sizing::Pixels {
        min: pixels("min", "shortest_edge", PIXELS[0])?,
        max: pixels("max", "longest_edge", PIXELS[1])?,
    })
}

/// llama.cpp's files have a tensor for each frame, and Ollama's the whole convolution.
fn patches(d: &mut Describer, size: usize) -> PatchEmbedding {
    const WEIGHT: &str = "model.visual.patch_embed.proj.weight";
    let (hidden, area) = (d.hidden, size * size);
    let is_whole = d.file_has("v.patch_embd.weight") && !d.file_has("v.patch_embd.weight.1");
    let frames = if is_whole { FRAMES } else { 1 };
    let mut projections = Vec::new();
    for (first, tensor) in ["v.patch_embd.weight", "v.patch_embd.weight.1"].into_iter().enumerate().step_by(frames) {
        let frame = Order::Ungrouped { groups: 3, runs: [area, area, 0, 0], first, end: first + 1 };
        let (transform, stored) = match is_whole {
            true => (Transform::NONE, [hidden * 3, FRAMES, size, size]),
            false => (Transform::columns(frame), [hidden, 3, size, size]),
        };
        let inputs = 3 * frames * area;
        let weight = d.link(tensor, WEIGHT, &[hidden, inputs], Role::Precise, transform);
        d.store_as(weight, Role::Precise, &stored);
        d.reshape_parameter(weight, &[hidden, 3, FRAMES, size, size]);
        projections.push(Linear { weight, bias: None, first_row: 0, outputs: hidden, inputs });
    }
    projections[0].bias = Some(d.vector("v.patch_embd.bias", "model.visual.patch_embed.proj.bias", hidden));
    PatchEmbedding { frames, pre_norm: None, projections, post_norm: None }
}

fn layer(d: &mut Describer, sizes: TowerSizes, rope: Option<usize>) -> Layer {
    let hidden = d.hidden;
    let qkv = if d.file_has("attn_q.weight") {
        std::array::from_fn(|part| {
            let rows = Transform::rows(Order::Run { first: part * hidden, length: hidden, total: 3 * hidden });
            d.linear_as(["attn_q", "attn_k", "attn_v"][part], "attn.qkv", [hidden; 2], true, rows)
        })
    } else {
        d.linear("attn_qkv", "attn.qkv", [3 * hidden, hidden], true).split([hidden; 3])
    };
    let attention = sizes.attention(qkv, d.linear("attn_out", "attn.proj", [hidden; 2], true), rope);
    let mlp = d.ungated_mlp(["mlp.linear_fc1", "mlp.linear_fc2"], sizes.width, Activation::GeluTanh);
    Layer::new([
        Block::new(d.layer_norm("ln1", "norm1"), Body::Attention(attention)),
        Block::new(d.layer_norm("ln2", "norm2"), Body::Mlp(mlp)),
    ])
}

fn deepstack_layers(d: &mut Describer) -> Result<Vec<usize>> {
    const KEY: &str = "vision.is_deepstack_layers";
    const NAME: &str = "vision_config.deepstack_visual_indexes";
    let (setting, count) = (d.setting(KEY, NAME), d.layers);
    // Qwen3.5's classes pass over this setting.
    let layers = if !setting.is_set() || QWEN3_VL.classes[2..].iter().any(|(_, class)| d.is_class(class)) {
        Vec::new()
    } else if d.reads_gguf() {
        let flags = setting.list(count, Setting::flag)?;
        (0..count).filter(|&layer| flags[layer]).collect()
    } else {
        setting.list(setting.value.as_array().map_or(0, Vec::len), |layer| layer.within(0, count - 1))?
    };
    if !layers.is_sorted_by(|a, b| a < b) {
        return Err(setting.bad("in ascending order"));
    }
    d.set_gguf(KEY, (0..count).map(|layer| layers.contains(&layer)).collect::<Vec<_>>());
    d.set_config(NAME, layers.clone());
    Ok(layers)
}
