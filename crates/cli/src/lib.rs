//! The `packwise` command, as a library so that the binary and the Python package run the same code.
//!
//! Results go to stdout; progress and logs go to stderr. `println!` and `eprintln!` panic when the reader has
//! gone away, so commands write results with `writeln!(stdout, ..)?` and log with `tracing`.

#![forbid(unsafe_code)]
#![deny(clippy::print_stdout, clippy::print_stderr)]

mod commands;
mod exit;
mod input;
mod logging;
mod measuring;
mod output;
mod projector;
mod runtime;
mod source;
mod speculation;
mod terminal;

use std::ffi::OsString;

use clap::Parser;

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
    exit::report(Cli::try_parse_from(args).map_err(Into::into).and_then(|cli| cli.command.run()))
}
