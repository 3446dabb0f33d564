//! What the parsers and grammars need to know of a tool's JSON schema.

use std::collections::HashSet;

use serde_json::{Value, json};

/// How many subschemas, and items of a list, are searched for a parameter's types. A schema may refer to itself.
const MAX_SUBSCHEMAS: usize = 64;
/// The most bytes of a tool's schema, times the number of its properties that need a copy of it.
const MAX_COPIED_BYTES: usize = 1 << 20;
pub(super) const TYPES: [&str; 7] = ["string", "integer", "number", "boolean", "array", "object", "null"];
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

pub(crate) fn tool_name(tool: &Value) -> &str {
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
    let mut required = HashSet::new();
    let keys: Vec<&str> =
        list(object, "required").filter_map(Value::as_str).filter(|&key| required.insert(key)).collect();
    let listed = object["properties"].as_object().into_iter().flatten().map(|(key, schema)| (key.as_str(), schema));
    let unlisted = keys.iter().filter(|key| object["properties"].get(key).is_none());
    let all = listed.filter(|(_, schema)| **schema != false).chain(unlisted.map(|&key| (key, &Value::Bool(true))));
    all.map(|(key, schema)| Property { key, schema, is_required: required.contains(key) }).collect()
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

/// Whether each property that has references can be given a copy of the whole schema in little room.
pub(super) fn can_split(root: &Value) -> bool {
    let copies = properties(root).iter().filter(|property| has_references(property.schema)).count();
    copies < 2 || copies * root.to_string().len() <= MAX_COPIED_BYTES
}

fn has_references(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_references),
        Value::Object(members) => value["$ref"].is_string() || members.values().any(has_references),
        _ => false,
    }
}

/// A part of `root` as a schema of its own. If it has references, `root` goes along among its definitions.
pub(super) fn standalone(part: &Value, root: &Value) -> Value {
    let mut schema = if part.is_object() { part.clone() } else { json!({}) };
    if has_references(part) {
        redirect_references(&mut schema);
        let mut root = root.clone();
        redirect_references(&mut root);
        schema["$defs"] = json!({"root": root});
    }
    schema
}

fn redirect_references(value: &mut Value) {
    if let Some(pointer) = value["$ref"].as_str().and_then(|reference| reference.strip_prefix('#')) {
        value["$ref"] = format!("#/$defs/root{pointer}").into();
    }
    match value {
        Value::Array(items) => items.iter_mut().for_each(redirect_references),
        Value::Object(members) => members.values_mut().for_each(redirect_references),
        _ => {}
    }
}

/// The types that a schema's `type` names, each once.
pub(super) fn declared_types(schema: &Value) -> impl Iterator<Item = &'static str> {
    let named = || list(schema, "type").take(MAX_SUBSCHEMAS).chain([&schema["type"]]);
    TYPES.into_iter().filter(move |kind| named().any(|name| name == kind))
}

/// The JSON types that a schema allows. The list is empty if the schema does not say.
pub(super) fn allowed_types(schema: &Value, root: &Value) -> Vec<&'static str> {
    let (mut types, mut unvisited) = (Vec::new(), vec![schema]);
    for _ in 0..MAX_SUBSCHEMAS {
        let Some(schema) = unvisited.pop() else { break };
        let first_of = |keyword| list(schema, keyword).take(MAX_SUBSCHEMAS);
        for kind in declared_types(schema).chain(first_of("enum").chain(schema.get("const")).map(type_of)) {
            if !types.contains(&kind) {
                types.push(kind);
            }
        }
        unvisited.extend(["anyOf", "oneOf", "allOf"].into_iter().flat_map(first_of));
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
