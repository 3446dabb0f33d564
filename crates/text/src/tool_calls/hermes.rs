//! Hermes, as in Qwen2.5 and Qwen3: `<tool_call>{"name": "f", "arguments": {..}}</tool_call>`

use serde_json::Value;

use super::format::ToolCallFormat;
use super::tagged::{self, CLOSE, OPEN};
use super::{json, xml};
use crate::lark;
use crate::message::{Part, ToolCall};
use crate::scanner::{Scanner, Section};

pub(super) struct Hermes;

impl ToolCallFormat for Hermes {
    fn recognises(&self, template: &str) -> bool {
        // GLM has the same tags, with `<arg_key>` and `<arg_value>` between them.
        template.contains(OPEN) && template.contains("tools") && !template.contains("<arg_key>")
    }

    fn special_tokens(&self, _has_tools: bool) -> &'static [&'static str] {
        &[OPEN, CLOSE]
    }

    fn parse(&self, scanner: &mut Scanner) -> Option<Section> {
        tagged::parse(scanner, parse_body)
    }

    fn parse_end(&self, scanner: &Scanner) -> Option<Vec<Part>> {
        tagged::parse_end(scanner, parse_body)
    }

    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String {
        let prefix = format!("{OPEN}\n{{\"name\": {}, \"arguments\": ", Value::from(name));
        lark::json_rule(rule, &prefix, schema, &format!("}}\n{CLOSE}"))
    }

    fn allows_parallel_calls(&self) -> bool {
        true
    }
}

/// Models that were trained on this format sometimes write the XML one.
fn parse_body(body: &str, tools: &[Value]) -> Option<ToolCall> {
    json::parse_call(body).or_else(|| xml::parse_function(body, tools))
}
