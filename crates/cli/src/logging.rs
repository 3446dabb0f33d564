//! Writes `tracing` events to stderr as plain lines, with no control characters.

use std::{fmt, io};

use tracing::{Event, Level, Subscriber};
use tracing_subscriber::fmt::format::Writer;
use tracing_subscriber::fmt::{FmtContext, FormatEvent, FormatFields};
use tracing_subscriber::registry::LookupSpan;

use crate::terminal::printable;

/// Installs the subscriber, unless the process has one already, as when Python runs a second command.
pub(crate) fn init() {
    let subscriber = tracing_subscriber::fmt()
        .with_max_level(Level::INFO)
        .with_writer(io::stderr)
        // A failed write would be reported with `eprintln!`, which panics when stderr is closed.
        .log_internal_errors(false)
        .event_format(PlainLine)
        .finish();
    let _ = tracing::subscriber::set_global_default(subscriber);
}

/// The message, after `warning: ` or `error: ` if it is one.
struct PlainLine;

impl<S, N> FormatEvent<S, N> for PlainLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(&self, context: &FmtContext<S, N>, mut writer: Writer, event: &Event) -> fmt::Result {
        match *event.metadata().level() {
            Level::ERROR => write!(writer, "error: ")?,
            Level::WARN => write!(writer, "warning: ")?,
            _ => {}
        }
        let mut message = String::new();
        context.format_fields(Writer::new(&mut message), event)?;
        writeln!(writer, "{}", printable(&message))
    }
}
