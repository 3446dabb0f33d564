//! `/v1/embeddings`

use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use packwise_generation::ModelKind;
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use crate::error::ApiError;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::output::{JsonList, with_field};
use crate::protocol::response::json_text_response;
use crate::protocol::retrieval_fields::{embedding_inputs, input_options};
use crate::retrieval::{self, EmbeddingRequest, Results};

pub(super) async fn embed(request: JsonRequest) -> Result<Response, ApiError> {
    let request = request.preferring(ModelKind::Embedder);
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    model.require_embedding()?;
    let encode: fn(Vec<f32>) -> Value = match request.body.field("encoding_format")? {
        None | Some("float") => Value::from,
        Some("base64") => to_base64,
        Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64")),
    };
    let dimensions = request.body.integer_in("dimensions", 1..=usize::MAX)?;
    let normalizes = normalizes(&request.body)?;
    let (log, tokenizing) = (request.log.clone(), model.clone());
    let inputs = request.blocking(move |body, server, _| {
        embedding_inputs(body, "input", input_options(body, server.config.truncates)?, &tokenizing)
    });
    let request = EmbeddingRequest { inputs: inputs.await?, dimensions, normalizes };
    let Results { items: vectors, tokens } = retrieval::embed(&model, request, &log).await?;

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

/// `embd_normalize` is llama-server's name for the setting.
fn normalizes(body: &Value) -> Result<bool, ApiError> {
    match body.field("embd_normalize")? {
        None | Some(2) => Ok(body.field("normalize")?.unwrap_or(true)),
        Some(-1) => Ok(false),
        Some(_) => Err(ApiError::invalid("embd_normalize", "embd_normalize must be 2 for unit length, or -1 for none")),
    }
}

fn to_base64(vector: Vec<f32>) -> Value {
    BASE64_STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()).into()
}
