//! Reads a model's reply as it comes: from tokens to text, up to a stop, and apart into thinking, answer and calls.

mod calls;
mod grammar;
mod parser;
mod stop;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::tokenizer::Detokenizer;
use crate::{ChatTemplate, Prompt, Tokenizer};
use parser::Parser;
use stop::StopStrings;

/// A piece of a reply.
#[derive(Clone, Debug, PartialEq)]
pub enum Part {
    Reasoning(String),
    Content(String),
    Call(ToolCall),
}

#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct ToolCall {
    pub name: String,
    /// A JSON object.
    pub arguments: Value,
}

/// One reply in progress.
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

    /// The reply to a conversation's prompt. Calls are looked for only if there are `tools`.
    pub fn chat(
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        tools: &[Value],
        stop: &[String],
    ) -> Self {
        let parser = Parser::new(template.dialect, &prompt.text, tools);
        Self { detokenizer: Detokenizer::keeping(parser.marks(tokenizer)), parser: Some(parser), ..Self::plain(stop) }
    }

    /// The parts that the model's next token completes. Their text never ends inside a character.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Vec<Part> {
        if self.has_ended || tokenizer.end_ids().contains(&id) {
            return self.finish();
        }
        let (text, stopped) = self.stops.push(&self.detokenizer.push(tokenizer, id));
        self.parse(text, stopped)
    }

    /// Whether a token's bytes would reach the reply. Most control tokens' do not.
    pub fn shows(&self, tokenizer: &Tokenizer, id: u32) -> bool {
        self.detokenizer.shows(tokenizer, id)
    }

    /// Whether an end-of-turn token or a stop string has come, or [`finish`](Self::finish) was called.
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

fn text_part(kind: fn(String) -> Part, text: &str) -> Option<Part> {
    (!text.is_empty()).then(|| kind(text.to_owned()))
}
