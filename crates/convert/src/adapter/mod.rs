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
    let is_in_peft_folder = path.is_file() && [peft::WEIGHTS, peft::CONFIG].iter().any(|name| path.ends_with(name));
    match path.parent().filter(|_| is_in_peft_folder) {
        Some(folder) => peft::read(folder, base, &description),
        None if path.is_dir() => peft::read(path, base, &description),
        None => gguf::read(&Gguf::open(path)?, &description),
    }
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
