//! A generation request, and the client that samples its tokens.

use crate::PromptImages;

/// Receives a job's logits and samples its tokens.
pub trait Client {
    /// Samples the next token, or ends the job with `None`. A job also ends when its context is full.
    fn next_token(&mut self, logits: &[f32]) -> Option<u32>;

    /// Called once after each sampled token, before the next is sampled. A GPU is already running the next step by
    /// then, so this is the place to detokenize, stream the text and check stop strings.
    fn has_ended(&mut self) -> bool {
        false
    }

    /// How many of the largest logits decide the next token, if that is known. [`next_token`](Self::next_token) may then
    /// be given minus infinity for the others, which spares a GPU sending them. It is called before each step, and the
    /// number may grow by one with each token.
    fn candidates(&self) -> Option<usize> {
        None
    }

    /// With [`Job::scores_prompt`], receives each prompt token after the first, and the logits that predict it.
    fn prompt_token(&mut self, _token: u32, _logits: &[f32]) {}

    /// Called before each step.
    fn is_cancelled(&self) -> bool {
        false
    }

    /// Called before each step. A paused job computes nothing and leaves its place in the batch to another, as when
    /// nobody reads its output.
    fn is_paused(&self) -> bool {
        false
    }
}

/// A generation request.
#[non_exhaustive]
pub struct Job<C> {
    pub client: C,
    /// Prompt positions at which later prompts may diverge, such as the ends of messages. A model whose cache cannot be
    /// truncated saves a snapshot in the prefix cache at each.
    pub boundaries: Vec<usize>,
    /// Whether to call [`Client::prompt_token`], as prompt logprobs need. This bypasses the prefix cache.
    pub scores_prompt: bool,
    /// The prompt, followed by the generated tokens.
    pub(super) tokens: Vec<u32>,
    /// With images, the tokens as caches know them. Otherwise it is empty.
    image_keys: Vec<u32>,
    pub(super) images: PromptImages,
    pub(super) prompt_length: usize,
    /// How many rows of prompt logits the client has received.
    pub(super) num_scored: usize,
    pub(super) num_cached: Option<usize>,
    pub(super) draft_stats: DraftStats,
}

/// A job's counts from speculative decoding. The acceptance rate is `accepted / checked`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct DraftStats {
    /// Draft tokens that the model verified.
    pub checked: usize,
    /// Draft tokens that were accepted. Each saved a decode step.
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
            image_keys: Vec::new(),
            images: PromptImages::default(),
            num_scored: 0,
            num_cached: None,
            draft_stats: DraftStats::default(),
        }
    }

    /// Gives the prompt's images, which the scheduler encodes when it comes to them.
    pub fn with_images(self, images: PromptImages) -> Self {
        let image_keys = if images.is_empty() { Vec::new() } else { images.cache_keys(&self.tokens) };
        Self { image_keys, images, ..self }
    }

    /// One for each token. Two jobs have the same KV cache as far as these agree.
    pub(super) fn cache_keys(&self) -> &[u32] {
        if self.images.is_empty() { &self.tokens } else { &self.image_keys }
    }

    pub(super) fn extend(&mut self, sampled: &[u32]) {
        self.tokens.extend(sampled);
        if !self.images.is_empty() {
            self.image_keys.extend(sampled);
        }
    }

    /// How many prompt tokens came from the prefix cache.
    pub fn cached_tokens(&self) -> usize {
        self.num_cached.unwrap_or(0)
    }

    pub fn draft_stats(&self) -> DraftStats {
        self.draft_stats
    }

    pub(super) fn wants_prompt_logits(&self) -> bool {
        self.scores_prompt && self.num_scored + 1 < self.prompt_length
    }
}
