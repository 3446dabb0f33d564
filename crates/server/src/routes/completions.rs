//! `/v1/completions`

use std::sync::Arc;

use packwise_text::{Part, Reply};
use serde_json::{Value, json};

use super::protocol::{Envelope, Protocol, finish_reason, finite, token_name};
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::generation::{Event, Logprob, Task};
use crate::request::{Request, Settings};

/// The protocol's default.
const MAX_TOKENS: usize = 16;
const MAX_PROMPTS: usize = 2048;

pub(super) struct Completions {
    model: Arc<LoadedModel>,
    envelope: Envelope,
    choices: Vec<Choice>,
    logprobs: bool,
}

#[derive(Clone, Default)]
struct Choice {
    text: String,
    logprobs: Vec<Row>,
    /// The characters in all tokens so far.
    offset: usize,
    finish_reason: Option<&'static str>,
    /// How much of the text and the scores a stream has sent.
    sent: (usize, usize),
}

/// One token's entries in the lists named by `COLUMNS`.
type Row = [Value; 4];
const COLUMNS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

impl Choice {
    /// The first token of a prompt has no score.
    fn add_row(&mut self, model: &LoadedModel, token: u32, logprob: Option<Logprob>) {
        let name = |token| token_name(&model.tokenizer.bytes(token));
        let value = logprob.as_ref().map(|logprob| finite(logprob.value));
        let top = logprob.map(|logprob| {
            // Two tokens may have one name, and then the likelier is written last.
            let rising = [(token, logprob.value)].into_iter().chain(logprob.top_logprobs.into_iter().rev());
            rising.map(|(token, value)| (name(token), finite(value))).collect::<Value>()
        });
        self.logprobs.push([name(token).into(), value.into(), top.into(), self.offset.into()]);
        let starts_a_character = |byte: &&u8| **byte & 0xC0 != 0x80;
        if !model.tokenizer.is_control(token) {
            self.offset += model.tokenizer.bytes(token).iter().filter(starts_a_character).count();
        }
    }

    fn describe(&self, index: usize, from: (usize, usize), logprobs: bool) -> Value {
        let column = |at: usize| self.logprobs[from.1..].iter().map(|row| row[at].clone()).collect::<Value>();
        let logprobs = logprobs.then(|| COLUMNS.into_iter().zip((0..).map(column)).collect::<Value>());
        json!({"index": index, "text": self.text[from.0..], "logprobs": logprobs, "finish_reason": self.finish_reason})
    }
}

impl Protocol for Completions {
    fn prepare(request: Request, model: &Arc<LoadedModel>) -> Result<(Self, Vec<Task>, Settings), ApiError> {
        let mut settings = Settings::read(&request, model, MAX_TOKENS)?;
        if request.field::<&str>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
            return Err(ApiError::invalid(
                "suffix",
                "suffix is not supported; write the model's own infill marks in the prompt",
            ));
        }
        if request.field::<usize>("best_of")?.is_some_and(|count| count > settings.choices) {
            return Err(ApiError::invalid("best_of", "best_of is not supported; ask for n choices with logprobs"));
        }
        let echoes = request.flag("echo")?;
        settings.top_logprobs = request.top_logprobs("logprobs")?;
        let logprobs = settings.top_logprobs.is_some();
        settings.scores_prompt = echoes && logprobs;
        let (mut tasks, mut openings) = (Vec::new(), Vec::new());
        for (text, prompt) in request.texts("prompt", model, MAX_PROMPTS)? {
            settings.check_length("prompt", &prompt, model)?;
            let mut opening = Choice::default();
            let text = text.map_or_else(|| model.tokenizer.decode(&prompt), str::to_owned);
            match echoes {
                true => opening.text = text,
                false => opening.offset = text.chars().count(),
            }
            if settings.scores_prompt {
                opening.add_row(model, prompt[0], None);
            }
            openings.push(opening);
            tasks.push(Task { prompt, boundaries: Vec::new(), reply: Reply::plain(&settings.stop), constraint: None });
        }
        let choices = openings.into_iter().flat_map(|opening| std::iter::repeat_n(opening, settings.choices)).collect();
        let envelope = Envelope::new(&request, model, "cmpl-", "text_completion");
        Ok((Self { model: model.clone(), envelope, choices, logprobs }, tasks, settings))
    }

    fn begin(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn event(&mut self, index: usize, event: Event) -> Vec<Value> {
        let choice = &mut self.choices[index];
        match event {
            Event::PromptLogprob(logprob) => {
                choice.add_row(&self.model, logprob.token, Some(logprob));
                return Vec::new();
            }
            Event::Parts(parts, logprob) => {
                choice.text.extend(
                    parts.into_iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None }),
                );
                if let Some(logprob) = logprob {
                    choice.add_row(&self.model, logprob.token, Some(logprob));
                }
            }
            Event::Done(reason, usage) => {
                choice.finish_reason = Some(finish_reason(reason));
                self.envelope.usage += usage;
            }
        }
        let from = std::mem::replace(&mut choice.sent, (choice.text.len(), choice.logprobs.len()));
        let has_news = from != choice.sent || choice.finish_reason.is_some();
        Vec::from_iter(has_news.then(|| self.envelope.chunk(choice.describe(index, from, self.logprobs))))
    }

    fn end(&mut self) -> Vec<Value> {
        self.envelope.usage_chunk()
    }

    fn whole(self) -> Value {
        let choices = self.choices.iter().enumerate();
        self.envelope.whole(choices.map(|(index, choice)| choice.describe(index, (0, 0), self.logprobs)).collect())
    }
}
