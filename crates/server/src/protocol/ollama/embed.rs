//! `/api/embed`, and the older `/api/embeddings`.

use std::time::Instant;

use axum::response::Response;
use packwise_generation::ModelKind;
use serde_json::json;
use tokio::task::spawn_blocking;

use super::with_keep_alive;
use crate::error::ApiError;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::output::{JsonList, with_field};
use crate::protocol::response::{json_response, json_text_response};
use crate::protocol::retrieval_fields::{embedding_inputs, input_options};
use crate::retrieval::{self, EmbeddingRequest, Results};

/// How the two routes differ.
#[derive(Clone, Copy)]
struct Route {
    field: &'static str,
    truncates: bool,
    normalizes: bool,
}

const EMBED: Route = Route { field: "input", truncates: true, normalizes: true };
const EMBED_ONE: Route = Route { field: "prompt", truncates: false, normalizes: false };

pub(super) async fn embed(request: JsonRequest) -> Result<Response, ApiError> {
    let request = request.preferring(ModelKind::Embedder);
    let (start, model) = (Instant::now(), request.entry().await?.name.clone());
    let Results { items: vectors, tokens } = vectors(request, EMBED).await?;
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
    let mut vectors = vectors(request.preferring(ModelKind::Embedder), EMBED_ONE).await?.items;
    Ok(json_response(&json!({"embedding": vectors.pop().unwrap_or_default()})))
}

/// With no text, it only loads the model.
async fn vectors(request: JsonRequest, route: Route) -> Result<Results<Vec<f32>>, ApiError> {
    let request = with_keep_alive(request)?;
    let (model, input) = (request.model().await?, &request.body[route.field]);
    model.require_embedding()?;
    if input.is_null() || input == "" || *input == json!([]) {
        return Ok(Results { items: Vec::new(), tokens: 0 });
    }
    let _slot = request.server.take_slots(1)?;
    let dimensions = request.body.field("dimensions")?.filter(|&dimensions| dimensions > 0);
    let (log, tokenizing) = (request.log.clone(), model.clone());
    let inputs = request.blocking(move |body, server, _| {
        let mut options = input_options(body, route.truncates || server.config.truncates)?;
        let context = body.object("options")?.field::<i64>("num_ctx")?.filter(|&context| context > 0);
        options.max_length = options.max_length.or(context.map(|context| context as usize));
        embedding_inputs(body, route.field, options, &tokenizing)
    });
    let request = EmbeddingRequest { inputs: inputs.await?, dimensions, normalizes: route.normalizes };
    retrieval::embed(&model, request, &log).await
}
