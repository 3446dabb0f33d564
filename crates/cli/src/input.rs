//! Text that comes from a file or a pipe.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};

/// The whole of a text file, without its byte-order mark. `-` is standard input.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let outcome = match path == "-" {
        true => io::stdin().read_to_end(&mut bytes),
        false => std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)),
    };
    let failure = || format!("cannot read {}", name(path));
    outcome.with_context(failure)?;
    packwise_files::decode_text(&bytes).with_context(failure)
}

/// What to call `path` in a message.
pub(crate) fn name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}
