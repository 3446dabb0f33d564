//! `image-tiles MMPROJ IMAGE`: writes each tile to stdout, as a line with its width and height and then its RGB pixels.

use std::io::Write;

use packwise_arch::Description;
use packwise_gguf::Gguf;
use packwise_vision::{ImageFile, Layout};

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [projector, image] = &arguments[..] else { return Err("usage: image-tiles MMPROJ IMAGE".into()) };
    let description = Description::projector(&Gguf::open(projector)?, None)?;
    let file = ImageFile::open(std::fs::read(image)?)?;
    let layout = Layout::new(description.tower().ok_or("it has no tower")?, file.size(), usize::MAX);
    let mut stdout = std::io::stdout().lock();
    for ([width, height], pixels) in layout.tile_sizes().into_iter().zip(layout.tiles(file.decode()?)) {
        writeln!(stdout, "{width} {height}")?;
        stdout.write_all(&pixels)?;
    }
    Ok(())
}
