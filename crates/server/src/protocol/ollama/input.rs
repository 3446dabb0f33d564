//! Reads a request to `/api/chat` or `/api/generate`.

use packwise_text::{ChatInput, Conversation, ImageData, Message, Role};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::prepare::check_message_count;
use crate::protocol::fields;
use crate::protocol::json_body::{Fields, JsonBody};
use crate::protocol::unsupported::refuse_field;
use crate::request::{ChatRequest, Format, GenerationRequest, RequestInput, ToolChoice};

pub(super) fn parse(body: &JsonBody, model: &LoadedModel, is_chat: bool) -> Result<GenerationRequest, ApiError> {
    let input = if is_chat { chat_request(body, messages(body)?)? } else { prompt_request(body, model)? };
    let options = body.object("options")?;
    let mut request = fields::generation_request(options, model, input, body.field("stream")?.unwrap_or(true))?;
    request.params.max_tokens =
        fields::token_limit(options, &["num_predict"])?.or(model.settings.max_tokens).unwrap_or(usize::MAX);
    request.params.logprobs = fields::chat_logprobs(body)?;
    request.params.sampling.seed = request.params.sampling.seed.filter(|_| options["seed"] != -1);
    request.context = fields::token_limit(options, &["num_ctx"])?.filter(|&tokens| tokens > 0);
    let schema = match &body["format"] {
        Value::Object(_) => body["format"].clone(),
        format if format == "json" => json!({"type": "object"}),
        format if format.is_null() || format == "" => return Ok(request),
        _ => return Err(ApiError::invalid("format", "format must be \"json\" or a JSON schema")),
    };
    fields::set_format(&mut request, "format", Format::JsonSchema(schema))?;
    Ok(request)
}

/// The messages and tools are those of OpenAI's chat completions, but for `images` and `tool_name`.
fn messages(body: &JsonBody) -> Result<ChatInput, ApiError> {
    let messages = body["messages"].as_array().map_or(&[][..], Vec::as_slice);
    check_message_count(messages.len())?;
    let chat = Conversation::from_request(body).and_then(|conversation| conversation.parse());
    let mut chat = chat.map_err(ApiError::Messages)?;
    for (index, (message, json)) in chat.messages.iter_mut().zip(messages).enumerate() {
        let images =
            images(json).map_err(|problem| ApiError::invalid("messages", format!("messages[{index}] {problem}")))?;
        message.prepend_images(images);
        if let Some(name) = json["tool_name"].as_str() {
            message.name = name.to_owned();
        }
    }
    chat.continue_final_message =
        chat.messages.last().is_some_and(|last| last.role == Role::Assistant && last.tool_calls.is_empty());
    Ok(chat)
}

fn prompt_request(body: &JsonBody, model: &LoadedModel) -> Result<RequestInput, ApiError> {
    refuse_field(body, "suffix", "write the model's own fill-in-the-middle tokens in a raw prompt")?;
    refuse_field(body, "template", "apply it yourself and set raw")?;
    refuse_field(body, "context", "use /api/chat")?;
    let system = body.field::<&str>("system")?.filter(|system| !system.is_empty());
    if body.flag("raw")? || matches!(model.chat_template(), Err(ApiError::NoChatTemplate { .. })) {
        refuse_field(body, "images", "images go through the chat template, so leave out raw")?;
        refuse_field(body, "system", "a prompt that no chat template is applied to has no system message")?;
        return Ok(RequestInput::Prompts(vec![model.encode(
            "prompt",
            body.field("prompt")?.unwrap_or_default(),
            true,
        )?]));
    }
    let mut chat = ChatInput::default();
    chat.messages.extend(system.map(|text| Message::new(Role::System, text)));
    let mut message = Message::new(Role::User, body.field::<&str>("prompt")?.unwrap_or_default());
    message
        .prepend_images(images(body).map_err(|problem| ApiError::invalid("images", format!("the request {problem}")))?);
    chat.messages.push(message);
    chat_request(body, chat)
}

/// The `images` of a message or a request, or what is wrong with them.
fn images(json: &Value) -> Result<Vec<ImageData>, String> {
    let list = json.field::<Vec<&str>>("images").map_err(|_| "has images that are not a list of strings in base64")?;
    list.into_iter().flatten().map(|text| ImageData::from_base64(text).map_err(|error| error.to_string())).collect()
}

fn chat_request(body: &JsonBody, mut chat: ChatInput) -> Result<RequestInput, ApiError> {
    match &body["think"] {
        Value::Null => {}
        Value::Bool(true) => drop(chat.variables.insert("enable_thinking".into(), true.into())),
        Value::Bool(false) => chat.set_reasoning_effort("none"),
        Value::String(effort) => chat.set_reasoning_effort(effort),
        _ => {
            return Err(ApiError::invalid(
                "think",
                "think must be true, false, or an effort such as \"low\" or \"high\"",
            ));
        }
    }
    let truncates = body.field("truncate")?.unwrap_or(true);
    Ok(RequestInput::Chat(ChatRequest { truncates, ..ChatRequest::new(chat, ToolChoice::Auto) }))
}
