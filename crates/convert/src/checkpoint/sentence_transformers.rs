//! The files with which sentence-transformers describes what it does around a transformers model.
//!
//! A GGUF file can say how to pool. Any other module or setting that changes the vectors is refused.

use std::path::{Component, Path};

use packwise_gguf::Metadata;
use packwise_text::Tokenizer;
use serde_json::Value as Json;

use super::{is_unset, quoted, read_any_json, read_json};
use crate::{Error, Result};

const MODULES: &str = "modules.json";
const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
const TRANSFORMER_SETTINGS: &str = "sentence_bert_config.json";

/// The settings of the folder's Pooling module, if it has one.
pub(super) fn pooling(folder: &Path) -> Result<Option<Json>> {
    let listed = pooling_folder(folder)?;
    let path = folder.join(listed.as_deref().unwrap_or("1_Pooling")).join("config.json");
    let pooling = read_json(&path)?;
    match &pooling {
        None if listed.is_some() => {
            return Err(Error::file(&path, format!("there is no such file, which {MODULES} needs")));
        }
        Some(pooling) if pooling["include_prompt"] == false => {
            return Err(unsupported(&path, pooling, "include_prompt"));
        }
        _ => {}
    }
    check_model(&folder.join(MODEL_SETTINGS))?;
    check_transformer(&folder.join(TRANSFORMER_SETTINGS))?;
    Ok(pooling)
}

/// Refuses a model whose input is lowercased by sentence-transformers and not by its own tokenizer.
pub(super) fn check_lowercasing(folder: &Path, tokenizer: &Metadata) -> Result<()> {
    let path = folder.join(TRANSFORMER_SETTINGS);
    let Some(settings) = read_json(&path)?.filter(|settings| settings["do_lower_case"] == true) else { return Ok(()) };
    let tokenizer = Tokenizer::from_metadata(tokenizer)?;
    if tokenizer.encode("The Text") == tokenizer.encode("the text") {
        return Ok(());
    }
    Err(unsupported(&path, &settings, "do_lower_case"))
}

/// Checks the list of modules, and finds the Pooling module in it.
fn pooling_folder(folder: &Path) -> Result<Option<String>> {
    let path = folder.join(MODULES);
    let Some(modules) = read_any_json(&path)? else { return Ok(None) };
    let mut pooling = None;
    for (index, module) in modules.as_array().ok_or_else(|| Error::file(&path, "it is not a list"))?.iter().enumerate()
    {
        // The library has moved its classes between packages. A class from elsewhere is the repository's own code.
        let class = module["type"].as_str().filter(|class| class.starts_with("sentence_transformers."));
        let subfolder = module["path"].as_str().unwrap_or_default();
        let is_inside = Path::new(subfolder).components().all(|part| matches!(part, Component::Normal(_)));
        let problem = match class.and_then(|class| class.rsplit('.').next()) {
            Some("Transformer") if index == 0 && subfolder.is_empty() => continue,
            Some("Transformer") if index == 0 => {
                format!("is in {}; move its files up beside {MODULES}, and make its path \"\"", quoted(&module["path"]))
            }
            Some("Pooling") if !is_inside => format!("is outside the folder, in {}", quoted(&module["path"])),
            Some("Pooling") if pooling.is_none() => {
                pooling = Some(subfolder.to_owned());
                continue;
            }
            // Dropout acts only in training, and normalizing a pooled vector is left to whoever asks for it.
            Some("Dropout") => continue,
            Some("Normalize") if pooling.is_some() => continue,
            _ => "changes the vectors, and packwise does not run it; use a model that only pools and normalizes".into(),
        };
        return Err(Error::file(&path, format!("the module {} {problem}", quoted(&module["type"]))));
    }
    Ok(pooling)
}

fn check_model(path: &Path) -> Result<()> {
    let settings = read_json(path)?.unwrap_or_default();
    let prompt = settings["default_prompt_name"].as_str().map(|name| &settings["prompts"][name]);
    if prompt.is_some_and(|prompt| !is_unset(prompt)) {
        return Err(unsupported(path, &settings, "default_prompt_name"));
    }
    refuse_if_set(path, &settings, &["truncate_dim"])
}

fn check_transformer(path: &Path) -> Result<()> {
    let settings = read_json(path)?.unwrap_or_default();
    let differs = |value: &Json, usual: &str| !value.is_null() && value != usual;
    if differs(&settings["transformer_task"], "feature-extraction") {
        return Err(unsupported(path, &settings, "transformer_task"));
    }
    // With the `message` modality, every input goes through the chat template.
    let modalities = &settings["modality_config"];
    if differs(&modalities["text"]["method_output_name"], "last_hidden_state") || !modalities["message"].is_null() {
        return Err(unsupported(path, &settings, "modality_config"));
    }
    refuse_if_set(path, &settings, &["config_args", "config_kwargs", "query_expansion", "tokenizer_name_or_path"])
}

fn refuse_if_set(path: &Path, settings: &Json, names: &[&str]) -> Result<()> {
    names.iter().find(|&&name| !is_unset(&settings[name])).map_or(Ok(()), |name| Err(unsupported(path, settings, name)))
}

fn unsupported(path: &Path, settings: &Json, name: &str) -> Error {
    let problem = "changes the vectors, and packwise does not apply it; remove the setting to convert without it";
    Error::file(path, format!("{name} = {} {problem}", quoted(&settings[name])))
}
