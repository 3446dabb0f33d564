//! A loaded model that answers one message at a time. The prefix cache spares it from prefilling earlier turns again.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use packwise_engine::Scheduler;
use packwise_generation::{FinishReason, Finished, Generation, GenerationInput, GenerationParams, TokenUsage};
use packwise_text::{ChatInput, ChatTemplate, Message, Role, Tokenizer};

use super::printer::{ReplyPrinter, print_dimmed};

pub(super) struct Session {
    pub scheduler: Scheduler<Generation<ReplyPrinter>>,
    pub tokenizer: Arc<Tokenizer>,
    /// Without one, each message is continued as raw text.
    pub template: Option<ChatTemplate>,
    pub params: GenerationParams,
    pub stop: Vec<String>,
    pub verbose: bool,
    /// Set this to stop the answer.
    pub interrupted: Arc<AtomicBool>,
}

impl Session {
    /// Prints the answer to `text`, and adds both to the chat. After an error, neither is added.
    pub fn answer(&mut self, chat: &mut ChatInput, text: &str) -> Result<()> {
        let started = Instant::now();
        let mut extended = chat.clone();
        extended.messages.push(Message::new(Role::User, text));
        let input = match &self.template {
            Some(template) => {
                let prompt = template.apply(&self.tokenizer, &extended)?;
                GenerationInput::chat(template, &self.tokenizer, &extended, prompt, &self.stop)
            }
            None => GenerationInput::completion(self.tokenizer.encode(text), &self.stop),
        };
        let (prompt_tokens, context) = (input.prompt.len(), self.scheduler.context());
        if prompt_tokens >= context {
            bail!(
                "the prompt has {prompt_tokens} tokens, but the context holds {context}, the answer included; \
                 shorten the prompt or raise --ctx"
            );
        }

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
