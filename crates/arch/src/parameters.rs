//! A description as a model in memory sees it: one that has a config and named parameters, and need have no file.

use packwise_gguf::Metadata;
use serde_json::Value as Json;

use crate::blueprint::TensorId;
use crate::checkpoint::{self, Checkpoint};
use crate::describer::{Describer, Source, mtp};
use crate::{Description, Result};

impl Description {
    /// Describes the model that a transformers config stands for, with no tensors to check it against.
    pub fn from_config(config: &Json) -> Result<Self> {
        let checkpoint = Checkpoint::new(config, [])?;
        Describer::run(checkpoint.family, checkpoint.class, Source::Checkpoint(&checkpoint))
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

    /// Whether a model may hold a parameter of this name although the text model does not use it.
    pub fn ignores(&self, name: &str) -> bool {
        let mut prefixes = self.ignored.iter().map(String::as_str).chain([mtp::PARAMETERS]);
        checkpoint::is_ignored(name) || prefixes.any(|prefix| self.linked_name(name).starts_with(prefix))
    }
}
