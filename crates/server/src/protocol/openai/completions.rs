//! `/v1/completions`

use std::sync::Arc;

use axum::response::Response;
use futures_util::Stream;
use packwise_generation::Logprob;
use packwise_text::{Part, Tokenizer};
use serde_json::{Value, json};

use super::error::error_body;
use super::fields::{self, TokenizedText};
use super::output::{Envelope, finish_reason_name, finite, sse_until_done, token_text};
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::event::Event;
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::JsonBody;
use crate::request::{GenerationRequest, RequestInput};

const DEFAULT_MAX_TOKENS: usize = 16;

pub(super) struct Completions {
    tokenizer: Arc<Tokenizer>,
    envelope: Envelope,
    choices: Vec<TextChoice>,
    has_logprobs: bool,
}

impl Protocol for Completions {
    fn parse(body: &JsonBody, model: &LoadedModel) -> Result<(GenerationRequest, Self), ApiError> {
        let n = fields::n(body)?;
        if body.field::<&str>("suffix")?.is_some_and(|suffix| !suffix.is_empty()) {
            let message = "suffix is not supported; write the model's own fill-in-the-middle tokens in the prompt";
            return Err(ApiError::invalid("suffix", message));
        }
        if body.field::<usize>("best_of")?.is_some_and(|best_of| best_of > n) {
            return Err(ApiError::invalid("best_of", "best_of is not supported; ask for n choices with logprobs"));
        }
        let echo = body.flag("echo")?;
        let logprobs = fields::top_logprobs(body, "logprobs")?;
        let has_logprobs = logprobs.is_some();
        let prompts = fields::texts(body, "prompt", model)?;
        let first_choices: Vec<_> =
            prompts.iter().map(|prompt| TextChoice::new(&model.tokenizer, prompt, echo, has_logprobs)).collect();

        let input = RequestInput::Prompts(prompts.into_iter().map(|prompt| prompt.ids).collect());
        let mut request = fields::generation_request(body, model, input)?;
        request.n = n;
        request.params.max_tokens = fields::max_tokens(body)?.unwrap_or(DEFAULT_MAX_TOKENS);
        request.params.logprobs = logprobs;
        request.params.prompt_logprobs = echo && has_logprobs;

        let envelope = Envelope::new(body, model, "cmpl-", "text_completion");
        let choices = first_choices.into_iter().flat_map(|choice| std::iter::repeat_n(choice, n)).collect();
        Ok((request, Self { tokenizer: model.tokenizer.clone(), envelope, choices, has_logprobs }))
    }

    fn on_start(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn on_event(&mut self, index: usize, event: Event) -> Vec<Value> {
        let choice = &mut self.choices[index];
        match event {
            // These wait to be sent with the first generated token.
            Event::PromptLogprob(logprob) => {
                choice.add_token(&self.tokenizer, logprob.token, Some(logprob));
                return Vec::new();
            }
            Event::Output(parts, logprob) => {
                for part in parts {
                    if let Part::Content(text) = part {
                        choice.text += &text;
                    }
                }
                if let Some(logprob) = logprob {
                    choice.add_token(&self.tokenizer, logprob.token, Some(logprob));
                }
            }
            Event::Finished(reason, usage) => {
                choice.finish_reason = Some(finish_reason_name(reason));
                self.envelope.usage += usage;
            }
        }
        let end = ChoiceOffset { text: choice.text.len(), tokens: choice.tokens.len() };
        let start = std::mem::replace(&mut choice.streamed, end);
        if start == end && choice.finish_reason.is_none() {
            return Vec::new();
        }
        vec![self.envelope.chunk(choice.to_json(index, start, self.has_logprobs))]
    }

    fn on_end(&mut self) -> Vec<Value> {
        Vec::from_iter(self.envelope.usage_chunk())
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(self) -> Value {
        let to_json =
            |(index, choice): (_, &TextChoice)| choice.to_json(index, ChoiceOffset::default(), self.has_logprobs);
        self.envelope.body(self.choices.iter().enumerate().map(to_json).collect())
    }

    fn stream_response(chunks: impl Stream<Item = Value> + Send + 'static) -> Response {
        sse_until_done(chunks)
    }
}

#[derive(Clone, Default)]
struct TextChoice {
    text: String,
    /// Empty unless logprobs are wanted.
    tokens: Vec<TokenEntry>,
    /// The offset of the next token, in characters from the start of the prompt.
    text_offset: usize,
    finish_reason: Option<&'static str>,
    /// How much a stream has sent.
    streamed: ChoiceOffset,
}

#[derive(Clone, Copy, Default, PartialEq)]
struct ChoiceOffset {
    text: usize,
    tokens: usize,
}

/// One token's items in the four lists of `logprobs`.
#[derive(Clone)]
struct TokenEntry {
    text: String,
    logprob: Option<f32>,
    top_logprobs: Option<Value>,
    text_offset: usize,
}

impl TextChoice {
    fn new(tokenizer: &Tokenizer, prompt: &TokenizedText, echo: bool, has_logprobs: bool) -> Self {
        let text = prompt.text.map_or_else(|| tokenizer.decode(&prompt.ids), str::to_owned);
        if !echo {
            return Self { text_offset: text.chars().count(), ..Self::default() };
        }
        let mut choice = Self { text, ..Self::default() };
        if has_logprobs {
            // Nothing predicts the first token, so it has no logprob and no event.
            choice.add_token(tokenizer, prompt.ids[0], None);
        }
        choice
    }

    fn add_token(&mut self, tokenizer: &Tokenizer, token: u32, logprob: Option<Logprob>) {
        let text_of = |token| token_text(&tokenizer.bytes(token));
        let value = logprob.as_ref().map(|logprob| finite(logprob.value));
        let top_logprobs = logprob.map(|logprob| {
            // Two tokens may have the same text. In ascending order, the more likely one overwrites the other.
            let ascending = [(token, logprob.value)].into_iter().chain(logprob.top.into_iter().rev());
            ascending.map(|(token, value)| (text_of(token), finite(value))).collect()
        });
        self.tokens.push(TokenEntry {
            text: text_of(token),
            logprob: value,
            top_logprobs,
            text_offset: self.text_offset,
        });
        if !tokenizer.is_control(token) {
            let is_continuation_byte = |byte: u8| byte & 0xC0 == 0x80;
            self.text_offset += tokenizer.bytes(token).into_iter().filter(|&byte| !is_continuation_byte(byte)).count();
        }
    }

    /// The choice from `start` on.
    fn to_json(&self, index: usize, start: ChoiceOffset, has_logprobs: bool) -> Value {
        let list = |item: fn(&TokenEntry) -> Value| self.tokens[start.tokens..].iter().map(item).collect::<Value>();
        let logprobs = has_logprobs.then(|| {
            json!({
                "tokens": list(|token| json!(token.text)),
                "token_logprobs": list(|token| json!(token.logprob)),
                "top_logprobs": list(|token| json!(token.top_logprobs)),
                "text_offset": list(|token| json!(token.text_offset)),
            })
        });
        let text = &self.text[start.text..];
        json!({"index": index, "text": text, "logprobs": logprobs, "finish_reason": self.finish_reason})
    }
}
