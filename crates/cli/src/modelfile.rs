//! The settings of a model in Ollama's store: the system prompt, parameters and adapter of its Modelfile.

use anyhow::{Context, Result};
use packwise_engine::Sampling;
use packwise_gguf::Gguf;
use packwise_hub::OllamaModel;
use packwise_server::ModelSettings;
use packwise_text::ChatTemplate;
use serde::Deserialize;
use serde_json::Value;

use crate::{input, source};

const MAX_PARAMS_BYTES: u64 = 1 << 20;

/// What is not applied is named in a note.
pub(crate) fn settings(name: &str, layers: &OllamaModel, file: &Gguf) -> Result<ModelSettings> {
    read(name, layers, file).with_context(|| format!("cannot use the Modelfile of {name}"))
}

fn read(name: &str, layers: &OllamaModel, file: &Gguf) -> Result<ModelSettings> {
    let (mut settings, mut unused) = (ModelSettings::default(), layers.other_layers.clone());
    settings.system = layers.system.as_deref().map(input::read_text).transpose()?.filter(|text| !text.is_empty());
    if matches!(ChatTemplate::source(file.metadata()), Ok(None)) && settings.system.take().is_some() {
        unused.push("system".into());
    }
    settings.adapter = layers.adapter.as_deref().map(|path| packwise_convert::read_adapter(path, file)).transpose()?;
    if let Some(path) = &layers.params {
        let mut sampling = Sampling::recommended(file.metadata());
        let params = input::read_json(path, MAX_PARAMS_BYTES)?;
        for (key, value) in params.as_object().context("its parameters are not a JSON object")? {
            let is_applied = apply(key, value, &mut settings, &mut sampling);
            if !is_applied.with_context(|| format!("its parameter {key} cannot be {value}"))? {
                unused.push(format!("parameter {key}"));
            }
        }
        sampling.validate()?;
        settings.sampling = Some(sampling);
    }
    source::note_unused_layers(name, &unused);
    Ok(settings)
}

/// Whether the parameter is one that packwise has, or `None` if its value is of the wrong type.
fn apply(key: &str, value: &Value, settings: &mut ModelSettings, sampling: &mut Sampling) -> Option<bool> {
    let number = || value.as_f64().map(|number| number as f32);
    // A negative count means no limit.
    let count = || value.as_i64().map(|count| usize::try_from(count).ok());
    match key {
        "temperature" => sampling.temperature = number()?,
        "top_k" => sampling.top_k = count()?.unwrap_or(0),
        "top_p" => sampling.top_p = number()?,
        "min_p" => sampling.min_p = number()?,
        "repeat_penalty" => sampling.repetition_penalty = number()?,
        "repeat_last_n" => sampling.repeat_last_n = count()?.unwrap_or(usize::MAX),
        "frequency_penalty" => sampling.frequency_penalty = number()?,
        "presence_penalty" => sampling.presence_penalty = number()?,
        "seed" => sampling.seed = count()?.map(|seed| seed as u64),
        "num_ctx" => settings.context = count()?.filter(|&tokens| tokens > 0),
        "num_predict" => settings.max_tokens = count()?,
        "stop" => settings.stop = Vec::deserialize(value).ok()?,
        _ => return Some(false),
    }
    Some(true)
}
