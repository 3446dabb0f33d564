//! `packwise run`: one answer, or a chat.

mod chat;
mod printer;
mod session;

use std::io::{self, IsTerminal};
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Result, bail};
use packwise_engine::{Limits, Sampling, Scheduler};
use packwise_generation::GenerationParams;
use packwise_text::{ChatInput, ChatTemplate, Message, Role, Tokenizer};

use super::tokenize::load_tokenizer;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};
use crate::speculation::SpeculationArgs;
use crate::{exit, input};
use session::Session;

/// The size of a chat's prefix cache: enough for a recurrent model's state after an image, the question and the answer.
const CHAT_PREFIXES: usize = 4;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// A GGUF file, a folder or a Hub repository [default: HuggingFaceTB/SmolLM2-135M-Instruct]
    ///
    /// A lone argument is the prompt instead if it holds whitespace and names no file.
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

    /// Subtract this from a token's logit for each time that it was generated
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    frequency_penalty: f32,

    /// Subtract this from the logit of each token that was generated
    #[arg(long, value_name = "X", default_value_t = 0.0, allow_negative_numbers = true)]
    presence_penalty: f32,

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
        sampling.frequency_penalty = self.frequency_penalty;
        sampling.presence_penalty = self.presence_penalty;
        sampling.seed = self.seed;
        sampling.validate().map_err(exit::usage)?;
        Ok(sampling)
    }
}

pub(crate) fn run(args: Args) -> Result<()> {
    args.sampling.apply_to(Sampling::default())?; // Report a bad flag before any download.
    let (model, prompt) = match (args.model.as_deref(), args.prompt.as_deref()) {
        (Some(lone), None) if lone.contains(char::is_whitespace) && !Path::new(lone).exists() => (None, Some(lone)),
        both => both,
    };
    let images = args.image.iter().map(|path| input::read_image(path)).collect::<Result<Vec<_>>>()?;
    let prompt = with_piped_input(prompt)?;
    let name = model.unwrap_or(source::DEFAULT_MODEL);
    let file = source::open(name, Needs::WeightsAndTokenizer)?;
    let context = args.ctx.map(NonZeroUsize::get);
    let model = args.runtime.load(&file, context)?;
    if !model.has_logits() {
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

    let mut chat = ChatInput::default();
    chat.messages.extend(args.system.map(|text| Message::new(Role::System, text)));
    if let Some(effort) = &args.reasoning_effort {
        chat.set_reasoning_effort(effort);
    }
    let mut params = GenerationParams::new(args.sampling.apply_to(Sampling::recommended(file.metadata()))?);
    params.max_tokens = args.max_tokens.map_or(usize::MAX, NonZeroUsize::get);
    let mut limits = Limits::default();
    limits.prefixes = if prompt.is_none() { CHAT_PREFIXES } else { 0 };
    let speculation = args.speculation.open_for(name, &file)?;
    let scheduler = Scheduler::new(model, limits);
    let load_vision = {
        let (name, file, lora, options) =
            (name.to_owned(), file.clone(), args.runtime.lora.clone(), args.runtime.options(context));
        move |tokenizer: &Tokenizer| args.vision.load(&name, &file, lora.as_deref(), &options, tokenizer)
    };
    let mut session = Session {
        scheduler: scheduler.speculating(&speculation, &file, &args.runtime.options(context))?,
        tokenizer: Arc::new(tokenizer),
        template,
        vision: None,
        load_vision: Box::new(load_vision),
        params,
        stop: args.stop,
        verbose: args.verbose,
        interrupted: Arc::default(),
    };
    images.iter().try_for_each(|image| session.check_image(image))?;
    match prompt {
        Some(prompt) => session.answer(&mut chat, &prompt, &images),
        None => chat::run(&mut session, chat, images),
    }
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
