//! The `packwise` command, as a library so that the binary and the Python package run the same code.
//!
//! Results go to stdout; progress and logs go to stderr. `println!` and `eprintln!` panic when the reader has
//! gone away, so commands write results with `writeln!(terminal::stdout(), ..)?` and log with `tracing`.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod commands;
mod device;
mod exit;
mod input;
mod logging;
mod measuring;
mod modelfile;
mod output;
mod progress;
mod projector;
mod runtime;
mod source;
mod speculation;
mod switching;
mod terminal;

use std::ffi::OsString;

use clap::Parser;
use clap::error::{ContextKind, ErrorKind};

pub use self::device::set_launcher;

/// Run GGUF models with their weights left packed.
#[derive(Parser)]
#[command(name = "packwise", bin_name = "packwise", version, max_term_width = 120)]
struct Cli {
    #[command(subcommand)]
    command: commands::Command,
}

/// Runs one command line, whose first item is the program's name, and returns the exit code:
/// 0 for success, 1 for an error, 2 for a usage error and 3 when `compare` finds a fault.
pub fn main(args: impl IntoIterator<Item = impl Into<OsString> + Clone>) -> u8 {
    logging::init();
    let args: Vec<OsString> = args.into_iter().map(Into::into).collect();
    exit::report(match &args[..] {
        // clap would put even a hidden command in the shells' completions.
        [_, command, model] if command == device::child::COMMAND => device::child::run(model.as_ref()),
        _ => parse(args).and_then(|cli| cli.command.run()),
    })
}

fn parse(args: Vec<OsString>) -> anyhow::Result<Cli> {
    Cli::try_parse_from(&args).map_err(|error| {
        // This covers help too, since clap takes llama.cpp's `-hf` for `-h`.
        let words: Vec<String> = args.iter().map(|arg| arg.to_string_lossy().into_owned()).collect();
        let is_extra_word = error.kind() == ErrorKind::UnknownArgument
            && words.get(1).is_some_and(|command| command == "run")
            && error.get(ContextKind::InvalidArg).is_some_and(|word| !word.to_string().starts_with('-'));
        match switching::advice(&words) {
            Some(advice) => exit::usage(advice),
            None if is_extra_word => exit::usage(
                "run takes one MODEL and one PROMPT: put quotes around a prompt or a path that has spaces, and give \
                 each value its own flag",
            ),
            None => error.into(),
        }
    })
}
