//! Llama, and Mistral and Mixtral, which GGUF files also call `llama`.

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, Layer};
use crate::describer::{AttentionStyle, Describer, RopeStyle};
use crate::{Blueprint, Result};

pub(super) const FAMILIES: &[Family] =
    &[Family { architecture: "llama", classes: &[LLAMA, MISTRAL, MIXTRAL], describe }];

const LLAMA: Class =
    Class::new("llama", "LlamaForCausalLM", r#"{"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}"#);
pub(super) const MISTRAL: Class = Class::new(
    "mistral",
    "MistralForCausalLM",
    r#"{"num_key_value_heads": 8, "rms_norm_eps": 1e-6, "sliding_window": 4096}"#,
);
const MIXTRAL: Class = Class {
    renamed: &[(".block_sparse_moe.", ".mlp.")],
    ..Class::new(
        "mixtral",
        "MixtralForCausalLM",
        r#"{"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}"#,
    )
};

fn describe(d: &mut Describer) -> Result<Blueprint> {
    d.sizes()?;
    d.require_config("hidden_act", "silu")?;
    let heads = d.heads()?;
    let rope = d.rope(RopeStyle { interleaved: true, ..RopeStyle::halves(heads.dim) })?;
    let width = d.count("feed_forward_length", "intermediate_size")?;
    let (bias, mlp_bias) =
        (d.flag_or_tensor("blk.0.attn_q.bias", "attention_bias")?, d.flag_or_tensor("blk.0.ffn_up.bias", "mlp_bias")?);

    let is_moe = d.is_class(&MIXTRAL) || d.gguf_value("expert_count").count_or_zero()? > 0;
    let names = ["num_local_experts", "num_experts_per_tok", "intermediate_size"];
    let experts = is_moe.then(|| d.expert_sizes(names, true)).transpose()?;
    // Some Llama configs carry a window that their class ignores.
    let window = if d.is_class(&LLAMA) { None } else { d.window()? };
    match (experts, window) {
        (Some(_), _) => d.choose_class(&MIXTRAL),
        (None, Some(_)) => d.choose_class(&MISTRAL),
        (None, None) => {}
    }

    let style = AttentionStyle { rope, window, qkv_bias: bias, output_bias: bias, ..Default::default() };
    let embedding = d.embedding("model.embed_tokens");
    let layers = d.each_layer("model.layers", |d, _| {
        let mixer = Block::new(d.norm("attn_norm", "input_layernorm"), Body::Attention(d.attention(heads, style)));
        let norm = d.norm("ffn_norm", "post_attention_layernorm");
        let feed_forward = match experts {
            Some(sizes) => d.moe(sizes, None),
            None => Body::Mlp(d.mlp(width, Activation::Silu, mlp_bias)),
        };
        Layer::new([mixer, Block::new(norm, feed_forward)])
    });
    let norm = d.norm("output_norm", "model.norm");
    d.decoder(embedding, layers, norm)
}
