//! Parses a model's reply as it streams: detokenizes it, splits it into reasoning, content and tool calls, and ends it
//! at a stop string in the content.

mod delta;
mod grammar;
mod parser;
#[cfg(test)]
mod tests;

use serde_json::Value;

use crate::chat::{ChatTemplate, Prompt};
use crate::message::Part;
use crate::stop::StopStrings;
use crate::tokenizer::{Detokenizer, Tokenizer};
pub use delta::Delta;
pub(crate) use parser::{Parser, Section};

/// A call whose name has been written, and whose arguments have begun.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct BegunCall {
    /// The index of its tool.
    pub tool: usize,
    /// Tells it from the reply's other calls.
    offset: usize,
}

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

    /// The reply to a conversation's prompt. Tool calls are parsed only if there are `tools`. The `stop` strings apply
    /// to the content, and not to reasoning or calls.
    pub fn chat(
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        prompt: &Prompt,
        tools: &[Value],
        stop: &[String],
    ) -> Self {
        let (format, tags) = (template.tools.format, template.reasoning_tags);
        let mut parser = Parser::new(format, tags, &prompt.text, tools);
        if let Some(section) = prompt.continues {
            parser.continue_section(section);
        }
        let visible = [tags.open, tags.close, &format.visible_text(!tools.is_empty())].join(" ");
        Self {
            detokenizer: Detokenizer::keeping(tokenizer.control_ids_in(&visible)),
            parser: Some(parser),
            ..Self::plain(stop)
        }
    }

    /// The parts that the model's next token completes. Their text never ends inside a character.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> Vec<Part> {
        self.push_deltas(tokenizer, id).into_iter().filter_map(Delta::into_part).collect()
    }

    /// As [`push`](Self::push), with calls in pieces.
    pub fn push_deltas(&mut self, tokenizer: &Tokenizer, id: u32) -> Vec<Delta> {
        if self.has_ended || tokenizer.end_ids().contains(&id) {
            return self.finish_deltas();
        }
        let text = self.detokenizer.push(tokenizer, id);
        self.parse(text, false)
    }

    /// The control tokens that add text to the reply.
    pub fn shown_control_ids(&self) -> &[u32] {
        self.detokenizer.kept_control_ids()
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
        self.finish_deltas().into_iter().filter_map(Delta::into_part).collect()
    }

    /// As [`finish`](Self::finish), with calls in pieces.
    pub fn finish_deltas(&mut self) -> Vec<Delta> {
        if self.has_ended {
            return Vec::new();
        }
        let text = self.detokenizer.finish();
        self.parse(text, true)
    }

    /// The stop string that has ended the reply.
    pub fn stop_string(&self) -> Option<&str> {
        self.stops.matched()
    }

    /// While the model reasons, and is not within a character, the text that would make it answer. With `to_content`,
    /// that text leaves it no way to call a tool or to reason again, in the formats that can tell.
    pub fn reasoning_end(&self, to_content: bool) -> Option<String> {
        let parser = self.parser.as_ref().filter(|parser| parser.section() == Section::Reasoning)?;
        let content_prefix = if to_content { parser.format.content_prefix() } else { "" };
        self.detokenizer
            .pending()
            .is_empty()
            .then(|| [parser.tags.close, parser.tags.separator, content_prefix].concat())
    }

    /// The call whose arguments are being written, if it is to a tool that was offered.
    pub fn begun_call(&self) -> Option<BegunCall> {
        let (tool, offset) = self.parser.as_ref().filter(|_| !self.has_ended)?.begun_call()?;
        Some(BegunCall { tool, offset })
    }

    /// The JSON schema of a call's arguments.
    pub fn arguments_schema(&self, call: BegunCall) -> Option<Value> {
        self.parser.as_ref()?.tools.get(call.tool).map(crate::tool_calls::parameters)
    }

    /// A Lark grammar for the rest of the reply from the start of the [begun call](Self::begun_call)'s arguments, and
    /// the bytes that have been written since. It allows any text after the call.
    pub fn arguments_grammar(&self) -> Option<(String, Vec<u8>)> {
        let (grammar, written) = self.parser.as_ref()?.call_grammar()?;
        Some((grammar, [written.as_bytes(), self.detokenizer.pending()].concat()))
    }

    /// Declares that a grammar constrains the begun call. With `streams`, its name and arguments are then emitted as
    /// they come. Any other call is held back until it is whole, since a malformed one is passed on as content.
    pub fn trust_call(&mut self, streams: bool) -> Vec<Delta> {
        let deltas = self.parser.as_mut().map(|parser| parser.trust_call(streams));
        self.apply_stops(deltas.unwrap_or_default(), false)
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

    /// As [`json_grammar`](Self::json_grammar), for content that fits the rule `content`, which `rules` defines.
    pub fn content_grammar(&self, rules: &str) -> String {
        grammar::content(self.parser.as_ref(), rules)
    }

    /// Stops parsing calls, for a prompt that shows tools which the model may not call. Returns a Lark grammar that
    /// keeps it from beginning one, or `None` if there are no tools.
    pub fn forbid_calls(&mut self) -> Option<String> {
        let parser = self.parser.as_mut().filter(|parser| !parser.tools.is_empty())?;
        let grammar = grammar::no_calls(parser, &parser.tools);
        parser.drop_tools();
        Some(grammar)
    }

    fn parse(&mut self, text: String, is_last: bool) -> Vec<Delta> {
        let deltas = match &mut self.parser {
            Some(parser) => parser.push(&text, is_last),
            None => vec![Delta::Content(text)],
        };
        self.apply_stops(deltas, is_last)
    }

    /// Passes the content through the stop strings, and drops whatever follows one.
    fn apply_stops(&mut self, deltas: Vec<Delta>, is_last: bool) -> Vec<Delta> {
        let content = |text: String| (!text.is_empty()).then_some(Delta::Content(text));
        let mut passed = Vec::new();
        for delta in deltas {
            let Delta::Content(text) = delta else {
                passed.extend(content(self.stops.finish()));
                passed.push(delta);
                continue;
            };
            let (text, has_stopped) = self.stops.push(&text);
            passed.extend(content(text));
            if has_stopped {
                self.has_ended = true;
                return passed;
            }
        }
        if is_last {
            passed.extend(content(self.stops.finish()));
            self.has_ended = true;
        }
        passed
    }
}
