//! Conversations to prompts, through the Jinja chat template in the model's file.

mod roles;
mod tools;

use std::collections::BTreeMap;

use minijinja::Environment;
use packwise_gguf::Metadata;
use serde_json::{Map, Value, json};

use crate::conversation::Conversation;
use crate::message::{ChatInput, Message, Role};
use crate::reasoning::ReasoningTags;
use crate::reply::Section;
use crate::tokenizer::{Tokenizer, ollama, unescape};
use crate::{Error, jinja, keys};
use roles::RoleSupport;
use tools::ToolSupport;

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";
/// Marks the end of a message that is to be continued. Both are Unicode noncharacters.
const OPEN_END: &str = "\u{FDD2}\u{FDD3}";

/// A rendered conversation.
#[non_exhaustive]
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
    /// Lengths of `ids` at which a later prompt is likely to diverge, so that recurrent state is worth saving there:
    /// the ends of the first message, the last user message and the last two messages.
    pub boundaries: Vec<usize>,
    /// What the reply goes on with, if the last message was left open.
    pub(crate) continues: Option<Section>,
}

/// A model's chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
    pub(crate) tools: ToolSupport,
    pub(crate) reasoning_tags: ReasoningTags,
    role_support: RoleSupport,
}

impl ChatTemplate {
    /// The file's template, or `None` if it has none, as with models that were not trained to chat.
    pub fn from_metadata(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>, Error> {
        let Some(source) = Self::source(metadata)? else { return Ok(None) };
        let for_tools = metadata.optional::<&str>(&format!("{}.{TOOL_USE}", keys::TEMPLATE))?.unwrap_or(source);
        let mut environment = jinja::environment();
        for (name, source) in [(DEFAULT, source), (TOOL_USE, for_tools)] {
            // Jinja reads every kind of line break in a template as "\n".
            let source = jinja::without_generation_tags(&source.replace("\r\n", "\n"));
            environment.add_template_owned(name, source).map_err(template_error)?;
        }
        for (name, id) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            environment.add_global(name, id.and_then(|id| tokenizer.token(id)).unwrap_or_default());
        }
        let role_support = RoleSupport::probe(|roles| renders_every_message(&environment, roles));
        let tools =
            ToolSupport::probe(for_tools, |messages, tools| render(&environment, messages, tools, &Map::new()).ok());
        let reasoning_tags = tools.format.reasoning_tags(for_tools);
        Ok(Some(Self { environment, tools, reasoning_tags, role_support }))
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
        if input.messages.is_empty() {
            return Err(Error::Conversation("messages is empty".into()));
        }
        // Templates may drop a part of what the assistant wrote, but show the other messages whole.
        let shown = input.messages.iter().filter(|message| message.role != Role::Assistant);
        tokenizer.check_length(&shown.map(|message| message.content.trim()).collect::<String>(), limit)?;

        let (messages, tools) = self.adapt(tokenizer, input)?;
        let mut text = self.render(&messages, &tools, &input.variables)?;
        let continues = input.continue_final_message.then(|| self.leave_open(&mut text, input)).transpose()?;
        tokenizer.check_length(&text, limit)?;
        let ids = tokenizer.encode_conversation(&text);

        let ends = message_ends(tokenizer, &ids);
        let mut boundaries: Vec<usize> = ends.iter().take(1).chain(ends.iter().rev().take(2)).copied().collect();
        // A new user message makes templates drop the reasoning since the last one, so the next prompt diverges there.
        if let Some(last_user) = messages.iter().rposition(|message| message["role"] == "user")
            && last_user + 1 < messages.len()
            && let Ok(prefix) = self.render(&messages[..=last_user], &tools, &input.variables)
        {
            boundaries.extend(message_ends(tokenizer, &tokenizer.encode_conversation(&prefix)).last());
        }
        Ok(Prompt { text: unescape(&text), ids, boundaries, continues })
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

    fn render(&self, messages: &[Value], tools: &[Value], variables: &Map<String, Value>) -> Result<String, Error> {
        render(&self.environment, messages, tools, variables).or_else(|error| {
            // Clients and templates differ on the name of the highest effort, so try the other name.
            let mut variables = variables.clone();
            match variables.get_mut("reasoning_effort") {
                Some(effort) if effort == "high" || effort == "max" => *effort = "xhigh".into(),
                Some(effort) if effort == "xhigh" => *effort = "high".into(),
                _ => return Err(error),
            }
            render(&self.environment, messages, tools, &variables).or(Err(error))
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

fn render(
    environment: &Environment,
    messages: &[Value],
    tools: &[Value],
    extra_variables: &Map<String, Value>,
) -> Result<String, Error> {
    let list = |items: &[Value]| items.iter().map(jinja::from_json).collect::<minijinja::Value>();
    let tool_list = if tools.is_empty() { ().into() } else { list(tools) };
    let mut variables = BTreeMap::from([("add_generation_prompt", true.into()), ("documents", ().into())]);
    if !tools.is_empty() {
        // SmolLM3's template knows the tools by this name.
        variables.insert("xml_tools", tool_list.clone());
    }
    variables.extend(extra_variables.iter().map(|(name, value)| (name.as_str(), jinja::from_json(value))));
    variables.extend([("messages", list(messages)), ("tools", tool_list)]);
    let template = environment.get_template(if tools.is_empty() { DEFAULT } else { TOOL_USE });
    template.and_then(|template| template.render(minijinja::Value::from_iter(variables))).map_err(template_error)
}

fn renders_every_message(environment: &Environment, roles: &[&str]) -> bool {
    let probes: Vec<String> = (0..roles.len()).map(|position| format!("probe{position}")).collect();
    let messages: Vec<_> =
        roles.iter().zip(&probes).map(|(role, probe)| json!({"role": role, "content": probe})).collect();
    render(environment, &messages, &[], &Map::new()).is_ok_and(|text| probes.iter().all(|probe| text.contains(probe)))
}

fn template_error(error: minijinja::Error) -> Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    Error::Template(error.line().map_or(cause.clone(), |line| format!("{cause} (line {line})")))
}
