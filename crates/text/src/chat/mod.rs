//! Conversations to prompts, through the Jinja template in the model's file.

pub(crate) mod dialect;
mod jinja;
mod messages;

use minijinja::Environment;
use packwise_gguf::Metadata;
use serde_json::{Map, Value, json};

use crate::tokenizer::unescape;
use crate::{Error, Tokenizer, keys};
use dialect::Dialect;
use messages::Abilities;

const DEFAULT: &str = "default";
const FOR_TOOLS: &str = "tool_use";

/// Messages and tools in the form of OpenAI's chat completions.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Conversation {
    pub messages: Vec<Value>,
    pub tools: Vec<Value>,
    /// Further variables for the template, such as `enable_thinking`.
    pub variables: Map<String, Value>,
}

impl Conversation {
    /// Reads `messages`, `tools`, `reasoning_effort` and `chat_template_kwargs` from a chat completion request.
    pub fn from_request(request: &Value) -> Result<Self, Error> {
        let refusal = |message: &str| Error::Conversation(message.into());
        let mut conversation = Self::default();
        conversation.messages.clone_from(request["messages"].as_array().ok_or(refusal("messages must be a list"))?);
        match &request["tools"] {
            Value::Null => {}
            Value::Array(tools) if tools.iter().all(|tool| tool["function"]["name"].is_string()) => {
                conversation.tools.clone_from(tools);
            }
            _ => return Err(refusal("tools must be a list of functions, each with function.name")),
        }
        match &request["reasoning_effort"] {
            Value::Null => {}
            Value::String(effort) => conversation.set_reasoning_effort(effort),
            _ => return Err(refusal("reasoning_effort must be a string such as none, low, medium or high")),
        }
        match &request["chat_template_kwargs"] {
            Value::Null => {}
            Value::Object(variables) => conversation.variables.extend(variables.clone()),
            _ => return Err(refusal("chat_template_kwargs must be an object")),
        }
        Ok(conversation)
    }

    /// Sets both of the variables by which templates control thinking: a switch and a level. Models that have
    /// levels cannot be switched off, so `none` gives them the lowest.
    pub fn set_reasoning_effort(&mut self, effort: &str) {
        let level = if matches!(effort, "none" | "minimal") { "low" } else { effort };
        self.variables.insert("enable_thinking".into(), (effort != "none").into());
        self.variables.insert("reasoning_effort".into(), level.into());
    }
}

/// A conversation as the model reads it.
#[non_exhaustive]
pub struct Prompt {
    pub text: String,
    pub ids: Vec<u32>,
    /// The places in `ids`, each at the end of a message, from which a later prompt is most likely to differ: after
    /// the first message, the last question and the last two messages. A model's state is worth saving there.
    pub boundaries: Vec<usize>,
}

/// A model's chat template.
pub struct ChatTemplate {
    environment: Environment<'static>,
    pub(crate) dialect: Dialect,
    abilities: Abilities,
}

impl ChatTemplate {
    /// The file's template, or `None` if it has none, as with models that were not trained to chat.
    pub fn from_metadata(metadata: &Metadata, tokenizer: &Tokenizer) -> Result<Option<Self>, Error> {
        let Some(source) = metadata.optional::<&str>(keys::TEMPLATE)? else { return Ok(None) };
        let for_tools = metadata.optional::<&str>(&format!("{}.{FOR_TOOLS}", keys::TEMPLATE))?.unwrap_or(source);
        let mut environment = jinja::environment();
        for (name, source) in [(DEFAULT, source), (FOR_TOOLS, for_tools)] {
            // Jinja reads every kind of line break in a template as "\n".
            let source = jinja::without_generation_tags(&source.replace("\r\n", "\n"));
            environment.add_template_owned(name, source).map_err(failure)?;
        }
        for (name, id) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            environment.add_global(name, id.and_then(|id| tokenizer.token(id)).unwrap_or_default());
        }
        let keeps = |roles: &[&str]| keeps_every_message(&environment, roles);
        let abilities = Abilities {
            system_first: keeps(&["system", "user"]),
            system_later: keeps(&["system", "user", "assistant", "system", "user"]),
            repeated_roles: keeps(&["user", "user"]),
        };
        Ok(Some(Self { environment, dialect: Dialect::of(for_tools), abilities }))
    }

    /// The prompt that asks the model for the conversation's next message.
    pub fn prompt(&self, tokenizer: &Tokenizer, conversation: &Conversation) -> Result<Prompt, Error> {
        let messages = messages::parse(&conversation.messages, tokenizer)?;
        let messages = messages::adapt(messages, &conversation.tools, self.dialect, self.abilities);
        let tools = &messages::tools_for_template(&conversation.tools, self.dialect);
        let text = self.render(&messages, tools, &conversation.variables)?;
        let ids = tokenizer.encode_conversation(&text);

        let ends = message_ends(tokenizer, &ids);
        let mut boundaries: Vec<usize> = ends.iter().take(1).chain(ends.iter().rev().take(2)).copied().collect();
        // A new question makes templates drop the thinking since the last one, however many calls ago that was.
        if let Some(question) = messages.iter().rposition(|message| message["role"] == "user")
            && question + 1 < messages.len()
            && let Ok(so_far) = self.render(&messages[..=question], tools, &conversation.variables)
        {
            boundaries.extend(message_ends(tokenizer, &tokenizer.encode_conversation(&so_far)).last());
        }
        Ok(Prompt { text: unescape(&text), ids, boundaries })
    }

    fn render(&self, messages: &[Value], tools: &[Value], variables: &Map<String, Value>) -> Result<String, Error> {
        render(&self.environment, messages, tools, variables).or_else(|refusal| {
            // Clients and templates do not agree on the name of the highest effort.
            let mut variables = variables.clone();
            match variables.get_mut("reasoning_effort") {
                Some(effort) if effort == "high" || effort == "max" => *effort = "xhigh".into(),
                Some(effort) if effort == "xhigh" => *effort = "high".into(),
                _ => return Err(refusal),
            }
            render(&self.environment, messages, tools, &variables).or(Err(refusal))
        })
    }
}

/// How many ids come up to the end of each message.
fn message_ends(tokenizer: &Tokenizer, ids: &[u32]) -> Vec<usize> {
    let harmony_end = tokenizer.special_id("<|end|>");
    let ends_a_message = |id: u32| tokenizer.end_ids().contains(&id) || Some(id) == harmony_end;
    (1..=ids.len()).filter(|&count| ends_a_message(ids[count - 1])).collect()
}

fn render(
    jinja: &Environment,
    messages: &[Value],
    tools: &[Value],
    more: &Map<String, Value>,
) -> Result<String, Error> {
    let mut variables = json!({"add_generation_prompt": true, "documents": null});
    for (name, value) in more {
        variables[name] = value.clone();
    }
    variables["messages"] = messages.into();
    variables["tools"] = if tools.is_empty() { Value::Null } else { tools.into() };
    let template = jinja.get_template(if tools.is_empty() { DEFAULT } else { FOR_TOOLS });
    template.and_then(|template| template.render(&variables)).map_err(failure)
}

fn keeps_every_message(jinja: &Environment, roles: &[&str]) -> bool {
    let marks: Vec<String> = (0..roles.len()).map(|position| format!("probe{position}")).collect();
    let messages: Vec<_> =
        roles.iter().zip(&marks).map(|(role, mark)| json!({"role": role, "content": mark})).collect();
    render(jinja, &messages, &[], &Map::new()).is_ok_and(|text| marks.iter().all(|mark| text.contains(mark)))
}

fn failure(error: minijinja::Error) -> Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    Error::Template(error.line().map_or(cause.clone(), |line| format!("{cause} (line {line})")))
}
