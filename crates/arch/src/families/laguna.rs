//! Laguna: heads that differ in number between layers, a softplus gate on their results, and sigmoid routing.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Body};
use crate::describer::{AttentionStyle, Describer, Heads, RopeStyle, Setting};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "laguna", classes: &[LAGUNA], describe }];

const LAGUNA: Class = Class {
    renamed: &[("mlp.experts.e_score", "mlp.gate.e_score"), ("mlp.shared_expert.", "mlp.shared_experts.")],
    ..Class::new(
        "laguna",
        "LagunaForCausalLM",
        r#"{"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6, "sliding_window": 512, "gating": true,
        "rope_parameters": {"full_attention": {"rope_theta": 5e5, "partial_rotary_factor": 0.5},
        "sliding_attention": {"rope_theta": 1e4, "partial_rotary_factor": 1}}}"#,
    )
};

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("attention_bias", false)?;
    d.require_config("moe_apply_router_weight_on_input", false)?;
    d.require_config("moe_router_logit_softcapping", 0.0)?;
    let (heads, windows) = (heads(d)?, windows(d)?);
    let gates_each_value = gates_each_value(d, heads[0])?;
    let base = d.gguf_value("rope.freq_base").or_value(10_000).positive()?;
    let style = RopeStyle { partial: true, base, ..RopeStyle::halves(heads[0].dim) };
    let full_rope = d.rope(RopeStyle { layer_type: Some("full_attention"), ..style })?;
    let local_rope = d.rope(RopeStyle { layer_type: Some("sliding_attention"), ..style })?;

    let (dense_layers, width) =
        (d.dense_layers("mlp_layer_types")?, d.count("feed_forward_length", "intermediate_size")?);
    d.gguf_default("expert_weights_norm", false);
    d.gguf_value("expert_shared_count").require_absent_or(1)?;
    let mut sizes = d.sigmoid_expert_sizes(["num_experts", "num_experts_per_tok", "moe_intermediate_size"], true)?;
    sizes.routing.scale = d.routed_scale("moe_routed_scaling_factor")?;
    let shared_width = d.shared_width()?;
    d.usual_decoder("ffn_norm", |d, layer| {
        let (heads, window) = (heads[layer], windows[layer]);
        let rope = if window.is_some() { local_rope } else { full_rope };
        let attention = d.attention(heads, AttentionStyle { rope, window, qk_norm: true, ..Default::default() });
        let gates = if gates_each_value { heads.query * heads.dim } else { heads.query };
        let softplus_gate = Some(d.linear("attn_gate", "self_attn.g_proj", [gates, d.hidden], false));
        let attention = Body::Attention(Attention { softplus_gate, ..attention });
        match layer < dense_layers {
            true => [attention, Body::Mlp(d.mlp(width, Activation::Silu, false))],
            false => [attention, d.deepseek_moe(sizes, shared_width)],
        }
    })
}

/// Each layer's heads.
fn heads(d: &mut Describer) -> Result<Vec<Heads>> {
    const NAME: &str = "num_attention_heads_per_layer";
    let counts = d.config_value(NAME).or(d.setting("attention.head_count", "num_attention_heads"));
    let counts = counts.per_layer(d.layers, Setting::count)?;
    d.set_gguf_counts("attention.head_count", &counts);
    d.set_config(NAME, counts.clone());
    d.set_config("num_attention_heads", counts[0]);
    let (kv, dim) =
        (d.count("attention.head_count_kv", "num_key_value_heads")?, d.count("attention.key_length", "head_dim")?);
    d.gguf_value("attention.value_length").require_absent_or(dim)?;
    d.set_gguf_count("attention.value_length", dim);
    let setting = d.setting("attention.head_count_kv", "num_key_value_heads");
    counts.into_iter().map(|query| Heads { query, kv, dim }.check_groups(&setting)).collect()
}

/// Unless a file lists the sliding layers, the first layer of each period is the full one.
fn windows(d: &mut Describer) -> Result<Vec<Option<usize>>> {
    const KEY: &str = "attention.sliding_window_pattern";
    let (window, pattern) = (d.window()?, d.gguf_value(KEY).or_value(4));
    let sliding = match d.config_layer_types("sliding_attention")? {
        Some(sliding) if window.is_some() => sliding,
        _ if window.is_none() || !d.reads_gguf() => vec![false; d.layers],
        _ if pattern.value.is_array() => pattern.list(d.layers, Setting::flag)?,
        _ => {
            let period = pattern.count()?;
            (0..d.layers).map(|layer| layer % period != 0).collect()
        }
    };
    d.set_gguf(KEY, sliding.clone());
    if !sliding.contains(&true) {
        // llama.cpp aborts on a window that no layer has.
        d.set_gguf_count("attention.sliding_window", 0);
    }
    d.set_config("sliding_window", window.unwrap_or(0));
    d.set_config_layer_types("sliding_attention", &sliding);
    Ok(sliding.into_iter().map(|slides| window.filter(|_| slides)).collect())
}

/// A file shows it only by the shape of the gate.
fn gates_each_value(d: &mut Describer, first: Heads) -> Result<bool> {
    let gating = d.config_value("gating");
    let each_value = match d.file_shape("blk.0.attn_gate.weight") {
        Some(shape) => shape.first() != Some(&first.query),
        None => gating.value != true && gating.value != "per-head",
    };
    d.set_config("gating", if each_value { "per-element" } else { "per-head" });
    Ok(each_value)
}
