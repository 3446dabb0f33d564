//! `/v1/embeddings`

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::fields;
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::protocol::json_body::JsonBody;
use crate::protocol::response::json_response;
use crate::request::EmbeddingRequest;
use crate::server::Server;

pub(super) async fn embed(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let body = JsonBody::read(body, server.config.body_limit).await?;
    let model = server.model(body.field("model")?).await?;
    let _slot = server.take_slots(1)?;
    let encode: fn(Vec<f32>) -> Value = match body.field("encoding_format")? {
        None | Some("float") => Value::from,
        Some("base64") => to_base64,
        Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64")),
    };
    let request = {
        let model = model.clone();
        spawn_blocking(move || parse(&body, &model)).await??
    };
    let vectors = server.embed(&model, &request).await?;

    let tokens: usize = request.inputs.iter().map(Vec::len).sum();
    let mut response =
        json!({"object": "list", "model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
    let item = |(index, vector)| json!({"object": "embedding", "index": index, "embedding": encode(vector)});
    response["data"] = vectors.into_iter().enumerate().map(item).collect();
    Ok(json_response(&response))
}

fn parse(body: &JsonBody, model: &LoadedModel) -> Result<EmbeddingRequest, ApiError> {
    let dimensions = body.integer_in("dimensions", 1..=usize::MAX)?;
    let inputs = fields::texts(body, "input", model)?.into_iter().map(|text| text.ids).collect();
    Ok(EmbeddingRequest { inputs, dimensions })
}

fn to_base64(vector: Vec<f32>) -> Value {
    BASE64_STANDARD.encode(vector.into_iter().flat_map(f32::to_le_bytes).collect::<Vec<_>>()).into()
}
