//! `/api/chat` and `/api/generate`, which differ only in where a chunk has its text.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use axum::response::Response;
use packwise_generation::FinishReason;
use packwise_text::{Delta, Tokenizer};
use serde_json::{Value, json};

use super::{error_body, input, timestamp, with_keep_alive};
use crate::config::Config;
use crate::error::ApiError;
use crate::event::{Ending, Event};
use crate::model::LoadedModel;
use crate::protocol::generate::{Protocol, generate};
use crate::protocol::json_body::{Fields, JsonBody};
use crate::protocol::json_request::JsonRequest;
use crate::protocol::output::{JsonList, logprob_json, new_id, with_field};
use crate::protocol::response::{Framing, json_text_response};
use crate::request::GenerationRequest;

/// A request with no prompt only loads the model, or with a `keep_alive` of 0 unloads it.
pub(super) async fn handle<const IS_CHAT: bool>(request: JsonRequest) -> Result<Response, ApiError> {
    let request = with_keep_alive(request)?;
    let input = &request.body[if IS_CHAT { "messages" } else { "prompt" }];
    let is_empty = |input: &Value| input.is_null() || input == "" || *input == json!([]);
    if !is_empty(input) || !is_empty(&request.body["images"]) {
        return generate::<Ollama<IS_CHAT>>(request).await;
    }
    let (entry, unloads) = (request.entry().await?, request.keep_alive == Some(Duration::ZERO));
    if unloads {
        entry.set_keep_alive(Duration::ZERO);
    } else {
        request.model().await?;
    }
    let mut chunk = Unsent::default().into_chunk(&entry.name, IS_CHAT, true);
    chunk["done_reason"] = if unloads { "unload" } else { "load" }.into();
    Ok(json_text_response(format!("{chunk}\n")))
}

struct Ollama<const IS_CHAT: bool> {
    model: String,
    tokenizer: Arc<Tokenizer>,
    is_streamed: bool,
    started_at: Instant,
    unsent: Unsent,
    calls: usize,
    /// For a response that does not stream: its logprobs if they are wanted, and in the end its one chunk.
    logprobs: Option<JsonList>,
    last_chunk: Value,
}

#[derive(Default)]
struct Unsent {
    content: String,
    thinking: String,
    tool_calls: Vec<Value>,
    logprobs: Vec<Value>,
}

impl Unsent {
    fn is_empty(&self) -> bool {
        self.content.is_empty() && self.thinking.is_empty() && self.tool_calls.is_empty() && self.logprobs.is_empty()
    }

    fn into_chunk(self, model: &str, is_chat: bool, done: bool) -> Value {
        let mut chunk = json!({"model": model, "created_at": timestamp(SystemTime::now()), "done": done});
        if !self.logprobs.is_empty() {
            chunk["logprobs"] = self.logprobs.into();
        }
        let message = if is_chat {
            chunk["message"] = json!({"role": "assistant", "content": self.content});
            &mut chunk["message"]
        } else {
            chunk["response"] = self.content.into();
            &mut chunk
        };
        if !self.thinking.is_empty() {
            message["thinking"] = self.thinking.into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.into();
        }
        chunk
    }
}

impl<const IS_CHAT: bool> Protocol for Ollama<IS_CHAT> {
    const FRAMING: Framing = Framing::Lines;

    fn parse(body: &JsonBody, model: &LoadedModel, _: &Config) -> Result<(GenerationRequest, Self), ApiError> {
        let request = input::parse(body, model, IS_CHAT)?;
        let response = Self {
            model: body.field("model")?.unwrap_or_else(|| model.name.clone()),
            tokenizer: model.tokenizer.clone(),
            is_streamed: request.stream,
            started_at: Instant::now(),
            unsent: Unsent::default(),
            calls: 0,
            logprobs: request.params.logprobs.filter(|_| !request.stream).map(|_| JsonList::default()),
            last_chunk: Value::Null,
        };
        Ok((request, response))
    }

    fn on_event(&mut self, _choice: usize, event: Event) -> Vec<Value> {
        let (deltas, logprob) = match event {
            Event::PromptLogprob(_) => return Vec::new(),
            Event::Output(deltas, logprob) => (deltas, logprob),
            Event::Finished(ending) => {
                self.last_chunk = self.finish(ending);
                return vec![self.last_chunk.clone()];
            }
        };
        deltas.into_iter().for_each(|delta| self.add(delta));
        if let Some(logprob) = logprob.filter(|logprob| !self.tokenizer.end_ids().contains(&logprob.token)) {
            let logprob = logprob_json(&self.tokenizer, logprob);
            match &mut self.logprobs {
                Some(kept) => kept.push(&logprob),
                None => self.unsent.logprobs.push(logprob),
            }
        }
        if !self.is_streamed || self.unsent.is_empty() {
            return Vec::new();
        }
        vec![std::mem::take(&mut self.unsent).into_chunk(&self.model, IS_CHAT, false)]
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(self) -> String {
        self.logprobs.map_or_else(|| self.last_chunk.to_string(), |list| with_field(&self.last_chunk, "logprobs", list))
    }
}

impl<const IS_CHAT: bool> Ollama<IS_CHAT> {
    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Content(text) => self.unsent.content += &text,
            Delta::Reasoning(text) => self.unsent.thinking += &text,
            // Arguments are an object in this API, so a call is sent when it is whole.
            Delta::CallName(_) | Delta::CallArguments(_) => {}
            Delta::CallEnd(call) => {
                let function = json!({"index": self.calls, "name": call.name, "arguments": call.arguments});
                self.unsent.tool_calls.push(json!({"id": new_id("call_"), "function": function}));
                self.calls += 1;
            }
        }
    }

    fn finish(&mut self, Ending { reason, usage, first_token_at, .. }: Ending) -> Value {
        let mut chunk = std::mem::take(&mut self.unsent).into_chunk(&self.model, IS_CHAT, true);
        let (total, now) = (self.started_at.elapsed(), Instant::now());
        let prefill = first_token_at.unwrap_or(now) - self.started_at;
        chunk["done_reason"] = if reason == FinishReason::Length { "length" } else { "stop" }.into();
        chunk["total_duration"] = json!(total.as_nanos());
        chunk["load_duration"] = 0.into();
        chunk["prompt_eval_count"] = usage.prompt.into();
        chunk["prompt_eval_duration"] = json!(prefill.as_nanos());
        chunk["eval_count"] = usage.generated.into();
        chunk["eval_duration"] = json!(total.saturating_sub(prefill).as_nanos());
        chunk
    }
}
