//! Splits the text of a reply into reasoning, content and tool calls.
//!
//! Text is held back only while it could still become a tag or a call, so the result does not depend on how it is split
//! into tokens. Whitespace next to a tag is dropped. A call that is malformed is passed on as text.

mod calls;

use std::sync::Arc;

use serde_json::Value;

use self::calls::Block;
use super::delta::Delta;
use crate::reasoning::ReasoningTags;
use crate::stop::find_first;
use crate::tool_calls::{MAX_LOOKAHEAD, Opening, ReadCall, ToolCallFormat};

/// Where in a reply the parser is.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Section {
    /// The start of a message, before it is known what kind of section comes.
    Start,
    Reasoning,
    Content,
}

#[derive(Clone)]
pub(crate) struct Parser {
    pub format: &'static dyn ToolCallFormat,
    pub tags: ReasoningTags,
    /// The tools that the model may call.
    pub tools: Arc<[Value]>,
    section: Section,
    /// The whole reply so far. The offsets below are into it.
    text: String,
    /// The end of what has been emitted or dropped.
    emitted: usize,
    /// The end of what is known to hold no tag. From `emitted` to here there is only whitespace and `thought_calls`.
    searched: usize,
    /// Whether this section has emitted text. Until it has, leading whitespace is dropped.
    has_text: bool,
    /// The tags that begin calls.
    triggers: Vec<&'static str>,
    /// After a malformed call in a list, the texts at which the next call may start.
    call_starts: Vec<String>,
    block: Option<Block>,
    /// Calls within reasoning. They count only if the reply ends with them.
    thought_calls: Vec<ReadCall>,
    /// The end of what has been searched for the tag that ends the reasoning, while calls were being read.
    close_searched: usize,
    /// How many long calls have been malformed, and their text searched again.
    rescans: usize,
    deltas: Vec<Delta>,
}

impl Parser {
    /// A parser for the reply to `prompt`, which may already have opened the reasoning.
    pub fn new(format: &'static dyn ToolCallFormat, tags: ReasoningTags, prompt: &str, tools: &[Value]) -> Self {
        Self {
            format,
            tags,
            tools: tools.into(),
            section: if prompt.trim_end().ends_with(tags.open) { Section::Reasoning } else { Section::Start },
            text: String::new(),
            emitted: 0,
            searched: 0,
            has_text: false,
            triggers: if tools.is_empty() { Vec::new() } else { format.triggers() },
            call_starts: Vec::new(),
            block: None,
            thought_calls: Vec::new(),
            close_searched: 0,
            rescans: 0,
            deltas: Vec::new(),
        }
    }

    /// Makes the reply go on from text that the prompt ends with.
    pub fn continue_section(&mut self, section: Section) {
        self.section = section;
        self.has_text = true;
    }

    pub fn drop_tools(&mut self) {
        self.tools = Arc::default();
        self.triggers.clear();
    }

    pub fn section(&self) -> Section {
        self.section
    }

    /// The deltas that this text completes. With `is_last`, that is all that was held back.
    pub fn push(&mut self, text: &str, is_last: bool) -> Vec<Delta> {
        self.text += text;
        while self.advance(is_last) {}
        if is_last {
            self.finish();
        }
        std::mem::take(&mut self.deltas)
    }

    /// Returns false when it needs more text.
    fn advance(&mut self, is_last: bool) -> bool {
        if self.block.is_some() {
            return self.read_calls(is_last);
        }
        if !self.has_text && self.thought_calls.is_empty() {
            let rest = self.text[self.searched..].trim_start();
            self.skip_to(self.text.len() - rest.len());
        }
        if self.section == Section::Start { self.read_opening(is_last) } else { self.read_text(is_last) }
    }

    fn read_opening(&mut self, is_last: bool) -> bool {
        let (start, end) = (self.emitted, self.text.floor_char_boundary(self.emitted + MAX_LOOKAHEAD));
        let text = &self.text[start..end];
        match self.format.opening(text, &self.tags, !self.tools.is_empty()) {
            Some(Opening::Reasoning(offset)) => self.begin_section(Section::Reasoning, start + offset),
            Some(Opening::Content(offset)) => self.begin_section(Section::Content, start + offset),
            Some(Opening::Call { call, content }) => {
                self.begin_section(Section::Content, start + content);
                self.block = Some(Block::new(start + call, start + content));
            }
            None if end < self.text.len() || (is_last && self.format.shows_unopened(text)) => {
                self.begin_section(Section::Content, start);
            }
            None => return false,
        }
        true
    }

    fn read_text(&mut self, is_last: bool) -> bool {
        let end_tag =
            if self.section == Section::Reasoning { Some(self.tags.close) } else { self.format.message_end() };
        let mut tags: Vec<&str> = end_tag.into_iter().chain(self.triggers.iter().copied()).collect();
        let first_call_start = tags.len();
        tags.extend(self.call_starts.iter().map(String::as_str));
        if tags.is_empty() {
            self.emit_to(self.text.len());
            return false;
        }
        let found = find_first(&self.text[self.searched..], &tags, is_last);
        let (start, tag_length) = (self.searched + found.offset, found.tag.map_or(0, |index| tags[index].len()));
        let visible = self.text[self.searched..start].trim_end().len();
        if visible > 0 {
            self.emit_to(self.searched + visible);
        }
        self.searched = start;
        match found.tag {
            None => return false,
            Some(0) if end_tag.is_some() => {
                self.emit_to(self.emitted + self.text[self.emitted..start].trim_end().len());
                let next = if self.format.message_end().is_some() { Section::Start } else { Section::Content };
                self.begin_section(next, start + tag_length);
            }
            Some(index) if index < first_call_start => {
                self.block = Some(Block::new(start + tag_length, start + tag_length));
            }
            Some(_) => self.block = Some(Block::new(start, self.text.ceil_char_boundary(start + 1))),
        }
        true
    }

    fn finish(&mut self) {
        if self.section == Section::Content {
            self.emit_to(self.text.len());
        }
        std::mem::take(&mut self.thought_calls).into_iter().for_each(|call| self.emit_call(call, None));
    }

    fn begin_section(&mut self, section: Section, start: usize) {
        self.section = section;
        self.has_text = false;
        self.call_starts.clear();
        self.skip_to(start);
    }

    fn skip_to(&mut self, offset: usize) {
        self.emitted = offset;
        self.searched = offset;
    }

    /// Emits the text up to `end` as the section's.
    fn emit_to(&mut self, end: usize) {
        let text = &self.text[self.emitted..end];
        let text = if self.has_text { text } else { text.trim_start() };
        if !text.is_empty() {
            let kind = if self.section == Section::Reasoning { Delta::Reasoning } else { Delta::Content };
            self.deltas.push(kind(text.to_owned()));
            self.has_text = true;
            self.thought_calls.clear();
        }
        self.skip_to(end);
    }

    /// `streamed` is how much of the arguments has been emitted, if the name has.
    fn emit_call(&mut self, ReadCall { call, json }: ReadCall, streamed: Option<usize>) {
        if streamed.is_none() {
            self.deltas.push(Delta::CallName(call.name.clone()));
        }
        let rest = &json[streamed.unwrap_or(0)..];
        self.deltas.extend((!rest.is_empty()).then(|| Delta::CallArguments(rest.to_owned())));
        self.deltas.push(Delta::CallEnd(call));
    }
}
