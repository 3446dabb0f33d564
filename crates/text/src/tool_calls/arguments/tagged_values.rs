//! The text between an argument's tags. A string is written bare, so reading a value takes the tool's schema.

use serde_json::{Map, Value};

use super::literal::LiteralReader;
use crate::jinja::dumps;
use crate::tool_calls::schema::{self, allowed_types, type_of};

/// What comes before each of MiniMax M3's tags.
const NESTED_PREFIX: &str = "]<]minimax[>[";
const MAX_NESTING: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::tool_calls) enum Values {
    /// Any other value than a string is JSON.
    Bare,
    /// The same, and the opening tag says which it is.
    Flagged,
    /// A string may be in a CDATA section.
    Cdata,
    /// Objects and arrays are further tags, as in MiniMax M3. An array's are named `item`.
    Nested,
}

impl Values {
    pub(super) fn write(self, value: &Value) -> String {
        let tagged = |key: &str, value| format!("{NESTED_PREFIX}<{key}>{}{NESTED_PREFIX}</{key}>", self.write(value));
        match (value, self) {
            (Value::String(text), _) => text.clone(),
            (Value::Array(items), Self::Nested) => items.iter().map(|item| tagged("item", item)).collect(),
            (Value::Object(members), Self::Nested) => members.iter().map(|(key, value)| tagged(key, value)).collect(),
            _ => dumps(value),
        }
    }

    pub(super) fn parse(self, text: &str, schema: &Value, root: &Value) -> Value {
        match (self, text.strip_prefix("<![CDATA[").and_then(|text| text.strip_suffix("]]>"))) {
            (Self::Cdata, Some(string)) => string.into(),
            (Self::Nested, _) => parse_nested(text, schema, root, 0),
            _ => parse_bare(text, &allowed_types(schema, root)),
        }
    }
}

/// Reads a value as JSON, unless it is not JSON or the schema allows a string but not the value's JSON type.
fn parse_bare(text: &str, allowed: &[&str]) -> Value {
    // Templates print Python's constants, lists and dictionaries, so models write them too.
    let as_json = match text.trim() {
        "True" => "true",
        "False" => "false",
        "None" => "null",
        other => other,
    };
    let is_integer = as_json.trim_start_matches('-').bytes().all(|byte| byte.is_ascii_digit());
    let fits = |value: &Value| {
        let is_allowed = allowed.contains(&type_of(value)) || (is_integer && allowed.contains(&"integer"));
        !value.is_string() && (is_allowed || !allowed.contains(&"string"))
    };
    let value = serde_json::from_str(as_json).ok().or_else(|| LiteralReader::parse(text));
    value.filter(fits).unwrap_or_else(|| text.into())
}

fn parse_nested(text: &str, schema: &Value, root: &Value, depth: usize) -> Value {
    let schema = schema::referenced(schema, root).unwrap_or(schema);
    let allowed = allowed_types(schema, root);
    let parse = |text, schema| parse_nested(text, schema, root, depth + 1);
    match children(text).filter(|_| depth < MAX_NESTING) {
        Some(children) if children.is_empty() && allowed.contains(&"array") => Value::Array(Vec::new()),
        Some(children) if children.is_empty() && allowed.contains(&"object") => Map::new().into(),
        // The template writes nothing for null.
        Some(children) if children.is_empty() && !allowed.contains(&"string") => Value::Null,
        Some(children) if children.is_empty() => text.into(),
        Some(children) if children.iter().all(|(key, _)| *key == "item") && !allowed.contains(&"object") => {
            children.into_iter().map(|(_, text)| parse(text, &schema["items"])).collect()
        }
        Some(children) => {
            children.into_iter().map(|(key, text)| (key, parse(text, &schema["properties"][key]))).collect()
        }
        None => parse_bare(text, &allowed),
    }
}

/// The name and text of each outermost element. `None` if the text is not a series of elements.
fn children(text: &str) -> Option<Vec<(&str, &str)>> {
    let (mut children, mut depth, mut start) = (Vec::new(), 0_usize, 0);
    for (offset, _) in text.match_indices(NESTED_PREFIX) {
        let (name, after) = text[offset + NESTED_PREFIX.len()..].strip_prefix('<')?.split_once('>')?;
        let is_closing = name.starts_with('/');
        depth = if is_closing { depth.checked_sub(1)? } else { depth + 1 };
        match (is_closing, depth) {
            (false, 1) => start = text.len() - after.len(),
            (true, 0) => children.push((&name[1..], text.get(start..offset)?)),
            _ => {}
        }
    }
    (depth == 0 && (text.is_empty() || text.trim_start().starts_with(NESTED_PREFIX))).then_some(children)
}
