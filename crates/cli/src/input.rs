//! Text and images that come from a file or a pipe.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use packwise_generation::MAX_IMAGE_BYTES;
use packwise_text::ImageData;
use serde_json::Value;

use crate::terminal::one_line;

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

/// A JSON file of at most `max_bytes`, which is a whole number of MiB.
pub(crate) fn read_json(path: &Path, max_bytes: u64) -> Result<Value> {
    let failure = || format!("cannot read {}", path.display());
    let bytes = read_start(path, max_bytes + 1).with_context(failure)?;
    ensure!(bytes.len() as u64 <= max_bytes, "{}: it is over the limit of {} MiB", failure(), max_bytes >> 20);
    let text = packwise_files::decode_text(&bytes).with_context(failure)?;
    serde_json::from_str(&text).with_context(|| format!("{} is not valid JSON", path.display()))
}

fn read_start(path: &Path, count: u64) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    std::fs::File::open(path)?.take(count).read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// An image file, or as much of it as shows that it is too large.
pub(crate) fn read_image(path: &Path) -> Result<ImageData> {
    let name = one_line(&path.to_string_lossy());
    let bytes =
        read_start(path, MAX_IMAGE_BYTES as u64 + 1).with_context(|| format!("cannot read the image {name}"))?;
    let mut image = ImageData::new(bytes);
    image.name = Some(name);
    Ok(image)
}

/// What to call `path` in a message.
pub(crate) fn name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}
