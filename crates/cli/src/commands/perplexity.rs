//! `packwise perplexity`: how well a model predicts a text.

use std::io::{self, Write};
use std::path::PathBuf;

use packwise_measure::{Corpus, Perplexity, perplexity};

use crate::measuring::{ChunkArgs, read_text};
use crate::progress::with_progress;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF model, or a checkpoint, which runs at its own precision
    model: String,

    /// The text; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,

    #[command(flatten)]
    chunks: ChunkArgs,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let text = read_text(Some(&args.file))?;
    let original = source::open_unquantized(&source::locate(&args.model, Needs::WeightsAndTokenizer, None)?)?;
    let length = args.chunks.length(&original.file, 512)?;
    let corpus = args.chunks.limit(Corpus::whole_chunks(&original.file, &text, length)?);
    let mut model = args.runtime.load(&original.file, Some(length))?;
    let result = with_progress("measuring perplexity", |progress| perplexity(&mut model, &corpus, progress))?;

    let Perplexity { perplexity, standard_error, chunks, tokens, .. } = result;
    let line = match args.json {
        true => serde_json::to_string(&result)?,
        false => format!(
            "perplexity {perplexity:.4} +/- {standard_error:.4} on {tokens} tokens, in {chunks} chunks of {length}"
        ),
    };
    Ok(writeln!(io::stdout(), "{line}")?)
}
