//! A loaded model that answers one message at a time. The prefix cache spares it from prefilling earlier turns again.

use std::collections::hash_map::{Entry, HashMap};
use std::io::{self, IsTerminal};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow};
use packwise_engine::Scheduler;
use packwise_generation::{
    FinishReason, Finished, Generation, GenerationInput, GrammarCompiler, Guidance, TokenUsage, Vision, VisionError,
};
use packwise_text::{ChatInput, ChatTemplate, ImageData, Message, Reply, Role, Tokenizer};

use super::printer::{ReplyPrinter, print_dimmed};
use super::schema::Schema;
use super::settings::Settings;
use super::transcript::Transcript;

type VisionLoader = dyn Fn(&Tokenizer) -> Result<Vision>;

pub(super) struct Session {
    pub name: String,
    /// The model and its adapter, which no output may replace.
    pub files: Vec<PathBuf>,
    pub scheduler: Scheduler<Generation<ReplyPrinter>>,
    pub tokenizer: Arc<Tokenizer>,
    /// Without one, each message is continued as raw text.
    pub template: Option<ChatTemplate>,
    /// It is loaded for the first image.
    pub vision: Option<Vision>,
    pub load_vision: Box<VisionLoader>,
    pub settings: Settings,
    /// By the control tokens that a reply shows. Each takes up to a second to make.
    pub grammar_compilers: HashMap<Vec<u32>, GrammarCompiler>,
    pub verbose: bool,
    /// Set this to stop the answer.
    pub interrupted: Arc<AtomicBool>,
}

impl Session {
    /// Fails unless the model can see this image. Call it for each image before [`answer`](Self::answer).
    pub fn check_image(&mut self, image: &ImageData) -> Result<()> {
        let vision = match &self.vision {
            Some(vision) => vision,
            None => self.vision.insert((self.load_vision)(&self.tokenizer)?),
        };
        Ok(vision.check(image)?)
    }

    /// Fails unless answers can be generated with these settings.
    pub fn check_settings(&mut self, settings: &Settings) -> Result<()> {
        self.guidance(settings.schema.as_ref(), &Reply::plain(&[])).map(drop)
    }

    /// Prints the answer to `text` and its images, and adds both to the transcript. After an error, neither is added.
    pub fn answer(&mut self, transcript: &mut Transcript, text: &str, images: &[ImageData]) -> Result<()> {
        let (started, context) = (Instant::now(), self.scheduler.context());
        let mut extended = transcript.clone();
        let mut message = Message::new(Role::User, text);
        message.prepend_images(images.to_vec());
        extended.messages.push(message);
        let mut input = self.fit(&mut extended, text, images)?;
        input.guidance = self.guidance(self.settings.schema.clone().as_ref(), &input.reply)?;
        if extended.start > transcript.start {
            let (dropped, turns) =
                (extended.turns_before(extended.start), extended.turns_before(transcript.messages.len()));
            tracing::info!(
                "The context of {context} tokens is nearly full, so the oldest turns are dropped: {dropped} of {turns} so \
                 far. /save keeps them all."
            );
        }

        let Finished { sink: printer, result, usage, first_token_at, .. } = self.generate(input)?;
        let reason = result?;
        extended.messages.push(printer.finish()?);
        if reason == FinishReason::Length && self.settings.max_tokens.is_none_or(|most| usage.generated < most) {
            tracing::info!("The answer stops here because the context of {context} tokens is full. See --ctx.");
        } else if reason == FinishReason::Length && self.settings.schema.is_some() {
            tracing::warn!("the answer reached --max-tokens, so its JSON may be incomplete");
        }
        if let Some(first) = first_token_at.filter(|_| self.verbose || io::stderr().is_terminal()) {
            print_statistics(usage, first - started, first.elapsed());
        }
        *transcript = extended;
        Ok(())
    }

    /// The prompt, after moving the transcript's start past the turns that leave no room for an answer.
    fn fit(&self, transcript: &mut Transcript, text: &str, images: &[ImageData]) -> Result<GenerationInput> {
        let context = self.scheduler.context();
        let input_from = |start| self.input(transcript.messages_from(start), text, images);
        let tokens = |start| match input_from(start) {
            Ok(input) => input.prompt.len(),
            Err(VisionError::Text(packwise_text::Error::TooLong { .. }) | VisionError::TooManyImages(_)) => usize::MAX,
            // Dropping turns is no remedy for any other error, which is reported below.
            Err(_) => 0,
        };
        let has_earlier_turns = self.template.is_some() && transcript.messages.len() > 1;
        let start =
            if has_earlier_turns { transcript.fitting_start(context, self.settings.max_tokens, tokens) } else { 0 };
        let too_long = |tokens| {
            anyhow!(
                "the prompt has {tokens} tokens, but the context holds {context}, the answer included; \
                 shorten the prompt or raise --ctx"
            )
        };
        let input = match input_from(start) {
            Ok(input) if input.prompt.len() >= context => return Err(too_long(input.prompt.len())),
            Err(VisionError::Text(packwise_text::Error::TooLong { tokens })) => return Err(too_long(tokens)),
            other => other?,
        };
        transcript.start = start;
        Ok(input)
    }

    fn guidance(&mut self, schema: Option<&Schema>, reply: &Reply) -> Result<Guidance> {
        let Some(schema) = schema else { return Ok(Guidance::Free) };
        let compiler = match self.grammar_compilers.entry(reply.shown_control_ids().to_vec()) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let compiler = GrammarCompiler::new(&self.tokenizer, self.scheduler.model().vocabulary(), reply);
                new.insert(compiler.with_context(|| schema.failure())?)
            }
        };
        Ok(Guidance::Grammar(compiler.compile(reply.json_grammar(&schema.json)).with_context(|| schema.failure())?))
    }

    /// `text` and `images` are those of the last message.
    fn input(&self, messages: Vec<Message>, text: &str, images: &[ImageData]) -> Result<GenerationInput, VisionError> {
        let (tokenizer, stop) = (&self.tokenizer, &self.settings.stop);
        let chat = &mut ChatInput::default();
        chat.messages = messages;
        if let Some(effort) = &self.settings.reasoning_effort {
            chat.set_reasoning_effort(effort);
        }
        let (vision, context) =
            (self.vision.as_ref().filter(|_| chat.images().next().is_some()), self.scheduler.context());
        let (mut input, images) = match (&self.template, vision) {
            (Some(template), Some(vision)) => {
                let (prompt, images) = vision.chat(template, tokenizer, chat, context)?;
                (GenerationInput::chat(template, tokenizer, chat, prompt, stop), images)
            }
            (None, Some(vision)) => {
                let (prompt, images) = vision.completion(tokenizer, text, images, context)?;
                (GenerationInput::completion(prompt, stop), images)
            }
            (Some(template), None) => {
                return Ok(GenerationInput::chat(template, tokenizer, chat, template.apply(tokenizer, chat)?, stop));
            }
            (None, None) => return Ok(GenerationInput::completion(tokenizer.encode(text), stop)),
        };
        input.images = images;
        Ok(input)
    }

    fn generate(&mut self, input: GenerationInput) -> Result<Finished<ReplyPrinter>> {
        let (printer, context) = (ReplyPrinter::new(self.interrupted.clone()), self.scheduler.context());
        self.scheduler.submit(Generation::job(input, self.settings.params(), self.tokenizer.clone(), context, printer));
        loop {
            if let Some(outcome) = self.scheduler.step()?.pop() {
                return Ok(Generation::finish(outcome));
            }
        }
    }
}

fn print_statistics(usage: TokenUsage, prefill_time: Duration, decode_time: Duration) {
    let TokenUsage { prompt, cached, generated, drafted, accepted, .. } = usage;
    // The first token comes from prefill.
    let (seconds, rate) = (prefill_time.as_secs_f64(), (generated - 1) as f64 / decode_time.as_secs_f64());
    let drafts = if drafted > 0 { format!("; {accepted} of {drafted} draft tokens accepted") } else { String::new() };
    print_dimmed(&format!(
        "[read {prompt} tokens, {cached} of them cached, in {seconds:.2} s; \
         wrote {generated} at {rate:.1} tokens/s{drafts}]\n"
    ));
}
