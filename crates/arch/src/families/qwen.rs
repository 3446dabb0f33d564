//! Qwen2, Qwen3 and the text model of Qwen3-VL, dense and as mixtures of experts.

use super::{Class, Family, qwen35};
use crate::blueprint::{Activation, Block, Body, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        architecture: "qwen2",
        classes: &[Class::new("qwen2", "Qwen2ForCausalLM", r#"{"rms_norm_eps": 1e-6}"#)],
        describe: |d| describe(d, Version::Two, false),
    },
    Family {
        architecture: "qwen2moe",
        classes: &[Class::new("qwen2_moe", "Qwen2MoeForCausalLM", r#"{"rms_norm_eps": 1e-6, "qkv_bias": true}"#)],
        describe: |d| describe(d, Version::Two, true),
    },
    Family { architecture: "qwen3", classes: &[QWEN3], describe: |d| describe(d, Version::Three, false) },
    Family { architecture: "qwen3moe", classes: &[QWEN3_MOE], describe: |d| describe(d, Version::Three, true) },
    // transformers has no causal LM for Qwen3-VL's text model. On text it computes what Qwen3 does.
    Family {
        architecture: "qwen3vl",
        classes: &[QWEN3, Class::new("qwen3_vl_text", "Qwen3VLTextModel", VL_DEFAULTS)],
        describe: |d| describe(d, Version::Vision, false),
    },
    Family {
        architecture: "qwen3vlmoe",
        classes: &[QWEN3_MOE, Class::new("qwen3_vl_moe_text", "Qwen3VLMoeTextModel", VL_DEFAULTS)],
        describe: |d| describe(d, Version::Vision, true),
    },
];

const QWEN3: Class = Class::new("qwen3", "Qwen3ForCausalLM", r#"{"rms_norm_eps": 1e-6, "head_dim": 128}"#);
const QWEN3_MOE: Class =
    Class::new("qwen3_moe", "Qwen3MoeForCausalLM", r#"{"rms_norm_eps": 1e-6, "norm_topk_prob": false}"#);
const VL_DEFAULTS: &str = r#"{"rms_norm_eps": 1e-6, "head_dim": 128, "rope_theta": 5e5}"#;

#[derive(PartialEq)]
enum Version {
    /// Biased projections. A mixture has a shared expert, and leaves its routing weights as the softmax gave them.
    Two,
    /// Normalized queries and keys. A mixture renormalizes its routing weights.
    Three,
    /// Qwen3 with M-RoPE.
    Vision,
}

fn describe(d: &mut Describer, mut version: Version, is_moe: bool) -> Result<Blueprint> {
    // Qwen3-VL's text model keeps its sections when it is loaded as a Qwen3.
    if version == Version::Three && d.config_rope().field("mrope_section").is_set() {
        d.choose_architecture(if is_moe { "qwen3vlmoe" } else { "qwen3vl" });
        version = Version::Vision;
    }
    let is_v3 = version != Version::Two;
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("use_sliding_window", false)?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle::halves(heads.dim))?;
    if version == Version::Vision {
        qwen35::rope_sections(d, [24, 20, 20])?;
        // The projector says how many layers it adds to. llama.cpp reads that from the language model's file.
        let layers = d.config_value("vision_config").field("deepstack_visual_indexes").value;
        let configured = layers.as_array().map(Vec::len);
        let count = d.gguf_value("n_deepstack_layers").or_value(configured).count_or_zero()?;
        d.set_gguf_count("n_deepstack_layers", count);
    }
    let qkv_bias = match (is_v3, is_moe) {
        (true, _) => d.flag_or_tensor("blk.0.attn_q.bias", "attention_bias")?,
        (false, true) => d.flag_or_tensor("blk.0.attn_q.bias", "qkv_bias")?,
        (false, false) => true,
    };
    let style = AttentionStyle { rope, qkv_bias, output_bias: is_v3 && qkv_bias, qk_norm: is_v3, ..Default::default() };

    let mut mixture = None;
    if is_moe {
        d.require_config("norm_topk_prob", is_v3)?;
        d.require_config("decoder_sparse_step", 1)?;
        d.require_config("mlp_only_layers", Vec::<usize>::new())?;
        let sizes = d.expert_sizes(["num_experts", "num_experts_per_tok", "moe_intermediate_size"], is_v3)?;
        mixture = Some((sizes, (!is_v3).then(|| d.shared_width()).transpose()?));
    }
    let width = d.count_or("feed_forward_length", "intermediate_size", mixture.map(|(sizes, _)| sizes.width))?;

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, _| {
        let mixer = Block::new(d.norm("attn_norm", "input_layernorm"), Body::Attention(d.attention(heads, style)));
        let norm = d.norm("ffn_norm", "post_attention_layernorm");
        let feed_forward = match mixture {
            Some((sizes, shared_width)) => d.moe(sizes, shared_width),
            None => Body::Mlp(d.mlp(width, Activation::Silu, false)),
        };
        Layer::new([mixer, Block::new(norm, feed_forward)])
    });
    if version == Version::Vision {
        d.transpose_experts_as_saved();
    }
    let norm = d.norm("output_norm", "model.norm");
    if is_v3 && !is_moe && d.is_classifier() {
        return d.last_token_classifier(embedding, layers, norm);
    }
    d.decoder(embedding, layers, norm)
}
