//! What a running request reports, and the channel that carries it from the worker thread to the HTTP thread.

use std::time::Instant;

use packwise_generation::{FinishReason, Finished, Logprob, Sink, TokenUsage};
use packwise_text::Part;
use tokio::sync::OwnedSemaphorePermit;
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use crate::error::ApiError;
use crate::metrics::ModelMetrics;

pub(crate) enum Event {
    /// A token of the prompt, after its first.
    PromptLogprob(Logprob),
    /// The parts that one more token completes, which may be none.
    Output(Vec<Part>, Option<Logprob>),
    /// The last event of a choice. A prompt's tokens are counted in only the first of its choices.
    Finished(FinishReason, TokenUsage),
}

/// An event with the index of its choice.
type ChoiceEvent = Result<(usize, Event), ApiError>;

/// The events of all of a request's choices. Dropping it cancels them.
pub(crate) struct EventStream {
    receiver: UnboundedReceiver<ChoiceEvent>,
    unfinished: usize,
}

impl EventStream {
    /// A stream with a sink for each of `slots`. A prompt's `n` choices have consecutive indices.
    pub fn new(mut slots: OwnedSemaphorePermit, n: usize) -> (Self, Vec<ChoiceSink>) {
        let (sender, receiver) = unbounded_channel();
        let sink = |(index, slot)| ChoiceSink {
            index,
            counts_prompt: index % n == 0,
            queued_at: Instant::now(),
            sender: sender.clone(),
            slot,
        };
        let sinks: Vec<_> = std::iter::from_fn(|| slots.split(1)).enumerate().map(sink).collect();
        (Self { receiver, unfinished: sinks.len() }, sinks)
    }

    /// Whether every choice has finished, or one has failed.
    pub fn has_ended(&self) -> bool {
        self.unfinished == 0
    }

    pub async fn next(&mut self) -> ChoiceEvent {
        let event = self.receiver.recv().await.unwrap_or(Err(ApiError::WorkerStopped));
        match event {
            Ok((_, Event::Finished(..))) => self.unfinished -= 1,
            Ok(_) => {}
            Err(_) => self.unfinished = 0,
        }
        event
    }
}

/// The sending end for one choice. A failure to send is ignored, as the scheduler will see that it is cancelled.
pub(crate) struct ChoiceSink {
    index: usize,
    counts_prompt: bool,
    queued_at: Instant,
    sender: UnboundedSender<ChoiceEvent>,
    slot: OwnedSemaphorePermit,
}

impl ChoiceSink {
    /// Sends the last event. The metrics and the slot come first, since the client may act on the event at once.
    pub fn finish(finished: Finished<Self>, metrics: &ModelMetrics) {
        let Finished { sink, result, mut usage, first_token_at } = finished;
        metrics.count_sequence(usage, first_token_at.map(|time| time - sink.queued_at));
        drop(sink.slot);
        if !sink.counts_prompt {
            usage.prompt = 0;
            usage.cached = 0;
        }
        let event = result.map(|reason| (sink.index, Event::Finished(reason, usage)));
        let _ = sink.sender.send(event.map_err(ApiError::from));
    }
}

impl Sink for ChoiceSink {
    fn output(&mut self, parts: Vec<Part>, logprob: Option<Logprob>) {
        let _ = self.sender.send(Ok((self.index, Event::Output(parts, logprob))));
    }

    fn prompt_logprob(&mut self, logprob: Logprob) {
        let _ = self.sender.send(Ok((self.index, Event::PromptLogprob(logprob))));
    }

    fn is_cancelled(&self) -> bool {
        self.sender.is_closed()
    }
}
