//! A checkpoint's config and tensor names, as the text model's class would see them once loaded.

use std::collections::HashMap;

use serde_json::{Map, Value as Json};

use crate::describer::mtp;
use crate::families::{self, Class, Family};
use crate::{Error, POOLING_SETTINGS, Result};

/// Parts of names on disk, and what they are in a loaded text model.
const RENAMED: &[(&str, &str)] = &[
    ("model.language_model.", "model."),
    ("model.text_model.", "model."),
    ("language_model.model.", "model."),
    ("language_model.lm_head.", "lm_head."),
    ("LayerNorm.gamma", "LayerNorm.weight"),
    ("LayerNorm.beta", "LayerNorm.bias"),
];

/// Parts of the names of a vision tower's tensors.
const VISION: &[&str] = &[
    "visual.",
    "vision_tower.",
    "vision_model.",
    "multi_modal_projector.",
    "connector.modality_projection.",
    "embed_vision.",
    "vision_embedder.",
];
/// Parts of the names of other tensors that the text model does not use, or that only cache what the config implies.
const IGNORED: &[&str] = &["audio_tower.", "embed_audio.", ".mtp.", "rotary_emb.inv_freq"];

/// Multimodal types whose text model has a type of another name, which the text model's own config gives. Each comes with
/// the type that it has if that config does not.
const WRAPPERS: &[(&str, &str)] =
    &[("mistral3", "mistral"), ("idefics3", "llama"), ("smolvlm", "llama"), ("lfm2_vl", "lfm2"), ("llava", "llama")];

pub(crate) struct Checkpoint<'a> {
    /// Whether this is a model in memory, whose layers are to be computed from its own parameters.
    pub is_live: bool,
    pub class: &'static Class,
    /// The text model's settings, with the class's defaults filled in.
    pub config: Map<String, Json>,
    /// The name on disk and the shape, by the name in a loaded model.
    pub tensors: HashMap<String, (&'a str, &'a [usize])>,
}

impl<'a> Checkpoint<'a> {
    /// The text model's share of a checkpoint, and its family.
    pub fn new(
        config: &Json,
        tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>,
    ) -> Result<(&'static Family, Self)> {
        let wrapped = WRAPPERS.iter().find(|(outer, _)| config["model_type"] == *outer).map(|&(_, inner)| inner);
        let model_type = match config["model_type"].as_str() {
            _ if wrapped.is_some() => config["text_config"]["model_type"].as_str().or(wrapped),
            // Kimi K2 is DeepSeek V3 under another name.
            Some("kimi_k2") => Some("deepseek_v3"),
            other => other,
        };
        let model_type = model_type.ok_or_else(|| Error::MissingSetting("config.json's model_type".into()))?;
        let (family, class) =
            families::encoders::by_config(config).map_or_else(|| families::by_model_type(model_type), Ok)?;

        let mut settings: Map<String, Json> = serde_json::from_str(class.defaults).expect("defaults are valid JSON");
        let text = if config["text_config"].is_object() { &config["text_config"] } else { config };
        let given = text.as_object().into_iter().flatten();
        let given = given.filter(|(name, value)| !(*name == "rope_parameters" && value.is_null()));
        settings.extend(given.map(|(name, value)| (name.clone(), value.clone())));
        for name in ["tie_word_embeddings", "vision_config", POOLING_SETTINGS] {
            settings.extend(config.get(name).map(|value| (name.to_owned(), value.clone())));
        }

        let tensors = tensors.into_iter().filter(|(name, _)| !is_ignored(name));
        let tensors = tensors.map(|(name, shape)| (canonical_name(name, class), (name, shape))).collect();
        Ok((family, Self { is_live: false, class, config: settings, tensors }))
    }
}

pub(crate) fn is_ignored(name: &str) -> bool {
    is_vision(name) || IGNORED.iter().any(|part| name.contains(part))
}

pub(crate) fn is_vision(name: &str) -> bool {
    VISION.iter().any(|part| name.contains(part)) && !IGNORED.iter().any(|part| name.contains(part))
}

pub(crate) fn canonical_name(on_disk: &str, class: &Class) -> String {
    let name =
        RENAMED.iter().chain(class.renamed).fold(on_disk.to_owned(), |name, (old, new)| name.replacen(old, new, 1));
    // A checkpoint of the bare body lacks the prefix that the body has in a model with a head, and the reverse.
    match name.strip_prefix(class.body) {
        Some(bare) if !class.has_head => bare.to_owned(),
        None if class.has_head && !["lm_head.", mtp::PARAMETERS].iter().any(|start| name.starts_with(start)) => {
            format!("{}{name}", class.body)
        }
        _ => name,
    }
}
