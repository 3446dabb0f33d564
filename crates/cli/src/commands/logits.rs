//! `packwise logits`: saves a model's raw output, to compare with another engine's.

use std::io::{self, BufWriter, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, ensure};
use packwise_arch::Description;
use packwise_engine::{Feed, Model, PromptImages, Want};
use packwise_gguf::Gguf;

use super::tokenize::load_tokenizer;
use crate::input;
use crate::output::Output;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file, a folder, owner/repo, owner/repo:Q4_K_M or owner/repo:file.gguf
    model: String,

    /// Token ids, separated by commas
    #[arg(long, value_name = "1,2,3", value_delimiter = ',', required = true, value_parser = token_id)]
    ids: Vec<u32>,

    /// Where to write the float32 array [tokens, vocabulary], in NumPy's format
    #[arg(short, long, value_name = "FILE.npy")]
    output: PathBuf,

    /// Write the pooled embedding, [1, width], instead
    #[arg(long, conflicts_with = "step")]
    embedding: bool,

    /// An image, for whose tokens the ids have the model's image token. May be given more than once
    #[arg(long, value_name = "FILE", conflicts_with = "embedding")]
    image: Vec<PathBuf>,

    /// Feed this many tokens at a time; 1 uses the decode kernels [default: all at once]
    #[arg(long, value_name = "N")]
    step: Option<NonZeroUsize>,

    /// The context to run with [default: the number of ids, up to the model's own]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZeroUsize>,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

/// Takes the spaces and brackets of a pasted list too.
fn token_id(text: &str) -> Result<u32, std::num::ParseIntError> {
    text.trim().trim_matches(['[', ']']).trim().parse()
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let target = Output::new(
        &args.output,
        args.runtime.lora.iter().chain(&args.image).chain(&args.vision.mmproj.clone().map(PathBuf::from)),
    )?;
    let file = source::open_sparing(&args.model, Needs::Weights, Some(&target))?;

    // LongRoPE depends on the context. One that just fits gives the logits that transformers gives.
    let fitting = Description::from_gguf(&file).ok().map(|model| model.blueprint().context.min(args.ids.len()));
    let mut model = args.runtime.load(&file, args.ctx.map(NonZeroUsize::get).or(fitting))?;
    let mut output = BufWriter::new(target.stage()?);
    let written = if args.embedding {
        let embedding = model.embed(&[&args.ids])?.concat();
        write_header(&mut output, 1, embedding.len()).and_then(|()| write_row(&mut output, &embedding))
    } else {
        ensure!(model.has_logits(), "this is an embedding model, which has no logits; add --embedding");
        let images = encode_images(&args, &file, &model)?;
        write_logits(&mut model, &args, &images, &mut output)?
    };
    let staged = written.and_then(|()| output.into_inner().map_err(io::IntoInnerError::into_error));
    Ok(staged.with_context(|| target.failure())?.commit()?)
}

fn encode_images(args: &Args, file: &Gguf, model: &Model) -> anyhow::Result<PromptImages> {
    if args.image.is_empty() {
        return Ok(PromptImages::default());
    }
    let files = args.image.iter().map(|path| input::read_image(path)).collect::<anyhow::Result<Vec<_>>>()?;
    let (lora, options) = (args.runtime.lora.as_deref(), args.runtime.options(None));
    let vision = args.vision.load(&args.model, file, lora, &options, &load_tokenizer(file)?)?;
    let mut images = vision.place(&args.ids, &files)?;
    images.encode(model)?;
    Ok(images)
}

fn write_logits(
    model: &mut Model,
    args: &Args,
    images: &PromptImages,
    output: &mut impl Write,
) -> anyhow::Result<io::Result<()>> {
    let mut written = write_header(output, args.ids.len(), model.vocabulary());
    let mut sequence = model.sequence();
    while sequence.len() < args.ids.len() {
        let start = sequence.len();
        let end = args.step.map_or(args.ids.len(), |step| images.chunk_end(start..start.saturating_add(step.get())));
        let tokens = &args.ids[start..end.min(args.ids.len())];
        model.forward_each(
            &mut [Feed::new(&mut sequence, tokens, Want::All).with_images(images)],
            None,
            |_, _, row| {
                if written.is_ok() {
                    written = write_row(output, row);
                }
            },
        )?;
    }
    Ok(written)
}

fn write_header(output: &mut impl Write, rows: usize, columns: usize) -> io::Result<()> {
    // With the ten bytes before it and its newline, the text fills 128 bytes, which keeps the data aligned.
    let text = format!("{{'descr': '<f4', 'fortran_order': False, 'shape': ({rows}, {columns}), }}");
    output.write_all(b"\x93NUMPY\x01\x00")?;
    output.write_all(&118_u16.to_le_bytes())?;
    writeln!(output, "{text:117}")
}

fn write_row(output: &mut impl Write, row: &[f32]) -> io::Result<()> {
    row.iter().try_for_each(|value| output.write_all(&value.to_le_bytes()))
}
