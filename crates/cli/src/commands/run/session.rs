//! A loaded model that answers one message at a time, reusing what it has already read.

use std::io::{self, IsTerminal};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Instant;

use anyhow::{Result, anyhow, bail};
use packwise_engine::{Client, Job, Limits, Sampler, Sampling, Scheduler};
use packwise_text::{ChatTemplate, Conversation, Reply, Tokenizer};
use serde_json::json;

use super::Args;
use super::printer::ReplyPrinter;

/// Enough for a recurrent model to keep its state after the question and after the answer.
const CHAT_PREFIXES: usize = 3;

pub(super) struct Session<'a> {
    scheduler: Scheduler<Answer<'a>>,
    tokenizer: &'a Tokenizer,
    template: Option<ChatTemplate>,
    sampling: Sampling,
    args: &'a Args,
    /// Set this to stop the answer.
    pub interrupted: Arc<AtomicBool>,
}

impl<'a> Session<'a> {
    pub fn limits(is_chat: bool) -> Limits {
        let mut limits = Limits::default();
        limits.prefixes = if is_chat { CHAT_PREFIXES } else { 0 };
        limits
    }

    pub fn new(
        scheduler: Scheduler<Answer<'a>>,
        tokenizer: &'a Tokenizer,
        template: Option<ChatTemplate>,
        sampling: Sampling,
        args: &'a Args,
    ) -> Self {
        Self { scheduler, tokenizer, template, sampling, args, interrupted: Arc::default() }
    }

    /// Prints the answer to `text`, and adds both to the conversation. After an error, neither is added.
    pub fn answer(&mut self, conversation: &mut Conversation, text: &str) -> Result<()> {
        let started = Instant::now();
        let mut longer = conversation.clone();
        longer.messages.push(json!({"role": "user", "content": text}));
        let (ids, boundaries, reply) = match &self.template {
            Some(template) => {
                let prompt = template.prompt(self.tokenizer, &longer)?;
                let reply = Reply::chat(template, self.tokenizer, &prompt, &[], &self.args.stop);
                (prompt.ids, prompt.boundaries, reply)
            }
            None => (self.tokenizer.encode(text), Vec::new(), Reply::plain(&self.args.stop)),
        };
        let (read, context) = (ids.len(), self.scheduler.context());
        if read >= context {
            bail!(
                "the prompt has {read} tokens, but the context holds {context}, the answer included; \
                 shorten the prompt or raise --ctx"
            );
        }
        let most = self.args.max_tokens.map_or(usize::MAX, usize::from);
        let answer = Answer {
            tokenizer: self.tokenizer,
            sampler: Sampler::new(self.sampling.clone(), &ids),
            reply,
            printer: ReplyPrinter::default(),
            limit: most.min(context - read),
            written: 0,
            unshown: None,
            first_token: None,
            failure: None,
            interrupted: self.interrupted.clone(),
        };
        let mut job = Job::new(ids, answer);
        job.boundaries = boundaries;
        self.scheduler.submit(job);
        let job = loop {
            if let Some((job, outcome)) = self.scheduler.step()?.pop() {
                break outcome.map(|()| job)?;
            }
        };

        let (cached, guesses) = (job.cached_tokens(), job.guesses());
        let Answer { mut reply, mut printer, written, first_token, failure, .. } = job.client;
        failure.map_or(Ok(()), Err)?;
        let was_cut = !reply.has_ended() && written == context - read && written < most;
        printer.print(reply.finish())?;
        printer.finish()?;
        if was_cut {
            note!("The answer stops here because the context of {context} tokens is full. See --ctx.");
        }
        if let Some(first) = first_token.filter(|_| self.args.verbose || io::stderr().is_terminal()) {
            let (wait, rate) = ((first - started).as_secs_f64(), (written - 1) as f64 / first.elapsed().as_secs_f64());
            let guessed = match guesses.checked {
                0 => String::new(),
                checked => format!("; {} of {checked} guesses were right", guesses.accepted),
            };
            ReplyPrinter::print_dimmed(&format!(
                "[read {read} tokens, {cached} of them cached, in {wait:.2} s; \
                 wrote {written} at {rate:.1} tokens/s{guessed}]\n"
            ));
        }
        longer
            .messages
            .push(json!({"role": "assistant", "content": printer.content, "reasoning_content": printer.reasoning}));
        *conversation = longer;
        Ok(())
    }
}

pub(super) struct Answer<'a> {
    tokenizer: &'a Tokenizer,
    sampler: Sampler,
    reply: Reply,
    printer: ReplyPrinter,
    limit: usize,
    written: usize,
    unshown: Option<u32>,
    first_token: Option<Instant>,
    failure: Option<anyhow::Error>,
    interrupted: Arc<AtomicBool>,
}

impl Client for Answer<'_> {
    fn next_token(&mut self, logits: &[f32]) -> Option<u32> {
        let Some(token) = self.sampler.sample(logits) else {
            self.failure = Some(anyhow!("the model gave no finite logit; its file may be damaged"));
            return None;
        };
        self.first_token.get_or_insert_with(Instant::now);
        (self.written, self.unshown) = (self.written + 1, Some(token));
        if self.written < self.limit {
            return Some(token);
        }
        self.has_ended();
        None
    }

    fn has_ended(&mut self) -> bool {
        if let Some(token) = self.unshown.take() {
            self.failure = self.printer.print(self.reply.push(self.tokenizer, token)).err().map(Into::into);
        }
        self.failure.is_some() || self.reply.has_ended()
    }

    fn is_cancelled(&self) -> bool {
        self.interrupted.load(Ordering::Relaxed)
    }
}
