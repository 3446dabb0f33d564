//! `/api/embed`, and the older `/api/embeddings`.

use std::time::Instant;

use axum::response::Response;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::apply_keep_alive;
use crate::error::ApiError;
use crate::protocol::fields::tokenize_all;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::output::{JsonList, with_field};
use crate::protocol::response::{json_response, json_text_response};
use crate::request::EmbeddingRequest;
use crate::server;

pub(super) async fn embed(request: JsonRequest) -> Result<Response, ApiError> {
    let (start, model) = (Instant::now(), request.entry()?.name.clone());
    let (vectors, tokens) = vectors(request, "input").await?;
    let total = start.elapsed().as_nanos();
    let response = json!({"model": model, "total_duration": total, "load_duration": 0, "prompt_eval_count": tokens});
    let write = move || {
        let mut list = JsonList::default();
        vectors.iter().for_each(|vector| list.push(vector));
        with_field(&response, "embeddings", list)
    };
    Ok(json_text_response(spawn_blocking(write).await?))
}

pub(super) async fn embed_one(request: JsonRequest) -> Result<Response, ApiError> {
    request.body.field::<&str>("prompt")?;
    let (mut vectors, _) = vectors(request, "prompt").await?;
    Ok(json_response(&json!({"embedding": vectors.pop().unwrap_or_default()})))
}

/// The vectors for the texts in the field `name`, and the number of their tokens. With no text, it only loads the model.
async fn vectors(request: JsonRequest, name: &'static str) -> Result<(Vec<Vec<f32>>, usize), ApiError> {
    apply_keep_alive(&request)?;
    let (model, input) = (request.model().await?, &request.body[name]);
    if input.is_null() || input == "" || *input == json!([]) {
        return Ok((Vec::new(), 0));
    }
    let _slot = request.server.take_slots(1)?;
    let dimensions = request.body.field("dimensions")?.filter(|&dimensions| dimensions > 0);
    let tokenizing = model.clone();
    let inputs = request.blocking(move |body, _, _| tokenize_all(body, name, &tokenizing)).await?;
    let tokens = inputs.iter().map(Vec::len).sum();
    Ok((server::embed(&model, EmbeddingRequest { inputs, dimensions }).await?, tokens))
}
