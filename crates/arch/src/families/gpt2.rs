//! GPT-2. Its `Conv1D` modules are linear ones with transposed weights.

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, Embedding, Layer, Mlp};
use crate::describer::Describer;
use crate::{Blueprint, Result, Transform};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "gpt2", classes: &[GPT2], describe }];

const GPT2: Class = Class {
    body: "transformer.",
    ..Class::new(
        "gpt2",
        "GPT2LMHeadModel",
        r#"{"n_positions": 1024, "layer_norm_epsilon": 1e-5, "tie_word_embeddings": true}"#,
    )
};

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes_named(["n_layer", "n_embd", "n_positions"])?;
    d.norm_epsilon("attention.layer_norm_epsilon", "layer_norm_epsilon")?;
    d.require_config("activation_function", "gelu_new")?;
    d.require_config("scale_attn_weights", true)?;
    d.require_config("scale_attn_by_inverse_layer_idx", false)?;
    let (hidden, heads) = (d.hidden, d.multi_head("n_head")?);
    let width = d.count_or("feed_forward_length", "n_inner", 4 * hidden)?;

    let embedding = d.embedding("transformer.wte");
    let positions = d.f32_table("position_embd", "transformer.wpe", d.context);
    let layers = d.each_layer("transformer.h", |d, _| {
        // Older checkpoints saved the causal mask.
        d.ignore(None, "attn.bias");
        d.ignore(None, "attn.masked_bias");
        let (first_norm, second_norm) = (d.layer_norm("attn_norm", "ln_1"), d.layer_norm("ffn_norm", "ln_2"));
        let mut conv1d = |tensor, module, shape| d.linear_as(tensor, module, shape, true, Transform::TRANSPOSED);
        let qkv = conv1d("attn_qkv", "attn.c_attn", [3 * hidden, hidden]).split([hidden; 3]);
        let attention = heads.attention(qkv, conv1d("attn_output", "attn.c_proj", [hidden, hidden]));
        let (up, down) =
            (conv1d("ffn_up", "mlp.c_fc", [width, hidden]), conv1d("ffn_down", "mlp.c_proj", [hidden, width]));
        let mlp = Mlp { gate: None, up, down, activation: Activation::GeluTanh };
        Layer::new([Block::new(first_norm, Body::Attention(attention)), Block::new(second_norm, Body::Mlp(mlp))])
    });
    let norm = d.layer_norm("output_norm", "transformer.ln_f");
    d.decoder(Embedding { positions: Some(positions), ..embedding }, layers, norm)
}
