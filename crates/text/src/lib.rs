//! Everything between text and token ids: tokenizers, chat templates, and the reading of replies.

#![forbid(unsafe_code)]

mod chat;
mod error;
mod import;
mod keys;
mod reply;
mod tokenizer;

pub use chat::{ChatTemplate, Conversation, Prompt};
pub use error::Error;
pub use import::{AddedToken, amend_vocabulary, import_tokenizer};
pub use reply::{Part, Reply, ToolCall};
pub use tokenizer::Tokenizer;
