//! Turns the MODEL argument into an open file.

use packwise_gguf::Gguf;

/// What `run` uses when it is given no model.
pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Opens MODEL.
pub(crate) fn open(model: &str) -> anyhow::Result<Gguf> {
    Ok(Gguf::open(model)?)
}
