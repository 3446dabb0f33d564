//! The parser's steps within a block of calls.

use super::{Parser, Section};
use crate::reply::delta::Delta;
use crate::stop::find_first;
use crate::tool_calls::{CallReader, Input, MAX_LOOKAHEAD, ReadCall, Stop};

/// After this many long calls were malformed, the text of further ones is not searched for calls again.
const MAX_RESCANS: usize = 16;

#[derive(Clone)]
pub(super) struct Block {
    /// Where its first call may start, or its last call has ended.
    position: usize,
    /// Where to go on reading text if its next call is malformed.
    fallback: usize,
    has_calls: bool,
    call: Option<OpenCall>,
}

#[derive(Clone)]
struct OpenCall {
    reader: CallReader,
    /// Whether a grammar ensures that it is well formed.
    is_trusted: bool,
    /// If it streams, how much of its arguments has been emitted.
    streamed: Option<usize>,
}

impl Block {
    pub fn new(position: usize, fallback: usize) -> Self {
        Self { position, fallback, has_calls: false, call: None }
    }
}

impl Parser {
    /// The index of the tool whose arguments have begun, and where they start. Calls in reasoning do not count.
    pub fn begun_call(&self) -> Option<(usize, usize)> {
        self.block.as_ref().filter(|_| self.section == Section::Content)?.call.as_ref()?.reader.begun()
    }

    /// The grammar for the begun call's arguments, and as much of them as has been written.
    pub fn call_grammar(&self) -> Option<(String, &str)> {
        let (_, start) = self.begun_call()?;
        let grammar = self.block.as_ref()?.call.as_ref()?.reader.grammar(self.format.syntax(), &self.tools)?;
        Some((grammar, &self.text[start..]))
    }

    pub fn trust_call(&mut self, streams: bool) -> Vec<Delta> {
        let Some((tool, _)) = self.begun_call() else { return Vec::new() };
        let Some(call) = self.block.as_mut().and_then(|block| block.call.as_mut()) else { return Vec::new() };
        call.is_trusted = true;
        if streams && call.streamed.is_none() {
            call.streamed = Some(0);
            let name = self.tools[tool]["function"]["name"].as_str().unwrap_or_default();
            self.deltas.push(Delta::CallName(name.to_owned()));
            self.deltas.extend(call.new_arguments());
        }
        std::mem::take(&mut self.deltas)
    }

    /// Returns false when it needs more text.
    pub(super) fn read_calls(&mut self, is_last: bool) -> bool {
        let Some(mut block) = self.block.take() else { return false };
        if self.section == Section::Reasoning && self.is_thought_closed() {
            self.emit_to(block.fallback);
            return true;
        }
        let (syntax, mut input) = (self.format.syntax(), Input { text: &self.text, position: block.position, is_last });
        let mut call = match block.call.take() {
            Some(call) => call,
            None => match self.is_call_next(&mut input, block.has_calls) {
                Ok(true) => OpenCall { reader: CallReader::new(input.position), is_trusted: false, streamed: None },
                Ok(false) => {
                    self.pass_calls(input.position);
                    return true;
                }
                Err(_) => {
                    self.block = Some(block);
                    return false;
                }
            },
        };
        match call.reader.read(&mut input, syntax, &self.tools, call.is_trusted) {
            Ok(read) => {
                let end = input.position;
                self.accept_call(read, call.streamed, end);
                self.block = Some(Block { has_calls: true, ..Block::new(end, end) });
            }
            Err(Stop::Malformed) => self.reject_call(&block, call),
            Err(Stop::Incomplete) => {
                self.deltas.extend(call.new_arguments());
                self.block = Some(Block { call: Some(call), ..block });
                return false;
            }
        }
        true
    }

    /// Takes what comes before a call, or the block's end.
    fn is_call_next(&self, input: &mut Input, has_calls: bool) -> Result<bool, Stop> {
        let syntax = self.format.syntax();
        if !has_calls {
            return input.accept(syntax.lead).map(|_| true);
        }
        if !syntax.close.is_empty() && input.accept(syntax.close)? {
            return Ok(false);
        }
        syntax.separator.map_or(Ok(false), |separator| input.accept(separator).map(|_| true))
    }

    /// Whether the tag that ends the reasoning has come, so that no call before it counts.
    fn is_thought_closed(&mut self) -> bool {
        let start = self.close_searched.max(self.searched);
        let found = find_first(&self.text[start..], &[self.tags.close], false);
        self.close_searched = start + found.offset;
        found.tag.is_some()
    }

    fn accept_call(&mut self, call: ReadCall, streamed: Option<usize>, end: usize) {
        if self.section == Section::Reasoning {
            self.thought_calls.push(call);
        } else {
            self.emit_call(call, streamed);
        }
        self.pass_calls(end);
    }

    /// Moves past calls and their tags. In reasoning they are kept, as they may yet turn out to be text.
    fn pass_calls(&mut self, end: usize) {
        if self.section == Section::Reasoning {
            self.searched = end;
        } else {
            self.skip_to(end);
            self.has_text = false;
        }
    }

    fn reject_call(&mut self, block: &Block, mut call: OpenCall) {
        let CallReader { start, furthest, .. } = call.reader;
        if call.streamed.is_some() {
            self.deltas.extend(call.new_arguments());
            return self.skip_to(furthest);
        }
        self.rescans += usize::from(furthest - start > MAX_LOOKAHEAD);
        // A trusted call was only cut off, so whatever looks like a call within it is an argument.
        let resume = if call.is_trusted || self.rescans > MAX_RESCANS { furthest } else { block.fallback };
        if resume > self.searched {
            self.emit_to(resume);
        }
        let syntax = self.format.syntax();
        let was_call = block.has_calls || furthest > start;
        let is_list = syntax.separator.is_some() && !syntax.open.is_empty();
        if was_call && is_list && self.section == Section::Content && self.call_starts.is_empty() {
            self.call_starts = syntax.call_starts(&self.tools);
        }
    }
}

impl OpenCall {
    fn new_arguments(&mut self) -> Option<Delta> {
        let start = std::mem::replace(self.streamed.as_mut()?, self.reader.json.len());
        (start < self.reader.json.len()).then(|| Delta::CallArguments(self.reader.json[start..].to_owned()))
    }
}
