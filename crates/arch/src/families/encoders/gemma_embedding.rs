//! EmbeddingGemma: the layers of Gemma 3, with attention in both directions.

use super::{Class, Family, centered_window};
use crate::blueprint::{Activation, Attention, Block, Body, Embedding, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result, Values};

pub(super) const FAMILY: Family = Family { architecture: "gemma-embedding", classes: &[GEMMA], describe };

const GEMMA: Class = Class::encoder(
    "gemma3_text",
    "Gemma3TextModel",
    "model.",
    r#"{"head_dim": 256, "query_pre_attn_scalar": 256, "rms_norm_eps": 1e-6, "sliding_window": 4096,
        "rope_theta": 1e6}"#,
);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.norm_values = Values::PlusOne;
    let (heads, width) = (d.heads()?, d.count("feed_forward_length", "intermediate_size")?);
    d.require_config("use_bidirectional_attention", true)?;
    d.require_config("hidden_activation", "gelu_pytorch_tanh")?;
    d.require_config("attention_bias", false)?;
    d.require_config("query_pre_attn_scalar", heads.dim)?;
    d.set_gguf("attention.causal", false);
    d.setting("attention.sliding_window", "sliding_window").length()?;
    let windows = d.windows(6)?;
    let [global, local] = ["full_attention", "sliding_attention"]
        .map(|kind| d.rope(RopeStyle { layer_type: Some(kind), ..RopeStyle::halves(heads.dim) }));
    let (global, local) = (global?, local?);
    d.ignore(Some("output.weight"), "lm_head.");

    let embedding = Embedding { scale: (d.hidden as f32).sqrt(), ..d.embedding("embed_tokens") };
    let layers = d.each_layer("layers", |d, layer| {
        let window = windows[layer].map(centered_window);
        let rope = if window.is_some() { local } else { global };
        let attention = d.attention(heads, AttentionStyle { rope, window, qk_norm: true, ..Default::default() });
        let bodies = [
            (Body::Attention(Attention { causal: false, ..attention }), ["attn_norm", "input_layernorm"]),
            (Body::Mlp(d.mlp(width, Activation::GeluTanh, false)), ["ffn_norm", "pre_feedforward_layernorm"]),
        ];
        let [mixer, mlp] = bodies.map(|(body, [tensor, module])| Block::new(d.norm(tensor, module), body));
        Layer::new([
            Block { post_norm: Some(d.norm("post_attention_norm", "post_attention_layernorm")), ..mixer },
            Block { post_norm: Some(d.norm("post_ffw_norm", "post_feedforward_layernorm")), ..mlp },
        ])
    });
    Ok(Blueprint { final_norm: Some(d.norm("output_norm", "norm")), ..d.encoder(embedding, layers) })
}
