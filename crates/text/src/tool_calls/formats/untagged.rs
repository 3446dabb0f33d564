//! The formats in which a call at the start of a reply has no tag before it.

use super::blocks::{DEFAULTS, JSON_OBJECT, json};
use crate::reasoning::ReasoningTags;
use crate::tool_calls::format::{Opening, ToolCallFormat};
use crate::tool_calls::pattern::Piece::{Name, Text};
use crate::tool_calls::syntax::Syntax;

const AT_START: Opening = Opening::Call { call: 0, content: 0 };
const PYTHON_TAG: &str = "<|python_tag|>";

/// Llama 3.1 to 3.3: `{"name": "f", "parameters": {..}}`, perhaps after `<|python_tag|>`.
pub(super) struct Llama3;

impl ToolCallFormat for Llama3 {
    fn syntax(&self) -> &Syntax {
        &const {
            Syntax {
                marks: &["<|start_header_id|>", "ipython"],
                other_open: Some(PYTHON_TAG),
                forms: &const { [json(&[Text(r#"{"name": ""#), Name, Text(r#"", "parameters": "#)], "}"), JSON_OBJECT] },
                reads_objects: true,
                separator: Some("; "),
                ..DEFAULTS
            }
        }
    }

    fn visible_text(&self, has_tools: bool) -> String {
        if has_tools { PYTHON_TAG.to_owned() } else { String::new() }
    }

    fn opening(&self, text: &str, tags: &ReasoningTags, has_tools: bool) -> Option<Opening> {
        if has_tools && text.starts_with('{') { Some(AT_START) } else { tags.opening(text) }
    }
}

/// Functionary 3.2: each part of a reply is `>>>`, its recipient and a line break. The recipient of content is `all`.
pub(super) struct Functionary;

impl ToolCallFormat for Functionary {
    fn syntax(&self) -> &Syntax {
        &const {
            Syntax {
                marks: &[">>>all", "<|start_header_id|>"],
                open: ">>>",
                forms: &const { [json(&[Name, Text("\n")], "")] },
                between_blocks: Some(""),
                ..DEFAULTS
            }
        }
    }

    fn opening(&self, text: &str, _tags: &ReasoningTags, has_tools: bool) -> Option<Opening> {
        match self.content_prefix() {
            prefix if text.starts_with(prefix) => Some(Opening::Content(prefix.len())),
            prefix if prefix.starts_with(text) => None,
            _ if has_tools => Some(AT_START),
            _ => Some(Opening::Content(0)),
        }
    }

    fn content_prefix(&self) -> &'static str {
        "all\n"
    }

    fn prompt_opens_block(&self) -> bool {
        true
    }
}
