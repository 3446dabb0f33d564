//! GLM-4, with norms on both sides of each block, and the mixtures GLM-4.5 to 4.7.

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, Layer, Mlp};
use crate::describer::{AttentionStyle, Describer, Heads, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "glm4", classes: &[GLM4], describe: dense },
    Family { architecture: "glm4moe", classes: &[GLM4_MOE], describe: mixture },
];

const GLM4: Class = Class::new(
    "glm4",
    "Glm4ForCausalLM",
    r#"{"num_key_value_heads": 2, "head_dim": 128, "rms_norm_eps": 1.5625e-7, "partial_rotary_factor": 0.5,
        "attention_bias": true}"#,
);
const GLM4_MOE: Class = Class::new(
    "glm4_moe",
    "Glm4MoeForCausalLM",
    r#"{"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "partial_rotary_factor": 0.5, "n_shared_experts": 1,
        "first_k_dense_replace": 1, "norm_topk_prob": true}"#,
);

/// Whether pairs are `interleaved` is the same in a file as in transformers.
fn attention_settings(d: &mut Describer, interleaved: bool) -> Result<(Heads, AttentionStyle)> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { interleaved, partial: true, ..RopeStyle::halves(heads.dim) })?;
    let qkv_bias = d.flag_or_tensor("blk.0.attn_q.bias", "attention_bias")?;
    Ok((heads, AttentionStyle { rope, qkv_bias, permuted: Some(false), ..Default::default() }))
}

fn dense(d: &mut Describer) -> Result<Blueprint> {
    // GLM-4.1V's files have sections, and with them another order of each head.
    d.gguf_value("rope.dimension_sections").require_absent_or(vec![0; 4])?;
    let (heads, style) = attention_settings(d, true)?;
    let (hidden, width) = (d.hidden, d.count("feed_forward_length", "intermediate_size")?);

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, _| {
        let (norm, attention) = (d.norm("attn_norm", "input_layernorm"), Body::Attention(d.attention(heads, style)));
        let mixer = Block::sandwiched(norm, attention, d.norm("post_attention_norm", "post_self_attn_layernorm"));

        let norm = d.norm("ffn_norm", "post_attention_layernorm");
        let [gate, up] = d.linear("ffn_up", "mlp.gate_up_proj", [2 * width, hidden], false).split([width; 2]);
        let down = d.linear("ffn_down", "mlp.down_proj", [hidden, width], false);
        let mlp = Body::Mlp(Mlp { gate: Some(gate), up, down, activation: Activation::Silu });
        Layer::new([mixer, Block::sandwiched(norm, mlp, d.norm("post_ffw_norm", "post_mlp_layernorm"))])
    });
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}

fn mixture(d: &mut Describer) -> Result<Blueprint> {
    let (heads, style) = attention_settings(d, false)?;
    let style = AttentionStyle { qk_norm: d.flag_or_tensor("blk.0.attn_q_norm.weight", "use_qk_norm")?, ..style };
    let (dense_layers, width) =
        (d.dense_layers("first_k_dense_replace")?, d.count("feed_forward_length", "intermediate_size")?);
    let sizes = d.deepseek_expert_sizes()?;
    let shared_width = sizes.width * d.count("expert_shared_count", "n_shared_experts")?;
    d.expect_mtp_after_layers()?;
    d.usual_decoder("post_attention_norm", |d, layer| {
        let attention = Body::Attention(d.attention(heads, style));
        match layer < dense_layers {
            true => [attention, Body::Mlp(d.mlp(width, Activation::Silu, false))],
            false => [attention, d.deepseek_moe(sizes, shared_width)],
        }
    })
}
