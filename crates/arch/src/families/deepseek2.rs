//! DeepSeek V2 and V3, Kimi K2 and GLM-4.7-Flash: latent attention, and experts beside a shared one.

use super::{Class, Family};
use crate::blueprint::{Activation, Body, LatentAttention, Norm, PerHead};
use crate::describer::{Describer, ExpertSizes, RopeStyle};
use crate::{Blueprint, Order, Result, Role, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "deepseek2", classes: &[V3, V2, GLM], describe }];

const V2: Class = Class {
    has_complex_angles: true,
    ..Class::new(
        "deepseek_v2",
        "DeepseekV2ForCausalLM",
        r#"{"rms_norm_eps": 1e-6, "q_lora_rank": 1536, "n_shared_experts": 2, "topk_method": "greedy"}"#,
    )
};
const V3: Class = Class::new(
    "deepseek_v3",
    "DeepseekV3ForCausalLM",
    r#"{"rms_norm_eps": 1e-6, "q_lora_rank": 1536, "n_shared_experts": 1, "first_k_dense_replace": 3, "n_group": 8,
        "topk_group": 4, "routed_scaling_factor": 2.5, "norm_topk_prob": true}"#,
);
const GLM: Class = Class::new(
    "glm4_moe_lite",
    "Glm4MoeLiteForCausalLM",
    r#"{"rms_norm_eps": 1e-5, "q_lora_rank": 768, "n_shared_experts": 1, "routed_scaling_factor": 1.8,
        "norm_topk_prob": true}"#,
);
/// The norms within attention have this epsilon, whatever the config says.
const LATENT_EPSILON: f32 = 1e-6;

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    /// Zero if queries are projected in one step.
    query_rank: usize,
    latent: usize,
    /// The parts of a query or key that are not rotated, and that are.
    plain_dim: usize,
    rope_dim: usize,
    value_dim: usize,
    /// Whether the projection from the latent is stored as `attn_k_b` and `attn_v_b`, and not as `attn_kv_b`.
    is_split: bool,
}

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("attention_bias", false)?;
    d.config_value("rope_interleave").require_absent_or(true)?;
    let dense_layers = d.dense_layers(if d.is_class(&GLM) { "mlp_layer_types" } else { "first_k_dense_replace" })?;
    let width = d.count("feed_forward_length", "intermediate_size")?;
    // Older files do not name their scores, but only sigmoid scores have a bias.
    let is_v2 = d.is_class(&V2) || (d.reads_gguf() && !d.file_has(&format!("blk.{dense_layers}.exp_probs_b.bias")));
    let experts = if is_v2 { softmax_experts(d)? } else { d.deepseek_expert_sizes()? };
    let shared_width = experts.width * d.count("expert_shared_count", "n_shared_experts")?;
    let sizes = attention_sizes(d)?;
    let separates_pairs = d.is_live() && !is_v2;
    let (rope, scale) = rope_and_scale(d, sizes, !separates_pairs)?;
    d.expect_mtp_after_layers()?;
    d.usual_decoder("ffn_norm", |d, layer| {
        let attention = Body::LatentAttention(attention(d, sizes, rope, separates_pairs, scale));
        match layer < dense_layers {
            true => [attention, Body::Mlp(d.mlp(width, Activation::Silu, false))],
            false => [attention, d.deepseek_moe(experts, shared_width)],
        }
    })
}

fn softmax_experts(d: &mut Describer) -> Result<ExpertSizes> {
    d.choose_class(&V2);
    d.require_config("norm_topk_prob", false)?;
    d.require_config("mlp_bias", false)?;
    d.config_value("scoring_func").require_absent_or("softmax")?;
    let mut sizes = d.expert_sizes(["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"], false)?;
    let method = d.config_value("topk_method");
    if method.value != "greedy" {
        method.require_absent_or("group_limited_greedy")?;
        sizes.routing.groups = d.expert_groups(sizes)?;
    }
    d.set_config("topk_method", if sizes.routing.groups.is_some() { "group_limited_greedy" } else { "greedy" });
    sizes.routing.scale = d.routed_scale("routed_scaling_factor")?;
    Ok(sizes)
}

/// A split file's usual keys describe the cache: one head, whose value is the latent.
fn attention_sizes(d: &mut Describer) -> Result<Sizes> {
    let heads = d.count("attention.head_count", "num_attention_heads")?;
    let query_rank = d.setting("attention.q_lora_rank", "q_lora_rank").count_or_zero()?;
    d.set_gguf_count("attention.q_lora_rank", query_rank);
    d.set_config("q_lora_rank", Some(query_rank).filter(|&rank| rank > 0));
    let latent = d.count("attention.kv_lora_rank", "kv_lora_rank")?;
    let rope_dim = d.count("rope.dimension_count", "qk_rope_head_dim")?;
    let has_split_keys = d.gguf_value("attention.key_length_mla").is_set();
    let suffix = if has_split_keys { "_mla" } else { "" };
    let plain_dim = match d.reads_gguf() {
        true => d.gguf_value(&format!("attention.key_length{suffix}")).within(rope_dim + 1, 1 << 20)? - rope_dim,
        false => d.config_value("qk_nope_head_dim").count()?,
    };
    let value_dim = d.count(&format!("attention.value_length{suffix}"), "v_head_dim")?;
    d.set_config("qk_nope_head_dim", plain_dim);
    d.require_config("num_key_value_heads", heads)?;
    let keys = ["head_count_kv", "key_length", "value_length", "key_length_mla", "value_length_mla"];
    for (key, size) in keys.into_iter().zip([1, latent + rope_dim, latent, plain_dim + rope_dim, value_dim]) {
        let key = format!("attention.{key}");
        d.ignore_keys(&[&key]);
        d.set_gguf_count(&key, size);
    }
    let is_split = if d.reads_gguf() { has_split_keys } else { !d.is_live() };
    Ok(Sizes { heads, query_rank, latent, plain_dim, rope_dim, value_dim, is_split })
}

/// YaRN's `mscale_all_dim` scales whole queries and keys, and so the scores. A file stores a tenth of it.
fn rope_and_scale(d: &mut Describer, sizes: Sizes, interleaved: bool) -> Result<(usize, f32)> {
    const KEY: &str = "rope.scaling.yarn_log_multiplier";
    let setting = d.gguf_value(KEY).or(d.config_rope().field("mscale_all_dim"));
    let weight = setting.positive_or_zero()? * if d.reads_gguf() { 10.0 } else { 1.0 };
    let mscales = if weight > 0.0 { [weight; 2] } else { [1.0, 0.0] };
    let rope = d.rope(RopeStyle { interleaved, mscales, ..RopeStyle::halves(sizes.rope_dim) })?;
    let mut scale = ((sizes.plain_dim + sizes.rope_dim) as f64).sqrt().recip();
    if weight > 0.0 {
        let mscale = d.yarn_mscale(weight).ok_or_else(|| setting.bad("absent unless the RoPE is scaled by YaRN"))?;
        scale *= mscale * mscale;
        d.set_gguf(KEY, (weight / 10.0) as f32);
        d.set_config_rope("mscale_all_dim", weight);
    }
    Ok((rope.expect("a RoPE was added"), scale as f32))
}

fn attention(d: &mut Describer, sizes: Sizes, rope: usize, separates_pairs: bool, scale: f32) -> LatentAttention {
    let (Sizes { heads, query_rank, latent, plain_dim, rope_dim, value_dim, .. }, hidden) = (sizes, d.hidden);
    let norm =
        |d: &mut Describer, tensor, module, width| Norm { epsilon: LATENT_EPSILON, ..d.norm_of(tensor, module, width) };
    let queries = heads * (plain_dim + rope_dim);
    let query_down = (query_rank > 0).then(|| {
        let down = d.linear("attn_q_a", "self_attn.q_a_proj", [query_rank, hidden], false);
        (down, norm(d, "attn_q_a_norm", "self_attn.q_a_layernorm", query_rank))
    });
    let query = match query_down {
        Some(_) => d.linear("attn_q_b", "self_attn.q_b_proj", [queries, query_rank], false),
        None => d.linear("attn_q", "self_attn.q_proj", [queries, hidden], false),
    };
    let compressed = d.linear("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa", [latent + rope_dim, hidden], false);
    let latent_norm = norm(d, "attn_kv_a_norm", "self_attn.kv_a_layernorm", latent);
    let [query_to_latent, latent_to_value] = per_head(d, sizes);
    let output = d.linear("attn_output", "self_attn.o_proj", [hidden, heads * value_dim], false);
    let [latent, rope_key] = compressed.split([latent, rope_dim]);
    LatentAttention {
        heads,
        query_down,
        query,
        latent,
        latent_norm,
        rope_key,
        query_to_latent,
        latent_to_value,
        output,
        rope,
        separates_pairs,
        scale,
    }
}

/// The parameter has each head's rows for its keys, and then those for its values. Some files hold both forms.
fn per_head(d: &mut Describer, Sizes { heads, latent, plain_dim, value_dim, is_split, .. }: Sizes) -> [PerHead; 2] {
    const MODULE: &str = "self_attn.kv_b_proj";
    let total = plain_dim + value_dim;
    let other_form: &[&str] = if is_split { &["attn_kv_b."] } else { &["attn_k_b.", "attn_v_b."] };
    for tensor in other_form.iter().filter(|tensor| d.file_has(&format!("{tensor}weight"))).collect::<Vec<_>>() {
        d.ignore(Some(tensor), MODULE);
    }
    if !is_split {
        let weight = d.linear("attn_kv_b", MODULE, [heads * total, latent], false).weight;
        let keys = PerHead { weight, heads, first_row: 0, rows: plain_dim, columns: latent, transposed: true };
        return [keys, PerHead { first_row: plain_dim, rows: value_dim, transposed: false, ..keys }];
    }
    let keys = Transform { transposed: true, ..Transform::columns(Order::Run { first: 0, length: plain_dim, total }) };
    let values = Transform::rows(Order::Run { first: plain_dim, length: value_dim, total });
    [("attn_k_b", latent, plain_dim, keys), ("attn_v_b", value_dim, latent, values)].map(
        |(tensor, rows, columns, transform)| {
            let weight = d.weight(tensor, MODULE, &[heads, rows, columns], Role::Matrix, transform);
            d.reshape_parameter(weight, &[heads * total, latent]);
            PerHead { weight, heads, first_row: 0, rows, columns, transposed: false }
        },
    )
}
