//! One file per command, each with its `Args` and a `run`.

mod inspect;
mod pull;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Show a model's metadata and tensors
    Inspect(inspect::Args),
    /// Download a model, or update it, and print its path
    Pull(pull::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Inspect(args) => inspect::run(args),
            Self::Pull(args) => pull::run(args),
        }
    }
}
