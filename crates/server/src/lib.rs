//! Serves models over HTTP. This crate sees requests and tokens, never tensors.
//!
//! One thread handles HTTP, a few blocking threads apply templates and tokenize, and one worker thread steps every
//! model's scheduler in turn, so that models never compete for the cores.
//!
//! Each module uses only those below it:
//!
//! | Modules | Job |
//! |---|---|
//! | `routes`, `access` | The router and who may call it |
//! | `protocol` | Wire formats: JSON to a typed request, and events and errors back to JSON |
//! | `server`, `prepare` | Run a typed request: check it, build its prompts, take slots, submit it |
//! | `catalog` | The models, each loaded on first use |
//! | `worker` | The thread that runs the models |
//! | `request`, `event`, `metrics`, `error`, `config` | The types that pass between these |

#![forbid(unsafe_code)]

mod access;
mod catalog;
mod config;
mod error;
mod event;
mod metrics;
mod prepare;
mod protocol;
mod request;
mod routes;
mod server;
mod signals;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::future::{Either, select};
use tokio::sync::oneshot;

pub use config::{Config, ModelSpec};
pub use error::{Error, LoadError};
use server::Server;
use signals::Signals;
use worker::Worker;

/// How long requests may go on after the signal to stop.
const GRACE_PERIOD: Duration = Duration::from_secs(60);

/// Serves `models` until SIGTERM or Ctrl-C, then lets the requests in progress finish. The first model is loaded at
/// once, and the others when they are asked for. It logs through `tracing`.
pub fn serve(listener: TcpListener, models: Vec<ModelSpec>, config: Config) -> Result<(), Error> {
    let (worker, worker_ended) = Worker::start()?;
    let server = Arc::new(Server::new(listener.local_addr()?, models, config, worker));
    listener.set_nonblocking(true)?;
    // Each blocking thread keeps a heap of its own, and a few are enough to tokenize for one worker.
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(4).enable_all().build()?;
    let result = runtime.block_on(async {
        match select(Box::pin(listen(listener, server)), worker_ended).await {
            Either::Left((result, _)) => result,
            Either::Right(_) => Err(Error::Worker),
        }
    });
    runtime.shutdown_background();
    result
}

async fn listen(listener: TcpListener, server: Arc<Server>) -> Result<(), Error> {
    let first = server.catalog.entries().first().ok_or(Error::NoModels)?;
    let context = server.load(first).await?.context;
    let mut signals = Signals::new()?;
    let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| {
        let _ = connection.set_nodelay(true); // Otherwise tokens would wait to fill a packet.
    });
    log_start(&server, context);

    let (start_shutdown, shutdown_started) = oneshot::channel::<()>();
    let serving = axum::serve(listener, routes::router(server)).with_graceful_shutdown(async {
        let _ = shutdown_started.await;
    });
    let forced_stop = async {
        signals.next().await;
        drop(start_shutdown);
        let _ = tokio::time::timeout(GRACE_PERIOD, signals.next()).await;
    };
    match select(Box::pin(serving.into_future()), Box::pin(forced_stop)).await {
        Either::Left((result, _)) => Ok(result?),
        Either::Right(_) => Ok(()),
    }
}

/// `context` is that of the first model.
fn log_start(server: &Server, context: usize) {
    let address = server.address;
    if server.config.api_key.is_none() && !address.ip().is_loopback() {
        tracing::warn!("anyone who can reach this machine may use the server; see --api-key");
    }
    if server.config.options.context.is_some_and(|requested| context < requested) {
        tracing::warn!("--cache-memory holds only {context} tokens, fewer than --ctx asks for");
    }
    let names = server.catalog.names();
    let whose = if names.len() > 1 { " for the first" } else { "" };
    tracing::info!("Serving {}, with a context of {context} tokens{whose}", names.join(", "));
    tracing::info!("Chat at http://{address}/ or give clients the base URL http://{address}/v1");
}
