//! HTTP responses: JSON bodies, event streams and errors.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Extension;
use axum::body::Body;
use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde_json::Value;

use crate::error::ApiError;

pub(crate) fn json_response(body: &Value) -> Response {
    json_text_response(body.to_string())
}

pub(super) fn json_text_response(body: String) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body).into_response()
}

/// How a stream's chunks are written.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Framing {
    /// Server-sent events, and then `[DONE]`.
    DataEvents,
    /// Server-sent events, each named after its chunk's `type`.
    NamedEvents,
    /// One chunk on each line.
    Lines,
}

impl Framing {
    /// Each item is written at once. An empty one is written as a keep-alive, where the framing has one.
    pub fn response(self, chunks: impl Stream<Item = Vec<Value>> + Send + 'static) -> Response {
        let content_type = if self == Self::Lines { "application/x-ndjson" } else { "text/event-stream" };
        let end = (self == Self::DataEvents).then(|| "data: [DONE]\n\n".to_owned());
        let texts = chunks.map(move |chunks| self.text(&chunks)).chain(stream::iter(end));
        // The last header turns off nginx's buffering.
        let headers = [("content-type", content_type), ("cache-control", "no-cache"), ("x-accel-buffering", "no")];
        (headers, Body::from_stream(texts.map(Ok::<_, Infallible>))).into_response()
    }

    fn text(self, chunks: &[Value]) -> String {
        if chunks.is_empty() && self != Self::Lines {
            return ": keep-alive\n\n".into();
        }
        let frame = |chunk: &Value| match self {
            Self::DataEvents => format!("data: {chunk}\n\n"),
            Self::NamedEvents => format!("event: {}\ndata: {chunk}\n\n", chunk["type"].as_str().unwrap_or_default()),
            Self::Lines => format!("{chunk}\n"),
        };
        chunks.iter().map(frame).collect()
    }
}

/// An error in the JSON shape of one API.
pub(crate) type ErrorBody = fn(&ApiError) -> Value;

/// The status and headers, which are the same in every API. The error rides along for [`write_error_body`].
impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = self.status().into_response();
        let extra_header = match self {
            Self::QueueFull => Some((header::RETRY_AFTER, HeaderValue::from_static("1"))),
            Self::InvalidApiKey => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            _ => None,
        };
        response.headers_mut().extend(extra_header);
        (Extension(Arc::new(self)), response).into_response()
    }
}

/// Middleware that gives a failed request its body, whether the error came from a handler or from other middleware.
pub(crate) async fn write_error_body(State(error_body): State<ErrorBody>, mut response: Response) -> Response {
    match response.extensions_mut().remove::<Arc<ApiError>>() {
        Some(error) => (response.into_parts().0, json_response(&error_body(&error))).into_response(),
        None => response,
    }
}
