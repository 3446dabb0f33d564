//! DeepSeek V4: hyper-connections, attention to a window and to compressed entries, and experts that the first layers
//! choose by token.

use serde_json::{Value as Json, json};

use super::{Class, Family};
use crate::blueprint::{
    Activation, Block, Body, CompressedAttention, Compressor, ConstrainedConnection, Experts, HyperConnection, Indexer,
    Layer, Linear, PerHead, Rope,
};
use crate::describer::{Describer, ExpertSizes, RopeStyle, Setting};
use crate::{Blueprint, Result, Role, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "deepseek4", classes: &[V4], describe }];

const V4: Class = Class {
    renamed: &[
        ("embed.weight", "embed_tokens.weight"),
        ("lm_head.weight", "head.weight"),
        ("head.weight", "lm_head.weight"),
        ("hc_head_", "hc_head.hc_"),
        (".hc_attn_", ".attn_hc."),
        (".hc_ffn_", ".ffn_hc."),
        (".attn_norm.", ".input_layernorm."),
        (".ffn_norm.", ".post_attention_layernorm."),
        (".attn.", ".self_attn."),
        (".attn_sink", ".sinks"),
        (".indexer.compressor.", ".compressor.indexer."),
        ("attn.indexer.", "attn.compressor.indexer."),
        (".indexer.weights_proj.", ".indexer.scorer.weights_proj."),
        ("attn.norm.", "attn.kv_norm."),
        ("compressor.norm.", "compressor.kv_norm."),
        ("indexer.norm.", "indexer.kv_norm."),
        (".q_norm.", ".q_a_norm."),
        (".ape", ".position_bias"),
        (".wq_a.", ".q_a_proj."),
        (".wq_b.", ".q_b_proj."),
        (".wkv.", ".kv_proj."),
        (".wgate.", ".gate_proj."),
        (".wo_a.", ".o_a_proj."),
        (".wo_b.", ".o_b_proj."),
        (".ffn.", ".mlp."),
        (".gate.bias", ".gate.e_score_correction_bias"),
        ("shared_experts.w1.", "shared_experts.gate_proj."),
        ("shared_experts.w2.", "shared_experts.down_proj."),
        ("shared_experts.w3.", "shared_experts.up_proj."),
    ],
    ..Class::new(
        "deepseek_v4",
        "DeepseekV4ForCausalLM",
        r#"{"rms_norm_eps": 1e-6, "num_key_value_heads": 1, "head_dim": 512, "compress_rope_theta": 160000, "hc_mult": 4,
        "hc_sinkhorn_iters": 20, "hc_eps": 1e-6, "num_hash_layers": 3, "swiglu_limit": 10, "sliding_window": 128,
        "routed_scaling_factor": 1.5}"#,
    )
};

/// A file tells the kinds of layer by their compression ratios.
const SPARSE: usize = 4;
const HEAVY: usize = 128;
const KINDS: [(usize, &str); 3] =
    [(0, "sliding_attention"), (SPARSE, "compressed_sparse_attention"), (HEAVY, "heavily_compressed_attention")];

#[derive(Clone, Copy)]
struct Sizes {
    heads: usize,
    head_dim: usize,
    query_rank: usize,
    window: usize,
    output_groups: usize,
    output_rank: usize,
    index_heads: usize,
    index_dim: usize,
    index_count: usize,
}

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("mlp_bias", false)?;
    let (sizes, ratios, hash_layers) = (attention_sizes(d)?, ratios(d)?, hash_layers(d)?);
    let [window_rope, compressed_rope] = ropes(d, sizes)?;
    let (experts, activation) = expert_sizes(d)?;
    let streams = d.streams("hc_mult")?;
    let iterations = d.setting("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters").within(1, 1024)?;
    d.count("hyper_connection.sinkhorn_iterations", "hc_sinkhorn_iters")?;
    let epsilon = d.factor("hyper_connection.epsilon", "hc_eps", 1e-6)?;
    let connection = |d: &mut Describer, tensor: &str, prefix: &str, parts| {
        let (outputs, inputs) = (if parts == 1 { streams } else { (2 + streams) * streams }, streams * d.hidden);
        let mut link = |name, shape: &[usize], role| {
            d.link(&format!("{tensor}_{name}.weight"), &format!("{prefix}{name}"), shape, role, Transform::NONE)
        };
        let weight = link("fn", &[outputs, inputs], Role::Precise);
        Some(HyperConnection::Constrained(ConstrainedConnection {
            streams,
            projection: Linear { weight, bias: None, first_row: 0, outputs, inputs },
            bias: link("base", &[outputs], Role::Vector),
            scales: link("scale", &[parts], Role::Vector),
            norm: d.unweighted_norm(inputs),
            iterations,
            epsilon,
        }))
    };

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, layer| {
        let rope = if ratios[layer] == 0 { &window_rope } else { &compressed_rope };
        let attention = Body::CompressedAttention(attention(d, sizes, ratios[layer], rope));
        let mixer = Block::new(d.norm("attn_norm", "input_layernorm"), attention);
        let moe = moe(d, experts, activation, layer < hash_layers);
        let moe = Block::new(d.norm("ffn_norm", "post_attention_layernorm"), moe);
        Layer::new([
            Block { connection: connection(d, "hc_attn", "attn_hc.", 3), ..mixer },
            Block { connection: connection(d, "hc_ffn", "ffn_hc.", 3), ..moe },
        ])
    });
    let final_connection = connection(d, "output_hc", "model.hc_head.hc_", 1);
    let norm = d.norm("output_norm", "model.norm");
    Ok(Blueprint { streams, final_connection, ..d.decoder(embedding, layers, norm)? })
}

fn attention_sizes(d: &mut Describer) -> Result<Sizes> {
    d.setting("attention.head_count_kv", "num_key_value_heads").require_absent_or(1)?;
    let heads = d.heads()?;
    let output_groups = d.count("attention.output_group_count", "o_groups")?;
    if !heads.query.is_multiple_of(output_groups) {
        return Err(d.setting("attention.output_group_count", "o_groups").bad("a divisor of the number of heads"));
    }
    Ok(Sizes {
        heads: heads.query,
        head_dim: heads.dim,
        query_rank: d.count("attention.q_lora_rank", "q_lora_rank")?,
        window: d.count("attention.sliding_window", "sliding_window")?,
        output_groups,
        output_rank: d.count("attention.output_lora_rank", "o_lora_rank")?,
        index_heads: d.count("attention.indexer.head_count", "index_n_heads")?,
        index_dim: d.count("attention.indexer.key_length", "index_head_dim")?,
        index_count: d.count("attention.indexer.top_k", "index_topk")?,
    })
}

/// Each layer's compression ratio. A list may go on with MTP blocks.
fn ratios(d: &mut Describer) -> Result<Vec<usize>> {
    d.require_config("compress_rates", json!({KINDS[1].1: SPARSE, KINDS[2].1: HEAVY}))?;
    d.config_value("compress_rate_csa").require_absent_or(SPARSE)?;
    d.config_value("compress_rate_hca").require_absent_or(HEAVY)?;
    let listed = d.config_value("layer_types").or(d.setting("attention.compress_ratios", "compress_ratios"));
    let kind = |item: &Setting| {
        let found = KINDS.into_iter().find(|&(ratio, name)| item.value == ratio || item.value == name);
        found.ok_or_else(|| item.unsupported())
    };
    let kinds = listed.list(listed.value.as_array().map_or(0, Vec::len).max(d.layers), kind)?;
    let (ratios, names): (Vec<usize>, Vec<&str>) = kinds.into_iter().take(d.layers).unzip();
    d.set_gguf("attention.compress_ratios", ratios.iter().map(|&ratio| ratio as i32).collect::<Vec<_>>());
    d.set_config("layer_types", names);
    Ok(ratios)
}

/// How many layers at the start choose their experts by token.
fn hash_layers(d: &mut Describer) -> Result<usize> {
    let listed = d.config_value("mlp_layer_types");
    let count = match listed.value.as_array() {
        Some(types) => types.iter().take_while(|kind| *kind == "hash_moe").count(),
        None => d.setting("hash_layer_count", "num_hash_layers").count_or_zero()?,
    };
    let types = (0..d.layers).map(|layer| if layer < count { "hash_moe" } else { "moe" });
    d.require_config("mlp_layer_types", Json::from_iter(types))?;
    d.set_gguf_count("hash_layer_count", count.min(d.layers));
    Ok(count)
}

/// The RoPE of layers without a compressor, and that of the others, which alone is scaled.
fn ropes(d: &mut Describer, sizes: Sizes) -> Result<[Rope; 2]> {
    let rotated = d.config_value("qk_rope_head_dim").or_value(sizes.head_dim / 8).count()?;
    let fraction = d.config_value("partial_rotary_factor").or_value(rotated as f64 / sizes.head_dim as f64);
    d.override_config("partial_rotary_factor", fraction.value);
    let mut parameters = d.config_rope().value;
    if !parameters["compress"].is_object() {
        let mut compress = parameters.as_object().cloned().unwrap_or_default();
        compress.insert("rope_theta".into(), d.config_value("compress_rope_theta").value);
        compress.entry("attention_factor").or_insert(1.into());
        parameters = json!({"compress": compress});
    }
    d.override_config("rope_scaling", Json::Null);
    d.override_config("rope_parameters", parameters);

    let style = RopeStyle { interleaved: true, partial: true, mscales: [1.0; 2], ..RopeStyle::halves(sizes.head_dim) };
    let plain = d.read_rope(RopeStyle { layer_type: Some("main"), scales: false, ..style })?;
    let base_key = "attention.compress_rope_freq_base";
    let scaled = d.read_rope(RopeStyle { layer_type: Some("compress"), base_key: Some(base_key), ..style })?;
    let dims = 2 * plain.frequencies.len();
    if scaled.magnitude != 1.0 || scaled.long_context.is_some() || scaled.frequencies.len() != dims / 2 {
        return Err(d.setting("rope.scaling.attn_factor", "rope_parameters").unsupported());
    }
    for (key, name) in [("attention.key_length", "head_dim"), ("attention.indexer.key_length", "index_head_dim")] {
        let setting = d.setting(key, name);
        if setting.count()? < dims || !setting.count()?.is_multiple_of(2) {
            return Err(setting.bad(format!("even, and at least the {dims} values that are rotated")));
        }
    }
    d.set_config("partial_rotary_factor", dims as f64 / sizes.head_dim as f64);
    Ok([plain, scaled])
}

fn expert_sizes(d: &mut Describer) -> Result<(ExpertSizes, Activation)> {
    d.require_config("norm_topk_prob", true)?;
    d.require_config("n_shared_experts", 1)?;
    d.gguf_value("expert_shared_count").require_absent_or(1)?;
    d.set_gguf_count("expert_shared_count", 1);
    d.ignore_keys(&["feed_forward_length"]);
    let mut sizes = d.softplus_expert_sizes(["n_routed_experts", "num_experts_per_tok", "moe_intermediate_size"])?;
    sizes.routing.scale = d.routed_scale("routed_scaling_factor")?;

    let mut limit = d.setting("swiglu_clamp_exp", "swiglu_limit");
    let each_layer = limit.value.clone();
    d.gguf_value("swiglu_clamp_shexp").require_absent_or(each_layer.clone())?;
    if let Some([first, rest @ ..]) = each_layer.as_array().map(Vec::as_slice)
        && rest.iter().all(|other| other == first)
    {
        limit.value = first.clone();
    }
    let limit = limit.positive()?;
    d.set_gguf("swiglu_clamp_exp", vec![limit as f32; d.layers]);
    d.set_config("swiglu_limit", limit);
    Ok((sizes, Activation::LimitedSwiglu { limit: limit as f32 }))
}

fn moe(d: &mut Describer, sizes: ExpertSizes, activation: Activation, is_hashed: bool) -> Body {
    let mut routed = d.routed_experts("mlp", sizes, (!is_hashed).then_some("gate.e_score_correction_bias"));
    if is_hashed {
        let shape = [d.vocabulary, sizes.used];
        routed.routing.by_token =
            Some(d.link("ffn_gate_tid2eid.weight", "mlp.gate.tid2eid", &shape, Role::Indices, Transform::NONE));
    }
    let modules = ["mlp.shared_experts.gate_proj", "mlp.shared_experts.up_proj", "mlp.shared_experts.down_proj"];
    let shared = d.gated_mlp("_shexp", modules, sizes.width, activation, false);
    Experts { activation, ..routed }.beside(shared)
}

fn attention(d: &mut Describer, sizes: Sizes, ratio: usize, rope: &Rope) -> CompressedAttention {
    let (Sizes { heads, head_dim, query_rank, window, output_groups, output_rank, .. }, hidden) = (sizes, d.hidden);
    let (columns, low_rank) = (heads * head_dim / output_groups, output_groups * output_rank);
    let weight = d.linear("attn_output_a", "self_attn.o_a_proj", [low_rank, columns], false).weight;
    let query_down = d.linear("attn_q_a", "self_attn.q_a_proj", [query_rank, hidden], false);
    CompressedAttention {
        heads,
        query_down: (query_down, d.norm_of("attn_q_a_norm", "self_attn.q_a_norm", query_rank)),
        query: d.linear("attn_q_b", "self_attn.q_b_proj", [heads * head_dim, query_rank], false),
        query_norm: d.unweighted_norm(head_dim),
        key: d.linear("attn_kv", "self_attn.kv_proj", [head_dim, hidden], false),
        key_norm: d.norm_of("attn_kv_a_norm", "self_attn.kv_norm", head_dim),
        window,
        compressor: (ratio > 0).then(|| compressor(d, "attn", "self_attn.compressor", [ratio, head_dim], rope)),
        indexer: (ratio == SPARSE).then(|| indexer(d, sizes, rope)),
        rope: d.add_rope(rope.at_end_of(head_dim)),
        inverse_rope: d.add_rope(rope.inverse().at_end_of(head_dim)),
        scale: (head_dim as f64).sqrt().recip() as f32,
        sinks: d.vector("attn_sinks.weight", "self_attn.sinks", heads),
        output_down: PerHead {
            weight,
            heads: output_groups,
            first_row: 0,
            rows: output_rank,
            columns,
            transposed: false,
        },
        output: d.linear("attn_output_b", "self_attn.o_b_proj", [hidden, low_rank], false),
    }
}

fn compressor(d: &mut Describer, owner: &str, module: &str, [ratio, dim]: [usize; 2], rope: &Rope) -> Compressor {
    let (tensor, name) = (|part| format!("{owner}_compressor_{part}"), |part| format!("{module}.{part}"));
    let width = if ratio == SPARSE { 2 * dim } else { dim };
    let bias = d.link(&tensor("ape.weight"), &name("position_bias"), &[ratio, width], Role::Vector, Transform::NONE);
    Compressor {
        ratio,
        values: d.linear(&tensor("kv"), &name("kv_proj"), [width, d.hidden], false),
        gate: Some((d.linear(&tensor("gate"), &name("gate_proj"), [width, d.hidden], false), bias)),
        norm: d.norm_of(&tensor("norm"), &name("kv_norm"), dim),
        rope: d.add_rope(Rope { lag: ratio - 1, ..rope.at_end_of(dim) }),
    }
}

fn indexer(d: &mut Describer, sizes: Sizes, rope: &Rope) -> Indexer {
    const MODULE: &str = "self_attn.compressor.indexer";
    let Sizes { index_heads: heads, index_dim: dim, query_rank, .. } = sizes;
    Indexer {
        query: d.linear("indexer.attn_q_b", &format!("{MODULE}.q_b_proj"), [heads * dim, query_rank], false),
        query_norm: None,
        rope: d.add_rope(rope.at_end_of(dim)),
        head_weights: Some(d.linear(
            "indexer.proj",
            &format!("{MODULE}.scorer.weights_proj"),
            [heads, d.hidden],
            false,
        )),
        keys: compressor(d, "indexer", MODULE, [SPARSE, dim], rope),
        count: sizes.index_count,
    }
}
