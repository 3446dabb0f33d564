//! HTTP responses: JSON bodies, event streams and errors.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::State;
use axum::http::{HeaderValue, header};
use axum::response::sse::{self, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt};
use serde_json::Value;

use crate::error::ApiError;

/// During a long prefill or wait, a comment this often keeps clients and proxies from timing out.
const KEEP_ALIVE: Duration = Duration::from_secs(2);

pub(crate) fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// Server-sent events.
pub(super) fn sse_response(events: impl Stream<Item = sse::Event> + Send + 'static) -> Response {
    let keep_alive = KeepAlive::new().interval(KEEP_ALIVE).text("keep-alive");
    let events = Sse::new(events.map(Ok::<_, Infallible>)).keep_alive(keep_alive);
    // The header turns off nginx's buffering.
    ([("x-accel-buffering", "no")], events).into_response()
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
