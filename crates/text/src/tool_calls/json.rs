//! A call as one JSON object, which several formats have.

use serde_json::{Map, Value};

use crate::message::ToolCall;

/// Reads `{"name": .., "arguments": ..}`. The arguments may be absent, under `parameters`, or encoded as a string.
pub(super) fn call_from_value(mut call: Value) -> Option<ToolCall> {
    let key = ["arguments", "parameters"].into_iter().find(|key| !call[key].is_null());
    let arguments = match key.map(|key| call[key].take()) {
        None => Map::new().into(),
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        Some(arguments) => arguments,
    };
    ToolCall::new(call["name"].as_str()?, arguments)
}

pub(super) fn parse_call(text: &str) -> Option<ToolCall> {
    call_from_value(serde_json::from_str(text).ok()?)
}
