//! The pieces of responses that several of OpenAI's protocols have.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::response::{Response, sse};
use futures_util::{Stream, StreamExt, stream};
use packwise_generation::{FinishReason, TokenUsage};
use serde_json::{Value, json};

use crate::catalog::LoadedModel;
use crate::protocol::json_body::JsonBody;
use crate::protocol::response::sse_response;

/// What chat completions and completions put around their choices.
pub(super) struct Envelope {
    /// The fields that every chunk repeats.
    header: Value,
    pub usage: TokenUsage,
    include_usage: bool,
}

impl Envelope {
    pub fn new(body: &JsonBody, model: &LoadedModel, id_prefix: &str, object: &str) -> Self {
        let created = unix_seconds(SystemTime::now());
        let header = json!({"id": new_id(id_prefix), "object": object, "created": created, "model": model.name});
        Self { header, usage: TokenUsage::default(), include_usage: body["stream_options"]["include_usage"] == true }
    }

    pub fn chunk(&self, choice: Value) -> Value {
        let mut chunk = self.header.clone();
        chunk["choices"] = json!([choice]);
        chunk
    }

    /// This chunk has no choices, which breaks clients that read `choices[0]`, so it is sent only on request.
    pub fn usage_chunk(&self) -> Option<Value> {
        self.include_usage.then(|| self.body(Vec::new()))
    }

    pub fn body(&self, choices: Vec<Value>) -> Value {
        let TokenUsage { prompt, cached, generated, reasoning, .. } = self.usage;
        let mut body = self.header.clone();
        body["choices"] = choices.into();
        body["usage"] = json!({
            "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        body
    }
}

/// A server-sent event for each chunk, and then `[DONE]`.
pub(super) fn sse_until_done(chunks: impl Stream<Item = Value> + Send + 'static) -> Response {
    let lines = chunks.map(|chunk| chunk.to_string()).chain(stream::iter(["[DONE]".to_owned()]));
    sse_response(lines.map(|line| sse::Event::default().data(line)))
}

pub(super) fn finish_reason_name(reason: FinishReason) -> &'static str {
    match reason {
        FinishReason::Stop | FinishReason::Cancelled => "stop",
        FinishReason::ToolCalls => "tool_calls",
        FinishReason::Length => "length",
    }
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
