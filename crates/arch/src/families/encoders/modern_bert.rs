//! ModernBERT, as an encoder for embeddings or with its classifier.

use serde_json::Value as Json;

use super::{Class, Family, centered_window};
use crate::blueprint::{Activation, Attention, Block, Body, Dense, Embedding, Layer, Mlp, Norm, Pooling};
use crate::describer::{Describer, RopeStyle, Setting};
use crate::{Blueprint, Result};

pub(super) const FAMILY: Family = Family { architecture: "modern-bert", classes: &[MODERN_BERT], describe };

const MODERN_BERT: Class = Class::encoder(
    "modernbert",
    "ModernBertModel",
    "model.",
    r#"{"max_position_embeddings": 8192, "norm_eps": 1e-5, "local_attention": 128, "global_rope_theta": 160000,
        "local_rope_theta": 10000, "classifier_pooling": "cls"}"#,
);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    d.norm_epsilon("attention.layer_norm_epsilon", "norm_eps")?;
    for bias in ["norm_bias", "attention_bias", "mlp_bias"] {
        d.require_config(bias, false)?;
    }
    d.set_gguf("attention.causal", false);
    let (hidden, heads) = (d.hidden, d.multi_head("num_attention_heads")?);
    let width = d.count("feed_forward_length", "intermediate_size")?;
    let activation = activation_name(d, "hidden_activation", "hidden_activation")?;
    let activation = match activation.text()? {
        "gelu" => Activation::GeluErf,
        "silu" => Activation::Silu,
        _ => return Err(activation.unsupported()),
    };
    let window = centered_window(d.count("attention.sliding_window", "local_attention")?);
    let sliding = sliding_layers(d)?;
    // The class would scale the sliding layers' RoPE too.
    d.config_value("rope_scaling").require_absent_or(Json::Null)?;
    let mut rope = |kind, base| {
        let base = d.config_value(base).or(d.config_value("global_rope_theta")).or_value(10_000).positive()?;
        d.rope(RopeStyle { layer_type: Some(kind), base, ..RopeStyle::halves(heads.dim) })
    };
    let (global, local) =
        (rope("full_attention", "global_rope_theta")?, rope("sliding_attention", "local_rope_theta")?);

    let embedding_norm = Some(norm(d, "token_embd_norm", "embeddings.norm"));
    let embedding = Embedding { norm: embedding_norm, ..d.embedding("embeddings.tok_embeddings") };
    let layers = d.each_layer("layers", |d, layer| {
        let (window, rope) = if sliding[layer] { (Some(window), local) } else { (None, global) };
        let (qkv, output) =
            (d.qkv("attn.Wqkv", heads.widths()), d.linear("attn_output", "attn.Wo", [hidden; 2], false));
        let attention = Body::Attention(Attention { rope, window, causal: false, ..heads.attention(qkv, output) });
        let mixer =
            Block { pre_norm: (layer > 0).then(|| norm(d, "attn_norm", "attn_norm")), ..Block::plain(attention) };

        let [gate, up] = d.linear("ffn_up", "mlp.Wi", [2 * width, hidden], false).split([width; 2]);
        let down = d.linear("ffn_down", "mlp.Wo", [hidden, width], false);
        let mlp = Body::Mlp(Mlp { gate: Some(gate), up, down, activation });
        Layer::new([mixer, Block::new(norm(d, "ffn_norm", "mlp_norm"), mlp)])
    });
    let model = Blueprint { final_norm: Some(norm(d, "output_norm", "final_norm")), ..d.encoder(embedding, layers) };
    if d.is_classifier() {
        return classifier(d, model);
    }
    // The head for masked language modelling.
    d.ignore(Some("cls."), "head.");
    d.ignore(None, "decoder.");
    Ok(model)
}

fn classifier(d: &mut Describer, model: Blueprint) -> Result<Blueprint> {
    let setting = d.setting("classifier.pooling_type", "classifier_pooling").or_value(1);
    let mut poolings = [(Pooling::Mean, 1_u32, "mean"), (Pooling::First, 2, "cls")].into_iter();
    let found = poolings.find(|&(_, id, name)| setting.value == id || setting.value == name);
    let (pooling, id, name) = found.ok_or_else(|| setting.unsupported())?;
    d.set_gguf("classifier.pooling_type", id);
    d.set_config("classifier_pooling", name);

    let activation = activation_name(d, "classifier.activation", "classifier_activation")?.dense_activation()?;
    let bias = d.flag_or_tensor("cls.bias", "classifier_bias")?;
    let dense = Dense::new(d.head_linear("cls", "head.dense", [d.hidden; 2], bias), activation);
    let dense = Dense { norm: Some(norm(d, "cls.norm", "head.norm")), ..dense };
    d.classifier(model, pooling, vec![dense], ("classifier", true))
}

fn activation_name(d: &mut Describer, key: &str, name: &str) -> Result<Setting> {
    let setting = d.setting(key, name).or_value("gelu");
    d.set_gguf(key, setting.text()?);
    d.set_config(name, setting.text()?);
    Ok(setting)
}

/// Unless the source lists them, all but the first layer of each period slide.
fn sliding_layers(d: &mut Describer) -> Result<Vec<bool>> {
    const KEY: &str = "attention.sliding_window_pattern";
    let (layers, pattern) = (d.layers, d.setting(KEY, "global_attn_every_n_layers").or_value(3));
    let periodic = |period: usize| (0..layers).map(|layer| layer % period != 0).collect::<Vec<_>>();
    let sliding = match d.config_layer_types("sliding_attention")? {
        Some(sliding) => sliding,
        None if pattern.value.is_array() => pattern.list(layers, Setting::flag)?,
        None => periodic(pattern.count()?),
    };
    match (1..=layers).find(|&period| periodic(period) == sliding) {
        Some(period) => d.set_gguf_count(KEY, period),
        None => d.set_gguf(KEY, sliding.clone()),
    }
    d.set_config_layer_types("sliding_attention", &sliding);
    Ok(sliding)
}

/// A layer norm with no bias.
fn norm(d: &mut Describer, tensor: &str, module: &str) -> Norm {
    Norm { centered: true, ..d.norm(tensor, module) }
}
