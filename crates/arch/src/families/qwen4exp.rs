//! Qwen3.8-Flash-Next: the layers of Qwen3.5's mixtures, with hyper-connections in place of norms, an indexer for
//! attention, and n-gram embeddings before one layer.

use serde_json::Value as Json;

use super::{Class, Family, qwen35};
use crate::blueprint::{
    Activation, Attention, Block, Body, Compressor, Conv, DeltaNet, GatedConnection, HyperConnection, Indexer, Layer,
    NgramEmbedding, NgramTable, StreamNorm,
};
use crate::describer::{AttentionStyle, Describer, RopeStyle, Setting};
use crate::{Blueprint, Order, Result, Transform, Values};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "qwen4exp", classes: &[QWEN4_EXP], describe }];

const QWEN4_EXP: Class = Class::new(
    "qwen4_exp_text",
    "Qwen4ExpForCausalLM",
    r#"{"rms_norm_eps": 1e-6, "head_dim": 256, "hc_count": 4, "hc_lowrank": 320, "ple_conv_kernel_size": 4,
        "ngram_size": 3, "heads_per_ngram": 8, "ngram_vocab_size_base": 20000000, "seed": 1234,
        "make_ngram_vocab_size_divisible_by": 128}"#,
);

#[derive(Clone, Copy)]
struct IndexSizes {
    heads: usize,
    dim: usize,
    ratio: usize,
    /// How many groups a token selects.
    count: usize,
    /// The RoPEs of the queries and of the keys.
    ropes: [usize; 2],
}

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.norm_values = Values::PlusOne;
    d.require_config("hidden_act", "silu")?;
    d.require_config("attention_bias", false)?;
    d.require_config("norm_topk_prob", true)?;
    if !d.reads_gguf() {
        d.config_value("output_gate_type").or_value("silu").require_absent_or("sigmoid")?;
    }
    d.set_config("output_gate_type", "sigmoid");
    if let Json::Array(mut types) = d.config_value("layer_types").value {
        types.iter_mut().filter(|kind| *kind == "indexed_attention").for_each(|kind| *kind = "full_attention".into());
        d.override_config("layer_types", types);
    }
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { partial: true, ..RopeStyle::halves(heads.dim) })?;
    qwen35::rope_sections(d, qwen35::ROPE_SECTIONS)?;
    let (recurrent, delta) = (qwen35::recurrent_layers(d)?, qwen35::delta_sizes(d)?);
    let style = AttentionStyle { rope, qk_norm: true, gated: true, ..Default::default() };
    let index = index_sizes(d, &recurrent, rope.expect("a RoPE was added"))?;
    let experts = d.expert_sizes(["num_experts", "num_experts_per_tok", "moe_intermediate_size"], true)?;
    let shared_width = d.shared_width()?;
    d.ignore_keys(&["feed_forward_length"]);
    let (streams, rank) = (d.streams("hc_count")?, d.count("hyper_connection.low_rank", "hc_lowrank")?);
    let ngrams = ngram_layer(d, &recurrent)?;

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, layer| {
        let mut blocks = Vec::new();
        if let Some((_, table, kernel_size)) = ngrams.as_ref().filter(|(at, ..)| *at == layer) {
            blocks.push(Block::plain(Body::NgramEmbedding(ngram_embedding(d, table, streams, *kernel_size))));
        }
        let mixer = match recurrent[layer] {
            true => Body::DeltaNet(DeltaNet { gate_activation: Activation::Sigmoid, ..qwen35::delta_net(d, delta) }),
            false => Body::Attention(Attention { indexer: Some(indexer(d, index)), ..d.attention(heads, style) }),
        };
        let bodies = [("hc_attn", "attn", mixer), ("hc_ffn", "mlp", d.moe(experts, Some(shared_width)))];
        blocks.extend(bodies.map(|(tensor, module, body)| {
            let connection = connection(d, tensor, &format!("{module}_hyper_connection"), [streams, rank], true);
            Block { connection, ..Block::plain(body) }
        }));
        Layer::new(blocks)
    });
    let final_connection = connection(d, "output_hc", "model.hyper_connection_mixer", [streams, rank], false);
    let no_norm = d.unweighted_norm(d.hidden);
    Ok(Blueprint { streams, final_connection, final_norm: None, ..d.decoder(embedding, layers, no_norm)? })
}

fn index_sizes(d: &mut Describer, recurrent: &[bool], rope: usize) -> Result<IndexSizes> {
    const RATIOS: &str = "attention.compress_ratios";
    d.require_config("indexer_kv_heads", 1)?;
    let (ratios, budget) = (d.setting(RATIOS, "indexer_compress_ratio"), ("attention.indexer.top_k", "indexer_budget"));
    let (ratio, tokens) = (ratios.count()?, d.count(budget.0, budget.1)?);
    if ratios.value.is_array()
        && d.gguf_zeros(RATIOS)?.iter().zip(recurrent).any(|(&none, &needs_none)| none && !needs_none)
    {
        return Err(ratios.bad("positive in every attention layer"));
    }
    if !tokens.is_multiple_of(ratio) {
        return Err(d.setting(budget.0, budget.1).bad(format!("a multiple of the compression ratio, {ratio}")));
    }
    d.set_gguf(RATIOS, recurrent.iter().map(|&is| if is { 0 } else { ratio as i32 }).collect::<Vec<_>>());
    d.set_config("indexer_compress_ratio", ratio);

    let mut key_rope = d.added_rope(rope).clone();
    key_rope.lag = ratio - 1;
    d.setting("attention.indexer.key_length", "indexer_head_dim").within(2 * key_rope.frequencies.len(), 1 << 20)?;
    Ok(IndexSizes {
        heads: d.count("attention.indexer.head_count", "indexer_n_heads")?,
        dim: d.count("attention.indexer.key_length", "indexer_head_dim")?,
        ratio,
        count: tokens / ratio,
        ropes: [rope, d.add_rope(key_rope)],
    })
}

fn indexer(d: &mut Describer, IndexSizes { heads, dim, ratio, count, ropes }: IndexSizes) -> Indexer {
    let [query, key] =
        [("indexer.q_proj", 0, heads * dim), ("indexer.k_proj", heads * dim, dim)].map(|(tensor, first, length)| {
            let rows = Transform::rows(Order::Run { first, length, total: (heads + 1) * dim });
            d.linear_as(tensor, "self_attn.indexer.index_qk_proj", [length, d.hidden], false, rows)
        });
    let query_norm = Some(d.norm_of("indexer.q_norm", "self_attn.indexer.q_layernorm", dim));
    let norm = d.norm_of("indexer.k_norm", "self_attn.indexer.k_layernorm", dim);
    let keys = Compressor { ratio, values: key, gate: None, norm, rope: ropes[1] };
    Indexer { query, query_norm, rope: ropes[0], head_weights: None, keys, count }
}

fn stream_norm(d: &mut Describer, tensor: &str, module: &str, streams: usize) -> StreamNorm {
    let weight = d.norm_of(tensor, module, streams * d.hidden).weight.expect("it has a weight");
    StreamNorm { norm: d.unweighted_norm(d.hidden), weight }
}

fn connection(
    d: &mut Describer,
    prefix: &str,
    module: &str,
    [streams, rank]: [usize; 2],
    has_output: bool,
) -> Option<HyperConnection> {
    let (tensor, name) = (|part| format!("{prefix}_{part}"), |part| format!("{module}.{part}"));
    let width = streams * d.hidden;
    Some(HyperConnection::Gated(GatedConnection {
        norm: stream_norm(d, &tensor("norm"), &name("hc_norm"), streams),
        down: d.linear(&tensor("down"), &name("input_mix_weight_down"), [rank, width], false),
        up: d.linear(&tensor("up"), &name("input_mix_weight_up"), [width, rank], false),
        inject: has_output.then(|| d.linear(&tensor("inject"), &name("block_inject_weight"), [streams, width], false)),
    }))
}

/// The layer that has n-gram embeddings, their table, and the size of their convolution. A config counts layers from 1.
fn ngram_layer(d: &mut Describer, recurrent: &[bool]) -> Result<Option<(usize, NgramTable, usize)>> {
    let (listed, first) = (d.setting("ple.layers", "ple_layer_ids"), usize::from(!d.reads_gguf()));
    if !listed.is_set() || listed.value == Json::Array(Vec::new()) {
        return Ok(None);
    }
    let layer = listed.list(1, |item: &Setting| item.within(first, d.layers - 1 + first))?[0] - first;
    if !recurrent[layer] {
        return Err(listed.bad("a layer that has a delta net"));
    }
    d.set_gguf("ple.layers", vec![layer as i32]);
    d.set_config("ple_layer_ids", vec![layer + 1]);
    let table = d.ngram_table(&format!("model.layers.{layer}.ple.ple_embedding"))?;
    Ok(Some((layer, table, d.count("ple.conv_kernel", "ple_conv_kernel_size")?)))
}

fn ngram_embedding(d: &mut Describer, table: &NgramTable, streams: usize, kernel_size: usize) -> NgramEmbedding {
    let (hidden, inputs) = (d.hidden, table.sizes.len() * table.width);
    let conv = d.conv("ple_conv1d", "ple.conv1d", [streams * hidden, kernel_size], Transform::NONE);
    NgramEmbedding {
        table: table.clone(),
        key: d.linear("ple_key", "ple.key_proj", [streams * hidden, inputs], false),
        key_norm: stream_norm(d, "ple_norm_key", "ple.norm_key", streams),
        query_norm: stream_norm(d, "ple_norm_query", "ple.norm_query", streams),
        value: d.linear("ple_value", "ple.value_proj", [hidden, inputs], false),
        conv_norm: stream_norm(d, "ple_norm_conv", "ple.norm_conv", streams),
        conv: Conv { dilation: table.multipliers.len(), ..conv },
    }
}
