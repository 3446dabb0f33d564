//! gpt-oss: attention sinks, alternating windows, and biased experts with a clamped activation.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, Experts, Layer, Linear};
use crate::describer::{AttentionStyle, Describer, ExpertSizes, RopeStyle};
use crate::{Blueprint, Order, Result, Role, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gpt-oss", classes: &[GPT_OSS], describe }];

const GPT_OSS: Class = Class {
    returns_tuple: &["mlp"],
    ..Class::new(
        "gpt_oss",
        "GptOssForCausalLM",
        r#"{"head_dim": 64, "rms_norm_eps": 1e-5, "sliding_window": 128, "attention_bias": true, "rope_theta": 150000,
        "rope_parameters": {"rope_type": "yarn", "factor": 32, "truncate": false,
        "original_max_position_embeddings": 4096}}"#,
    )
};
const ALPHA: f64 = 1.702;
const LIMIT: f64 = 7.0;

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("swiglu_alpha", ALPHA)?;
    d.require_config("swiglu_limit", LIMIT)?;
    let (heads, windows) = (d.heads()?, d.windows(2)?);
    let rope = d.rope(RopeStyle { round_ramp: false, ..RopeStyle::halves(heads.dim) })?;
    let bias = d.flag_or_tensor("blk.0.attn_q.bias", "attention_bias")?;
    d.count("feed_forward_length", "intermediate_size")?;
    let sizes = d.expert_sizes(["num_local_experts", "num_experts_per_tok", "intermediate_size"], true)?;

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, layer| {
        let norm = d.norm("attn_norm", "input_layernorm");
        let style =
            AttentionStyle { rope, window: windows[layer], qkv_bias: bias, output_bias: bias, ..Default::default() };
        let sinks = Some(d.vector("attn_sinks.weight", "self_attn.sinks", heads.query));
        let mixer = Block::new(norm, Body::Attention(Attention { sinks, ..d.attention(heads, style) }));
        let norm = d.norm("post_attention_norm", "post_attention_layernorm");
        Layer::new([mixer, Block::new(norm, Body::Experts(experts(d, sizes)))])
    });
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}

/// transformers keeps these matrices transposed, with the gate's and the up projection's outputs alternating.
fn experts(d: &mut Describer, sizes: ExpertSizes) -> Experts {
    let ExpertSizes { count, width, .. } = sizes;
    let (hidden, router) = (d.hidden, d.router("ffn_gate_inp", "mlp.router", count, true));
    let mut stack = |tensor: &str, parameter: &str, [outputs, inputs]: [usize; 2], rows: Option<Order>| {
        let (parameter, transform) = (format!("mlp.experts.{parameter}"), Transform { rows, ..Transform::TRANSPOSED });
        let weight =
            d.link(&format!("{tensor}.weight"), &parameter, &[count, outputs, inputs], Role::Matrix, transform);
        let transform = rows.map_or(Transform::NONE, Transform::columns);
        let bias =
            d.link(&format!("{tensor}.bias"), &format!("{parameter}_bias"), &[count, outputs], Role::Vector, transform);
        Linear { weight, bias: Some(bias), first_row: 0, outputs, inputs }
    };
    let alternate = |odd| Some(Order::Alternate { odd, length: width });
    let gate = stack("ffn_gate_exps", "gate_up_proj", [width, hidden], alternate(false));
    let up = stack("ffn_up_exps", "gate_up_proj", [width, hidden], alternate(true));
    let down = stack("ffn_down_exps", "down_proj", [hidden, width], None);
    let activation = Activation::ClampedSwiglu { alpha: ALPHA as f32, limit: LIMIT as f32 };
    sizes.experts(router, [gate, up, down], activation)
}
