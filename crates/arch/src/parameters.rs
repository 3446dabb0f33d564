//! Describes a transformers model in memory, which has a config and named parameters but perhaps no file.

use packwise_gguf::Metadata;
use serde_json::Value as Json;

use crate::blueprint::{Body, TensorId};
use crate::checkpoint::{self, Checkpoint};
use crate::describer::{Describer, Source, mtp};
use crate::{Description, Result};

impl Description {
    /// Describes the model that a transformers config stands for, with no tensors to check it against.
    pub fn from_config(config: &Json) -> Result<Self> {
        let (family, checkpoint) = Checkpoint::new(config, [])?;
        Describer::run(family, checkpoint.class, Source::Checkpoint(&checkpoint))
    }

    /// Describes the layers of a transformers model, to be computed from its own parameters.
    ///
    /// Heads are in transformers' order and not in GGUF's. The model makes its own masks and RoPE angles, so settings
    /// that only affect those are accepted even where GGUF cannot hold them, and the windows and frequencies of the
    /// result must not be used.
    pub fn of_live_model(config: &Json) -> Result<Self> {
        let mut config = config.clone();
        if let Some(kind) = config.pointer_mut("/rope_parameters/rope_type")
            && !matches!(kind.as_str(), Some("proportional" | "yarn"))
        {
            *kind = "default".into();
        }
        if let Some(settings) = config.as_object_mut()
            && settings.remove("use_sliding_window") == Some(Json::Bool(true))
        {
            settings.remove("layer_types");
        }

        let (family, mut checkpoint) = Checkpoint::new(&config, [])?;
        checkpoint.is_live = true;
        let mut description = Describer::run(family, checkpoint.class, Source::Checkpoint(&checkpoint))?;
        let Self { blueprint, links, .. } = &mut description;
        for block in blueprint.layers.iter_mut().flat_map(|layer| &mut layer.blocks) {
            block.body.visit_mut(&mut |body| match body {
                Body::DeltaNet(net) => net.tiled = false,
                // Pairs that the converter interleaves are half a head apart in transformers.
                Body::Attention(attention) if links[attention.query.weight.0].transform.rows.is_some() => {
                    attention.rope.iter().for_each(|&rope| blueprint.ropes[rope].interleaved = false);
                }
                _ => {}
            });
        }
        Ok(description)
    }

    /// The transformers `model_type` of the text model.
    pub fn model_type(&self) -> &'static str {
        self.class.model_type
    }

    /// The prefix that links give the base model's parameters.
    pub fn base_model_prefix(&self) -> &'static str {
        if self.class.has_head { self.class.body } else { "" }
    }

    /// Whether the `forward` of a module, named within its layer, returns more than the module's result. This leaves
    /// out attention, which always does.
    pub fn returns_tuple(&self, module: &str) -> bool {
        self.class.returns_tuple.contains(&module)
    }

    /// Whether the class gives its layers their RoPE angles as one complex tensor.
    pub fn has_complex_angles(&self) -> bool {
        self.class.has_complex_angles
    }

    /// The same model with a tensor of its own for its head.
    pub fn untied(mut self) -> Self {
        if let (Some(link), Some(head)) = (self.tied_head(), &mut self.blueprint.head) {
            head.weight = TensorId(self.links.len());
            self.links.push(link);
            self.config.insert("tie_word_embeddings".into(), false.into());
        }
        self
    }

    /// `general.architecture` and the architecture's own keys, as a converted file has them.
    pub fn metadata(&self) -> &Metadata {
        &self.metadata
    }

    /// The vectors that are settings to transformers and tensors to GGUF, with their names.
    pub fn generated(&self) -> &[(String, Vec<f32>)] {
        &self.generated
    }

    /// The name that links use for a parameter or module of the base model, the causal LM or the multimodal class.
    pub fn linked_name(&self, name: &str) -> String {
        checkpoint::canonical_name(name, self.class)
    }

    /// Whether a model may hold a parameter of this name although the text model, or the tower, does not use it.
    pub fn ignores(&self, name: &str) -> bool {
        let is_elsewhere =
            if self.tower().is_some() { !checkpoint::is_vision(name) } else { checkpoint::is_ignored(name) };
        is_elsewhere || self.unlinked().any(|prefix| self.linked_name(name).starts_with(prefix))
    }

    /// Prefixes of the parameters that have no link.
    pub(crate) fn unlinked(&self) -> impl Iterator<Item = &str> {
        let constants = self.constants.iter().map(|constant| &constant.parameter);
        self.ignored.iter().chain(constants).map(String::as_str).chain([mtp::PARAMETERS])
    }
}
