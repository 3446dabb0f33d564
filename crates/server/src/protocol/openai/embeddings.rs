//! `/v1/embeddings`

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::error::ApiError;
use crate::protocol::fields::tokenize_all;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::output::{JsonList, with_field};
use crate::protocol::response::json_text_response;
use crate::request::EmbeddingRequest;
use crate::server;

pub(super) async fn embed(request: JsonRequest) -> Result<Response, ApiError> {
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    let encode: fn(Vec<f32>) -> Value = match request.body.field("encoding_format")? {
        None | Some("float") => Value::from,
        Some("base64") => to_base64,
        Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64")),
    };
    let dimensions = request.body.integer_in("dimensions", 1..=usize::MAX)?;
    let (log, tokenizing) = (request.log.clone(), model.clone());
    let inputs = request.blocking(move |body, _, _| tokenize_all(body, "input", &tokenizing)).await?;
    let tokens: usize = inputs.iter().map(Vec::len).sum();
    log.add("prompt", tokens);
    let vectors = server::embed(&model, EmbeddingRequest { inputs, dimensions }).await?;

    let response =
        json!({"object": "list", "model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
    let write = move || {
        let mut data = JsonList::default();
        for (index, vector) in vectors.into_iter().enumerate() {
            data.push(&json!({"object": "embedding", "index": index, "embedding": encode(vector)}));
        }
        with_field(&response, "data", data)
    };
    Ok(json_text_response(spawn_blocking(write).await?))
}

fn to_base64(vector: Vec<f32>) -> Value {
    BASE64_STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()).into()
}
