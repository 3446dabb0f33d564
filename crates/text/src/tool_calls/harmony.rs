//! Harmony, as in gpt-oss. A reply is a series of messages, each `HEADER<|message|>BODY<|end|>`. The header names a
//! channel, which is `analysis` for reasoning, and for a call it names the recipient: `to=functions.f`.

use serde_json::Value;

use super::format::{ToolCallFormat, split_parallel_calls};
use crate::lark;
use crate::message::{Message, Part, ToolCall, append_paragraph, text_part};
use crate::reasoning::ReasoningTags;
use crate::scanner::{Scanner, Section};

const MESSAGE: &str = "<|message|>";
const END: &str = "<|end|>";
const SPECIAL_TOKENS: [&str; 5] = ["<|start|>", "<|channel|>", "<|constrain|>", MESSAGE, END];

pub(super) struct Harmony;

impl ToolCallFormat for Harmony {
    fn recognises(&self, template: &str) -> bool {
        ["<|channel|>", MESSAGE, "<|call|>"].iter().all(|token| template.contains(token))
    }

    fn reasoning_tags(&self, _template: &str) -> ReasoningTags {
        let (open, separator) = ("<|channel|>analysis<|message|>", r#""<|start|>assistant""#);
        ReasoningTags { open, close: END, separator, is_expected: true }
    }

    fn adapt_input(&self, messages: &mut Vec<Message>, tools: &mut Vec<Value>) {
        split_parallel_calls(messages);
        // A description is optional in requests, but the template fails without one.
        for function in tools.iter_mut().filter_map(|tool| tool.get_mut("function")?.as_object_mut()) {
            function.entry("description").or_insert("".into());
        }
    }

    fn template_message(&self, mut message: Message) -> Value {
        // The template takes either reasoning or content before a call, but not both.
        if !message.tool_calls.is_empty() {
            append_paragraph(&mut message.reasoning, &std::mem::take(&mut message.content));
        }
        message.into_template_json("thinking")
    }

    fn special_tokens(&self, _has_tools: bool) -> &'static [&'static str] {
        &SPECIAL_TOKENS
    }

    fn parse(&self, scanner: &mut Scanner) -> Option<Section> {
        match scanner.section() {
            Section::Start => {
                let (header, _) = scanner.pending().split_once(MESSAGE)?;
                match recipient(header) {
                    // The header stays pending, since it holds the function's name.
                    Some(_) => Some(Section::ToolCall),
                    None if header.contains("analysis") => scanner.skip_past(MESSAGE, Section::Reasoning),
                    None => scanner.skip_past(MESSAGE, Section::Content),
                }
            }
            Section::Reasoning | Section::Content => {
                scanner.emit_text_before(END)?;
                scanner.skip_past(END, Section::Start)
            }
            Section::ToolCall => {
                let (header, rest) = scanner.pending().split_once(MESSAGE)?;
                let (body, _) = rest.split_once(END)?;
                let length = header.len() + MESSAGE.len() + body.len() + END.len();
                scanner.emit(call_or_text(header, body));
                scanner.skip(length);
                Some(Section::Start)
            }
        }
    }

    fn parse_end(&self, scanner: &Scanner) -> Option<Vec<Part>> {
        match scanner.section() {
            Section::ToolCall => {
                let (header, body) = scanner.pending().split_once(MESSAGE)?;
                Some(Vec::from_iter(call_or_text(header, body)))
            }
            // An unfinished header is not content.
            Section::Start if SPECIAL_TOKENS.iter().any(|token| scanner.pending().contains(token)) => Some(Vec::new()),
            _ => None,
        }
    }

    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String {
        let header = format!("<|channel|>commentary to=functions.{name} <|constrain|>json{MESSAGE}");
        lark::json_rule(rule, &header, schema, "")
    }

    fn allows_parallel_calls(&self) -> bool {
        false
    }

    fn content_prefix(&self) -> &'static str {
        "<|channel|>final<|message|>"
    }
}

/// The name of the function that a header is addressed to.
fn recipient(header: &str) -> Option<&str> {
    let (_, after) = header.split_once("to=")?;
    let address = after.split([' ', '<']).next()?;
    Some(address.strip_prefix("functions.").unwrap_or(address))
}

/// The call in a message, or its body as content if that is not a JSON object.
fn call_or_text(header: &str, body: &str) -> Option<Part> {
    let body = body.trim_start();
    let call = || ToolCall::new(recipient(header)?, serde_json::from_str(body).ok()?);
    call().map(Part::Call).or_else(|| text_part(Part::Content, body))
}
