//! The routes. Each generating one is a [`Protocol`], which shapes the same events into a stream or a whole body.

mod chat;
mod completions;
mod embeddings;
mod protocol;
mod responses;

use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{Path, State};
use axum::http::{Method, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Router, middleware};
use serde_json::{Value, json};

use crate::error::ApiError;
use crate::{Server, access, metrics};
use protocol::generate;

/// The page may run only its own scripts and talk only to this server, whatever a model writes into it.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; \
                           base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

const PAGE: [(&str, &str, &str); 4] = [
    ("/", "text/html; charset=utf-8", include_str!("../page/index.html")),
    ("/page/style.css", "text/css; charset=utf-8", include_str!("../page/style.css")),
    ("/page/chat.js", "text/javascript; charset=utf-8", include_str!("../page/chat.js")),
    ("/page/markdown.js", "text/javascript; charset=utf-8", include_str!("../page/markdown.js")),
];

pub(crate) fn router(server: Arc<Server>) -> Router {
    let page = PAGE.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, PAGE_POLICY)], text)))
    });
    page.route("/v1/chat/completions", post(generate::<chat::Chat>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/models", get(list_models))
        .route("/v1/models/{*name}", get(describe_model))
        .route("/health", get(async || json_response(&json!({"status": "ok"}))))
        .route("/metrics", get(report_metrics))
        .fallback(no_route)
        .method_not_allowed_fallback(wrong_method)
        .layer(middleware::from_fn_with_state(server.clone(), access::guard))
        .with_state(server)
}

async fn list_models(State(server): State<Arc<Server>>) -> Response {
    let models: Value = (0..server.catalog.len()).map(|number| server.catalog.describe(number)).collect();
    json_response(&json!({"object": "list", "data": models}))
}

async fn describe_model(State(server): State<Arc<Server>>, Path(name): Path<String>) -> Result<Response, ApiError> {
    Ok(json_response(&server.catalog.describe(server.catalog.find(Some(&name))?)))
}

async fn report_metrics(State(server): State<Arc<Server>>) -> Response {
    ([(header::CONTENT_TYPE, "text/plain; version=0.0.4; charset=utf-8")], metrics::render(&server)).into_response()
}

async fn no_route(uri: Uri) -> ApiError {
    let message = format!("There is nothing at {}. Clients need a base URL that ends in /v1.", uri.path());
    ApiError::new(StatusCode::NOT_FOUND, "unknown_url", message)
}

async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    ApiError::new(
        StatusCode::METHOD_NOT_ALLOWED,
        "method_not_allowed",
        format!("{} does not take {method}.", uri.path()),
    )
}

pub(crate) fn json_response(body: &Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], body.to_string()).into_response()
}

/// Runs work that could hold up every other connection, such as tokenizing.
pub(crate) async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ApiError> + Send + 'static,
) -> Result<T, ApiError> {
    tokio::task::spawn_blocking(work).await.map_err(ApiError::internal)?
}

/// In seconds since 1970.
pub(crate) fn now() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |time| time.as_secs())
}

fn new_id(prefix: &str) -> String {
    prefix.chars().chain(std::iter::repeat_with(fastrand::alphanumeric).take(24)).collect()
}
