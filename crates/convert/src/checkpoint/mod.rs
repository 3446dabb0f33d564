//! A transformers checkpoint as a [`Source`].

mod formats;
mod parameter;
pub(crate) mod projector;
mod reranker;
mod sentence_transformers;
pub(crate) mod shards;

use std::path::Path;
use std::{fs, io};

use packwise_arch::{Conversion, Description, POOLING_SETTINGS, Role};
use packwise_gguf::{Metadata, Tensor, TensorInfo, TensorType};
use serde_json::Value as Json;

use self::formats::Quantization;
use self::sentence_transformers::Modules;
use crate::{Error, Result, Source, Weight};

const MAX_JSON_BYTES: u64 = 100 << 20;

/// Parts of the names of classes whose head is not a language model's.
const OTHER_HEADS: &[&str] = &[
    "Classification",
    "QuestionAnswering",
    "MultipleChoice",
    "NextSentence",
    "DoubleHeads",
    "Reward",
    "Ranking",
    "Regression",
    "Eagle",
];

/// What a checkpoint's small files say about it.
struct Settings {
    config: Json,
    description: Description,
    modules: Modules,
    quantization: Quantization,
}

/// Refuses a checkpoint that cannot be converted, as far as its files other than the weights show: the configs, the
/// tokenizer and the index of tensors.
pub fn check_config(folder: &Path) -> Result<()> {
    let settings = Settings::read(folder)?;
    let Settings { config, description, modules, quantization } = &settings;
    let listed = shards::indexed_names(folder)?;
    if listed.is_empty() || !quantization.keeps_its_index() {
        settings.check_class(folder)?;
    } else {
        let mut names = quantization.parameter_names(listed, description)?;
        names.extend(modules.parameter_names());
        Conversion::check_names(config, names.iter().map(String::as_str))
            .map_err(|error| settings.explain(folder, error))?;
    }
    settings.tokenizer(folder).map(drop)
}

pub(crate) fn open(folder: &Path, name: &str) -> Result<Source> {
    let settings = Settings::read(folder)?;
    let (mut parameters, quantization) =
        settings.quantization.parameters(shards::read(folder)?, &settings.description)?;
    settings.modules.add_parameters(&mut parameters, &settings.config)?;
    let shapes = parameters.iter().map(|(name, parameter)| (name.as_str(), parameter.shape()));
    let Conversion { description, mut metadata, recipes, generated, .. } =
        Conversion::new(&settings.config, shapes).map_err(|error| settings.explain(folder, error))?;
    parameter::copy_constants(&description, &parameters, &mut metadata)?;
    metadata.set("general.type", "model");
    metadata.set("general.name", name);
    metadata.extend(settings.tokenizer(folder)?);

    let mut weights = Vec::new();
    for (name, values) in generated {
        weights.push(Weight::stored(from_floats(&name, &[values.len()], values)?, Some(Role::Vector)));
    }
    weights.extend(parameter::weights(recipes, &parameters)?);
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let is_input = |path: &std::path::PathBuf| path.extension().is_none_or(|suffix| suffix != "gguf");
    let files = entries.filter_map(|entry| Some(entry.ok()?.path())).filter(is_input).collect();
    Ok(Source { metadata, description, weights, files, quantization: quantization.map(str::to_owned), gguf: None })
}

impl Settings {
    fn read(folder: &Path) -> Result<Self> {
        let path = folder.join("config.json");
        let mut config = read_json(&path)?.ok_or_else(|| Error::file(&path, "there is no such file"))?;
        let modules = Modules::read(folder, &mut config)?;
        let quantization = Quantization::read(folder, &config)?;
        Ok(Self { description: Description::from_config(&config)?, modules, quantization, config })
    }

    fn tokenizer(&self, folder: &Path) -> Result<Metadata> {
        let mut tokenizer = packwise_text::import_tokenizer(folder, self.description.blueprint().vocabulary)?;
        self.modules.add_settings(&mut tokenizer, &self.config, &self.description)?;
        Ok(tokenizer)
    }

    /// Refuses a class with another head than a language model's, or with none where the architecture needs one.
    fn check_class(&self, folder: &Path) -> Result<()> {
        let needs_head = self.description.links().iter().any(|link| link.parameter == "lm_head.weight");
        // sentence-transformers loads the base model, whatever class the config names.
        let is_pooled = self.config.get(POOLING_SETTINGS).is_some();
        let is_classifier = !self.description.blueprint().pooled_head.labels.is_empty();
        for class in self.config["architectures"].as_array().into_iter().flatten() {
            let name = class.as_str().unwrap_or_default();
            let problem = if !is_pooled && !is_classifier && OTHER_HEADS.iter().any(|head| name.contains(head)) {
                "whose head packwise does not run; use a language model, an embedding model or a reranker"
            } else if needs_head && name.ends_with("Model") && !name.contains("LM") {
                "which has no LM head, and this architecture needs one; use the model's ForCausalLM checkpoint"
            } else {
                continue;
            };
            return Err(Error::file(&folder.join("config.json"), format!("its class is {}, {problem}", quoted(class))));
        }
        Ok(())
    }

    /// The class is the better reason, where it accounts for tensors that are missing or left over.
    fn explain(&self, folder: &Path, error: packwise_arch::Error) -> Error {
        self.check_class(folder).err().unwrap_or_else(|| error.into())
    }
}

/// A JSON object, or `None` if there is no such file.
pub(crate) fn read_json(path: &Path) -> Result<Option<Json>> {
    match read_any_json(path)? {
        Some(json) if !json.is_object() => Err(Error::file(path, "it is not a JSON object")),
        json => Ok(json),
    }
}

fn read_any_json(path: &Path) -> Result<Option<Json>> {
    let bytes = match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(about) if about.len() > MAX_JSON_BYTES => return Err(Error::file(path, "it is over the limit of 100 MiB")),
        _ => fs::read(path).map_err(|error| Error::file(path, error))?,
    };
    let text = packwise_files::decode_text(&bytes).map_err(|error| Error::file(path, error))?;
    let parsed = packwise_files::parse_python_json(&text, |text| serde_json::from_str(text));
    parsed.map(Some).map_err(|error| Error::file(path, format!("it is not valid JSON: {error}")))
}

/// A setting's value for a message: escaped, and cut short.
fn quoted(value: &Json) -> String {
    let text = value.to_string();
    text.char_indices().nth(100).map_or_else(|| text.clone(), |(cut, _)| format!("{}...", &text[..cut]))
}

/// Whether a setting is absent, false or empty.
fn is_unset(value: &Json) -> bool {
    match value {
        Json::Null | Json::Bool(false) => true,
        Json::String(text) => text.is_empty(),
        Json::Array(items) => items.is_empty(),
        Json::Object(members) => members.is_empty(),
        _ => false,
    }
}

pub(crate) fn from_floats(name: &str, dims: &[usize], values: Vec<f32>) -> Result<Tensor> {
    Ok(Tensor::from_bytes(TensorInfo::new(name, TensorType::F32, dims)?, bytemuck::cast_slice(&values).to_vec())?)
}
