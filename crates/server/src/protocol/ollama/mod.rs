//! Ollama's API.

mod embed;
mod generate;
mod input;
mod models;

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use axum::Router;
use axum::routing::{get, post};
use serde_json::{Value, json};

use super::json_request::JsonRequest;
use super::response::json_response;
use crate::error::ApiError;
use crate::server::Server;

/// The release of Ollama whose API this follows. Clients compare it with the oldest that they support.
const API_VERSION: &str = "0.14.0";
/// Ollama reports "for ever" as a date centuries away, and a longer time counts as that too.
const FOR_EVER: Duration = Duration::from_secs(200 * 365 * 24 * 60 * 60);

pub(crate) fn routes() -> Router<Arc<Server>> {
    let version = async || json_response(&json!({"version": API_VERSION, "packwise": env!("CARGO_PKG_VERSION")}));
    Router::new()
        .route("/api/chat", post(generate::handle::<true>))
        .route("/api/generate", post(generate::handle::<false>))
        .route("/api/embed", post(embed::embed))
        .route("/api/embeddings", post(embed::embed_one))
        .route("/api/tags", get(models::tags))
        .route("/api/ps", get(models::ps))
        .route("/api/show", post(models::show))
        .route("/api/version", get(version))
        .route("/api/{*other}", axum::routing::any(async || ApiError::OllamaManagement))
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    json!({"error": error.message()})
}

/// Reads `keep_alive`, which is seconds or a duration such as `5m`. A negative one means for ever.
fn with_keep_alive(mut request: JsonRequest) -> Result<JsonRequest, ApiError> {
    let parse = |text: &str| {
        let (sign, size) = text.strip_prefix('-').map_or((1.0, text), |size| (-1.0, size));
        let seconds = size.parse().ok().or_else(|| Some(humantime::parse_duration(size).ok()?.as_secs_f64()));
        Some(sign * seconds.filter(|seconds: &f64| seconds.is_finite())?)
    };
    let seconds = match &request.body["keep_alive"] {
        Value::Null => return Ok(request),
        Value::String(text) => parse(text),
        number => number.as_f64(),
    };
    let seconds = seconds.ok_or_else(|| {
        ApiError::invalid("keep_alive", "keep_alive must be a number of seconds, or a duration such as \"5m\"")
    })?;
    let time = Duration::try_from_secs_f64(seconds).ok().filter(|&time| time < FOR_EVER);
    request.keep_alive = Some(time.unwrap_or(Duration::MAX));
    Ok(request)
}

fn timestamp(time: SystemTime) -> String {
    // The formatter takes only the years 1970 to 9999.
    humantime::format_rfc3339_micros(time.clamp(SystemTime::UNIX_EPOCH, SystemTime::now() + FOR_EVER)).to_string()
}
