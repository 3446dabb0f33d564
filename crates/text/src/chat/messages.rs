//! Brings messages as OpenAI clients send them into the one shape that templates expect, then works around what a
//! given template cannot express, so that nothing a client sent is dropped.

use serde_json::{Value, json};

use super::dialect::{CALL_CLOSE, CALL_OPEN, CallForm, Dialect};
use super::jinja::dumps;
use crate::{Error, Tokenizer};

#[derive(Clone, Default)]
pub(super) struct Message {
    role: &'static str,
    content: String,
    reasoning: String,
    /// Each as `{"id", "type", "function": {"name", "arguments"}}`, with the arguments parsed.
    calls: Vec<Value>,
    name: Option<String>,
    call_id: Option<String>,
}

/// What a template was seen to render without complaint or loss.
#[derive(Clone, Copy)]
pub(super) struct Abilities {
    pub system_first: bool,
    pub system_later: bool,
    pub repeated_roles: bool,
}

pub(super) fn parse(messages: &[Value], tokenizer: &Tokenizer) -> Result<Vec<Message>, Error> {
    if messages.is_empty() {
        return Err(Error::Conversation("messages is empty".into()));
    }
    let parse = |(position, message)| {
        parse_one(message, tokenizer).map_err(|problem| Error::Conversation(format!("messages[{position}] {problem}")))
    };
    messages.iter().enumerate().map(parse).collect()
}

fn parse_one(message: &Value, tokenizer: &Tokenizer) -> Result<Message, String> {
    let role = match message["role"].as_str() {
        Some("system" | "developer") => "system",
        Some("user") => "user",
        Some("assistant") => "assistant",
        Some("tool" | "function") => "tool",
        _ => return Err(format!("has the role {}; use system, developer, user, assistant or tool", message["role"])),
    };
    let mut content = match &message["content"] {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        Value::Array(parts) => parts.iter().map(text_of_part).collect::<Result<Vec<_>, _>>()?.join("\n"),
        _ => return Err("has content that is not a string, a list of parts or null".into()),
    };
    // What a user types or a tool reads must not be able to end its message and begin another.
    if matches!(role, "user" | "tool") {
        content = tokenizer.escape_control_tokens(&content);
    }
    let text = |key: &str| message[key].as_str().map(str::to_owned);
    let calls = message["tool_calls"].as_array().into_iter().flatten();
    Ok(Message {
        role,
        content,
        reasoning: ["reasoning_content", "reasoning", "thinking"].into_iter().find_map(text).unwrap_or_default(),
        calls: calls.map(parse_call).collect::<Result<_, _>>()?,
        name: text("name"),
        call_id: text("tool_call_id"),
    })
}

fn text_of_part(part: &Value) -> Result<&str, String> {
    let text = [part, &part["text"], &part["refusal"]].into_iter().find_map(Value::as_str);
    text.ok_or_else(|| format!("has a part of the type {}; only text is supported", part["type"]))
}

fn parse_call(call: &Value) -> Result<Value, String> {
    let name = call["function"]["name"].as_str().ok_or("has a tool call without function.name")?;
    let arguments = match &call["function"]["arguments"] {
        Value::Null => json!({}),
        Value::String(text) if text.trim().is_empty() => json!({}),
        Value::String(text) => serde_json::from_str(text).unwrap_or_default(),
        parsed => parsed.clone(),
    };
    if !arguments.is_object() {
        return Err(format!("has a call to {name} whose arguments are not a JSON object"));
    }
    let id = call["id"].as_str().unwrap_or_default();
    Ok(json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}))
}

/// The messages as the template should get them. `tools` are written into them if the template cannot list tools.
pub(super) fn adapt(mut messages: Vec<Message>, tools: &[Value], dialect: Dialect, can: Abilities) -> Vec<Value> {
    if !dialect.native_tools {
        write_tools_as_text(&mut messages, tools);
    } else if matches!(dialect.calls, CallForm::Llama3 | CallForm::Harmony) {
        messages = one_call_at_a_time(messages);
    }
    let mut adapted: Vec<Message> = Vec::new();
    for mut message in messages {
        let is_leading = adapted.iter().all(|earlier| earlier.role == "system");
        // Moving a late system message to the top would change the whole prompt, and so defeat the prefix cache.
        if message.role == "system" && !if is_leading { can.system_first } else { can.system_later } {
            message.role = "user";
        }
        let joins = message.role == "system" || (!can.repeated_roles && message.role != "tool");
        match adapted.last_mut().filter(|last| joins && last.role == message.role && last.calls.is_empty()) {
            Some(last) => {
                add_paragraph(&mut last.content, &message.content);
                last.calls = message.calls;
            }
            None => adapted.push(message),
        }
    }
    adapted.into_iter().map(|message| message.into_json(dialect)).collect()
}

/// The tools as the template should get them.
pub(super) fn tools_for_template(tools: &[Value], dialect: Dialect) -> Vec<Value> {
    let mut tools = if dialect.native_tools { tools.to_vec() } else { Vec::new() };
    // The protocol makes a description optional, and gpt-oss's template fails without one.
    for tool in tools.iter_mut().filter(|_| dialect.calls == CallForm::Harmony) {
        if let Some(Value::Object(function)) = tool.get_mut("function") {
            function.entry("description").or_insert("".into());
        }
    }
    tools
}

fn add_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}

/// Teaches the Hermes form, which most instruction-tuned models can follow, to a model whose template has no form
/// that we can read.
fn write_tools_as_text(messages: &mut Vec<Message>, tools: &[Value]) {
    for message in messages.iter_mut() {
        for call in std::mem::take(&mut message.calls) {
            let call = format!("{CALL_OPEN}\n{}\n{CALL_CLOSE}", dumps(&call["function"]));
            add_paragraph(&mut message.content, &call);
        }
        if message.role == "tool" {
            let content = format!("<tool_response>\n{}\n</tool_response>", message.content);
            *message = Message { role: "user", content, ..Message::default() };
        }
    }
    if !tools.is_empty() {
        let listed = tools.iter().map(dumps).collect::<Vec<_>>().join("\n");
        let content = format!(
            "You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n\
             {CALL_OPEN}\n{{\"name\": \"its name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n{CALL_CLOSE}"
        );
        let after_system = messages.iter().take_while(|message| message.role == "system").count();
        messages.insert(after_system, Message { role: "system", content, ..Message::default() });
    }
}

/// Turns a message with several calls into one message for each, followed by its result.
fn one_call_at_a_time(messages: Vec<Message>) -> Vec<Message> {
    let (mut spread, mut rest) = (Vec::new(), messages.into_iter().peekable());
    while let Some(mut message) = rest.next() {
        if message.calls.len() < 2 {
            spread.push(message);
            continue;
        }
        let mut results: Vec<Message> = std::iter::from_fn(|| rest.next_if(|next| next.role == "tool")).collect();
        for call in std::mem::take(&mut message.calls) {
            let result = results.iter().position(|result| result.call_id.as_deref() == call["id"].as_str());
            spread.push(Message { role: "assistant", calls: vec![call], ..std::mem::take(&mut message) });
            spread.extend(result.map(|position| results.remove(position)));
        }
        spread.extend(results);
    }
    spread
}

impl Message {
    /// Absent fields are left out, because templates ask `"tool_calls" in message`.
    fn into_json(mut self, dialect: Dialect) -> Value {
        let is_harmony = dialect.calls == CallForm::Harmony;
        if is_harmony && !self.calls.is_empty() {
            // Its template has room for one text before a call.
            add_paragraph(&mut self.reasoning, &std::mem::take(&mut self.content));
        }
        let mut message = json!({"role": self.role, "content": self.content});
        let texts = [
            (if is_harmony { "thinking" } else { "reasoning_content" }, Some(self.reasoning)),
            ("name", self.name),
            ("tool_call_id", self.call_id),
        ];
        for (key, text) in texts {
            if let Some(text) = text.filter(|text| !text.is_empty()) {
                message[key] = text.into();
            }
        }
        if !self.calls.is_empty() {
            message["tool_calls"] = self.calls.into();
        }
        message
    }
}
