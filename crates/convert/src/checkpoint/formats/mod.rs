//! Quantized checkpoints: which method the configs name, and which stored tensors make up each parameter.
//!
//! A format is a [`Layout`], whose `read` gives a [`Quantized`](super::parameter::Quantized), and a check of its
//! settings. Only weights are quantized in a GGUF file, so scales for activations and KV caches are left out.

mod awq;
mod compressed_tensors;
mod deepseek;
mod exl2;
mod exl2_model;
mod fp8;
mod gptq;
mod groups;
mod modelopt;
mod mxfp4;
mod numbers;
mod nvfp4;

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use packwise_arch::Description;
use serde_json::{Map, Value as Json};

use super::parameter::{Parameter, Parameters};
use super::shards::SafeTensor;
use super::{is_unset, quoted, read_json};
use crate::{Error, Result};

/// Endings of the names of tensors that only say how activations or the KV cache were rounded.
const ACTIVATION_SCALES: &[&str] = &[
    "input_scale",
    "input_scale_ub",
    "input_global_scale",
    "input_zero_point",
    "activation_scale",
    ".output_scale",
    ".output_zero_point",
    ".q_scale",
    ".k_scale",
    ".v_scale",
    ".kv_scale",
    ".prob_scale",
    ".q_zero_point",
    ".k_zero_point",
    ".v_zero_point",
    "k_proj.k_bias",
    "v_proj.v_bias",
];

/// Endings that only the tensors of a quantized layer have.
const TELLTALE_ENDINGS: &[&str] = &[".qweight", "_packed", "_blocks", "weight_scale", "_scale_inv"];

/// How a format names the tensors of one parameter. Each name is a common stem and one of these endings.
struct Layout {
    /// The ending of the tensor of codes. If that is the parameter's own, a tensor is one only with one of the `others`
    /// beside it.
    codes: &'static str,
    others: &'static [&'static str],
    /// The ending of the parameter's own name.
    parameter: &'static str,
    read: fn(&mut Pieces, &Quantization) -> Result<Parameter>,
}

/// The tensors of one parameter, by their endings.
struct Pieces<T = SafeTensor> {
    stem: String,
    tensors: BTreeMap<&'static str, T>,
}

/// A checkpoint's method of quantization, if any, and its settings.
#[derive(Default)]
pub(super) struct Quantization {
    /// The method's name in messages.
    name: &'static str,
    config: Json,
    layouts: &'static [Layout],
    /// The `[rows, columns]` that share a scale, in any module. The shape of a module's scales picks one of them.
    blocks: Vec<[usize; 2]>,
    /// The widths of packed integers, in any module.
    bits: Vec<usize>,
}

impl Quantization {
    /// Refuses a method or a variant of one that cannot be read.
    pub fn read(folder: &Path, config: &Json) -> Result<Self> {
        let (is_deepseek_v4, config) = (config["model_type"] == "deepseek_v4", merged_config(folder, config)?);
        match config["quant_method"].as_str().map(str::to_ascii_lowercase).as_deref() {
            None if is_unset(&config) => Ok(Self::default()),
            None => Err(Error::Quantized(format!("the settings {}", quoted(&config)))),
            Some("exl2" | "mxfp4") => Ok(Self { config, ..Self::default() }),
            Some("gptq") => gptq::settings(config),
            Some("awq") => awq::settings(config),
            Some("fp8") if is_deepseek_v4 => deepseek::settings(config),
            Some("fp8" | "fbgemm_fp8" | "mxfp8") => fp8::settings(config),
            Some("compressed-tensors" | "compressed_tensors") => compressed_tensors::settings(config),
            Some("modelopt" | "modelopt_fp4" | "modelopt_mixed") => modelopt::settings(config),
            Some(_) => Err(Error::Quantized(quoted(&config["quant_method"]))),
        }
    }

    /// An EXL2 folder has the index of the checkpoint that it was made from, or none.
    pub fn keeps_its_index(&self) -> bool {
        self.config["quant_method"] != "exl2"
    }

    /// The loaded model's parameters, and the name of the format if any of them is quantized.
    pub fn parameters(
        &self,
        mut stored: BTreeMap<String, SafeTensor>,
        model: &Description,
    ) -> Result<(Parameters, Option<&'static str>)> {
        // ExLlamaV2 marks the config only when it is asked to write a whole folder.
        let is_exl2 = stored.keys().any(|name| name.ends_with(exl2::LAYOUT.codes));
        let mut parameters = Parameters::new();
        for (name, layout, pieces) in self.group(&mut stored, model)? {
            match pieces.read(layout, self) {
                Ok(parameter) => drop(parameters.insert(name, parameter)),
                Err(_) if model.ignores(&name) => {}
                Err(error) => return Err(error),
            }
        }
        for bias in spare_biases(parameters.keys(), model) {
            if !is_exl2 && stored.get(&bias).is_some_and(numbers::is_zero) {
                stored.remove(&bias);
            }
        }
        let name = if is_exl2 { "EXL2" } else { self.name };
        let name = Some(name).filter(|name| !name.is_empty() && !parameters.is_empty());
        for (name, tensor) in stored {
            if parameters.insert(name.clone(), Parameter::Plain(tensor)).is_some() {
                return Err(Error::tensor(&name, "is also stored quantized; keep one set of weights in the folder"));
            }
        }
        if is_exl2 {
            parameters = exl2_model::restore(parameters, model)?;
        }

        let links = model.links().iter().filter(|link| link.transform.transposed && !link.stacks_heads());
        let transposed: HashSet<&str> = links.map(|link| link.parameter.as_str()).collect();
        for (name, parameter) in &mut parameters {
            if transposed.contains(&*model.linked_name(name)) {
                parameter.transpose(name)?;
            }
        }
        Ok((parameters, name))
    }

    /// The names that [`Self::parameters`] would give for tensors of these names.
    pub fn parameter_names(&self, stored: Vec<String>, model: &Description) -> Result<Vec<String>> {
        let mut stored = stored.into_iter().map(|name| (name, ())).collect();
        let quantized: Vec<String> = self.group(&mut stored, model)?.into_iter().map(|(name, ..)| name).collect();
        for bias in spare_biases(quantized.iter(), model) {
            stored.remove(&bias);
        }
        Ok(stored.into_keys().chain(quantized).collect())
    }

    /// Takes the pieces of each quantized parameter out of `stored`, and the activations' scales as well.
    fn group<T>(
        &self,
        stored: &mut BTreeMap<String, T>,
        model: &Description,
    ) -> Result<Vec<(String, &'static Layout, Pieces<T>)>> {
        let gpt_oss = (model.architecture() == "gpt-oss").then_some(&mxfp4::GPT_OSS);
        let mut found = Vec::new();
        for layout in [&exl2::LAYOUT].into_iter().chain(gpt_oss).chain(self.layouts) {
            let has_others = |stem: &str| layout.others.iter().any(|end| stored.contains_key(&format!("{stem}{end}")));
            let stems = stored.keys().filter_map(|name| name.strip_suffix(layout.codes));
            let stems = stems.filter(|stem| layout.codes != layout.parameter || has_others(stem));
            for stem in stems.map(str::to_owned).collect::<Vec<_>>() {
                let endings = layout.others.iter().copied().chain([layout.codes]);
                let tensors = endings.filter_map(|end| Some((end, stored.remove(&format!("{stem}{end}"))?))).collect();
                found.push((format!("{stem}{}", layout.parameter), layout, Pieces { stem, tensors }));
            }
        }
        if !self.layouts.is_empty() {
            stored.retain(|name, _| !ACTIVATION_SCALES.iter().any(|end| name.ends_with(end)));
        }
        let is_piece = |name: &str| TELLTALE_ENDINGS.iter().any(|end| name.ends_with(end));
        match stored.keys().find(|name| is_piece(name) && !model.ignores(name)) {
            Some(name) => Err(Error::tensor(
                name,
                "is part of a quantized layer that config.json's quantization_config does not describe",
            )),
            None => Ok(found),
        }
    }

    fn new(name: &'static str, config: Json, layouts: &'static [Layout]) -> Self {
        Self { name, config, layouts, ..Self::default() }
    }

    /// Refuses a setting that is neither unset nor one of `allowed`, in any letter case.
    fn allow(&self, settings: &Json, key: &str, allowed: &[&str]) -> Result<()> {
        let value = &settings[key];
        let text = value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        if is_unset(value) || allowed.iter().any(|allowed| allowed.eq_ignore_ascii_case(&text)) {
            return Ok(());
        }
        Err(self.refusal(key, value))
    }

    fn refusal(&self, key: &str, value: &Json) -> Error {
        Error::Quantized(format!("{} and {key} = {}", self.name, quoted(value)))
    }
}

impl Pieces {
    fn take(&mut self, ending: &str) -> Result<SafeTensor> {
        self.optional(ending).ok_or_else(|| Error::tensor(&format!("{}{ending}", self.stem), "is missing"))
    }

    fn optional(&mut self, ending: &str) -> Option<SafeTensor> {
        self.tensors.remove(ending)
    }

    fn read(mut self, layout: &Layout, settings: &Quantization) -> Result<Parameter> {
        if let Some(empty) = self.tensors.values().find(|tensor| tensor.bytes().is_empty()) {
            return Err(Error::tensor(&empty.name, "is empty"));
        }
        let parameter = (layout.read)(&mut self, settings)?;
        self.tensors.values().next().map_or(Ok(parameter), |unused| Err(misfit(unused)))
    }
}

/// The error for a tensor whose type, shape or contents the format does not allow.
fn misfit(tensor: &SafeTensor) -> Error {
    let (dtype, shape) = (tensor.dtype, &tensor.shape);
    Error::tensor(
        &tensor.name,
        format!("({dtype} {shape:?}) does not fit its quantized layer and the quantization_config"),
    )
}

/// A positive whole number in a config.
fn size(value: &Json) -> Option<usize> {
    value.as_u64().and_then(|size| usize::try_from(size).ok()).filter(|&size| size > 0)
}

fn block_size(value: &Json) -> Option<[usize; 2]> {
    Some([size(&value[0])?, size(&value[1])?])
}

/// The names of the biases that these quantized weights do not have in the model. AutoGPTQ saves them as zeros.
fn spare_biases<'a>(weights: impl Iterator<Item = &'a String>, model: &Description) -> Vec<String> {
    let linked: HashSet<&str> = model.links().iter().map(|link| link.parameter.as_str()).collect();
    let biases = weights.filter(|name| !model.ignores(name));
    let biases = biases.filter_map(|name| Some(format!("{}.bias", name.strip_suffix(".weight")?)));
    biases.filter(|bias| !linked.contains(&*model.linked_name(bias))).collect()
}

/// The settings in `config.json`, completed by those in the file that the same quantizer wrote beside it.
fn merged_config(folder: &Path, config: &Json) -> Result<Json> {
    let given =
        [&config["quantization_config"], &config["text_config"]["quantization_config"], &config["compression_config"]];
    let mut merged = given.into_iter().find_map(Json::as_object).map(flattened).unwrap_or_default();
    let files =
        [("hf_quant_config.json", "modelopt"), ("quantize_config.json", "gptq"), ("quantization_config.json", "")];
    for (file, usual_method) in files {
        let Some(Json::Object(beside)) = read_json(&folder.join(file))? else { continue };
        let mut beside = flattened(&beside);
        if !usual_method.is_empty() {
            beside.entry("quant_method").or_insert(usual_method.into());
        }
        if merged.get("quant_method").is_none_or(|method| Some(method) == beside.get("quant_method")) {
            beside.extend(merged);
            merged = beside;
        }
    }
    Ok(merged.into())
}

/// ModelOpt may keep its settings one level down, and name itself only as their producer.
fn flattened(settings: &Map<String, Json>) -> Map<String, Json> {
    let mut flat = settings.get("quantization").and_then(Json::as_object).cloned().unwrap_or_default();
    if settings.get("producer").is_some_and(|producer| producer["name"] == "modelopt") {
        flat.insert("quant_method".into(), "modelopt".into());
    }
    flat.extend(settings.clone());
    flat
}
