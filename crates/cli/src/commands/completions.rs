//! `packwise completions`: a shell's completion script.

use std::io::{self, Write};

use clap::CommandFactory;

#[derive(clap::Args)]
pub(crate) struct Args {
    shell: clap_complete::Shell,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    // The generator panics if a write fails, so it is not given stdout.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut crate::Cli::command(), "packwise", &mut script);
    Ok(io::stdout().write_all(&script)?)
}
