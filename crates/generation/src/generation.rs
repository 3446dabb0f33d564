//! One sequence in the scheduler: from logits to tokens, parts and a finish reason.

use std::sync::Arc;
use std::time::Instant;

use packwise_engine::{Client, Job, Outcome, Sampler, log_probabilities};
use packwise_text::{Delta, Reply, Tokenizer};

use crate::constraint::GrammarError;
use crate::guide::Guide;
use crate::input::{GenerationInput, GenerationParams};
use crate::output::{FinishReason, Finished, GenerationError, Logprob, Sink, TokenUsage};

/// The scheduler's client for one sequence.
pub struct Generation<S> {
    sink: S,
    tokenizer: Arc<Tokenizer>,
    sampler: Sampler,
    guide: Guide,
    reply: Reply,
    max_tokens: usize,
    logprobs: Option<usize>,
    parallel_tool_calls: bool,
    /// The token last sampled, until it is detokenized. The scheduler lets that overlap a GPU's next step.
    sampled: Option<(u32, Option<Logprob>)>,
    has_called_tool: bool,
    usage: TokenUsage,
    first_token_at: Option<Instant>,
    /// `None` until the generation stops by itself.
    result: Option<Result<FinishReason, GenerationError>>,
}

impl<S: Sink> Generation<S> {
    /// A job to submit to a scheduler whose context holds `context` tokens.
    pub fn job(
        input: GenerationInput,
        params: GenerationParams,
        tokenizer: Arc<Tokenizer>,
        context: usize,
        sink: S,
    ) -> Job<Self> {
        let mut sampling = params.sampling;
        // No finite bias can undo this one.
        sampling.bias.extend(tokenizer.suppressed_ids().iter().map(|&id| (id, f32::NEG_INFINITY)));
        let generation = Self {
            sink,
            tokenizer,
            sampler: Sampler::new(sampling, &input.prompt),
            guide: Guide::new(input.guidance, params.streams_calls, params.thinking_budget),
            reply: input.reply,
            max_tokens: params.max_tokens.min(context.saturating_sub(input.prompt.len())),
            logprobs: params.logprobs,
            parallel_tool_calls: params.parallel_tool_calls,
            sampled: None,
            has_called_tool: false,
            usage: TokenUsage { prompt: input.prompt.len(), ..TokenUsage::default() },
            first_token_at: None,
            result: None,
        };
        let mut job = Job::new(input.prompt, generation).with_images(input.images);
        job.boundaries = input.boundaries;
        job.scores_prompt = params.prompt_logprobs;
        job
    }

    /// Takes a job that the scheduler has returned, and sends its sink any text that was held back.
    pub fn finish((job, scheduled): Outcome<Self>) -> Finished<S> {
        let (cached, drafts) = (job.cached_tokens(), job.draft_stats());
        let mut generation = job.client;
        let held_back = generation.reply.finish_deltas();
        generation.output(held_back, None);
        let result = match (scheduled, generation.result) {
            (Err(error), _) => Err(GenerationError::Prompt(error)),
            (Ok(()), Some(Ok(FinishReason::Stop))) if generation.has_called_tool => Ok(FinishReason::ToolCalls),
            (Ok(()), Some(result)) => result,
            (Ok(()), None) => Ok(FinishReason::Cancelled),
        };
        let usage = TokenUsage { cached, drafted: drafts.checked, accepted: drafts.accepted, ..generation.usage };
        let stop_string = generation.reply.stop_string().map(str::to_owned);
        Finished { sink: generation.sink, result, usage, stop_string, first_token_at: generation.first_token_at }
    }

    fn sample(&mut self, logits: &[f32]) -> Result<u32, GenerationError> {
        check_logits(logits)?;
        let forced = self.guide.forced_token(&self.reply, &self.tokenizer);
        let Some(constraint) = self.guide.constraint() else {
            return forced.or_else(|| self.sampler.sample(logits)).ok_or(GenerationError::NoFiniteLogit);
        };
        let masked = constraint.mask(logits).map_err(GenerationError::Grammar)?;
        let forced = forced.filter(|&token| masked.get(token as usize).is_some_and(|logit| logit.is_finite()));
        let Some(token) = forced.or_else(|| self.sampler.sample(&masked)) else {
            let is_banned = masked.iter().any(|logit| logit.is_finite());
            return Err(if is_banned {
                GenerationError::Grammar(GrammarError::Banned)
            } else {
                GenerationError::NoFiniteLogit
            });
        };
        constraint.accept(token).map_err(GenerationError::Grammar)?;
        Ok(token)
    }

    fn logprob(&self, logits: &[f32], token: u32) -> Option<Logprob> {
        let (value, top) = log_probabilities(logits, token, self.logprobs?);
        Some(Logprob { token, value, top })
    }

    /// Detokenizes, parses and outputs the token last sampled, and checks whether it stops the reply.
    fn process_sampled(&mut self) {
        let Some((token, logprob)) = self.sampled.take() else { return };
        let mut deltas = self.reply.push_deltas(&self.tokenizer, token);
        deltas.extend(self.guide.follow(&mut self.reply));
        if deltas.iter().any(|delta| matches!(delta, Delta::Reasoning(_))) {
            self.usage.reasoning = self.usage.generated;
        }
        self.output(deltas, logprob);
        if self.reply.has_ended() || self.guide.is_complete() || (self.has_called_tool && !self.parallel_tool_calls) {
            self.result = Some(Ok(FinishReason::Stop));
        }
    }

    fn output(&mut self, mut deltas: Vec<Delta>, logprob: Option<Logprob>) {
        // One token may end a call and hold another.
        deltas.retain(|delta| {
            let is_wanted = self.parallel_tool_calls || !self.has_called_tool;
            self.has_called_tool |= matches!(delta, Delta::CallEnd(_));
            is_wanted
        });
        self.sink.output(deltas, logprob);
    }
}

/// The sampler would pass over a NaN, and a logprob would be one.
fn check_logits(logits: &[f32]) -> Result<(), GenerationError> {
    // With no early exit, this compiles to vector compares.
    if !logits.iter().fold(false, |any, &logit| any | logit.is_nan() | (logit == f32::INFINITY)) {
        return Ok(());
    }
    let has_finite = logits.iter().any(|logit| logit.is_finite());
    Err(if has_finite { GenerationError::NanLogit } else { GenerationError::NoFiniteLogit })
}

impl<S: Sink> Client for Generation<S> {
    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        self.first_token_at.get_or_insert_with(Instant::now);
        if self.result.is_some() {
            return None;
        }
        if self.max_tokens == 0 {
            self.result = Some(Ok(FinishReason::Length));
            return None;
        }
        let token = match self.sample(logits) {
            Ok(token) => token,
            Err(error) => {
                self.result = Some(Err(error));
                return None;
            }
        };
        self.usage.generated += 1;
        self.sampled = Some((token, self.logprob(logits, token)));
        if self.usage.generated < self.max_tokens {
            return Some(token);
        }
        // The last token needs no forward pass, so the scheduler is not given it and will not call `has_ended`.
        self.process_sampled();
        self.result.get_or_insert(Ok(FinishReason::Length));
        None
    }

    fn has_ended(&mut self) -> bool {
        self.process_sampled();
        self.result.is_some()
    }

    fn candidates(&self) -> Option<usize> {
        self.sampler.candidates().filter(|_| self.logprobs.is_none() && self.guide.is_free())
    }

    fn prompt_token(&mut self, token: u32, logits: &[f32]) {
        if let Err(error) = check_logits(logits) {
            self.result = Some(Err(error));
        } else if let Some(logprob) = self.logprob(logits, token) {
            self.sink.prompt_logprob(logprob);
        }
    }

    fn is_cancelled(&self) -> bool {
        self.result.is_some() || self.sink.is_cancelled()
    }

    fn is_paused(&self) -> bool {
        self.sink.is_full()
    }
}
