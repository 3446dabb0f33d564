//! SmolLM3: Llama's layers, of which every fourth has no RoPE.

use super::{Class, Family};
use crate::blueprint::{Activation, Body};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "smollm3", classes: &[SMOLLM3], describe }];

const SMOLLM3: Class = Class::new(
    "smollm3",
    "SmolLM3ForCausalLM",
    r#"{"num_key_value_heads": 4, "rms_norm_eps": 1e-6, "rope_theta": 2e6, "tie_word_embeddings": true}"#,
);
/// llama.cpp takes this period whatever a file says.
const PERIOD: usize = 4;

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    for name in ["attention_bias", "mlp_bias", "use_sliding_window"] {
        d.require_config(name, false)?;
    }
    let has_rope = d.periodic(PERIOD);
    d.require_config("no_rope_layer_interval", PERIOD)?;
    d.require_config("no_rope_layers", has_rope.iter().map(|&has| u8::from(has)).collect::<Vec<_>>())?;
    d.gguf_value("attention.rope_pattern").require_absent_or(has_rope.clone())?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { interleaved: true, ..RopeStyle::halves(heads.dim) })?;
    let width = d.count("feed_forward_length", "intermediate_size")?;
    d.usual_decoder("ffn_norm", |d, layer| {
        let style =
            AttentionStyle { rope: rope.filter(|_| has_rope[layer]), permuted: Some(true), ..Default::default() };
        [Body::Attention(d.attention(heads, style)), Body::Mlp(d.mlp(width, Activation::Silu, false))]
    })
}
