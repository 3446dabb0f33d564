//! The `--speculate` flag of the commands that generate text.

use anyhow::Context;
use packwise_arch::Description;
use packwise_engine::Speculation;
use packwise_gguf::Gguf;

use crate::source::{self, Needs};

#[derive(clap::Args)]
pub(crate) struct SpeculationArgs {
    /// Speculative decoding: off, ngram, mtp, or a smaller draft MODEL. It changes the speed, not the text
    ///
    /// ngram (prompt lookup) takes draft tokens from earlier in the text. mtp takes them from a multi-token
    /// prediction (MTP) block, in the model's file or in an mtp-*.gguf beside it.
    #[arg(long, value_name = "HOW", default_value = "ngram")]
    speculate: String,
}

impl SpeculationArgs {
    /// For one model. `file` is what the argument `model` names.
    pub(crate) fn open_for(&self, model: &str, file: &Gguf) -> anyhow::Result<Speculation> {
        self.mtp_file(model, file)?.map_or_else(|| self.open(), |mtp| Ok(Speculation::Draft(mtp)))
    }

    /// The `mtp-*.gguf` beside a model, if the flag asks for an MTP block and the model's own file has none.
    pub(crate) fn mtp_file(&self, model: &str, file: &Gguf) -> anyhow::Result<Option<Gguf>> {
        let is_needed = self.speculate.eq_ignore_ascii_case("mtp") && matches!(Description::mtp(file), Ok(None));
        if is_needed { source::open_mtp(model) } else { Ok(None) }
    }

    pub(crate) fn open(&self) -> anyhow::Result<Speculation> {
        let name = &self.speculate;
        Ok(match name.to_ascii_lowercase().as_str() {
            "off" => Speculation::Off,
            "ngram" => Speculation::Ngram,
            "mtp" => Speculation::Mtp,
            _ => Speculation::Draft(source::open(name, Needs::Weights).with_context(|| {
                format!("--speculate takes off, ngram, mtp or a draft model, and {name:?} cannot be opened as one")
            })?),
        })
    }
}
