//! What chat completions and completions put around their choices.

use std::time::SystemTime;

use packwise_generation::TokenUsage;
use serde_json::{Value, json};

use crate::model::LoadedModel;
use crate::protocol::json_body::JsonBody;
use crate::protocol::output::{JsonList, new_id, unix_seconds, with_field};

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
        let mut chunk = self.include_usage.then(|| self.with_usage())?;
        chunk["choices"] = json!([]);
        Some(chunk)
    }

    /// `choices` are JSON texts.
    pub fn body(&self, choices: impl Iterator<Item = String>) -> String {
        let mut list = JsonList::default();
        choices.for_each(|choice| list.push_text(&choice));
        with_field(&self.with_usage(), "choices", list)
    }

    fn with_usage(&self) -> Value {
        let TokenUsage { prompt, cached, generated, reasoning, .. } = self.usage;
        let mut body = self.header.clone();
        body["usage"] = json!({
            "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        body
    }
}
