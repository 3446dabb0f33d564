//! The vision towers, and the list that registers them.

mod gemma4;
mod pixtral;
mod qwen;
mod siglip;

use super::Class;
use crate::describer::Describer;
use crate::{Blueprint, Error, Result};

const PROJECTORS: &[Projector] = &[
    qwen::QWEN3_VL,
    siglip::GEMMA3,
    gemma4::GEMMA4,
    gemma4::UNIFIED,
    siglip::IDEFICS3,
    siglip::LFM2,
    pixtral::PIXTRAL,
];

/// One value of `clip.projector_type`.
pub(crate) struct Projector {
    pub name: &'static str,
    /// The multimodal classes that have this tower, each with an architecture of its language model.
    pub classes: &'static [(&'static str, Class)],
    pub describe: fn(&mut Describer) -> Result<Blueprint>,
}

pub(crate) fn by_name(name: &str) -> Result<&'static Projector> {
    PROJECTORS.iter().find(|projector| projector.name == name).ok_or_else(|| unsupported(name))
}

pub(crate) fn by_model_type(name: &str) -> Result<(&'static Projector, &'static Class)> {
    let of_projector =
        |projector: &'static Projector| projector.classes.iter().map(move |(_, class)| (projector, class));
    PROJECTORS
        .iter()
        .flat_map(of_projector)
        .find(|(_, class)| class.model_type == name)
        .ok_or_else(|| unsupported(name))
}

/// Whether any tower goes with a language model of this architecture.
pub(crate) fn serves(architecture: &str) -> bool {
    PROJECTORS.iter().flat_map(|projector| projector.classes).any(|(served, _)| *served == architecture)
}

fn unsupported(name: &str) -> Error {
    let known: Vec<_> = PROJECTORS.iter().map(|projector| projector.name).collect();
    Error::UnknownProjector { name: name.into(), known: known.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_class_has_valid_defaults_and_a_known_language_model() {
        for (architecture, class) in PROJECTORS.iter().flat_map(|projector| projector.classes) {
            assert!(serde_json::from_str::<serde_json::Value>(class.defaults).unwrap().is_object(), "{}", class.name);
            assert!(crate::architectures().any(|known| known == *architecture), "{architecture}");
        }
    }
}
