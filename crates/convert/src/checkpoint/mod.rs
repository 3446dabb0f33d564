//! A transformers checkpoint as a [`Source`].

mod exl2;
mod mxfp4;
pub(crate) mod shards;

use std::collections::BTreeMap;
use std::path::Path;
use std::{fs, io};

use packwise_arch::{Conversion, POOLING_SETTINGS, Recipe, Role};
use packwise_gguf::{Tensor, TensorInfo, TensorType};
use serde_json::Value as Json;

use self::exl2::Exl2;
use self::mxfp4::Mxfp4;
use self::shards::SafeTensor;
use crate::source::matrix_rows;
use crate::{Error, Result, Source, Weight, floats};

const MAX_JSON_BYTES: u64 = 100 << 20;

/// A parameter as the loaded model has it, which a quantized checkpoint stores as several tensors.
#[derive(Clone)]
enum Parameter {
    Plain(SafeTensor),
    Exl2(Box<Exl2>),
    Mxfp4(Box<Mxfp4>),
}

type Parameters = BTreeMap<String, Parameter>;

/// Refuses a checkpoint whose `config.json` alone shows that it cannot be converted.
pub fn check_config(folder: &Path) -> Result<()> {
    match Conversion::new(&read_config(folder)?, []) {
        Err(error @ packwise_arch::Error::UnknownArchitecture { .. }) => Err(error.into()),
        _ => Ok(()),
    }
}

pub(crate) fn open(folder: &Path, name: &str) -> Result<Source> {
    let config = read_config(folder)?;
    let (parameters, quantization) = gather(shards::read(folder)?, &config)?;
    let shapes = parameters.iter().map(|(name, parameter)| (name.as_str(), parameter.shape()));
    let Conversion { description, mut metadata, recipes, generated, .. } = Conversion::new(&config, shapes)?;
    metadata.set("general.type", "model");
    metadata.set("general.name", name);
    metadata.extend(packwise_text::import_tokenizer(folder, description.blueprint().vocabulary)?);

    let mut weights = Vec::new();
    for (name, values) in generated {
        weights.push(Weight::stored(from_floats(&name, &[values.len()], values)?, Some(Role::Vector)));
    }
    for recipe in recipes {
        let sources = recipe.sources.iter().map(|name| parameters[name].clone()).collect();
        weights.push(weight(recipe, sources)?);
    }
    let entries = fs::read_dir(folder).map_err(|error| Error::file(folder, error))?;
    let is_input = |path: &std::path::PathBuf| path.extension().is_none_or(|suffix| suffix != "gguf");
    let files = entries.filter_map(|entry| Some(entry.ok()?.path())).filter(is_input).collect();
    Ok(Source { metadata, description, weights, files, quantization, gguf: None })
}

fn read_config(folder: &Path) -> Result<Json> {
    let path = folder.join("config.json");
    let mut config = read_json(&path)?.ok_or_else(|| Error::file(&path, "there is no such file"))?;
    if let Some(pooling) = read_json(&folder.join("1_Pooling/config.json"))? {
        config[POOLING_SETTINGS] = pooling;
    }
    match config["quantization_config"]["quant_method"].as_str() {
        None | Some("exl2" | "mxfp4") => Ok(config),
        Some(method) => Err(Error::Quantized(method.into())),
    }
}

/// A JSON object, or `None` if there is no such file.
pub(crate) fn read_json(path: &Path) -> Result<Option<Json>> {
    let bytes = match path.metadata() {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(None),
        Ok(about) if about.len() > MAX_JSON_BYTES => return Err(Error::file(path, "it is over the limit of 100 MiB")),
        _ => fs::read(path).map_err(|error| Error::file(path, error))?,
    };
    let text = str::from_utf8(&bytes).ok().filter(|text| !text.contains('\0'));
    let text = text.ok_or_else(|| Error::file(path, "it is not UTF-8 text (UTF-16, perhaps); save it as UTF-8"))?;
    match serde_json::from_str(text.trim_start_matches('\u{FEFF}')) {
        Ok(json @ Json::Object(_)) => Ok(Some(json)),
        Ok(_) => Err(Error::file(path, "it is not a JSON object")),
        Err(error) => Err(Error::file(path, format!("it is not valid JSON: {error}"))),
    }
}

/// Joins the pieces of quantized parameters, and says which format they were in.
fn gather(mut stored: BTreeMap<String, SafeTensor>, config: &Json) -> Result<(Parameters, Option<String>)> {
    let (mut parameters, mut format) = (Parameters::new(), None);
    for name in stored.keys().cloned().collect::<Vec<_>>() {
        let mut take = |name: String| stored.remove(&name).ok_or_else(|| Error::tensor(&name, "is missing"));
        if let Some(module) = name.strip_suffix(".q_weight") {
            // Outputs are padded to a multiple of 32, which in practice only a vocabulary is not.
            let outputs = config["vocab_size"].as_u64().filter(|_| module.ends_with("lm_head"));
            let linear = Exl2::new(|part| take(format!("{module}.{part}")), outputs.map(|outputs| outputs as usize))?;
            stored.remove(&format!("{module}.q_perm"));
            parameters.insert(format!("{module}.weight"), Parameter::Exl2(Box::new(linear)));
            format = Some("EXL2".to_owned());
        } else if let Some(stack) = name.strip_suffix("_blocks") {
            let experts = Mxfp4::new(take(name.clone())?, take(format!("{stack}_scales"))?)?;
            parameters.insert(stack.to_owned(), Parameter::Mxfp4(Box::new(experts)));
        }
    }
    parameters.extend(stored.into_iter().map(|(name, tensor)| (name, Parameter::Plain(tensor))));
    Ok((parameters, format))
}

impl Parameter {
    fn shape(&self) -> &[usize] {
        match self {
            Self::Plain(tensor) => &tensor.shape,
            Self::Exl2(linear) => &linear.shape,
            Self::Mxfp4(experts) => &experts.shape,
        }
    }

    /// The smallest type that holds the values exactly.
    fn kind(&self) -> Result<TensorType> {
        match self {
            Self::Plain(tensor) => tensor.float_kind(),
            Self::Exl2(_) => Ok(TensorType::F32),
            Self::Mxfp4(_) => Ok(TensorType::MXFP4),
        }
    }
}

fn weight(recipe: Recipe, sources: Vec<Parameter>) -> Result<Weight> {
    let link = &recipe.link;
    let dims: Vec<usize> = link.shape.iter().rev().copied().collect();
    let kinds = sources.iter().map(Parameter::kind).collect::<Result<Vec<_>>>()?;
    let keeps_kind = matches!(link.role, Role::Matrix | Role::Table) && kinds.iter().all(|&kind| kind == kinds[0]);
    let info = TensorInfo::new(&link.tensor, if keeps_kind { kinds[0] } else { TensorType::F32 }, &dims)?;
    let (role, shape) = (Some(link.role), [info.row_len(), matrix_rows(&info)]);
    let per_source = dims.iter().skip(2).product::<usize>() / sources.len();
    let read = move |index| matrix(&recipe, &sources[index / per_source], index % per_source, per_source, shape);
    Ok(Weight { info, role, read: Box::new(read) })
}

/// Matrix `index` of the `count` that `source` gives, with `dims` in GGUF's order.
fn matrix(recipe: &Recipe, source: &Parameter, index: usize, count: usize, dims: [usize; 2]) -> Result<Tensor> {
    let values = match source {
        Parameter::Mxfp4(experts) => return experts.matrix(index, &recipe.link),
        Parameter::Exl2(linear) => linear.values(),
        Parameter::Plain(tensor) if recipe.is_copy() => return tensor.part(index, dims),
        Parameter::Plain(tensor) => {
            let part = tensor.part(index, [tensor.shape.iter().product::<usize>() / count, 1])?;
            let values = floats(&part)?;
            part.release();
            values
        }
    };
    from_floats(&recipe.link.tensor, &dims, recipe.apply(values))
}

pub(crate) fn from_floats(name: &str, dims: &[usize], values: Vec<f32>) -> Result<Tensor> {
    Ok(Tensor::from_bytes(TensorInfo::new(name, TensorType::F32, dims)?, bytemuck::cast_slice(&values).to_vec())?)
}
