//! Why the server stops, and why a request fails. A protocol turns an [`ApiError`] into its own JSON.

use std::sync::Arc;

use axum::http::{Method, StatusCode};
use packwise_engine::{Error as EngineError, SamplingError};
use packwise_generation::{GenerationError, GrammarError};

/// A message may quote what a client sent, so it is cut to this length.
const MAX_MESSAGE_CHARS: usize = 1000;

/// Why the server could not start, or stopped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("there is no model to serve")]
    NoModels,
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("{0}")]
    Library(String),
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
    pub(crate) cause: Box<LoadFailure>,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadFailure {
    #[error(transparent)]
    Engine(#[from] packwise_engine::Error),
    #[error(transparent)]
    File(#[from] packwise_gguf::Error),
    #[error(transparent)]
    Tokenizer(#[from] packwise_text::Error),
    #[error(transparent)]
    Retrieval(#[from] packwise_generation::RetrievalError),
    #[error("its first tokens alone would overflow the KV cache; raise --cache-memory")]
    CacheTooSmall,
    #[error("its weights take {}, and --memory is {}; raise that, or use a smaller model", size(*weights), size(*bound))]
    WeightsOverBound { weights: usize, bound: usize },
    #[error(
        "its weights take {} and a KV cache of {tokens} tokens {}, and --memory is {}; raise that, or use a smaller model",
        size(*weights), size(*cache), size(*bound)
    )]
    CacheOverBound { weights: usize, cache: usize, tokens: usize, bound: usize },
    #[error("{0}")]
    Library(String),
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

impl LoadError {
    fn is_over_bound(&self) -> bool {
        matches!(*self.cause, LoadFailure::WeightsOverBound { .. } | LoadFailure::CacheOverBound { .. })
    }
}

fn size(bytes: usize) -> String {
    indicatif::DecimalBytes(bytes as u64).to_string()
}

/// Why a request failed. A `param` is the name of the request's field that is at fault.
#[derive(Debug, thiserror::Error)]
pub(crate) enum ApiError {
    #[error(
        "The API key is missing or wrong. Send it in the header \"Authorization: Bearer KEY\" or \"x-api-key: KEY\"."
    )]
    InvalidApiKey,
    #[error("Pages from this origin may not call the server. Start it with --allow-origin to let them.")]
    OriginNotAllowed,
    #[error(
        "The server does not answer to the name {host:?}. Call it by localhost, or start it with --allow-host or --api-key."
    )]
    HostNotAllowed { host: String },
    #[error(
        "There is nothing at {path}. OpenAI's clients need a base URL that ends in /v1, and others one without it."
    )]
    UnknownUrl { path: String },
    #[error(
        "This part of Ollama's API is not implemented. Use `packwise pull` and `packwise rm`, or name the models in the command `packwise serve`."
    )]
    OllamaManagement,
    #[error("{path} does not take {method}.")]
    MethodNotAllowed { path: String, method: Method },

    #[error("The body is incomplete, or over the limit of {limit} bytes that --body-limit sets.")]
    BodyTooLarge { limit: usize },
    #[error("The body has too many JSON values. Send fewer messages, tools or token ids, or raise --body-limit.")]
    TooManyValues,
    #[error("The body arrived too slowly. See --timeout.")]
    BodyTimeout,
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
    #[error("This model's maximum context length is {limit} tokens, and {param}[{index}] needs {tokens}. {remedy}.")]
    InputTooLong { param: &'static str, index: usize, tokens: usize, limit: usize, remedy: &'static str },
    #[error("This request needs {sequences} sequences, and the server holds {slots}. Split it.")]
    TooManySequences { sequences: usize, slots: usize },
    #[error("The queue is full. Try again in a moment.")]
    QueueFull,
    #[error(
        "The response would hold more than {} logprobs. Ask for fewer tokens or alternatives, or stream it without echo.",
        crate::prepare::MAX_LOGPROBS
    )]
    TooManyLogprobs,
    #[error("The model's projector is still being fetched. Try again in a moment.")]
    ProjectorLoading,
    #[error("The client has left.")]
    Abandoned,

    #[error(transparent)]
    Generation(#[from] GenerationError),
    #[error(transparent)]
    Embedding(packwise_engine::Error),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("{0}")]
    Projector(String),
    #[error("cannot list the models: {0}")]
    Library(String),
    #[error("the model gave values that are not numbers (NaN); its file may be damaged")]
    NanEmbedding,
    #[error("{model} has stopped: {cause}")]
    ModelFailed { model: String, cause: String },
    #[error(transparent)]
    Panicked(#[from] tokio::task::JoinError),
}

impl ApiError {
    pub fn invalid(param: &'static str, message: impl Into<String>) -> Self {
        Self::InvalidValue { param, message: message.into() }
    }

    /// An error of the tokenizer or the template, for an input that was to fit `context` tokens.
    pub fn of_text(error: packwise_text::Error, param: &'static str, context: usize) -> Self {
        match error {
            packwise_text::Error::TooLong { tokens } => Self::ContextOverflow { param, tokens, context },
            _ => Self::Messages(error),
        }
    }

    pub fn message(&self) -> String {
        self.to_string().chars().take(MAX_MESSAGE_CHARS).collect()
    }

    /// The `code` in OpenAI's protocols, and in the log.
    pub fn code(&self) -> &'static str {
        match self {
            Self::InvalidApiKey => "invalid_api_key",
            Self::OriginNotAllowed | Self::HostNotAllowed { .. } => "origin_not_allowed",
            Self::UnknownUrl { .. } | Self::OllamaManagement => "unknown_url",
            Self::MethodNotAllowed { .. } => "method_not_allowed",
            Self::BodyTooLarge { .. } | Self::TooManyValues => "request_too_large",
            Self::BodyTimeout => "request_timeout",
            Self::InvalidJson(_) | Self::BodyNotObject => "invalid_json",
            Self::ModelNotFound { .. } => "model_not_found",
            Self::ContextOverflow { .. } | Self::InputTooLong { .. } => "context_length_exceeded",
            Self::Load(error) if error.is_over_bound() => "model_too_large",
            Self::QueueFull => "rate_limit_exceeded",
            _ if self.status().is_server_error() => "server_error",
            _ => "invalid_value",
        }
    }

    pub fn param(&self) -> Option<&'static str> {
        match self {
            Self::InvalidValue { param, .. } | Self::Grammar { param, .. } | Self::ContextOverflow { param, .. } => {
                Some(param)
            }
            Self::InputTooLong { param, .. } => Some(param),
            Self::Sampling(error) => Some(error.parameter()),
            Self::EmbeddingModel { .. } | Self::NoChatTemplate { .. } | Self::BrokenChatTemplate(_) => Some("model"),
            Self::Load(error) if error.is_over_bound() => Some("model"),
            Self::Messages(_) => Some("messages"),
            Self::TooManySequences { .. } => Some("n"),
            Self::Generation(GenerationError::Prompt(EngineError::ImageNotFinite | EngineError::File(_))) => None,
            Self::Generation(GenerationError::Prompt(_)) => Some("prompt"),
            Self::Generation(GenerationError::Grammar(_)) => Some("response_format"),
            Self::TooManyLogprobs => Some("logprobs"),
            Self::Embedding(_) => Some("input"),
            _ => None,
        }
    }

    pub fn status(&self) -> StatusCode {
        match self {
            Self::InvalidApiKey => StatusCode::UNAUTHORIZED,
            Self::OriginNotAllowed | Self::HostNotAllowed { .. } => StatusCode::FORBIDDEN,
            Self::UnknownUrl { .. } | Self::OllamaManagement | Self::ModelNotFound { .. } => StatusCode::NOT_FOUND,
            Self::MethodNotAllowed { .. } => StatusCode::METHOD_NOT_ALLOWED,
            Self::BodyTooLarge { .. } | Self::TooManyValues => StatusCode::PAYLOAD_TOO_LARGE,
            Self::BodyTimeout => StatusCode::REQUEST_TIMEOUT,
            Self::QueueFull => StatusCode::TOO_MANY_REQUESTS,
            Self::ProjectorLoading => StatusCode::SERVICE_UNAVAILABLE,
            Self::InvalidJson(_) | Self::BodyNotObject => StatusCode::BAD_REQUEST,
            _ if self.param().is_some() => StatusCode::BAD_REQUEST,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        }
    }
}
