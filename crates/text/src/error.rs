use std::path::PathBuf;

/// Why a tokenizer, a template or a conversation was refused.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(transparent)]
    Key(#[from] packwise_gguf::KeyError),
    #[error("{0}")]
    Tokenizer(String),
    #[error("cannot use {}: {problem}", path.display())]
    Checkpoint { path: PathBuf, problem: String },
    #[error("the model's chat template failed: {0}")]
    Template(String),
    #[error("{0}")]
    Conversation(String),
    #[error("the conversation has images, and this prompt is made for text alone")]
    Images,
    /// The count may be an estimate, made from the start of the text.
    #[error("the text has about {tokens} tokens, which is too many")]
    TooLong { tokens: usize },
}
