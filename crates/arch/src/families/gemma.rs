//! Gemma 2 and the text model of Gemma 3.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, Embedding, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result, Values};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "gemma2", classes: &[GEMMA2], describe: |d| describe(d, false) },
    Family { architecture: "gemma3", classes: &[GEMMA3], describe: |d| describe(d, true) },
];

const GEMMA2: Class = Class::new(
    "gemma2",
    "Gemma2ForCausalLM",
    r#"{"head_dim": 256, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "attn_logit_softcapping": 50, "final_logit_softcapping": 30, "tie_word_embeddings": true}"#,
);
// The configs of the multimodal models leave out everything that equals a default.
const GEMMA3: Class = Class::new(
    "gemma3_text",
    "Gemma3ForCausalLM",
    r#"{"vocab_size": 262208, "hidden_size": 2304, "intermediate_size": 9216, "num_hidden_layers": 26,
        "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 256, "query_pre_attn_scalar": 256,
        "max_position_embeddings": 131072, "rms_norm_eps": 1e-6, "sliding_window": 4096, "rope_theta": 1e6,
        "tie_word_embeddings": true}"#,
);

fn describe(d: &mut Describer, is_v3: bool) -> Result<Blueprint> {
    d.sizes()?;
    d.norm_values = Values::PlusOne;
    d.require_config("hidden_activation", "gelu_pytorch_tanh")?;
    d.require_config("use_bidirectional_attention", false)?;
    let (heads, width) = (d.heads()?, d.count("feed_forward_length", "intermediate_size")?);
    // A file does not store the attention scale. Only the 27B models, known by their depth, have an unusual one.
    let is_27b = d.layers == if is_v3 { 62 } else { 46 };
    let scalar = if is_27b { d.hidden / heads.query } else { heads.dim };
    d.require_config("query_pre_attn_scalar", scalar)?;
    let scale = (scalar as f64).sqrt().recip() as f32;

    let plain = RopeStyle::halves(heads.dim);
    let (windows, global, local, soft_cap);
    if is_v3 {
        windows = d.windows(6)?;
        global = d.rope(RopeStyle { layer_type: Some("full_attention"), ..plain })?;
        local = d.rope(RopeStyle { layer_type: Some("sliding_attention"), ..plain })?;
        soft_cap = None;
    } else {
        // Early files leave these out, so readers take them to be on, and a checkpoint cannot turn them off.
        d.gguf_default("attention.sliding_window", 4096_u32);
        d.gguf_default("attn_logit_softcapping", 50.0_f32);
        d.gguf_default("final_logit_softcapping", 30.0_f32);
        d.setting("attention.sliding_window", "sliding_window").length()?;
        for cap in ["attn_logit_softcapping", "final_logit_softcapping"] {
            d.setting(cap, cap).positive()?;
        }
        windows = d.windows(2)?;
        global = d.rope(plain)?;
        local = global;
        soft_cap = d.optional_number("attn_logit_softcapping", "attn_logit_softcapping")?;
    }
    let logit_cap = d.optional_number("final_logit_softcapping", "final_logit_softcapping")?;
    let bias = d.flag_or_tensor("blk.0.attn_q.bias", "attention_bias")?;

    let embedding = Embedding { scale: (d.hidden as f32).sqrt(), ..d.embedding("model.embed_tokens") };
    let layers = d.each_layer("model.layers", |d, layer| {
        let (window, rope) = (windows[layer], if windows[layer].is_some() { local } else { global });
        let style =
            AttentionStyle { rope, window, qkv_bias: bias, output_bias: bias, qk_norm: is_v3, ..Default::default() };
        let mixer = Block::sandwiched(
            d.norm("attn_norm", "input_layernorm"),
            Body::Attention(Attention { scale, soft_cap, ..d.attention(heads, style) }),
            d.norm("post_attention_norm", "post_attention_layernorm"),
        );
        let feed_forward = Block::sandwiched(
            d.norm("ffn_norm", "pre_feedforward_layernorm"),
            Body::Mlp(d.mlp(width, Activation::GeluTanh, false)),
            d.norm("post_ffw_norm", "post_feedforward_layernorm"),
        );
        Layer::new([mixer, feed_forward])
    });
    let norm = d.norm("output_norm", "model.norm");
    Ok(Blueprint { logit_cap, ..d.decoder(embedding, layers, norm)? })
}
