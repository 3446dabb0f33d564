//! What a generation starts from.

use packwise_engine::{PromptImages, Sampling};
use packwise_text::{ChatInput, ChatTemplate, Prompt, Reply, Tokenizer};

use crate::guide::Guidance;

/// A tokenized prompt, with the parser and the grammar for its reply.
#[derive(Clone)]
pub struct GenerationInput {
    pub prompt: Vec<u32>,
    pub images: PromptImages,
    /// Where in the prompt recurrent state is worth saving for the prefix cache.
    pub(crate) boundaries: Vec<usize>,
    pub reply: Reply,
    pub guidance: Guidance,
}

impl GenerationInput {
    /// Text to be continued, up to the first of the `stop` strings.
    pub fn completion(prompt: Vec<u32>, stop: &[String]) -> Self {
        Self {
            prompt,
            images: PromptImages::default(),
            boundaries: Vec::new(),
            reply: Reply::plain(stop),
            guidance: Guidance::Free,
        }
    }

    /// A conversation to be answered. `prompt` is what the template made of it.
    pub fn chat(
        template: &ChatTemplate,
        tokenizer: &Tokenizer,
        chat: &ChatInput,
        prompt: Prompt,
        stop: &[String],
    ) -> Self {
        let reply = Reply::chat(template, tokenizer, &prompt, &chat.tools, stop);
        Self { boundaries: prompt.boundaries, reply, ..Self::completion(prompt.ids, &[]) }
    }
}

/// How to sample, when to stop and what to report.
#[derive(Clone)]
pub struct GenerationParams {
    pub sampling: Sampling,
    /// The end of the context also limits a reply.
    pub max_tokens: usize,
    /// Report each token's logprob, and this many of the highest at its position.
    pub logprobs: Option<usize>,
    /// Report `logprobs` for the prompt too, which then cannot come from the prefix cache.
    pub prompt_logprobs: bool,
    /// If false, the reply ends with its first tool call.
    pub parallel_tool_calls: bool,
    /// Output a constrained call's name and arguments as they come, instead of when the call is whole.
    pub streams_calls: bool,
    /// After this many tokens of reasoning, the model is made to answer.
    pub thinking_budget: Option<usize>,
}

impl GenerationParams {
    /// No token limit and no logprobs.
    pub fn new(sampling: Sampling) -> Self {
        Self {
            sampling,
            max_tokens: usize::MAX,
            logprobs: None,
            prompt_logprobs: false,
            parallel_tool_calls: true,
            streams_calls: false,
            thinking_budget: None,
        }
    }
}
