//! The XML format of Qwen3-Coder and Qwen3.5:
//! `<tool_call><function=f><parameter=x>VALUE</parameter></function></tool_call>`
//!
//! A string value is written bare and any other as JSON, so reading one takes the tool's schema.

use serde_json::{Map, Value, json};

use super::format::ToolCallFormat;
use super::json;
use super::tagged::{self, CLOSE, OPEN};
use crate::lark::{self, literal};
use crate::message::{Part, ToolCall};
use crate::scanner::{Scanner, Section};

/// How many subschemas are searched for a parameter's types. A schema may refer to itself.
const MAX_SUBSCHEMAS: usize = 64;

pub(super) struct Xml;

impl ToolCallFormat for Xml {
    fn recognises(&self, template: &str) -> bool {
        [OPEN, "<function=", "<parameter="].iter().all(|tag| template.contains(tag))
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

    /// The parameters come in the order of the schema.
    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String {
        let mut sequence = vec![literal(&format!("{OPEN}\n<function={name}>\n"))];
        let mut value_rules = String::new();
        for (index, (key, property)) in schema["properties"].as_object().into_iter().flatten().enumerate() {
            let value = format!("{rule}_{index}");
            let is_required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key));
            let repetition = if is_required { "" } else { "?" };
            sequence.push(format!("({} {value}){repetition}", literal(&format!("<parameter={key}>\n"))));
            value_rules += &value_rule(&value, property, schema);
        }
        sequence.push(literal(&format!("</function>\n{CLOSE}")));
        format!("{rule}: {}\n{value_rules}", sequence.join(" "))
    }

    fn allows_parallel_calls(&self) -> bool {
        true
    }
}

/// Defines the rule `rule`: a value that fits `property`, a part of the schema `root`, and the tag after it.
fn value_rule(rule: &str, property: &Value, root: &Value) -> String {
    const END: &str = "\n</parameter>\n";
    let choices: Option<Vec<&str>> =
        property["enum"].as_array().and_then(|all| all.iter().map(Value::as_str).collect());
    if let Some(choices) = choices.filter(|choices| !choices.is_empty()) {
        let choices: Vec<String> = choices.into_iter().map(|choice| literal(&format!("{choice}{END}"))).collect();
        return format!("{rule}: {}\n", choices.join(" | "));
    }
    if allowed_types(property, root).contains(&"string") {
        return lark::text_rule(rule, END);
    }
    let mut standalone = if property.is_object() { property.clone() } else { json!({}) };
    for key in ["$defs", "definitions"].into_iter().filter(|key| root[key].is_object()) {
        standalone[key] = root[key].clone();
    }
    lark::json_rule(rule, "", &standalone, END)
}

/// Models that were trained on this format sometimes write the Hermes one.
fn parse_body(body: &str, tools: &[Value]) -> Option<ToolCall> {
    parse_function(body, tools).or_else(|| json::parse_call(body))
}

/// Reads the text from `<function=` to `</function>`.
pub(super) fn parse_function(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = body.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or(&Value::Null);
    let schema = &tool["function"]["parameters"];
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        // Values are not escaped, so a closing tag counts only if the next parameter or the end follows it.
        let mut ends = after_key.match_indices("</parameter>").map(|(at, tag)| (at, &after_key[at + tag.len()..]));
        let (end, after) =
            ends.find(|(_, after)| after.trim().is_empty() || after.trim().starts_with("<parameter="))?;
        let text = &after_key[..end];
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.to_owned(), parse_value(text, &allowed_types(&schema["properties"][key], schema)));
        rest = after;
    }
    ToolCall::new(name, arguments.into())
}

/// The JSON types that a schema allows. The list is empty if the schema does not say.
fn allowed_types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let (mut types, mut unvisited) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_SUBSCHEMAS {
        let Some(schema) = unvisited.pop() else { break };
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        types.extend(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
        types.extend(list("enum").chain(schema.get("const")).map(type_of));
        unvisited.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")));
        unvisited.extend(schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
    }
    types
}

fn type_of(value: &Value) -> &str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}

/// Reads a value as JSON, unless it is not JSON or the schema allows a string but not the value's JSON type.
fn parse_value(text: &str, allowed: &[&str]) -> Value {
    // Templates print Python's constants, so models write them too.
    let as_json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let fits = |value: &Value| {
        let is_allowed = allowed.contains(&type_of(value)) || (value.is_i64() && allowed.contains(&"integer"));
        !value.is_string() && (is_allowed || !allowed.contains(&"string"))
    };
    serde_json::from_str(as_json).ok().filter(fits).unwrap_or_else(|| text.into())
}
