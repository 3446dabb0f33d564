//! Ollama's files, whose converter has its own names for some architectures, keys and tensors, and leaves some
//! settings to its runner.

use packwise_gguf::{Gguf, Metadata, Value};

use crate::storage::split_layer;

/// Ollama's name and the usual one.
const ARCHITECTURES: &[(&str, &str)] = &[("gptoss", "gpt-oss"), ("olmo3", "olmo2")];

/// Ollama's key and the usual one, which wins if a file has both.
const KEYS: &[(&str, &str)] = &[
    ("rope.global.freq_base", "rope.freq_base"),
    ("rope.local.freq_base", "rope.freq_base_swa"),
    ("rope.scaling.beta_fast", "rope.scaling.yarn_beta_fast"),
    ("rope.scaling.beta_slow", "rope.scaling.yarn_beta_slow"),
    ("rope.scaling.extrapolation_factor", "rope.scaling.yarn_ext_factor"),
    ("rope.scaling.mscale_all_dim", "rope.scaling.yarn_log_multiplier"),
    ("rope.scaling_beta", "attention.temperature_scale"),
    ("rope.mrope_section", "rope.dimension_sections"),
    ("mrope_sections", "rope.dimension_sections"),
    ("attention.head_dim", "attention.key_length"),
    ("norm_top_k_prob", "expert_weights_norm"),
];

/// An architecture, a tensor's usual name within its layer, and Ollama's.
const TENSORS: &[(&str, &str, &str)] = &[
    ("gpt-oss", "attn_output.weight", "attn_out.weight"),
    ("gpt-oss", "attn_output.bias", "attn_out.bias"),
    ("gpt-oss", "attn_sinks.weight", "attn_sinks"),
    ("gpt-oss", "post_attention_norm.weight", "ffn_norm.weight"),
    ("gemma4", "ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale"),
    ("lfm2", "token_embd_norm.weight", "output_norm.weight"),
    ("qwen35", "ssm_dt.bias", "ssm_dt"),
    ("qwen35moe", "ssm_dt.bias", "ssm_dt"),
];

/// The Gemma 3 models with this context have linear RoPE scaling by a factor of 8.
const GEMMA3_SCALED_CONTEXT: i128 = 131_072;

/// The usual name of a file's architecture.
pub(crate) fn architecture(name: &str) -> &str {
    ARCHITECTURES.iter().find(|(theirs, _)| *theirs == name).map_or(name, |(_, usual)| usual)
}

/// Ollama's name for a tensor, if it has its own.
pub(crate) fn tensor_name(architecture: &str, usual: &str) -> Option<String> {
    let (layer, rest) = split_layer(usual);
    let (.., theirs) = TENSORS.iter().find(|entry| (entry.0, entry.1) == (architecture, rest))?;
    Some(format!("{layer}{theirs}"))
}

/// `general.architecture` and the architecture's own keys, as llama.cpp's converter would have written them.
pub fn usual_settings(file: &Gguf) -> Metadata {
    let stated = file.metadata().optional::<&str>("general.architecture").unwrap_or(None).unwrap_or_default();
    let prefix = format!("{stated}.");
    let own = file.metadata().iter().filter_map(|(key, value)| Some((key.strip_prefix(&prefix)?, value.clone())));
    let mut keys: Metadata = own.collect();
    let is_ollamas_gemma3 = stated == "gemma3" && has_gemma3_marks(file, &keys);
    for (theirs, usual) in KEYS {
        if let Some(value) = keys.remove(theirs) {
            set_default(&mut keys, usual, value);
        }
    }

    if is_ollamas_gemma3 {
        set_default(&mut keys, "attention.layer_norm_rms_epsilon", 1e-6_f32);
        set_default(&mut keys, "rope.freq_base", 1e6_f32);
        if keys.get("context_length").and_then(Value::as_integer).is_some_and(|length| length >= GEMMA3_SCALED_CONTEXT)
        {
            set_default(&mut keys, "rope.scaling.type", "linear");
            set_default(&mut keys, "rope.scaling.factor", 8.0_f32);
        }
    }
    if stated == "gptoss" {
        set_default(&mut keys, "rope.scaling.type", "yarn");
    }
    // These files state the config's nominal width, from which the model derives a smaller one.
    let is_ollamas_lfm2 = stated == "lfm2" && file.tensor("output_norm.weight").is_some();
    if let Some(gate) = file.tensor("blk.0.ffn_gate.weight").filter(|_| is_ollamas_lfm2) {
        keys.set("feed_forward_length", gate.rows() as u32);
    }

    let usual = architecture(stated);
    let mut settings = Metadata::from_iter([("general.architecture", Value::from(usual))]);
    settings.extend(keys.into_iter().map(|(key, value)| (format!("{usual}.{key}"), value)));
    settings
}

/// Whether a Gemma 3 file has anything that llama.cpp's converter never writes, or lacks what that always does.
fn has_gemma3_marks(file: &Gguf, keys: &Metadata) -> bool {
    let has = |key: &str| keys.get(key).is_some();
    let has_tower =
        file.tensors().iter().any(|tensor| ["v.", "mm."].iter().any(|start| tensor.name().starts_with(start)));
    has_tower
        || ["mm.tokens_per_image", "rope.global.freq_base", "rope.local.freq_base"].into_iter().any(has)
        || !["attention.layer_norm_rms_epsilon", "rope.freq_base"].into_iter().all(has)
        || ["padding", "unknown"].iter().any(|token| file.get(&format!("tokenizer.ggml.add_{token}_token")).is_some())
}

fn set_default(keys: &mut Metadata, key: &str, value: impl Into<Value>) {
    if keys.get(key).is_none() {
        keys.set(key, value);
    }
}
