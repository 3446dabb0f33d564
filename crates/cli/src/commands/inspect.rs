//! `packwise inspect`: what a file holds. It reads only the container, so it works on any architecture.

use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};

use indicatif::{DecimalBytes, HumanCount};
use packwise_gguf::{Gguf, TensorType, Value};
use serde_json::json;

use crate::source::{self, Needs};
use crate::terminal::{self, one_line};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a folder, owner/repo, owner/repo:Q4_K_M or owner/repo:file.gguf
    model: String,

    /// Print everything, with no value shortened, as one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let file = source::open(&args.model, Needs::Container)?;
    let mut out = BufWriter::new(terminal::stdout());
    if args.json {
        writeln!(out, "{}", as_json(&file))?;
    } else {
        write_summary(&mut out, &file)?;
        write_contents(&mut out, &file)?;
    }
    Ok(out.flush()?)
}

#[derive(Default)]
struct Totals {
    tensors: usize,
    parameters: u64,
    bytes: u64,
}

impl Totals {
    fn add(&mut self, tensor: &packwise_gguf::Tensor) {
        self.tensors += 1;
        self.parameters += tensor.values() as u64;
        self.bytes += tensor.byte_len() as u64;
    }

    fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes as f64 / self.parameters.max(1) as f64
    }
}

/// The totals for the whole file, and for each type.
fn totals(file: &Gguf) -> (Totals, BTreeMap<TensorType, Totals>) {
    let (mut total, mut by_type) = (Totals::default(), BTreeMap::<_, Totals>::new());
    for tensor in file.tensors() {
        total.add(tensor);
        by_type.entry(tensor.kind()).or_default().add(tensor);
    }
    (total, by_type)
}

fn text<'a>(file: &'a Gguf, key: &str) -> Option<&'a str> {
    file.metadata().optional(key).ok().flatten()
}

fn write_summary(out: &mut impl Write, file: &Gguf) -> io::Result<()> {
    let (total, by_type) = totals(file);
    for path in file.paths() {
        writeln!(out, "file          {}", one_line(&path.to_string_lossy()))?;
    }
    for (label, key) in [("name", "general.name"), ("architecture", "general.architecture")] {
        if let Some(value) = text(file, key) {
            writeln!(out, "{label:13} {}", value.escape_debug())?;
        }
    }
    writeln!(out, "format        GGUF version {}", file.version())?;
    writeln!(out, "parameters    {}", HumanCount(total.parameters))?;
    writeln!(out, "size          {}, {:.2} bits per weight", DecimalBytes(file.file_bytes()), total.bits_per_weight())?;
    for (kind, of_type) in by_type {
        let percent = 100.0 * of_type.bytes as f64 / total.bytes.max(1) as f64;
        let size = DecimalBytes(of_type.bytes).to_string();
        writeln!(out, "  {kind:8} {:5} tensors {size:>11} {percent:5.1}%", of_type.tensors)?;
    }
    Ok(())
}

/// Names come from the file, so control characters are escaped before they reach a terminal.
fn write_contents(out: &mut impl Write, file: &Gguf) -> io::Result<()> {
    writeln!(out, "\nmetadata")?;
    for (key, value) in file.metadata().iter() {
        writeln!(out, "  {:44} {value}", key.escape_debug().to_string())?;
    }
    writeln!(out, "\ntensors (the length of a row comes first)")?;
    for tensor in file.tensors() {
        writeln!(out, "  {:44} {:8} {:?}", tensor.name().escape_debug().to_string(), tensor.kind(), tensor.dims())?;
    }
    Ok(())
}

fn as_json(file: &Gguf) -> serde_json::Value {
    let (total, by_type) = totals(file);
    let types = by_type.iter().map(|(kind, Totals { tensors, parameters, bytes })| {
        (kind.name(), json!({"tensors": tensors, "parameters": parameters, "bytes": bytes}))
    });
    let tensors = file.tensors().iter().map(|tensor| {
        json!({
            "name": tensor.name(),
            "type": tensor.kind().name(),
            "shape": tensor.dims(),
            "bytes": tensor.byte_len(),
            "shard": file.paths().position(|path| path == tensor.path()),
            "offset": tensor.offset(),
        })
    });
    let metadata = file.metadata().iter().map(|(key, value)| (key, value_as_json(value)));
    json!({
        "files": file.paths().map(|path| path.to_string_lossy()).collect::<Vec<_>>(),
        "version": file.version(),
        "name": text(file, "general.name"),
        "architecture": text(file, "general.architecture"),
        "parameters": total.parameters,
        "file_bytes": file.file_bytes(),
        "bits_per_weight": total.bits_per_weight(),
        "types": serde_json::Value::from_iter(types),
        "metadata": serde_json::Value::from_iter(metadata),
        "tensors": serde_json::Value::from_iter(tensors),
    })
}

/// JSON has no infinity and no NaN, so they become null.
fn value_as_json(value: &Value) -> serde_json::Value {
    match value {
        Value::Bool(flag) => json!(flag),
        Value::String(text) => json!(text),
        Value::Array(array) => array.iter().map(|item| value_as_json(&item)).collect(),
        number => number.as_integer().map_or_else(|| json!(number.as_float()), |integer| json!(integer)),
    }
}
