//! Qwen3-Next: the layers of Qwen3.5's mixtures, with a delta net whose projections are fused by key head.

use super::qwen35::{self, DeltaSizes};
use super::{Class, Family};
use crate::blueprint::{DeltaNet, ProjectionPair};
use crate::describer::Describer;
use crate::{Blueprint, Order, Result, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "qwen3next", classes: &[QWEN3_NEXT], describe }];

const QWEN3_NEXT: Class = Class::new("qwen3_next", "Qwen3NextForCausalLM", qwen35::DEFAULTS);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.require_config("norm_topk_prob", true)?;
    d.require_config("decoder_sparse_step", 1)?;
    d.require_config("mlp_only_layers", Vec::<usize>::new())?;
    qwen35::describe(d, true, false, delta_net)
}

fn delta_net(d: &mut Describer, sizes: DeltaSizes) -> DeltaNet {
    const QKVZ: &str = "linear_attn.in_proj_qkvz";
    let DeltaSizes { key_heads, value_heads, key_dim, value_dim, .. } = sizes;
    let (hidden, keys, values) = (d.hidden, key_heads * key_dim, value_heads * value_dim);
    // Older files hold the parameter as it is.
    let qkv_gate = if d.is_live() || d.file_has("ssm_in.weight") {
        ProjectionPair::ByKeyHead(d.linear("ssm_in", QKVZ, [2 * (keys + values), hidden], false))
    } else {
        let runs = [key_dim, key_dim, values / key_heads, values / key_heads];
        let taken = |first, end| Transform::rows(Order::Ungrouped { groups: key_heads, runs, first, end });
        ProjectionPair::Apart([
            d.linear_as("attn_qkv", QKVZ, [2 * keys + values, hidden], false, taken(0, 3)),
            d.linear_as("attn_gate", QKVZ, [values, hidden], false, taken(3, 4)),
        ])
    };
    let beta_decay = d.linear("ssm_ba", "linear_attn.in_proj_ba", [2 * value_heads, hidden], false);
    sizes.delta_net(d, [qkv_gate, ProjectionPair::ByKeyHead(beta_decay)], false)
}
