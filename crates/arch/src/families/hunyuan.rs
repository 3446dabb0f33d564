//! Hunyuan's dense models, which normalize queries and keys after RoPE.

use serde_json::{Value as Json, json};

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Body, KvSource};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "hunyuan-dense", classes: &[HUNYUAN], describe }];

const HUNYUAN: Class = Class::new("hunyuan_v1_dense", "HunYuanDenseV1ForCausalLM", r#"{"rms_norm_eps": 1e-5}"#);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("attention_bias", false)?;
    let heads = d.heads()?;
    fold_alpha_into_base(d, heads.dim)?;
    let style = AttentionStyle { rope: d.rope(RopeStyle::halves(heads.dim))?, ..Default::default() };
    let width = d.count("feed_forward_length", "intermediate_size")?;
    d.usual_decoder("ffn_norm", |d, _| {
        let mut attention = Attention { norms_follow_rope: true, ..d.attention(heads, style) };
        attention.query_norm = Some(d.norm_of("attn_q_norm", "self_attn.query_layernorm", heads.dim));
        if let KvSource::Own { key_norm, .. } = &mut attention.kv {
            *key_norm = Some(d.norm_of("attn_k_norm", "self_attn.key_layernorm", heads.dim));
        }
        [Body::Attention(attention), Body::Mlp(d.mlp(width, Activation::Silu, false))]
    })
}

/// With an `alpha`, this class's "dynamic" RoPE is a plain one with a larger base.
fn fold_alpha_into_base(d: &mut Describer, head_dim: usize) -> Result<()> {
    let rope = d.config_rope();
    let alpha = rope.field("alpha").positive_or_zero()?;
    if rope.field("rope_type").or(rope.field("type")).value == "dynamic" && alpha > 0.0 {
        let base = rope.field("rope_theta").or(d.config_value("rope_theta")).or_value(10_000).positive()?;
        let base = base * libm::pow(alpha, head_dim as f64 / (head_dim as f64 - 2.0));
        d.override_config("rope_scaling", Json::Null);
        d.override_config("rope_parameters", json!({"rope_theta": base}));
    }
    Ok(())
}
