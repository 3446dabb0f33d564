//! The trait that each tool-call format implements.

use std::panic::RefUnwindSafe;

use serde_json::Value;

use super::syntax::Syntax;
use crate::message::Message;
use crate::reasoning::ReasoningTags;

/// What the start of a message shows it to be. The numbers are byte offsets into it.
pub(crate) enum Opening {
    /// Reasoning that starts here.
    Reasoning(usize),
    /// Content that starts here.
    Content(usize),
    /// A call starts at `call`. If it is malformed, the text from `content` on is content.
    Call { call: usize, content: usize },
}

/// The way in which a family of models writes tool calls. For most, their [`Syntax`] says it all.
pub(crate) trait ToolCallFormat: Sync + RefUnwindSafe {
    fn syntax(&self) -> &Syntax;

    /// Whether the source of a chat template suggests this format.
    fn recognises(&self, template: &str) -> bool {
        self.syntax().marks.iter().all(|mark| template.contains(mark))
    }

    fn reasoning_tags(&self, template: &str) -> ReasoningTags {
        ReasoningTags::detect(template)
    }

    /// Rewrites a tool in whatever way this format's templates need.
    fn adapt_tool(&self, _tool: &mut Value) {}

    /// A message as this format's templates read it.
    fn template_message(&self, message: Message) -> Value {
        message.into_template_json("reasoning_content")
    }

    /// Text with the special tokens that the parser needs to see. Other control tokens are dropped from a reply.
    fn visible_text(&self, _has_tools: bool) -> String {
        self.syntax().fixed_text()
    }

    /// Reads the start of a message, from its first character that is not whitespace. `None` waits for more text.
    fn opening(&self, text: &str, tags: &ReasoningTags, _has_tools: bool) -> Option<Opening> {
        tags.opening(text)
    }

    /// Whether a message that the reply's end has cut off before its [`opening`](Self::opening) is content.
    fn shows_unopened(&self, _text: &str) -> bool {
        true
    }

    /// The tags that open a block of calls in the midst of text.
    fn triggers(&self) -> Vec<&'static str> {
        let Syntax { open, other_open, .. } = *self.syntax();
        [Some(open.trim()), other_open].into_iter().flatten().filter(|tag| !tag.is_empty()).collect()
    }

    /// The tag that ends a message, if a reply may have several.
    fn message_end(&self) -> Option<&'static str> {
        None
    }

    /// The text that comes before an answer's content.
    fn content_prefix(&self) -> &'static str {
        ""
    }

    /// Whether the prompt ends with the syntax's `open`, so that the reply's first block lacks it.
    fn prompt_opens_block(&self) -> bool {
        false
    }
}

impl ToolCallFormat for Syntax {
    fn syntax(&self) -> &Syntax {
        self
    }
}
