//! The text model of Gemma 4: heads that differ between sliding and full layers, KV caches shared between layers,
//! per-layer embeddings, and experts in parallel with the MLP.

use super::{Class, Family};
use crate::blueprint::{
    Activation, Attention, Block, Body, Embedding, Experts, KvSource, Layer, Norm, PerLayerEmbedding, PerLayerGate,
};
use crate::describer::{Describer, ExpertSizes, Heads, RopeStyle, Setting};
use crate::{Blueprint, Result, Role, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gemma4", classes: &[GEMMA4, UNIFIED], describe }];

const GEMMA4: Class = Class::new(
    "gemma4_text",
    "Gemma4ForCausalLM",
    r#"{"head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "tie_word_embeddings": true, "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
);
/// The model whose images and audio go straight into the decoder. It has no experts or per-layer embeddings.
const UNIFIED: Class = Class::new(
    "gemma4_unified_text",
    "Gemma4UnifiedForCausalLM",
    r#"{"head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "sliding_window": 1024,
        "max_position_embeddings": 262144, "tie_word_embeddings": true, "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
);
const ACTIVATION: Activation = Activation::GeluTanh;

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_activation", "gelu_pytorch_tanh")?;
    d.require_config("attention_bias", false)?;
    d.config_value("use_bidirectional_attention").require_absent_or("vision")?;
    let windows = d.windows(6)?;
    let sliding: Vec<bool> = windows.iter().map(Option::is_some).collect();
    if sliding[d.layers - 1] {
        return Err(d
            .setting("attention.sliding_window_pattern", "layer_types")
            .bad("a list that ends with a full layer"));
    }
    d.set_gguf("attention.sliding_window_pattern", sliding.clone());
    let first_full = sliding.iter().take_while(|&&slides| slides).count();
    let k_eq_v = d.config_value("attention_k_eq_v").or_value(lacks_values(d, first_full)).flag()?;
    d.set_config("attention_k_eq_v", k_eq_v);
    let (local, global) = heads(d, &sliding, first_full, k_eq_v)?;
    let local_rope = d.rope(RopeStyle { layer_type: Some("sliding_attention"), ..RopeStyle::halves(local.dim) })?;
    let global_rope = d.rope(RopeStyle { layer_type: Some("full_attention"), ..RopeStyle::halves(global.dim) })?;

    let kv_owners = kv_owners(d, &sliding)?;
    let widths = widths(d, &kv_owners)?;
    let is_moe = d.flag_or_tensor("blk.0.ffn_gate_inp.weight", "enable_moe_block")?;
    let names = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let experts = is_moe.then(|| d.expert_sizes(names, true)).transpose()?;
    let logit_cap = d.optional_number("final_logit_softcapping", "final_logit_softcapping")?;

    let embedding = d.embedding("model.embed_tokens");
    let embedding = Embedding { scale: (d.hidden as f32).sqrt(), per_layer: per_layer_embedding(d)?, ..embedding };
    let per_layer_width = embedding.per_layer.as_ref().map(|per_layer| per_layer.width);
    let layers = d.each_layer("model.layers", |d, layer| {
        let (heads, rope) = if sliding[layer] { (local, local_rope) } else { (global, global_rope) };
        let pre_norm = d.norm("attn_norm", "input_layernorm");
        let attention = attention(d, heads, kv_owners[layer], k_eq_v && !sliding[layer]);
        let attention = Body::Attention(Attention { rope, window: windows[layer], ..attention });
        let post_norm = d.norm("post_attention_norm", "post_attention_layernorm");
        let mut blocks =
            vec![Block::sandwiched(pre_norm, attention, post_norm), feed_forward(d, widths[layer], experts)];
        blocks.extend(per_layer_width.map(|width| per_layer_gate(d, width)));
        Layer { blocks, output_scale: Some(d.vector("layer_output_scale.weight", "layer_scalar", 1)) }
    });
    let norm = d.norm("output_norm", "model.norm");
    Ok(Blueprint { logit_cap, ..d.decoder(embedding, layers, norm)? })
}

fn lacks_values(d: &Describer, layer: usize) -> bool {
    d.reads_gguf() && !d.file_holds(&format!("blk.{layer}.attn_v.weight"))
}

/// The heads of the sliding layers, and of the full ones.
fn heads(d: &mut Describer, sliding: &[bool], first_full: usize, k_eq_v: bool) -> Result<(Heads, Heads)> {
    let query = d.count("attention.head_count", "num_attention_heads")?;
    let local_dim = d.count("attention.key_length_swa", "head_dim")?;
    let kv = d.setting("attention.head_count_kv", "num_key_value_heads");
    let counts = kv.per_layer(d.layers, Setting::count)?;
    let local_kv = counts[sliding.iter().position(|&slides| slides).unwrap_or(0)];

    // Newer configs list what differs in each layer; older ones have two settings for all the full layers.
    let listed = d.config_value("per_layer_config");
    let (dim, global_kv) = if listed.is_set() {
        let layers = listed.value.as_object().into_iter().flatten();
        let mut names = layers.flat_map(|(_, layer)| layer.as_object().into_iter().flat_map(|layer| layer.keys()));
        if names.any(|name| name != "head_dim" && name != "num_key_value_heads") {
            return Err(listed.unsupported());
        }
        let key = |width| format!("{first_full:0width$}");
        let layer = (1..=4).map(|width| listed.field(&key(width))).reduce(Setting::or).unwrap_or(listed);
        (layer.field("head_dim").or_value(local_dim), layer.field("num_key_value_heads"))
    } else {
        let name = if k_eq_v { "num_global_key_value_heads" } else { "num_key_value_heads" };
        (d.setting("attention.key_length", "global_head_dim"), d.config_value(name))
    };
    let local = Heads { query, kv: local_kv, dim: local_dim }.check_groups(&kv)?;
    let global =
        Heads { query, kv: global_kv.or_value(counts[first_full]).count()?, dim: dim.count()? }.check_groups(&kv)?;

    d.gguf_value("attention.value_length_swa").require_absent_or(local.dim)?;
    d.gguf_value("attention.value_length").require_absent_or(global.dim)?;
    d.set_gguf_count("attention.value_length_swa", local.dim);
    d.set_gguf_count("attention.key_length", global.dim);
    d.set_gguf_count("attention.value_length", global.dim);
    let counts: Vec<usize> = sliding.iter().map(|&slides| if slides { local.kv } else { global.kv }).collect();
    d.set_gguf_counts("attention.head_count_kv", &counts);
    d.set_config("num_key_value_heads", local.kv);
    let overrides = serde_json::json!({"head_dim": global.dim, "num_key_value_heads": global.kv});
    let full_layers = (0..d.layers).filter(|&layer| !sliding[layer]);
    d.set_config(
        "per_layer_config",
        serde_json::Map::from_iter(full_layers.map(|n| (n.to_string(), overrides.clone()))),
    );
    Ok((local, global))
}

/// For each layer that shares a KV cache, the layer that owns it: the last unshared layer of the same type.
fn kv_owners(d: &mut Describer, sliding: &[bool]) -> Result<Vec<Option<usize>>> {
    let setting = d.setting("attention.shared_kv_layers", "num_kv_shared_layers").or_value(0);
    let shared = setting.within(0, d.layers)?;
    d.set_gguf_count("attention.shared_kv_layers", shared);
    d.set_config("num_kv_shared_layers", shared);
    let owners = &sliding[..d.layers - shared];
    let kv_owner = |layer: usize| {
        let found = owners.iter().rposition(|&kind| kind == sliding[layer]);
        found.ok_or_else(|| setting.bad("small enough to leave one sliding and one full layer unshared"))
    };
    (0..d.layers).map(|layer| (layer >= owners.len()).then(|| kv_owner(layer)).transpose()).collect()
}

/// The MLP width of each layer. With `use_double_wide_mlp`, it doubles in layers that share a KV cache.
fn widths(d: &mut Describer, kv_owners: &[Option<usize>]) -> Result<Vec<usize>> {
    let given = d.setting("feed_forward_length", "intermediate_size").per_layer(d.layers, Setting::count)?;
    let doubled = d.config_value("use_double_wide_mlp").or_value(given[d.layers - 1] != given[0]).flag()?;
    let widths: Vec<usize> =
        kv_owners.iter().map(|kv_owner| if doubled && kv_owner.is_some() { 2 * given[0] } else { given[0] }).collect();
    d.set_gguf_counts("feed_forward_length", &widths);
    d.set_config("intermediate_size", given[0]);
    d.set_config("use_double_wide_mlp", doubled);
    Ok(widths)
}

fn attention(d: &mut Describer, heads: Heads, kv_owner: Option<usize>, k_eq_v: bool) -> Attention {
    let (hidden, [queries, keys, _]) = (d.hidden, heads.widths());
    let query = d.linear("attn_q", "self_attn.q_proj", [queries, hidden], false);
    let query_norm = Some(d.norm_of("attn_q_norm", "self_attn.q_norm", heads.dim));
    let kv = match kv_owner {
        Some(layer) => {
            d.ignore(Some("attn_k"), "self_attn.k_");
            d.ignore(Some("attn_v"), "self_attn.v_");
            KvSource::SharedWith(layer)
        }
        None => KvSource::Own {
            key: d.linear("attn_k", "self_attn.k_proj", [keys, hidden], false),
            value: (!k_eq_v).then(|| d.linear("attn_v", "self_attn.v_proj", [keys, hidden], false)),
            key_norm: Some(d.norm_of("attn_k_norm", "self_attn.k_norm", heads.dim)),
            value_norm: Some(d.unweighted_norm(heads.dim)),
        },
    };
    let output = d.linear("attn_output", "self_attn.o_proj", [hidden, queries], false);
    Attention { query_norm, scale: 1.0, ..heads.attention_to(query, kv, output) }
}

fn feed_forward(d: &mut Describer, width: usize, experts: Option<ExpertSizes>) -> Block {
    let (pre_norm, mlp) = (d.norm("ffn_norm", "pre_feedforward_layernorm"), d.mlp(width, ACTIVATION, false));
    let post_norm = d.norm("post_ffw_norm", "post_feedforward_layernorm");
    let Some(sizes) = experts else { return Block::sandwiched(pre_norm, Body::Mlp(mlp), post_norm) };
    let router = d.router("ffn_gate_inp", "router.proj", sizes.count, false);
    let scales = Some(d.vector("ffn_down_exps.scale", "router.per_expert_scale", sizes.count));
    let routed = d.experts("experts", sizes, router, ACTIVATION);
    let router_weight = Some(d.vector("ffn_gate_inp.scale", "router.scale", d.hidden));
    let routed = Experts {
        router_norm: Some(Norm { weight: router_weight, ..d.unweighted_norm(d.hidden) }),
        router_scale: (d.hidden as f32).sqrt().recip(),
        scales,
        ..routed
    };
    let branches = vec![
        Block::sandwiched(pre_norm, Body::Mlp(mlp), d.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")),
        Block::sandwiched(
            d.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
            Body::Experts(routed),
            d.norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        ),
    ];
    Block { post_norm: Some(post_norm), ..Block::plain(Body::Parallel(branches)) }
}

fn per_layer_embedding(d: &mut Describer) -> Result<Option<PerLayerEmbedding>> {
    let width = d.setting("embedding_length_per_layer_input", "hidden_size_per_layer_input").count_or_zero()?;
    d.set_gguf_count("embedding_length_per_layer_input", width);
    d.set_config("hidden_size_per_layer_input", width);
    if width == 0 {
        return Ok(None);
    }
    d.require_config("vocab_size_per_layer_input", d.vocabulary)?;
    let (all, none) = (d.layers * width, Transform::NONE);
    Ok(Some(PerLayerEmbedding {
        width,
        tokens: d.weight(
            "per_layer_token_embd",
            "model.embed_tokens_per_layer",
            &[d.vocabulary, all],
            Role::Table,
            none,
        ),
        projection: d.linear("per_layer_model_proj", "model.per_layer_model_projection", [all, d.hidden], false),
        norm: d.norm_of("per_layer_proj_norm", "model.per_layer_projection_norm", width),
    }))
}

fn per_layer_gate(d: &mut Describer, width: usize) -> Block {
    let gate = d.linear("inp_gate", "per_layer_input_gate", [width, d.hidden], false);
    let output = d.linear("proj", "per_layer_projection", [d.hidden, width], false);
    let post_norm = Some(d.norm("post_norm", "post_per_layer_input_norm"));
    Block { post_norm, ..Block::plain(Body::PerLayerGate(PerLayerGate { gate, output, activation: ACTIVATION })) }
}
