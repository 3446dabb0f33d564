//! OpenAI's API: one module for each protocol, and `fields`, `output` and `error` for what they share.

mod chat;
mod completions;
mod embeddings;
mod error;
mod fields;
mod models;
mod output;
mod responses;

use std::sync::Arc;

use axum::Router;
use axum::routing::{get, post};

use super::generate::generate;
use crate::server::Server;
pub(super) use chat::chat_input;
pub(crate) use error::error_body;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new()
        .route("/v1/chat/completions", post(generate::<chat::ChatCompletions>))
        .route("/v1/completions", post(generate::<completions::Completions>))
        .route("/v1/responses", post(generate::<responses::Responses>))
        .route("/v1/embeddings", post(embeddings::embed))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*name}", get(models::retrieve))
}
