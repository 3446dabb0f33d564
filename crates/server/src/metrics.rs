//! Counts, in Prometheus's text format.

use std::collections::BTreeMap;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use packwise_engine::{Guesses, Statistics};

use crate::Server;
use crate::generation::Usage;

#[derive(Default)]
pub(crate) struct Metrics {
    responses: Mutex<BTreeMap<u16, u64>>,
}

impl Metrics {
    pub fn count_response(&self, status: StatusCode) {
        *locked(&self.responses).entry(status.as_u16()).or_default() += 1;
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct ModelMetrics {
    pub scheduler: Statistics,
    pub cache: packwise_engine::Usage,
    tokens: Usage,
    guesses: Guesses,
    first_tokens: usize,
    waits: Duration,
}

impl ModelMetrics {
    /// Counts a sequence that is over. `wait` is its time to the first token, if it came that far.
    pub fn count(&mut self, usage: Usage, wait: Option<Duration>) {
        self.tokens += usage;
        self.first_tokens += usize::from(wait.is_some());
        self.waits += wait.unwrap_or_default();
    }

    pub fn count_guesses(&mut self, guesses: Guesses) {
        self.guesses.checked += guesses.checked;
        self.guesses.accepted += guesses.accepted;
    }
}

/// Counts are worth reading even after a panic.
pub(crate) fn locked<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

type Reading = fn(&ModelMetrics) -> f64;

/// Names that end in `_total` are counters, and the others gauges.
const FOR_EACH_MODEL: [(&str, &str, Reading); 14] = [
    ("prompt_tokens_total", "Prompt tokens, cached or not", |m| m.tokens.prompt as f64),
    ("cached_tokens_total", "Prompt tokens that came from the cache", |m| m.tokens.cached as f64),
    ("generated_tokens_total", "Generated tokens", |m| m.tokens.generated as f64),
    ("checked_guesses_total", "Tokens that speculation fed before they were chosen", |m| m.guesses.checked as f64),
    ("accepted_guesses_total", "Those that then were chosen", |m| m.guesses.accepted as f64),
    ("first_tokens_total", "Sequences that reached their first token", |m| m.first_tokens as f64),
    ("first_token_seconds_total", "The time that those took to reach it", |m| m.waits.as_secs_f64()),
    ("preemptions_total", "Times that a sequence gave up its memory", |m| m.scheduler.preemptions as f64),
    ("running_sequences", "Sequences in the batch", |m| m.scheduler.running as f64),
    ("waiting_sequences", "Sequences in the queue", |m| m.scheduler.waiting as f64),
    ("cached_prompts", "Sequences kept for later prompts", |m| m.scheduler.prefixes as f64),
    ("cache_pages", "Pages of keys and values in use", |m| m.cache.pages as f64),
    ("cache_states", "Recurrent states in use", |m| m.cache.states as f64),
    ("cache_bytes", "The memory of those pages and states", |m| m.cache.bytes as f64),
];

pub(crate) fn render(server: &Server) -> String {
    let mut text = String::new();
    let mut family = |name: &str, help: &str, samples: Vec<(String, f64)>| {
        let kind = if name.ends_with("_total") { "counter" } else { "gauge" };
        text += &format!("# HELP packwise_{name} {help}\n# TYPE packwise_{name} {kind}\n");
        text.extend(samples.iter().map(|(labels, value)| format!("packwise_{name}{labels} {value}\n")));
    };
    let responses = locked(&server.metrics.responses).clone().into_iter();
    let responses = responses.map(|(status, count)| (format!("{{status=\"{status}\"}}"), count as f64));
    family("responses_total", "HTTP responses", responses.collect());
    family(
        "free_places",
        "Sequences that could be added now",
        vec![(String::new(), server.slots.available_permits() as f64)],
    );
    let label =
        |name: &str| format!("{{model=\"{}\"}}", name.replace('\\', r"\\").replace('"', "\\\"").replace('\n', r"\n"));
    let models: Vec<_> = server.catalog.loaded().map(|model| (label(&model.name), *locked(&model.metrics))).collect();
    for (name, help, read) in FOR_EACH_MODEL {
        family(name, help, models.iter().map(|(labels, metrics)| (labels.clone(), read(metrics))).collect());
    }
    text
}
