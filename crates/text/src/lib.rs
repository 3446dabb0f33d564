//! Everything between text and token ids: tokenizers, chat templates, and the parsing of replies.

#![forbid(unsafe_code)]

mod chat;
mod conversation;
mod error;
mod image;
mod import;
mod jinja;
mod keys;
mod lark;
mod message;
mod reasoning;
mod reply;
mod stop;
mod tokenizer;
mod tool_calls;

pub use chat::{ChatTemplate, ImageTexts, Prompt};
pub use conversation::{Conversation, MessageError};
pub use error::Error;
pub use image::{ImageData, ImageDataError};
pub use import::{AddedToken, amend_generation, amend_vocabulary, import_tokenizer};
pub use message::{ChatInput, Message, Part, Role, ToolCall};
#[cfg(feature = "fuzzing")]
#[doc(hidden)]
pub use reply::properties::check as fuzz_reply;
pub use reply::{BegunCall, Delta, Reply};
pub use tokenizer::Tokenizer;
