//! `packwise rm`: frees the disk space of pulled models.

use std::io::{self, IsTerminal, Write};

use anyhow::{Result, ensure};
use indicatif::DecimalBytes;
use packwise_hub::{Part, Removal};

use crate::source::{self, Needs};
use crate::terminal::{self, one_line};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// owner/repo for all of a repository, owner/repo:Q4_K_M for one type, or a checkpoint's folder for its conversions
    #[arg(required = true, value_name = "MODEL")]
    models: Vec<String>,

    /// Do not ask first
    #[arg(short, long)]
    yes: bool,
}

pub(crate) fn run(args: Args) -> Result<()> {
    let hub = source::hub(Needs::Container);
    // Every name is checked before anything is deleted.
    let removals = args.models.iter().map(|model| hub.removal(model)).collect::<Result<Vec<Removal>, _>>()?;
    let mut parts: Vec<&Part> = Vec::new();
    for (model, removal) in args.models.iter().zip(&removals) {
        tracing::info!("To delete, of {model}:");
        for part in removal.parts() {
            tracing::info!("  {:>10}  {}  ({})", DecimalBytes(part.bytes).to_string(), part.what, part.path.display());
            if !parts.iter().any(|other| other.path == part.path) {
                parts.push(part);
            }
        }
        removal.kept().iter().for_each(|file| tracing::info!("This was not downloaded, and stays: {}", file.display()));
    }
    let freed = DecimalBytes(parts.iter().map(|part| part.bytes).sum());
    if !args.yes {
        let can_ask = io::stdin().is_terminal() && io::stderr().is_terminal();
        ensure!(can_ask, "nothing was deleted, as there is no terminal to ask in; add --yes to free {freed}");
        write!(io::stderr(), "Python's Hugging Face libraries share this cache. Delete {freed}? [y/N] ")?;
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(terminal::is_yes(&answer), "nothing was deleted");
    }
    removals.into_iter().try_for_each(Removal::execute)?;
    Ok(writeln!(terminal::stdout(), "deleted {}, freeing {freed}", one_line(&args.models.join(", ")))?)
}
