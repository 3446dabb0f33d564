//! The vision tower of a multimodal checkpoint as a [`Source`] of its own, for a projector file (mmproj).

use std::path::Path;

use packwise_arch::{Conversion, Description, IMAGE_PROCESSOR_SETTINGS, Role};
use packwise_gguf::{Metadata, Value};
use serde_json::Value as Json;

use super::{Settings, from_floats, parameter, read_json, shards};
use crate::{Error, Result, Source, Weight, floats};

/// Whether a checkpoint's config has a vision tower.
pub fn has_vision_tower(folder: &Path) -> Result<bool> {
    Ok(read_json(&folder.join("config.json"))?.is_some_and(|config| config["vision_config"].is_object()))
}

pub(crate) fn open(folder: &Path, name: &str) -> Result<Source> {
    let (model, settings) = (super::open(folder, name)?, Settings::read(folder)?);
    let mut config = settings.config;
    config[IMAGE_PROCESSOR_SETTINGS] = processor_settings(folder)?;
    let (parameters, _) = settings.quantization.parameters(shards::read(folder)?, &settings.description)?;
    let shapes = parameters.iter().map(|(name, parameter)| (name.as_str(), parameter.shape()));
    let Conversion { description, mut metadata, recipes, .. } = Conversion::projector(&config, shapes)?;
    metadata.set("general.name", name);

    let mut weights = parameter::weights(recipes, &parameters)?;
    make_bounds_finite(&description, &mut weights)?;
    if let Some((name, values)) = line_break_embedding(&description, &model)? {
        weights.push(Weight::stored(from_floats(&name, &[values.len()], values)?, Some(Role::Vector)));
    }
    Ok(Source { metadata, description, weights, files: model.files, quantization: None, gguf: None })
}

/// transformers saves them in the processor's own file now, and used to give them a file of their own.
fn processor_settings(folder: &Path) -> Result<Json> {
    let nested = read_json(&folder.join("processor_config.json"))?.map(|mut all| all["image_processor"].take());
    let path = folder.join("preprocessor_config.json");
    match nested.filter(Json::is_object) {
        Some(settings) => Ok(settings),
        None => read_json(&path)?.ok_or_else(|| {
            Error::file(&path, "there is no such file; save the model's processor there with `save_pretrained`")
        }),
    }
}

/// A projection that is not clamped has infinite bounds, which no tensor of a file may hold.
fn make_bounds_finite(description: &Description, weights: &mut [Weight]) -> Result<()> {
    let clamps = description.tower().into_iter().flat_map(|tower| &tower.clamps);
    for bound in clamps.flat_map(|clamp| [clamp.input, clamp.output]).flatten() {
        let name = &description.links()[bound.0].tensor;
        let weight = weights.iter_mut().find(|weight| weight.info.name() == name).expect("each link has a weight");
        let value = floats(&weight.matrix(0)?)?[0].clamp(f32::MIN, f32::MAX);
        *weight = Weight::stored(from_floats(name, &[1], vec![value])?, Some(Role::Vector));
    }
    Ok(())
}

/// llama.cpp takes the embedding of the token between an image's rows from the projector.
pub(crate) fn line_break_embedding(projector: &Description, model: &Source) -> Result<Option<(String, Vec<f32>)>> {
    const NAME: &str = "v.token_embd.img_break";
    let Some(token) = projector.tower().map(|tower| tower.markup.line_break).filter(|token| !token.is_empty()) else {
        return Ok(None);
    };
    let id = token_id(&model.metadata, token);
    let table = model.weights.iter().find(|weight| weight.info.name() == "token_embd.weight");
    let (id, table) = id.zip(table).ok_or_else(|| Error::tensor(NAME, format!("needs the token {token}")))?;
    Ok(Some((NAME.into(), floats(&table.matrix(0)?.slice_rows(id..id + 1))?)))
}

/// The id of a token in a file's vocabulary.
pub fn token_id(metadata: &Metadata, token: &str) -> Option<usize> {
    let Some(Value::Array(tokens)) = metadata.get("tokenizer.ggml.tokens") else { return None };
    tokens.iter().position(|other| matches!(other, Value::String(text) if text == token))
}
