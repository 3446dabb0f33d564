//! Turns the MODEL argument into an open file.

use std::path::PathBuf;

use packwise_gguf::Gguf;
use packwise_hub::{Hub, Located};

/// What `run` uses when it is given no model.
pub(crate) const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Opens MODEL, downloading it first if the cache lacks it.
pub(crate) fn open(model: &str) -> anyhow::Result<Gguf> {
    Ok(Gguf::open(prepare(&Hub::from_env(), model)?)?)
}

/// Fetches the latest version of MODEL, and returns the path of its GGUF file.
pub(crate) fn pull(model: &str) -> anyhow::Result<PathBuf> {
    let path = prepare(&Hub::from_env().refresh(), model)?;
    Gguf::open(&path)?;
    Ok(path)
}

fn prepare(hub: &Hub, model: &str) -> anyhow::Result<PathBuf> {
    match hub.locate(model)? {
        Located::Gguf(path) => Ok(path),
        Located::Checkpoint(folder) => anyhow::bail!("{} is a checkpoint, not a GGUF file", folder.display()),
    }
}
