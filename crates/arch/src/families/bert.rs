//! BERT, RoBERTa and XLM-R, as encoders for embeddings or with their classifiers.
//!
//! RoBERTa and XLM-R count positions from after the padding token's id. A file leaves out the rows before that, and is
//! then a BERT.

use super::{Class, Family};
use crate::blueprint::{
    Activation, Attention, Block, Body, Dense, DenseActivation, Embedding, Layer, Pooling, TensorId,
};
use crate::describer::Describer;
use crate::{Blueprint, Error, Order, Result, Role, Transform};

pub(super) const FAMILY: Family = Family { architecture: "bert", classes: &[BERT, ROBERTA, XLM_ROBERTA], describe };

const DEFAULTS: &str = r#"{"max_position_embeddings": 512, "layer_norm_eps": 1e-12}"#;
const BERT: Class = Class::encoder("bert", "BertModel", "bert.", DEFAULTS);
const ROBERTA: Class = Class::encoder("roberta", "RobertaModel", "roberta.", DEFAULTS);
const XLM_ROBERTA: Class = Class::encoder("xlm-roberta", "XLMRobertaModel", "roberta.", DEFAULTS);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    d.norm_epsilon("attention.layer_norm_epsilon", "layer_norm_eps")?;
    d.require_config("hidden_act", "gelu")?;
    d.require_config("is_decoder", false)?;
    d.config_value("position_embedding_type").require_absent_or("absolute")?;
    d.set_gguf("attention.causal", false);
    let (hidden, heads) = (d.hidden, d.multi_head("num_attention_heads")?);
    let width = d.count("feed_forward_length", "intermediate_size")?;
    let is_roberta = d.is_class(&ROBERTA) || d.is_class(&XLM_ROBERTA);
    // Embeddings are pooled from the last layer's states, so the heads that pretraining used play no part.
    for unused in ["cls.", "lm_head.", "embeddings.position_ids", "embeddings.token_type_ids"] {
        d.ignore(None, unused);
    }

    let (token_types, positions) = (Some(d.token_types()?), Some(positions(d, is_roberta)?));
    let norm = Some(d.layer_norm("token_embd_norm", "embeddings.LayerNorm"));
    let embedding = Embedding { positions, token_types, norm, ..d.embedding("embeddings.word_embeddings") };
    let layers = d.each_layer("encoder.layer", |d, _| {
        let qkv = [("attn_q", "query"), ("attn_k", "key"), ("attn_v", "value")]
            .map(|(tensor, module)| d.linear(tensor, &format!("attention.self.{module}"), [hidden, hidden], true));
        let output = d.linear("attn_output", "attention.output.dense", [hidden, hidden], true);
        let attention = Body::Attention(Attention { causal: false, ..heads.attention(qkv, output) });
        let mixer = Block::post_normed(attention, d.layer_norm("attn_output_norm", "attention.output.LayerNorm"));

        let mlp = Body::Mlp(d.ungated_mlp(["intermediate.dense", "output.dense"], width, Activation::GeluErf));
        Layer::new([mixer, Block::post_normed(mlp, d.layer_norm("layer_output_norm", "output.LayerNorm"))])
    });
    let (model, is_classifier) = (d.encoder(embedding, layers), d.is_classifier());
    if is_roberta || !is_classifier {
        d.ignore(None, "pooler.");
    }
    if is_classifier { classifier(d, model, is_roberta) } else { Ok(model) }
}

fn positions(d: &mut Describer, is_roberta: bool) -> Result<TensorId> {
    let (total, mut transform) = (d.context, Transform::NONE);
    if is_roberta {
        let first = d.config_value("pad_token_id").or_value(1).within(0, total.saturating_sub(2))? + 1;
        d.context = d.config_value("max_position_embeddings").within(first + 1, u32::MAX as usize)? - first;
        d.set_gguf_count("context_length", d.context);
        transform = Transform::rows(Order::Run { first, length: d.context, total });
    }
    Ok(d.weight("position_embd", "embeddings.position_embeddings", &[d.context, d.hidden], Role::Precise, transform))
}

fn classifier(d: &mut Describer, model: Blueprint, is_roberta: bool) -> Result<Blueprint> {
    if d.file_has("cls.output.weight") && !d.file_has("cls.weight") {
        let problem = "is missing, and the scores would be wrong without it: llama.cpp's converter drops BERT's pooler. \
                       `packwise convert` the original checkpoint";
        return Err(Error::BadTensor { name: "cls.weight".into(), problem: problem.into() });
    }
    d.gguf_value("classifier.activation").require_absent_or("tanh")?;
    d.gguf_value("classifier.pooling_type").require_absent_or(2)?; // the first token
    let [dense, output] =
        if is_roberta { ["classifier.dense", "classifier.out_proj"] } else { ["pooler.dense", "classifier"] };
    let dense = Dense::new(d.head_linear("cls", dense, [d.hidden; 2], true), DenseActivation::Tanh);
    d.classifier(model, Pooling::First, vec![dense], (output, true))
}

impl Describer<'_> {
    /// BERT's table of token type embeddings.
    pub(super) fn token_types(&mut self) -> Result<TensorId> {
        let in_file = self.file_shape("token_types.weight").map(|shape| shape.iter().product::<usize>() / self.hidden);
        let count = self.config_value("type_vocab_size").or_value(in_file.unwrap_or(2)).count()?;
        self.set_config("type_vocab_size", count);
        self.set_gguf_unprefixed("tokenizer.ggml.token_type_count", count as u32);
        Ok(self.f32_table("token_types", "embeddings.token_type_embeddings", count))
    }
}
