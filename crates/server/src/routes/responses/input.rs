//! A Responses request as the chat completion request that means the same.

use serde_json::{Value, json};

use crate::error::ApiError;
use crate::request::Request;

pub(super) fn as_chat(mut request: Request) -> Result<Request, ApiError> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if !request.0[name].is_null() {
            return Err(ApiError::invalid(
                name,
                format!("This server stores nothing, so {name} cannot work. Send all the input."),
            ));
        }
    }
    let mut messages =
        Vec::from_iter(request.field::<&str>("instructions")?.map(|text| json!({"role": "system", "content": text})));
    match &request.0["input"] {
        Value::String(text) => messages.push(json!({"role": "user", "content": text})),
        Value::Array(items) => items.iter().try_for_each(|item| add_item(&mut messages, item))?,
        _ => return Err(ApiError::invalid("input", "input must be a text or a list of items")),
    }
    // Agents offer hosted tools such as web search unasked. No model here can call them, so it is not told of them.
    let tools = request.field::<Vec<Value>>("tools")?.unwrap_or_default().into_iter();
    let tools: Value = tools.filter(|tool| tool["type"] == "function").map(|tool| nested(&tool, "function")).collect();
    let (choice, format) = (&request.0["tool_choice"], &request.0["text"]["format"]);
    let fields = [
        ("messages", messages.into()),
        ("tools", tools),
        ("tool_choice", if choice["type"] == "function" { nested(choice, "function") } else { choice.clone() }),
        (
            "response_format",
            if format["type"] == "json_schema" { nested(format, "json_schema") } else { format.clone() },
        ),
        ("reasoning_effort", request.0["reasoning"]["effort"].clone()),
        ("max_completion_tokens", request.field::<u32>("max_output_tokens")?.into()),
        ("n", Value::Null),
    ];
    for (name, value) in fields {
        request.0[name] = value;
    }
    Ok(request)
}

/// Where Responses writes `{"type": T, ..fields}`, chat completions write `{"type": T, T: {..fields}}`.
fn nested(flat: &Value, kind: &str) -> Value {
    let fields = flat.as_object().into_iter().flatten().filter(|(name, value)| *name != "type" && !value.is_null());
    json!({"type": kind, kind: fields.map(|(name, value)| (name.clone(), value.clone())).collect::<Value>()})
}

/// The model's thinking, text and calls are separate items here, and one message there.
fn add_item(messages: &mut Vec<Value>, item: &Value) -> Result<(), ApiError> {
    match item["type"].as_str().unwrap_or("message") {
        "message" if item["role"] == "assistant" => {
            reply_without(messages, &["content", "tool_calls"])["content"] = item["content"].clone();
        }
        "message" => messages.push(json!({"role": item["role"], "content": item["content"]})),
        "reasoning" => {
            let parts = ["content", "summary"].map(|key| item[key].as_array().filter(|parts| !parts.is_empty()));
            let texts = parts.into_iter().flatten().take(1).flatten().filter_map(|part| part["text"].as_str());
            let reply = reply_without(messages, &["reasoning_content", "content", "tool_calls"]);
            reply["reasoning_content"] = texts.collect::<Vec<_>>().join("\n\n").into();
        }
        "function_call" => {
            let call =
                json!({"id": item["call_id"], "function": {"name": item["name"], "arguments": item["arguments"]}});
            match &mut reply_without(messages, &[])["tool_calls"] {
                Value::Array(calls) => calls.push(call),
                none => *none = json!([call]),
            }
        }
        "function_call_output" => {
            messages.push(json!({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]}));
        }
        other => {
            return Err(ApiError::invalid("input", format!("input items of the type {other:?} are not supported")));
        }
    }
    Ok(())
}

/// The last message if it is the assistant's and has none of `fields` yet, or else a new one.
fn reply_without<'a>(messages: &'a mut Vec<Value>, fields: &[&str]) -> &'a mut Value {
    let is_open = |last: &Value| last["role"] == "assistant" && fields.iter().all(|field| last[field].is_null());
    if !messages.last().is_some_and(is_open) {
        messages.push(json!({"role": "assistant"}));
    }
    let last = messages.len() - 1;
    &mut messages[last]
}
