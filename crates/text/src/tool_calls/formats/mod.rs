//! Every format, by the models that write it.

mod blocks;
mod framed;
mod untagged;

use super::format::ToolCallFormat;

/// A template has the first format that recognises it and reads back the calls that it writes.
pub(crate) const FORMATS: &[&dyn ToolCallFormat] = &[
    &framed::HARMONY,
    &framed::MUSE,
    &framed::INKLING,
    &framed::SOLAR,
    &blocks::GEMMA4,
    &blocks::MISTRAL_WITH_IDS,
    &blocks::MISTRAL,
    &blocks::MISTRAL_NEMO,
    &blocks::LFM2,
    &blocks::LFM2_BY_TOOL_LIST,
    &blocks::DSML_V3_2,
    &blocks::DSML_V4,
    &blocks::DSML_V4_1,
    &blocks::DEEPSEEK_V3,
    &blocks::DEEPSEEK_V3_1,
    &blocks::KIMI,
    &blocks::GRANITE3,
    &blocks::HUNYUAN3,
    &blocks::GLM,
    &blocks::SEED,
    &blocks::MINIMAX_M2,
    &blocks::MINIMAX_M3,
    &blocks::MINICPM5,
    &blocks::QWEN_XML,
    &blocks::HERMES,
    &blocks::OLMO3,
    &blocks::COMMAND_A,
    &blocks::COMMAND_R,
    &blocks::APERTUS,
    &blocks::APRIEL,
    &blocks::NEMOTRON2,
    &blocks::GIGACHAT3,
    &blocks::GIGACHAT3_1,
    &blocks::FIREFUNCTION,
    &blocks::FUNCTIONARY3_1,
    &untagged::Functionary,
    &untagged::Llama3,
];

/// What a model with no known format is taught. Most instruction-tuned models can follow it.
pub(crate) const TAUGHT: &dyn ToolCallFormat = &blocks::HERMES;
