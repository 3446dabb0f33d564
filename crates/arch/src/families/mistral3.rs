//! Ministral 3 and Devstral 2: Llama's layers, with queries that grow with their position.

use super::llama::MISTRAL;
use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Body, Temperature};
use crate::describer::{AttentionStyle, Describer, RopeStyle, Setting};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "mistral3", classes: &[MINISTRAL3], describe }];

const MINISTRAL3: Class = Class::new(
    "ministral3",
    "Ministral3ForCausalLM",
    r#"{"num_key_value_heads": 8, "head_dim": 128, "rms_norm_eps": 1e-5, "rope_parameters": {"rope_type": "yarn",
        "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1, "mscale_all_dim": 1,
        "llama_4_scaling_beta": 0.1}}"#,
);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let (heads, window) = (d.heads()?, d.window()?);
    let mscale_all_dim = d.gguf_value("rope.scaling.yarn_log_multiplier").positive_or_zero()?;
    let style = RopeStyle { interleaved: true, mscales: [1.0, mscale_all_dim], ..RopeStyle::halves(heads.dim) };
    let style = AttentionStyle { rope: d.rope(style)?, window, ..Default::default() };
    let temperature = temperature(d)?;
    let width = d.count("feed_forward_length", "intermediate_size")?;
    d.usual_decoder("ffn_norm", |d, _| {
        let attention = Attention { temperature, ..d.attention(heads, style) };
        [Body::Attention(attention), Body::Mlp(d.mlp(width, Activation::Silu, false))]
    })
}

fn temperature(d: &mut Describer) -> Result<Option<Temperature>> {
    const BETA: (&str, &str) = ("attention.temperature_scale", "llama_4_scaling_beta");
    const PERIOD: (&str, &str) = ("rope.scaling.original_context_length", "original_max_position_embeddings");
    let mut setting = |(key, name)| -> Setting { d.gguf_value(key).or(d.config_rope().field(name)) };
    let (beta, period) = (setting(BETA).positive_or_zero()?, setting(PERIOD));
    if beta == 0.0 {
        // Mistral Small 3 has none, and some of its files have this architecture.
        d.choose_class(&MISTRAL);
        return Ok(None);
    }
    let period = period.length()?;
    d.set_gguf(BETA.0, beta as f32);
    d.set_gguf_count(PERIOD.0, period);
    d.set_config_rope(BETA.1, beta);
    d.set_config_rope(PERIOD.1, period);
    Ok(Some(Temperature { beta: beta as f32, period }))
}
