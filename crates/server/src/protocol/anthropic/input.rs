//! Reads a Messages request.

use base64::prelude::{BASE64_STANDARD, Engine};
use packwise_text::{ChatInput, ImageData, ImageDataError, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::tools::{Tools, tool_choice};
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::prepare::check_message_count;
use crate::protocol::fields;
use crate::protocol::json_body::{Fields, JsonBody};
use crate::request::{ChatRequest, Format, GenerationRequest, RequestInput};

/// Claude Code's system prompt begins with a line that starts so, and changes with every request. It is meant for the
/// API and not for the model, and in the prompt it would defeat the prefix cache.
const BILLING_LINE: &str = "x-anthropic-billing-header:";
/// Begins the signature of a thinking block whose text was omitted. The rest is that text, in base64.
const SIGNATURE_PREFIX: &str = "packwise:";

pub(super) fn signature(hidden_thinking: &str) -> String {
    format!("{SIGNATURE_PREFIX}{}", BASE64_STANDARD.encode(hidden_thinking))
}

pub(super) fn parse(body: &JsonBody, model: &LoadedModel) -> Result<GenerationRequest, ApiError> {
    let keeps_everything = |edit: &Value| edit["keep"] == "all" || edit["keep"]["type"] == "all";
    if !list(&body["context_management"]["edits"]).iter().all(keeps_everything) {
        let message = "context_management edits are not supported; shorten the conversation in the client";
        return Err(ApiError::invalid("context_management", message));
    }
    let input = RequestInput::Chat(ChatRequest::new(chat_input(body)?, tool_choice(body)?));
    let mut request = fields::generation_request(body, model, input, body.flag("stream")?)?;
    let required = || ApiError::invalid("max_tokens", "max_tokens is required");
    request.params.max_tokens = body.field("max_tokens")?.ok_or_else(required)?;
    request.params.parallel_tool_calls = !body.object("tool_choice")?.flag("disable_parallel_tool_use")?;
    request.params.thinking_budget = body.object("thinking")?.field("budget_tokens")?;
    if let Some(sequences) = body.field::<Vec<String>>("stop_sequences")? {
        if body["stop"].is_null() {
            // They replace the model's defaults.
            request.stop.clear();
        }
        request.stop.extend(sequences);
    }
    for format in
        [&body["output_config"]["format"], &body["output_format"]].into_iter().filter(|format| !format.is_null())
    {
        if format["type"] != "json_schema" || !format["schema"].is_object() {
            return Err(ApiError::invalid(
                "output_config",
                "the output format must have the type json_schema and a schema",
            ));
        }
        fields::set_format(&mut request, "output_config", Format::JsonSchema(format["schema"].clone()))?;
    }
    Ok(request)
}

pub(super) fn chat_input(body: &JsonBody) -> Result<ChatInput, ApiError> {
    let messages =
        body["messages"].as_array().ok_or_else(|| ApiError::invalid("messages", "messages must be a list"))?;
    check_message_count(messages.len())?;
    let mut reader = Reader::default();
    if !body["tools"].is_null() && !body["tools"].is_array() {
        return Err(ApiError::invalid("tools", "tools must be a list"));
    }
    list(&body["tools"]).iter().try_for_each(|tool| reader.tools.define(tool))?;
    let system =
        reader.text(&body["system"]).map_err(|problem| ApiError::invalid("system", format!("system {problem}")))?;
    let system = match system.strip_prefix(BILLING_LINE) {
        Some(rest) => rest.split_once('\n').map_or("", |(_, rest)| rest.trim_start_matches('\n')),
        None => &system,
    };
    if !system.is_empty() {
        reader.push(Message::new(Role::System, system));
    }
    for (index, message) in messages.iter().enumerate() {
        reader.add(message).map_err(|problem| ApiError::invalid("messages", format!("messages[{index}] {problem}")))?;
    }

    let mut chat = ChatInput::default();
    (chat.messages, chat.tools) = (reader.messages, reader.tools.into_offered());
    chat.continue_final_message = chat.messages.last().is_some_and(|last| last.role == Role::Assistant);
    match (body.object("thinking")?.field("type")?, body.object("output_config")?.field("effort")?) {
        (None | Some("disabled"), _) => chat.set_reasoning_effort("none"),
        (Some("enabled" | "adaptive"), Some(effort)) => chat.set_reasoning_effort(effort),
        (Some("enabled" | "adaptive"), None) => drop(chat.variables.insert("enable_thinking".into(), true.into())),
        _ => return Err(ApiError::invalid("thinking", "thinking must have the type enabled, adaptive or disabled")),
    }
    Ok(chat)
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// What is wrong with a message, in words that follow its place.
type Problem = String;

#[derive(Default)]
struct Reader {
    messages: Vec<Message>,
    tools: Tools,
    /// Images whose markers are in text that is not in a message yet.
    images: Vec<ImageData>,
}

impl Reader {
    /// Each tool result becomes a message of its own, before the rest of the message that it is in.
    fn add(&mut self, json: &Value) -> Result<(), Problem> {
        let role = match json["role"].as_str() {
            Some("user") => Role::User,
            Some("assistant") => Role::Assistant,
            Some("system") => Role::System,
            _ => return Err(format!("has the role {}; use user or assistant", json["role"])),
        };
        let Value::Array(blocks) = &json["content"] else {
            let content = self.text(&json["content"])?;
            self.push(Message::new(role, content));
            return Ok(());
        };
        let (mut message, mut texts) = (Message::new(role, ""), Vec::new());
        for block in blocks {
            match (role, block["type"].as_str().unwrap_or_default()) {
                (Role::Assistant, "thinking") => message.reasoning += &thinking(block),
                // Only the model that wrote it can read it.
                (Role::Assistant, "redacted_thinking") => {}
                (Role::Assistant, "tool_use") => {
                    let function = json!({"name": block["name"], "arguments": block["input"]});
                    message
                        .tool_calls
                        .push(ToolCall::from_json(&block["id"], &function).map_err(|error| error.to_string())?);
                }
                (Role::User, "tool_result") => {
                    let prefix = if block["is_error"] == true { "Error: " } else { "" };
                    let mut result = Message::new(Role::Tool, prefix.to_owned() + &self.text(&block["content"])?);
                    result.tool_call_id = block["tool_use_id"].as_str().unwrap_or_default().to_owned();
                    self.push(result);
                }
                (_, kind @ ("tool_addition" | "tool_removal")) => {
                    self.change_tools(&block["tool"], kind == "tool_addition")?
                }
                _ => texts.push(self.block_text(block)?),
            }
        }
        if role == Role::Assistant || blocks.is_empty() || !texts.is_empty() {
            message.content = texts.join("\n");
            self.push(message);
        }
        Ok(())
    }

    fn push(&mut self, mut message: Message) {
        message.images = self.images.extract_if(.., |image| message.content.contains(image.marker())).collect();
        self.messages.push(message);
    }

    fn change_tools(&mut self, tool: &Value, is_added: bool) -> Result<(), Problem> {
        let definition = &tool["definition"];
        if !definition.is_null() {
            self.tools.define(definition).map_err(|error| format!("adds a tool, but {error}"))?;
        }
        let name =
            definition["name"].as_str().or(tool["name"].as_str()).ok_or("adds or removes a tool without a name")?;
        self.tools.set_offered(name, is_added);
        Ok(())
    }

    /// A string, or a list of blocks that have text or are images.
    fn text(&mut self, content: &Value) -> Result<String, Problem> {
        match content {
            Value::Null => Ok(String::new()),
            Value::String(text) => Ok(text.clone()),
            Value::Array(blocks) => {
                Ok(blocks.iter().map(|block| self.block_text(block)).collect::<Result<Vec<_>, _>>()?.join("\n"))
            }
            _ => Err("has content that is not a string or a list of blocks".into()),
        }
    }

    fn block_text(&mut self, block: &Value) -> Result<String, Problem> {
        let (source, kind) = (&block["source"], block["type"].as_str().unwrap_or_default());
        let body = match kind {
            "text" if block["text"].is_string() => return self.text(&block["text"]),
            "image" => {
                let data =
                    source["data"].as_str().filter(|_| source["type"] == "base64").ok_or(ImageDataError::NotData);
                let image = data.and_then(ImageData::from_base64).map_err(|error| error.to_string())?;
                let marker = image.marker().to_owned();
                self.images.push(image);
                return Ok(marker);
            }
            "tool_reference" => {
                let name = block["tool_name"].as_str().ok_or("has a tool_reference without a tool_name")?;
                self.tools.set_offered(name, true);
                return Ok(format!("The tool {name} is now available."));
            }
            "document" if source["type"] == "text" => self.text(&source["data"])?,
            "document" if source["type"] == "content" => self.text(&source["content"])?,
            "search_result" => self.text(&block["content"])?,
            _ => {
                return Err(format!(
                    "has a block of the type {} that cannot be read here; only text and images are supported",
                    block["type"]
                ));
            }
        };
        let headings = [&block["title"], &block["context"], source].into_iter().filter_map(Value::as_str);
        Ok(headings.chain([body.as_str()]).collect::<Vec<_>>().join("\n"))
    }
}

fn thinking(block: &Value) -> String {
    let signature = block["signature"].as_str().and_then(|signature| signature.strip_prefix(SIGNATURE_PREFIX));
    let hidden = signature.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()).unwrap_or_default();
    block["thinking"].as_str().unwrap_or_default().to_owned() + &String::from_utf8_lossy(&hidden)
}
