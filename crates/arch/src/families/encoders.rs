//! The encoders, which give embeddings or scores and no logits.

mod gemma_embedding;
mod modern_bert;
mod nomic_bert;

use serde_json::Value as Json;

use super::{Class, Family, bert};

pub(super) const FAMILIES: &[Family] =
    &[bert::FAMILY, nomic_bert::FAMILY, modern_bert::FAMILY, gemma_embedding::FAMILY];

/// The encoder that shares its `model_type` with a language model, if the config is that encoder's.
pub(crate) fn by_config(config: &Json) -> Option<(&'static Family, &'static Class)> {
    let family = &gemma_embedding::FAMILY;
    let class = &family.classes[0];
    (config["model_type"] == class.model_type && config["use_bidirectional_attention"] == true)
        .then_some((family, class))
}

impl Class {
    /// A base model. `body` is the prefix of its parameters in a model that has a head.
    pub(super) const fn encoder(
        model_type: &'static str,
        name: &'static str,
        body: &'static str,
        defaults: &'static str,
    ) -> Self {
        Self { body, has_head: false, ..Self::new(model_type, name, defaults) }
    }
}

/// The window of a token that sees half of `span` on each side.
fn centered_window(span: usize) -> usize {
    span / 2 + 1
}
