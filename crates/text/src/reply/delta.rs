//! A reply's parts, with calls in pieces.

use crate::message::{Part, ToolCall};

/// A piece of a streamed reply. Each call is a `CallName`, any number of `CallArguments`, and a `CallEnd`.
#[derive(Clone, Debug, PartialEq)]
pub enum Delta {
    Reasoning(String),
    Content(String),
    CallName(String),
    /// A piece of the arguments' JSON text.
    CallArguments(String),
    /// The whole call. It is missing if a call that [streams](super::Reply::trust_call) is cut off.
    CallEnd(ToolCall),
}

impl Delta {
    pub(super) fn into_part(self) -> Option<Part> {
        match self {
            Self::Reasoning(text) => Some(Part::Reasoning(text)),
            Self::Content(text) => Some(Part::Content(text)),
            Self::CallEnd(call) => Some(Part::Call(call)),
            Self::CallName(_) | Self::CallArguments(_) => None,
        }
    }
}
