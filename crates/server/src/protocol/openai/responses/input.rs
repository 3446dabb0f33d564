//! Reads a Responses request.
//!
//! As in chat completions, a malformed conversation has the `param` `messages`, and a bad schema `response_format`.

use packwise_text::{ChatInput, Message, MessageError, Role, ToolCall};
use serde_json::{Value, json};

use super::tools::{Tools, flat_name};
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::protocol::json_body::{Fields, JsonBody};
use crate::protocol::openai::fields;
use crate::protocol::unsupported::refuse_field;
use crate::request::{ChatRequest, GenerationRequest, RequestInput};

pub(super) fn parse(body: &JsonBody, model: &LoadedModel) -> Result<(GenerationRequest, Tools), ApiError> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if !body[name].is_null() {
            let message = format!("This server stores nothing, so {name} cannot work. Send all the input.");
            return Err(ApiError::invalid(name, message));
        }
    }
    refuse_field(body, "context_management", "shorten the conversation in the client")?;
    refuse_field(body, "response_format", "use text.format")?;
    let includes_logprobs =
        body.field::<Vec<&str>>("include")?.is_some_and(|names| names.contains(&"message.output_text.logprobs"));
    if includes_logprobs || body.field::<usize>("top_logprobs")?.is_some_and(|count| count > 0) {
        return Err(ApiError::invalid("top_logprobs", "this route gives no logprobs; use /v1/chat/completions"));
    }
    let (mut chat, mut tools) = (ChatInput::default(), Tools::default());
    tools.add_all(&body["tools"], &Value::Null)?;
    chat.messages.extend(body.field::<&str>("instructions")?.map(|text| Message::new(Role::System, text)));
    match &body["input"] {
        Value::String(text) => chat.messages.push(Message::new(Role::User, text)),
        Value::Array(items) => add_items(&mut chat.messages, &mut tools, items)?,
        _ => return Err(ApiError::invalid("input", "input must be a text or a list of items")),
    }
    chat.tools = std::mem::take(&mut tools.functions);
    fields::add_template_settings(&mut chat, body)?;

    let choice = &body["tool_choice"];
    let function = if choice["function"].is_object() { &choice["function"] } else { choice };
    let name = function["name"].as_str().map(|name| flat_name(name, &function["namespace"]));
    let input = RequestInput::Chat(ChatRequest {
        chat,
        tool_choice: fields::tool_choice(choice, name)?,
        truncates: body["truncation"] == "auto",
        left_out: std::mem::take(&mut tools.left_out),
    });
    Ok((fields::generation_request(body, model, input, &body["text"]["format"], usize::MAX)?, tools))
}

fn invalid_chat(message: impl Into<String>) -> ApiError {
    ApiError::invalid("messages", message)
}

/// The assistant's reasoning, content and calls are separate items, in that order, which make up one message.
fn add_items(messages: &mut Vec<Message>, tools: &mut Tools, items: &[Value]) -> Result<(), ApiError> {
    let mut follows_reasoning = false;
    for (index, item) in items.iter().enumerate() {
        let invalid_item = |error: MessageError| invalid_chat(format!("input[{index}] {error}"));
        let kind = item["type"].as_str().unwrap_or("message");
        match kind {
            "reasoning" => {
                let mut message = Message::new(Role::Assistant, "");
                message.reasoning = reasoning_text(item);
                messages.push(message);
            }
            "message" => {
                let message = Message::from_json(&item["role"], &item["content"]).map_err(invalid_item)?;
                match messages.last_mut() {
                    Some(last) if follows_reasoning && message.role == Role::Assistant => {
                        (last.content, last.images) = (message.content, message.images)
                    }
                    _ => messages.push(message),
                }
            }
            "function_call" | "custom_tool_call" => {
                let name = item["name"].as_str().map(|name| flat_name(name, &item["namespace"]));
                let arguments =
                    if kind == "function_call" { item["arguments"].clone() } else { json!({"input": item["input"]}) };
                let function = json!({"name": name, "arguments": arguments});
                let call = ToolCall::from_json(&item["call_id"], &function).map_err(invalid_item)?;
                let last = messages.pop_if(|last| last.role == Role::Assistant);
                let mut message = last.unwrap_or_else(|| Message::new(Role::Assistant, ""));
                message.tool_calls.push(call);
                messages.push(message);
            }
            "function_call_output" | "custom_tool_call_output" => {
                let mut message = Message::from_json(&json!("tool"), &item["output"]).map_err(invalid_item)?;
                message.tool_call_id = item["call_id"].as_str().unwrap_or_default().to_owned();
                messages.push(message);
            }
            "additional_tools" => tools.add_all(&item["tools"], &Value::Null)?,
            _ => return Err(ApiError::invalid("input", format!("input items of the type {kind:?} are not supported"))),
        }
        follows_reasoning = kind == "reasoning";
    }
    Ok(())
}

/// The item's `content`, or its `summary` if it has none.
fn reasoning_text(item: &Value) -> String {
    let parts =
        ["content", "summary"].into_iter().find_map(|key| item[key].as_array().filter(|parts| !parts.is_empty()));
    let texts: Vec<&str> = parts.into_iter().flatten().filter_map(|part| part["text"].as_str()).collect();
    texts.join("\n\n")
}
