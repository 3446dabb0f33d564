//! BERT, as an encoder for embeddings.

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, Embedding, Layer, Mlp};
use crate::describer::Describer;
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] = &[Family { architecture: "bert", classes: &[BERT], describe }];

const BERT: Class = Class {
    body: "bert.",
    has_head: false,
    ..Class::new(
        "bert",
        "BertModel",
        r#"{"max_position_embeddings": 512, "type_vocab_size": 2, "layer_norm_eps": 1e-12}"#,
    )
};

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    d.norm_epsilon("attention.layer_norm_epsilon", "layer_norm_eps")?;
    d.require_config("hidden_act", "gelu")?;
    d.require_config("is_decoder", false)?;
    d.config_value("position_embedding_type").require_absent_or("absolute")?;
    d.set_gguf("attention.causal", false);
    let (hidden, heads) = (d.hidden, d.multi_head("num_attention_heads")?);
    let width = d.count("feed_forward_length", "intermediate_size")?;
    let in_file = d.file_shape("token_types.weight").map(|shape| shape.iter().product::<usize>() / hidden);
    let token_types = d.config_value("type_vocab_size").or_value(in_file.unwrap_or(2)).count()?;
    d.set_config("type_vocab_size", token_types);
    d.set_gguf_unprefixed("tokenizer.ggml.token_type_count", token_types as u32);
    // Embeddings are pooled from the last layer's states, so the heads that pretraining used play no part.
    for unused in ["pooler.", "cls.", "embeddings.position_ids"] {
        d.ignore(None, unused);
    }

    let token_types = Some(d.f32_table("token_types", "embeddings.token_type_embeddings", token_types));
    let positions = Some(d.f32_table("position_embd", "embeddings.position_embeddings", d.context));
    let norm = Some(d.layer_norm("token_embd_norm", "embeddings.LayerNorm"));
    let embedding = Embedding { positions, token_types, norm, ..d.embedding("embeddings.word_embeddings") };
    let layers = d.each_layer("encoder.layer", |d, _| {
        let qkv = [("attn_q", "query"), ("attn_k", "key"), ("attn_v", "value")]
            .map(|(tensor, module)| d.linear(tensor, &format!("attention.self.{module}"), [hidden, hidden], true));
        let output = d.linear("attn_output", "attention.output.dense", [hidden, hidden], true);
        let attention = Body::Attention(Attention { causal: false, ..heads.attention(qkv, output) });
        let mixer = Block::post_normed(attention, d.layer_norm("attn_output_norm", "attention.output.LayerNorm"));

        let up = d.linear("ffn_up", "intermediate.dense", [width, hidden], true);
        let down = d.linear("ffn_down", "output.dense", [hidden, width], true);
        let mlp = Body::Mlp(Mlp { gate: None, up, down, activation: Activation::GeluErf });
        Layer::new([mixer, Block::post_normed(mlp, d.layer_norm("layer_output_norm", "output.LayerNorm"))])
    });
    Ok(d.encoder(embedding, layers))
}
