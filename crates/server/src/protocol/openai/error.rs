//! Errors in the shape that OpenAI's clients expect.

use serde_json::{Value, json};

use crate::error::ApiError;

pub(crate) fn error_body(error: &ApiError) -> Value {
    let is_server_error = error.status().is_server_error();
    let kind = match error {
        ApiError::QueueFull => "rate_limit_error",
        _ if is_server_error => "server_error",
        _ => "invalid_request_error",
    };
    let code = match error {
        ApiError::InvalidApiKey => "invalid_api_key",
        ApiError::OriginNotAllowed => "origin_not_allowed",
        ApiError::UnknownUrl { .. } => "unknown_url",
        ApiError::MethodNotAllowed { .. } => "method_not_allowed",
        ApiError::BodyTooLarge { .. } => "request_too_large",
        ApiError::InvalidJson(_) | ApiError::BodyNotObject => "invalid_json",
        ApiError::ModelNotFound { .. } => "model_not_found",
        ApiError::ContextOverflow { .. } => "context_length_exceeded",
        ApiError::QueueFull => "rate_limit_exceeded",
        _ if is_server_error => "server_error",
        _ => "invalid_value",
    };
    json!({"error": {"message": error.to_string(), "type": kind, "param": error.param(), "code": code}})
}
