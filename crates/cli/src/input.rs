//! Text that comes from a file or a pipe.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, anyhow};

/// The whole of a UTF-8 file, unchanged. `-` is standard input.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let (name, outcome) = if path == "-" {
        ("standard input".to_owned(), io::stdin().read_to_end(&mut bytes))
    } else {
        (path.display().to_string(), std::fs::File::open(path).and_then(|mut file| file.read_to_end(&mut bytes)))
    };
    outcome.with_context(|| format!("cannot read {name}"))?;
    String::from_utf8(bytes).map_err(|error| {
        let offset = error.utf8_error().valid_up_to();
        anyhow!("{name} is not UTF-8 text (see byte {offset}); save it as UTF-8, or convert it with iconv")
    })
}
