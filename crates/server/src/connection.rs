//! Accepts connections, and closes those whose clients are idle, send their headers slowly or do not read.

use std::io;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use axum::Router;
use futures_util::future::{Either, select};
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use hyper_util::server::graceful::GracefulShutdown;
use hyper_util::service::TowerToHyperService;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{Sleep, sleep};

use crate::config::Config;

/// Connections beyond the server's slots. Further clients wait in the system's backlog.
const SPARE_CONNECTIONS: usize = 1024;
/// For a request's headers, and for a response that waits to be written.
const BUFFER_BYTES: usize = 128 << 10;
/// After a failure to accept, which usually means that the process has no file descriptors left.
const ACCEPT_RETRY: Duration = Duration::from_millis(100);

/// The client's address, in a request's extensions.
#[derive(Clone, Copy)]
pub(crate) struct Peer(pub SocketAddr);

/// Serves until `stop` resolves and the requests in progress have finished.
pub(crate) async fn serve(listener: TcpListener, router: Router, config: &Config, stop: impl Future) {
    let permits = Arc::new(Semaphore::new(config.slots() + SPARE_CONNECTIONS));
    let mut http = http1::Builder::new();
    http.timer(TokioTimer::new()).header_read_timeout(config.timeout).max_buf_size(BUFFER_BYTES);
    let (connections, mut stop) = (GracefulShutdown::new(), pin!(stop));
    loop {
        let accept = async { (permits.clone().acquire_owned().await, listener.accept().await) };
        let Either::Left(((permit, accepted), _)) = select(pin!(accept), &mut stop).await else { break };
        let Ok((socket, address)) = accepted else {
            sleep(ACCEPT_RETRY).await;
            continue;
        };
        let _ = socket.set_nodelay(true); // Otherwise tokens would wait to fill a packet.
        let router = TowerToHyperService::new(router.clone());
        let service = service_fn(move |mut request: hyper::Request<_>| {
            request.extensions_mut().insert(Peer(address));
            router.call(request)
        });
        let socket = TokioIo::new(WriteTimeout { socket, timeout: config.timeout, deadline: None });
        let connection = connections.watch(http.serve_connection(socket, service));
        tokio::spawn(async move {
            let _ = connection.await;
            drop(permit);
        });
    }
    drop(listener);
    connections.shutdown().await;
}

/// A socket whose writes fail once they have made no progress for `timeout`.
struct WriteTimeout {
    socket: TcpStream,
    timeout: Duration,
    deadline: Option<Pin<Box<Sleep>>>,
}

impl AsyncRead for WriteTimeout {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_read(context, buffer)
    }
}

impl AsyncWrite for WriteTimeout {
    fn poll_write(mut self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        if let Poll::Ready(result) = Pin::new(&mut self.socket).poll_write(context, bytes) {
            self.deadline = None;
            return Poll::Ready(result);
        }
        let timeout = self.timeout;
        ready!(self.deadline.get_or_insert_with(|| Box::pin(sleep(timeout))).as_mut().poll(context));
        Poll::Ready(Err(io::ErrorKind::TimedOut.into()))
    }

    fn poll_flush(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_flush(context)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        Pin::new(&mut self.socket).poll_shutdown(context)
    }
}
