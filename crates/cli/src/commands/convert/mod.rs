//! `packwise convert`: a checkpoint or a GGUF file in, a GGUF file out.

mod calibrated;

use std::io::Write;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use indicatif::DecimalBytes;
use packwise_convert::{ConversionPlan, Encoder, Imatrix, Mix, Source};
use packwise_gguf::TensorInfo;
use packwise_hub::Located;
use packwise_size::parse_size;

use crate::measuring::parse_tokens;
use crate::output::Output;
use crate::source::{self, Needs};
use crate::{exit, terminal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A checkpoint (a folder or owner/repo[@branch] with safetensors weights), or a GGUF model
    source: String,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, IQ4_NL, IQ4_XS, Q3_K_L,
    /// Q3_K_M, Q3_K_S, IQ3_M, IQ3_S, IQ3_XS, IQ3_XXS, Q2_K, Q2_K_S, IQ2_M, IQ2_S, IQ2_XS, IQ2_XXS, or for ternary and
    /// binary models Q2_0 and Q1_0
    #[arg(long = "type", value_name = "TYPE", default_value = "Q8_0")]
    mix: Mix,

    /// Choose the mix of types that is best at this many bits per weight, by measuring each tensor
    #[arg(long, value_name = "BITS", value_parser = parse_bits, group = "budget", conflicts_with = "mix")]
    bpw: Option<f64>,

    /// The same, for a file of at most this size, such as 3GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size, group = "budget", conflicts_with = "mix")]
    size: Option<u64>,

    /// How weights are rounded
    #[arg(long, value_enum, default_value_t)]
    method: Method,

    /// The text to calibrate on [default: if one is needed, text sampled from the model itself]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    /// How many tokens to sample, or with --method gptq to take from --file [default: 16384]
    #[arg(long, value_name = "N", value_parser = parse_tokens)]
    tokens: Option<usize>,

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

#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
enum Method {
    /// Each weight by itself, to its nearest level
    #[default]
    Nearest,
    /// With error feedback from calibration activations: slower, and closer to the original at the same size
    Gptq,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    if args.tokens.is_some() && args.file.is_some() && args.method != Method::Gptq {
        return Err(exit::usage("all of --file is used unless the method is gptq; leave out --tokens"));
    }
    let others = || args.imatrix.iter().chain(&args.file).map(PathBuf::as_path);
    let output = Output::new(&args.output, args.imatrix.iter().chain(&args.file))?;
    let needs = if args.runs_the_model() { Needs::WeightsAndTokenizer } else { Needs::Weights };
    let located = source::locate(&args.source, needs, Some(&output))?;
    if args.split_max_size.is_some() {
        // A plan checks its own shards against the source, but with calibration there is none until that is done.
        others()
            .chain(args.runs_the_model().then(|| located.path()))
            .try_for_each(|input| output.spare_from_shards(input))?;
    }
    let source = source::open_source(&located)?;
    source.files().iter().try_for_each(|file| output.spare(file))?;
    let imatrix = args.imatrix.as_deref().map(|path| Imatrix::read(path, &source)).transpose()?;
    if let Some(format) = source.quantization() {
        tracing::info!("note: the source is already quantized ({format}), and the result can be no better than it is");
    }
    let projector = projector(&args, &located)?;
    if args.runs_the_model() {
        calibrated::convert(&args, &source, imatrix)?;
    } else {
        write(&args, &source, ConversionPlan::new(&source, args.encoder(imatrix.as_ref()), args.mix)?)?;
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
    fn has_budget(&self) -> bool {
        self.bpw.is_some() || self.size.is_some()
    }

    fn runs_the_model(&self) -> bool {
        let lacks_imatrix = self.mix.needs_imatrix() && self.imatrix.is_none();
        self.has_budget()
            || self.method == Method::Gptq
            || self.file.is_some()
            || self.tokens.is_some()
            || lacks_imatrix
    }

    fn encoder<'a>(&self, imatrix: Option<&'a Imatrix>) -> Encoder<'a> {
        Encoder::new(self.threads.unwrap_or_else(source::default_threads), imatrix)
    }

    fn split<'a>(&self, plan: ConversionPlan<'a>) -> ConversionPlan<'a> {
        plan.split(self.split_max_size.unwrap_or(u64::MAX))
    }
}

fn write(args: &Args, source: &Source, plan: ConversionPlan) -> anyhow::Result<()> {
    let plan = args.split(plan);
    let paths = source::write(&plan, &args.output)?;
    let total = |size: fn(&TensorInfo) -> usize| plan.tensors().iter().map(size).sum::<usize>() as f64;
    let bits = 8.0 * total(TensorInfo::byte_len) / total(TensorInfo::values);
    tracing::info!("wrote {}, {bits:.2} bits per weight", DecimalBytes(plan.file_bytes()?));
    if let Some(reason) = args.mix.explain_size(source, plan.tensors()).filter(|_| !args.has_budget()) {
        tracing::info!("note: {reason}. --size chooses types for a size");
    }
    Ok(paths.iter().try_for_each(|path| writeln!(terminal::stdout(), "{}", path.display()))?)
}

fn parse_bits(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|bits| *bits > 0.0 && *bits <= 32.0).ok_or("give a number of bits up to 32, such as 4.25")
}
