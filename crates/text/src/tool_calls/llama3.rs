//! Llama 3.1 and 3.2: `{"name": "f", "parameters": {..}}` as the whole reply, perhaps after `<|python_tag|>`.

use serde_json::Value;

use super::format::{ToolCallFormat, split_parallel_calls};
use super::json;
use crate::lark;
use crate::message::{Message, Part};
use crate::scanner::{Scanner, Section};

const PYTHON_TAG: &str = "<|python_tag|>";

pub(super) struct Llama3;

impl ToolCallFormat for Llama3 {
    fn recognises(&self, template: &str) -> bool {
        template.contains("<|start_header_id|>") && template.contains("ipython")
    }

    fn adapt_input(&self, messages: &mut Vec<Message>, _tools: &mut Vec<Value>) {
        split_parallel_calls(messages);
    }

    fn special_tokens(&self, has_tools: bool) -> &'static [&'static str] {
        if has_tools { &[PYTHON_TAG] } else { &[] }
    }

    /// No tag marks a call, so a reply that starts like one is held back until it ends.
    fn parse(&self, scanner: &mut Scanner) -> Option<Section> {
        let (text, may_call) = (scanner.pending(), !scanner.tools.is_empty());
        match scanner.section() {
            Section::Start if may_call && (text.starts_with('{') || text.starts_with(PYTHON_TAG)) => {
                Some(Section::ToolCall)
            }
            Section::Start if may_call && PYTHON_TAG.starts_with(text) => None,
            Section::ToolCall => None,
            _ => scanner.parse_text(),
        }
    }

    /// Several calls are separated by semicolons.
    fn parse_end(&self, scanner: &Scanner) -> Option<Vec<Part>> {
        if scanner.section() != Section::ToolCall {
            return None;
        }
        let mut rest = scanner.pending().strip_prefix(PYTHON_TAG).unwrap_or(scanner.pending());
        let mut calls = Vec::new();
        while calls.is_empty() || !rest.is_empty() {
            let mut values = serde_json::Deserializer::from_str(rest).into_iter::<Value>();
            let value = values.next()?.ok()?;
            // With only a name, this is more likely an answer in JSON.
            if value.get("parameters").is_none() && value.get("arguments").is_none() {
                return None;
            }
            calls.push(Part::Call(json::call_from_value(value)?));
            rest = rest[values.byte_offset()..].trim_start_matches([';', ' ', '\n']);
        }
        Some(calls)
    }

    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String {
        lark::json_rule(rule, &format!("{{\"name\": {}, \"parameters\": ", Value::from(name)), schema, "}")
    }

    fn allows_parallel_calls(&self) -> bool {
        false
    }
}
