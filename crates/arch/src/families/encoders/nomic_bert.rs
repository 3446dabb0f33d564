//! Nomic's BERT, with RoPE and SwiGLU.

use serde_json::json;

use super::{Class, Family};
use crate::blueprint::{Activation, Attention, Block, Body, Embedding, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILY: Family = Family { architecture: "nomic-bert", classes: &[NOMIC], describe };

const NOMIC: Class = Class::encoder(
    "nomic_bert",
    "NomicBertModel",
    "nomic_bert.",
    r#"{"vocab_size": 30528, "hidden_size": 768, "num_hidden_layers": 12, "num_attention_heads": 12,
        "intermediate_size": 3072, "max_position_embeddings": 2048, "layer_norm_eps": 1e-12}"#,
);

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    d.norm_epsilon("attention.layer_norm_epsilon", "layer_norm_eps")?;
    d.require_config("hidden_act", "silu")?;
    d.set_gguf("attention.causal", false);
    let (heads, width) = (d.multi_head("num_attention_heads")?, d.count("feed_forward_length", "intermediate_size")?);
    d.require_config("head_dim", heads.dim)?;
    let rope = d.rope(RopeStyle { base: 1000.0, ..RopeStyle::halves(heads.dim) })?;
    // Nomic's own code reads these settings and transformers does not, so they must describe the same model.
    let base = d.config_value("rope_parameters").field("rope_theta").or(d.config_value("rope_theta")).or_value(1000);
    let original = json!({
        "n_head": heads.query, "layer_norm_epsilon": d.epsilon, "activation_function": "swiglu", "causal": false,
        "prenorm": false, "parallel_block": false, "use_rms_norm": false, "moe_every_n_layers": 0,
        "rotary_emb_base": base.value, "rotary_emb_fraction": 1, "rotary_emb_interleaved": false,
        "rotary_emb_scale_base": null,
    });
    for (name, value) in original.as_object().into_iter().flatten() {
        d.config_value(name).require_absent_or(value.clone())?;
    }
    for unused in ["pooler.", "cls."] {
        d.ignore(None, unused);
    }

    // transformers renames the modules as it loads a checkpoint, and splits the fused projection.
    let on_disk = d.checkpoint_has("emb_ln.weight");
    let name = |stored, loaded| if on_disk { stored } else { loaded };
    let token_types = Some(d.token_types()?);
    let norm = Some(d.layer_norm("token_embd_norm", name("emb_ln", "embeddings.LayerNorm")));
    let embedding = Embedding { token_types, norm, ..d.embedding("embeddings.word_embeddings") };
    let layers = d.each_layer(name("encoder.layers", "layers"), |d, _| {
        let attention = if on_disk {
            let output = d.linear("attn_output", "attn.out_proj", [d.hidden; 2], false);
            heads.attention(d.qkv("attn.Wqkv", heads.widths()), output)
        } else {
            d.attention(heads, AttentionStyle::default())
        };
        let attention = Body::Attention(Attention { rope, causal: false, ..attention });
        let modules =
            [name("mlp.fc12", "mlp.gate_proj"), name("mlp.fc11", "mlp.up_proj"), name("mlp.fc2", "mlp.down_proj")];
        let mlp = Body::Mlp(d.gated_mlp("", modules, width, Activation::Silu, false));
        Layer::new([
            Block::post_normed(attention, d.layer_norm("attn_output_norm", name("norm1", "post_attention_layernorm"))),
            Block::post_normed(mlp, d.layer_norm("layer_output_norm", name("norm2", "post_mlp_layernorm"))),
        ])
    });
    Ok(d.encoder(embedding, layers))
}
