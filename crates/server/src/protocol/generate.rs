//! The handler for every route that generates text.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;
use tokio::task::spawn_blocking;

use super::json_body::JsonBody;
use super::response::json_response;
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::event::{Event, EventStream};
use crate::request::GenerationRequest;
use crate::server::Server;

/// One route's wire format. A value of the type builds the response to one request.
///
/// The `on_` methods return the chunks that a stream sends at that point. They are called for a request that does not
/// stream too, and then the chunks are discarded.
pub(super) trait Protocol: Sized + Send + 'static {
    /// Reads a request. This runs on a blocking thread, so it may tokenize.
    fn parse(body: &JsonBody, model: &LoadedModel) -> Result<(GenerationRequest, Self), ApiError>;

    fn on_start(&mut self) -> Vec<Value>;

    fn on_event(&mut self, choice: usize, event: Event) -> Vec<Value>;

    /// Called when every choice has finished.
    fn on_end(&mut self) -> Vec<Value>;

    /// Called instead of `on_end` if a stream fails after it has begun.
    fn on_error(&mut self, error: &ApiError) -> Vec<Value>;

    /// The body for a request that does not stream.
    fn into_body(self) -> Value;

    /// Frames the chunks for a request that streams.
    fn stream_response(chunks: impl Stream<Item = Value> + Send + 'static) -> Response;
}

pub(super) async fn generate<P: Protocol>(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let body = JsonBody::read(body, server.config.body_limit).await?;
    let model = server.model(body.field("model")?).await?;
    // Taken before parsing, so that the queue also bounds the requests that wait for a blocking thread.
    let slot = server.take_slots(1)?;
    if !model.can_generate {
        return Err(ApiError::EmbeddingModel { model: model.name.clone() });
    }
    let submit = move || -> Result<_, ApiError> {
        let (request, protocol) = P::parse(&body, &model)?;
        Ok((request.stream, ResponseStream { protocol, events: server.generate(&model, request, slot)? }))
    };
    let (is_streamed, response) = spawn_blocking(submit).await??;
    if is_streamed {
        Ok(P::stream_response(response.into_chunks()))
    } else {
        Ok(json_response(&response.into_body().await?))
    }
}

/// A request's events, passing through its protocol.
struct ResponseStream<P> {
    protocol: P,
    events: EventStream,
}

impl<P: Protocol> ResponseStream<P> {
    async fn into_body(mut self) -> Result<Value, ApiError> {
        self.protocol.on_start();
        while !self.events.has_ended() {
            self.next_chunks().await?;
        }
        Ok(self.protocol.into_body())
    }

    fn into_chunks(mut self) -> impl Stream<Item = Value> + Send {
        let first = self.protocol.on_start();
        let rest = stream::unfold(self, async |mut this| {
            if this.events.has_ended() {
                return None;
            }
            let chunks = this.next_chunks().await.unwrap_or_else(|error| this.protocol.on_error(&error));
            Some((stream::iter(chunks), this))
        });
        stream::iter(first).chain(rest.flatten())
    }

    async fn next_chunks(&mut self) -> Result<Vec<Value>, ApiError> {
        let (choice, event) = self.events.next().await?;
        let mut chunks = self.protocol.on_event(choice, event);
        if self.events.has_ended() {
            chunks.extend(self.protocol.on_end());
        }
        Ok(chunks)
    }
}
