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

pub(super) async fn list(State(server): State<Arc<Server>>) -> Response {
    let models: Value = server.catalog.entries().iter().map(|entry| model_json(&server, entry)).collect();
    json_response(&json!({"object": "list", "data": models}))
}

pub(super) async fn retrieve(
    State(server): State<Arc<Server>>,
    Path(name): Path<String>,
) -> Result<Response, ApiError> {
    Ok(json_response(&model_json(&server, server.catalog.find(&name)?)))
}

fn model_json(server: &Server, entry: &CatalogEntry) -> Value {
    let created = unix_seconds(server.started_at);
    let mut model = json!({"id": entry.name, "object": "model", "created": created, "owned_by": "packwise"});
    if let Some(loaded) = entry.loaded() {
        model["max_model_len"] = loaded.context.into();
    }
    model
}
