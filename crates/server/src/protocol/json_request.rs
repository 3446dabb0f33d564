//! Receives a request with a JSON body, within limits of time and memory.

use std::sync::Arc;
use std::time::Duration;

use axum::body::Body;
use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use packwise_generation::ModelKind;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::spawn_blocking;
use tokio::time::{Instant, timeout_at};

use super::json_body::{Fields, JsonBody};
use crate::catalog::{CatalogEntry, ModelLease};
use crate::error::ApiError;
use crate::log::RequestLog;
use crate::server::Server;

/// A body that arrives more slowly than this, after the timeout's head start, is refused.
const MIN_BYTES_PER_SECOND: f64 = 16384.0;
/// A larger body is parsed on a blocking thread.
const MAX_INLINE_BYTES: usize = 16 << 10;
/// How much of a refused body is read, if twice the limit is less.
const MAX_DISCARDED_BYTES: usize = 64 << 20;
/// About the memory of a parsed value, and what an object or a list adds to that.
const VALUE_BYTES: usize = 112;
const CONTAINER_BYTES: usize = 448;

pub(super) struct JsonRequest {
    pub server: Arc<Server>,
    pub log: RequestLog,
    pub body: JsonBody,
    /// The kind of model that gets the request if the body names none.
    preferred_kind: ModelKind,
    /// How long the model should stay loaded afterwards, if the request says.
    pub keep_alive: Option<Duration>,
    /// The body's share of the server's memory for requests.
    memory: MemoryShare,
    /// Is dropped with the handler's future, when the client leaves.
    client: Arc<()>,
}

impl FromRequest<Arc<Server>> for JsonRequest {
    type Rejection = ApiError;

    async fn from_request(request: Request, server: &Arc<Server>) -> Result<Self, ApiError> {
        let log = request.extensions().get::<RequestLog>().expect("every route has the logging middleware").clone();
        let mut memory = MemoryShare(None);
        let bytes = receive(request.into_body(), server, &mut memory).await?;
        let (client, is_small) = (Arc::new(()), bytes.len() <= MAX_INLINE_BYTES);
        let (parser_server, parser_client) = (server.clone(), Arc::downgrade(&client));
        let parse = move || {
            let json_memory = estimate_json_memory(&bytes);
            if json_memory > parser_server.config.json_memory() {
                return Err(ApiError::TooManyValues);
            }
            memory.add(&parser_server, json_memory)?;
            Ok((JsonBody::parse(&bytes, parser_client)?, memory))
        };
        let (body, memory) = if is_small { parse() } else { spawn_blocking(parse).await? }?;
        Ok(Self {
            server: server.clone(),
            log,
            body,
            preferred_kind: ModelKind::Generator,
            keep_alive: None,
            memory,
            client,
        })
    }
}

impl JsonRequest {
    pub fn preferring(self, preferred_kind: ModelKind) -> Self {
        Self { preferred_kind, ..self }
    }

    /// The model that the body names, or the first of the preferred kind if it names none.
    pub async fn entry(&self) -> Result<Arc<CatalogEntry>, ApiError> {
        self.server.find_or_convert(self.body.field("model")?.unwrap_or_default(), self.preferred_kind).await
    }

    /// Loads the model if need be.
    pub async fn model(&self) -> Result<Arc<ModelLease>, ApiError> {
        let entry = self.entry().await?;
        self.log.add("model", &entry.name);
        let lease = self.server.lease(&entry).await?;
        if let Some(keep_alive) = self.keep_alive {
            entry.set_keep_alive(keep_alive);
        }
        Ok(lease)
    }

    /// Works on the body on a blocking thread, unless the client has left by the time that one is free.
    pub async fn blocking<T: Send + 'static>(
        self,
        work: impl FnOnce(&JsonBody, &Server, &RequestLog) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let Self { server, log, body, memory, client: _client, .. } = self;
        let work = move || {
            let _memory = memory;
            body.check_client()?;
            work(&body, &server, &log)
        };
        spawn_blocking(work).await?
    }
}

struct MemoryShare(Option<OwnedSemaphorePermit>);

impl MemoryShare {
    fn add(&mut self, server: &Server, bytes: usize) -> Result<(), ApiError> {
        let kibibytes = u32::try_from(bytes.div_ceil(1024)).unwrap_or(u32::MAX);
        let more = server.request_memory.clone().try_acquire_many_owned(kibibytes).map_err(|_| ApiError::QueueFull)?;
        match &mut self.0 {
            Some(permit) => permit.merge(more),
            None => self.0 = Some(more),
        }
        Ok(())
    }
}

/// A body that is refused for its size is still read to its end, or a client that is sending would miss the answer.
async fn receive(body: Body, server: &Server, memory: &mut MemoryShare) -> Result<Vec<u8>, ApiError> {
    let (limit, timeout, start) = (server.config.body_limit, server.config.timeout, Instant::now());
    let (mut chunks, mut bytes, mut received) = (body.into_data_stream(), Ok(Vec::new()), 0);
    while received <= limit.saturating_mul(2).max(MAX_DISCARDED_BYTES) {
        let earned = Duration::from_secs_f64(received as f64 / MIN_BYTES_PER_SECOND);
        let next = timeout_at(Instant::now().min(start + earned) + timeout, chunks.next()).await;
        let Some(chunk) = next.map_err(|_| ApiError::BodyTimeout)? else { break };
        let chunk = chunk.map_err(|_| ApiError::BodyTooLarge { limit })?;
        received += chunk.len();
        bytes = bytes.and_then(|mut bytes| {
            if received > limit {
                return Err(ApiError::BodyTooLarge { limit });
            }
            // Once for the bytes, and once for the strings parsed from them.
            memory.add(server, 2 * chunk.len())?;
            bytes.extend_from_slice(&chunk);
            Ok(bytes)
        });
        if bytes.is_err() {
            *memory = MemoryShare(None);
        }
    }
    bytes
}

/// Counts the values in a JSON text without parsing it. Parsed, `[0,0,0]` takes fifty times the memory of its text.
fn estimate_json_memory(json: &[u8]) -> usize {
    let (mut memory, mut is_in_string, mut is_escaped) = (0, false, false);
    for &byte in json {
        match byte {
            _ if is_escaped => is_escaped = false,
            b'\\' => is_escaped = true,
            b'"' => is_in_string = !is_in_string,
            _ if is_in_string => {}
            b',' | b':' => memory += VALUE_BYTES,
            b'{' | b'[' => memory += CONTAINER_BYTES,
            _ => {}
        }
    }
    memory
}
