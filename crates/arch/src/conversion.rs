//! What to write to turn a checkpoint into a GGUF file.

use std::collections::HashSet;

use packwise_gguf::Metadata;
use serde_json::Value as Json;

use crate::checkpoint::Checkpoint;
use crate::describer::{Describer, Source};
use crate::description::check_shape;
use crate::families::Family;
use crate::{Description, Error, Link, Order, Result, Role, Transform};

/// Where a sentence-transformers model has a Pooling module, add its settings to the config under this name.
pub const POOLING_SETTINGS: &str = "sentence_transformers_pooling";

/// Given a tensor's name, the shape that it has and the shape that it should have.
type ShapeCheck = fn(&str, &[usize], &[usize]) -> Result<()>;

/// The model's part of a GGUF file: all but the tokenizer and the choice of types.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Conversion {
    pub description: Description,
    /// `general.architecture` and the architecture's own keys.
    pub metadata: Metadata,
    pub recipes: Vec<Recipe>,
    /// F32 vectors to write as well, such as `rope_freqs.weight`, with their names.
    pub generated: Vec<(String, Vec<f32>)>,
}

/// How to make one GGUF tensor: [`apply`](Self::apply) to each source in turn, and join the results.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Recipe {
    /// The tensor's name, shape and role.
    pub link: Link,
    /// Names in the checkpoint: one, one for each expert, or one for each shard of a table's rows.
    pub sources: Vec<String>,
    stacked: bool,
}

impl Recipe {
    /// Turns one source's values into its share of the tensor's.
    pub fn apply(&self, source: Vec<f32>) -> Vec<f32> {
        if self.stacked { source } else { self.link.apply(source) }
    }

    /// Whether the sources are consecutive rows of one matrix.
    pub fn is_sharded(&self) -> bool {
        self.stacked && self.link.shape.len() == 2
    }

    /// Whether [`apply`](Self::apply) changes nothing, so that a source can be streamed or copied as it is.
    pub fn is_copy(&self) -> bool {
        self.stacked || self.link.transform == Transform::NONE
    }
}

impl Conversion {
    /// Plans a conversion from `config.json` and the name and shape of every tensor in the checkpoint.
    pub fn new<'a>(config: &Json, tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Result<Self> {
        Self::plan(Checkpoint::new(config, tensors)?, check_shape)
    }

    /// Refuses what [`new`](Self::new) would, as far as the tensors' names alone show.
    pub fn check_names<'a>(config: &Json, names: impl IntoIterator<Item = &'a str>) -> Result<()> {
        let checkpoint = Checkpoint::new(config, names.into_iter().map(|name| (name, &[][..])))?;
        Self::plan(checkpoint, |_, _, _| Ok(())).map(drop)
    }

    fn plan((family, checkpoint): (&'static Family, Checkpoint), check: ShapeCheck) -> Result<Self> {
        let description = Describer::run(family, checkpoint.class, Source::Checkpoint(&checkpoint))?;
        let mut conversion = Self::of(description, &checkpoint, check)?;
        conversion.add_mtp(family, &checkpoint)?;
        Ok(conversion)
    }

    pub(crate) fn of(description: Description, checkpoint: &Checkpoint, check: ShapeCheck) -> Result<Self> {
        let recipes =
            description.links.iter().map(|link| recipe(link, checkpoint, check)).collect::<Result<Vec<_>>>()?;

        let used: HashSet<&str> = recipes.iter().flat_map(|recipe| &recipe.sources).map(String::as_str).collect();
        let ignored = |name: &str| description.unlinked().any(|prefix| name.starts_with(prefix));
        let unused = checkpoint.tensors.iter().filter(|(name, (on_disk, _))| !used.contains(on_disk) && !ignored(name));
        let unused: Vec<&str> = unused.map(|(_, &(on_disk, _))| on_disk).collect();
        if !unused.is_empty() {
            return Err(Error::unused(unused));
        }
        let (metadata, generated) = (description.metadata.clone(), description.generated.clone());
        Ok(Self { description, metadata, recipes, generated })
    }

    /// Keeps the MTP block, which a file counts as one more layer. The model's results do not depend on it, so
    /// a block that is not whole is left out.
    fn add_mtp(&mut self, family: &'static Family, checkpoint: &Checkpoint) -> Result<()> {
        let source = Source::Checkpoint(checkpoint);
        let Some(block) = Describer::run_mtp(family, checkpoint.class, source)? else { return Ok(()) };
        let own = block.links.iter().filter(|link| link.tensor.starts_with("blk."));
        let recipes = own.map(|link| recipe(link, checkpoint, check_shape)).collect::<Result<Vec<_>>>();
        let Ok(recipes) = recipes else { return Ok(()) };
        self.recipes.extend(recipes);

        let (key, layers) = (|name| format!("{}.{name}", block.architecture), &self.description.blueprint.layers);
        self.metadata.set(key("block_count"), layers.len() as u32 + 1);
        self.metadata.set(key("nextn_predict_layers"), 1_u32);
        if self.metadata.get(&key("attention.recurrent_layers")).is_some() {
            let recurrent = layers.iter().map(|layer| layer.attention().is_none());
            self.metadata.set(key("attention.recurrent_layers"), recurrent.chain([false]).collect::<Vec<_>>());
        }
        Ok(())
    }
}

fn recipe(link: &Link, checkpoint: &Checkpoint, check: ShapeCheck) -> Result<Recipe> {
    let source = |name: &str, expected: &[usize]| {
        let (on_disk, shape) = checkpoint.tensors.get(name).ok_or_else(|| Error::MissingTensor(name.into()))?;
        check(on_disk, shape, expected).map(|()| (*on_disk).to_owned())
    };
    if let Some((experts, names)) = per_expert_names(link)
        && let Some(name) = names.iter().find(|name| checkpoint.tensors.contains_key(&format!("{experts}.0.{name}")))
    {
        let sources = (0..link.shape[0]).map(|expert| source(&format!("{experts}.{expert}.{name}"), &link.shape[1..]));
        return Ok(Recipe { link: link.clone(), sources: sources.collect::<Result<_>>()?, stacked: true });
    }
    let shard = |index| checkpoint.tensors.get(&link.parameter.replace(".weight", &format!(".shard_{index}.weight")));
    if link.role == Role::Table && shard(0).is_some() {
        let (mut sources, mut rows) = (Vec::new(), 0);
        for (on_disk, shape) in (0..).map_while(shard) {
            let height = shape.first().copied().unwrap_or(0);
            check(on_disk, shape, &[height, link.shape[1]])?;
            sources.push((*on_disk).to_owned());
            rows += height;
        }
        check(&link.parameter, &[rows, link.shape[1]], &link.shape)?;
        return Ok(Recipe { link: link.clone(), sources, stacked: true });
    }
    Ok(Recipe { link: link.clone(), sources: vec![source(&link.parameter, &link.parameter_shape)?], stacked: false })
}

impl Link {
    /// Which matrix of this stack a parameter is, if that is one expert's by itself.
    pub fn expert_in(&self, parameter: &str) -> Option<usize> {
        let (experts, names) = per_expert_names(self)?;
        let (expert, name) = parameter.strip_prefix(experts)?.strip_prefix('.')?.split_once('.')?;
        expert.parse().ok().filter(|&expert| expert < self.shape[0] && names.contains(&name))
    }
}

/// A loaded model stacks its experts, but most checkpoints store each by itself, under one of these names.
fn per_expert_names(link: &Link) -> Option<(&str, [&'static str; 2])> {
    let (experts, name) = link.parameter.rsplit_once('.').filter(|_| link.shape.len() == 3)?;
    let names = match (name, link.transform.rows) {
        _ if link.transform.transposed => return None,
        ("gate_up_proj", Some(Order::Half { second: false, .. })) => ["gate_proj.weight", "w1.weight"],
        ("gate_up_proj", Some(Order::Half { second: true, .. })) => ["up_proj.weight", "w3.weight"],
        ("up_proj", None) => ["up_proj.weight"; 2],
        ("down_proj", None) => ["down_proj.weight", "w2.weight"],
        _ => return None,
    };
    Some((experts, names))
}
