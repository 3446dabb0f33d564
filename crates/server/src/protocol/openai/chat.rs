//! `/v1/chat/completions`

use std::sync::Arc;

use axum::response::Response;
use futures_util::Stream;
use packwise_generation::Logprob;
use packwise_text::{Conversation, Part, Tokenizer};
use serde_json::{Value, json};

use super::error::error_body;
use super::fields;
use super::output::{Envelope, finish_reason_name, finite, new_id, sse_until_done, token_text};
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::event::Event;
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::JsonBody;
use crate::request::{ChatRequest, GenerationRequest, RequestInput};

pub(super) struct ChatCompletions {
    tokenizer: Arc<Tokenizer>,
    envelope: Envelope,
    choices: Vec<ChatChoice>,
    has_logprobs: bool,
}

impl Protocol for ChatCompletions {
    fn parse(body: &JsonBody, model: &LoadedModel) -> Result<(GenerationRequest, Self), ApiError> {
        let mut request = fields::generation_request(body, model, RequestInput::Chat(chat_request(body)?))?;
        request.n = fields::n(body)?;
        request.params.max_tokens = fields::max_tokens(body)?.unwrap_or(usize::MAX);
        let has_logprobs = body.flag("logprobs")?;
        let top_logprobs = fields::top_logprobs(body, "top_logprobs")?.unwrap_or(0);
        request.params.logprobs = has_logprobs.then_some(top_logprobs);

        let envelope = Envelope::new(body, model, "chatcmpl-", "chat.completion.chunk");
        let choices = vec![ChatChoice::default(); request.n];
        Ok((request, Self { tokenizer: model.tokenizer.clone(), envelope, choices, has_logprobs }))
    }

    fn on_start(&mut self) -> Vec<Value> {
        let first_chunk = |index| self.chunk(index, json!({"role": "assistant", "content": ""}), None);
        (0..self.choices.len()).map(first_chunk).collect()
    }

    fn on_event(&mut self, index: usize, event: Event) -> Vec<Value> {
        match event {
            Event::PromptLogprob(_) => Vec::new(),
            Event::Output(parts, logprob) => self.output_chunks(index, parts, logprob),
            Event::Finished(reason, usage) => {
                let reason = finish_reason_name(reason);
                self.choices[index].finish_reason = reason;
                self.envelope.usage += usage;
                vec![self.chunk(index, json!({}), Some(reason))]
            }
        }
    }

    fn on_end(&mut self) -> Vec<Value> {
        Vec::from_iter(self.envelope.usage_chunk())
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(self) -> Value {
        let choices = self.choices.into_iter().enumerate();
        let mut body = self.envelope.body(choices.map(|(i, choice)| choice.into_json(i, self.has_logprobs)).collect());
        body["object"] = "chat.completion".into();
        body
    }

    fn stream_response(chunks: impl Stream<Item = Value> + Send + 'static) -> Response {
        sse_until_done(chunks)
    }
}

fn chat_request(body: &JsonBody) -> Result<ChatRequest, ApiError> {
    fields::refuse_functions(body)?;
    let chat = Conversation::from_request(body).and_then(|conversation| conversation.parse());
    let chat = chat.map_err(ApiError::Messages)?;
    let (choice, format) = (&body["tool_choice"], &body["response_format"]);
    let tool_choice = fields::tool_choice(choice, &choice["function"])?;
    let schema = fields::response_schema(format, &format["json_schema"]["schema"], &tool_choice)?;
    Ok(ChatRequest { chat, tool_choice, schema })
}

impl ChatCompletions {
    fn chunk(&self, index: usize, delta: Value, finish_reason: Option<&str>) -> Value {
        self.envelope.chunk(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": finish_reason}))
    }

    /// A chunk for each part. The first carries the token's logprob, and is sent for that alone if there is no part.
    fn output_chunks(&mut self, index: usize, parts: Vec<Part>, logprob: Option<Logprob>) -> Vec<Value> {
        let logprob = logprob.filter(|logprob| !self.tokenizer.end_ids().contains(&logprob.token));
        let mut deltas: Vec<Value> = parts.into_iter().map(|part| self.choices[index].add(part)).collect();
        if logprob.is_some() && deltas.is_empty() {
            deltas.push(json!({}));
        }
        let mut chunks: Vec<Value> = deltas.into_iter().map(|delta| self.chunk(index, delta, None)).collect();
        if let Some(logprob) = logprob {
            let logprob = self.logprob_json(logprob);
            chunks[0]["choices"][0]["logprobs"] = json!({"content": [logprob]});
            self.choices[index].logprobs.push(logprob);
        }
        chunks
    }

    fn logprob_json(&self, logprob: Logprob) -> Value {
        let entry = |(token, value)| {
            let bytes = self.tokenizer.bytes(token);
            json!({"token": token_text(&bytes), "logprob": finite(value), "bytes": bytes})
        };
        let mut json = entry((logprob.token, logprob.value));
        json["top_logprobs"] = logprob.top.into_iter().map(entry).collect();
        json
    }
}

#[derive(Clone, Default)]
struct ChatChoice {
    content: String,
    reasoning: String,
    tool_calls: Vec<Value>,
    logprobs: Vec<Value>,
    finish_reason: &'static str,
}

impl ChatChoice {
    /// Adds a part, and returns its delta.
    fn add(&mut self, part: Part) -> Value {
        match part {
            Part::Content(text) => {
                self.content += &text;
                json!({"content": text})
            }
            Part::Reasoning(text) => {
                self.reasoning += &text;
                json!({"reasoning_content": text})
            }
            Part::Call(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
                let mut call = json!({"id": new_id("call_"), "type": "function", "function": function});
                self.tool_calls.push(call.clone());
                call["index"] = (self.tool_calls.len() - 1).into();
                json!({"tool_calls": [call]})
            }
        }
    }

    fn into_json(self, index: usize, has_logprobs: bool) -> Value {
        let has_only_calls = self.content.is_empty() && !self.tool_calls.is_empty();
        let content = if has_only_calls { None } else { Some(self.content) };
        let mut message = json!({"role": "assistant", "content": content});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.into();
        }
        let logprobs = has_logprobs.then(|| json!({"content": self.logprobs}));
        json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": self.finish_reason})
    }
}
