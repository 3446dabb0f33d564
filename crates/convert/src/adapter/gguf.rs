//! llama.cpp's adapter files.
//!
//! The update of the tensor `NAME` is `alpha / rank * NAME.lora_b · NAME.lora_a`, where an `alpha` of zero stands for
//! the rank. The factors are laid out as in [`LowRank`].

use std::collections::BTreeMap;
use std::path::Path;

use packwise_arch::{Adapter, Description, LowRank, Target};
use packwise_gguf::{FormatError, Gguf, Metadata, Tensor, TensorInfo, TensorType, Value, Writer};

use super::{checked, no_target, unpaired, unused, wrong_model};
use crate::{Error, Result, floats};

const SUFFIXES: [&str; 2] = [".lora_a", ".lora_b"];
const ALPHA: &str = "adapter.lora.alpha";
/// The last two are informational.
const KNOWN_KEYS: [&str; 4] = ["adapter.type", ALPHA, "adapter.lora.task_name", "adapter.lora.prompt_prefix"];
/// Settings that tell apart models whose matrices have the same shapes. An adapter need not have them.
const BASE_KEYS: [&str; 2] = ["block_count", "attention.head_count"];

pub(super) fn read(file: &Gguf, description: &Description) -> Result<Adapter> {
    check_metadata(file.metadata(), description)?;
    let alpha: f32 = file.metadata().optional(ALPHA).map_err(FormatError::from)?.unwrap_or(0.0);
    let (targets, mut updates) = (description.targets(), BTreeMap::new());
    for tensor in file.tensors() {
        let name = SUFFIXES.iter().find_map(|suffix| tensor.name().strip_suffix(suffix));
        let name = name.ok_or_else(|| unused(tensor.name()))?;
        if updates.contains_key(name) {
            continue;
        }
        let target = targets.iter().find(|target| target.link.tensor == name).ok_or_else(|| no_target(name))?;
        let [Some(a), Some(b)] = SUFFIXES.map(|suffix| file.tensor(&format!("{name}{suffix}"))) else {
            return Err(unpaired(name));
        };
        let rank = b.row_len();
        [a, b].into_iter().zip(dims(target, rank.max(1))).try_for_each(|(factor, dims)| check_dims(factor, &dims))?;
        let scale = if alpha == 0.0 { 1.0 } else { alpha / rank as f32 };
        let b = floats(b)?.into_iter().map(|value| value * scale).collect();
        updates.insert(name.to_owned(), LowRank { rank, a: floats(a)?, b });
    }
    checked(Adapter::new(description, updates))
}

fn check_metadata(metadata: &Metadata, description: &Description) -> Result<()> {
    let text = |key| metadata.optional::<&str>(key).unwrap_or(None).unwrap_or("not given");
    if text("general.type") != "adapter" {
        return Err(Error::Adapter("is a GGUF file, but its general.type is not \"adapter\"; is it a model?".into()));
    }
    if text("adapter.type") != "lora" {
        return Err(Error::Adapter(format!("is not a LoRA adapter: its adapter.type is {}", text("adapter.type"))));
    }
    let (theirs, ours) = (text("general.architecture"), description.architecture());
    if theirs != ours {
        return Err(wrong_model(format!("its architecture is {theirs}, and this model's is {ours}")));
    }
    for (key, ours) in base_keys(description) {
        if let Some(theirs) = metadata.get(&key).filter(|theirs| theirs.as_integer() != ours.as_integer()) {
            return Err(wrong_model(format!("its {key} is {theirs}, and this model's is {ours}")));
        }
    }
    let is_unknown = |key: &str| key.starts_with("adapter.") && !KNOWN_KEYS.contains(&key);
    match metadata.iter().find(|(key, value)| is_unknown(key) && **value != Value::Bool(false)) {
        Some((key, _)) => Err(Error::Adapter(format!("sets {key}, which packwise does not implement"))),
        None => Ok(()),
    }
}

fn base_keys(description: &Description) -> impl Iterator<Item = (String, Value)> {
    let keys = BASE_KEYS.into_iter().map(|key| format!("{}.{key}", description.architecture()));
    keys.filter_map(|key| description.metadata().get(&key).cloned().map(|value| (key, value)))
}

/// The dimensions of the two factors, in GGUF's order.
fn dims(target: &Target, rank: usize) -> [Vec<usize>; 2] {
    let a = if target.is_table { [rank, target.inputs] } else { [target.inputs, rank] };
    [a, [rank, target.outputs]].map(|dims| dims.into_iter().chain(Some(target.count).filter(|&n| n > 1)).collect())
}

fn check_dims(factor: &Tensor, expected: &[usize]) -> Result<()> {
    let axes = |dims: &[usize]| std::array::from_fn::<_, 4, _>(|axis| dims.get(axis).copied().unwrap_or(1));
    if axes(factor.dims()) == axes(expected) {
        return Ok(());
    }
    let (name, found) = (factor.name(), factor.dims());
    Err(wrong_model(format!("its {name} has the dimensions {found:?}, and this model calls for {expected:?}")))
}

/// Writes an adapter in F32. An update that llama.cpp would not apply correctly is refused.
pub fn write_adapter(adapter: &Adapter, description: &Description, path: &Path) -> Result<()> {
    // The file has one alpha for all ranks, so each `b` is rescaled to compensate.
    let alpha = adapter.updates().values().map(|update| update.rank).max().unwrap_or(1) as f32;
    let (mut infos, mut factors) = (Vec::new(), Vec::new());
    for target in description.targets() {
        let Some(LowRank { rank, a, b }) = adapter.updates().get(&target.link.tensor) else { continue };
        check_llama_cpp_can_apply(&target, description)?;
        for (suffix, dims) in SUFFIXES.into_iter().zip(dims(&target, *rank)) {
            infos.push(TensorInfo::new(target.link.tensor.clone() + suffix, TensorType::F32, &dims)?);
        }
        factors.extend([(a, 1.0), (b, *rank as f32 / alpha)]);
    }
    let mut metadata = Metadata::new();
    metadata.set("general.architecture", description.architecture());
    metadata.set("general.type", "adapter");
    metadata.set("adapter.type", "lora");
    metadata.set(ALPHA, alpha);
    metadata.extend(base_keys(description));
    let mut writer = Writer::create(path, &metadata, &infos)?;
    for (values, scale) in factors {
        writer.write(bytemuck::cast_slice(&values.iter().map(|value| value * scale).collect::<Vec<_>>()))?;
    }
    Ok(writer.finish().map(drop)?)
}

fn check_llama_cpp_can_apply(target: &Target, description: &Description) -> Result<()> {
    let obstacle = match &*target.link.tensor {
        "token_embd.weight" | "output.weight" if description.tied_head().is_some() => {
            "this model's head and table of tokens are one tensor"
        }
        "token_embd.weight" => return Ok(()),
        _ if target.is_table => "the format has updates for no table but that of tokens",
        "per_layer_model_proj.weight" => "llama.cpp would leave it out",
        _ => return Ok(()),
    };
    Err(Error::Adapter(format!(
        "adds to {}, which an adapter GGUF cannot do, because {obstacle}; save a merged model, or call \
         save_pretrained and give that folder to --lora",
        target.link.parameter
    )))
}
