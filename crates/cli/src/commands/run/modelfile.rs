//! What a Modelfile gave a model in Ollama's store: a system prompt, parameters and an adapter.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use packwise_hub::OllamaModel;
use serde_json::Value;

use super::settings::{Settings, UnknownSetting};
use crate::input;

const MAX_PARAMS_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(super) struct Modelfile {
    pub system: Option<String>,
    pub context: Option<NonZeroUsize>,
    pub adapter: Option<PathBuf>,
    /// The layers and parameters that `run` has no use for.
    pub unused: Vec<String>,
}

impl Modelfile {
    /// Applies the model's sampling parameters to `settings`, and returns the rest.
    pub fn read(model: OllamaModel, settings: &mut Settings) -> Result<Self> {
        let system = model.system.as_deref().map(input::read_text).transpose()?;
        let mut modelfile = Self { system, context: None, adapter: model.adapter, unused: model.other_layers };
        let Some(path) = model.params else { return Ok(modelfile) };
        let params = input::read_json(&path, MAX_PARAMS_BYTES)?;
        for (name, value) in params.as_object().context("its parameters are not a JSON object")? {
            match name.as_str() {
                "num_ctx" => modelfile.context = NonZeroUsize::new(from_value(name, value)?),
                "stop" => settings.stop = from_value(name, value)?,
                _ => match settings.set(name, &value.to_string()) {
                    Err(error) if error.is::<UnknownSetting>() => modelfile.unused.push(format!("parameter {name}")),
                    Err(_) => modelfile.unused.push(format!("parameter {name} (its value {value} is out of range)")),
                    Ok(()) => {}
                },
            }
        }
        Ok(modelfile)
    }
}

fn from_value<T: serde::de::DeserializeOwned>(name: &str, value: &Value) -> Result<T> {
    T::deserialize(value).with_context(|| format!("its parameter {name} cannot be {value}"))
}
