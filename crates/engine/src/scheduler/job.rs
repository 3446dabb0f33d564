//! A request for tokens, and whoever makes it.

/// Whoever a job is run for.
pub trait Client {
    /// Chooses the next token, or ends the job with `None`. A job also ends when its context is full.
    fn next_token(&mut self, logits: &[f32]) -> Option<u32>;

    /// Asked once after each token that was chosen, and before the next. A GPU is at work on the next step by then,
    /// so this is the place to decode the token, show it and look for stop texts.
    fn has_ended(&mut self) -> bool {
        false
    }

    /// If the job scores its prompt: each of the prompt's tokens after the first, with the logits that came before.
    fn prompt_token(&mut self, _token: u32, _logits: &[f32]) {}

    /// Asked before each step.
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// A request for tokens.
#[non_exhaustive]
pub struct Job<C> {
    pub client: C,
    /// Places in the prompt from which later prompts may differ. Models that cannot go back save their state there.
    pub boundaries: Vec<usize>,
    /// Whether the client wants [`Client::prompt_token`]. No cached prefix is used then.
    pub scores_prompt: bool,
    /// The prompt, then what was generated.
    pub(super) tokens: Vec<u32>,
    pub(super) prompt_length: usize,
    /// How many rows of the prompt's logits the client has had.
    pub(super) scored: usize,
    pub(super) cached: Option<usize>,
    pub(super) guesses: Guesses,
}

/// What speculation did for a job.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Guesses {
    /// Tokens that were fed before they were chosen.
    pub checked: usize,
    /// Those that then were. Each saved a step.
    pub accepted: usize,
}

impl<C> Job<C> {
    pub fn new(prompt: Vec<u32>, client: C) -> Self {
        Self {
            client,
            boundaries: Vec::new(),
            scores_prompt: false,
            prompt_length: prompt.len(),
            tokens: prompt,
            scored: 0,
            cached: None,
            guesses: Guesses::default(),
        }
    }

    /// How many of the prompt's tokens came from the cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached.unwrap_or(0)
    }

    pub fn guesses(&self) -> Guesses {
        self.guesses
    }

    pub(super) fn is_scoring(&self) -> bool {
        self.scores_prompt && self.scored + 1 < self.prompt_length
    }
}
