//! What the parsers and grammars need to know of a tool's JSON schema.

use serde_json::{Value, json};

/// How many subschemas are searched for a parameter's types. A schema may refer to itself.
const MAX_SUBSCHEMAS: usize = 64;
/// The keywords of an object's schema that say nothing but which keys it has.
const PLAIN_KEYWORDS: [&str; 9] = [
    "type",
    "properties",
    "required",
    "additionalProperties",
    "$defs",
    "definitions",
    "$schema",
    "title",
    "description",
];

pub(super) fn name(tool: &Value) -> &str {
    tool["function"]["name"].as_str().unwrap_or_default()
}

/// The schema of a tool's arguments, which are always an object.
pub(crate) fn parameters(tool: &Value) -> Value {
    let mut schema = json!({"type": "object"});
    for (key, value) in tool["function"]["parameters"].as_object().into_iter().flatten() {
        schema[key] = value.clone();
    }
    schema
}

pub(super) struct Property<'a> {
    pub key: &'a str,
    pub schema: &'a Value,
    pub is_required: bool,
}

/// The properties of an object, and any further keys that it requires.
pub(super) fn properties(object: &Value) -> Vec<Property<'_>> {
    let required: Vec<&str> = list(object, "required").filter_map(Value::as_str).collect();
    let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let unlisted = required.iter().filter(|key| object["properties"].get(key).is_none());
    let all = listed.filter(|(_, schema)| **schema != false).chain(unlisted.map(|&key| (key, &Value::Bool(true))));
    all.map(|(key, schema)| Property { key, schema, is_required: required.contains(&key) }).collect()
}

/// Whether an object is meant to have no keys but its [`properties`].
pub(super) fn is_closed(object: &Value) -> bool {
    let has_properties = object["properties"].as_object().is_some_and(|properties| !properties.is_empty());
    object.get("additionalProperties").map_or(has_properties, |others| *others == false)
}

/// Whether an object's schema says no more than its [`properties`] do.
pub(super) fn is_plain(object: &Value) -> bool {
    let mut keywords = object.as_object().into_iter().flat_map(|object| object.keys());
    is_closed(object) && keywords.all(|keyword| PLAIN_KEYWORDS.contains(&keyword.as_str()))
}

pub(super) fn list<'a>(schema: &'a Value, keyword: &str) -> impl Iterator<Item = &'a Value> + use<'a> {
    schema[keyword].as_array().into_iter().flatten()
}

/// The part of `root` that a schema's `$ref` points to.
pub(super) fn referenced<'a>(schema: &Value, root: &'a Value) -> Option<&'a Value> {
    root.pointer(schema["$ref"].as_str()?.strip_prefix('#')?)
}

/// A part of `root` as a schema of its own. If it has references, `root` goes along among its definitions.
pub(super) fn standalone(part: &Value, root: &Value) -> Value {
    let mut schema = if part.is_object() { part.clone() } else { json!({}) };
    if redirect_references(&mut schema) {
        let mut root = root.clone();
        redirect_references(&mut root);
        schema["$defs"] = json!({"root": root});
    }
    schema
}

/// Returns whether there were any.
fn redirect_references(value: &mut Value) -> bool {
    let mut found = false;
    if let Some(pointer) = value["$ref"].as_str().and_then(|reference| reference.strip_prefix('#')) {
        value["$ref"] = format!("#/$defs/root{pointer}").into();
        found = true;
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(|item| found |= redirect_references(item)),
        Value::Object(members) => members.values_mut().for_each(|member| found |= redirect_references(member)),
        _ => {}
    }
    found
}

/// The JSON types that a schema allows. The list is empty if the schema does not say.
pub(super) fn allowed_types<'a>(schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
    let (mut types, mut unvisited) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_SUBSCHEMAS {
        let Some(schema) = unvisited.pop() else { break };
        types.extend(list(schema, "type").chain([&schema["type"]]).filter_map(Value::as_str));
        types.extend(list(schema, "enum").chain(schema.get("const")).map(|value| type_of(value)));
        unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(|keyword| list(schema, keyword)));
        unvisited.extend(referenced(schema, root));
    }
    types
}

pub(super) fn type_of(value: &Value) -> &'static str {
    match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(_) => "number",
        Value::String(_) => "string",
        Value::Array(_) => "array",
        Value::Object(_) => "object",
    }
}
