//! The handler for every route that generates text.

use std::time::Duration;

use axum::response::Response;
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use super::json_body::JsonBody;
use super::json_request::JsonRequest;
use super::response::{Framing, json_text_response};
use crate::config::Config;
use crate::error::ApiError;
use crate::event::{Event, EventStream};
use crate::model::LoadedModel;
use crate::prepare::MAX_LOGPROBS;
use crate::request::GenerationRequest;

/// During a long prefill or wait, something is sent this often, so that clients and proxies do not time out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

/// One route's wire format. A value of the type builds the response to one request.
///
/// The `on_` methods return the chunks that a stream sends at that point. They are called for a request that does not
/// stream too, and then the chunks are discarded.
pub(super) trait Protocol: Sized + Send + 'static {
    const FRAMING: Framing;

    /// Reads a request. This runs on a blocking thread, so it may tokenize.
    fn parse(body: &JsonBody, model: &LoadedModel, config: &Config) -> Result<(GenerationRequest, Self), ApiError>;

    /// Whether a stream reports this refusal through `on_error`, instead of by its status.
    fn streams_refusal(_error: &ApiError) -> bool {
        false
    }

    fn on_start(&mut self, _prompt_tokens: usize) -> Vec<Value> {
        Vec::new()
    }

    fn on_event(&mut self, choice: usize, event: Event) -> Vec<Value>;

    /// Called when a stream has had nothing to send for a while. With no chunk, the framing's own keep-alive is sent.
    fn on_idle(&mut self) -> Vec<Value> {
        Vec::new()
    }

    /// Called when every choice has finished.
    fn on_end(&mut self) -> Vec<Value> {
        Vec::new()
    }

    /// Called instead of `on_end` if a stream fails after it has begun.
    fn on_error(&mut self, error: &ApiError) -> Vec<Value>;

    /// The JSON text of the body for a request that does not stream.
    fn into_body(self) -> String;
}

pub(super) async fn generate<P: Protocol>(request: JsonRequest) -> Result<Response, ApiError> {
    let model = request.model().await?;
    // Taken before parsing, so that the queue also bounds the requests that wait for a blocking thread.
    let slot = request.server.take_slots(1)?;
    model.require_generation()?;
    let log = request.log.clone();
    let submitted = request.blocking(move |body, server, log| {
        let (request, protocol) = P::parse(body, &model, &server.config)?;
        body.check_client()?;
        Ok((request.stream, protocol, server.generate(&model, request, slot, log)))
    });
    let (is_streamed, mut protocol, events) = submitted.await?;
    match events {
        Ok(events) if is_streamed => Ok(P::FRAMING.response(ResponseStream { protocol, events }.into_chunks())),
        Ok(events) => Ok(json_text_response(ResponseStream { protocol, events }.into_body().await?)),
        Err(error) if is_streamed && P::streams_refusal(&error) => {
            log.add("error", error.code());
            Ok(P::FRAMING.response(stream::iter([protocol.on_start(0), protocol.on_error(&error)])))
        }
        Err(error) => Err(error),
    }
}

/// A request's events, passing through its protocol.
struct ResponseStream<P> {
    protocol: P,
    events: EventStream,
}

impl<P: Protocol> ResponseStream<P> {
    async fn into_body(mut self) -> Result<String, ApiError> {
        self.protocol.on_start(self.events.prompt_tokens);
        let mut logprobs = 0;
        while !self.events.has_ended() {
            let (choice, event) = self.events.next().await?;
            if let Event::Output(_, Some(logprob)) | Event::PromptLogprob(logprob) = &event {
                logprobs += 1 + logprob.top.len();
            }
            if logprobs > MAX_LOGPROBS {
                return Err(ApiError::TooManyLogprobs);
            }
            self.protocol.on_event(choice, event);
        }
        self.protocol.on_end();
        Ok(self.protocol.into_body())
    }

    /// Each item is what to send at once. An empty one asks for a keep-alive.
    fn into_chunks(mut self) -> impl Stream<Item = Vec<Value>> + Send {
        let first = Some(self.protocol.on_start(self.events.prompt_tokens)).filter(|chunks| !chunks.is_empty());
        let rest = stream::unfold(self, async |mut this| Some((this.next_chunks().await?, this)));
        stream::iter(first).chain(rest)
    }

    async fn next_chunks(&mut self) -> Option<Vec<Value>> {
        let deadline = Instant::now() + KEEP_ALIVE;
        while !self.events.has_ended() {
            let chunks = match timeout_at(deadline, self.events.next()).await {
                Err(_elapsed) => return Some(self.protocol.on_idle()),
                Ok(Err(error)) => self.protocol.on_error(&error),
                Ok(Ok((choice, event))) => {
                    let mut chunks = self.protocol.on_event(choice, event);
                    if self.events.has_ended() {
                        chunks.extend(self.protocol.on_end());
                    }
                    chunks
                }
            };
            if !chunks.is_empty() {
                return Some(chunks);
            }
        }
        None
    }
}
