//! Anthropic's Messages API.

mod input;
mod messages;
mod tools;

use std::sync::Arc;

use axum::Router;
use axum::http::StatusCode;
use axum::response::Response;
use axum::routing::post;
use serde_json::{Value, json};

use super::generate::generate;
use super::json_request::JsonRequest;
use super::response::json_response;
use crate::error::ApiError;
use crate::prepare::chat_tokens;
use crate::server::Server;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/messages", post(generate::<messages::Messages>))
        .route("/v1/messages/count_tokens", post(count_tokens))
}

async fn count_tokens(request: JsonRequest) -> Result<Response, ApiError> {
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    let count = request.blocking(move |body, _, _| Ok(chat_tokens(input::chat_input(body)?, &model)?.len()));
    Ok(json_response(&json!({"input_tokens": count.await?})))
}

pub(crate) fn error_body(error: &ApiError) -> Value {
    let kind = match error.status() {
        StatusCode::UNAUTHORIZED => "authentication_error",
        StatusCode::FORBIDDEN => "permission_error",
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::REQUEST_TIMEOUT => "timeout_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
        status if status.is_server_error() => "api_error",
        _ => "invalid_request_error",
    };
    let message = match error {
        // Claude Code compacts the conversation when it sees these words. The prompt must leave room for one token.
        ApiError::ContextOverflow { tokens, context, .. } => {
            format!("prompt is too long: {tokens} tokens > {} maximum", context.saturating_sub(1))
        }
        _ => error.message(),
    };
    json!({"type": "error", "error": {"type": kind, "message": message}, "request_id": null})
}
