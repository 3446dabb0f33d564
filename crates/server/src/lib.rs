//! Serves models over OpenAI's HTTP protocols. This crate sees requests and tokens, never tensors.
//!
//! One thread speaks HTTP, a pool of others turns requests into token ids, and one worker steps every model's
//! scheduler in turn, so that models never compete for the cores.

#![forbid(unsafe_code)]

mod access;
mod catalog;
mod constraint;
mod error;
mod generation;
mod metrics;
mod request;
mod routes;
mod worker;

use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::Duration;

use axum::serve::ListenerExt;
use futures_util::future::{Either, select};
use packwise_engine::{Limits, Options, Speculation};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use catalog::Catalog;
pub use catalog::ModelSpec;
use error::ApiError;
use metrics::Metrics;
use worker::Worker;

/// How long requests may go on after the signal to stop.
const DRAIN: Duration = Duration::from_secs(60);

/// How to serve.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub options: Options,
    /// For each model.
    pub limits: Limits,
    pub speculation: Speculation,
    /// Sequences that may wait beyond one full batch. More are refused with 429.
    pub queue: usize,
    /// The largest request body, in bytes.
    pub body_limit: usize,
    pub api_key: Option<String>,
    /// Origins whose pages may call the server. `*` allows all.
    pub origins: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        let (options, limits, speculation) = Default::default();
        Self { options, limits, speculation, queue: 128, body_limit: 16 << 20, api_key: None, origins: Vec::new() }
    }
}

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("{0}")]
    Model(String),
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the thread that runs the models has failed")]
    Worker,
}

struct Server {
    config: Config,
    address: SocketAddr,
    catalog: Catalog,
    worker: Worker,
    metrics: Metrics,
    /// One for each sequence that is running or waiting.
    slots: Arc<Semaphore>,
}

impl Server {
    fn capacity(&self) -> usize {
        self.config.limits.batch + self.config.queue
    }

    fn take_slots(&self, count: usize) -> Result<OwnedSemaphorePermit, ApiError> {
        self.slots.clone().try_acquire_many_owned(count as u32).map_err(|_| ApiError::overloaded())
    }
}

/// Serves `models` until SIGTERM or Ctrl-C, then lets the requests in progress finish. The first model is loaded
/// before `ready` is called with its context length, and the others when they are asked for.
pub fn serve(
    listener: TcpListener,
    models: Vec<ModelSpec>,
    config: Config,
    ready: impl FnOnce(usize),
) -> Result<(), Error> {
    let (worker, worker_ended) = Worker::start()?;
    let server = Arc::new(Server {
        address: listener.local_addr()?,
        catalog: Catalog::new(models),
        worker,
        metrics: Metrics::default(),
        slots: Arc::new(Semaphore::new(config.limits.batch + config.queue)),
        config,
    });
    listener.set_nonblocking(true)?;
    // Each blocking thread keeps a heap of its own, and a few are enough to tokenize for one worker.
    let runtime = tokio::runtime::Builder::new_current_thread().max_blocking_threads(4).enable_all().build()?;
    let outcome = runtime.block_on(async {
        let first = server.model(None).await.map_err(|error| Error::Model(error.message))?;
        let mut signals = Signals::new()?;
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|connection| {
            let _ = connection.set_nodelay(true); // Or tokens would wait to fill a packet.
        });
        ready(first.context);
        let (drain, draining) = oneshot::channel::<()>();
        let serving = axum::serve(listener, routes::router(server.clone())).with_graceful_shutdown(async {
            let _ = draining.await;
        });
        let stopping = async {
            signals.next().await;
            drop(drain);
            let _ = tokio::time::timeout(DRAIN, signals.next()).await;
            Ok(())
        };
        match select(select(Box::pin(serving.into_future()), Box::pin(stopping)), worker_ended).await {
            Either::Left((Either::Left((outcome, _)) | Either::Right((outcome, _)), _)) => Ok(outcome?),
            Either::Right(_) => Err(Error::Worker),
        }
    });
    runtime.shutdown_background();
    outcome
}

/// Requests to stop.
#[cfg(unix)]
struct Signals([tokio::signal::unix::Signal; 2]);

#[cfg(unix)]
impl Signals {
    fn new() -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    async fn next(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        select(Box::pin(terminate.recv()), Box::pin(interrupt.recv())).await;
    }
}

#[cfg(windows)]
struct Signals(tokio::signal::windows::CtrlC);

#[cfg(windows)]
impl Signals {
    fn new() -> std::io::Result<Self> {
        tokio::signal::windows::ctrl_c().map(Self)
    }

    async fn next(&mut self) {
        self.0.recv().await;
    }
}
