//! `POST /page/render` takes `{"text": MARKDOWN}` and gives `{"html": HTML}`.

use std::sync::Arc;

use axum::body::{Body, to_bytes};
use axum::extract::State;
use axum::response::Response;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;
use tokio::task::spawn_blocking;
use tokio::time::timeout;

use super::markdown;
use crate::error::ApiError;
use crate::protocol::json_response;
use crate::server::Server;

const MAX_BODY_KIB: u32 = 256;

/// Rendering takes at most one of the few blocking threads, which also prepare every prompt.
static TURN: Semaphore = Semaphore::const_new(1);

#[derive(Deserialize)]
struct RenderRequest {
    text: String,
}

pub(super) async fn handle(State(server): State<Arc<Server>>, body: Body) -> Result<Response, ApiError> {
    let memory = server.request_memory.clone().try_acquire_many_owned(MAX_BODY_KIB).map_err(|_| ApiError::QueueFull)?;
    let received = timeout(server.config.timeout, to_bytes(body, (MAX_BODY_KIB as usize) << 10)).await;
    let bytes = received.map_err(|_| ApiError::BodyTimeout)?.map_err(|_| {
        ApiError::invalid("text", format!("The text is incomplete, or over the limit of {MAX_BODY_KIB} KiB."))
    })?;
    let turn = TURN.acquire().await.expect("the semaphore is never closed");
    let render = move || {
        let _permits = (memory, turn);
        let RenderRequest { text } = serde_json::from_slice(&bytes).map_err(ApiError::InvalidJson)?;
        let html = markdown::to_html(&text).map_err(|error| ApiError::invalid("text", error.to_string()))?;
        Ok(json_response(&json!({"html": html})))
    };
    spawn_blocking(render).await?
}
