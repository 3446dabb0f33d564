//! Errors in the shape that OpenAI's clients expect.

use serde_json::{Value, json};

use crate::error::ApiError;

pub(crate) fn error_body(error: &ApiError) -> Value {
    let kind = match error {
        ApiError::QueueFull => "rate_limit_error",
        _ if error.status().is_server_error() => "server_error",
        _ => "invalid_request_error",
    };
    json!({"error": {"message": error.message(), "type": kind, "param": error.param(), "code": error.code()}})
}
