//! The block for multi-token prediction (MTP), described as a model of one layer.

use super::{Describer, MAX_LAYERS, Source};
use crate::blueprint::{Embedding, Layer, MtpInput};
use crate::{Blueprint, Result, Role, Transform};

/// The prefix of the block's parameters in a checkpoint.
pub(crate) const PARAMETERS: &str = "mtp.";

impl Describer<'_> {
    /// Says that a checkpoint numbers its MTP blocks after its layers, as DeepSeek V3's does.
    pub fn expect_mtp_after_layers(&mut self) -> Result<()> {
        self.mtp_follows_layers = true;
        self.config_alias("num_nextn_predict_layers", "num_mtp_layers");
        let blocks = self.config_value("num_nextn_predict_layers").or_value(0).within(0, MAX_LAYERS)?;
        self.ignored.extend((0..blocks).map(|block| format!("model.layers.{}.", self.layers + block)));
        Ok(())
    }

    /// In a checkpoint: the prefixes of the block's layer and of its other modules, and those modules' names.
    fn mtp_names(&self) -> (String, String, [&'static str; 4]) {
        if self.mtp_follows_layers {
            let layer = format!("model.layers.{}.", self.layers);
            return (layer.clone(), layer, ["enorm", "hnorm", "eh_proj", "shared_head.norm"]);
        }
        let modules = ["pre_fc_norm_embedding", "pre_fc_norm_hidden", "fc", "norm"];
        (format!("{PARAMETERS}layers.0."), PARAMETERS.into(), modules)
    }

    /// Whether the caller asked for the MTP block, and the source has one.
    pub fn describes_mtp(&self) -> bool {
        let (_, prefix, [_, _, projection, _]) = self.mtp_names();
        self.wants_mtp
            && match self.source {
                Source::Gguf(_) => self.file_has(&format!("blk.{}.nextn.eh_proj.weight", self.layers)),
                Source::Checkpoint(checkpoint) => {
                    checkpoint.tensors.contains_key(&format!("{prefix}{projection}.weight"))
                }
            }
    }

    /// The block shares the model's embedding, final norm and head, unless a file gives it its own.
    pub fn mtp(&mut self, mut embedding: Embedding, layer: impl FnOnce(&mut Self) -> Layer) -> Result<Blueprint> {
        let (block, table) = (format!("blk.{}.", self.layers), [self.vocabulary, self.hidden]);
        let (layer_prefix, prefix, [embedding_norm, hidden_norm, projection, final_norm]) = self.mtp_names();
        self.scope = (block.clone(), layer_prefix);
        let layer = layer(self);

        self.scope = (format!("{block}nextn."), prefix);
        embedding.mtp_input = Some(MtpInput {
            embedding_norm: self.norm("enorm", embedding_norm),
            hidden_norm: self.norm("hnorm", hidden_norm),
            projection: self.linear("eh_proj", projection, [self.hidden, 2 * self.hidden], false),
        });
        if self.file_has("embed_tokens.weight") {
            embedding.tokens = self.weight("embed_tokens", "embed_tokens", &table, Role::Table, Transform::NONE);
        }
        let head = self.file_has("shared_head_head.weight");
        let head = head.then(|| self.linear("shared_head_head", "lm_head", table, false));
        let norm = !self.reads_gguf() || self.file_has("shared_head_norm.weight");
        let norm = norm.then(|| self.norm("shared_head_norm", final_norm));

        self.scope = Default::default();
        let norm = norm.unwrap_or_else(|| self.norm("output_norm", "model.norm"));
        let blueprint = self.decoder(embedding, vec![layer], norm)?;
        Ok(Blueprint { head: head.or(blueprint.head), ..blueprint })
    }
}
