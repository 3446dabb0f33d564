//! The body of a tool call, in each of its forms. Each function gives `None` for what is not a whole call.

use serde_json::{Map, Value};

use super::ToolCall;

pub(super) fn json(mut call: Value) -> Option<ToolCall> {
    let name = call["name"].as_str()?.to_owned();
    let key = ["arguments", "parameters"].into_iter().find(|key| !call[key].is_null());
    let arguments = match key.map(|key| call[key].take()) {
        None => Map::new().into(),
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        Some(arguments) => arguments,
    };
    arguments.is_object().then_some(ToolCall { name, arguments })
}

/// Llama 3's calls, which nothing marks but their shape. It separates several by semicolons.
pub(super) fn bare(mut text: &str) -> Option<Vec<ToolCall>> {
    let mut calls = Vec::new();
    while calls.is_empty() || !text.is_empty() {
        let mut values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
        let call = values.next()?.ok().filter(|call| call.get("parameters").or(call.get("arguments")).is_some())?;
        calls.push(json(call)?);
        text = text[values.byte_offset()..].trim_start_matches([';', ' ', '\n']);
    }
    Some(calls)
}

/// The tool that the header of one of gpt-oss's messages is addressed to.
pub(super) fn recipient(header: &str) -> Option<&str> {
    let address = header.split_once("to=")?.1.split([' ', '<']).next()?;
    Some(address.strip_prefix("functions.").unwrap_or(address))
}

pub(super) fn addressed(name: &str, body: &str) -> Option<ToolCall> {
    let arguments = serde_json::from_str(body).ok().filter(Value::is_object)?;
    Some(ToolCall { name: name.to_owned(), arguments })
}

/// `<function=NAME>`, then for each argument `<parameter=KEY>`, its value on lines of its own, and `</parameter>`.
pub(super) fn xml(body: &str, tools: &[Value]) -> Option<ToolCall> {
    let (name, mut rest) = body.strip_prefix("<function=")?.strip_suffix("</function>")?.split_once('>')?;
    let tool = tools.iter().find(|tool| tool["function"]["name"] == name).unwrap_or(&Value::Null);
    let parameters = &tool["function"]["parameters"];
    let mut arguments = Map::new();
    while !rest.trim().is_empty() {
        let (key, after_key) = rest.trim_start().strip_prefix("<parameter=")?.split_once('>')?;
        // Values are not escaped, so a closing tag counts only if the next argument or the end follows it.
        let mut cuts = after_key.match_indices("</parameter>").map(|(at, tag)| (at, &after_key[at + tag.len()..]));
        let (end, after) =
            cuts.find(|(_, after)| after.trim().is_empty() || after.trim().starts_with("<parameter="))?;
        let text = &after_key[..end];
        let text = text.strip_prefix('\n').unwrap_or(text);
        let text = text.strip_suffix('\n').unwrap_or(text);
        arguments.insert(key.to_owned(), typed(text, &types(&parameters["properties"][key], parameters)));
        rest = after;
    }
    Some(ToolCall { name: name.to_owned(), arguments: arguments.into() })
}

/// The JSON types that a schema allows. None at all means that it does not say.
pub(super) fn types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let (mut types, mut unread) = (Vec::new(), vec![schema]);
    // The bound ends a schema that refers to itself.
    for _ in 0..64 {
        let Some(schema) = unread.pop() else { break };
        let list = |key: &str| schema[key].as_array().into_iter().flatten();
        types.extend(list("type").chain([&schema["type"]]).filter_map(Value::as_str));
        types.extend(list("enum").chain(schema.get("const")).map(type_of));
        unread.extend(list("anyOf").chain(list("oneOf")).chain(list("allOf")));
        unread.extend(schema["$ref"].as_str().and_then(|reference| root.pointer(reference.strip_prefix('#')?)));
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

/// Text stays text if the schema allows a string and does not allow what the text would be as JSON.
fn typed(text: &str, allowed: &[&str]) -> Value {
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
