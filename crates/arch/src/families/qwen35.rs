//! Qwen3.5, dense and as a mixture: gated delta nets, with gated attention in every few layers.

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, DeltaNet, Layer, Norm, ProjectionPair};
use crate::describer::{AttentionStyle, Describer, RopeStyle, Setting};
use crate::{Blueprint, Order, Result, Role, Transform, Values};

pub(super) const FAMILIES: &[Family] = &[
    Family {
        architecture: "qwen35",
        classes: &[Class::new("qwen3_5_text", "Qwen3_5ForCausalLM", DEFAULTS)],
        describe: |d| describe(d, false, true, delta_net),
    },
    Family {
        architecture: "qwen35moe",
        classes: &[Class::new("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM", DEFAULTS)],
        describe: |d| describe(d, true, true, delta_net),
    },
];

pub(super) const DEFAULTS: &str = r#"{"rms_norm_eps": 1e-6, "head_dim": 256, "partial_rotary_factor": 0.25}"#;

pub(super) const ROPE_SECTIONS: [usize; 3] = [11, 11, 10];

#[derive(Clone, Copy)]
pub(super) struct DeltaSizes {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    kernel_size: usize,
}

pub(super) fn describe(
    d: &mut Describer,
    is_moe: bool,
    has_mrope: bool,
    delta_net: fn(&mut Describer, DeltaSizes) -> DeltaNet,
) -> Result<Blueprint> {
    d.sizes()?;
    d.norm_values = Values::PlusOne;
    d.require_config("hidden_act", "silu")?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { partial: true, ..RopeStyle::halves(heads.dim) })?;
    if has_mrope {
        rope_sections(d, ROPE_SECTIONS)?;
    }
    let (recurrent, delta) = (recurrent_layers(d)?, delta_sizes(d)?);
    let first_attention = recurrent.iter().take_while(|&&recurrent| recurrent).count();
    let bias = d.flag_or_tensor(&format!("blk.{first_attention}.attn_q.bias"), "attention_bias")?;
    let style =
        AttentionStyle { rope, qkv_bias: bias, output_bias: bias, qk_norm: true, gated: true, ..Default::default() };

    let names = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"];
    let experts = is_moe.then(|| d.expert_sizes(names, true)).transpose()?;
    let width = if is_moe { d.shared_width()? } else { d.count("feed_forward_length", "intermediate_size")? };
    d.gguf_value("feed_forward_length"); // An MoE file may have this key, although no layer uses it.

    let embedding = d.embedding("model.embed_tokens");
    let layer = |d: &mut Describer, is_recurrent: bool| {
        let norm = d.norm("attn_norm", "input_layernorm");
        let mixer = match is_recurrent {
            true => Body::DeltaNet(delta_net(d, delta)),
            false => Body::Attention(d.attention(heads, style)),
        };
        let second_norm = d.norm("post_attention_norm", "post_attention_layernorm");
        let feed_forward = match experts {
            Some(sizes) => d.moe(sizes, Some(width)),
            None => Body::Mlp(d.mlp(width, Activation::Silu, false)),
        };
        Layer::new([Block::new(norm, mixer), Block::new(second_norm, feed_forward)])
    };
    if d.describes_mtp() {
        return d.mtp(embedding, |d| layer(d, false));
    }
    let layers = d.each_layer("model.layers", |d, index| layer(d, recurrent[index]));
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}

/// M-RoPE's sections divide the rotated pairs among the time, height and width axes.
pub(super) fn rope_sections(d: &mut Describer, default: [usize; 3]) -> Result<()> {
    let configured = d.config_rope().field("mrope_section");
    let sections = d.gguf_value("rope.dimension_sections").or(configured).or_value(default.to_vec());
    let length = if sections.value.get(3).is_some() { 4 } else { 3 };
    let mut sections = sections.list(length, |item| Ok(item.count_or_zero()? as i32))?;
    d.set_config_rope("mrope_section", &sections[..3]);
    d.set_config_rope("mrope_interleaved", true);
    d.interleave_rope_axes([sections[1], sections[2]].map(|pairs| pairs as usize));
    sections.resize(4, 0);
    d.set_gguf("rope.dimension_sections", sections);
    Ok(())
}

pub(super) fn recurrent_layers(d: &mut Describer) -> Result<Vec<bool>> {
    let interval = d.setting("full_attention_interval", "full_attention_interval").or_value(4).count()?;
    let (listed, kv_heads) = (d.gguf_value("attention.recurrent_layers"), d.gguf_value("attention.head_count_kv"));
    let first_of = |list: &Setting, read: fn(&Setting) -> Result<bool>| {
        // The list may have an entry for the MTP block too.
        let length = list.value.as_array().map_or(0, Vec::len).max(d.layers);
        list.list(length, read).map(|flags| flags[..d.layers].to_vec())
    };
    let recurrent = match d.config_layer_types("linear_attention")? {
        Some(recurrent) => recurrent,
        None if listed.is_set() => first_of(&listed, Setting::flag)?,
        None if kv_heads.value.as_array().is_some_and(|counts| counts.contains(&0.into())) => {
            first_of(&kv_heads, |count| Ok(count.value == 0))?
        }
        None => d.periodic(interval),
    };
    match d.period_of(&recurrent) {
        Some(period) => d.set_gguf_count("full_attention_interval", period),
        None => d.set_gguf("attention.recurrent_layers", recurrent.clone()),
    }
    d.set_config_layer_types("linear_attention", &recurrent);
    Ok(recurrent)
}

pub(super) fn delta_sizes(d: &mut Describer) -> Result<DeltaSizes> {
    let key_heads = d.count("ssm.group_count", "linear_num_key_heads")?;
    let value_heads = d.count("ssm.time_step_rank", "linear_num_value_heads")?;
    if !value_heads.is_multiple_of(key_heads) {
        return Err(d.setting("ssm.time_step_rank", "linear_num_value_heads").bad("a multiple of the key heads"));
    }
    let key_dim = d.count("ssm.state_size", "linear_key_head_dim")?;
    let value_dim = d.ssm_head_dim(value_heads, "linear_value_head_dim")?;
    let reordered = d.gguf_value("ssm.v_head_reordered");
    if value_heads != key_heads {
        reordered.require_absent_or(true)?;
    }
    Ok(DeltaSizes {
        key_heads,
        value_heads,
        key_dim,
        value_dim,
        kernel_size: d.count("ssm.conv_kernel", "linear_conv_kernel_dim")?,
    })
}

pub(super) fn delta_net(d: &mut Describer, sizes: DeltaSizes) -> DeltaNet {
    let DeltaSizes { key_heads, value_heads, key_dim, value_dim, .. } = sizes;
    let (keys, values) = (key_heads * key_dim, value_heads * value_dim);
    let mut projection = |tensor, name, outputs, skip, run| {
        let transform = Transform { rows: sizes.tiled(skip, run), ..Transform::NONE };
        d.linear_as(tensor, &format!("linear_attn.in_proj_{name}"), [outputs, d.hidden], false, transform)
    };
    let qkv = projection("attn_qkv", "qkv", 2 * keys + values, 2 * keys, value_dim);
    let gate = projection("attn_gate", "z", values, 0, value_dim);
    let decay = projection("ssm_alpha", "a", value_heads, 0, 1);
    let beta = projection("ssm_beta", "b", value_heads, 0, 1);
    sizes.delta_net(d, [[qkv, gate], [beta, decay]].map(ProjectionPair::Apart), true)
}

impl DeltaSizes {
    /// transformers groups the value heads by key head. Qwen3.5's files tile them: value head `h` has key head
    /// `h % key_heads`.
    fn tiled(self, skip: usize, run: usize) -> Option<Order> {
        let inner = self.value_heads / self.key_heads;
        (inner > 1).then_some(Order::Swapped { skip, groups: 1, outer: self.key_heads, inner, run })
    }

    /// The rest of the `linear_attn` module, after its projections.
    pub fn delta_net(self, d: &mut Describer, [qkv_gate, beta_decay]: [ProjectionPair; 2], tiled: bool) -> DeltaNet {
        let Self { key_heads, value_heads, key_dim, value_dim, kernel_size } = self;
        let (hidden, keys, values) = (d.hidden, key_heads * key_dim, value_heads * value_dim);
        let order = |skip, run| self.tiled(skip, run).filter(|_| tiled);
        let rows = |skip, run| Transform { rows: order(skip, run), ..Transform::NONE };
        let (channels, by_channel, by_head) = (2 * keys + values, rows(2 * keys, value_dim), rows(0, 1));
        let columns = Transform { columns: order(0, value_dim), ..Transform::NONE };
        let rate = Transform { values: Values::NegativeExp, ..by_head };
        let norm_weight = d.vector("ssm_norm.weight", "linear_attn.norm.weight", value_dim);
        DeltaNet {
            key_heads,
            value_heads,
            key_dim,
            value_dim,
            tiled,
            qkv_gate,
            gate_activation: Activation::Silu,
            beta_decay,
            conv: d.conv("ssm_conv1d", "linear_attn.conv1d", [channels, kernel_size], by_channel),
            decay_bias: d.link("ssm_dt.bias", "linear_attn.dt_bias", &[value_heads], Role::Vector, by_head),
            decay_rate: d.link("ssm_a", "linear_attn.A_log", &[value_heads], Role::Vector, rate),
            norm: Norm { weight: Some(norm_weight), ..d.unweighted_norm(value_dim) },
            output: d.linear_as("ssm_out", "linear_attn.out_proj", [hidden, values], false, columns),
        }
    }
}
