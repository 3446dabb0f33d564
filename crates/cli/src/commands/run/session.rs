//! A loaded model that answers one message at a time. The prefix cache spares it from prefilling earlier turns again.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use packwise_engine::Scheduler;
use packwise_generation::{
    FinishReason, Finished, Generation, GenerationInput, GenerationParams, TokenUsage, Vision, VisionError,
};
use packwise_text::{ChatInput, ChatTemplate, ImageData, Message, Role, Tokenizer};

use super::printer::{ReplyPrinter, print_dimmed};

type VisionLoader = dyn Fn(&Tokenizer) -> Result<Vision>;

pub(super) struct Session {
    pub scheduler: Scheduler<Generation<ReplyPrinter>>,
    pub tokenizer: Arc<Tokenizer>,
    /// Without one, each message is continued as raw text.
    pub template: Option<ChatTemplate>,
    /// It is loaded for the first image.
    pub vision: Option<Vision>,
    pub load_vision: Box<VisionLoader>,
    pub params: GenerationParams,
    pub stop: Vec<String>,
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

    /// Prints the answer to `text` and its images, and adds both to the chat. After an error, neither is added.
    pub fn answer(&mut self, chat: &mut ChatInput, text: &str, images: &[ImageData]) -> Result<()> {
        let (started, context) = (Instant::now(), self.scheduler.context());
        let mut extended = chat.clone();
        let mut message = Message::new(Role::User, text);
        message.prepend_images(images.to_vec());
        extended.messages.push(message);
        let too_long = |tokens| {
            anyhow!(
                "the prompt has {tokens} tokens, but the context holds {context}, the answer included; \
                 shorten the prompt or raise --ctx"
            )
        };
        let input = match self.input(&extended, text, images) {
            Ok(input) if input.prompt.len() >= context => return Err(too_long(input.prompt.len())),
            Err(VisionError::Text(packwise_text::Error::TooLong { tokens })) => return Err(too_long(tokens)),
            other => other?,
        };

        let Finished { sink: printer, result, usage, first_token_at, .. } = self.generate(input)?;
        let reason = result?;
        extended.messages.push(printer.finish()?);
        if reason == FinishReason::Length && usage.generated < self.params.max_tokens {
            tracing::info!("The answer stops here because the context of {context} tokens is full. See --ctx.");
        }
        if let Some(first) = first_token_at.filter(|_| self.verbose || io::stderr().is_terminal()) {
            print_statistics(usage, first - started, first.elapsed());
        }
        *chat = extended;
        Ok(())
    }

    /// `text` and `images` are those of the chat's last message.
    fn input(&self, chat: &ChatInput, text: &str, images: &[ImageData]) -> Result<GenerationInput, VisionError> {
        let Self { tokenizer, stop, .. } = self;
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
        self.scheduler.submit(Generation::job(input, self.params.clone(), self.tokenizer.clone(), context, printer));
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
