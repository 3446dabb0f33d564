//! Splits the text of a reply into reasoning, content and tool calls, in the model's tool-call format.

use serde_json::Value;

use crate::message::Part;
use crate::reasoning::ReasoningTags;
use crate::scanner::Scanner;
use crate::tokenizer::Tokenizer;
use crate::tool_calls::ToolCallFormat;

#[derive(Clone)]
pub(super) struct Parser {
    pub format: &'static dyn ToolCallFormat,
    pub scanner: Scanner,
}

impl Parser {
    pub fn new(format: &'static dyn ToolCallFormat, tags: ReasoningTags, prompt: &str, tools: &[Value]) -> Self {
        Self { format, scanner: Scanner::new(tags, prompt, tools) }
    }

    /// The special tokens whose text the parser needs to see.
    pub fn special_ids(&self, tokenizer: &Tokenizer) -> Vec<u32> {
        let for_reasoning = self.scanner.reasoning_tags.special_tokens();
        let for_calls = self.format.special_tokens(!self.scanner.tools.is_empty());
        for_reasoning.iter().chain(for_calls).filter_map(|token| tokenizer.special_id(token)).collect()
    }

    /// The parts that this text completes.
    pub fn push(&mut self, text: &str) -> Vec<Part> {
        self.scanner.push(text, |scanner| self.format.parse(scanner))
    }

    /// The parts that the end of the reply completes.
    pub fn finish(&self) -> Vec<Part> {
        self.format.parse_end(&self.scanner).unwrap_or_else(|| Vec::from_iter(self.scanner.pending_as_text()))
    }
}
