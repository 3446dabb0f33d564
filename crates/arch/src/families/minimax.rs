//! MiniMax-M2: norms over all heads' queries and keys, and experts with biased sigmoid scores.

use super::{Class, Family};
use crate::blueprint::Body;
use crate::describer::{AttentionStyle, Describer, RopeStyle, Setting};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "minimax-m2", classes: &[MINIMAX_M2], describe }];

const MINIMAX_M2: Class = Class {
    renamed: &[(".block_sparse_moe.", ".mlp.")],
    ..Class::new(
        "minimax_m2",
        "MiniMaxM2ForCausalLM",
        r#"{"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-6, "rope_theta": 5e6}"#,
    )
};

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let heads = d.heads()?;
    if let Some(rotated) = d.config_value("rotary_dim").optional(Setting::count)?
        && !d.config_value("partial_rotary_factor").is_set()
    {
        d.override_config("partial_rotary_factor", rotated as f64 / heads.dim as f64);
    }
    let rope = d.rope(RopeStyle { partial: true, ..RopeStyle::halves(heads.dim) })?;
    d.count("feed_forward_length", "intermediate_size")?;
    let sizes = d.sigmoid_expert_sizes(["num_local_experts", "num_experts_per_tok", "intermediate_size"], true)?;
    d.usual_decoder("ffn_norm", |d, _| {
        let attention = d.attention_with_wide_norms(heads, AttentionStyle { rope, ..Default::default() });
        [Body::Attention(attention), Body::Experts(d.routed_experts("mlp", sizes, Some("e_score_correction_bias")))]
    })
}
