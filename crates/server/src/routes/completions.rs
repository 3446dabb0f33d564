//! `/v1/completions`

use std::sync::Arc;

use packwise_text::{Part, Reply};
use serde_json::{Value, json};

use super::protocol::{Envelope, Protocol, finish_reason, finite, token_name};
use crate::catalog::Loaded;
use crate::error::ApiError;
use crate::generation::{Event, Score, Task};
use crate::request::{Request, Settings};

/// The protocol's default.
const MAX_TOKENS: usize = 16;
const MOST_PROMPTS: usize = 2048;

pub(super) struct Completions {
    model: Arc<Loaded>,
    envelope: Envelope,
    choices: Vec<Choice>,
    scores: bool,
}

#[derive(Clone, Default)]
struct Choice {
    text: String,
    scores: Vec<Row>,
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
    fn add_row(&mut self, model: &Loaded, token: u32, score: Option<Score>) {
        let name = |token| token_name(&model.tokenizer.bytes(token));
        let value = score.as_ref().map(|score| finite(score.value));
        let top = score.map(|score| {
            // Two tokens may have one name, and then the likelier is written last.
            let rising = [(token, score.value)].into_iter().chain(score.alternatives.into_iter().rev());
            rising.map(|(token, value)| (name(token), finite(value))).collect::<Value>()
        });
        self.scores.push([name(token).into(), value.into(), top.into(), self.offset.into()]);
        let starts_a_character = |byte: &&u8| **byte & 0xC0 != 0x80;
        if !model.tokenizer.is_control(token) {
            self.offset += model.tokenizer.bytes(token).iter().filter(starts_a_character).count();
        }
    }

    fn describe(&self, index: usize, from: (usize, usize), scores: bool) -> Value {
        let column = |at: usize| self.scores[from.1..].iter().map(|row| row[at].clone()).collect::<Value>();
        let scores = scores.then(|| COLUMNS.into_iter().zip((0..).map(column)).collect::<Value>());
        json!({"index": index, "text": self.text[from.0..], "logprobs": scores, "finish_reason": self.finish_reason})
    }
}

impl Protocol for Completions {
    fn prepare(request: Request, model: &Arc<Loaded>) -> Result<(Self, Vec<Task>, Settings), ApiError> {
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
        settings.alternatives = request.alternatives("logprobs")?;
        let scores = settings.alternatives.is_some();
        settings.scores_prompt = echoes && scores;
        let (mut tasks, mut openings) = (Vec::new(), Vec::new());
        for (text, prompt) in request.texts("prompt", model, MOST_PROMPTS)? {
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
        Ok((Self { model: model.clone(), envelope, choices, scores }, tasks, settings))
    }

    fn begin(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn event(&mut self, index: usize, event: Event) -> Vec<Value> {
        let choice = &mut self.choices[index];
        match event {
            Event::Echo(score) => {
                choice.add_row(&self.model, score.token, Some(score));
                return Vec::new();
            }
            Event::Parts(parts, score) => {
                choice.text.extend(
                    parts.into_iter().filter_map(|part| if let Part::Content(text) = part { Some(text) } else { None }),
                );
                if let Some(score) = score {
                    choice.add_row(&self.model, score.token, Some(score));
                }
            }
            Event::Done(ending, usage) => {
                choice.finish_reason = Some(finish_reason(ending));
                self.envelope.usage += usage;
            }
        }
        let from = std::mem::replace(&mut choice.sent, (choice.text.len(), choice.scores.len()));
        let has_news = from != choice.sent || choice.finish_reason.is_some();
        Vec::from_iter(has_news.then(|| self.envelope.chunk(choice.describe(index, from, self.scores))))
    }

    fn end(&mut self) -> Vec<Value> {
        self.envelope.usage_chunk()
    }

    fn whole(self) -> Value {
        let choices = self.choices.iter().enumerate();
        self.envelope.whole(choices.map(|(index, choice)| choice.describe(index, (0, 0), self.scores)).collect())
    }
}
