//! `packwise imatrix`: measures an importance matrix on a text.

use std::io::Write;
use std::path::PathBuf;

use anyhow::ensure;
use packwise_measure::{Calibration, Corpus, calibrate};

use crate::measuring::{ChunkArgs, SAMPLED_TOKENS, read_text, sample_text, warn_of_unreached_experts};
use crate::output::Output;
use crate::progress::with_progress;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs, Original};
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF model, or a checkpoint, which runs at its own precision
    model: String,

    /// The text; - is standard input [default: the text that `convert` samples from the model itself]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    /// The file to write, in llama.cpp's format
    #[arg(short, long, value_name = "FILE", default_value = "imatrix.gguf")]
    output: PathBuf,

    #[command(flatten)]
    chunks: ChunkArgs,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let output = Output::new(&args.output, args.file.iter().chain(&args.runtime.lora))?;
    let text = args.file.as_deref().map(|path| read_text(Some(path))).transpose()?;
    let is_plain = args.chunks.is_default() && args.runtime.lora.is_none();
    ensure!(text.is_some() || is_plain, "--ctx, --chunks and --lora need a text; give --file");
    let located = source::locate(&args.model, Needs::WeightsAndTokenizer, Some(&output))?;
    let source = source::open_source(&located)?;
    let original = Original::of(&source)?;
    let length = args.chunks.length(&original.file, Calibration::CHUNK_TOKENS)?;
    let corpus = text.map(|text| Corpus::whole_chunks(&original.file, &text, length)).transpose()?;
    let Calibration { corpus, imatrix } = match corpus.map(|corpus| args.chunks.limit(corpus)) {
        Some(corpus) => {
            let mut model = args.runtime.load_without_trial(&original.file, Some(length))?;
            let imatrix = with_progress("measuring importance", |progress| calibrate(&mut model, &corpus, progress))?;
            warn_of_unreached_experts(&imatrix);
            Calibration { corpus, imatrix }
        }
        None => sample_text(
            &source,
            &original.file,
            args.runtime.options_for(&original.file, None)?.threads,
            SAMPLED_TOKENS,
        )?,
    };
    imatrix.write(output.path())?;
    tracing::info!("measured on {} tokens", corpus.tokens());
    Ok(writeln!(terminal::stdout(), "{}", args.output.display())?)
}
