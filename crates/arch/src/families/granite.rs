//! Granite: Llama's layers with four multipliers, dense or as mixtures, and from Granite 4 on with Mamba-2 layers.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Body, Mlp};
use crate::describer::{AttentionStyle, Describer, ExpertSizes, Heads, MambaNames, MambaSizes, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "granite", classes: &[DENSE], describe: |d| describe(d, false) },
    Family { architecture: "granitemoe", classes: &[MOE, MOE_SHARED], describe: |d| describe(d, false) },
    Family { architecture: "granitehybrid", classes: &[HYBRID], describe: |d| describe(d, true) },
];

const DENSE: Class = class("granite", "GraniteForCausalLM", DEFAULTS);
const MOE: Class = class("granitemoe", "GraniteMoeForCausalLM", DEFAULTS);
const MOE_SHARED: Class = class("granitemoeshared", "GraniteMoeSharedForCausalLM", DEFAULTS);
const HYBRID: Class = class(
    "granitemoehybrid",
    "GraniteMoeHybridForCausalLM",
    r#"{"rms_norm_eps": 1e-6, "attention_multiplier": 1, "num_local_experts": 8, "mamba_n_groups": 1,
        "mamba_d_head": "auto", "mamba_d_conv": 4, "mamba_expand": 2, "mamba_conv_bias": true}"#,
);
const DEFAULTS: &str = r#"{"rms_norm_eps": 1e-6, "attention_multiplier": 1}"#;
const MAMBA: MambaNames = MambaNames {
    heads: "mamba_n_heads",
    head_dim: "mamba_d_head",
    groups: "mamba_n_groups",
    state_size: "mamba_d_state",
    kernel_size: "mamba_d_conv",
    conv_bias: "mamba_conv_bias",
};

const fn class(model_type: &'static str, name: &'static str, defaults: &'static str) -> Class {
    let renamed = &[
        ("block_sparse_moe.input_linear.weight", "block_sparse_moe.experts.gate_up_proj"),
        ("block_sparse_moe.output_linear.weight", "block_sparse_moe.experts.down_proj"),
        ("router.layer.weight", "router.weight"),
    ];
    Class { renamed, ..Class::new(model_type, name, defaults) }
}

/// A layer's feed-forward part.
#[derive(Clone, Copy)]
enum FeedForward {
    Llama {
        width: usize,
        bias: bool,
    },
    /// The hybrid class's `shared_mlp` by itself.
    Shared(usize),
    Experts {
        sizes: ExpertSizes,
        shared_width: Option<usize>,
    },
}

fn describe(d: &mut Describer, is_hybrid: bool) -> Result<Blueprint> {
    d.config_alias("layer_types", "layers_block_type");
    // In a file, this key says whether there is a RoPE at all.
    let finetuned = d.gguf_value("rope.scaling.finetuned");
    let has_rope = match is_hybrid {
        true if d.reads_gguf() => finetuned.or_value(true).flag()?,
        true => d.config_value("position_embedding_type").value == "rope",
        false => finetuned.require_absent_or(true).map(|()| true)?,
    };
    let types = d.config_value("layer_types").value;
    let attends = |kind: &serde_json::Value| kind == "attention" || kind == "full_attention";
    if is_hybrid && has_rope && types.as_array().is_some_and(|types| types.iter().all(attends)) {
        let has_experts = d.config_value("num_local_experts").count_or_zero()? > 0;
        d.choose_architecture(if has_experts { "granitemoe" } else { "granite" });
    }
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { interleaved: true, ..RopeStyle::halves(heads.dim) })?.filter(|_| has_rope);
    // Files of Granite 4's models that have no Mamba layers still have these.
    d.ignore_keys(&["ssm.conv_kernel", "ssm.state_size", "ssm.group_count", "ssm.inner_size", "ssm.time_step_rank"]);
    let mamba = if is_hybrid { mamba_layers(d, heads, has_rope)? } else { vec![None; d.layers] };
    let first_attention = mamba.iter().take_while(|sizes| sizes.is_some()).count();
    let bias = d.flag_or_tensor(&format!("blk.{first_attention}.attn_q.bias"), "attention_bias")?;
    let style = AttentionStyle { rope, qkv_bias: bias, output_bias: bias, permuted: Some(true), ..Default::default() };
    let scale = d.factor("attention.scale", "attention_multiplier", (heads.dim as f64).sqrt().recip())?;
    let feed_forward = FeedForward::read(d, is_hybrid)?;

    let mut blueprint = d.usual_decoder("ffn_norm", |d, layer| {
        let mixer = match mamba[layer] {
            Some(sizes) => Body::Mamba(d.mamba("mamba", sizes)),
            None => Body::Attention(Attention { scale, ..d.attention(heads, style) }),
        };
        [mixer, feed_forward.body(d)]
    })?;
    let residual_scale = d.factor("residual_scale", "residual_multiplier", 1.0)?;
    blueprint.layers.iter_mut().flat_map(|layer| &mut layer.blocks).for_each(|block| block.scale = residual_scale);
    blueprint.embedding.scale = d.factor("embedding_scale", "embedding_multiplier", 1.0)?;
    blueprint.logit_scale = d.factor("logit_scale", "logits_scaling", 1.0)?.recip();
    Ok(blueprint)
}

/// For each layer, the sizes of its Mamba module if it has one. A file gives such a layer no KV heads.
fn mamba_layers(d: &mut Describer, heads: Heads, has_rope: bool) -> Result<Vec<Option<MambaSizes>>> {
    let is_mamba = match d.reads_gguf() {
        true => d.gguf_zeros("attention.head_count_kv")?,
        false => d.config_layer_types("linear_attention")?.unwrap_or(vec![true; d.layers]),
    };
    d.set_gguf_count_where("attention.head_count_kv", heads.kv, is_mamba.iter().map(|is_mamba| !is_mamba));
    d.set_config_layer_types("linear_attention", &is_mamba);
    d.set_gguf("rope.scaling.finetuned", has_rope);
    d.set_config("position_embedding_type", if has_rope { "rope" } else { "nope" });
    d.require_config("mamba_proj_bias", false)?;
    if d.config_value(MAMBA.head_dim).value == "auto" {
        let inner = d.config_value("mamba_expand").count()? * d.hidden;
        d.override_config(MAMBA.head_dim, inner / d.config_value(MAMBA.heads).count()?);
    }
    let sizes = d.mamba_sizes(&MAMBA, &is_mamba)?;
    let inner = sizes.heads * sizes.head_dim;
    if !inner.is_multiple_of(d.hidden) {
        return Err(d
            .setting("ssm.inner_size", MAMBA.head_dim)
            .bad("such that all heads are a multiple of the hidden size"));
    }
    d.require_config("mamba_expand", inner / d.hidden)?;
    Ok(is_mamba.into_iter().map(|is_mamba| is_mamba.then_some(sizes)).collect())
}

impl FeedForward {
    fn read(d: &mut Describer, is_hybrid: bool) -> Result<Self> {
        const SHARED: (&str, &str) = ("expert_shared_feed_forward_length", "shared_intermediate_size");
        let shared = d.setting(SHARED.0, SHARED.1).count_or_zero()?;
        if d.is_class(&DENSE) || d.setting("expert_count", "num_local_experts").count_or_zero()? == 0 {
            if is_hybrid {
                d.set_config("num_local_experts", 0);
                return d.count("feed_forward_length", SHARED.1).map(Self::Shared);
            }
            d.choose_class(&DENSE);
            let width = d.count("feed_forward_length", "intermediate_size")?;
            return Ok(Self::Llama { width, bias: d.flag_or_tensor("blk.0.ffn_up.bias", "mlp_bias")? });
        }
        let has_shared = is_hybrid || (shared > 0 && !d.is_class(&MOE));
        if !is_hybrid {
            d.choose_class(if has_shared { &MOE_SHARED } else { &MOE });
        }
        d.count("feed_forward_length", "intermediate_size")?;
        let sizes = d.expert_sizes(["num_local_experts", "num_experts_per_tok", "intermediate_size"], true)?;
        Ok(Self::Experts { sizes, shared_width: has_shared.then(|| d.count(SHARED.0, SHARED.1)).transpose()? })
    }

    fn body(self, d: &mut Describer) -> Body {
        let shared_mlp = |d: &mut Describer, suffix: &str, width| {
            let [gate, up, down] = ["gate", "up", "down"].map(|part| format!("ffn_{part}{suffix}"));
            let [gate, up] = d.gate_and_up([&gate, &up], "shared_mlp.input_linear", width);
            let down = d.linear(&down, "shared_mlp.output_linear", [d.hidden, width], false);
            Mlp { gate: Some(gate), up, down, activation: Activation::Silu }
        };
        match self {
            Self::Llama { width, bias } => Body::Mlp(d.mlp(width, Activation::Silu, bias)),
            Self::Shared(width) => Body::Mlp(shared_mlp(d, "", width)),
            Self::Experts { sizes, shared_width } => {
                let router = d.router("ffn_gate_inp", "block_sparse_moe.router", sizes.count, false);
                let routed = d.experts("block_sparse_moe.experts", sizes, router, Activation::Silu);
                match shared_width {
                    Some(width) => routed.beside(shared_mlp(d, "_shexp", width)),
                    None => Body::Experts(routed),
                }
            }
        }
    }
}
