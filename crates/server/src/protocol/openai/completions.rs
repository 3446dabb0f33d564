//! `/v1/completions`

use std::sync::Arc;

use packwise_generation::Logprob;
use packwise_text::{Delta, Tokenizer};
use serde_json::{Map, Value, json};

use super::error::error_body;
use super::fields;
use super::output::Envelope;
use crate::config::Config;
use crate::error::ApiError;
use crate::event::Event;
use crate::model::LoadedModel;
use crate::protocol::fields::{texts, tokenize_all, top_logprobs};
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::{Fields, JsonBody};
use crate::protocol::output::{JsonList, finite, token_text, with_field};
use crate::protocol::response::Framing;
use crate::protocol::unsupported::refuse_field;
use crate::request::{GenerationRequest, RequestInput};

const DEFAULT_MAX_TOKENS: usize = 16;
/// The lists in `logprobs`, each with an item for each token.
const LOGPROB_LISTS: [&str; 4] = ["tokens", "token_logprobs", "top_logprobs", "text_offset"];

pub(super) struct Completions {
    tokenizer: Arc<Tokenizer>,
    envelope: Envelope,
    choices: Vec<TextChoice>,
    is_streamed: bool,
}

impl Protocol for Completions {
    const FRAMING: Framing = Framing::DataEvents;

    fn parse(body: &JsonBody, model: &LoadedModel, config: &Config) -> Result<(GenerationRequest, Self), ApiError> {
        let (n, texts) = (fields::n(body)?, texts(body, "prompt")?);
        config.check_sequences(texts.len() * n)?;
        refuse_field(body, "suffix", "write the model's own fill-in-the-middle tokens in the prompt")?;
        if body.field::<usize>("best_of")?.is_some_and(|best_of| best_of > n) {
            return Err(ApiError::invalid("best_of", "best_of is not supported; ask for n choices with logprobs"));
        }
        let (echo, logprobs) = (body.flag("echo")?, top_logprobs(body, "logprobs")?);
        let prompts = tokenize_all(body, "prompt", model)?;
        let choices = texts.iter().zip(&prompts).flat_map(|(text, ids)| {
            let text = text.as_str().map_or_else(|| model.tokenizer.decode(ids), str::to_owned);
            std::iter::repeat_n(TextChoice::new(&model.tokenizer, text, ids[0], echo, logprobs.is_some()), n)
        });
        let choices = choices.collect();

        let input = RequestInput::Prompts(prompts);
        let mut request = fields::generation_request(body, model, input, &body["response_format"], DEFAULT_MAX_TOKENS)?;
        request.n = n;
        request.params.logprobs = logprobs;
        request.params.prompt_logprobs = echo && logprobs.is_some();
        let (envelope, is_streamed) = (Envelope::new(body, model, "cmpl-", "text_completion"), request.stream);
        Ok((request, Self { tokenizer: model.tokenizer.clone(), envelope, choices, is_streamed }))
    }

    fn on_event(&mut self, index: usize, event: Event) -> Vec<Value> {
        let choice = &mut self.choices[index];
        match event {
            Event::PromptLogprob(logprob) => choice.add_token(&self.tokenizer, logprob.token, Some(logprob)),
            Event::Output(deltas, logprob) => {
                for delta in deltas {
                    if let Delta::Content(text) = delta {
                        choice.text += &text;
                    }
                }
                if let Some(logprob) = logprob {
                    choice.add_token(&self.tokenizer, logprob.token, Some(logprob));
                }
            }
            Event::Finished(ending) => {
                choice.finish_reason = Some(ending.reason.name());
                self.envelope.usage += ending.usage;
            }
        }
        if !self.is_streamed || (choice.text.is_empty() && !choice.has_tokens && choice.finish_reason.is_none()) {
            return Vec::new();
        }
        let choice = serde_json::from_str(&choice.take_json(index)).expect("a choice is valid JSON");
        vec![self.envelope.chunk(choice)]
    }

    fn on_end(&mut self) -> Vec<Value> {
        Vec::from_iter(self.envelope.usage_chunk())
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(mut self) -> String {
        self.envelope.body(self.choices.iter_mut().enumerate().map(|(index, choice)| choice.take_json(index)))
    }
}

/// The part of a choice that has not been sent.
#[derive(Clone, Default)]
struct TextChoice {
    text: String,
    /// The lists of [`LOGPROB_LISTS`], if logprobs are wanted.
    logprobs: Option<[JsonList; 4]>,
    has_tokens: bool,
    /// The offset of the next token, in characters from the start of the prompt.
    text_offset: usize,
    finish_reason: Option<&'static str>,
}

impl TextChoice {
    fn new(tokenizer: &Tokenizer, prompt: String, first_token: u32, echo: bool, has_logprobs: bool) -> Self {
        let empty = Self { logprobs: has_logprobs.then(Default::default), ..Self::default() };
        if !echo {
            return Self { text_offset: prompt.chars().count(), ..empty };
        }
        let mut choice = Self { text: prompt, ..empty };
        // Nothing predicts the first token, so it has no logprob and no event.
        choice.add_token(tokenizer, first_token, None);
        choice
    }

    fn add_token(&mut self, tokenizer: &Tokenizer, token: u32, logprob: Option<Logprob>) {
        let Some([tokens, token_logprobs, top_logprobs, text_offset]) = &mut self.logprobs else { return };
        let text_of = |token| token_text(&tokenizer.bytes(token));
        tokens.push(&text_of(token));
        token_logprobs.push(&json!(logprob.as_ref().map(|logprob| finite(logprob.value))));
        top_logprobs.push(&logprob.map(|logprob| {
            // Two tokens may have the same text. In ascending order, the more likely one overwrites the other.
            let ascending = [(token, logprob.value)].into_iter().chain(logprob.top.into_iter().rev());
            ascending.map(|(token, value)| (text_of(token), finite(value).into())).collect::<Map<_, _>>()
        }));
        text_offset.push(&self.text_offset);
        self.has_tokens = true;
        if !tokenizer.is_control(token) {
            let is_continuation_byte = |byte: u8| byte & 0xC0 == 0x80;
            self.text_offset += tokenizer.bytes(token).into_iter().filter(|&byte| !is_continuation_byte(byte)).count();
        }
    }

    fn take_json(&mut self, index: usize) -> String {
        self.has_tokens = false;
        let logprobs = self.logprobs.as_mut().map(std::mem::take).map_or("null".into(), |lists| {
            let fields = LOGPROB_LISTS.iter().zip(lists).map(|(name, list)| format!(r#""{name}":{list}"#));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
        });
        let choice =
            json!({"index": index, "text": std::mem::take(&mut self.text), "finish_reason": self.finish_reason});
        with_field(&choice, "logprobs", logprobs)
    }
}
