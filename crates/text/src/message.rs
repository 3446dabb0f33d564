//! Messages and their parts, independent of any protocol or chat template.

use serde_json::{Map, Value, json};

use crate::ImageData;

/// What a chat template is applied to.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ChatInput {
    pub messages: Vec<Message>,
    /// As templates expect them: `{"type": "function", "function": {"name", "description", "parameters"}}`.
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
    /// Leave the last message open, so that the reply continues it.
    pub continue_final_message: bool,
}

impl ChatInput {
    /// Sets the template's `enable_thinking` and `reasoning_effort`. Models with effort levels cannot turn reasoning
    /// off, so `none` gives them the lowest level.
    pub fn set_reasoning_effort(&mut self, effort: &str) {
        self.variables.extend(reasoning_variables(effort));
    }

    pub fn images(&self) -> impl Iterator<Item = &ImageData> {
        self.messages.iter().flat_map(|message| &message.images)
    }
}

pub(crate) fn reasoning_variables(effort: &str) -> [(String, Value); 2] {
    let level = if matches!(effort, "none" | "minimal") { "low" } else { effort };
    [("enable_thinking".into(), (effort != "none").into()), ("reasoning_effort".into(), level.into())]
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    System,
    User,
    Assistant,
    Tool,
}

/// One message of a conversation. Text that it does not have is empty.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Message {
    pub role: Role,
    pub content: String,
    /// `content` has the [marker](ImageData::marker) of each.
    pub images: Vec<ImageData>,
    pub reasoning: String,
    pub tool_calls: Vec<ToolCall>,
    /// The name of the speaker or the tool.
    pub name: String,
    /// In a tool's message, the id of the call that it answers.
    pub tool_call_id: String,
}

impl Message {
    pub fn new(role: Role, content: impl Into<String>) -> Self {
        Self {
            role,
            content: content.into(),
            images: Vec::new(),
            reasoning: String::new(),
            tool_calls: Vec::new(),
            name: String::new(),
            tool_call_id: String::new(),
        }
    }

    /// Puts images before the content.
    pub fn prepend_images(&mut self, images: Vec<ImageData>) {
        self.content =
            images.iter().map(ImageData::marker).chain([self.content.as_str()]).collect::<Vec<_>>().join("\n");
        self.images.splice(..0, images);
    }

    /// The message as a template reads it. Empty fields are left out, because templates ask `"tool_calls" in message`.
    pub(crate) fn into_template_json(self, reasoning_key: &str) -> Value {
        let role = match self.role {
            Role::System => "system",
            Role::User => "user",
            Role::Assistant => "assistant",
            Role::Tool => "tool",
        };
        let mut message = json!({"role": role, "content": self.content});
        for (key, text) in [(reasoning_key, self.reasoning), ("name", self.name), ("tool_call_id", self.tool_call_id)] {
            if !text.is_empty() {
                message[key] = text.into();
            }
        }
        if !self.tool_calls.is_empty() {
            let to_json =
                |call: &ToolCall| json!({"id": call.id, "type": "function", "function": call.function_json()});
            message["tool_calls"] = self.tool_calls.iter().map(to_json).collect();
        }
        message
    }
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
    /// Empty in a call that was parsed from a reply.
    pub id: String,
}

impl ToolCall {
    /// A call with no id. `None` if `arguments` is not an object.
    pub fn new(name: &str, arguments: Value) -> Option<Self> {
        arguments.is_object().then(|| Self { name: name.to_owned(), arguments, id: String::new() })
    }

    pub(crate) fn function_json(&self) -> Value {
        json!({"name": self.name, "arguments": self.arguments})
    }
}

/// A piece of a streamed reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(ToolCall),
}

pub(crate) fn append_paragraph(text: &mut String, paragraph: &str) {
    if !text.is_empty() && !paragraph.is_empty() {
        *text += "\n\n";
    }
    *text += paragraph;
}
