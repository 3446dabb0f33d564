//! Conversations to prompts, through the Jinja chat template in the model's file.

mod images;
mod renderer;
mod roles;
mod tool_repair;
mod tools;

use packwise_gguf::Metadata;
use serde_json::{Map, Value, json};

use crate::conversation::Conversation;
use crate::message::{ChatInput, Message, Role};
use crate::reasoning::ReasoningTags;
use crate::reply::Section;
use crate::tokenizer::{Tokenizer, ollama, unescape};
use crate::{Error, keys};
pub use images::ImageTexts;
use renderer::Renderer;
use roles::RoleSupport;
use tools::ToolSupport;

/// Marks the end of a message that is to be continued. Both are Unicode noncharacters.
const OPEN_END: &str = "\u{FDD2}\u{FDD3}";

/// The most messages and calls in a conversation. Many templates take a time that grows with the square of their number.
const MAX_MESSAGES: usize = 10_000;

/// A rendered conversation.
#[non_exhaustive]
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
    /// Lengths of `ids` at which a later prompt is likely to diverge, so that recurrent state is worth saving there:
    /// the ends of the first message, the last user message and the last two messages.
    pub boundaries: Vec<usize>,
    /// The index among [`ImageTexts::images`] of each image in the prompt.
    pub image_order: Vec<usize>,
    /// What the reply goes on with, if the last message was left open.
    pub(crate) continues: Option<Section>,
}

/// A model's chat template.
pub struct ChatTemplate {
    renderer: Renderer,
    pub(crate) tools: ToolSupport,
    pub(crate) reasoning_tags: ReasoningTags,
    role_support: RoleSupport,
}

impl ChatTemplate {
    /// The file's template, or `None` if it has none, as with models that were not trained to chat.
    pub fn from_metadata(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>, Error> {
        let Some(source) = Self::source(metadata)? else { return Ok(None) };
        let for_tools = metadata.optional::<&str>(&format!("{}.tool_use", keys::TEMPLATE))?.unwrap_or(source);
        let renderer = Renderer::new(source, for_tools, tokenizer)?;
        let role_support = RoleSupport::probe(|roles| renderer.renders_every_message(roles));
        let tools = ToolSupport::probe(for_tools, |messages, tools| renderer.render(messages, tools, &Map::new()).ok());
        let reasoning_tags = tools.format.reasoning_tags(for_tools);
        Ok(Some(Self { renderer, tools, reasoning_tags, role_support }))
    }

    /// The Jinja source of the file's default template.
    pub fn source(metadata: &Metadata) -> Result<Option<&str>, Error> {
        Ok(metadata.optional(keys::TEMPLATE)?.or_else(|| ollama::chat_template(metadata)))
    }

    /// [`apply`](Self::apply), for messages in JSON.
    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        self.apply(tokenizer, &conversation.parse()?)
    }

    /// The prompt that asks the model for the next message.
    pub fn apply(&self, tokenizer: &Tokenizer, input: &ChatInput) -> Result<Prompt, Error> {
        self.apply_within(tokenizer, input, usize::MAX)
    }

    /// As [`apply`](Self::apply), but it gives up early, with [`Error::TooLong`], on a prompt that is far longer than
    /// `limit` tokens.
    pub fn apply_within(&self, tokenizer: &Tokenizer, input: &ChatInput, limit: usize) -> Result<Prompt, Error> {
        self.apply_with_images(tokenizer, input, &ImageTexts::default(), limit)
    }

    /// As [`apply_within`](Self::apply_within), for a conversation that may have images.
    pub fn apply_with_images(
        &self,
        tokenizer: &Tokenizer,
        input: &ChatInput,
        images: &ImageTexts,
        limit: usize,
    ) -> Result<Prompt, Error> {
        if input.images().count() != images.images.len() {
            return Err(Error::Images);
        }
        if input.messages.is_empty() {
            return Err(Error::Conversation("messages is empty".into()));
        }
        let count: usize = input.messages.iter().map(|message| 1 + message.tool_calls.len()).sum();
        if count > MAX_MESSAGES {
            let limit = format!("at most {MAX_MESSAGES} are allowed, so drop or summarize the oldest");
            return Err(Error::Conversation(format!("the conversation has {count} messages and tool calls; {limit}")));
        }
        // Templates may drop a part of what the assistant wrote, but show the other messages whole.
        let shown = input.messages.iter().filter(|message| message.role != Role::Assistant);
        tokenizer.check_length(&shown.map(|message| message.content.trim()).collect::<String>(), limit)?;

        let (mut messages, mut tools) = self.adapt(tokenizer, input)?;
        let image_order = images.place(&mut messages, |role| self.writes_image_parts(role, images.placeholder));
        let mut text = self.render(&messages, &tools, &input.variables).or_else(|error| {
            tools = tool_repair::repair(&tools, |tool| self.renders_tool(tool)).ok_or(error)?;
            self.render(&messages, &tools, &input.variables)
        })?;
        let continues = input.continue_final_message.then(|| self.leave_open(&mut text, input)).transpose()?;
        images.check(&text, &image_order)?;
        let text = images.expand(text, &image_order);
        tokenizer.check_length(&text, limit)?;
        let ids = tokenizer.encode_conversation(&text);

        let ends = message_ends(tokenizer, &ids);
        let mut boundaries: Vec<usize> = ends.iter().take(1).chain(ends.iter().rev().take(2)).copied().collect();
        // A new user message makes templates drop the reasoning since the last one, so the next prompt diverges there.
        if let Some(last_user) = messages.iter().rposition(|message| message["role"] == "user")
            && last_user + 1 < messages.len()
            && let Ok(prefix) = self.render(&messages[..=last_user], &tools, &input.variables)
        {
            let written = prefix.matches(images.placeholder).count().min(image_order.len());
            let prefix = images.expand(prefix, &image_order[..written]);
            boundaries.extend(message_ends(tokenizer, &tokenizer.encode_conversation(&prefix)).last());
        }
        Ok(Prompt { text: unescape(&text), ids, boundaries, image_order, continues })
    }

    /// Cuts the rendered text off at the end of its last message.
    fn leave_open(&self, text: &mut String, input: &ChatInput) -> Result<Section, Error> {
        let dropped =
            || Error::Conversation("the chat template drops the last message, so it cannot be continued".into());
        text.truncate(text.rfind(OPEN_END).ok_or_else(dropped)?);
        let ReasoningTags { open, close, .. } = self.reasoning_tags;
        let is_reasoning =
            |last: &Message| has_only_reasoning(last) || last.content.rfind(open) > last.content.rfind(close);
        Ok(if input.messages.last().is_some_and(is_reasoning) { Section::Reasoning } else { Section::Content })
    }

    /// The values of the template's `messages` and `tools`.
    fn adapt(&self, tokenizer: &Tokenizer, input: &ChatInput) -> Result<(Vec<Value>, Vec<Value>), Error> {
        let (mut messages, mut tools) = (input.messages.clone(), input.tools.clone());
        // Text from a user or a tool must not be able to end its message and begin another.
        for message in messages.iter_mut().filter(|message| matches!(message.role, Role::User | Role::Tool)) {
            message.content = tokenizer.escape_control_tokens(&message.content);
        }
        if let Some(last) = messages.last_mut().filter(|_| input.continue_final_message) {
            if !last.tool_calls.is_empty() {
                return Err(Error::Conversation(
                    "a message with tool calls cannot be continued; add their results".into(),
                ));
            }
            let open_text = if has_only_reasoning(last) { &mut last.reasoning } else { &mut last.content };
            *open_text += OPEN_END;
        }
        self.tools.adapt(&mut messages, &mut tools);
        let messages = self.role_support.adapt(messages).into_iter();
        Ok((messages.map(|message| self.tools.template_message(message)).collect(), tools))
    }

    /// Whether the template writes a user's message with text and an image as that text and the placeholder. Few do so
    /// for other roles, and some drop those parts without an error.
    fn writes_image_parts(&self, role: &str, placeholder: &str) -> bool {
        let content = json!([{"type": "image"}, {"type": "text", "text": "probe"}]);
        let is_written = |text: String| text.contains("probe") && text.matches(placeholder).count() == 1;
        role == "user"
            && self
                .renderer
                .render(&[json!({"role": role, "content": content})], &[], &Map::new())
                .is_ok_and(is_written)
    }

    fn renders_tool(&self, tool: &Value) -> bool {
        let question = json!({"role": "user", "content": "probe"});
        self.renderer.render(&[question], std::slice::from_ref(tool), &Map::new()).is_ok()
    }

    fn render(&self, messages: &[Value], tools: &[Value], variables: &Map<String, Value>) -> Result<String, Error> {
        self.renderer.render(messages, tools, variables).or_else(|error| {
            // Clients and templates differ on the names of the efforts, and some templates have only `none` and `high`.
            let others: &[&str] = match variables.get("reasoning_effort").and_then(Value::as_str) {
                Some("low") if variables.get("enable_thinking") == Some(&false.into()) => &["none"],
                Some("low" | "medium" | "xhigh") => &["high"],
                Some("high" | "max") => &["xhigh", "high"],
                _ => &[],
            };
            let mut variables = variables.clone();
            let with_effort = |&effort: &&str| {
                variables.insert("reasoning_effort".into(), effort.into());
                self.renderer.render(messages, tools, &variables).ok()
            };
            others.iter().find_map(with_effort).ok_or(error)
        })
    }
}

fn has_only_reasoning(message: &Message) -> bool {
    message.content.is_empty() && !message.reasoning.is_empty()
}

/// For each message, the number of ids up to its end.
fn message_ends(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<usize> {
    let harmony_end = tokenizer.special_id("<|end|>");
    let ends_a_message = |id: u32| tokenizer.end_ids().contains(&id) || Some(id) == harmony_end;
    (1..=ids.len()).filter(|&count| ends_a_message(ids[count - 1])).collect()
}
