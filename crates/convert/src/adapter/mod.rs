//! LoRA adapters, as llama.cpp's GGUF files and as peft's folders.

mod gguf;
mod peft;
mod peft_config;

use std::path::Path;

use packwise_arch::{Adapter, Description};
use packwise_gguf::Gguf;

pub use self::gguf::write_adapter;
pub use self::peft::{PeftLayer, adapter_from_peft};
use crate::{Error, Result};

/// Reads an adapter GGUF or a peft folder for the model in `base`. It is refused unless every tensor applies.
pub fn read_adapter(path: &Path, base: &Gguf) -> Result<Adapter> {
    let description = Description::from_gguf(base)?;
    match peft_folder(path) {
        Some(folder) => checked(peft::read(folder, base, &description)?),
        None => gguf::read(&Gguf::open(path)?, &description),
    }
}

/// Reads what the same adapter adds to the vision tower of `model`, which is in the file `projector`. Only a peft folder
/// can have such a part.
pub fn read_tower_adapter(path: &Path, projector: &Gguf, model: &Description) -> Result<Option<Adapter>> {
    let Some(folder) = peft_folder(path) else { return Ok(None) };
    let adapter = peft::read(folder, projector, &Description::projector(projector, Some(model))?)?;
    (!adapter.updates().is_empty()).then(|| checked(adapter)).transpose()
}

fn peft_folder(path: &Path) -> Option<&Path> {
    let is_in_folder = path.is_file() && [peft::WEIGHTS, peft::CONFIG].iter().any(|name| path.ends_with(name));
    if is_in_folder { path.parent() } else { path.is_dir().then_some(path) }
}

/// Refuses what would make every logit NaN, or leave the model as it is.
fn checked(adapter: Adapter) -> Result<Adapter> {
    if adapter.updates().is_empty() {
        return Err(Error::Adapter("holds no LoRA matrices".into()));
    }
    let is_finite = |values: &[f32]| values.iter().all(|value| value.is_finite());
    match adapter.updates().iter().find(|(_, update)| !is_finite(&update.a) || !is_finite(&update.b)) {
        Some((name, _)) => Err(Error::Adapter(format!("holds NaN or infinity for {name}: its training diverged"))),
        None => Ok(adapter),
    }
}

fn unused(name: &str) -> Error {
    Error::Adapter(format!(
        "has {name}, which is no LoRA matrix; merge it into its model with packwise.save_gguf, and run that"
    ))
}

fn wrong_model(problem: String) -> Error {
    Error::Adapter(format!("is for another model: {problem}"))
}

fn no_target(name: &str) -> Error {
    wrong_model(format!("it adds to {name}, and this model computes with no such matrix"))
}

fn unpaired(name: &str) -> Error {
    Error::Adapter(format!("has only one of the two matrices for {name}; save or download it again"))
}
