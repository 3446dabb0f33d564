//! `packwise convert`: a checkpoint or a GGUF file in, a GGUF file out.

use std::io::{self, Write};
use std::num::NonZeroUsize;
use std::path::PathBuf;

use indicatif::DecimalBytes;
use packwise_convert::{Encoder, Importance, Mix, Plan};

use crate::source;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A checkpoint (a folder or owner/repo with safetensors or EXL2 weights), or a GGUF model
    source: String,

    /// The file to write
    #[arg(short, long, value_name = "FILE")]
    output: PathBuf,

    /// F32, F16, BF16, Q8_0, Q6_K, Q5_K_M, Q5_K_S, Q5_1, Q5_0, Q4_K_M, Q4_K_S, Q4_1, Q4_0, IQ4_NL, IQ4_XS, Q3_K_L,
    /// Q3_K_M, Q3_K_S, Q2_K or Q2_K_S
    #[arg(long = "type", value_name = "TYPE", default_value = "Q8_0")]
    mix: Mix,

    /// An importance matrix, from `packwise imatrix` or llama.cpp
    #[arg(long, value_name = "FILE")]
    imatrix: Option<PathBuf>,

    /// Write shards with at most this much tensor data in each, such as 4GB
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    split_max_size: Option<u64>,

    /// Threads to compute with [default: the physical cores that this process may use]
    #[arg(short, long, value_name = "N")]
    threads: Option<NonZeroUsize>,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    let source = source::open_original(&args.source)?;
    let importance = args.imatrix.as_deref().map(|path| Importance::read(path, &source)).transpose()?;
    let encoder = Encoder::new(args.threads.unwrap_or_else(source::default_threads), importance.as_ref());
    let plan = Plan::new(&source, encoder, args.mix)?.split(args.split_max_size.unwrap_or(u64::MAX));
    if let Some(format) = source.quantization() {
        note!("note: the source is already quantized ({format}), and the result can be no better than it is");
    }
    let paths = source::write(&plan, &args.output)?;

    let (bytes, values) = (plan.file_bytes()?, plan.tensors().iter().map(|tensor| tensor.values()).sum::<usize>());
    let tensor_bytes: usize = plan.tensors().iter().map(|tensor| tensor.byte_len()).sum();
    note!("wrote {}, {:.2} bits per weight", DecimalBytes(bytes), 8.0 * tensor_bytes as f64 / values as f64);
    Ok(paths.iter().try_for_each(|path| writeln!(io::stdout(), "{}", path.display()))?)
}

/// A number of bytes, with a decimal unit (`3GB`, `3G`) or a binary one (`3GiB`).
pub(super) fn parse_size(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (prefix, base) =
        unit.strip_suffix("IB").map_or((unit.trim_end_matches('B'), 1000_f64), |prefix| (prefix, 1024.0));
    let power = ["", "K", "M", "G", "T"].iter().position(|&known| known == prefix);
    match (number.trim().parse::<f64>(), power) {
        (Ok(number), Some(power)) if number > 0.0 => Ok((number * base.powi(power as i32)).round() as u64),
        _ => Err("give a size such as 3GB, 2.5GiB or 800MB".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::parse_size;

    #[test]
    fn sizes_are_decimal_unless_they_say_otherwise() {
        for (text, bytes) in [("3GB", 3_000_000_000), ("1.5 gib", 3 << 29), ("800M", 800_000_000), ("12", 12)] {
            assert_eq!(parse_size(text), Ok(bytes));
        }
        for text in ["", "GB", "-1GB", "0", "3,5GB", "3 gigs", "NaN"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }
}
