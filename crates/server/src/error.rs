//! Why the server stops, and why a request fails. A protocol turns an [`ApiError`] into its own JSON.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use packwise_engine::SamplingError;
use packwise_generation::{GenerationError, GrammarError};

/// Why the server could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no model to serve")]
    NoModels,
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the thread that runs the models has failed")]
    Worker,
}

/// A model could not be loaded.
#[derive(Debug, thiserror::Error)]
#[error("cannot load {model}: {cause}")]
pub struct LoadError {
    pub(crate) model: String,
    pub(crate) cause: LoadFailure,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadFailure {
    #[error(transparent)]
    Engine(#[from] packwise_engine::Error),
    #[error(transparent)]
    Tokenizer(#[from] packwise_text::Error),
    #[error("its first tokens alone would overflow the KV cache; raise --cache-memory")]
    CacheTooSmall,
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

/// Why a request failed. A `param` is the name of the request's field that is at fault.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error("The API key is missing or wrong. Send it in the header \"Authorization: Bearer KEY\".")]
    InvalidApiKey,
    #[error("Pages from this origin may not call the server. Start it with --allow-origin to let them.")]
    OriginNotAllowed,
    #[error("There is nothing at {path}. Clients need a base URL that ends in /v1.")]
    UnknownUrl { path: String },
    #[error("{path} does not take {method}.")]
    MethodNotAllowed { path: String, method: Method },

    #[error("The body is incomplete, or over the limit of {limit} bytes that --body-limit sets.")]
    BodyTooLarge { limit: usize },
    #[error("The body is not valid JSON: {0}.")]
    InvalidJson(serde_json::Error),
    #[error("The body must be a JSON object.")]
    BodyNotObject,

    #[error("The model {name:?} is not served here. These are: {}.", served.join(", "))]
    ModelNotFound { name: String, served: Vec<String> },
    #[error("{model} is an embedding model; use /v1/embeddings")]
    EmbeddingModel { model: String },
    #[error("{model} has no chat template; use /v1/completions")]
    NoChatTemplate { model: String },
    #[error(transparent)]
    BrokenChatTemplate(Arc<packwise_text::Error>),

    #[error("{message}")]
    InvalidValue { param: &'static str, message: String },
    #[error(transparent)]
    Sampling(#[from] SamplingError),
    /// The conversation is malformed, or the chat template rejects it.
    #[error(transparent)]
    Messages(packwise_text::Error),
    #[error("{param} cannot be enforced: {cause}")]
    Grammar { param: &'static str, cause: GrammarError },
    /// Agents look for these words to know that they should shorten the conversation.
    #[error(
        "This model's maximum context length is {context} tokens. However, your input has {tokens} tokens, and any \
         answer needs room too. Please reduce the length of the {param}."
    )]
    ContextOverflow { param: &'static str, tokens: usize, context: usize },
    #[error("This request needs {sequences} sequences, and the server holds {slots}. Split it.")]
    TooManySequences { sequences: usize, slots: usize },
    #[error("The queue is full. Try again in a moment.")]
    QueueFull,

    #[error(transparent)]
    Generation(#[from] GenerationError),
    #[error(transparent)]
    Embedding(packwise_engine::Error),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("the model has stopped")]
    WorkerStopped,
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

impl ApiError {
    pub fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self::InvalidValue { param, message: message.into() }
    }

    pub fn param(&self) -> Option<&'static str> {
        match self {
            Self::InvalidValue { param, .. } | Self::Grammar { param, .. } | Self::ContextOverflow { param, .. } => {
                Some(param)
            }
            Self::Sampling(error) => Some(error.parameter()),
            Self::EmbeddingModel { .. } | Self::NoChatTemplate { .. } | Self::BrokenChatTemplate(_) => Some("model"),
            Self::Messages(_) => Some("messages"),
            Self::TooManySequences { .. } => Some("n"),
            Self::Generation(GenerationError::Prompt(_)) => Some("prompt"),
            Self::Embedding(_) => Some("input"),
            _ => None,
        }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::InvalidApiKey => StatusCode::UNAUTHORIZED,
            Self::OriginNotAllowed => StatusCode::FORBIDDEN,
            Self::UnknownUrl { .. } | Self::ModelNotFound { .. } => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed { .. } => StatusCode::METHOD_NOT_ALLOWED,
            Self::BodyTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Self::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Self::InvalidJson(_) | Self::BodyNotObject => StatusCode::BAD_REQUEST,
            _ if self.param().is_some() => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}
