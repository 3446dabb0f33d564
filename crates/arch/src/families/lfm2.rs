//! LFM2: gated short convolutions, with attention in some layers, and in the mixtures experts with sigmoid scores.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, KvSource, Layer, ShortConv};
use crate::describer::{Describer, ExpertSizes, Heads, RopeStyle, Setting};
use crate::{Blueprint, Result, Transform};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "lfm2", classes: &[LFM2], describe: |d| describe(d, false) },
    Family { architecture: "lfm2moe", classes: &[LFM2_MOE], describe: |d| describe(d, true) },
];

const LFM2: Class = Class::new(
    "lfm2",
    "Lfm2ForCausalLM",
    r#"{"norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "block_auto_adjust_ff_dim": true,
        "block_ffn_dim_multiplier": 1, "block_multiple_of": 256, "tie_word_embeddings": true}"#,
);
const LFM2_MOE: Class = Class::new(
    "lfm2_moe",
    "Lfm2MoeForCausalLM",
    r#"{"norm_eps": 1e-5, "rope_theta": 1e6, "conv_L_cache": 3, "num_key_value_heads": 8, "num_dense_layers": 2,
        "tie_word_embeddings": true}"#,
);

fn describe(d: &mut Describer, is_moe: bool) -> Result<Blueprint> {
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    d.norm_epsilon("attention.layer_norm_rms_epsilon", "norm_eps")?;
    d.require_config("conv_bias", false)?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle::halves(heads.dim))?;
    let is_conv = conv_layers(d, heads)?;
    let width = if is_moe { d.count("feed_forward_length", "intermediate_size")? } else { width(d)? };
    let mixture = is_moe.then(|| mixture(d)).transpose()?;
    let kernel_size = d.count("shortconv.l_cache", "conv_L_cache")?;

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, layer| {
        let norm = d.norm("attn_norm", "operator_norm");
        let mixer = match is_conv[layer] {
            true => Body::ShortConv(short_conv(d, kernel_size)),
            false => Body::Attention(Attention { rope, ..attention(d, heads) }),
        };
        let second_norm = d.norm("ffn_norm", "ffn_norm");
        let modules = ["feed_forward.w1", "feed_forward.w3", "feed_forward.w2"];
        let feed_forward = match mixture {
            Some((dense_layers, sizes)) if layer >= dense_layers => {
                Body::Experts(d.routed_experts("feed_forward", sizes, Some("expert_bias")))
            }
            _ => Body::Mlp(d.gated_mlp("", modules, width, Activation::Silu, false)),
        };
        Layer::new([Block::new(norm, mixer), Block::new(second_norm, feed_forward)])
    });
    // This is the final norm, whatever its names suggest.
    let norm = d.norm("token_embd_norm", "model.embedding_norm");
    d.decoder(embedding, layers, norm)
}

/// The number of dense layers at the start, and the other layers' experts.
fn mixture(d: &mut Describer) -> Result<(usize, ExpertSizes)> {
    d.config_alias("tie_word_embeddings", "tie_embedding");
    d.require_config("use_expert_bias", true)?;
    d.require_config("norm_topk_prob", true)?;
    d.require_config("routed_scaling_factor", 1.0)?;
    let names = ["num_experts", "num_experts_per_tok", "moe_intermediate_size"];
    Ok((d.dense_layers("num_dense_layers")?, d.sigmoid_expert_sizes(names, true)?))
}

/// A file marks a convolution by giving its layer no key and value heads.
fn conv_layers(d: &mut Describer, heads: Heads) -> Result<Vec<bool>> {
    let attending = d.config_value("full_attn_idxs");
    let is_conv = match (d.config_layer_types("conv")?, attending.value.as_array()) {
        _ if d.reads_gguf() => d.gguf_zeros("attention.head_count_kv")?,
        (Some(is_conv), _) => is_conv,
        (None, list) => (0..d.layers).map(|layer| list.is_some_and(|list| !list.contains(&layer.into()))).collect(),
    };
    d.set_gguf_count_where("attention.head_count_kv", heads.kv, is_conv.iter().map(|is_conv| !is_conv));
    d.set_config_layer_types("conv", &is_conv);
    Ok(is_conv)
}

/// A config may give a nominal width, from which the class derives the true one.
fn width(d: &mut Describer) -> Result<usize> {
    let mut width = d.config_value("block_ff_dim").or(d.setting("feed_forward_length", "intermediate_size")).count()?;
    if d.config_value("block_auto_adjust_ff_dim").or_value(false).flag()? {
        width = 2 * width / 3;
        if let Some(multiplier) = d.config_value("block_ffn_dim_multiplier").optional(Setting::positive)? {
            let scaled = (multiplier * width as f64).min(u32::MAX.into()) as usize;
            width = scaled.next_multiple_of(d.config_value("block_multiple_of").count()?);
        }
    }
    d.set_gguf_count("feed_forward_length", width);
    d.set_config("intermediate_size", width);
    d.set_config("block_auto_adjust_ff_dim", false);
    Ok(width)
}

fn short_conv(d: &mut Describer, kernel_size: usize) -> ShortConv {
    let hidden = d.hidden;
    let fused = d.linear("shortconv.in_proj", "conv.in_proj", [3 * hidden, hidden], false);
    let [input_gate, output_gate, input] = fused.split([hidden; 3]);
    let conv = d.conv("shortconv.conv", "conv.conv", [hidden, kernel_size], Transform::NONE);
    let output = d.linear("shortconv.out_proj", "conv.out_proj", [hidden, hidden], false);
    ShortConv { input_gate, output_gate, input, conv, output }
}

fn attention(d: &mut Describer, heads: Heads) -> Attention {
    let (hidden, [queries, keys, values]) = (d.hidden, heads.widths());
    let query = d.linear("attn_q", "self_attn.q_proj", [queries, hidden], false);
    let query_norm = Some(d.norm_of("attn_q_norm", "self_attn.q_layernorm", heads.dim));
    let kv = KvSource::Own {
        key: d.linear("attn_k", "self_attn.k_proj", [keys, hidden], false),
        value: Some(d.linear("attn_v", "self_attn.v_proj", [values, hidden], false)),
        key_norm: Some(d.norm_of("attn_k_norm", "self_attn.k_layernorm", heads.dim)),
        value_norm: None,
    };
    let output = d.linear("attn_output", "self_attn.out_proj", [hidden, queries], false);
    Attention { query_norm, ..heads.attention_to(query, kv, output) }
}
