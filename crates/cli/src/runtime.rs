//! The flags shared by every command that runs a model.

use std::num::NonZeroUsize;

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Running the model")]
pub(crate) struct RuntimeArgs {
    /// Threads to compute with [default: the physical cores that this process may use]
    #[arg(short = 't', long, value_name = "N")]
    pub threads: Option<NonZeroUsize>,

    /// Compute in float32 throughout, instead of quantizing activations (slower)
    #[arg(long)]
    pub exact: bool,
}
