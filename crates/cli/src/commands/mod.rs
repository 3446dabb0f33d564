//! One file per command, each with its `Args` and a `run`.

mod bench;
mod compare;
mod completions;
mod convert;
mod imatrix;
mod inspect;
mod list;
mod logits;
mod perplexity;
mod ps;
mod pull;
mod rm;
mod run;
mod serve;
mod tokenize;

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Answer a prompt, or chat
    Run(run::Args),
    /// Serve models to OpenAI clients, with a chat page
    Serve(serve::Args),
    /// Show the models that a running server has loaded
    Ps(ps::Args),
    /// Show a model's metadata and tensors
    Inspect(inspect::Args),
    /// Save a model's logits for some token ids
    Logits(logits::Args),
    /// Measure a model's speed and memory
    Bench(bench::Args),
    /// Download a model, or update it, and print its path
    Pull(pull::Args),
    /// List the models that have been pulled, with their sizes
    #[command(alias = "ls")]
    List(list::Args),
    /// Delete models from the cache, with their conversions
    Rm(rm::Args),
    /// Show the tokens of a text or a conversation
    Tokenize(tokenize::Args),
    /// Convert a checkpoint or a GGUF file to a GGUF file of any type
    Convert(convert::Args),
    /// Measure an importance matrix on a text, for better quantization
    Imatrix(imatrix::Args),
    /// Measure how well a model predicts a text
    Perplexity(perplexity::Args),
    /// Check versions of a model against a reference, and measure what they lose
    Compare(compare::Args),
    /// Print a shell's completion script
    Completions(completions::Args),
}

impl Command {
    pub(crate) fn run(self) -> anyhow::Result<()> {
        match self {
            Self::Run(args) => run::run(args),
            Self::Serve(args) => serve::run(args),
            Self::Ps(args) => ps::run(args),
            Self::Inspect(args) => inspect::run(args),
            Self::Logits(args) => logits::run(args),
            Self::Bench(args) => bench::run(args),
            Self::Pull(args) => pull::run(args),
            Self::List(args) => list::run(args),
            Self::Rm(args) => rm::run(args),
            Self::Tokenize(args) => tokenize::run(args),
            Self::Completions(args) => completions::run(args),
            Self::Convert(args) => convert::run(args),
            Self::Imatrix(args) => imatrix::run(args),
            Self::Perplexity(args) => perplexity::run(args),
            Self::Compare(args) => compare::run(args),
        }
    }
}
