//! Tool-call formats. To add one, implement [`ToolCallFormat`] in a file of its own and list it in `FORMATS`.

mod format;
mod generic;
mod harmony;
mod hermes;
mod json;
mod llama3;
mod tagged;
mod xml;

pub(crate) use format::ToolCallFormat;

/// The first that recognises a template is used. `Generic` recognises all.
const FORMATS: [&dyn ToolCallFormat; 5] =
    [&harmony::Harmony, &xml::Xml, &hermes::Hermes, &llama3::Llama3, &generic::Generic];

/// The format of the model that has this chat template.
pub(crate) fn detect(template: &str) -> &'static dyn ToolCallFormat {
    FORMATS.into_iter().find(|format| format.recognises(template)).expect("the last format recognises any template")
}
