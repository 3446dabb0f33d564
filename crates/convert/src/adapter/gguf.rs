//! llama.cpp's adapter files.
//!
//! The update of the tensor `NAME` is `alpha / rank * NAME.lora_b · NAME.lora_a`, where an `alpha` of zero stands for
//! the rank. The factors are laid out as in [`LowRank`]. llama.cpp needs them named and fused as the base file's tensors
//! are, so they are written that way. Either layout is read for either base.

use std::collections::{BTreeMap, HashSet};
use std::path::Path;

use packwise_arch::{Adapter, Description, LowRank, Target, fused_parts};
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
    let (targets, mut updates, mut seen) = (description.targets(), BTreeMap::new(), HashSet::new());
    for tensor in file.tensors() {
        let name = SUFFIXES.iter().find_map(|suffix| tensor.name().strip_suffix(suffix));
        let name = name.ok_or_else(|| unused(tensor.name()))?;
        if !seen.insert(name) {
            continue;
        }
        let parts = targets_named(&targets, name).ok_or_else(|| no_target(name))?;
        let [Some(a), Some(b)] = SUFFIXES.map(|suffix| file.tensor(&format!("{name}{suffix}"))) else {
            return Err(unpaired(name));
        };
        let rank = b.row_len();
        [a, b].into_iter().zip(dims(&parts, rank.max(1))).try_for_each(|(factor, dims)| check_dims(factor, &dims))?;
        let scale = if alpha == 0.0 { 1.0 } else { alpha / rank as f32 };
        let (a, mut b) = (floats(a)?, floats(b)?.into_iter().map(|value| value * scale));
        for part in parts {
            let b = b.by_ref().take(part.count * part.outputs * rank).collect();
            if updates.insert(part.link.usual_name().to_owned(), LowRank { rank, a: a.clone(), b }).is_some() {
                return Err(Error::Adapter(format!("adds to {} twice", part.link.usual_name())));
            }
        }
    }
    checked(Adapter::new(description, updates))
}

/// The target of this name, or the parts that a fused tensor of this name consists of.
fn targets_named<'a>(targets: &'a [Target], name: &str) -> Option<Vec<&'a Target>> {
    let usual = |name: &str| targets.iter().find(|target| target.link.usual_name() == name);
    let renamed =
        || targets.iter().find(|target| target.link.tensor == name && target.link.storage.first_row.is_none());
    match usual(name).or_else(renamed) {
        Some(target) => Some(vec![target]),
        None => {
            fused_parts(name).iter().map(|part| usual(part)).collect::<Option<Vec<_>>>().filter(|all| !all.is_empty())
        }
    }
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

/// The dimensions of the two factors, in GGUF's order, for a tensor that consists of these parts.
fn dims(parts: &[&Target], rank: usize) -> [Vec<usize>; 2] {
    let (Target { count, inputs, is_table, .. }, outputs) = (parts[0], parts.iter().map(|part| part.outputs).sum());
    let a = if *is_table { [rank, *inputs] } else { [*inputs, rank] };
    [a, [rank, outputs]].map(|dims| dims.into_iter().chain(Some(*count).filter(|&n| n > 1)).collect())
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
    let targets = description.targets();
    let (mut infos, mut updates) = (Vec::new(), Vec::new());
    for target in targets.iter().filter(|target| target.link.storage.first_row.unwrap_or(0) == 0) {
        let mut parts: Vec<&Target> = targets.iter().filter(|part| part.link.tensor == target.link.tensor).collect();
        parts.sort_by_key(|part| part.link.storage.first_row);
        let Some(update) = joined_update(adapter, &parts) else { continue };
        check_llama_cpp_can_apply(target, description)?;
        for (suffix, dims) in SUFFIXES.into_iter().zip(dims(&parts, update.rank)) {
            infos.push(TensorInfo::new(target.link.tensor.clone() + suffix, TensorType::F32, &dims)?);
        }
        updates.push(update);
    }
    // The file has one alpha for all ranks, so each `b` is rescaled to compensate.
    let alpha = updates.iter().map(|update| update.rank).max().unwrap_or(1) as f32;
    let factors = updates.iter().flat_map(|LowRank { rank, a, b }| [(a, 1.0), (b, *rank as f32 / alpha)]);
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

/// One update for all parts of a tensor. Their ranks add up, and each part's rows of `b` are zero for the others' ranks.
fn joined_update(adapter: &Adapter, parts: &[&Target]) -> Option<LowRank> {
    let updates: Vec<_> = parts.iter().map(|part| adapter.updates().get(part.link.usual_name())).collect();
    let rank = updates.iter().flatten().map(|update| update.rank).reduce(|a, b| a + b)?;
    let (mut joined, mut first_column) = (LowRank { rank, a: Vec::new(), b: Vec::new() }, 0);
    for (part, update) in parts.iter().zip(updates) {
        let start = joined.b.len();
        joined.b.resize(start + part.count * part.outputs * rank, 0.0);
        let Some(update) = update else { continue };
        joined.a.extend(&update.a);
        for (row, values) in joined.b[start..].chunks_exact_mut(rank).zip(update.b.chunks_exact(update.rank)) {
            row[first_column..][..update.rank].copy_from_slice(values);
        }
        first_column += update.rank;
    }
    Some(joined)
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
