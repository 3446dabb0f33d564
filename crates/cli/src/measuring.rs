//! What the commands that measure a model on text have in common.

use std::num::NonZeroUsize;
use std::ops::RangeInclusive;
use std::path::Path;

use anyhow::ensure;
use packwise_arch::Description;
use packwise_convert::{Imatrix, Source};
use packwise_engine::{Model, Options};
use packwise_gguf::Gguf;
use packwise_hub::Hub;
use packwise_measure::{Calibration, Corpus, Journal, Text};

use crate::input;
use crate::progress::with_progress;

/// The length of the calibration text, unless an option gives another.
pub(crate) const SAMPLED_TOKENS: usize = 16_384;
/// Error feedback keeps a hidden state for each token in memory.
const TOKEN_RANGE: RangeInclusive<usize> = 64..=1 << 20;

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

    pub(crate) fn is_default(&self) -> bool {
        self.ctx.is_none() && self.chunks.is_none()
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

/// Samples calibration text from the model. It is kept in the cache, since every conversion of the model can use it.
pub(crate) fn sample_text(
    source: &Source,
    file: &Gguf,
    threads: Option<usize>,
    tokens: usize,
) -> anyhow::Result<Calibration> {
    let mut options = Options::default();
    options.threads = threads;
    let model = &mut Model::load(file, &options)?;
    let journal = Journal::new(&Hub::from_env().scratch_folder()?.join("calibration"), source)?.in_own_folder();
    tracing::info!("calibrating on text sampled from the model itself; --file gives another");
    let calibration =
        with_progress("sampling", |progress| Calibration::sample(file, model, tokens, &journal, progress))?;
    warn_of_unreached_experts(&calibration.imatrix);
    Ok(calibration)
}

pub(crate) fn warn_of_unreached_experts(imatrix: &Imatrix) {
    if let unreached @ 1.. = imatrix.unreached() {
        tracing::warn!("the text never reached {unreached} experts' matrices; a longer, more varied one may");
    }
}

pub(crate) fn parse_tokens(text: &str) -> Result<usize, String> {
    let tokens = text.parse().ok().filter(|tokens| TOKEN_RANGE.contains(tokens));
    tokens.ok_or_else(|| format!("give a number from {} to {}", TOKEN_RANGE.start(), TOKEN_RANGE.end()))
}
