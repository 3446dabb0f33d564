//! The files with which sentence-transformers describes what it does around a transformers model.
//!
//! Pooling, Dense, Normalize and LogitScore modules are kept, and so are the settings of the input and `truncate_dim`.
//! Any other module or setting that changes the results is refused.

use std::path::{Component, Path, PathBuf};

use packwise_arch::{Description, POOLING_SETTINGS};
use packwise_gguf::{Metadata, Value};
use packwise_text::Tokenizer;
use serde_json::Value as Json;

use super::parameter::{Parameter, Parameters};
use super::{is_unset, quoted, read_any_json, read_json, reranker, shards};
use crate::{Error, Result};

const MODULES: &str = "modules.json";
const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
const TRANSFORMER_SETTINGS: &str = "sentence_bert_config.json";
const DENSE_WEIGHTS: &str = "model.safetensors";

/// What a folder's modules add to its transformers model. A plain checkpoint has none.
#[derive(Default)]
pub(super) struct Modules {
    folder: PathBuf,
    model: Json,
    transformer: Json,
    pooling: Option<Json>,
    /// Each Dense module's folder and settings.
    dense: Vec<(PathBuf, Json)>,
    /// Whether the last module is Normalize, if the modules are listed.
    normalizes: Option<bool>,
    /// For a language model that reranks, the token of "yes" and then any of "no".
    answers: Vec<usize>,
}

impl Modules {
    /// Reads and checks the folder's modules, and tells `config` of those that the model's description includes.
    pub fn read(folder: &Path, config: &mut Json) -> Result<Self> {
        let settings = |name| read_json(&folder.join(name)).map(Option::unwrap_or_default);
        let (model, transformer) = (settings(MODEL_SETTINGS)?, settings(TRANSFORMER_SETTINGS)?);
        let mut modules = Self { folder: folder.to_owned(), model, transformer, ..Self::default() };
        modules.read_list(config)?;
        if modules.pooling.is_none() && modules.answers.is_empty() {
            modules.pooling = read_json(&folder.join("1_Pooling/config.json"))?;
            let is_language_model = config["architectures"][0] == "Qwen3ForCausalLM" && modules.pooling.is_none();
            if is_language_model && reranker::is_qwen3(folder, config) {
                modules.answers = reranker::yes_and_no(folder)?;
            }
        }
        if let Some(pooling) = &modules.pooling {
            config[POOLING_SETTINGS] = pooling.clone();
            config[POOLING_SETTINGS]["dense"] = modules.dense.iter().map(|(_, settings)| settings.clone()).collect();
        }
        if !modules.answers.is_empty() {
            reranker::amend_config(config, &modules.answers);
        }
        Ok(modules)
    }

    /// The names that [`Self::add_parameters`] adds.
    pub fn parameter_names(&self) -> impl Iterator<Item = String> {
        let dense = self.dense.iter().enumerate().flat_map(|(index, (_, settings))| {
            let names = ["weight"].into_iter().chain((settings["bias"] != false).then_some("bias"));
            names.map(move |name| format!("dense.{index}.linear.{name}"))
        });
        dense.chain((!self.answers.is_empty()).then(|| reranker::HEAD.to_owned()))
    }

    pub fn add_parameters(&self, parameters: &mut Parameters, config: &Json) -> Result<()> {
        for (index, (folder, _)) in self.dense.iter().enumerate() {
            if !folder.join(DENSE_WEIGHTS).exists() {
                let remedy = "load the model in sentence-transformers and save it again";
                return Err(Error::file(folder, format!("it has no {DENSE_WEIGHTS}; {remedy}")));
            }
            let tensors = shards::read_files(folder, [DENSE_WEIGHTS.to_owned()])?.into_iter();
            parameters
                .extend(tensors.map(|(name, tensor)| (format!("dense.{index}.{name}"), Parameter::Plain(tensor))));
        }
        if !self.answers.is_empty() {
            parameters.insert(reranker::HEAD.into(), reranker::head(parameters, config, &self.answers)?);
        }
        Ok(())
    }

    /// Adds the settings that are no part of the model's description to `metadata`, which holds the tokenizer.
    pub fn add_settings(&self, metadata: &mut Metadata, config: &Json, description: &Description) -> Result<()> {
        let blueprint = description.blueprint();
        let is_reranker = !blueprint.pooled_head.labels.is_empty();
        self.check_transformer(metadata, is_reranker)?;
        if blueprint.pooling.is_none() && self.model.is_null() {
            return Ok(());
        }
        let tokenizer = read_json(&self.folder.join("tokenizer_config.json"))?.unwrap_or_default();
        // A tokenizer that has no limit says 1e30.
        let tokenizer_length = positive_integer(&tokenizer["model_max_length"]);
        let length = self.count(TRANSFORMER_SETTINGS, &self.transformer, "max_seq_length")?.or(tokenizer_length);
        let length = length.filter(|&length| (length as usize) < blueprint.context);
        let mut settings: Vec<(String, Value)> = Vec::new();
        let mut set = |name: &str, value: Option<Value>| settings.extend(value.map(|value| (name.to_owned(), value)));
        set("max_seq_length", length.map(Value::from));
        set("truncate_left", (tokenizer["truncation_side"] == "left").then_some(true.into()));
        set("truncate_dim", self.count(MODEL_SETTINGS, &self.model, "truncate_dim")?.map(Value::from));
        set("include_prompt", self.pooling.as_ref().filter(|it| it["include_prompt"] == false).map(|_| false.into()));
        for (name, text) in self.model["prompts"].as_object().into_iter().flatten() {
            if !text.is_string() && !text.is_null() {
                let problem = format!("its prompt {name:?} is {}, and must be a text", quoted(text));
                return Err(Error::file(&self.folder.join(MODEL_SETTINGS), problem));
            }
            set(&format!("prompts.{name}"), Some(text.as_str().unwrap_or_default().into()));
        }
        let default_prompt = self.default_prompt()?;
        set("default_prompt_name", default_prompt.map(|(name, _)| name.into()));
        if is_reranker {
            set("sigmoid", Some(reranker::takes_sigmoid(&self.folder, config, &self.model)?.into()));
            let instruction = default_prompt.map(|(_, text)| text).filter(|text| !text.is_empty());
            let is_qwen3 = reranker::is_qwen3(&self.folder, config);
            if let Some(template) = reranker::template(metadata, &self.transformer, instruction, is_qwen3)? {
                let mut names: Vec<String> =
                    metadata.optional("tokenizer.chat_templates").unwrap_or(None).unwrap_or_default();
                names.retain(|name| name != "rerank");
                names.push("rerank".into());
                metadata.set("tokenizer.chat_templates", names);
                metadata.set("tokenizer.chat_template.rerank", template);
            }
        }
        metadata.extend(settings.into_iter().map(|(name, value)| (format!("sentence_transformers.{name}"), value)));
        if let Some(normalizes) = self.normalizes {
            metadata.set(format!("{}.normalize_embeddings", description.architecture()), normalizes);
        }
        Ok(())
    }

    fn read_list(&mut self, config: &Json) -> Result<()> {
        let path = self.folder.join(MODULES);
        let Some(modules) = read_any_json(&path)? else { return Ok(()) };
        let modules = modules.as_array().ok_or_else(|| Error::file(&path, "it is not a list"))?;
        for (index, module) in modules.iter().enumerate() {
            let refusal =
                |problem| Err(Error::file(&path, format!("the module {} {problem}", quoted(&module["type"]))));
            // The library has moved its classes between packages. A class from elsewhere is the repository's own code.
            let class = module["type"].as_str().filter(|class| class.starts_with("sentence_transformers."));
            let subfolder = module["path"].as_str().unwrap_or_default();
            let (folder, shown) = (self.folder.join(subfolder), quoted(&module["path"]));
            if !Path::new(subfolder).components().all(|part| matches!(part, Component::Normal(_))) {
                return refusal(format!("is outside the folder, in {shown}"));
            }
            let settings_path = folder.join("config.json");
            let missing = || Error::file(&settings_path, format!("there is no such file, which {MODULES} needs"));
            let settings = || read_json(&settings_path)?.ok_or_else(missing);
            match (class.and_then(|class| class.rsplit('.').next()), self.normalizes) {
                (Some("Transformer"), _) if index == 0 && subfolder.is_empty() => {}
                (Some("Transformer"), _) if index == 0 => {
                    return refusal(format!(
                        "is in {shown}; move its files up beside {MODULES}, and make its path \"\""
                    ));
                }
                // Dropout acts only in training.
                (Some("Dropout"), _) => {}
                (Some("Pooling"), None) => (self.pooling, self.normalizes) = (Some(settings()?), Some(false)),
                (Some("Dense"), Some(false)) => self.dense.push((folder, dense_settings(&settings_path, settings()?)?)),
                (Some("Normalize"), Some(_)) => self.normalizes = Some(true),
                (Some("LogitScore"), None) if config["model_type"] == "qwen3" => {
                    let settings = settings()?;
                    let id = |name: &str| settings[name].as_u64().map(|id| id as usize);
                    let yes =
                        id("true_token_id").ok_or_else(|| unsupported(&settings_path, &settings, "true_token_id"))?;
                    self.answers = [yes].into_iter().chain(id("false_token_id")).collect();
                }
                _ => {
                    let known = "it runs Pooling, Dense and Normalize in that order, or LogitScore after Qwen3";
                    return refusal(format!("changes the results, and packwise does not run it here; {known}"));
                }
            }
        }
        Ok(())
    }

    /// A setting from the file of this name, which is null or a positive whole number.
    fn count(&self, file: &str, settings: &Json, name: &str) -> Result<Option<u32>> {
        match positive_integer(&settings[name]) {
            None if !settings[name].is_null() => {
                let problem = format!("{name} is {}, and must be a positive whole number", quoted(&settings[name]));
                Err(Error::file(&self.folder.join(file), problem))
            }
            count => Ok(count),
        }
    }

    /// Its name and its text.
    fn default_prompt(&self) -> Result<Option<(&str, &str)>> {
        let Some(name) = self.model["default_prompt_name"].as_str() else { return Ok(None) };
        let problem = || format!("default_prompt_name is {name:?}, which is not among its prompts");
        let text =
            self.model["prompts"].get(name).ok_or_else(|| Error::file(&self.folder.join(MODEL_SETTINGS), problem()))?;
        Ok(Some((name, text.as_str().unwrap_or_default())))
    }

    fn check_transformer(&self, tokenizer: &Metadata, is_reranker: bool) -> Result<()> {
        let (path, settings) = (self.folder.join(TRANSFORMER_SETTINGS), &self.transformer);
        let differs = |value: &Json, usual: &str| !value.is_null() && value != usual;
        let (task, output) = match (is_reranker, self.answers.is_empty()) {
            (false, _) => ("feature-extraction", "last_hidden_state"),
            (true, true) => ("sequence-classification", "logits"),
            (true, false) => ("text-generation", "logits"),
        };
        // With the `message` modality, every input goes through the chat template.
        let (modalities, options) = (&settings["modality_config"], &settings["processing_kwargs"]);
        let other_input = differs(&modalities["text"]["method_output_name"], output)
            || !(is_reranker || modalities["message"].is_null());
        let other_options = options.as_object().into_iter().flatten().any(|(name, _)| name != "chat_template");
        let mut changes = vec![
            ("transformer_task", differs(&settings["transformer_task"], task)),
            ("modality_config", other_input),
            ("processing_kwargs", other_options),
            ("do_lower_case", settings["do_lower_case"] == true && keeps_case(tokenizer)?),
        ];
        let others = ["config_args", "config_kwargs", "query_expansion", "query_length", "document_length"];
        changes.extend(
            others.into_iter().chain(["tokenizer_name_or_path"]).map(|name| (name, !is_unset(&settings[name]))),
        );
        changes.iter().find(|(_, changes)| *changes).map_or(Ok(()), |(name, _)| Err(unsupported(&path, settings, name)))
    }
}

/// It may be written with a decimal point.
fn positive_integer(value: &Json) -> Option<u32> {
    let is_valid = |number: &f64| number.fract() == 0.0 && (1.0..=f64::from(u32::MAX)).contains(number);
    value.as_f64().filter(is_valid).map(|number| number as u32)
}

fn keeps_case(tokenizer: &Metadata) -> Result<bool> {
    let tokenizer = Tokenizer::from_metadata(tokenizer)?;
    Ok(tokenizer.encode("The Text") != tokenizer.encode("the text"))
}

/// Checks a Dense module's settings, and adds its activation under the name that a file gives it.
fn dense_settings(path: &Path, mut settings: Json) -> Result<Json> {
    let is_unusual = |&name: &&str| !is_unset(&settings[name]) && settings[name] != "sentence_embedding";
    if let Some(name) = ["use_residual", "module_input_name", "module_output_name"].into_iter().find(is_unusual) {
        return Err(unsupported(path, &settings, name));
    }
    let class = &settings["activation_function"];
    settings["activation"] = match if class.is_null() { Some("Tanh") } else { reranker::torch_class(class) } {
        Some(name @ ("Identity" | "Tanh" | "GELU" | "SiLU")) => name.to_lowercase().into(),
        _ => return Err(unsupported(path, &settings, "activation_function")),
    };
    Ok(settings)
}

fn unsupported(path: &Path, settings: &Json, name: &str) -> Error {
    let problem = "changes the results, and packwise does not apply it; remove the setting to convert without it";
    Error::file(path, format!("{name} = {} {problem}", quoted(&settings[name])))
}
