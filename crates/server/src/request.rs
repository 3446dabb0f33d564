//! Requests as the server runs them, whichever protocol they came in.

use packwise_engine::Sampling;
use packwise_generation::GenerationParams;
use packwise_text::ChatInput;
use serde_json::Value;

pub(crate) struct GenerationRequest {
    pub input: RequestInput,
    pub params: GenerationParams,
    pub stop: Vec<String>,
    /// What the content must fit, with the name of the field that says so.
    pub format: Option<(&'static str, Format)>,
    /// Never sample an end-of-generation token.
    pub ignore_eos: bool,
    /// A smaller context than the model's.
    pub context: Option<usize>,
    /// How many choices to generate for each prompt.
    pub n: usize,
    pub stream: bool,
}

impl GenerationRequest {
    pub fn new(input: RequestInput, sampling: Sampling, stream: bool) -> Self {
        let params = GenerationParams::new(sampling);
        Self { input, params, stop: Vec::new(), format: None, ignore_eos: false, context: None, n: 1, stream }
    }
}

pub(crate) enum RequestInput {
    Chat(ChatRequest),
    /// Prompts to continue without a chat template, as token ids.
    Prompts(Vec<Vec<u32>>),
}

impl RequestInput {
    pub fn prompts(&self) -> usize {
        match self {
            Self::Chat(_) => 1,
            Self::Prompts(prompts) => prompts.len(),
        }
    }
}

pub(crate) enum Format {
    JsonSchema(Value),
    Gbnf(String),
}

pub(crate) struct ChatRequest {
    pub chat: ChatInput,
    pub tool_choice: ToolChoice,
    /// Drop the oldest turns of a conversation that does not fit, instead of refusing it.
    pub truncates: bool,
    /// The tools that the request offered and the model is not told of, for the log.
    pub left_out: Vec<String>,
}

impl ChatRequest {
    pub fn new(chat: ChatInput, tool_choice: ToolChoice) -> Self {
        Self { chat, tool_choice, truncates: false, left_out: Vec::new() }
    }
}

#[derive(PartialEq)]
pub(crate) enum ToolChoice {
    /// The model sees the tools, so that the prompt stays the same, but cannot call one.
    None,
    Auto,
    /// The model must call some tool.
    Required,
    /// The model must call the tool of this name.
    Function(String),
}

pub(crate) struct EmbeddingRequest {
    /// Texts, as token ids.
    pub inputs: Vec<Vec<u32>>,
    /// Truncate each vector to this length before it is normalized.
    pub dimensions: Option<usize>,
}
