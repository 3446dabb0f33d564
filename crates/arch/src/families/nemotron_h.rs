//! Nemotron-H and Nemotron 3. Each layer is one block: Mamba-2, attention without RoPE, or a feed-forward part with a
//! squared ReLU.

use serde_json::Value as Json;

use super::{Class, Family};
use crate::blueprint::{Activation, Block, Body, Experts, Layer, Mlp};
use crate::describer::{AttentionStyle, Describer, ExpertSizes, MambaNames, Setting};
use crate::{Blueprint, Result, Transform};

pub(super) const FAMILIES: &[Family] = &[
    Family { architecture: "nemotron_h", classes: &[NEMOTRON_H], describe },
    Family { architecture: "nemotron_h_moe", classes: &[NEMOTRON_H], describe },
];

const NEMOTRON_H: Class = Class {
    renamed: &[("backbone.", "model.")],
    ..Class::new(
        "nemotron_h",
        "NemotronHForCausalLM",
        r#"{"num_key_value_heads": 8, "head_dim": 128, "max_position_embeddings": 4096, "layer_norm_epsilon": 1e-5,
        "n_groups": 8, "conv_kernel": 4, "use_conv_bias": true, "norm_topk_prob": true}"#,
    )
};
const MAMBA: MambaNames = MambaNames {
    heads: "mamba_num_heads",
    head_dim: "mamba_head_dim",
    groups: "n_groups",
    state_size: "ssm_state_size",
    kernel_size: "conv_kernel",
    conv_bias: "use_conv_bias",
};
/// Settings, and their names in older configs.
const ALIASES: [(&str, &str); 5] = [
    ("n_groups", "mamba_n_groups"),
    ("conv_kernel", "mamba_d_conv"),
    ("use_conv_bias", "mamba_conv_bias"),
    ("time_step_limit", "mamba_dt_limit"),
    ("layers_block_type", "layer_types"),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Mamba,
    Attention,
    Mlp,
    Moe,
}

/// Each kind of layer, with its name in a config and the names that older configs use.
const KINDS: [(Kind, [&str; 3]); 4] = [
    (Kind::Mamba, ["linear_attention", "mamba", "M"]),
    (Kind::Attention, ["full_attention", "attention", "*"]),
    (Kind::Mlp, ["mlp", "mlp", "-"]),
    (Kind::Moe, ["moe", "moe", "E"]),
];

#[derive(Clone, Copy)]
struct Mixture {
    sizes: ExpertSizes,
    shared_width: usize,
    latent_width: usize,
}

fn describe(d: &mut Describer) -> Result<Blueprint> {
    ALIASES.iter().for_each(|(name, alias)| d.config_alias(name, alias));
    let kinds = sizes_and_kinds(d)?;
    let layers_of = |wanted: &[Kind]| kinds.iter().map(|kind| wanted.contains(kind)).collect::<Vec<_>>();
    d.require_config("mlp_hidden_act", "relu2")?;
    d.require_config("mamba_hidden_act", "silu")?;
    d.require_config("use_bias", false)?;
    d.config_value("sliding_window").require_absent_or(Json::Null)?;
    d.ignore_keys(&["rope.dimension_count", "rope.freq_base", "expert_shared_count"]);
    let heads = d.heads()?;
    d.set_gguf_count_where("attention.head_count_kv", heads.kv, layers_of(&[Kind::Attention]).into_iter());
    let mamba = d.mamba_sizes(&MAMBA, &layers_of(&[Kind::Mamba]))?;

    let mixture = kinds.contains(&Kind::Moe).then(|| mixture(d)).transpose()?;
    let width = match mixture {
        Some(mixture) => mixture.sizes.width,
        None => d.count("feed_forward_length", "intermediate_size")?,
    };
    d.set_gguf_count_where("feed_forward_length", width, layers_of(&[Kind::Mlp, Kind::Moe]).into_iter());
    let first_mlp = kinds.iter().take_while(|&&kind| kind != Kind::Mlp).count();
    let bias = d.flag_or_tensor(&format!("blk.{first_mlp}.ffn_up.bias"), "mlp_bias")?;

    let style = AttentionStyle { module: Some("mixer"), permuted: Some(true), ..Default::default() };
    let embedding = d.embedding("model.embeddings");
    let layers = d.each_layer("model.layers", |d, layer| {
        let norm = d.norm("attn_norm", "norm");
        let body = match (kinds[layer], mixture) {
            (Kind::Mamba, _) => Body::Mamba(d.mamba("mixer", mamba)),
            (Kind::Attention, _) => Body::Attention(d.attention(heads, style)),
            (_, None) => Body::Mlp(mlp(d, "", "mixer", width, bias)),
            (_, Some(mixture)) => moe(d, mixture),
        };
        Layer::new([Block::new(norm, body)])
    });
    let norm = d.norm("output_norm", "model.norm_f");
    d.decoder(embedding, layers, norm)
}

/// A config lists its layers, or spells them as a pattern. A file gives some of them KV heads, and some a width.
fn sizes_and_kinds(d: &mut Describer) -> Result<Vec<Kind>> {
    let mut listed = d.config_value("layers_block_type").or(d.config_value("hybrid_override_pattern"));
    let mut kinds = Vec::new();
    if !d.reads_gguf() {
        if let Some(pattern) = listed.value.as_str() {
            listed.value = pattern.chars().map(String::from).collect();
        }
        let kind = |item: &Setting| {
            let found = KINDS.iter().find(|(_, names)| names.iter().any(|name| item.value == *name));
            found.map(|(kind, _)| *kind).ok_or_else(|| item.unsupported())
        };
        kinds = listed.list(listed.value.as_array().map_or(1, Vec::len), kind)?;
        if kinds.contains(&Kind::Moe) && kinds.contains(&Kind::Mlp) {
            return Err(listed.unsupported());
        }
        d.choose_architecture(if kinds.contains(&Kind::Moe) { "nemotron_h_moe" } else { "nemotron_h" });
        d.override_config("num_hidden_layers", kinds.len());
        d.override_config("layer_types", Json::Null);
    }
    d.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
    let has_rms_key = d.gguf_value("attention.layer_norm_rms_epsilon").is_set();
    d.norm_epsilon(
        if has_rms_key { "attention.layer_norm_rms_epsilon" } else { "attention.layer_norm_epsilon" },
        "layer_norm_epsilon",
    )?;
    d.set_gguf("attention.layer_norm_rms_epsilon", d.epsilon);
    if d.reads_gguf() {
        let feed_forward = if d.gguf_value("expert_count").count_or_zero()? > 0 { Kind::Moe } else { Kind::Mlp };
        let zeros = d.gguf_zeros("attention.head_count_kv")?.into_iter().zip(d.gguf_zeros("feed_forward_length")?);
        kinds.extend(zeros.map(|zeros| match zeros {
            (true, true) => Kind::Mamba,
            (false, true) => Kind::Attention,
            (_, false) => feed_forward,
        }));
    }
    let name = |kind: &Kind| KINDS.iter().find(|(other, _)| other == kind).map(|(_, names)| names[0]);
    d.set_config("layers_block_type", Json::from_iter(kinds.iter().map(name)));
    Ok(kinds)
}

fn mixture(d: &mut Describer) -> Result<Mixture> {
    d.require_config("mlp_bias", false)?;
    let latent_width = d.setting("moe_latent_size", "moe_latent_size").count_or_zero()?;
    if latent_width > 0 {
        d.count("moe_latent_size", "moe_latent_size")?;
    }
    let shared_width = d.count("expert_shared_feed_forward_length", "moe_shared_expert_intermediate_size")?;
    Ok(Mixture { sizes: d.deepseek_expert_sizes()?, shared_width, latent_width })
}

fn mlp(d: &mut Describer, suffix: &str, module: &str, width: usize, bias: bool) -> Mlp {
    let up = d.linear(&format!("ffn_up{suffix}"), &format!("{module}.up_proj"), [width, d.hidden], bias);
    let down = d.linear(&format!("ffn_down{suffix}"), &format!("{module}.down_proj"), [d.hidden, width], bias);
    Mlp { gate: Some(up), up, down, activation: Activation::Relu }
}

fn moe(d: &mut Describer, Mixture { mut sizes, shared_width, latent_width }: Mixture) -> Body {
    let (ExpertSizes { count, width, .. }, hidden) = (sizes, d.hidden);
    let router = d.router("ffn_gate_inp", "mixer.gate", count, false);
    sizes.routing.bias = Some(d.vector("exp_probs_b.bias", "mixer.gate.e_score_correction_bias", count));
    let latent = (latent_width > 0).then(|| {
        let down = d.linear("ffn_latent_down", "mixer.fc1_latent_proj", [latent_width, hidden], false);
        [down, d.linear("ffn_latent_up", "mixer.fc2_latent_proj", [hidden, latent_width], false)]
    });
    let inputs = if latent.is_some() { latent_width } else { hidden };
    let up = d.stack("ffn_up_exps", "mixer.experts.up_proj", [count, width, inputs], Transform::NONE);
    let down = d.stack("ffn_down_exps", "mixer.experts.down_proj", [count, inputs, width], Transform::NONE);
    let routed = Experts { latent, ..sizes.experts(router, [up, up, down], Activation::Relu) };
    routed.beside(mlp(d, "_shexp", "mixer.shared_experts", shared_width, false))
}
