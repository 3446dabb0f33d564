//! How a command's outcome becomes a message and an exit code.

use std::fmt;
use std::io::{self, Write};

use crate::terminal::printable;

/// Ends a command with this exit code and no error message.
#[derive(Debug)]
pub(crate) struct Exit(pub u8);

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "exit code {}", self.0)
    }
}

impl std::error::Error for Exit {}

/// A usage error that clap cannot detect. It exits with 2, as clap's own do.
pub(crate) fn usage(message: impl fmt::Display) -> anyhow::Error {
    clap::Error::raw(clap::error::ErrorKind::ValueValidation, format!("{message}\n")).into()
}

pub(crate) fn report(outcome: anyhow::Result<()>) -> u8 {
    // Inside Python, nothing flushes Rust's stdout at exit.
    let Err(error) = outcome.and_then(|()| Ok(io::stdout().flush()?)) else { return 0 };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        if !usage.use_stderr() {
            let _ = usage.print();
            return 0;
        }
        // The message quotes the arguments.
        let _ = io::stderr().write_all(printable(&usage.to_string()).as_bytes());
        return 2;
    }
    if let Some(Exit(code)) = error.downcast_ref() {
        return *code;
    }
    if is_stdout_closed(&error) {
        return 0;
    }
    tracing::error!("{error:#}");
    1
}

/// Only the outermost error counts: a broken pipe deep in a download is a real failure.
fn is_stdout_closed(error: &anyhow::Error) -> bool {
    let outermost: &(dyn std::error::Error + 'static) = error.as_ref();
    let from_json = || outermost.downcast_ref::<serde_json::Error>()?.io_error_kind();
    outermost.downcast_ref::<io::Error>().map(io::Error::kind).or_else(from_json) == Some(io::ErrorKind::BrokenPipe)
}
