//! One sequence's side of the scheduler: from logits to the events that a protocol reports.

use std::sync::Arc;
use std::time::{Duration, Instant};

use packwise_engine::{Client, Job, Sampler, log_probabilities};
use packwise_text::{Part, Reply};
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::Server;
use crate::catalog::LoadedModel;
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::metrics::ModelMetrics;
use crate::request::Settings;

/// A prompt, and how to read what follows it.
pub(crate) struct Task {
    pub prompt: Vec<u32>,
    pub boundaries: Vec<usize>,
    pub reply: Reply,
    pub constraint: Option<Constraint>,
}

/// A token with its log probability, and the likeliest tokens in its place with theirs.
pub(crate) struct Logprob {
    pub token: u32,
    pub value: f32,
    pub top_logprobs: Vec<(u32, f32)>,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Usage {
    pub prompt: usize,
    pub cached: usize,
    pub generated: usize,
    pub reasoning: usize,
}

impl std::ops::AddAssign for Usage {
    fn add_assign(&mut self, more: Self) {
        self.prompt += more.prompt;
        self.cached += more.cached;
        self.generated += more.generated;
        self.reasoning += more.reasoning;
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum FinishReason {
    Stop,
    Length,
}

pub(crate) enum Event {
    /// A token of the prompt, after its first.
    PromptLogprob(Logprob),
    /// What one more token completes, which may be nothing.
    Parts(Vec<Part>, Option<Logprob>),
    Done(FinishReason, Usage),
}

/// The events of a request's choices, each with the choice's index. Dropping this cancels them all.
pub(crate) type Events = UnboundedReceiver<(usize, Result<Event, ApiError>)>;

impl Server {
    /// Queues `settings.choices` sequences for each task. `place` is the one that the request has taken already.
    pub(crate) fn generate(
        &self,
        model: &Arc<LoadedModel>,
        tasks: Vec<Task>,
        settings: &Settings,
        mut slot: OwnedSemaphorePermit,
    ) -> Result<Events, ApiError> {
        let (count, capacity) = (tasks.len() * settings.choices, self.capacity());
        if count > capacity {
            let message = format!("This request needs {count} sequences, and the server holds {capacity}. Split it.");
            return Err(ApiError::invalid("n", message));
        }
        slot.merge(self.take_slots(count - 1)?);
        let (sender, events) = unbounded_channel();
        let mut jobs = Vec::new();
        for (task, choice) in tasks.iter().flat_map(|task| (0..settings.choices).map(move |choice| (task, choice))) {
            let mut sampling = settings.sampling.clone();
            sampling.seed = sampling.seed.map(|seed| seed.wrapping_add(choice as u64));
            let generation = Generation {
                model: model.clone(),
                sampler: Sampler::new(sampling, &task.prompt),
                constraint: task.constraint.clone(),
                reply: task.reply.clone(),
                limit: settings.max_tokens.min(model.context - task.prompt.len()),
                top_logprobs: settings.top_logprobs,
                one_call: settings.one_call,
                usage: Usage { prompt: task.prompt.len(), ..Usage::default() },
                is_first_choice: choice == 0,
                unsent: None,
                outcome: Ok(FinishReason::Length),
                queued: Instant::now(),
                wait: None,
                index: jobs.len(),
                sender: sender.clone(),
                slot: slot.split(1),
            };
            let mut job = Job::new(task.prompt.clone(), generation);
            job.boundaries.clone_from(&task.boundaries);
            job.scores_prompt = settings.scores_prompt;
            jobs.push(job);
        }
        self.worker.submit(model.number, jobs);
        Ok(events)
    }
}

pub(crate) struct Generation {
    model: Arc<LoadedModel>,
    sampler: Sampler,
    constraint: Option<Constraint>,
    reply: Reply,
    limit: usize,
    top_logprobs: Option<usize>,
    one_call: bool,
    usage: Usage,
    /// A prompt is counted once, however many choices it has.
    is_first_choice: bool,
    /// The last token, until it is decoded and sent.
    unsent: Option<(u32, Option<Logprob>)>,
    outcome: Result<FinishReason, ApiError>,
    queued: Instant,
    /// The time to the first token.
    wait: Option<Duration>,
    index: usize,
    sender: UnboundedSender<(usize, Result<Event, ApiError>)>,
    slot: Option<OwnedSemaphorePermit>,
}

impl Generation {
    fn send(&self, event: Event) {
        let _ = self.sender.send((self.index, Ok(event))); // The scheduler will see that nobody listens.
    }

    fn logprob(&self, logits: &[f32], token: u32) -> Option<Logprob> {
        let (value, top_logprobs) = log_probabilities(logits, token, self.top_logprobs?);
        Some(Logprob { token, value, top_logprobs })
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32, ApiError> {
        let nothing = || ApiError::internal("the model gave no finite logit to choose from");
        let Some(constraint) = &mut self.constraint else { return self.sampler.sample(logits).ok_or_else(nothing) };
        let token = self.sampler.sample(&constraint.allowed(logits)?).ok_or_else(nothing)?;
        constraint.accept(token)?;
        Ok(token)
    }

    pub fn finish(mut self, outcome: packwise_engine::Result<()>, cached: usize, metrics: &mut ModelMetrics) {
        self.slot = None; // Free before the client hears, which may send its next request at once.
        self.usage.cached = cached;
        metrics.count(self.usage, self.wait);
        if !self.is_first_choice {
            (self.usage.prompt, self.usage.cached) = (0, 0);
        }
        let rest = self.reply.finish();
        self.send(Event::Parts(rest, None));
        let outcome = outcome.map_err(|error| ApiError::invalid("prompt", error)).and(self.outcome);
        let _ = self.sender.send((self.index, outcome.map(|reason| Event::Done(reason, self.usage))));
    }
}

impl Client for Generation {
    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        self.wait.get_or_insert_with(|| self.queued.elapsed());
        if self.limit == 0 {
            return None;
        }
        let token = self.choose(logits).map_err(|error| self.outcome = Err(error)).ok()?;
        self.usage.generated += 1;
        self.unsent = Some((token, self.logprob(logits, token)));
        if self.usage.generated < self.limit {
            return Some(token);
        }
        self.has_ended();
        None
    }

    fn has_ended(&mut self) -> bool {
        let Some((token, logprob)) = self.unsent.take() else { return false };
        let parts = self.reply.push(&self.model.tokenizer, token);
        if parts.iter().any(|part| matches!(part, Part::Reasoning(_))) {
            self.usage.reasoning = self.usage.generated;
        }
        let has_ended = self.reply.has_ended()
            || self.constraint.as_ref().is_some_and(Constraint::is_complete)
            || (self.one_call && parts.iter().any(|part| matches!(part, Part::Call(_))));
        if has_ended {
            self.outcome = Ok(FinishReason::Stop);
        }
        self.send(Event::Parts(parts, logprob));
        has_ended
    }

    fn prompt_token(&mut self, token: u32, logits: &[f32]) {
        if let Some(logprob) = self.logprob(logits, token) {
            self.send(Event::PromptLogprob(logprob));
        }
    }

    fn is_cancelled(&self) -> bool {
        self.sender.is_closed()
    }
}
