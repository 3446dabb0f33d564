//! The formats in which a reply is a series of messages, each with a header that says what it is.

use serde_json::Value;

use super::blocks::{DEFAULTS, bare_values, json, tagged};
use crate::message::{Message, append_paragraph};
use crate::reasoning::ReasoningTags;
use crate::stop::find_first;
use crate::tool_calls::format::{Opening, ToolCallFormat};
use crate::tool_calls::pattern::Piece::{Any, Name, Text};
use crate::tool_calls::syntax::Syntax;

pub(super) struct Framed {
    syntax: Syntax,
    /// Its `close` ends every message, and its `separator` begins the next.
    reasoning: ReasoningTags,
    content_prefix: &'static str,
    /// The tags with which a header may end.
    header_ends: &'static [&'static str],
    /// Reads a header, which includes that tag.
    read_header: fn(&str) -> Opening,
    /// Where templates look for a message's reasoning.
    reasoning_key: &'static str,
}

/// gpt-oss: `<|channel|>commentary to=functions.f <|constrain|>json<|message|>{..}`
pub(super) const HARMONY: Framed = Framed {
    syntax: Syntax {
        marks: &["<|channel|>", "<|message|>", "<|call|>"],
        open: "<|channel|>commentary to=functions.",
        forms: &[json(&[Name, Any(" <|constrain|>json"), Text("<|message|>")], "")],
        between_blocks: None,
        ..DEFAULTS
    },
    reasoning: message_tags("<|channel|>analysis<|message|>", "<|end|>", "<|start|>assistant"),
    content_prefix: "<|channel|>final<|message|>",
    header_ends: &["<|message|>"],
    read_header: |header| match header.split_once("to=") {
        Some((_, address)) => call_at(header, address.strip_prefix("functions.").unwrap_or(address)),
        None if header.contains("analysis") => Opening::Reasoning(header.len()),
        None => Opening::Content(header.len()),
    },
    reasoning_key: "thinking",
};

pub(super) const MUSE: Framed = Framed {
    syntax: Syntax {
        marks: &["<atem:invoke", "<|message|>"],
        open: " to=",
        forms: &[tagged(
            &[Name, Text("<|message|><atem:function_calls>\n<atem:invoke name=\""), Name, Text("\">\n")],
            bare_values(&[Text("<atem:parameter name=\""), Name, Text("\">")], &[Text("</atem:parameter>\n")]),
            "</atem:invoke>",
        )],
        close: "\n</atem:function_calls>",
        between_blocks: Some("<|eom|><|start|>assistant"),
        ..DEFAULTS
    },
    reasoning: message_tags(" to=self<|message|>", "<|eom|>", "<|start|>assistant"),
    content_prefix: " to=user<|message|>",
    header_ends: &["<|message|>"],
    read_header: |header| match header.split_once("to=") {
        Some((_, "self<|message|>")) => Opening::Reasoning(header.len()),
        Some((_, "user<|message|>" | "commentary<|message|>")) | None => Opening::Content(header.len()),
        Some((_, address)) => call_at(header, address),
    },
    reasoning_key: "reasoning_content",
};

pub(super) const INKLING: Framed = Framed {
    syntax: Syntax {
        marks: &["<|content_invoke_tool_json|>"],
        forms: &[json(&[Name, Text(r#"<|content_invoke_tool_json|>{"name":""#), Name, Text(r#"","args":"#)], "}")],
        between_blocks: Some("<|end_message|><|message_model|>"),
        ..DEFAULTS
    },
    reasoning: message_tags("<|content_thinking|>", "<|end_message|>", "<|message_model|>"),
    content_prefix: "<|content_text|>",
    header_ends: &["<|content_text|>", "<|content_thinking|>", "<|content_invoke_tool_json|>"],
    read_header: |header| match header.strip_prefix("<|message_model|>").unwrap_or(header) {
        "<|content_thinking|>" => Opening::Reasoning(header.len()),
        rest if rest.ends_with("<|content_invoke_tool_json|>") => call_at(header, rest),
        _ => Opening::Content(header.len()),
    },
    reasoning_key: "reasoning_content",
};

pub(super) const SOLAR: Framed = Framed {
    syntax: Syntax {
        marks: &["<|tool_call:begin|>"],
        open: "<|tool_calls|>",
        forms: &[json(
            &[Text("<|tool_call:begin|>"), Any("0"), Text("<|tool_call:name|>"), Name, Text("<|tool_call:args|>")],
            "<|tool_call:end|>",
        )],
        separator: Some(""),
        ..DEFAULTS
    },
    reasoning: message_tags("<|think|>", "<|end|>", "<|begin|>assistant"),
    content_prefix: "<|content|>",
    header_ends: &["<|think|>", "<|content|>", "<|tool_calls|>"],
    read_header: |header| match header {
        _ if header.ends_with("<|think|>") => Opening::Reasoning(header.len()),
        _ if header.ends_with("<|tool_calls|>") => call_at(header, ""),
        _ => Opening::Content(header.len()),
    },
    reasoning_key: "reasoning",
};

const fn message_tags(open: &'static str, close: &'static str, separator: &'static str) -> ReasoningTags {
    ReasoningTags { open, close, separator, is_expected: true }
}

/// A call that starts with `rest`, the end of the header.
fn call_at(header: &str, rest: &str) -> Opening {
    Opening::Call { call: header.len() - rest.len(), content: header.len() }
}

impl ToolCallFormat for Framed {
    fn syntax(&self) -> &Syntax {
        &self.syntax
    }

    fn reasoning_tags(&self, _template: &str) -> ReasoningTags {
        self.reasoning
    }

    /// A description is optional in requests, but gpt-oss's template fails without one.
    fn adapt_tool(&self, tool: &mut Value) {
        if let Some(function) = tool.get_mut("function").and_then(Value::as_object_mut) {
            function.entry("description").or_insert("".into());
        }
    }

    /// gpt-oss's template takes either reasoning or content before a call, but not both.
    fn template_message(&self, mut message: Message) -> Value {
        if !message.tool_calls.is_empty() && self.reasoning_key == HARMONY.reasoning_key {
            append_paragraph(&mut message.reasoning, &std::mem::take(&mut message.content));
        }
        message.into_template_json(self.reasoning_key)
    }

    fn visible_text(&self, _has_tools: bool) -> String {
        [&self.syntax.fixed_text(), self.reasoning.separator, self.content_prefix].concat()
    }

    fn opening(&self, text: &str, _tags: &ReasoningTags, _has_tools: bool) -> Option<Opening> {
        let found = find_first(text, self.header_ends, false);
        Some((self.read_header)(&text[..found.offset + self.header_ends[found.tag?].len()]))
    }

    /// An unfinished header is not content.
    fn shows_unopened(&self, text: &str) -> bool {
        !text.contains("<|")
    }

    fn triggers(&self) -> Vec<&'static str> {
        Vec::new()
    }

    fn message_end(&self) -> Option<&'static str> {
        Some(self.reasoning.close)
    }

    fn content_prefix(&self) -> &'static str {
        self.content_prefix
    }
}
