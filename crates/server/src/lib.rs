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
//! | `catalog`, `library`, `model` | The models, and which of them are loaded |
//! | `loading`, `model_files`, `footprint` | Load a model on first use, within the bound on memory |
//! | `worker`, `memory` | The thread that runs the models, and the memory that they share |
//! | `page` | The chat page's files, and the rendering of its answers |
//! | `terminal` | The banner |
//! | `request`, `event`, `metrics`, `log`, `error`, `config` | The types that pass between these |

mod access;
mod catalog;
mod config;
mod connection;
mod error;
mod event;
mod footprint;
mod library;
mod loading;
mod log;
mod memory;
mod metrics;
mod model;
mod model_files;
mod page;
mod prepare;
mod protocol;
mod request;
mod retrieval;
mod routes;
mod server;
mod signals;
mod terminal;
mod vision;
mod worker;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{Either, select};
use tokio::sync::oneshot;

use catalog::Catalog;
pub use config::{Config, DeviceChooser, ModelSettings, ModelSpec};
pub use error::{Error, LoadError};
pub use library::{Library, LibraryModel};
use log::Log;
pub use prepare::{MAX_STOP_BYTES, MAX_STOP_STRINGS};
use server::Server;
use signals::Signals;
pub use vision::{ProjectorOpener, VisionLoader};
use worker::Worker;

/// How long requests may go on after the signal to stop.
const GRACE_PERIOD: Duration = Duration::from_secs(60);
/// How often models are checked for an idle time that has run out.
const EXPIRY_CHECK: Duration = Duration::from_secs(1);
/// Templates and schemas are walked recursively, as deep as a request may be nested.
const STACK_BYTES: usize = 8 << 20;

/// Serves `models` until SIGTERM or Ctrl-C, then lets the requests in progress finish. The first model is loaded at
/// once, and the others when they are asked for. With a [`Config::library`], `models` should be empty. It logs through `tracing`.
pub fn serve(listener: TcpListener, models: Vec<ModelSpec>, config: Config) -> Result<(), Error> {
    let log = Log::start()?;
    let catalog = Arc::new(Catalog::new(models, config.idle_unload));
    let (worker, worker_ended) = Worker::start(memory::cache_budget(), config.memory, &catalog, log.clone())?;
    let server = Arc::new(Server::new(listener.local_addr()?, catalog, config, worker, log.clone()));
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
    let first = match server.catalog.entries().first() {
        Some(entry) => Some(server.load(entry).await?),
        None => None,
    };
    let unconverted = server.read_library().await.map_err(|error| Error::Library(error.to_string()))?;
    let mut names = server.catalog.names();
    names.extend(unconverted.into_iter().map(|model| model.name));
    if names.is_empty() {
        return Err(Error::NoModels);
    }
    let mut signals = Signals::new()?;
    let listener = tokio::net::TcpListener::from_std(listener)?;
    terminal::log_start(&server, &names, first.as_ref().map(|lease| &***lease));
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
        drop(server.catalog.loaded());
    }
}
