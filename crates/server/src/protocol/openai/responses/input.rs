//! Reads a Responses request.
//!
//! As in chat completions, a malformed conversation has the `param` `messages`, and a bad schema `response_format`.

use packwise_text::{ChatInput, Message, MessageError, Role, ToolCall};
use serde_json::{Map, Value, json};

use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::protocol::json_body::JsonBody;
use crate::protocol::openai::fields;
use crate::request::{ChatRequest, GenerationRequest, RequestInput};

pub(super) fn parse(body: &JsonBody, model: &LoadedModel) -> Result<GenerationRequest, ApiError> {
    for name in ["previous_response_id", "conversation", "prompt"] {
        if !body[name].is_null() {
            let message = format!("This server stores nothing, so {name} cannot work. Send all the input.");
            return Err(ApiError::invalid(name, message));
        }
    }
    fields::refuse_functions(body)?;
    let chat = chat_input(body)?;
    let (choice, format) = (&body["tool_choice"], &body["text"]["format"]);
    let function = if choice["type"] == "function" { choice } else { &choice["function"] };
    let tool_choice = fields::tool_choice(choice, function)?;
    let schema = fields::response_schema(format, &format["schema"], &tool_choice)?;

    let input = RequestInput::Chat(ChatRequest { chat, tool_choice, schema });
    let mut request = fields::generation_request(body, model, input)?;
    let max_output_tokens = body.field::<u32>("max_output_tokens")?.map(|limit| limit as usize);
    request.params.max_tokens = max_output_tokens.or(fields::token_limit(body, "max_tokens")?).unwrap_or(usize::MAX);
    Ok(request)
}

fn chat_input(body: &JsonBody) -> Result<ChatInput, ApiError> {
    let mut chat = ChatInput::default();
    chat.messages.extend(body.field::<&str>("instructions")?.map(|text| Message::new(Role::System, text)));
    match &body["input"] {
        Value::String(text) => chat.messages.push(Message::new(Role::User, text)),
        Value::Array(items) => add_items(&mut chat.messages, items)?,
        _ => return Err(ApiError::invalid("input", "input must be a text or a list of items")),
    }
    // Agents offer hosted tools such as web search unasked. No model here can call them, so it is not told of them.
    let tools = body.field::<Vec<Value>>("tools")?.unwrap_or_default();
    chat.tools = tools.iter().filter(|tool| tool["type"] == "function").map(template_tool).collect::<Result<_, _>>()?;
    match &body["reasoning"]["effort"] {
        Value::Null => {}
        Value::String(effort) => chat.set_reasoning_effort(effort),
        _ => return Err(invalid_chat("reasoning.effort must be a string such as none, low, medium or high")),
    }
    match &body["chat_template_kwargs"] {
        Value::Null => {}
        Value::Object(variables) => chat.variables.extend(variables.clone()),
        _ => return Err(invalid_chat("chat_template_kwargs must be an object")),
    }
    Ok(chat)
}

fn invalid_chat(message: impl Into<String>) -> ApiError {
    ApiError::invalid("messages", message)
}

/// Responses has a function's fields beside `type`, and templates expect them under `function`.
fn template_tool(tool: &Value) -> Result<Value, ApiError> {
    if !tool["name"].is_string() {
        return Err(invalid_chat("each function in tools must have a name"));
    }
    let mut function: Map<_, _> = tool.as_object().cloned().unwrap_or_default();
    function.retain(|key, value| key != "type" && !value.is_null());
    Ok(json!({"type": "function", "function": function}))
}

/// The assistant's reasoning, content and calls are separate items, in that order, which make up one message.
fn add_items(messages: &mut Vec<Message>, items: &[Value]) -> Result<(), ApiError> {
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
                        last.content = message.content
                    }
                    _ => messages.push(message),
                }
            }
            "function_call" => {
                let call = ToolCall::from_json(&item["call_id"], item).map_err(invalid_item)?;
                let last = messages.pop_if(|last| last.role == Role::Assistant);
                let mut message = last.unwrap_or_else(|| Message::new(Role::Assistant, ""));
                message.tool_calls.push(call);
                messages.push(message);
            }
            "function_call_output" => {
                let mut message = Message::from_json(&json!("tool"), &item["output"]).map_err(invalid_item)?;
                message.tool_call_id = item["call_id"].as_str().unwrap_or_default().to_owned();
                messages.push(message);
            }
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
