//! The Prometheus metrics. Their names are public, and dashboards depend on them.

use std::time::Instant;

use axum::http::StatusCode;
use packwise_engine::{Statistics, Usage as CacheUsage};
use packwise_generation::TokenUsage;
use prometheus::core::Collector;
use prometheus::{Counter, Histogram, HistogramOpts, IntCounter, IntCounterVec, IntGauge, Opts, Registry, TextEncoder};

pub(crate) const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";

/// The upper bounds of the latency histograms' buckets, in seconds.
const LATENCY_BUCKETS: [f64; 17] =
    [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 25.0, 60.0, 180.0, 600.0];

pub(crate) struct Metrics {
    registry: Registry,
    responses: IntCounterVec,
    free_slots: IntGauge,
}

impl Metrics {
    pub fn new() -> Self {
        let registry = Registry::new();
        let responses = IntCounterVec::new(Opts::new("packwise_responses_total", "HTTP responses"), &["status"]);
        let free_slots = IntGauge::new("packwise_free_places", "Free slots: sequences that could be added now");
        Self { responses: register(&registry, responses), free_slots: register(&registry, free_slots), registry }
    }

    /// Registers the metrics of a model that has just been loaded.
    pub fn add_model(&self, model: &str) -> ModelMetrics {
        let options = |name, help| Opts::new(name, help).namespace("packwise").const_label("model", model);
        let counter = |name, help| register(&self.registry, IntCounter::with_opts(options(name, help)));
        let seconds = |name, help| register(&self.registry, Counter::with_opts(options(name, help)));
        let gauge = |name, help| register(&self.registry, IntGauge::with_opts(options(name, help)));
        let histogram = |name, help| {
            let options = HistogramOpts::from(options(name, help)).buckets(LATENCY_BUCKETS.into());
            register(&self.registry, Histogram::with_opts(options))
        };
        ModelMetrics {
            time_to_first_token: histogram("time_to_first_token_seconds", "From queueing to the first token"),
            time_per_token: histogram("time_per_output_token_seconds", "A sequence's mean time for each later token"),
            latency: histogram("e2e_request_latency_seconds", "From queueing to the end of a sequence"),
            embedded_tokens: counter("embedding_tokens_total", "Tokens of texts that were embedded or reranked"),
            prompt_tokens: counter("prompt_tokens_total", "Prompt tokens, cached or not"),
            cached_tokens: counter("cached_tokens_total", "Prompt tokens that came from the prefix cache"),
            generated_tokens: counter("generated_tokens_total", "Generated tokens"),
            draft_tokens: counter("checked_guesses_total", "Draft tokens that speculative decoding verified"),
            accepted_tokens: counter("accepted_guesses_total", "Draft tokens that were accepted"),
            first_tokens: counter("first_tokens_total", "Sequences that reached their first token"),
            first_token_seconds: seconds("first_token_seconds_total", "The sum of their times to first token"),
            encoded_images: counter("encoded_images_total", "Images that went through the projector, and not a cache"),
            preemptions: counter("preemptions_total", "Times that a sequence was preempted for lack of KV cache"),
            running: gauge("running_sequences", "Sequences in the batch"),
            waiting: gauge("waiting_sequences", "Sequences in the queue"),
            cached_prompts: gauge("cached_prompts", "Sequences in the prefix cache"),
            cache_pages: gauge("cache_pages", "KV cache pages in use"),
            cache_states: gauge("cache_states", "Recurrent states in use"),
            cache_bytes: gauge("cache_bytes", "The memory of the KV cache pages and recurrent states in use"),
        }
    }

    pub fn count_response(&self, status: StatusCode) {
        self.responses.with_label_values(&[status.as_str()]).inc();
    }

    /// Every metric, in Prometheus's text format.
    pub fn render(&self, free_slots: usize) -> String {
        self.free_slots.set(free_slots as i64);
        TextEncoder::new().encode_to_string(&self.registry.gather()).expect("gathered metrics have names and samples")
    }
}

fn register<M: Collector + Clone + 'static>(registry: &Registry, metric: prometheus::Result<M>) -> M {
    let metric = metric.expect("the metric's name is valid");
    // This fails only if two models have one name, and then the first to be loaded is the one reported.
    let _ = registry.register(Box::new(metric.clone()));
    metric
}

/// The metrics that have a `model` label.
#[derive(Clone)]
pub(crate) struct ModelMetrics {
    time_to_first_token: Histogram,
    time_per_token: Histogram,
    latency: Histogram,
    embedded_tokens: IntCounter,
    prompt_tokens: IntCounter,
    cached_tokens: IntCounter,
    generated_tokens: IntCounter,
    draft_tokens: IntCounter,
    accepted_tokens: IntCounter,
    first_tokens: IntCounter,
    first_token_seconds: Counter,
    preemptions: IntCounter,
    encoded_images: IntCounter,
    running: IntGauge,
    waiting: IntGauge,
    cached_prompts: IntGauge,
    cache_pages: IntGauge,
    cache_states: IntGauge,
    cache_bytes: IntGauge,
}

impl ModelMetrics {
    /// Counts a sequence that has ended.
    pub fn count_sequence(&self, usage: TokenUsage, queued_at: Instant, first_token_at: Option<Instant>) {
        self.prompt_tokens.inc_by(usage.prompt as u64);
        self.cached_tokens.inc_by(usage.cached as u64);
        self.generated_tokens.inc_by(usage.generated as u64);
        self.draft_tokens.inc_by(usage.drafted as u64);
        self.accepted_tokens.inc_by(usage.accepted as u64);
        let Some(first_token_at) = first_token_at else { return };
        let (waiting, decoding) = ((first_token_at - queued_at).as_secs_f64(), first_token_at.elapsed().as_secs_f64());
        self.first_tokens.inc();
        self.first_token_seconds.inc_by(waiting);
        self.time_to_first_token.observe(waiting);
        self.latency.observe(waiting + decoding);
        if usage.generated > 1 {
            self.time_per_token.observe(decoding / (usage.generated - 1) as f64);
        }
    }

    pub fn count_embedded(&self, tokens: usize) {
        self.embedded_tokens.inc_by(tokens as u64);
    }

    pub fn count_since(&self, before: Statistics, now: Statistics) {
        self.preemptions.inc_by(now.preemptions - before.preemptions);
        self.encoded_images.inc_by(now.encoded_images - before.encoded_images);
    }

    pub fn set_scheduler(&self, statistics: Statistics) {
        self.running.set(statistics.running as i64);
        self.waiting.set(statistics.waiting as i64);
        self.cached_prompts.set(statistics.prefixes as i64);
    }

    pub fn set_cache(&self, usage: CacheUsage) {
        self.cache_pages.set(usage.pages as i64);
        self.cache_states.set(usage.states as i64);
        self.cache_bytes.set(usage.bytes as i64);
    }
}
