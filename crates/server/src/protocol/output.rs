//! The pieces of responses that several APIs have.

use std::fmt;
use std::time::{SystemTime, UNIX_EPOCH};

use packwise_generation::Logprob;
use packwise_text::Tokenizer;
use serde::Serialize;
use serde_json::{Value, json};

/// A JSON list that is kept as text. Long ones would take ten times the memory as a [`Value`].
#[derive(Clone, Default)]
pub(super) struct JsonList(String);

impl JsonList {
    pub fn push(&mut self, item: &impl Serialize) {
        self.push_text(&serde_json::to_string(item).expect("the item's keys are strings"));
    }

    pub fn push_text(&mut self, json: &str) {
        if !self.0.is_empty() {
            self.0.push(',');
        }
        self.0 += json;
    }
}

impl fmt::Display for JsonList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}]", self.0)
    }
}

/// The text of an object that is not empty, with one more field whose value is JSON text already.
pub(super) fn with_field(object: &Value, key: &str, json: impl fmt::Display) -> String {
    let text = object.to_string();
    format!("{},{}:{json}}}", &text[..text.len() - 1], Value::from(key))
}

/// A token's logprob and its alternatives, as chat completions and Ollama give them.
pub(super) fn logprob_json(tokenizer: &Tokenizer, logprob: Logprob) -> Value {
    let entry = |(token, value)| {
        let bytes = tokenizer.bytes(token);
        json!({"token": token_text(&bytes), "logprob": finite(value), "bytes": bytes})
    };
    let mut json = entry((logprob.token, logprob.value));
    json["top_logprobs"] = logprob.top.into_iter().map(entry).collect();
    json
}

/// A token's text, or `bytes:\xe2\x80` if it is not valid UTF-8 by itself.
pub(super) fn token_text(bytes: &[u8]) -> String {
    let escaped = || bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| escaped(), str::to_owned)
}

/// JSON has no infinity, so OpenAI writes -9999 instead.
pub(super) fn finite(logprob: f32) -> f32 {
    logprob.max(-9999.0)
}

pub(super) fn unix_seconds(time: SystemTime) -> u64 {
    time.duration_since(UNIX_EPOCH).map_or(0, |elapsed| elapsed.as_secs())
}

pub(super) fn new_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}
