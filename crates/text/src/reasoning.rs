//! The tags around a model's reasoning, such as `<think>` and `</think>`.

use crate::tool_calls::Opening;

/// The text by which a chat template is known to use other tags than `<think>`, and those tags.
const OTHER_TAGS: [(&str, &str, &str); 7] = [
    ("<channel|>", "<|channel>thought", "<channel|>"),
    ("[/THINK]", "[THINK]", "[/THINK]"),
    ("</seed:think>", "<seed:think>", "</seed:think>"),
    ("</mm:think>", "<mm:think>", "</mm:think>"),
    ("</think{}>", "<think:opensource>", "</think:opensource>"),
    ("<|END_THINKING|>", "<|START_THINKING|>", "<|END_THINKING|>"),
    ("<|inner_suffix|>", "<|inner_prefix|>", "<|inner_suffix|>"),
];

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What comes between `close` and the answer. Its line breaks are optional.
    pub separator: &'static str,
    /// Whether the model is known to reason. The tags are parsed either way, but a grammar allows them only if so.
    pub is_expected: bool,
}

impl ReasoningTags {
    /// The tags that a chat template mentions, or else `<think>` and `</think>`.
    pub fn detect(template: &str) -> Self {
        let mentioned = OTHER_TAGS.into_iter().find(|(mark, ..)| template.contains(mark));
        let (mark, open, close) = mentioned.unwrap_or(("</think>", "<think>", "</think>"));
        Self { open, close, separator: "\n\n", is_expected: template.contains(mark) }
    }

    /// Whether a reply that starts with this text starts with reasoning. `None` if that is not known yet.
    pub fn opening(&self, text: &str) -> Option<Opening> {
        if text.starts_with(self.open) {
            Some(Opening::Reasoning(self.open.len()))
        } else if self.open.starts_with(text) {
            None
        } else {
            Some(Opening::Content(0))
        }
    }
}
