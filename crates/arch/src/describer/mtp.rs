//! The block for multi-token prediction (MTP), described as a model of one layer.

use super::{Describer, Source};
use crate::blueprint::{Embedding, Layer, MtpInput};
use crate::{Blueprint, Result, Role, Transform};

/// The prefix of the block's parameters in a checkpoint.
pub(crate) const PARAMETERS: &str = "mtp.";

impl Describer<'_> {
    /// Whether the caller asked for the MTP block, and the source has one.
    pub fn describes_mtp(&self) -> bool {
        self.wants_mtp
            && match self.source {
                Source::Gguf(_) => self.file_has(&format!("blk.{}.nextn.eh_proj.weight", self.layers)),
                Source::Checkpoint(checkpoint) => checkpoint.tensors.contains_key(&format!("{PARAMETERS}fc.weight")),
            }
    }

    /// The block shares the model's embedding, final norm and head, unless a file gives it its own.
    pub fn mtp(&mut self, mut embedding: Embedding, layer: impl FnOnce(&mut Self) -> Layer) -> Result<Blueprint> {
        let (block, table) = (format!("blk.{}.", self.layers), [self.vocabulary, self.hidden]);
        self.scope = (block.clone(), format!("{PARAMETERS}layers.0."));
        let layer = layer(self);

        self.scope = (format!("{block}nextn."), PARAMETERS.into());
        embedding.mtp_input = Some(MtpInput {
            embedding_norm: self.norm("enorm", "pre_fc_norm_embedding"),
            hidden_norm: self.norm("hnorm", "pre_fc_norm_hidden"),
            projection: self.linear("eh_proj", "fc", [self.hidden, 2 * self.hidden], false),
        });
        if self.file_has("embed_tokens.weight") {
            embedding.tokens = self.weight("embed_tokens", "embed_tokens", &table, Role::Table, Transform::NONE);
        }
        let head = self.file_has("shared_head_head.weight");
        let head = head.then(|| self.linear("shared_head_head", "lm_head", table, false));
        let norm = !self.reads_gguf() || self.file_has("shared_head_norm.weight");
        let norm = norm.then(|| self.norm("shared_head_norm", "norm"));

        self.scope = Default::default();
        let norm = norm.unwrap_or_else(|| self.norm("output_norm", "model.norm"));
        let blueprint = self.decoder(embedding, vec![layer], norm)?;
        Ok(Blueprint { head: head.or(blueprint.head), ..blueprint })
    }
}
