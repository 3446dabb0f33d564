//! The state of a reply that is being parsed, and the steps that all tool-call formats share.
//!
//! Text is held back only while it could still become a tag, so the result does not depend on how it is split into
//! tokens. Whitespace next to a tag is dropped.

use serde_json::Value;

use crate::message::{Part, text_part};
use crate::reasoning::ReasoningTags;
use crate::stop::partial_match_start;

/// Where in a reply the scanner is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Section {
    /// The start of a message, before it is known what kind of section comes.
    Start,
    Reasoning,
    Content,
    ToolCall,
}

#[derive(Clone)]
pub(crate) struct Scanner {
    pub reasoning_tags: ReasoningTags,
    /// The tools that the model was offered.
    pub tools: Vec<Value>,
    section: Section,
    /// Text that has arrived and is not yet in any part.
    pending: String,
    /// How much of `pending` `find_next` has searched.
    searched: usize,
    /// Whether this section has emitted text. Until it has, leading whitespace is dropped.
    has_text: bool,
    parts: Vec<Part>,
}

impl Scanner {
    /// A scanner for the reply to `prompt`, which may already have opened the reasoning.
    pub fn new(reasoning_tags: ReasoningTags, prompt: &str, tools: &[Value]) -> Self {
        let is_reasoning = prompt.trim_end().ends_with(reasoning_tags.open);
        Self {
            reasoning_tags,
            tools: tools.to_vec(),
            section: if is_reasoning { Section::Reasoning } else { Section::Start },
            pending: String::new(),
            searched: 0,
            has_text: false,
            parts: Vec::new(),
        }
    }

    pub fn section(&self) -> Section {
        self.section
    }

    pub fn pending(&self) -> &str {
        &self.pending
    }

    /// Adds text, calls `parse` for as long as that reaches a new section, and returns the parts that it emitted.
    pub fn push(&mut self, text: &str, parse: impl Fn(&mut Self) -> Option<Section>) -> Vec<Part> {
        self.pending += text;
        loop {
            if !self.has_text {
                self.skip(self.pending.len() - self.pending.trim_start().len());
            }
            let Some(next) = parse(self) else { return std::mem::take(&mut self.parts) };
            // A call that turns out to be malformed continues the content before it, whitespace and all.
            self.has_text &= self.section == Section::Content && next == Section::ToolCall;
            self.section = next;
            self.searched = 0;
        }
    }

    /// The pending text as a part, for when the reply ends.
    pub fn pending_as_text(&self) -> Option<Part> {
        match self.section {
            Section::Reasoning => text_part(Part::Reasoning, self.pending.trim_end()),
            _ => text_part(Part::Content, &self.pending),
        }
    }

    /// Parses a reply as optional reasoning followed by content, with no tool calls.
    pub fn parse_text(&mut self) -> Option<Section> {
        let ReasoningTags { open, close, .. } = self.reasoning_tags;
        match self.section {
            Section::Start if self.pending.starts_with(open) => self.skip_past(open, Section::Reasoning),
            Section::Start if open.starts_with(&self.pending) => None,
            Section::Start => Some(Section::Content),
            Section::Reasoning => {
                self.emit_text_before(close)?;
                self.skip_past(close, Section::Content)
            }
            Section::Content | Section::ToolCall => {
                self.emit_text(self.pending.len());
                None
            }
        }
    }

    pub fn emit(&mut self, parts: impl IntoIterator<Item = Part>) {
        self.parts.extend(parts);
    }

    /// Emits the text that is certain to come before `tag`. Returns `Some` once the whole tag has arrived.
    pub fn emit_text_before(&mut self, tag: &str) -> Option<()> {
        let found = self.pending.find(tag);
        let end = found.unwrap_or_else(|| partial_match_start(&self.pending, tag));
        self.emit_text(self.pending[..end].trim_end().len());
        found.map(drop)
    }

    fn emit_text(&mut self, length: usize) {
        let kind = if self.section == Section::Reasoning { Part::Reasoning } else { Part::Content };
        self.parts.extend(text_part(kind, &self.pending[..length]));
        self.has_text |= length > 0;
        self.skip(length);
    }

    /// Drops the first `length` bytes of the pending text.
    pub fn skip(&mut self, length: usize) {
        self.pending.drain(..length);
    }

    /// If `tag` has arrived, drops the pending text up to its end and returns `next`.
    pub fn skip_past(&mut self, tag: &str, next: Section) -> Option<Section> {
        self.skip(self.pending.find(tag)? + tag.len());
        Some(next)
    }

    /// The offset of the next `tag` in the pending text. Each call in a section resumes where the last one stopped.
    pub fn find_next(&mut self, tag: &str) -> Option<usize> {
        let found = self.pending[self.searched..].find(tag).map(|offset| self.searched + offset);
        self.searched = match found {
            Some(start) => start + tag.len(),
            None => partial_match_start(&self.pending, tag).max(self.searched),
        };
        found
    }
}
