//! Whether two names lead to one regular file, through any symbolic or hard links.

use std::io;
use std::path::Path;

use same_file::Handle;

pub fn is_same_file(first: &Path, second: &Path) -> bool {
    is_one_file(handle(first), || handle(second))
}

/// Whether standard input is redirected from this file.
pub fn is_standard_input(path: &Path) -> bool {
    is_one_file(handle(path), Handle::stdin)
}

/// Whether standard output or standard error is redirected to this file.
pub fn is_standard_output(path: &Path) -> bool {
    is_one_file(handle(path), Handle::stdout) || is_one_file(handle(path), Handle::stderr)
}

fn is_one_file(first: io::Result<Handle>, second: impl FnOnce() -> io::Result<Handle>) -> bool {
    first.is_ok_and(|first| second().is_ok_and(|second| first == second))
}

fn handle(path: &Path) -> io::Result<Handle> {
    // Opening a named pipe would wait for a writer.
    if path.is_file() { Handle::from_path(path) } else { Err(io::ErrorKind::InvalidInput.into()) }
}
