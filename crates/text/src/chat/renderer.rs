//! Runs a model's Jinja templates on messages in JSON.

use std::collections::BTreeMap;

use minijinja::Environment;
use serde_json::{Map, Value, json};

use crate::tokenizer::Tokenizer;
use crate::{Error, jinja};

const DEFAULT: &str = "default";
const TOOL_USE: &str = "tool_use";

/// What a template needs in each message.
#[derive(Clone, Copy)]
enum MessageShape {
    Plain,
    /// An assistant's message has `reasoning_content`, even if it is empty.
    WithReasoning,
    /// Content is a list of parts, as in the templates of some vision models.
    Parts,
}

pub(super) struct Renderer {
    environment: Environment<'static>,
    shape: MessageShape,
}

impl Renderer {
    /// The template `for_tools` renders conversations that have tools, and `source` the others.
    pub fn new(source: &str, for_tools: &str, tokenizer: &Tokenizer) -> Result<Self, Error> {
        let mut environment = jinja::environment();
        for (name, source) in [(DEFAULT, source), (TOOL_USE, for_tools)] {
            // Jinja reads every kind of line break in a template as "\n".
            let source = jinja::without_generation_tags(&source.replace("\r\n", "\n"));
            environment.add_template_owned(name, source).map_err(template_error)?;
        }
        for (name, id) in [("bos_token", tokenizer.bos()), ("eos_token", tokenizer.eos())] {
            environment.add_global(name, id.and_then(|id| tokenizer.token(id)).unwrap_or_default());
        }
        let mut renderer = Self { environment, shape: MessageShape::Plain };
        for shape in [MessageShape::Plain, MessageShape::WithReasoning, MessageShape::Parts] {
            renderer.shape = shape;
            if renderer.renders_every_message(&["user", "assistant", "user"]) {
                return Ok(renderer);
            }
        }
        Ok(Self { shape: MessageShape::Plain, ..renderer })
    }

    pub fn render(&self, messages: &[Value], tools: &[Value], extra: &Map<String, Value>) -> Result<String, Error> {
        let tool_list: minijinja::Value =
            if tools.is_empty() { ().into() } else { tools.iter().map(jinja::from_json).collect() };
        let mut variables = BTreeMap::from([("add_generation_prompt", true.into()), ("documents", ().into())]);
        if !tools.is_empty() {
            // The first of SmolLM3's templates knows the tools by this name.
            variables.insert("xml_tools", tool_list.clone());
        }
        variables.extend(extra.iter().map(|(name, value)| (name.as_str(), jinja::from_json(value))));
        let messages = messages.iter().map(|message| self.shape.apply(message)).collect();
        variables.extend([("messages", messages), ("tools", tool_list)]);
        let template = self.environment.get_template(if tools.is_empty() { DEFAULT } else { TOOL_USE });
        template.and_then(|template| template.render(minijinja::Value::from_iter(variables))).map_err(template_error)
    }

    pub fn renders_every_message(&self, roles: &[&str]) -> bool {
        let probes: Vec<String> = (0..roles.len()).map(|position| format!("probe{position}")).collect();
        let messages: Vec<_> =
            roles.iter().zip(&probes).map(|(role, probe)| json!({"role": role, "content": probe})).collect();
        self.render(&messages, &[], &Map::new()).is_ok_and(|text| probes.iter().all(|probe| text.contains(probe)))
    }
}

impl MessageShape {
    fn apply(self, message: &Value) -> minijinja::Value {
        let (key, value) = match self {
            Self::WithReasoning if message["role"] == "assistant" && message["reasoning_content"].is_null() => {
                ("reasoning_content", json!(""))
            }
            Self::Parts if !message["content"].is_array() => {
                ("content", json!([{"type": "text", "text": message["content"]}]))
            }
            Self::Plain | Self::WithReasoning | Self::Parts => return jinja::from_json(message),
        };
        let mut message = message.clone();
        message[key] = value;
        jinja::from_json(&message)
    }
}

fn template_error(error: minijinja::Error) -> Error {
    let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
    Error::Template(error.line().map_or(cause.clone(), |line| format!("{cause} (line {line})")))
}
