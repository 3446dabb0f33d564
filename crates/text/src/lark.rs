//! Pieces of grammars in llguidance's dialect of Lark. They match text, not token ids.

use serde_json::{Value, json};

/// An expression that matches exactly this text.
pub(crate) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// Defines the rule `name`: any text, up to and including the first `end`.
pub(crate) fn text_rule(name: &str, end: &str) -> String {
    format!("{name}[lazy]: /(?s:.*)/ {}\n", literal(end))
}

/// Defines the rule `name`: `prefix`, then JSON that fits `schema`, then `suffix`.
///
/// The JSON's whitespace is fixed, because a model that may pad without limit sometimes does.
pub(crate) fn json_rule(name: &str, prefix: &str, schema: &Value, suffix: &str) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true});
    format!("{name}: {} {name}_json {}\n{name}_json: %json {schema}\n", literal(prefix), literal(suffix))
}
