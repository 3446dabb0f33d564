//! Parses a model's reply as it streams: detokenizes it, ends it at a stop string, and splits it into reasoning,
//! content and tool calls.

mod grammar;
mod parser;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::chat::{ChatTemplate, Prompt};
use crate::message::{Part, text_part};
use crate::stop::StopStrings;
use crate::tokenizer::{Detokenizer, Tokenizer};
use parser::Parser;

/// The streaming parser for one reply.
#[derive(Clone)]
pub struct Reply {
    detokenizer: Detokenizer,
    stops: StopStrings,
    parser: Option<Parser>,
    has_ended: bool,
}

impl Reply {
    /// The continuation of a text, all of which is content. It ends before the first of the `stop` strings.
    pub fn plain(stop: &[String]) -> Self {
        Self { detokenizer: Detokenizer::default(), stops: StopStrings::new(stop), parser: None, has_ended: false }
    }

    /// The reply to a conversation's prompt. Tool calls are parsed only if there are `tools`.
    pub fn chat(
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        tools: &[Value],
        stop: &[String],
    ) -> Self {
        let parser = Parser::new(template.tool_call_format, template.reasoning_tags, &prompt.text, tools);
        Self {
            detokenizer: Detokenizer::keeping(parser.special_ids(tokenizer)),
            parser: Some(parser),
            ..Self::plain(stop)
        }
    }

    /// The parts that the model's next token completes. Their text never ends inside a character.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Vec<Part> {
        if self.has_ended || tokenizer.end_ids().contains(&id) {
            return self.finish();
        }
        let (text, stopped) = self.stops.push(&self.detokenizer.push(tokenizer, id));
        self.parse(text, stopped)
    }

    /// Whether a token adds text to the reply. Most control tokens do not.
    pub fn shows(&self, tokenizer: &Tokenizer, id: u32) -> bool {
        self.detokenizer.shows(tokenizer, id)
    }

    /// Whether an end-of-generation token or a stop string has arrived, or [`finish`](Self::finish) was called.
    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Ends the reply where it is, and returns whatever was held back.
    pub fn finish(&mut self) -> Vec<Part> {
        if self.has_ended {
            return Vec::new();
        }
        let (text, _) = self.stops.push(&self.detokenizer.finish());
        let text = text + &self.stops.finish();
        self.parse(text, true)
    }

    /// A Lark grammar, for llguidance, that constrains the content to JSON of this schema. The model may reason first,
    /// or call a tool instead.
    pub fn json_grammar(&self, schema: &Value) -> String {
        grammar::json(self.parser.as_ref(), schema)
    }

    /// A Lark grammar that forces a call to the tool named `only`, or to any tool. It allows several calls if
    /// `parallel` is set and the model's format has them. `None` if there is no such tool.
    pub fn call_grammar(&self, only: Option<&str>, parallel: bool) -> Option<String> {
        grammar::calls(self.parser.as_ref()?, only, parallel)
    }

    fn parse(&mut self, text: String, is_last: bool) -> Vec<Part> {
        self.has_ended = is_last;
        let Some(parser) = &mut self.parser else { return Vec::from_iter(text_part(Part::Content, &text)) };
        let mut parts = parser.push(&text);
        if is_last {
            parts.extend(parser.finish());
        }
        parts
    }
}
