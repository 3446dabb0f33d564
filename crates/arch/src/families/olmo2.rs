//! OLMo 2 and 3: norms after each block and not before it, and over all heads' queries and keys together.

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "olmo2", classes: &[OLMO2, OLMO3], describe }];

const OLMO2: Class =
    Class::new("olmo2", "Olmo2ForCausalLM", r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5}"#);
const OLMO3: Class = Class::new(
    "olmo3",
    "Olmo3ForCausalLM",
    r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-5, "sliding_window": 4096, "rope_theta": 5e5}"#,
);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    d.require_config("attention_bias", false)?;
    let heads = d.heads()?;
    let plain = RopeStyle::halves(heads.dim);
    let (windows, global, local);
    if d.is_class(&OLMO3) || d.gguf_value("attention.sliding_window").count_or_zero()? > 0 {
        // OLMo 3 adds sliding layers, whose RoPE is not scaled.
        d.choose_class(&OLMO3);
        let base = d.gguf_value("rope.freq_base").or_value(5e5).positive()?;
        windows = d.windows(4)?;
        global = d.rope(RopeStyle { layer_type: Some("full_attention"), base, ..plain })?;
        local = d.rope(RopeStyle { layer_type: Some("sliding_attention"), base, ..plain })?;
    } else {
        (windows, global, local) = (vec![None; d.layers], d.rope(plain)?, None);
    }
    let width = d.count("feed_forward_length", "intermediate_size")?;

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, layer| {
        let (window, rope) = (windows[layer], if windows[layer].is_some() { local } else { global });
        let attention = d.attention_with_wide_norms(heads, AttentionStyle { rope, window, ..Default::default() });
        let post_norm = Some(d.norm("post_attention_norm", "post_attention_layernorm"));
        let attention = Block { post_norm, ..Block::plain(Body::Attention(attention)) };

        let mlp = Body::Mlp(d.mlp(width, Activation::Silu, false));
        let post_norm = Some(d.norm("post_ffw_norm", "post_feedforward_layernorm"));
        Layer::new([attention, Block { post_norm, ..Block::plain(mlp) }])
    });
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}
