//! The file of `/save` and `/load`: the `model` and `messages` of a chat completion request.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use packwise_text::{Conversation, ImageData, Message, Role, ToolCall};
use serde_json::{Value, json};

use super::transcript::Transcript;
use crate::input;

const MAX_BYTES: u64 = 256 << 20;

pub(super) fn to_text(transcript: &Transcript, model: &str) -> Result<String> {
    let messages: Value = transcript.messages_from(0).iter().map(message_json).collect();
    let text = format!("{:#}\n", json!({"model": model, "messages": messages}));
    ensure!(
        text.len() as u64 <= MAX_BYTES,
        "with its images, this chat is over the {} MiB that /load takes",
        MAX_BYTES >> 20
    );
    Ok(text)
}

/// Takes a bare list of messages too.
pub(super) fn read(path: &Path) -> Result<Transcript> {
    let json = input::read_json(path, MAX_BYTES)?;
    let messages = json.get("messages").unwrap_or(&json);
    let chat = Conversation::from_request(&json!({"messages": messages})).and_then(|conversation| conversation.parse());
    let mut messages = chat.with_context(|| format!("{} is not a saved chat", path.display()))?.messages;
    let keys = json.as_object().into_iter().flat_map(|fields| fields.keys().map(String::as_str));
    let unused: Vec<&str> = keys.filter(|key| !["model", "messages"].contains(key)).collect();
    if !unused.is_empty() {
        tracing::warn!("only the messages of {} are used, and not its {}", path.display(), unused.join(", "));
    }
    let has_system = messages.first().is_some_and(|first| first.role == Role::System && first.images.is_empty());
    let system = has_system.then(|| messages.remove(0).content);
    Ok(Transcript { system, messages, start: 0 })
}

fn message_json(message: &Message) -> Value {
    let role = match message.role {
        Role::System => "system",
        Role::User => "user",
        Role::Assistant => "assistant",
        Role::Tool => "tool",
    };
    let mut json = json!({"role": role, "content": content_json(message)});
    for (key, text) in
        [("reasoning_content", &message.reasoning), ("name", &message.name), ("tool_call_id", &message.tool_call_id)]
    {
        if !text.is_empty() {
            json[key] = text.as_str().into();
        }
    }
    if !message.tool_calls.is_empty() {
        let call_json = |call: &ToolCall| json!({"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments.to_string()}});
        json["tool_calls"] = message.tool_calls.iter().map(call_json).collect();
    }
    json
}

/// The text, or with images, a list of parts.
fn content_json(message: &Message) -> Value {
    if message.images.is_empty() {
        return message.content.as_str().into();
    }
    let image_at = |line: &str| message.images.iter().find(|image| image.marker() == line);
    let lines: Vec<&str> = message.content.split('\n').collect();
    let parts = lines.chunk_by(|first, second| image_at(first).or(image_at(second)).is_none());
    let part_json = |lines: &[&str]| match image_at(lines[0]) {
        Some(image) => image_json(image),
        None => json!({"type": "text", "text": lines.join("\n")}),
    };
    parts.map(part_json).collect()
}

fn image_json(image: &ImageData) -> Value {
    let kind = match image.bytes.first() {
        Some(0xFF) => "jpeg",
        Some(b'G') => "gif",
        Some(b'R') => "webp",
        _ => "png",
    };
    let url = format!("data:image/{kind};base64,{}", BASE64_STANDARD.encode(&image.bytes));
    json!({"type": "image_url", "image_url": {"url": url, "detail": if image.is_low_detail { "low" } else { "auto" }}})
}
