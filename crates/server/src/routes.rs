//! The router: each API's routes, the server's own, and the middleware around them.

use std::sync::Arc;

use axum::Router;
use axum::extract::{Request, State};
use axum::http::{HeaderMap, Method, Uri, header};
use axum::middleware::{Next, from_fn_with_state, map_response_with_state};
use axum::response::{IntoResponse, Response};
use axum::routing::get;
use serde_json::json;

use crate::connection::Peer;
use crate::error::ApiError;
use crate::log::RequestLog;
use crate::protocol::{ErrorBody, anthropic, json_response, ollama, openai, rerank, tokenize, write_error_body};
use crate::server::Server;
use crate::{access, metrics, page};

pub(crate) fn router(server: Arc<Server>) -> Router {
    with_middleware(&server, own_routes(), openai::error_body)
        .merge(with_middleware(&server, openai::routes(), openai::error_body))
        .merge(with_middleware(&server, anthropic::routes(), anthropic::error_body))
        .merge(with_middleware(&server, ollama::routes(), ollama::error_body))
        .with_state(server)
}

/// Wraps a group of routes whose errors have the shape that `error_body` gives. The last layer is the outermost.
fn with_middleware(server: &Arc<Server>, routes: Router<Arc<Server>>, error_body: ErrorBody) -> Router<Arc<Server>> {
    routes
        .method_not_allowed_fallback(wrong_method)
        .route_layer(from_fn_with_state(server.clone(), access::require_key))
        .layer(from_fn_with_state(server.clone(), access::check_origin))
        .layer(map_response_with_state(error_body, write_error_body))
        .layer(from_fn_with_state(server.clone(), observe))
}

fn own_routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/health", get(async || json_response(&json!({"status": "ok"}))))
        .route("/metrics", get(report_metrics))
        .merge(rerank::routes())
        .merge(tokenize::routes())
        .merge(page::routes())
        .fallback(unknown_url)
}

async fn report_metrics(State(server): State<Arc<Server>>) -> Response {
    ([(header::CONTENT_TYPE, metrics::CONTENT_TYPE)], server.metrics.render(server.free_slots())).into_response()
}

/// Counts a request, and begins its log line.
async fn observe(State(server): State<Arc<Server>>, mut request: Request, next: Next) -> Response {
    let client = request.extensions().get().map(|Peer(address)| address.ip().to_string()).unwrap_or_default();
    let destination = server.config.logs_requests.then(|| server.log.clone());
    let log = RequestLog::new(destination, client, request.method().as_str(), request.uri().path());
    request.extensions_mut().insert(log.clone());
    let is_routine = page::is_routine(request.uri().path());
    let response = next.run(request).await;
    if is_routine && response.status().is_success() {
        log.discard();
        return response;
    }
    server.metrics.count_response(response.status());
    log.set_status(response.status());
    if let Some(error) = response.extensions().get::<Arc<ApiError>>() {
        // Other messages may quote the request.
        log.add("error", if response.status().is_server_error() { error.message() } else { error.code().to_owned() });
    }
    response
}

/// Under `/v1/`, even a path that does not exist needs the key.
async fn unknown_url(State(server): State<Arc<Server>>, uri: Uri, headers: HeaderMap) -> ApiError {
    match access::check_key(&server, &headers) {
        Err(error) if uri.path().starts_with("/v1/") => error,
        _ => ApiError::UnknownUrl { path: uri.path().to_owned() },
    }
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::MethodNotAllowed { path: uri.path().to_owned(), method }
}
