//! The course of a generating request, whatever its protocol.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::State;
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, stream};
use serde_json::{Value, json};

use super::{blocking, json_response, new_id, now};
use crate::Server;
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::generation::{Event, Events, FinishReason, Task, Usage};
use crate::request::{Request, Settings};

/// While a long prompt is read, a comment this often keeps clients and proxies from giving up.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// Every method but `whole` returns the messages that a stream sends at that point.
pub(super) trait Protocol: Sized + Send + 'static {
    /// Whether a stream ends with `[DONE]`. If not, its messages are named after their `type`.
    const SAYS_DONE: bool = true;

    fn prepare(request: Request, model: &Arc<LoadedModel>) -> Result<(Self, Vec<Task>, Settings), ApiError>;
    fn begin(&mut self) -> Vec<Value>;
    fn event(&mut self, choice: usize, event: Event) -> Vec<Value>;
    fn end(&mut self) -> Vec<Value>;
    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error.body()]
    }
    /// The body for a request that does not stream, after all of the above.
    fn whole(self) -> Value;
}

pub(super) async fn generate<P: Protocol>(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let request = Request::read(body, server.config.body_limit).await?;
    let model = server.model(request.field("model")?).await?;
    let (slot, streams) = (server.take_slots(1)?, request.flag("stream")?);
    let mut response_stream = blocking(move || {
        let (protocol, tasks, settings) = P::prepare(request, &model)?;
        let unfinished = tasks.len() * settings.choices;
        Ok(ResponseStream { protocol, events: server.generate(&model, tasks, &settings, slot)?, unfinished })
    })
    .await?;
    let opening = response_stream.protocol.begin();
    if !streams {
        while response_stream.unfinished > 0 {
            response_stream.next().await?;
        }
        return Ok(json_response(&response_stream.protocol.whole()));
    }
    let rest = stream::unfold(response_stream, async |mut response_stream| {
        if response_stream.unfinished == 0 {
            return None;
        }
        let messages = response_stream.next().await.unwrap_or_else(|error| response_stream.protocol.fail(&error));
        Some((stream::iter(messages), response_stream))
    });
    let frame = |message: Value| match message["type"].as_str() {
        Some(name) => sse::Event::default().event(name).data(message.to_string()),
        None => sse::Event::default().data(message.to_string()),
    };
    let done = stream::iter(P::SAYS_DONE.then(|| sse::Event::default().data("[DONE]")));
    let frames = stream::iter(opening).chain(rest.flatten()).map(frame).chain(done).map(Ok::<_, Infallible>);
    let frames = Sse::new(frames).keep_alive(KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive"));
    Ok(([("x-accel-buffering", "no")], frames).into_response())
}

struct ResponseStream<P> {
    protocol: P,
    events: Events,
    unfinished: usize,
}

impl<P: Protocol> ResponseStream<P> {
    async fn next(&mut self) -> Result<Vec<Value>, ApiError> {
        let stopped = || (0, Err(ApiError::internal("the model has stopped")));
        let (choice, event) = self.events.recv().await.unwrap_or_else(stopped);
        let event = event.inspect_err(|_| self.unfinished = 0)?;
        self.unfinished -= usize::from(matches!(event, Event::Done(..)));
        let mut messages = self.protocol.event(choice, event);
        if self.unfinished == 0 {
            messages.extend(self.protocol.end());
        }
        Ok(messages)
    }
}

/// What chat completions and completions put around their choices.
pub(super) struct Envelope {
    head: Value,
    pub usage: Usage,
    streams_usage: bool,
}

impl Envelope {
    pub fn new(request: &Request, model: &LoadedModel, id_prefix: &str, object: &str) -> Self {
        let head = json!({"id": new_id(id_prefix), "object": object, "created": now(), "model": model.name});
        Self { head, usage: Usage::default(), streams_usage: request.0["stream_options"]["include_usage"] == true }
    }

    pub fn chunk(&self, choice: Value) -> Value {
        let mut chunk = self.head.clone();
        chunk["choices"] = json!([choice]);
        chunk
    }

    /// Some clients index into `choices` blindly, so this chunk, which has none, goes only to those that ask.
    pub fn usage_chunk(&self) -> Vec<Value> {
        Vec::from_iter(self.streams_usage.then(|| self.whole(Vec::new())))
    }

    pub fn whole(&self, choices: Vec<Value>) -> Value {
        let Usage { prompt, cached, generated, reasoning } = self.usage;
        let mut whole = self.head.clone();
        whole["choices"] = choices.into();
        whole["usage"] = json!({
            "prompt_tokens": prompt, "completion_tokens": generated, "total_tokens": prompt + generated,
            "prompt_tokens_details": {"cached_tokens": cached},
            "completion_tokens_details": {"reasoning_tokens": reasoning},
        });
        whole
    }
}

pub(super) fn finish_reason(reason: FinishReason) -> &'static str {
    if reason == FinishReason::Length { "length" } else { "stop" }
}

/// A token's text, or its bytes spelled out if they are not whole characters.
pub(super) fn token_name(bytes: &[u8]) -> String {
    let spelled = || bytes.iter().fold("bytes:".to_owned(), |text, byte| format!("{text}\\x{byte:02x}"));
    str::from_utf8(bytes).map_or_else(|_| spelled(), str::to_owned)
}

/// JSON has no infinity. OpenAI writes this number instead.
pub(super) fn finite(log_probability: f32) -> f32 {
    log_probability.max(-9999.0)
}
