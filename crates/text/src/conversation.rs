//! Reads messages in the JSON form of OpenAI's chat completions, which transformers uses too.

use serde_json::{Map, Value, json};

use crate::error::Error;
use crate::image::{ImageData, ImageDataError};
use crate::message::{ChatInput, Message, Role, ToolCall, reasoning_variables};

/// Messages and tools in the JSON form of OpenAI's chat completions. [`ChatInput`] is the typed form.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// As [`ChatInput::continue_final_message`].
    pub continue_final_message: bool,
}

impl Conversation {
    /// Reads `messages`, `tools`, `reasoning_effort`, `chat_template_kwargs` and `continue_final_message` from a chat
    /// completion request.
    pub fn from_request(request: &Value) -> Result<Self, Error> {
        let invalid = |message: &str| Error::Conversation(message.into());
        let mut conversation = Self::default();
        conversation.messages.clone_from(request["messages"].as_array().ok_or(invalid("messages must be a list"))?);
        match &request["tools"] {
            Value::Null => {}
            Value::Array(tools) if tools.iter().all(|tool| tool["function"]["name"].is_string()) => {
                conversation.tools.clone_from(tools);
            }
            _ => return Err(invalid("tools must be a list of functions, each with function.name")),
        }
        match &request["reasoning_effort"] {
            Value::Null => {}
            Value::String(effort) => conversation.set_reasoning_effort(effort),
            _ => return Err(invalid("reasoning_effort must be a string such as none, low, medium or high")),
        }
        match &request["chat_template_kwargs"] {
            Value::Null => {}
            Value::Object(variables) => conversation.variables.extend(variables.clone()),
            _ => return Err(invalid("chat_template_kwargs must be an object")),
        }
        match request["continue_final_message"] {
            Value::Null => {}
            Value::Bool(flag) => conversation.continue_final_message = flag,
            _ => return Err(invalid("continue_final_message must be true or false")),
        }
        Ok(conversation)
    }

    /// As [`ChatInput::set_reasoning_effort`].
    pub fn set_reasoning_effort(&mut self, effort: &str) {
        self.variables.extend(reasoning_variables(effort));
    }

    /// Checks the messages, and gives the typed form.
    pub fn parse(&self) -> Result<ChatInput, Error> {
        let parse = |(index, message)| {
            parse_message(message).map_err(|error| Error::Conversation(format!("messages[{index}] {error}")))
        };
        let messages = self.messages.iter().enumerate().map(parse).collect::<Result<_, _>>()?;
        Ok(ChatInput {
            messages,
            tools: self.tools.clone(),
            variables: self.variables.clone(),
            continue_final_message: self.continue_final_message,
        })
    }
}

/// What is wrong with a message. Its text is meant to follow the message's location, such as `messages[3]`.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum MessageError {
    #[error("has the role {0}; use system, developer, user, assistant or tool")]
    Role(Value),
    #[error("has content that is not a string, a list of parts or null")]
    Content,
    #[error("has a part of the type {0}; only text and images are supported")]
    PartType(Value),
    #[error(transparent)]
    Image(#[from] ImageDataError),
    #[error("has a tool call without a function name")]
    UnnamedCall,
}

impl Message {
    /// A message from the values of `role` and `content` in OpenAI's protocols.
    pub fn from_json(role: &Value, content: &Value) -> Result<Self, MessageError> {
        let role = match role.as_str() {
            Some("system" | "developer") => Role::System,
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            Some("tool" | "function") => Role::Tool,
            _ => return Err(MessageError::Role(role.clone())),
        };
        let mut images = Vec::new();
        let read_part = |part| read_part(part, &mut images);
        let content = match content {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            Value::Array(parts) => parts.iter().map(read_part).collect::<Result<Vec<_>, _>>()?.join("\n"),
            _ => return Err(MessageError::Content),
        };
        Ok(Self { images, ..Self::new(role, content) })
    }
}

impl ToolCall {
    /// A call from its id and an object with `name` and `arguments`. The arguments may be an object or its JSON text.
    /// Any others, as of a call that was cut off, are kept as text under the key `invalid_arguments`.
    pub fn from_json(id: &Value, function: &Value) -> Result<Self, MessageError> {
        let name = function["name"].as_str().ok_or(MessageError::UnnamedCall)?;
        let arguments = match &function["arguments"] {
            Value::Null => json!({}),
            Value::String(text) if text.trim().is_empty() => json!({}),
            Value::String(text) => serde_json::from_str(text).unwrap_or_else(|_| text.as_str().into()),
            parsed => parsed.clone(),
        };
        let arguments = if arguments.is_object() { arguments } else { json!({"invalid_arguments": arguments}) };
        Ok(Self { name: name.to_owned(), arguments, id: id.as_str().unwrap_or_default().to_owned() })
    }
}

fn parse_message(json: &Value) -> Result<Message, MessageError> {
    let message = Message::from_json(&json["role"], &json["content"])?;
    let text = |key: &str| json[key].as_str().map(str::to_owned);
    let calls = json["tool_calls"].as_array().into_iter().flatten();
    Ok(Message {
        reasoning: ["reasoning_content", "reasoning", "thinking"].into_iter().find_map(text).unwrap_or_default(),
        tool_calls: calls.map(|call| ToolCall::from_json(&call["id"], &call["function"])).collect::<Result<_, _>>()?,
        name: text("name").unwrap_or_default(),
        tool_call_id: text("tool_call_id").unwrap_or_default(),
        ..message
    })
}

/// A part's text. An image is added to `images`, and gives its marker.
fn read_part(part: &Value, images: &mut Vec<ImageData>) -> Result<String, MessageError> {
    if matches!(part["type"].as_str(), Some("image_url" | "input_image" | "image")) {
        let url = [&part["image_url"]["url"], &part["image_url"], &part["url"]].into_iter().find_map(Value::as_str);
        let mut image = ImageData::from_data_url(url.unwrap_or_default())?;
        image.is_low_detail = part["image_url"]["detail"] == "low" || part["detail"] == "low";
        let marker = image.marker().to_owned();
        images.push(image);
        return Ok(marker);
    }
    let text = [part, &part["text"], &part["refusal"]].into_iter().find_map(Value::as_str);
    text.map(str::to_owned).ok_or_else(|| MessageError::PartType(part["type"].clone()))
}
