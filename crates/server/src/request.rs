//! Requests as the server runs them, whichever protocol they came in.

use packwise_generation::GenerationParams;
use packwise_text::ChatInput;
use serde_json::Value;

pub(crate) struct GenerationRequest {
    pub input: RequestInput,
    pub params: GenerationParams,
    pub stop: Vec<String>,
    /// Never sample an end-of-generation token.
    pub ignore_eos: bool,
    /// How many choices to generate for each prompt.
    pub n: usize,
    pub stream: bool,
}

pub(crate) enum RequestInput {
    Chat(ChatRequest),
    /// Prompts to continue without a chat template, as token ids.
    Prompts(Vec<Vec<u32>>),
}

pub(crate) struct ChatRequest {
    pub chat: ChatInput,
    pub tool_choice: ToolChoice,
    /// A JSON schema that the content must fit.
    pub schema: Option<Value>,
}

#[derive(PartialEq)]
pub(crate) enum ToolChoice {
    /// The model is not offered the tools.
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
