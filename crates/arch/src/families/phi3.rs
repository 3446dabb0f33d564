//! Phi-3 and Phi-4: fused projections, and LongRoPE.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, Layer, Mlp};
use crate::describer::{Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "phi3", classes: &[PHI3], describe }];

const PHI3: Class =
    Class::new("phi3", "Phi3ForCausalLM", r#"{"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}"#);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let (heads, window) = (d.heads()?, d.window()?);
    let rope = d.rope(RopeStyle { partial: true, ..RopeStyle::halves(heads.dim) })?;
    d.set_config("original_max_position_embeddings", d.original_context());
    let (hidden, width) = (d.hidden, d.count("feed_forward_length", "intermediate_size")?);

    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, _| {
        let (norm, widths) = (d.norm("attn_norm", "input_layernorm"), heads.widths());
        let qkv = d.qkv("self_attn.qkv_proj", widths);
        let output = d.linear("attn_output", "self_attn.o_proj", [hidden, widths[0]], false);
        let mixer = Block::new(norm, Body::Attention(Attention { rope, window, ..heads.attention(qkv, output) }));

        let norm = d.norm("ffn_norm", "post_attention_layernorm");
        let [gate, up] = d.linear("ffn_up", "mlp.gate_up_proj", [2 * width, hidden], false).split([width; 2]);
        let down = d.linear("ffn_down", "mlp.down_proj", [hidden, width], false);
        let mlp = Mlp { gate: Some(gate), up, down, activation: Activation::Silu };
        Layer::new([mixer, Block::new(norm, Body::Mlp(mlp))])
    });
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}
