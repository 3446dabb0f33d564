//! The families, and the list that registers them.

use std::collections::HashSet;

use crate::describer::Describer;
use crate::{Blueprint, Error, Result};

mod bert;
mod deepseek2;
mod deepseek4;
pub(crate) mod encoders;
mod gemma;
mod gemma4;
mod glm4;
mod gpt2;
mod gpt_oss;
mod granite;
mod hunyuan;
mod laguna;
mod lfm2;
mod llama;
mod minimax;
mod mistral3;
mod nemotron_h;
mod olmo2;
mod phi3;
mod qwen;
mod qwen35;
mod qwen3next;
mod qwen4exp;
mod smollm3;
pub(crate) mod towers;

const FAMILIES: &[&[Family]] = &[
    llama::FAMILIES,
    mistral3::FAMILIES,
    smollm3::FAMILIES,
    qwen::FAMILIES,
    qwen3next::FAMILIES,
    qwen35::FAMILIES,
    qwen4exp::FAMILIES,
    gemma::FAMILIES,
    gemma4::FAMILIES,
    phi3::FAMILIES,
    olmo2::FAMILIES,
    gpt_oss::FAMILIES,
    lfm2::FAMILIES,
    granite::FAMILIES,
    nemotron_h::FAMILIES,
    deepseek2::FAMILIES,
    deepseek4::FAMILIES,
    glm4::FAMILIES,
    minimax::FAMILIES,
    laguna::FAMILIES,
    hunyuan::FAMILIES,
    gpt2::FAMILIES,
    encoders::FAMILIES,
];

/// One GGUF architecture.
pub(crate) struct Family {
    pub architecture: &'static str,
    /// The transformers classes that convert to it. A file is the first unless `describe` chooses another.
    pub classes: &'static [Class],
    pub describe: fn(&mut Describer) -> Result<Blueprint>,
}

#[derive(Debug)]
pub(crate) struct Class {
    pub model_type: &'static str,
    pub name: &'static str,
    /// A JSON object of the settings that a config may leave out, with the values that the class then takes.
    pub defaults: &'static str,
    /// The prefix of the base model's parameters in a model that has a head.
    pub body: &'static str,
    pub has_head: bool,
    /// Modules of a layer, other than attention, whose `forward` returns more than their result. They are fused only
    /// as part of the layer.
    pub returns_tuple: &'static [&'static str],
    /// Whether layers take their RoPE angles as one complex tensor, and not as cosines and sines.
    pub has_complex_angles: bool,
    /// Parts of parameters' names on disk, and what they are in a loaded model.
    pub renamed: &'static [(&'static str, &'static str)],
}

impl Class {
    const fn new(model_type: &'static str, name: &'static str, defaults: &'static str) -> Self {
        Self {
            model_type,
            name,
            defaults,
            body: "model.",
            has_head: true,
            returns_tuple: &[],
            has_complex_angles: false,
            renamed: &[],
        }
    }
}

fn families() -> impl Iterator<Item = &'static Family> {
    FAMILIES.iter().copied().flatten()
}

/// The values of `general.architecture` that are described.
pub fn architectures() -> impl Iterator<Item = &'static str> {
    families().map(|family| family.architecture)
}

pub(crate) fn by_architecture(name: &str) -> Result<&'static Family> {
    families().find(|family| family.architecture == name).ok_or_else(|| unknown(name, architectures()))
}

/// A multimodal model's type finds its text model, whose own type adds `_text`.
pub(crate) fn by_model_type(name: &str) -> Result<(&'static Family, &'static Class)> {
    let classes = || families().flat_map(|family| family.classes.iter().map(move |class| (family, class)));
    let short = |class: &Class| class.model_type.trim_end_matches("_text");
    let found = classes().find(|(_, class)| class.model_type == name || short(class) == name);
    let mut seen = HashSet::new();
    found.ok_or_else(|| unknown(name, classes().map(|(_, class)| short(class)).filter(|name| seen.insert(*name))))
}

fn unknown<'a>(name: &str, known: impl Iterator<Item = &'a str>) -> Error {
    let mut seen = std::collections::HashSet::new();
    let known: Vec<_> = known.filter(|name| seen.insert(*name)).collect();
    Error::UnknownArchitecture { name: name.into(), known: known.join(", ") }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_class_has_valid_defaults_and_finds_itself() {
        for class in families().flat_map(|family| family.classes) {
            assert!(serde_json::from_str::<serde_json::Value>(class.defaults).unwrap().is_object(), "{}", class.name);
            assert_eq!(by_model_type(class.model_type).unwrap().1.model_type, class.model_type);
        }
    }
}
