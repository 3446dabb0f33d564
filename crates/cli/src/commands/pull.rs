//! `packwise pull`: gets a model ready to run offline.

use std::io::Write;

use crate::{source, terminal};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A Hugging Face URL, owner/repo, owner/repo:Q4_K_M or owner/repo:file.gguf. For a branch, tag or commit, write owner/repo@REVISION
    model: String,
}

pub(crate) fn run(args: Args) -> anyhow::Result<()> {
    Ok(writeln!(terminal::stdout(), "{}", source::pull(&args.model)?.display())?)
}
