//! Serves models over HTTP. This crate sees requests and tokens, never tensors.
//!
//! One thread handles HTTP, a few blocking threads parse, apply templates and tokenize, and one worker thread steps
//! every model's scheduler in turn, so that models never compete for the cores.
//!
//! | Modules | Job |
//! |---|---|
//! | `connection` | Accepts connections, and times them out |
//! | `routes`, `access` | The router and who may call it |
//! | `protocol` | Wire formats: JSON to a typed request, and events and errors back to JSON |
//! | `server`, `prepare` | Run a typed request: check it, take slots, build its prompts, submit it |
//! | `retrieval` | Runs a request for embeddings or reranking |
//! | `catalog`, `model` | The models, each loaded on first use |
//! | `worker`, `memory` | The thread that runs the models, and the memory that they share |
//! | `request`, `event`, `metrics`, `log`, `error`, `config` | The types that pass between these |

#![forbid(unsafe_code)]

mod access;
mod catalog;
mod config;
mod connection;
mod error;
mod event;
mod log;
mod memory;
mod metrics;
mod model;
mod page;
mod prepare;
mod protocol;
mod request;
mod retrieval;
mod routes;
mod server;
mod signals;
mod vision;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::sync::oneshot;

pub use config::{Config, ModelSpec};
pub use error::{Error, LoadError};
use log::Log;
use model::LoadedModel;
use server::Server;
use signals::Signals;
pub use vision::VisionLoader;
use worker::Worker;

/// How long requests may go on after the signal to stop.
const GRACE_PERIOD: Duration = Duration::from_secs(60);
/// How often models are checked for a `keep_alive` that has run out.
const EXPIRY_CHECK: Duration = Duration::from_secs(1);
/// Templates and schemas are walked recursively, as deep as a request may be nested.
const STACK_BYTES: usize = 8 << 20;

/// Serves `models` until SIGTERM or Ctrl-C, then lets the requests in progress finish. The first model is loaded at
/// once, and the others when they are asked for. It logs through `tracing`.
pub fn serve(listener: TcpListener, models: Vec<ModelSpec>, config: Config) -> Result<(), Error> {
    let log = Log::start()?;
    let (worker, worker_ended) = Worker::start(memory::cache_budget(), log.clone())?;
    let server = Arc::new(Server::new(listener.local_addr()?, models, config, worker, log.clone()));
    listener.set_nonblocking(true)?;
    // Each blocking thread keeps a heap of its own, and a few are enough to tokenize for one worker.
    let runtime = tokio::runtime::Builder::new_current_thread()
        .max_blocking_threads(4)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()?;
    let result = runtime.block_on(async {
        match select(Box::pin(listen(listener, server)), worker_ended).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => Err(Error::Worker),
        }
    });
    runtime.shutdown_background();
    log.flush();
    result
}

async fn listen(listener: TcpListener, server: Arc<Server>) -> Result<(), Error> {
    let first = server.catalog.entries().first().ok_or(Error::NoModels)?;
    let first = server.load(first).await?;
    let mut signals = Signals::new()?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    log_start(&server, &first);
    drop(first);
    tokio::spawn(unload_expired(server.clone()));

    let (start_shutdown, shutdown_started) = oneshot::channel::<()>();
    let serving = connection::serve(listener, routes::router(server.clone()), &server.config, shutdown_started);
    let forced_stop = async {
        signals.next().await;
        drop(start_shutdown);
        let _ = tokio::time::timeout(GRACE_PERIOD, signals.next()).await;
    };
    select(Box::pin(serving), Box::pin(forced_stop)).await;
    Ok(())
}

async fn unload_expired(server: Arc<Server>) {
    loop {
        tokio::time::sleep(EXPIRY_CHECK).await;
        server.catalog.entries().iter().for_each(|entry| drop(entry.loaded()));
    }
}

fn log_start(server: &Server, first: &LoadedModel) {
    let (address, LoadedModel { context, device, .. }) = (server.address, first);
    if server.config.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach this machine may use the server; see --api-key");
    }
    let budget = server.worker.memory_budget;
    if *context < first.requested_context && budget < server.config.limits.memory {
        tracing::warn!(
            "this process has only {} MB left for the KV cache, which holds {context} tokens",
            budget / 1_000_000
        );
    } else if *context < first.requested_context && server.config.options.context.is_some() {
        tracing::warn!("--cache-memory holds only {context} tokens, fewer than --ctx asks for");
    }
    let names = server.catalog.names();
    let whose = if names.len() > 1 { " for the first" } else { "" };
    tracing::info!("Serving {}, with a context of {context} tokens{whose}, on {device}", names.join(", "));
    tracing::info!("Chat at http://{address}/ or give clients the base URL http://{address}/v1");
}
