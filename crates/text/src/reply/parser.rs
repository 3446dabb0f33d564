//! Splits what a model writes into its thinking, its answer and its tool calls.
//!
//! There is one parser for streamed and whole replies, and its result does not depend on where the text is cut: it
//! holds back only what could still become a mark. A call that cannot be read is passed on as text, never dropped.

use serde_json::Value;

use super::stop::partial_match_start;
use super::{Part, ToolCall, calls, text_part};
use crate::Tokenizer;
use crate::chat::dialect::{CALL_CLOSE, CALL_OPEN, CallForm, Dialect};

pub(super) const PYTHON_TAG: &str = "<|python_tag|>";
pub(super) const HARMONY_BODY: &str = "<|message|>";
pub(super) const HARMONY_END: &str = "<|end|>";
pub(super) const HARMONY_MARKS: [&str; 5] = ["<|start|>", "<|channel|>", "<|constrain|>", HARMONY_BODY, HARMONY_END];

#[derive(Clone, Debug, PartialEq)]
enum State {
    /// Nothing but whitespace has come.
    Start,
    Thought,
    Content,
    /// From `CALL_OPEN` on. No call ends within the first `searched` bytes.
    TaggedCall {
        searched: usize,
    },
    /// The rest of the reply, which may be Llama 3's JSON.
    BareCall,
    /// The head of one of gpt-oss's messages, which names its channel and recipient.
    Header,
    /// The body of such a message, if it is addressed to a tool.
    AddressedCall {
        name: String,
    },
}

/// Reads one reply.
#[derive(Clone)]
pub(super) struct Parser {
    pub dialect: Dialect,
    pub tools: Vec<Value>,
    state: State,
    /// What has come in and not yet gone out.
    pending: String,
    /// Whether the present section has let any text out. Whitespace before that only follows a mark.
    has_text: bool,
}

impl Parser {
    /// A parser for the reply to `prompt`. Calls are looked for only if there are `tools`.
    pub fn new(dialect: Dialect, prompt: &str, tools: &[Value]) -> Self {
        let state = match dialect.calls {
            CallForm::Harmony => State::Header,
            _ if prompt.trim_end().ends_with(dialect.thought.0) => State::Thought,
            _ => State::Start,
        };
        Self { dialect, tools: tools.to_vec(), state, pending: String::new(), has_text: false }
    }

    /// The special tokens that the parser must see spelled out.
    pub fn marks(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let (open, close) = self.dialect.thought;
        let mut marks = vec![&open[..=open.find(['>', ']']).unwrap_or(0)], close];
        match self.dialect.calls {
            CallForm::Harmony => marks.extend(HARMONY_MARKS),
            CallForm::Llama3 => marks.extend(self.tools.first().map(|_| PYTHON_TAG)),
            CallForm::Hermes | CallForm::Xml => marks.extend([CALL_OPEN, CALL_CLOSE]),
        }
        marks.into_iter().filter_map(|mark| tokenizer.special_id(mark)).collect()
    }

    pub fn is_thinking(&self) -> bool {
        self.state == State::Thought
    }

    /// The parts that this text completes.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.pending += text;
        let mut parts = Vec::new();
        while let Some(next) = self.advance(&mut parts) {
            self.has_text &= self.state == State::Content && matches!(next, State::TaggedCall { .. });
            self.state = next;
        }
        parts
    }

    /// The parts that the end of the reply completes.
    pub fn finish(&mut self) -> Vec<Part> {
        let rest = std::mem::take(&mut self.pending);
        let calls = match &self.state {
            // Models often stop without the closing tag.
            State::TaggedCall { .. } => self.tagged_call(&rest).map(|call| vec![call]),
            State::BareCall => calls::bare(rest.strip_prefix(PYTHON_TAG).unwrap_or(&rest)),
            State::AddressedCall { name } => calls::addressed(name, &rest).map(|call| vec![call]),
            State::Header if HARMONY_MARKS.iter().any(|mark| rest.contains(mark)) => Some(Vec::new()),
            _ => None,
        };
        match (calls, &self.state) {
            (Some(calls), _) => calls.into_iter().map(Part::Call).collect(),
            (None, State::Thought) => text_part(Part::Reasoning, rest.trim_end()).into_iter().collect(),
            (None, _) => text_part(Part::Content, &rest).into_iter().collect(),
        }
    }

    /// Lets out what it can of the present section, and returns the next section if this one is over.
    fn advance(&mut self, parts: &mut Vec<Part>) -> Option<State> {
        if !self.has_text {
            self.pending.drain(..self.pending.len() - self.pending.trim_start().len());
        }
        let form = self.dialect.calls;
        match self.state.clone() {
            State::Start => self.opening(),
            State::Thought | State::Content if form == CallForm::Harmony => {
                self.text_until(HARMONY_END, parts)?;
                self.skip_past(HARMONY_END, State::Header)
            }
            State::Thought => {
                self.text_until(self.dialect.thought.1, parts)?;
                self.skip_past(self.dialect.thought.1, State::Content)
            }
            State::Content if form == CallForm::Llama3 || self.tools.is_empty() => {
                self.has_text |= !self.pending.is_empty();
                parts.extend(text_part(Part::Content, &std::mem::take(&mut self.pending)));
                None
            }
            State::Content => self.text_until(CALL_OPEN, parts).map(|()| State::TaggedCall { searched: 0 }),
            State::TaggedCall { searched } => self.close_tagged_call(searched, parts),
            State::BareCall => None,
            State::Header => {
                let header = &self.pending[..self.pending.find(HARMONY_BODY)?];
                let next = match calls::recipient(header) {
                    Some(name) => State::AddressedCall { name: name.to_owned() },
                    None if header.contains("analysis") => State::Thought,
                    None => State::Content,
                };
                self.skip_past(HARMONY_BODY, next)
            }
            State::AddressedCall { name } => {
                let body = &self.pending[..self.pending.find(HARMONY_END)?];
                parts.extend(calls::addressed(&name, body).map(Part::Call).or_else(|| text_part(Part::Content, body)));
                self.skip_past(HARMONY_END, State::Header)
            }
        }
    }

    fn opening(&mut self) -> Option<State> {
        let may_call = self.dialect.calls == CallForm::Llama3 && !self.tools.is_empty();
        let thought = self.dialect.thought.0;
        if self.pending.starts_with(thought) {
            self.skip_past(thought, State::Thought)
        } else if may_call && (self.pending.starts_with('{') || self.pending.starts_with(PYTHON_TAG)) {
            Some(State::BareCall)
        } else if thought.starts_with(&self.pending) || (may_call && PYTHON_TAG.starts_with(&self.pending)) {
            None
        } else {
            Some(State::Content)
        }
    }

    /// Lets out the text before `mark`, less the whitespace next to it. Returns `Some` once the mark has come.
    fn text_until(&mut self, mark: &str, parts: &mut Vec<Part>) -> Option<()> {
        let found = self.pending.find(mark);
        let text = self.pending[..found.unwrap_or_else(|| partial_match_start(&self.pending, mark))].trim_end();
        self.has_text |= !text.is_empty();
        parts.extend(text_part(if self.state == State::Thought { Part::Reasoning } else { Part::Content }, text));
        self.pending.drain(..text.len());
        found.map(drop)
    }

    fn skip_past(&mut self, mark: &str, next: State) -> Option<State> {
        self.pending.drain(..self.pending.find(mark)? + mark.len());
        Some(next)
    }

    /// An argument may hold the closing tag, so a call ends at the first tag before which it is complete.
    fn close_tagged_call(&mut self, mut searched: usize, parts: &mut Vec<Part>) -> Option<State> {
        while let Some(offset) = self.pending[searched..].find(CALL_CLOSE) {
            let call = self.tagged_call(&self.pending[..searched + offset]);
            searched += offset + CALL_CLOSE.len();
            if let Some(call) = call {
                parts.push(Part::Call(call));
                self.pending.drain(..searched);
                return Some(State::Content);
            }
        }
        self.state = State::TaggedCall { searched: partial_match_start(&self.pending, CALL_CLOSE).max(searched) };
        None
    }

    /// Models that know one of the two tagged forms sometimes write the other.
    fn tagged_call(&self, text: &str) -> Option<ToolCall> {
        let body = text.trim().strip_prefix(CALL_OPEN)?.trim_start();
        calls::xml(body, &self.tools).or_else(|| calls::json(serde_json::from_str(body).ok()?))
    }
}
