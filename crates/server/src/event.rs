//! What a running request reports, and the channel that carries it from the worker thread to the HTTP thread.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Instant;

use packwise_generation::{FinishReason, Finished, Logprob, Sink, TokenUsage};
use packwise_text::Delta;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::catalog::ModelLease;
use crate::error::ApiError;
use crate::log::RequestLog;
use crate::metrics::ModelMetrics;

/// With this many events unread, a request's generation pauses.
const MAX_BACKLOG: usize = 512;

pub(crate) enum Event {
    /// A token of the prompt, after its first.
    PromptLogprob(Logprob),
    /// What one more token adds to the reply, which may be nothing.
    Output(Vec<Delta>, Option<Logprob>),
    /// The last event of a choice.
    Finished(Ending),
}

pub(crate) struct Ending {
    pub reason: FinishReason,
    /// A prompt's tokens are counted in only the first of its choices.
    pub usage: TokenUsage,
    pub stop_string: Option<String>,
    pub first_token_at: Option<Instant>,
}

/// An event with the index of its choice.
type ChoiceEvent = Result<(usize, Event), ApiError>;

/// The events of all of a request's choices. Dropping it cancels them, and completes the request's log line.
pub(crate) struct EventStream {
    receiver: UnboundedReceiver<ChoiceEvent>,
    backlog: Arc<AtomicUsize>,
    unfinished: usize,
    /// The prompts' tokens.
    pub prompt_tokens: usize,
    model: Arc<ModelLease>,
    log: RequestLog,
    queued_at: Instant,
    first_token_at: Option<Instant>,
    usage: TokenUsage,
    /// How the last choice to end did so.
    outcome: &'static str,
}

impl EventStream {
    /// A stream with a sink for each of `slots`. A prompt's `n` choices have consecutive indices.
    pub fn new(
        model: Arc<ModelLease>,
        log: RequestLog,
        mut slots: OwnedSemaphorePermit,
        n: usize,
        prompt_tokens: usize,
    ) -> (Self, Vec<ChoiceSink>) {
        let (sender, receiver) = unbounded_channel();
        let (backlog, queued_at) = (Arc::<AtomicUsize>::default(), Instant::now());
        let sink = |(index, slot)| ChoiceSink {
            index,
            counts_prompt: index % n == 0,
            queued_at,
            sender: sender.clone(),
            backlog: backlog.clone(),
            slot,
        };
        let sinks: Vec<_> = std::iter::from_fn(|| slots.split(1)).enumerate().map(sink).collect();
        let stream = Self {
            receiver,
            backlog,
            unfinished: sinks.len(),
            prompt_tokens,
            model,
            log,
            queued_at,
            first_token_at: None,
            usage: TokenUsage::default(),
            outcome: "",
        };
        (stream, sinks)
    }

    /// Whether every choice has finished, or one has failed.
    pub fn has_ended(&self) -> bool {
        self.unfinished == 0
    }

    /// If the future is dropped, no event is lost.
    pub async fn next(&mut self) -> ChoiceEvent {
        let event = self.receiver.recv().await.unwrap_or_else(|| Err(self.model.runner.error()));
        match &event {
            Ok((_, Event::Finished(ending))) => {
                self.unfinished -= 1;
                self.usage += ending.usage;
                self.first_token_at = self.first_token_at.into_iter().chain(ending.first_token_at).min();
                self.outcome = ending.reason.name();
            }
            Ok(_) => drop(self.backlog.fetch_sub(1, Relaxed)),
            Err(error) => (self.unfinished, self.outcome) = (0, error.code()),
        }
        event
    }
}

impl Drop for EventStream {
    fn drop(&mut self) {
        self.log.add("prompt", self.prompt_tokens);
        if self.usage.prompt > 0 {
            self.log.add("cached", self.usage.cached);
            self.log.add("generated", self.usage.generated);
        }
        if let Some(time) = self.first_token_at {
            self.log.add_time("first_token", time - self.queued_at);
        }
        self.log.add("finish", if self.has_ended() { self.outcome } else { "cancelled" });
    }
}

/// The sending end for one choice. A failure to send is ignored, as the scheduler will see that it is cancelled.
pub(crate) struct ChoiceSink {
    index: usize,
    counts_prompt: bool,
    queued_at: Instant,
    sender: UnboundedSender<ChoiceEvent>,
    backlog: Arc<AtomicUsize>,
    slot: OwnedSemaphorePermit,
}

impl ChoiceSink {
    /// Sends the last event. The metrics and the slot come first, since the client may act on the event at once.
    pub fn finish(finished: Finished<Self>, metrics: &ModelMetrics) {
        let Finished { sink, result, mut usage, stop_string, first_token_at } = finished;
        metrics.count_sequence(usage, sink.queued_at, first_token_at);
        drop(sink.slot);
        if !sink.counts_prompt {
            usage.prompt = 0;
            usage.cached = 0;
        }
        let event = result.map(|reason| Event::Finished(Ending { reason, usage, stop_string, first_token_at }));
        let _ = sink.sender.send(event.map(|event| (sink.index, event)).map_err(ApiError::from));
    }

    fn send(&self, event: Event) {
        self.backlog.fetch_add(1, Relaxed);
        let _ = self.sender.send(Ok((self.index, event)));
    }
}

impl Sink for ChoiceSink {
    fn output(&mut self, deltas: Vec<Delta>, logprob: Option<Logprob>) {
        self.send(Event::Output(deltas, logprob));
    }

    fn prompt_logprob(&mut self, logprob: Logprob) {
        self.send(Event::PromptLogprob(logprob));
    }

    fn is_cancelled(&self) -> bool {
        self.sender.is_closed()
    }

    fn is_full(&self) -> bool {
        self.backlog.load(Relaxed) >= MAX_BACKLOG
    }
}
