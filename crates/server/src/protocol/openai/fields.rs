//! Reads the request fields that several of OpenAI's protocols have.

use packwise_text::{ChatInput, Role};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::protocol::fields;
use crate::protocol::json_body::{Fields, JsonBody};
use crate::request::{Format, GenerationRequest, RequestInput, ToolChoice};

const MAX_CHOICES: usize = 128;
/// The names of the limit on generated tokens: OpenAI's three, and llama.cpp's.
const TOKEN_LIMITS: [&str; 4] = ["max_output_tokens", "max_completion_tokens", "max_tokens", "n_predict"];

/// A request for one choice. `format` is the response format, wherever the protocol keeps it.
pub(super) fn generation_request(
    body: &JsonBody,
    model: &LoadedModel,
    input: RequestInput,
    format: &Value,
    default_max_tokens: usize,
) -> Result<GenerationRequest, ApiError> {
    let mut request = fields::generation_request(body, model, input, body.flag("stream")?)?;
    request.params.max_tokens =
        fields::token_limit(body, &TOKEN_LIMITS)?.or(model.settings.max_tokens).unwrap_or(default_max_tokens);
    let budget = fields::token_limit(body.object("reasoning")?, &["max_tokens"])?;
    request.params.thinking_budget = request.params.thinking_budget.or(budget);
    if let Some(schema) = response_schema(format)? {
        fields::set_format(&mut request, "response_format", Format::JsonSchema(schema))?;
    }
    Ok(request)
}

pub(super) fn n(body: &JsonBody) -> Result<usize, ApiError> {
    Ok(body.integer_in("n", 1..=MAX_CHOICES)?.unwrap_or(1))
}

/// Reads the fields that set the template's variables, and `continue_final_message`.
pub(super) fn add_template_settings(chat: &mut ChatInput, body: &JsonBody) -> Result<(), ApiError> {
    let reasoning = body.object("reasoning")?;
    let effort = body.field("reasoning_effort")?.or(reasoning.field("effort")?);
    effort.into_iter().for_each(|effort| chat.set_reasoning_effort(effort));
    chat.continue_final_message = body.flag("continue_final_message")?;
    if chat.continue_final_message && chat.messages.last().is_none_or(|last| last.role != Role::Assistant) {
        let message = "continue_final_message needs a last message with the role assistant";
        return Err(ApiError::invalid("continue_final_message", message));
    }
    let verbosity = body.field::<&str>("verbosity")?.or(body.object("text")?.field("verbosity")?);
    let thinks = body.field::<bool>("enable_thinking")?.or(reasoning.field("enabled")?);
    let asks_for_reply = body.field::<bool>("add_generation_prompt")?;
    for (name, value) in [
        ("verbosity", json!(verbosity)),
        ("enable_thinking", json!(thinks)),
        ("add_generation_prompt", json!(asks_for_reply)),
    ] {
        if !value.is_null() {
            chat.variables.insert(name.into(), value);
        }
    }
    match &body["chat_template_kwargs"] {
        Value::Null => {}
        Value::Object(variables) => chat.variables.extend(variables.clone()),
        _ => return Err(ApiError::invalid("messages", "chat_template_kwargs must be an object")),
    }
    Ok(())
}

/// `function` is the name of the function that `choice` names, if it names one.
pub(super) fn tool_choice(choice: &Value, function: Option<String>) -> Result<ToolChoice, ApiError> {
    if let Some(name) = function {
        return Ok(ToolChoice::Function(name));
    }
    match choice.as_str() {
        None if choice.is_null() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(ApiError::invalid("tool_choice", "tool_choice must be none, auto, required or one function")),
    }
}

/// Chat completions keep a schema under `json_schema`, and Responses and llama.cpp beside the type.
fn response_schema(format: &Value) -> Result<Option<Value>, ApiError> {
    let schema = [&format["json_schema"]["schema"], &format["schema"]].into_iter().find(|schema| !schema.is_null());
    match (format["type"].as_str(), schema) {
        _ if format.is_null() => Ok(None),
        (Some("text"), None) => Ok(None),
        (Some("json_object"), None) => Ok(Some(json!({"type": "object"}))),
        (Some("json_object" | "json_schema"), Some(schema)) if schema.is_object() => Ok(Some(schema.clone())),
        _ => {
            let message = "response_format must have the type text, json_object, or json_schema with a schema";
            Err(ApiError::invalid("response_format", message))
        }
    }
}
