//! The text model of Gemma 4: heads that differ between sliding and full layers, keys and values shared between
//! layers, an extra embedding for each layer, and experts beside the dense feed-forward.

use super::{Class, Family};
use crate::blueprint::{
    Activation, Attention, Block, Embedding, Experts, FeedForward, Layer, Memory, Mixer, Norm, SideGate, SideInputs,
};
use crate::describer::{Describer, ExpertSizes, Heads, RopeStyle, Setting};
use crate::{Blueprint, Result, Role, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gemma4", classes: &[GEMMA4], describe }];

const GEMMA4: Class = Class::new(
    "gemma4_text",
    "Gemma4ForCausalLM",
    r#"{"head_dim": 256, "global_head_dim": 512, "rms_norm_eps": 1e-6, "sliding_window": 512,
        "hidden_size_per_layer_input": 256, "tie_word_embeddings": true, "rope_parameters": {
        "sliding_attention": {"rope_theta": 1e4},
        "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6}}}"#,
);
const ACTIVATION: Activation = Activation::GeluTanh;

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.fixed("hidden_activation", "gelu_pytorch_tanh")?;
    d.fixed("attention_bias", false)?;
    d.configured("use_bidirectional_attention").absent_or("vision")?;
    let windows = d.windows(6)?;
    let sliding: Vec<bool> = windows.iter().map(Option::is_some).collect();
    if sliding[d.layers - 1] {
        return Err(d
            .either("attention.sliding_window_pattern", "layer_types")
            .bad("a list that ends with a full layer"));
    }
    d.store("attention.sliding_window_pattern", sliding.clone());
    let first_full = sliding.iter().take_while(|&&slides| slides).count();
    let keys_are_values = d.configured("attention_k_eq_v").or_value(lacks_values(d, first_full)).flag()?;
    d.configure("attention_k_eq_v", keys_are_values);
    let (local, global) = heads(d, &sliding, first_full, keys_are_values)?;
    let local_rope = d.rope(RopeStyle { layer_type: Some("sliding_attention"), ..RopeStyle::halves(local.dim) })?;
    let global_rope = d.rope(RopeStyle { layer_type: Some("full_attention"), ..RopeStyle::halves(global.dim) })?;

    let lenders = lenders(d, &sliding)?;
    let widths = widths(d, &lenders)?;
    let is_mixture = d.switch("blk.0.ffn_gate_inp.weight", "enable_moe_block")?;
    let names = ["num_experts", "top_k_experts", "moe_intermediate_size"];
    let experts = is_mixture.then(|| d.expert_sizes(names, true)).transpose()?;
    let logit_cap = d.optional_number("final_logit_softcapping", "final_logit_softcapping")?;

    let embedding = d.embedding("model.embed_tokens");
    let embedding = Embedding { scale: (d.hidden as f32).sqrt(), side: side_inputs(d)?, ..embedding };
    let side_width = embedding.side.as_ref().map(|side| side.width);
    let layers = d.each_layer("model.layers", |d, layer| {
        let (heads, rope) = if sliding[layer] { (local, local_rope) } else { (global, global_rope) };
        let before = d.norm("attn_norm", "input_layernorm");
        let attention = attention(d, heads, lenders[layer], keys_are_values && !sliding[layer]);
        let attention = Mixer::Attention(Attention { rope, window: windows[layer], ..attention });
        Layer {
            mixer: Block::sandwiched(before, attention, d.norm("post_attention_norm", "post_attention_layernorm")),
            feed_forward: feed_forward(d, widths[layer], experts),
            side: side_width.map(|width| side_gate(d, width)),
            output_scale: Some(d.vector("layer_output_scale.weight", "layer_scalar", 1)),
        }
    });
    let norm = d.norm("output_norm", "model.norm");
    Ok(Blueprint { logit_cap, ..d.decoder(embedding, layers, norm)? })
}

fn lacks_values(d: &Describer, layer: usize) -> bool {
    d.reads_gguf() && d.file_shape(&format!("blk.{layer}.attn_v.weight")).is_none()
}

/// The heads of the sliding layers, and of the full ones.
fn heads(d: &mut Describer, sliding: &[bool], first_full: usize, keys_are_values: bool) -> Result<(Heads, Heads)> {
    let query = d.count("attention.head_count", "num_attention_heads")?;
    let local_dim = d.count("attention.key_length_swa", "head_dim")?;
    let kv = d.either("attention.head_count_kv", "num_key_value_heads");
    let counts = kv.per_layer(d.layers, Setting::count)?;
    let local_kv = counts[sliding.iter().position(|&slides| slides).unwrap_or(0)];

    // Newer configs list what differs in each layer; older ones have two settings for all the full layers.
    let listed = d.configured("per_layer_config");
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
        let name = if keys_are_values { "num_global_key_value_heads" } else { "num_key_value_heads" };
        (d.either("attention.key_length", "global_head_dim"), d.configured(name))
    };
    let local = Heads { query, kv: local_kv, dim: local_dim }.check_groups(&kv)?;
    let global =
        Heads { query, kv: global_kv.or_value(counts[first_full]).count()?, dim: dim.count()? }.check_groups(&kv)?;

    d.stored("attention.value_length_swa").absent_or(local.dim)?;
    d.stored("attention.value_length").absent_or(global.dim)?;
    d.store_count("attention.value_length_swa", local.dim);
    d.store_count("attention.key_length", global.dim);
    d.store_count("attention.value_length", global.dim);
    let counts: Vec<usize> = sliding.iter().map(|&slides| if slides { local.kv } else { global.kv }).collect();
    d.store_counts("attention.head_count_kv", &counts);
    d.configure("num_key_value_heads", local.kv);
    let overrides = serde_json::json!({"head_dim": global.dim, "num_key_value_heads": global.kv});
    let full_layers = (0..d.layers).filter(|&layer| !sliding[layer]);
    d.configure(
        "per_layer_config",
        serde_json::Map::from_iter(full_layers.map(|n| (n.to_string(), overrides.clone()))),
    );
    Ok((local, global))
}

/// For each of the last layers, which have no keys and values of their own, the last layer of its kind that has.
fn lenders(d: &mut Describer, sliding: &[bool]) -> Result<Vec<Option<usize>>> {
    let setting = d.either("attention.shared_kv_layers", "num_kv_shared_layers").or_value(0);
    let shared = setting.within(0, d.layers)?;
    d.store_count("attention.shared_kv_layers", shared);
    d.configure("num_kv_shared_layers", shared);
    let owners = &sliding[..d.layers - shared];
    let lender = |layer: usize| {
        let found = owners.iter().rposition(|&kind| kind == sliding[layer]);
        found.ok_or_else(|| setting.bad("small enough to leave one sliding and one full layer unshared"))
    };
    (0..d.layers).map(|layer| (layer >= owners.len()).then(|| lender(layer)).transpose()).collect()
}

/// Layers that borrow their keys and values may spend the saving on a feed-forward twice as wide.
fn widths(d: &mut Describer, lenders: &[Option<usize>]) -> Result<Vec<usize>> {
    let given = d.either("feed_forward_length", "intermediate_size").per_layer(d.layers, Setting::count)?;
    let doubled = d.configured("use_double_wide_mlp").or_value(given[d.layers - 1] != given[0]).flag()?;
    let widths: Vec<usize> = lenders.iter().map(|lender| given[0] << u8::from(doubled && lender.is_some())).collect();
    d.store_counts("feed_forward_length", &widths);
    d.configure("intermediate_size", given[0]);
    d.configure("use_double_wide_mlp", doubled);
    Ok(widths)
}

fn attention(d: &mut Describer, heads: Heads, lender: Option<usize>, keys_are_values: bool) -> Attention {
    let (hidden, [queries, keys, _]) = (d.hidden, heads.widths());
    let query = d.linear("attn_q", "self_attn.q_proj", [queries, hidden], false);
    let query_norm = Some(d.norm_of("attn_q_norm", "self_attn.q_norm", heads.dim));
    let memory = match lender {
        Some(layer) => {
            d.ignore(Some("attn_k"), "self_attn.k_");
            d.ignore(Some("attn_v"), "self_attn.v_");
            Memory::SharedWith(layer)
        }
        None => Memory::Own {
            key: d.linear("attn_k", "self_attn.k_proj", [keys, hidden], false),
            value: (!keys_are_values).then(|| d.linear("attn_v", "self_attn.v_proj", [keys, hidden], false)),
            key_norm: Some(d.norm_of("attn_k_norm", "self_attn.k_norm", heads.dim)),
            value_norm: Some(d.bare_norm(heads.dim)),
        },
    };
    let output = d.linear("attn_output", "self_attn.o_proj", [hidden, queries], false);
    Attention { query_norm, scale: 1.0, ..heads.attention_to(query, memory, output) }
}

fn feed_forward(d: &mut Describer, width: usize, experts: Option<ExpertSizes>) -> Block<FeedForward> {
    let (before, dense) = (d.norm("ffn_norm", "pre_feedforward_layernorm"), d.mlp(width, ACTIVATION, false));
    let after = d.norm("post_ffw_norm", "post_feedforward_layernorm");
    let Some(sizes) = experts else { return Block::sandwiched(before, FeedForward::Dense(dense), after) };
    let router = d.router("ffn_gate_inp", "router.proj", sizes.count, false);
    let routed = Experts {
        router_scale: (d.hidden as f32).sqrt().recip(),
        scales: Some(d.vector("ffn_down_exps.scale", "router.per_expert_scale", sizes.count)),
        ..d.experts("experts", sizes, router, ACTIVATION)
    };
    let router_weight = d.vector("ffn_gate_inp.scale", "router.scale", d.hidden);
    let body = FeedForward::Branches {
        dense: Block::sandwiched(before, dense, d.norm("post_ffw_norm_1", "post_feedforward_layernorm_1")),
        routed: Block::sandwiched(
            d.norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2"),
            routed,
            d.norm("post_ffw_norm_2", "post_feedforward_layernorm_2"),
        ),
        router_norm: Norm { weight: Some(router_weight), ..d.bare_norm(d.hidden) },
    };
    Block { before: None, body, after: Some(after), after_sum: None }
}

fn side_inputs(d: &mut Describer) -> Result<Option<SideInputs>> {
    let width = d.either("embedding_length_per_layer_input", "hidden_size_per_layer_input").count_or_zero()?;
    d.store_count("embedding_length_per_layer_input", width);
    d.configure("hidden_size_per_layer_input", width);
    if width == 0 {
        return Ok(None);
    }
    d.fixed("vocab_size_per_layer_input", d.vocabulary)?;
    let (all, none) = (d.layers * width, Transform::NONE);
    Ok(Some(SideInputs {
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

fn side_gate(d: &mut Describer, width: usize) -> Block<SideGate> {
    let gate = d.linear("inp_gate", "per_layer_input_gate", [width, d.hidden], false);
    let output = d.linear("proj", "per_layer_projection", [d.hidden, width], false);
    let after = Some(d.norm("post_norm", "post_per_layer_input_norm"));
    Block { before: None, body: SideGate { gate, output, activation: ACTIVATION }, after, after_sum: None }
}
