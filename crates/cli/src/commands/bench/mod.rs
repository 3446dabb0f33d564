//! `packwise bench`: measures speed as llama-bench does, with random tokens and no sampling.

mod report;

use std::io::{self, Write};
use std::time::Instant;

use anyhow::{Context, ensure};
use packwise_arch::blueprint::Layer;
use packwise_arch::{Description, Role};
use packwise_engine::{Feed, Model, Sequence, Want};
use packwise_gguf::Gguf;
use packwise_kernels::{Cpu, ThreadPool};
use serde_json::{Map, Value};

use crate::device;
use crate::runtime::RuntimeArgs;
use crate::source;
use crate::terminal::printable;

/// The length of the prompt whose first token is timed.
const SHORT_PROMPT: usize = 12;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A file, a folder, owner/repo, owner/repo:Q4_K_M or owner/repo:file.gguf
    model: String,

    /// Tokens to prefill; 0 skips the phase
    #[arg(short = 'p', long, value_name = "N", default_value_t = 512)]
    prompt: u32,

    /// Tokens to decode; 0 skips the phase
    #[arg(short = 'n', long, value_name = "N", default_value_t = 128)]
    tokens: u32,

    /// Tokens already in the KV cache when each run starts
    #[arg(short, long, value_name = "N", default_value_t = 0)]
    depth: u32,

    /// Runs of each phase; the median is reported
    #[arg(short, long, value_name = "N", default_value_t = 3, value_parser = clap::value_parser!(u32).range(1..))]
    runs: u32,

    /// Sequences to run together; rates are their total
    #[arg(long, value_name = "B", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=1024))]
    batch: u32,

    /// Tokens per sequence in each decode step, all with logits, as when draft tokens are verified
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u32).range(1..=256))]
    width: u32,

    /// Print one JSON object
    #[arg(long)]
    json: bool,

    /// Try the GPU afresh, and print the machine, the trial and the rates as one block for a bug report
    #[arg(long, conflicts_with = "json")]
    report: bool,

    /// Print a line when ready, wait for a line before each run, and print each run's rate
    #[arg(long, hide = true)]
    paced: bool,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

struct Bench {
    model: Model,
    random: fastrand::Rng,
    paced: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let [prompt, tokens, depth, runs, batch, width] =
        [args.prompt, args.tokens, args.depth, args.runs, args.batch, args.width].map(|n| n as usize);
    let steps = tokens.div_ceil(width);
    let file = source::open(&args.model, source::Needs::Weights)?;
    let mut options = args.runtime.options_for(&file, None)?;
    let choice = device::choose(&file, &mut options, args.report)?;
    let path = file.path().to_owned();
    drop(file);

    // The time to the first token counts opening the file, but not downloading or converting it, or choosing a device.
    let start = Instant::now();
    let file = Gguf::open(path)?;
    let model = args.runtime.load_as_chosen(&file, &options, &choice)?;
    let mut bench = Bench { model, random: fastrand::Rng::with_seed(0), paced: args.paced };
    if args.report {
        // This comes first, so that it is there if the runs fail.
        let lines = report::lines(&file, &mut bench.model, &choice)?;
        writeln!(io::stdout(), "{}\n", printable(&lines.join("\n")))?;
    }
    let (needed, context) = (depth + prompt.max(steps * width), bench.model.context());
    ensure!(
        needed <= context,
        "this needs a context of {needed} tokens, but the model's is {context}; lower -p, -n or -d"
    );
    bench.forward_random(&mut [bench.model.sequence()], SHORT_PROMPT.min(context), Want::Last)?;
    let first_token = start.elapsed().as_secs_f64();

    bench.forward_random(&mut [bench.model.sequence()], 1, Want::Last)?;
    let mut starts = vec![bench.model.sequence(); batch];
    if depth > 0 {
        bench.forward_random(&mut starts, depth, Want::Last)?;
    }
    bench.announce("ready")?;
    let prefill = (prompt > 0).then(|| bench.rate(&starts, runs, 1, prompt, Want::Last)).transpose()?;
    let work_before = bench.model.gpu().map(|gpu| gpu.work());
    let decode = (tokens > 0).then(|| bench.rate(&starts, runs, steps, width, Want::All)).transpose()?;

    if args.paced {
        // The bandwidth is measured below, and must not disturb the other engine's last run.
        io::stdin().read_line(&mut String::new())?;
    }
    let mut report = Map::new();
    report.extend(prefill.map(|(rate, _)| ("prefill_tok_s".into(), rate.into())));
    report.extend(decode.map(|(rate, _)| ("decode_tok_s".into(), rate.into())));
    report.insert("peak_rss_bytes".into(), peak_rss().into());
    report.insert("kv_bytes".into(), prefill.iter().chain(&decode).map(|&(_, bytes)| bytes).max().into());
    report.insert("first_token_s".into(), first_token.into());
    report.insert("threads".into(), bench.model.threads().into());
    report.insert("tuning".into(), bench.model.tuning().into());
    if let Some((rate, last_bytes)) = decode {
        let cache_bytes = (starts.iter().map(Sequence::bytes).sum::<usize>() + last_bytes) / 2;
        let (weight_bytes, always_read) = weights_per_step(&file, bench.model.description(), batch * width);
        let bandwidth = if let Some((gpu, before)) = bench.model.gpu().zip(work_before) {
            let (work, all_steps) = (gpu.work(), runs * steps);
            report.insert("gpu_dispatches".into(), ((work.dispatches - before.dispatches) / all_steps).into());
            report.insert("gpu_weight_bytes".into(), ((work.weight_bytes - before.weight_bytes) / all_steps).into());
            gpu.copy_bandwidth().context("cannot measure the GPU's bandwidth")?
        } else {
            let cpu = Cpu::new(ThreadPool::shared(bench.model.threads())?)?;
            (0..5).map(|_| cpu.read_bandwidth(&always_read)).fold(0.0, f64::max)
        };
        let in_use = (weight_bytes + cache_bytes as f64) * rate / (batch * width) as f64;
        report.insert("bandwidth_bytes_s".into(), bandwidth.into());
        report.insert("bandwidth_share".into(), (in_use / bandwidth).into());
    }
    if args.json {
        writeln!(io::stdout(), "{}", Value::Object(report))?
    } else {
        print_table(&report)?
    }
    Ok(())
}

impl Bench {
    fn announce(&self, line: impl std::fmt::Display) -> io::Result<()> {
        if self.paced { writeln!(io::stdout(), "{line}") } else { Ok(()) }
    }

    fn forward_random(&mut self, sequences: &mut [Sequence], count: usize, want: Want) -> anyhow::Result<()> {
        let vocabulary = self.model.vocabulary() as u32;
        let tokens: Vec<u32> = (0..count * sequences.len()).map(|_| self.random.u32(..vocabulary)).collect();
        let feeds =
            sequences.iter_mut().zip(tokens.chunks(count)).map(|(sequence, tokens)| Feed::new(sequence, tokens, want));
        std::hint::black_box(self.model.forward(&mut feeds.collect::<Vec<_>>())?);
        Ok(())
    }

    /// The median rate of runs that each continue from `starts`, and the KV cache's size at the end of one.
    fn rate(
        &mut self,
        starts: &[Sequence],
        runs: usize,
        steps: usize,
        width: usize,
        want: Want,
    ) -> anyhow::Result<(f64, usize)> {
        let (mut rates, mut bytes) = (Vec::new(), 0);
        for _ in 0..runs {
            let mut sequences = starts.to_vec();
            if self.paced {
                io::stdin().read_line(&mut String::new())?;
            }
            let start = Instant::now();
            (0..steps).try_for_each(|_| self.forward_random(&mut sequences, width, want))?;
            rates.push((steps * width * starts.len()) as f64 / start.elapsed().as_secs_f64());
            self.announce(rates[rates.len() - 1])?;
            bytes = self.model.usage().bytes;
        }
        rates.sort_by(f64::total_cmp);
        Ok(((rates[(runs - 1) / 2] + rates[runs / 2]) / 2.0, bytes))
    }
}

/// The bytes of weights that one step reads, if tokens choose their experts at random, and those it always reads.
fn weights_per_step<'a>(file: &'a Gguf, description: &Description, batch: usize) -> (f64, Vec<&'a [u8]>) {
    let blueprint = description.blueprint();
    let experts = blueprint.layers.iter().find_map(Layer::experts);
    let share =
        experts.map_or(1.0, |experts| 1.0 - (1.0 - experts.used as f64 / experts.count as f64).powi(batch as i32));
    let (mut bytes, mut always_read) = (0.0, Vec::new());
    for (index, link) in description.links().iter().enumerate() {
        let is_head = blueprint.head.is_some_and(|head| head.weight.0 == index);
        // A fused tensor counts once, with its first part.
        let is_counted = (link.role != Role::Table || is_head) && link.storage.first_row.unwrap_or(0) == 0;
        let Some(tensor) = file.tensor(&link.tensor).filter(|_| is_counted) else { continue };
        if link.shape.len() == 3 && !link.stacks_heads() {
            bytes += share * tensor.byte_len() as f64;
        } else {
            bytes += tensor.byte_len() as f64;
            always_read.push(tensor.data());
        }
    }
    (bytes, always_read)
}

/// The peak resident set size, which is available only on Linux.
fn peak_rss() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let kibibytes = status.lines().find_map(|line| line.strip_prefix("VmHWM:"))?.split_whitespace().next()?;
    Some(kibibytes.parse::<u64>().ok()? * 1024)
}

fn print_table(report: &Map<String, Value>) -> io::Result<()> {
    let rows = [
        ("prefill", "prefill_tok_s", 1.0, 1, "tokens/s"),
        ("decode", "decode_tok_s", 1.0, 1, "tokens/s"),
        ("first token", "first_token_s", 1e3, 0, "ms from opening the file, for a short prompt"),
        ("memory bandwidth", "bandwidth_bytes_s", 1e-9, 1, "GB/s"),
        ("  used by decode", "bandwidth_share", 100.0, 0, "%"),
        ("GPU dispatches", "gpu_dispatches", 1.0, 0, "in a decode step"),
        ("  weights read", "gpu_weight_bytes", 1e-6, 1, "MB"),
        ("peak memory", "peak_rss_bytes", 1e-6, 0, "MB, the mapped file included"),
        ("  of it KV cache", "kv_bytes", 1e-6, 0, "MB"),
        ("threads", "threads", 1.0, 0, ""),
    ];
    for (label, key, scale, digits, unit) in rows {
        if let Some(value) = report.get(key).and_then(Value::as_f64) {
            writeln!(io::stdout(), "{}", format!("{label:<17}{:>9.digits$} {unit}", value * scale).trim_end())?;
        }
    }
    let choices = report.get("tuning").and_then(Value::as_array).into_iter().flatten().filter_map(Value::as_str);
    for (index, choice) in choices.enumerate() {
        let heading = if index == 0 { "\nchosen paths, which PACKWISE_TUNING can pin:\n" } else { "" };
        writeln!(io::stdout(), "{heading}  {choice}")?;
    }
    Ok(())
}
