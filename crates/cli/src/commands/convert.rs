//! `packwise convert`: a checkpoint or a GGUF file in, a GGUF file out.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::ensure;
use indicatif::DecimalBytes;
use packwise_convert::{ConversionPlan, Encoder, Imatrix, Mix, Source};
use packwise_engine::{Model, Options};
use packwise_gguf::TensorInfo;
use packwise_hub::Located;
use packwise_measure::{Budget, Corpus, Sensitivities, calibrate};
use packwise_size::parse_size;

use crate::measuring::{read_text, with_progress};
use crate::output::Output;
use crate::source::{self, Needs, Original};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A checkpoint (a folder or owner/repo[@branch] with safetensors weights), or a GGUF model
    source: String,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, IQ4_NL, IQ4_XS, Q3_K_L,
    /// Q3_K_M, Q3_K_S, Q2_K, Q2_K_S, or for ternary and binary models Q2_0 and Q1_0
    #[arg(long = "type", value_name = "TYPE", default_value = "Q8_0")]
    mix: Mix,

    /// Choose the mix of types that is best at this many bits per weight, by measuring each tensor
    #[arg(long, value_name = "BITS", value_parser = parse_bits, group = "budget", conflicts_with = "mix")]
    bpw: Option<f64>,

    /// The same, for a file of at most this size, such as 3GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "budget", conflicts_with = "mix")]
    size: Option<u64>,

    /// The text that --bpw and --size measure on [default: a short built-in text]
    #[arg(short, long, value_name = "FILE", requires = "budget")]
    file: Option<PathBuf>,

    /// An importance matrix, from `packwise imatrix` or llama.cpp
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,

    /// Write shards with at most this much tensor data in each, such as 4GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    split_max_size: Option<u64>,

    /// Leave out a checkpoint's vision tower, which is otherwise written beside the file as mmproj-FILE
    #[arg(long)]
    no_mmproj: bool,

    /// Threads to compute with [default: the physical cores that this process may use]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

/// Short chunks give the few tokens that each tensor is measured on more variety.
const CALIBRATION_CHUNK: usize = 256;

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let budget = args.bpw.map(Budget::BitsPerWeight).or(args.size.map(Budget::Bytes));
    let others = || args.imatrix.iter().chain(&args.file).map(PathBuf::as_path);
    let output = Output::new(&args.output, args.imatrix.iter().chain(&args.file))?;
    let needs = if budget.is_some() { Needs::WeightsAndTokenizer } else { Needs::Weights };
    let located = source::locate(&args.source, needs, Some(&output))?;
    if args.split_max_size.is_some() {
        // A plan checks its own shards against the source, but with a budget there is none until all has been measured.
        others()
            .chain(budget.is_some().then(|| located.path()))
            .try_for_each(|input| output.spare_from_shards(input))?;
    }
    let source = source::open_source(&located)?;
    source.files().iter().try_for_each(|file| output.spare(file))?;
    let imatrix = args.imatrix.as_deref().map(|path| Imatrix::read(path, &source)).transpose()?;
    if let Some(format) = source.quantization() {
        tracing::info!("note: the source is already quantized ({format}), and the result can be no better than it is");
    }
    let projector = projector(&args, &located)?;
    match budget {
        Some(budget) => convert_to_budget(&args, &source, imatrix, budget)?,
        None => write(&args, ConversionPlan::new(&source, args.encoder(imatrix.as_ref()), args.mix)?)?,
    }
    if let Some((tower, output)) = projector {
        let plan = ConversionPlan::new(&tower, args.encoder(None), args.mix.for_projector())?;
        source::write(&plan, output.path())?;
        tracing::info!("wrote the projector {}, {}", output.path().display(), DecimalBytes(plan.file_bytes()?));
    }
    Ok(())
}

/// A checkpoint's vision tower, and where it goes. A language model is of use without one that cannot be converted.
fn projector(args: &Args, model: &Located) -> anyhow::Result<Option<(Source, Output)>> {
    let Located::Checkpoint(folder) = model else { return Ok(None) };
    if args.no_mmproj || !packwise_convert::has_vision_tower(folder)? {
        return Ok(None);
    }
    let name = format!("mmproj-{}", args.output.file_name().unwrap_or_default().display());
    match source::open_tower(folder) {
        Ok(tower) => {
            Ok(Some((tower, Output::new(&args.output.with_file_name(name), args.imatrix.iter().chain(&args.file))?)))
        }
        Err(error) => {
            tracing::warn!("{error:#}. No projector is written, so the model will not see images");
            Ok(None)
        }
    }
}

impl Args {
    fn encoder<'a>(&self, imatrix: Option<&'a Imatrix>) -> Encoder<'a> {
        Encoder::new(self.threads.unwrap_or_else(source::default_threads), imatrix)
    }

    fn split<'a>(&self, plan: ConversionPlan<'a>) -> ConversionPlan<'a> {
        plan.split(self.split_max_size.unwrap_or(u64::MAX))
    }
}

fn convert_to_budget(args: &Args, source: &Source, given: Option<Imatrix>, budget: Budget) -> anyhow::Result<()> {
    let overhead = args.split(ConversionPlan::lossless(source, args.encoder(given.as_ref()))?).overhead()?;
    let tensor_bytes = budget.tensor_bytes(source, overhead)?;
    let (text, original) = (read_text(args.file.as_deref())?, Original::of(source)?);
    let mut options = Options::default();
    options.threads = args.threads.map(NonZeroUsize::get);
    let mut model = Model::load(&original.file, &options)?;
    ensure!(model.has_logits(), "--bpw and --size measure logits, which an embedding model lacks; use --type");
    let corpus = Corpus::all(&original.file, &text, CALIBRATION_CHUNK.min(model.context()))?;

    // A given matrix may lack some tensors: llama.cpp's leave out the head.
    let measured_on = if given.is_some() { corpus.clone().take(8) } else { corpus.clone() };
    tracing::info!("measuring importance on {} tokens, and then each tensor's sensitivity", measured_on.tokens());
    let measured = with_progress(|progress| calibrate(&mut model, &measured_on, progress))?;
    let imatrix = given.unwrap_or_else(|| measured.clone()).fill_from(measured);
    let encoder = args.encoder(Some(&imatrix));
    let sensitivities =
        with_progress(|progress| Sensitivities::measure(&original.file, source, encoder, &corpus, progress))?;
    let (plan, divergence) = sensitivities.plan(source, encoder, tensor_bytes)?;
    tracing::info!("the best mix that fits should have a mean KL of about {divergence:.4} on that text");
    write(args, plan)
}

fn write(args: &Args, plan: ConversionPlan) -> anyhow::Result<()> {
    let plan = args.split(plan);
    let paths = source::write(&plan, &args.output)?;
    let total = |size: fn(&TensorInfo) -> usize| plan.tensors().iter().map(size).sum::<usize>() as f64;
    let bits = 8.0 * total(TensorInfo::byte_len) / total(TensorInfo::values);
    tracing::info!("wrote {}, {bits:.2} bits per weight", DecimalBytes(plan.file_bytes()?));
    Ok(paths.iter().try_for_each(|path| writeln!(io::stdout(), "{}", path.display()))?)
}

fn parse_bits(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|bits| *bits > 0.0 && *bits <= 32.0).ok_or("give a number of bits up to 32, such as 4.25")
}
