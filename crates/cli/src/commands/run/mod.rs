//! `packwise run`: one answer, or a chat.

mod chat;
mod commands;
mod editor;
mod history;
mod printer;
mod saved_chat;
mod schema;
mod session;
mod settings;
mod transcript;

use std::collections::HashMap;
use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, anyhow, bail};
use packwise_engine::{Limits, Sampling, Scheduler};
use packwise_hub::looks_like_path;
use packwise_text::{ChatTemplate, Tokenizer};

use super::tokenize::load_tokenizer;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs, Opened};
use crate::speculation::SpeculationArgs;
use crate::{exit, input, modelfile};
use history::History;
use schema::Schema;
use session::Session;
use settings::Settings;
use transcript::Transcript;

/// The size of a chat's prefix cache: enough for a recurrent model's state after an image, the question and the answer.
const CHAT_PREFIXES: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a folder, a Hub repository or URL, or a name from `packwise list` [default: HuggingFaceTB/SmolLM2-135M-Instruct]
    ///
    /// A lone argument is the prompt instead if it holds whitespace and does not look like a path.
    model: Option<String>,

    /// What to answer. Piped input is added after it. With neither, a chat begins
    prompt: Option<String>,

    /// Continue the prompt as it is, without the model's chat template
    #[arg(long)]
    raw: bool,

    /// An image to ask about: PNG, JPEG, WebP or GIF. May be given more than once
    #[arg(long, value_name = "FILE")]
    image: Vec<PathBuf>,

    /// A system message
    #[arg(long, value_name = "TEXT", conflicts_with = "raw")]
    system: Option<String>,

    /// How much a thinking model thinks: none, low, medium or high
    #[arg(long, value_name = "LEVEL", conflicts_with = "raw")]
    reasoning_effort: Option<String>,

    /// Answer in JSON that fits this JSON schema: a file, or the schema itself
    #[arg(long, value_name = "FILE")]
    schema: Option<PathBuf>,

    /// The most tokens in an answer [default: until the model ends it]
    #[arg(short = 'n', long, value_name = "N")]
    max_tokens: Option<NonZeroUsize>,

    /// End the answer before this text. May be given more than once
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    stop: Vec<String>,

    /// The most tokens in the prompt and answer together [default: the model's own]
    #[arg(long, value_name = "N")]
    ctx: Option<NonZeroUsize>,

    /// Report token counts and speeds, as is always done in a terminal
    #[arg(short, long)]
    verbose: bool,

    /// Neither read nor save the chat's input history
    #[arg(long, env = "PACKWISE_NO_HISTORY", value_parser = clap::builder::FalseyValueParser::new())]
    no_history: bool,

    #[command(flatten)]
    vision: VisionArgs,

    #[command(flatten)]
    speculation: SpeculationArgs,

    #[command(flatten)]
    sampling: SamplingArgs,

    #[command(flatten)]
    runtime: RuntimeArgs,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Sampling (a model's file may recommend other defaults)")]
struct SamplingArgs {
    /// Temperature; 0 is greedy decoding [default: 0.6]
    #[arg(long, value_name = "T", alias = "temperature", allow_negative_numbers = true)]
    temp: Option<f32>,

    /// Choose among this many tokens; 0 for all [default: 40]
    #[arg(long, value_name = "K")]
    top_k: Option<usize>,

    /// Choose among the fewest tokens that together have this probability [default: 0.95]
    #[arg(long, value_name = "P")]
    top_p: Option<f32>,

    /// Drop tokens whose probability is below this fraction of the highest [default: 0.05]
    #[arg(long, value_name = "P")]
    min_p: Option<f32>,

    /// Divide the logits of the last 64 tokens by this [default: 1]
    #[arg(long, value_name = "X")]
    repeat_penalty: Option<f32>,

    /// Subtract this from a token's logit for each time that it was generated [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    frequency_penalty: Option<f32>,

    /// Subtract this from the logit of each token that was generated [default: 0]
    #[arg(long, value_name = "X", allow_negative_numbers = true)]
    presence_penalty: Option<f32>,

    /// Seed the sampler, to make the answer repeatable
    #[arg(long, value_name = "S")]
    seed: Option<u64>,
}

impl SamplingArgs {
    /// Overrides `sampling` with the flags that were given.
    fn apply_to(&self, mut sampling: Sampling) -> Result<Sampling> {
        sampling.temperature = self.temp.unwrap_or(sampling.temperature);
        sampling.top_k = self.top_k.unwrap_or(sampling.top_k);
        sampling.top_p = self.top_p.unwrap_or(sampling.top_p);
        sampling.min_p = self.min_p.unwrap_or(sampling.min_p);
        sampling.repetition_penalty = self.repeat_penalty.unwrap_or(sampling.repetition_penalty);
        sampling.frequency_penalty = self.frequency_penalty.unwrap_or(sampling.frequency_penalty);
        sampling.presence_penalty = self.presence_penalty.unwrap_or(sampling.presence_penalty);
        sampling.seed = self.seed.or(sampling.seed);
        sampling.validate().map_err(exit::usage)?;
        Ok(sampling)
    }
}

pub(crate) fn run(mut args: Args) -> Result<()> {
    args.sampling.apply_to(Sampling::default())?; // Report a bad flag before any download.
    let (model, prompt) = match (args.model.take(), args.prompt.take()) {
        (Some(lone), None) if lone.contains(char::is_whitespace) && !looks_like_path(&lone) => (None, Some(lone)),
        both => both,
    };
    if let Some(file) = prompt.as_ref().filter(|prompt| prompt.ends_with(".gguf") && Path::new(prompt).is_file()) {
        return Err(exit::usage(format!(
            "{file} is in the place of the prompt; give one model first, and a projector with --mmproj"
        )));
    }
    let schema = args.schema.as_deref().map(Schema::read).transpose()?;
    let images = args.image.iter().map(|path| input::read_image(path)).collect::<Result<Vec<_>>>()?;
    let model = model.as_deref().unwrap_or(source::DEFAULT_MODEL);
    if prompt.is_none() && model.contains(char::is_whitespace) {
        source::resolve(model, Needs::WeightsAndTokenizer)
            .map_err(|error| anyhow!("{error:#}\nIf that was the prompt, name a model before it, or pipe it in."))?;
    }
    let prompt = with_piped_input(prompt.as_deref())?;
    let history = History::new(!args.no_history);
    let (mut session, mut transcript) = start_session(args, model, schema, prompt.is_none())?;
    session.check_settings(&session.settings.clone())?;
    images.iter().try_for_each(|image| session.check_image(image))?;
    match prompt {
        Some(prompt) => session.answer(&mut transcript, &prompt, &images),
        None => chat::run(session, transcript, images, history),
    }
}

/// Loads the model. Flags override what an Ollama model's layers set, and those override the file's own defaults.
fn start_session(args: Args, model: &str, schema: Option<Schema>, is_chat: bool) -> Result<(Session, Transcript)> {
    let Opened { name, file, ollama } = source::open_named(model, Needs::WeightsAndTokenizer)?;
    let defaults = ollama.map(|layers| modelfile::settings(&name, &layers, &file)).transpose()?.unwrap_or_default();
    let settings = Settings {
        sampling: args
            .sampling
            .apply_to(defaults.sampling.unwrap_or_else(|| Sampling::recommended(file.metadata())))?,
        max_tokens: args.max_tokens.map(NonZeroUsize::get).or(defaults.max_tokens),
        stop: [defaults.stop, args.stop].concat(),
        reasoning_effort: args.reasoning_effort,
        schema,
    };

    let context = args.ctx.map(NonZeroUsize::get).or(defaults.context);
    let loaded = args.runtime.load_or_adapt(&file, context, defaults.adapter)?;
    if !loaded.has_logits() {
        bail!(packwise_engine::Error::NoLogits);
    }
    let tokenizer = load_tokenizer(&file)?;
    let template = if args.raw { None } else { ChatTemplate::from_metadata(file.metadata(), &tokenizer)? };
    if template.is_none() && !args.raw {
        if args.system.is_some() {
            bail!("this model has no chat template, so it takes no system message; put that text in the prompt");
        }
        tracing::info!("This model has no chat template, so it will continue your text, as with --raw.");
    }

    let mut limits = Limits::default();
    limits.prefixes = if is_chat { CHAT_PREFIXES } else { 0 };
    let (speculation, options) = (args.speculation.open_for(model, &file)?, args.runtime.options(context));
    let scheduler = Scheduler::new(loaded, limits).speculating(&speculation, &file, &options)?;
    let files = file.paths().map(Path::to_owned).chain(args.runtime.lora.clone()).collect();
    let model = model.to_owned();
    let load_vision =
        move |tokenizer: &Tokenizer| args.vision.load(&model, &file, args.runtime.lora.as_deref(), &options, tokenizer);
    let session = Session {
        name,
        files,
        scheduler,
        tokenizer: Arc::new(tokenizer),
        template,
        vision: None,
        load_vision: Box::new(load_vision),
        settings,
        grammar_compilers: HashMap::new(),
        verbose: args.verbose,
        interrupted: Arc::default(),
    };
    Ok((session, Transcript { system: args.system.or(defaults.system), ..Transcript::default() }))
}

/// The whole prompt, or `None` for a chat.
fn with_piped_input(prompt: Option<&str>) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(prompt.map(str::to_owned));
    }
    // If a script leaves stdin open, the command would seem to hang without this hint.
    let (done, waiting) = mpsc::channel::<()>();
    std::thread::spawn(move || {
        if waiting.recv_timeout(Duration::from_secs(3)) == Err(mpsc::RecvTimeoutError::Timeout) {
            tracing::info!("Waiting for standard input to end. If there is none to come, add </dev/null.");
        }
    });
    let piped = input::read_text(Path::new("-"))?;
    drop(done);
    match (prompt, piped.as_str()) {
        (None, "") => {
            Err(exit::usage("there is no prompt: give one as an argument or through a pipe, or chat in a terminal"))
        }
        (None, text) | (Some(text), "") => Ok(Some(text.to_owned())),
        (Some(prompt), piped) => Ok(Some(format!("{prompt}\n\n{piped}"))),
    }
}
