//! Rewrites valid tools on which a template fails. Templates assume keys that are optional, and those that print a
//! function's signature know only a part of JSON Schema.

use serde_json::{Map, Value, json};

use crate::jinja::dumps;
use crate::message::append_paragraph;
use crate::tool_calls::{parameters, tool_name};

/// Each tool with the least change that `renders` accepts. `None` if no tool needs a change, or none helps.
pub(super) fn repair(tools: &[Value], renders: impl Fn(&Value) -> bool) -> Option<Vec<Value>> {
    let repair_one = |tool: &Value| {
        if renders(tool) {
            return Some(tool.clone());
        }
        let completed = with_optional_keys(tool)?;
        if renders(&completed) {
            return Some(completed);
        }
        let described = Some(with_schema_in_description(completed, &parameters(tool))).filter(&renders)?;
        tracing::warn!(
            "the chat template fails on the parameters of the tool {:?}, so its description shows them as JSON Schema",
            tool_name(tool)
        );
        Some(described)
    };
    tools.iter().map(repair_one).collect::<Option<Vec<_>>>().filter(|repaired| repaired != tools)
}

fn with_optional_keys(tool: &Value) -> Option<Value> {
    let (mut schema, mut tool) = (parameters(tool), tool.clone());
    let keywords = schema.as_object_mut()?;
    fill(keywords, "properties", json!({}));
    fill(keywords, "required", json!([]));
    for property in keywords["properties"].as_object_mut()?.values_mut().filter_map(Value::as_object_mut) {
        fill(property, "description", json!(""));
    }
    let function = tool.get_mut("function")?.as_object_mut()?;
    fill(function, "description", json!(""));
    function.insert("parameters".into(), schema);
    Some(tool)
}

fn fill(object: &mut Map<String, Value>, key: &str, value: Value) {
    if object.get(key).is_none_or(Value::is_null) {
        object.insert(key.into(), value);
    }
}

fn with_schema_in_description(mut tool: Value, schema: &Value) -> Value {
    let function = &mut tool["function"];
    let mut description = function["description"].as_str().unwrap_or_default().to_owned();
    append_paragraph(&mut description, &format!("Its arguments follow this JSON Schema: {}", dumps(schema)));
    function["description"] = description.into();
    function["parameters"] = json!({"type": "object", "properties": {}, "required": []});
    tool
}
