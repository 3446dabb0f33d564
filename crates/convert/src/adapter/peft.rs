//! Adapters in peft's layout, from a folder or from a model that is being trained.

use std::collections::BTreeMap;
use std::path::Path;

use packwise_arch::{Adapter, Description, Link, LowRank, Target};
use packwise_gguf::Gguf;
use safetensors::Dtype;
use serde_json::Value as Json;

use super::peft_config::{self, PeftConfig};
use super::{checked, no_target, unpaired, unused, wrong_model};
use crate::checkpoint::read_json;
use crate::checkpoint::shards::{self, SafeTensor};
use crate::{Error, Result, floats};

pub(super) const CONFIG: &str = "adapter_config.json";
pub(super) const WEIGHTS: &str = "adapter_model.safetensors";
/// Each time that peft wraps a module, the module moves down to this name.
const WRAPPED: &str = ".base_layer";
const FACTORS: [(&str, usize); 4] =
    [(".lora_A.weight", 0), (".lora_B.weight", 1), (".lora_embedding_A", 0), (".lora_embedding_B", 1)];

/// One parameter's update as peft holds it: `b · a`. For a stack, the matrices' ranks lie side by side.
pub struct PeftLayer {
    pub parameter: String,
    /// `[count * rank, inputs]`, and the values.
    pub a: ([usize; 2], Vec<f32>),
    /// `[outputs, rank * count]`, and the values.
    pub b: ([usize; 2], Vec<f32>),
}

/// Converts layers, whose scales are already folded into `b`, to GGUF's names and layouts. `configs` are their
/// adapters' configs.
pub fn adapter_from_peft(description: &Description, configs: &[Json], layers: &[PeftLayer]) -> Result<Adapter> {
    configs.iter().try_for_each(peft_config::check)?;
    let mut builder = AdapterBuilder::new(description);
    layers.iter().try_for_each(|layer| builder.add(layer, |_| 1.0))?;
    checked(builder.finish())
}

pub(super) fn read(folder: &Path, base: &Gguf, description: &Description) -> Result<Adapter> {
    let lacks = |what: String| Error::Adapter(format!("is a folder without {what}"));
    let config = read_json(&folder.join(CONFIG))?;
    let config = PeftConfig::new(&config.ok_or_else(|| lacks(format!("{CONFIG}; name a GGUF file by its own path")))?)?;
    if !folder.join(WEIGHTS).exists() {
        return Err(lacks(format!("{WEIGHTS}; if it has a .bin file, load that in peft and call save_pretrained")));
    }
    let stored = shards::read_files(folder, [WEIGHTS.to_owned()])?;
    let mut builder = AdapterBuilder::new(description);
    let mut modules = BTreeMap::<&str, [Option<&SafeTensor>; 2]>::new();
    for (name, tensor) in &stored {
        let name = name.strip_prefix("base_model.model.").unwrap_or(name);
        // An adapter of a multimodal class may adapt both the language model and a tower, and each takes its own part.
        if description.ignores(name) {
            continue;
        }
        match FACTORS.iter().find_map(|&(suffix, which)| Some((name.strip_suffix(suffix)?, which))) {
            Some((module, which)) => modules.entry(module).or_default()[which] = Some(tensor),
            None => check_copy(tensor, builder.embedding(name).ok_or_else(|| unused(name))?, base)?,
        }
    }
    for (module, factors) in modules {
        let [Some(a), Some(b)] = factors else { return Err(unpaired(module)) };
        let (parameter, known_as) = match builder.wrapped_parameter(module, &config) {
            Some(parameter) => (parameter.clone(), parameter),
            None => (format!("{module}.weight"), module.to_owned()),
        };
        let layer = PeftLayer { parameter, a: matrix(a)?, b: matrix(b)? };
        builder.add(&layer, |rank| config.scale(&known_as, rank))?;
    }
    Ok(builder.finish())
}

fn matrix(tensor: &SafeTensor) -> Result<([usize; 2], Vec<f32>)> {
    let [rows, columns] = tensor.shape[..] else { return Err(unused(&tensor.name)) };
    Ok(([rows, columns], floats(&tensor.part(0, [columns, rows])?)?))
}

/// peft saves the base's embeddings beside an adapter that adds to them. They can be ignored if each row equals the
/// base file's, up to quantization error.
fn check_copy(copy: &SafeTensor, link: &Link, base: &Gguf) -> Result<()> {
    let own = link.stored(base);
    let differs =
        || wrong_model(format!("its {} is not this model's; if it was trained, merge the adapter", copy.name));
    if copy.dtype == Dtype::U8 {
        // These are a packed model's blocks, which training cannot change.
        return if copy.shape.first() == Some(&own.rows()) { Ok(()) } else { Err(differs()) };
    }
    if copy.shape != [own.rows(), own.row_len()] {
        return Err(differs());
    }
    let bits = 8.0 * own.row_bytes() as f32 / own.row_len() as f32;
    let tolerance = (8.0 * (-bits).exp2()).clamp(0.01, 0.7);
    for row in 0..own.rows() {
        let (theirs, mut ours) =
            (floats(&copy.part(row, [own.row_len(), 1])?)?, floats(&own.slice_rows(row..row + 1))?);
        link.storage.decode(&mut ours, 0);
        let error: f32 = theirs.iter().zip(&ours).map(|(x, y)| (x - y) * (x - y)).sum();
        // The scales of blocks are float16, so tiny rows are rounded to nothing.
        let size: f32 = theirs.iter().map(|x| x * x + 1e-6).sum();
        if error > tolerance * tolerance * size {
            return Err(differs());
        }
    }
    copy.release();
    Ok(())
}

/// Updates as they are collected: for each tensor, one of the whole stack or one for each of some experts.
struct AdapterBuilder<'a> {
    description: &'a Description,
    targets: Vec<Target>,
    updates: BTreeMap<usize, BTreeMap<Option<usize>, LowRank>>,
}

impl<'a> AdapterBuilder<'a> {
    fn new(description: &'a Description) -> Self {
        Self { description, targets: description.targets(), updates: BTreeMap::new() }
    }

    /// The link of the token embedding or of the LM head, if this is the name of one. A tied head has the embedding's.
    fn embedding(&self, name: &str) -> Option<&Link> {
        let parameter = self.description.linked_name(&name.replace(WRAPPED, ""));
        let target = self.targets.iter().find(|target| target.link.parameter == parameter)?;
        let link_of = |tensor: &str| self.description.links().iter().find(|link| link.tensor == tensor);
        match &*target.link.tensor {
            tensor @ ("token_embd.weight" | "output.weight") => link_of(tensor).or(link_of("token_embd.weight")),
            _ => None,
        }
    }

    /// With `target_parameters`, a module is wrapped once for each of its parameters in turn, and only the depth of
    /// a wrapper says which is its own.
    fn wrapped_parameter(&self, wrapper: &str, config: &PeftConfig) -> Option<String> {
        let module = wrapper.trim_end_matches(WRAPPED);
        let prefix = self.description.linked_name(&format!("{module}."));
        let own = self.targets.iter().filter_map(|target| target.link.parameter.strip_prefix(&prefix));
        let mut parameters: Vec<String> = own.map(|name| format!("{module}.{name}")).collect();
        parameters.dedup();
        parameters.retain(|name| config.targets_parameter(name));
        parameters.into_iter().nth_back((wrapper.len() - module.len()) / WRAPPED.len())
    }

    fn add(&mut self, layer: &PeftLayer, scale: impl Fn(usize) -> f32) -> Result<()> {
        let (parameter, mut is_used) = (self.description.linked_name(&layer.parameter), false);
        for (index, target) in self.targets.iter().enumerate() {
            let expert = target.link.expert_in(&parameter);
            let update = match expert {
                Some(_) => factors(layer, [1, target.outputs, target.inputs], false, &scale)?,
                None if target.link.parameter == parameter => {
                    let shape = [target.count, target.parameter_outputs(), target.inputs];
                    target.pick(factors(layer, shape, target.is_table, &scale)?)
                }
                None => continue,
            };
            let parts = self.updates.entry(index).or_default();
            if parts.insert(expert, update).is_some() || parts.len() > 1 && parts.contains_key(&None) {
                return Err(Error::Adapter(format!("adds to {} twice", target.link.parameter)));
            }
            is_used = true;
        }
        if is_used { Ok(()) } else { Err(no_target(&layer.parameter)) }
    }

    fn finish(self) -> Adapter {
        let whole = |(index, mut parts): (usize, BTreeMap<_, _>)| {
            let target = &self.targets[index];
            (target.link.usual_name().to_owned(), parts.remove(&None).unwrap_or_else(|| stacked(target, &parts)))
        };
        Adapter::new(self.description, self.updates.into_iter().map(whole).collect())
    }
}

/// A layer's update of a parameter that is `count` matrices of `outputs` by `inputs`.
fn factors(
    layer: &PeftLayer,
    [count, outputs, inputs]: [usize; 3],
    is_table: bool,
    scale: impl Fn(usize) -> f32,
) -> Result<LowRank> {
    let ((a_shape, a), (b_shape, b)) = (&layer.a, &layer.b);
    let rank = (a_shape[0] / count).max(1);
    let (found, expected) = ([*a_shape, *b_shape], [[count * rank, inputs], [outputs, rank * count]]);
    if found != expected {
        let name = &layer.parameter;
        return Err(wrong_model(format!(
            "its matrices for {name} are {found:?}, and this model calls for {expected:?}"
        )));
    }
    let scale = scale(rank);
    let b = transposed(b, count).into_iter().map(|value| value * scale).collect();
    Ok(LowRank { rank, a: if is_table { transposed(a, inputs) } else { a.clone() }, b })
}

fn transposed(values: &[f32], columns: usize) -> Vec<f32> {
    (0..columns).flat_map(|column| values[column..].iter().step_by(columns)).copied().collect()
}

/// Joins single experts' updates. Zeros stand for the other experts, and fill up the lower ranks.
fn stacked(target: &Target, experts: &BTreeMap<Option<usize>, LowRank>) -> LowRank {
    let Target { count, outputs, inputs, .. } = *target;
    let rank = experts.values().map(|update| update.rank).max().unwrap_or(1);
    let (mut a, mut b) = (vec![0.0; count * rank * inputs], vec![0.0; count * outputs * rank]);
    for (expert, update) in (0..count).filter_map(|expert| Some((expert, experts.get(&Some(expert))?))) {
        a[expert * rank * inputs..][..update.a.len()].copy_from_slice(&update.a);
        for (row, values) in b[expert * outputs * rank..].chunks_mut(rank).zip(update.b.chunks(update.rank)) {
            row[..update.rank].copy_from_slice(values);
        }
    }
    LowRank { rank, a, b }
}
