//! `packwise imatrix`: measures an importance matrix on a text.

use std::io::{self, Write};
use std::path::PathBuf;

use packwise_measure::{Corpus, calibrate};

use crate::measuring::{ChunkArgs, read_text, with_progress};
use crate::output::Output;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF model, or a checkpoint, which runs at its own precision
    model: String,

    /// The text; - is standard input
    #[arg(short, long, value_name = "FILE")]
    file: PathBuf,

    /// The file to write, in llama.cpp's format
    #[arg(short, long, value_name = "FILE", default_value = "imatrix.gguf")]
    output: PathBuf,

    #[command(flatten)]
    chunks: ChunkArgs,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let output = Output::new(&args.output, [&args.file].into_iter().chain(&args.runtime.lora))?;
    let text = read_text(Some(&args.file))?;
    let original = source::open_unquantized(&source::locate(&args.model, Needs::WeightsAndTokenizer, Some(&output))?)?;
    let length = args.chunks.length(&original.file, 512)?;
    let corpus = args.chunks.limit(Corpus::whole_chunks(&original.file, &text, length)?);
    let mut model = args.runtime.load(&original.file, Some(length))?;
    let imatrix = with_progress(|progress| calibrate(&mut model, &corpus, progress))?;
    imatrix.write(output.path())?;

    tracing::info!("measured on {} tokens", corpus.tokens());
    if let unreached @ 1.. = imatrix.unreached() {
        tracing::warn!("the text never reached {unreached} experts' matrices; a longer, more varied one would");
    }
    Ok(writeln!(io::stdout(), "{}", args.output.display())?)
}
