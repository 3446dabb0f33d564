//! A model as all its readers see it, and the checks that a GGUF file is that model.

use std::collections::HashSet;

use packwise_gguf::{Gguf, Metadata, Tensor, TensorType};
use serde::Serialize;
use serde_json::{Map, Value as Json, json};

use crate::blueprint::{Body, Layer, TensorId};
use crate::describer::{Describer, Source};
use crate::families::{self, Class};
use crate::{Blueprint, Error, Link, Result, ollama, storage};

/// Prefixes of tensors that the text model does not use: bundled vision and audio towers, and an MTP block.
const IGNORED_PREFIXES: &[&str] = &["v.", "a.", "mm.", "mtp.", "model.vision_tower."];

/// One model, under both its GGUF names and its transformers names.
#[derive(Clone, Debug)]
pub struct Description {
    pub(crate) architecture: &'static str,
    pub(crate) class: &'static Class,
    pub(crate) blueprint: Blueprint,
    pub(crate) links: Vec<Link>,
    pub(crate) config: Map<String, Json>,
    pub(crate) metadata: Metadata,
    /// Vectors that are settings to transformers and tensors to GGUF.
    pub(crate) generated: Vec<(String, Vec<f32>)>,
    pub(crate) constants: Vec<Constant>,
    /// Names, or prefixes of names, of tensors that the source may hold and the result does not depend on.
    pub(crate) ignored: Vec<String>,
    pub(crate) adapter: crate::adapter::AttachedLora,
}

/// Integers that are a key to GGUF and a buffer to transformers.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Constant {
    pub key: String,
    pub parameter: String,
    pub values: Vec<u64>,
}

impl Description {
    /// Describes a file, and checks that it holds the tensors its settings call for and no others.
    pub fn from_gguf(file: &Gguf) -> Result<Self> {
        let family = families::by_architecture(architecture(file)?)?;
        let mut description = Describer::run(family, &family.classes[0], Source::Gguf(file))?;
        let companions = storage::locate(&mut description, file)?;
        description.refuse_other_tensors(file, &companions)?;
        description.check_expert_tables(file)?;
        for (name, key) in [("bos_token_id", "bos"), ("eos_token_id", "eos"), ("pad_token_id", "padding")] {
            let id = file.metadata().optional::<usize>(&format!("tokenizer.ggml.{key}_token_id")).unwrap_or(None);
            description.config.entry(name).or_insert(id.filter(|&id| id < description.blueprint.vocabulary).into());
        }
        Ok(description)
    }

    /// Describes the file's block for multi-token prediction (MTP), if it has one, as a model of its own.
    pub fn mtp(file: &Gguf) -> Result<Option<Self>> {
        let family = families::by_architecture(architecture(file)?)?;
        let mut description = Describer::run_mtp(family, &family.classes[0], Source::Gguf(file))?;
        if let Some(description) = &mut description {
            storage::locate(description, file)?;
        }
        Ok(description)
    }

    /// The value of `general.architecture`.
    pub fn architecture(&self) -> &'static str {
        self.architecture
    }

    pub fn blueprint(&self) -> &Blueprint {
        &self.blueprint
    }

    /// Every tensor that the model computes with.
    pub fn links(&self) -> &[Link] {
        &self.links
    }

    pub fn constants(&self) -> &[Constant] {
        &self.constants
    }

    /// Whether an operation reads a tensor as it is, so that it takes no adapter and cannot be folded.
    pub(crate) fn is_read_directly(&self, tensor: TensorId) -> bool {
        let is_table = |body: &Body| matches!(body, Body::NgramEmbedding(ngrams) if ngrams.table.rows == tensor);
        self.is_per_head(tensor) || self.blueprint.layers.iter().flat_map(Layer::bodies).any(is_table)
    }

    /// Whether a tensor has a matrix for each head.
    pub fn is_per_head(&self, tensor: TensorId) -> bool {
        self.blueprint.layers.iter().flat_map(Layer::bodies).any(|body| match body {
            Body::LatentAttention(attention) => {
                [attention.query_to_latent.weight, attention.latent_to_value.weight].contains(&tensor)
            }
            Body::CompressedAttention(attention) => attention.output_down.weight == tensor,
            _ => false,
        })
    }

    /// What the transformers loader needs: `architecture`, the model's `class`, its `config`, the `links` and the
    /// `constants`.
    ///
    /// A tied head has no link of its own; the config then has `tie_word_embeddings`.
    pub fn for_transformers(&self) -> Json {
        let mut config = self.config.clone();
        config.insert("model_type".into(), self.class.model_type.into());
        config.entry("architectures").or_insert(json!([self.class.name]));
        json!({
            "architecture": self.architecture, "class": self.class.name, "config": config, "links": self.links,
            "constants": self.constants,
        })
    }

    fn check_expert_tables(&self, file: &Gguf) -> Result<()> {
        for experts in self.blueprint.layers.iter().filter_map(Layer::experts) {
            let Some(table) = experts.routing.by_token.map(|id| self.links[id.0].stored(file)) else { continue };
            let is_expert = |&bytes| (u32::from_le_bytes(bytes) as usize) < experts.count;
            if table.kind() != TensorType::I32 || !table.data().as_chunks().0.iter().all(is_expert) {
                let problem = format!("must hold I32 indices of the {} experts", experts.count);
                return Err(Error::BadTensor { name: table.name().into(), problem });
            }
        }
        Ok(())
    }

    fn refuse_other_tensors(&self, file: &Gguf, companions: &[String]) -> Result<()> {
        let linked = self.links.iter().map(|link| &link.tensor).chain(companions);
        let used: HashSet<&str> = linked.chain(self.generated.iter().map(|(name, _)| name)).map(|n| &n[..]).collect();
        let ignored = || IGNORED_PREFIXES.iter().copied().chain(self.ignored.iter().map(String::as_str));
        let names = file.tensors().iter().map(|tensor| tensor.name());
        let unused: Vec<&str> =
            names.filter(|name| !used.contains(name) && !ignored().any(|prefix| name.starts_with(prefix))).collect();
        if unused.is_empty() { Ok(()) } else { Err(Error::unused(unused)) }
    }
}

fn architecture(file: &Gguf) -> Result<&str> {
    let text = |key| file.metadata().optional::<&str>(key).unwrap_or(None);
    match (text("general.architecture"), text("general.type")) {
        _ if crate::is_projector(file) => Err(Error::Projector),
        (_, Some("adapter")) => Err(Error::NotAModel("LoRA adapter".into())),
        (_, Some("imatrix")) => Err(Error::NotAModel("table of importances (imatrix)".into())),
        (name, _) => name.map(ollama::architecture).ok_or_else(|| Error::MissingSetting("general.architecture".into())),
    }
}

/// Outermost axis first, the reverse of the file's order.
pub(crate) fn shape_of(tensor: &Tensor) -> Vec<usize> {
    tensor.dims().iter().rev().copied().collect()
}

/// Writers differ on whether they keep axes of length one, which change nothing.
pub(crate) fn check_shape(name: &str, found: &[usize], expected: &[usize]) -> Result<()> {
    if found.iter().filter(|&&length| length != 1).eq(expected.iter().filter(|&&length| length != 1)) {
        return Ok(());
    }
    Err(Error::Shape { name: name.into(), found: found.to_vec(), expected: expected.to_vec() })
}
