//! Pixtral, the tower of Mistral's models: RoPE alone, and in Mistral Small 3 and Ministral 3 a learned patch merger.

use super::{Class, Projector};
use crate::blueprint::{Activation, Block, Body, ConnectorStep, ImageMarkup, Layer, Norm, Resample, Sizing, Tower};
use crate::describer::{Describer, MAX_SIDE, TowerSizes};
use crate::{Blueprint, Order, Result, Transform};

pub(super) const PIXTRAL: Projector =
    Projector { name: "pixtral", classes: &[("mistral3", MISTRAL3), ("llama", MISTRAL3), ("llama", LLAVA)], describe };

const MISTRAL3: Class = Class::new("mistral3", "Mistral3ForConditionalGeneration", DEFAULTS);
/// Pixtral 12B, which has no patch merger.
const LLAVA: Class = Class::new("llava", "LlavaForConditionalGeneration", DEFAULTS);
const DEFAULTS: &str = r#"{"vision_config": {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 24,
    "num_attention_heads": 16, "image_size": 1024, "patch_size": 16, "hidden_act": "gelu"}}"#;
const MARKUP: ImageMarkup = ImageMarkup {
    placeholder: "[IMG]",
    fillers: &["[IMG]"],
    line_break: "[IMG_BREAK]",
    close: "[IMG_END]",
    ..ImageMarkup::PLAIN
};
const PROJECTOR: &str = "model.multi_modal_projector";

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.require_config("vision_config.model_type", "pixtral")?;
    let sizes = d.tower_sizes(["num_hidden_layers", "num_attention_heads", "num_channels"])?;
    d.fixed_epsilon(1e-5);
    d.require_config("vision_feature_layer", -1)?;
    d.require_config("projector_hidden_act", "gelu")?;
    let activation = activation(d)?;
    let has_merger = d.is_class(&MISTRAL3) || d.file_has("mm.patch_merger.weight");
    let merge = if has_merger {
        d.merge("vision.spatial_merge_size", "spatial_merge_size", 2)?
    } else {
        d.choose_class(&LLAVA);
        d.gguf_value("vision.spatial_merge_size").require_absent_or(1)?;
        d.require_config("vision_feature_select_strategy", "full")?;
        1
    };
    // llama.cpp's converter makes RoPE's pairs neighbours, and Ollama's does not.
    let (dim, interleaved) = (sizes.heads.dim, !d.is_bundled());
    let rope = d.axial_rope((dim, interleaved), 1e4, [0, 1], |half, pair| (4 * pair + 2 * half) as f32 / dim as f32)?;
    let size = d.bounded("vision.image_size", "vision_config.image_size", None, MAX_SIDE)?;
    let longest_edge = d.bounded("vision.preproc_image_size", "image_processor.size.longest_edge", size, MAX_SIDE)?;
    d.set_config("image_processor.patch_size", sizes.patch_size);
    let processing = d.processing(Sizing::LongestEdge(longest_edge), Resample::Bicubic)?;
    let (hidden, output) = (d.hidden, d.projection_width("mm.2.weight", 0)?);
    if !has_merger && !d.reads_gguf() && !d.config_value("multimodal_projector_bias").is_set() {
        d.override_config("multimodal_projector_bias", true);
    }
    let bias = d.flag_or_tensor("mm.1.bias", "multimodal_projector_bias")?;
    // This is a copy of a row of the language model's embeddings.
    d.ignore(Some("v.token_embd.img_break"), "model.vision_tower.patch_positional_embedding.");

    let patches = d.patch_projection("model.vision_tower.patch_conv", sizes.patch_size, true, false);
    let mut tower = Tower::new([sizes.patch_size, merge, output], patches, processing, &MARKUP);
    let first_norm = d.norm("v.pre_ln", "model.vision_tower.ln_pre");
    let layers = d.each_tower_layer("model.vision_tower.transformer.layers", |d, _| {
        layer(d, sizes, (rope, interleaved), activation)
    });
    if has_merger {
        let epsilon = d.factor("vision.projector.layer_norm_epsilon", "text_config.rms_norm_eps", 1e-5)?;
        d.unset_config("text_config.rms_norm_eps");
        let (module, shape) = (format!("{PROJECTOR}.patch_merger.merging_layer"), [hidden, hidden * merge * merge]);
        tower.connector = vec![
            ConnectorStep::Norm(Norm { epsilon, ..d.norm("mm.input_norm", &format!("{PROJECTOR}.norm")) }),
            ConnectorStep::Interleave,
            ConnectorStep::Linear(d.linear("mm.patch_merger", &module, shape, false)),
        ];
    }
    tower.connector.extend([
        ConnectorStep::Linear(d.linear("mm.1", &format!("{PROJECTOR}.linear_1"), [output, hidden], bias)),
        ConnectorStep::Activation(Activation::GeluErf),
        ConnectorStep::Linear(d.linear("mm.2", &format!("{PROJECTOR}.linear_2"), [output, output], bias)),
    ]);
    Ok(d.tower(tower, layers, [Some(first_norm), None]))
}

fn activation(d: &mut Describer) -> Result<Activation> {
    const NAME: &str = "vision_config.hidden_act";
    let stored = if d.gguf_value("use_silu").or_value(false).flag()? { "silu" } else { "gelu" };
    d.gguf_value("use_gelu").require_absent_or(stored == "gelu")?;
    let setting = d.config_value(NAME).or_value(stored);
    let activation = match setting.text()? {
        "silu" => Activation::Silu,
        "gelu" => Activation::GeluErf,
        _ => return Err(setting.unsupported()),
    };
    d.set_gguf(&format!("use_{}", setting.text()?), true);
    d.set_config(NAME, setting.value);
    Ok(activation)
}

fn layer(
    d: &mut Describer,
    sizes: TowerSizes,
    (rope, interleaved): (Option<usize>, bool),
    activation: Activation,
) -> Layer {
    let (shape, heads) = ([d.hidden; 2], sizes.heads);
    let pairs =
        Transform { rows: interleaved.then(|| Order::interleaved_rope(heads.query, heads.dim)), ..Transform::NONE };
    let qkv = [("q", pairs), ("k", pairs), ("v", Transform::NONE)].map(|(part, transform)| {
        d.linear_as(&format!("attn_{part}"), &format!("attention.{part}_proj"), shape, false, transform)
    });
    let attention = sizes.attention(qkv, d.linear("attn_out", "attention.o_proj", shape, false), rope);
    let modules = ["feed_forward.gate_proj", "feed_forward.up_proj", "feed_forward.down_proj"];
    let mlp = d.gated_mlp("", modules, sizes.width, activation, false);
    Layer::new([
        Block::new(d.norm("ln1", "attention_norm"), Body::Attention(attention)),
        Block::new(d.norm("ln2", "ffn_norm"), Body::Mlp(mlp)),
    ])
}
