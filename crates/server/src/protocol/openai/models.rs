//! `/v1/models`

use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::Response;
use serde_json::{Value, json};

use crate::catalog::CatalogEntry;
use crate::error::ApiError;
use crate::protocol::output::unix_seconds;
use crate::protocol::response::json_response;
use crate::server::Server;

pub(super) async fn list(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    let unconverted = server.read_library().await?;
    let mut models: Vec<Value> = server.catalog.entries().iter().map(|entry| model_json(&server, entry)).collect();
    models.extend(unconverted.iter().map(|model| name_json(&server, &model.name)));
    Ok(json_response(&json!({"object": "list", "data": models})))
}

pub(super) async fn retrieve(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
) -> Result<Response, ApiError> {
    if let Some(model) = server.read_library().await?.iter().find(|model| model.is_named(&name)) {
        return Ok(json_response(&name_json(&server, &model.name)));
    }
    let entry = server.catalog.find(&name)?;
    Ok(json_response(&model_json(&server, &entry)))
}

fn name_json(server: &Server, name: &str) -> Value {
    json!({"id": name, "object": "model", "created": unix_seconds(server.started_at), "owned_by": "packwise"})
}

fn model_json(server: &Server, entry: &CatalogEntry) -> Value {
    let mut model = name_json(server, &entry.name);
    if let Some(loaded) = entry.loaded() {
        model["max_model_len"] = loaded.context.into();
    }
    model
}
