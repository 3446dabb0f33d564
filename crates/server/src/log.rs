//! The log: one line for each request, with no text from prompts or replies.

use std::fmt::{Display, Write};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use axum::http::StatusCode;

/// Lines that may wait to be written. More are dropped.
const BACKLOG: usize = 4096;
const MAX_VALUE_CHARS: usize = 200;
/// What nginx logs for a client that left before the response began.
const CLIENT_CLOSED: u16 = 499;

enum Line {
    Info(String),
    Error(String),
    /// Is answered when the lines before it have been written.
    Flush(SyncSender<()>),
}

/// Writes through `tracing` on a thread of its own, so that a full pipe on stderr does not stop the server.
#[derive(Clone)]
pub(crate) struct Log(SyncSender<Line>);

impl Log {
    pub fn start() -> std::io::Result<Self> {
        let (sender, lines) = sync_channel(BACKLOG);
        std::thread::Builder::new().name("log".into()).spawn(move || {
            for line in lines {
                match line {
                    Line::Info(text) => tracing::info!("{text}"),
                    Line::Error(text) => tracing::error!("{text}"),
                    Line::Flush(done) => drop(done),
                }
            }
        })?;
        Ok(Self(sender))
    }

    pub fn error(&self, text: String) {
        let _ = self.0.try_send(Line::Error(text));
    }

    /// Waits a moment for the lines so far to be written.
    pub fn flush(&self) {
        let (done, written) = sync_channel(0);
        let _ = self.0.try_send(Line::Flush(done));
        let _ = written.recv_timeout(Duration::from_secs(1));
    }
}

/// One request's line. It is written when the last clone is dropped, which for a stream is at its end.
#[derive(Clone)]
pub(crate) struct RequestLog(Arc<Mutex<Record>>);

struct Record {
    /// `None` if requests are not logged.
    log: Option<Log>,
    request: String,
    status: u16,
    fields: String,
    started_at: Instant,
}

impl RequestLog {
    pub fn new(log: Option<Log>, client: impl Display, method: &str, path: &str) -> Self {
        let request = format!("{client} {} {}", printable(method), printable(path));
        let record = Record { log, request, status: CLIENT_CLOSED, fields: String::new(), started_at: Instant::now() };
        Self(Arc::new(Mutex::new(record)))
    }

    pub fn set_status(&self, status: StatusCode) {
        self.record().status = status.as_u16();
    }

    /// Leaves this request out of the log.
    pub fn discard(&self) {
        self.record().log = None;
    }

    /// Adds `key=value`. The value is quoted if it has a space.
    pub fn add(&self, key: &str, value: impl Display) {
        let value = printable(&value.to_string());
        let quote = if value.contains(' ') { "\"" } else { "" };
        let _ = write!(self.record().fields, " {key}={quote}{value}{quote}");
    }

    pub fn add_time(&self, key: &str, time: Duration) {
        self.add(key, format_args!("{:.3}s", time.as_secs_f64()));
    }

    fn record(&self) -> MutexGuard<'_, Record> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Record {
    fn drop(&mut self) {
        let Self { log: Some(log), request, status, fields, started_at } = self else { return };
        let seconds = started_at.elapsed().as_secs_f64();
        let _ = log.0.try_send(Line::Info(format!("{request} {status}{fields} time={seconds:.3}s")));
    }
}

/// Escapes whatever a terminal would obey, or would start a new line.
fn printable(text: &str) -> String {
    text.chars().take(MAX_VALUE_CHARS).flat_map(char::escape_debug).collect()
}
