//! `/v1/embeddings`

use std::sync::Arc;

use axum::body::Body;
use axum::extract::State;
use axum::response::Response;
use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::{Value, json};

use super::{blocking, json_response};
use crate::Server;
use crate::error::ApiError;
use crate::request::Request;

/// The protocol's limit.
const MAX_INPUTS: usize = 2048;
/// The texts that go to the worker together. Between such groups, generation goes on and a disconnect is noticed.
const GROUP: usize = 8;

pub(super) async fn embed(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let request = Request::read(body, server.config.body_limit).await?;
    let model = server.model(request.field("model")?).await?;
    let _place = server.take_slots(1)?;
    let dimensions = request.count("dimensions", 1, usize::MAX)?;
    let as_base64 = match request.field("encoding_format")? {
        None | Some("float") => false,
        Some("base64") => true,
        Some(_) => return Err(ApiError::invalid("encoding_format", "encoding_format must be float or base64")),
    };
    let reader = model.clone();
    let texts: Vec<Vec<u32>> =
        blocking(move || Ok(request.texts("input", &reader, MAX_INPUTS)?.into_iter().map(|(_, ids)| ids).collect()))
            .await?;
    if let Some(text) = texts.iter().find(|text| text.len() > model.context) {
        return Err(ApiError::too_long("input", text.len(), model.context));
    }

    let mut data = Vec::new();
    for group in texts.chunks(GROUP) {
        for vector in server.worker.embed(model.number, group.to_vec()).await? {
            let kept = vector.get(..dimensions.unwrap_or(vector.len())).ok_or_else(|| {
                ApiError::invalid("dimensions", format!("this model's vectors have only {} dimensions", vector.len()))
            })?;
            data.push(json!({"object": "embedding", "index": data.len(), "embedding": unit_vector(kept, as_base64)}));
        }
    }
    let tokens: usize = texts.iter().map(Vec::len).sum();
    let mut body =
        json!({"object": "list", "model": model.name, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}});
    body["data"] = data.into();
    Ok(json_response(&body))
}

fn unit_vector(vector: &[f32], as_base64: bool) -> Value {
    let length = vector.iter().map(|x| x * x).sum::<f32>().sqrt().max(f32::MIN_POSITIVE);
    let values = vector.iter().map(|x| x / length);
    if as_base64 {
        BASE64_STANDARD.encode(values.flat_map(f32::to_le_bytes).collect::<Vec<_>>()).into()
    } else {
        values.collect()
    }
}
