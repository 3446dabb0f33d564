//! The `--speculate` flag of the commands that generate text.

use anyhow::Context;
use packwise_engine::Speculation;

use crate::source::{self, Needs};

#[derive(clap::Args)]
pub(crate) struct SpeculationArgs {
    /// Speculative decoding: off, ngram, mtp, or a smaller draft MODEL. It changes the speed, not the text
    ///
    /// ngram (prompt lookup) takes draft tokens from earlier in the text. mtp takes them from Qwen3.5's multi-token
    /// prediction (MTP) block.
    #[arg(long, value_name = "HOW", default_value = "ngram")]
    speculate: String,
}

impl SpeculationArgs {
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
