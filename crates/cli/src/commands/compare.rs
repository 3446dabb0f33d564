//! `packwise compare`: whether a file is a sound version of a model, and what it loses.

use std::io::Write;
use std::path::PathBuf;

use packwise_gguf::Gguf;
use packwise_measure::{Corpus, Subject, compare_with_projectors};
use packwise_size::parse_size;

use crate::exit::Exit;
use crate::measuring::{ChunkArgs, read_text};
use crate::output::Output;
use crate::progress::with_progress;
use crate::projector::TowerSource;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs, Original};
use crate::terminal;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The model to measure against: a checkpoint or a GGUF model
    reference: String,

    /// One or more versions of it. The exit code is 3 if any has a fault
    #[arg(required = true, value_name = "CANDIDATE")]
    candidates: Vec<String>,

    /// The text to run them on; - is standard input [default: a short built-in text, which `convert` never calibrates on]
    #[arg(short, long, value_name = "FILE")]
    file: Option<PathBuf>,

    #[command(flatten)]
    chunks: ChunkArgs,

    /// Recommend the best candidate whose file and KV cache for --ctx tokens fit in this much memory, such as 8GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    memory: Option<u64>,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Also write a report with plots, as one web page
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let page =
        args.html.as_ref().map(|path| Output::new(path, args.file.iter().chain(&args.runtime.lora))).transpose()?;
    let text = read_text(args.file.as_deref())?;
    let names = || [&args.reference].into_iter().chain(&args.candidates);
    let located = names().map(|name| source::locate(name, Needs::WeightsAndTokenizer, page.as_ref()));
    let located = located.collect::<anyhow::Result<Vec<_>>>()?;
    let originals = located.iter().map(source::open_unquantized).collect::<anyhow::Result<Vec<_>>>()?;
    let subject = |(name, original): (&String, &Original)| Subject { name: name.clone(), file: original.file.clone() };
    let subjects: Vec<Subject> = names().zip(&originals).map(subject).collect();

    let (reference, candidates) = (&subjects[0], &subjects[1..]);
    let length = args.chunks.length(&reference.file, 2048)?;
    let corpus = args.chunks.limit(Corpus::all(&reference.file, &text, length)?);
    let options = args.runtime.options_for(&reference.file, Some(length))?;
    let towers = subjects.iter().map(|subject| tower(subject, page.as_ref()));
    let towers = towers.collect::<anyhow::Result<Vec<_>>>()?;
    let mut comparison = with_progress("comparing", |progress| {
        compare_with_projectors(reference, candidates, &towers, (&text, &corpus), &options, progress)
    })?;

    if let Some(bytes) = args.memory {
        comparison.recommend_within(bytes);
    }
    if let Some(page) = &page {
        page.write(&comparison.to_html())?;
    }
    let report = if args.json { format!("{}\n", comparison.to_json()) } else { comparison.to_string() };
    let mut stdout = terminal::stdout();
    let written = stdout.write_all(report.as_bytes()).and_then(|()| stdout.flush());
    if comparison.found_a_fault() { Err(Exit(3).into()) } else { Ok(written?) }
}

/// The file with a model's vision tower, at its original precision.
fn tower(subject: &Subject, page: Option<&Output>) -> anyhow::Result<Option<Gguf>> {
    let file = match TowerSource::of(&subject.name, &subject.file)? {
        None => return Ok(None),
        Some(TowerSource::Checkpoint(folder)) => match source::open_tower(&folder) {
            Ok(tower) => Original::of(&tower)?.file,
            Err(error) => {
                tracing::warn!("{error:#}. That of {} is not compared", subject.name);
                return Ok(None);
            }
        },
        Some(source) => source.open()?,
    };
    page.map_or(Ok(()), |page| page.spare(file.path()))?;
    Ok(Some(file))
}
