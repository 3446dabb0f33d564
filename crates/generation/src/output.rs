//! What a generation reports, as it runs and when it ends.

use std::time::Instant;

use packwise_text::Delta;

use crate::constraint::GrammarError;

/// Receives one sequence's output as it is generated. It is called within the scheduler's step.
pub trait Sink {
    /// What one more token adds to the reply, which may be nothing.
    fn output(&mut self, deltas: Vec<Delta>, logprob: Option<Logprob>);

    /// With `prompt_logprobs`, each token of the prompt after the first.
    fn prompt_logprob(&mut self, _logprob: Logprob) {}

    /// Checked before each step.
    fn is_cancelled(&self) -> bool;

    /// Whether the generation should wait, because its output is not being taken. Checked before each step.
    fn is_full(&self) -> bool {
        false
    }
}

pub struct Logprob {
    pub token: u32,
    pub value: f32,
    /// The most likely tokens at this position with their logprobs, highest first.
    pub top: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FinishReason {
    /// An end-of-generation token, a stop string, or the end of the grammar.
    Stop,
    /// As `Stop`, in a reply that calls a tool.
    ToolCalls,
    /// `max_tokens`, or the end of the context.
    Length,
    Cancelled,
}

impl FinishReason {
    /// The name in OpenAI's protocols, which have none for a cancelled generation.
    pub fn name(self) -> &'static str {
        match self {
            Self::Stop | Self::Cancelled => "stop",
            Self::ToolCalls => "tool_calls",
            Self::Length => "length",
        }
    }
}

/// Token counts.
#[derive(Clone, Copy, Default)]
pub struct TokenUsage {
    pub prompt: usize,
    /// Prompt tokens that came from the prefix cache.
    pub cached: usize,
    pub generated: usize,
    /// Generated tokens up to the end of the reasoning.
    pub reasoning: usize,
    /// Draft tokens that speculative decoding verified.
    pub drafted: usize,
    /// Draft tokens that were accepted.
    pub accepted: usize,
}

impl std::ops::AddAssign for TokenUsage {
    fn add_assign(&mut self, other: Self) {
        self.prompt += other.prompt;
        self.cached += other.cached;
        self.generated += other.generated;
        self.reasoning += other.reasoning;
        self.drafted += other.drafted;
        self.accepted += other.accepted;
    }
}

#[derive(Debug, thiserror::Error)]
pub enum GenerationError {
    /// The scheduler refused the prompt.
    #[error(transparent)]
    Prompt(packwise_engine::Error),
    #[error("the model gave no finite logit; its file may be damaged")]
    NoFiniteLogit,
    #[error("the model gave logits that are not numbers (NaN); its file may be damaged")]
    NanLogit,
    #[error("the schema or grammar could not be followed: {0}")]
    Grammar(GrammarError),
}

/// A generation that has ended.
pub struct Finished<S> {
    pub sink: S,
    pub result: Result<FinishReason, GenerationError>,
    pub usage: TokenUsage,
    /// The stop string that ended the reply, if one did.
    pub stop_string: Option<String>,
    /// When prefill ended, if it did.
    pub first_token_at: Option<Instant>,
}
