//! The trait that each tool-call format implements.

use std::panic::RefUnwindSafe;

use serde_json::Value;

use crate::message::{Message, Part, Role};
use crate::reasoning::ReasoningTags;
use crate::scanner::{Scanner, Section};

/// The way in which a family of models writes tool calls.
pub(crate) trait ToolCallFormat: Sync + RefUnwindSafe {
    /// Whether the source of a chat template shows that its model uses this format.
    fn recognises(&self, template: &str) -> bool;

    fn reasoning_tags(&self, template: &str) -> ReasoningTags {
        ReasoningTags::detect(template)
    }

    /// Rewrites whatever this format's templates cannot render.
    fn adapt_input(&self, _messages: &mut Vec<Message>, _tools: &mut Vec<Value>) {}

    /// A message as this format's templates read it.
    fn template_message(&self, message: Message) -> Value {
        message.into_template_json("reasoning_content")
    }

    /// The special tokens whose text `parse` needs to see. Other control tokens are dropped from a reply.
    fn special_tokens(&self, has_tools: bool) -> &'static [&'static str];

    /// Emits what it can of the scanner's current section. Returns the next section, or `None` to wait for more text.
    fn parse(&self, scanner: &mut Scanner) -> Option<Section>;

    /// The parts in the text that is still pending when the reply ends. With `None` it is passed on as text, so that
    /// a malformed call is never dropped.
    fn parse_end(&self, scanner: &Scanner) -> Option<Vec<Part>>;

    /// Defines the Lark rule `rule`: one call of the function `name`, with arguments that fit `schema`. The names of
    /// any other rules that it defines start with `rule` and an underscore.
    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String;

    /// Whether a grammar may allow several calls in a reply, separated by line breaks.
    fn allows_parallel_calls(&self) -> bool;

    /// The text that comes before an answer's content.
    fn content_prefix(&self) -> &'static str {
        ""
    }
}

/// For templates that take one call in a message: gives each call a message of its own, followed by its result.
pub(super) fn split_parallel_calls(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let mut results: Vec<Message> = std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| !call.id.is_empty() && result.tool_call_id == call.id);
            // The first call keeps the message's text.
            let text = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            messages.push(Message { role: Role::Assistant, tool_calls: vec![call], ..text });
            messages.extend(result.map(|index| results.remove(index)));
        }
        messages.extend(results);
    }
}
