//! What the commands that measure a model on text have in common.

use std::num::NonZeroUsize;
use std::path::Path;

use anyhow::ensure;
use packwise_arch::Description;
use packwise_gguf::Gguf;
use packwise_measure::{Corpus, Text};

use crate::{input, source};

#[derive(clap::Args)]
pub(crate) struct ChunkArgs {
    /// Tokens in each chunk of the text [default: 512, or 2048 for compare; at most the model's own context]
    #[arg(long, value_name = "N", value_parser = clap::value_parser!(u32).range(4..))]
    ctx: Option<u32>,

    /// Use only the first N chunks [default: all]
    #[arg(long, value_name = "N")]
    chunks: Option<NonZeroUsize>,
}

impl ChunkArgs {
    /// The length of a chunk: `--ctx`, or else `default` capped at the model's context length.
    pub(crate) fn length(&self, file: &Gguf, default: usize) -> anyhow::Result<usize> {
        let trained = Description::from_gguf(file)?.blueprint().context;
        Ok(self.ctx.map_or(trained.min(default).max(4), |requested| requested as usize))
    }

    pub(crate) fn limit(&self, corpus: Corpus) -> Corpus {
        corpus.take(self.chunks.map_or(usize::MAX, NonZeroUsize::get))
    }
}

/// The text in a file, or without one, the built-in text.
pub(crate) fn read_text(path: Option<&Path>) -> anyhow::Result<Text> {
    let Some(path) = path else { return Ok(Text::built_in()) };
    let contents = input::read_text(path)?;
    ensure!(!contents.contains('\0'), "{} holds NUL bytes, which text does not; save it as UTF-8", input::name(path));
    Ok(Text::new(&path.file_name().unwrap_or_default().to_string_lossy(), &contents))
}

/// Runs `work` with a progress bar.
pub(crate) fn with_progress<T>(work: impl FnOnce(packwise_measure::Progress) -> T) -> T {
    let bar = source::progress(1);
    work(&|done, total| {
        bar.set_length(total as u64);
        bar.set_position(done as u64);
    })
}
