//! Text and images that come from a file or a pipe.

use std::io::{self, Read};
use std::path::Path;

use anyhow::{Context, Result};
use packwise_generation::MAX_IMAGE_BYTES;
use packwise_text::ImageData;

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

/// An image file, or as much of it as shows that it is too large.
pub(crate) fn read_image(path: &Path) -> Result<ImageData> {
    let mut bytes = Vec::new();
    let outcome =
        std::fs::File::open(path).and_then(|file| file.take(MAX_IMAGE_BYTES as u64 + 1).read_to_end(&mut bytes));
    let name = path.display().to_string().replace(char::is_control, "\u{FFFD}");
    outcome.with_context(|| format!("cannot read the image {name}"))?;
    let mut image = ImageData::new(bytes);
    image.name = Some(name);
    Ok(image)
}

/// What to call `path` in a message.
pub(crate) fn name(path: &Path) -> String {
    if path == "-" { "standard input".to_owned() } else { path.display().to_string() }
}
