//! `/v1/chat/completions`

use std::sync::Arc;

use packwise_generation::Logprob;
use packwise_text::{ChatInput, Conversation, Delta, Tokenizer};
use serde_json::{Value, json};

use super::error::error_body;
use super::fields;
use super::output::Envelope;
use crate::config::Config;
use crate::error::ApiError;
use crate::event::Event;
use crate::model::LoadedModel;
use crate::prepare::check_message_count;
use crate::protocol::fields::chat_logprobs;
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::JsonBody;
use crate::protocol::output::{JsonList, logprob_json, new_id, with_field};
use crate::protocol::response::Framing;
use crate::protocol::unsupported::refuse_field;
use crate::request::{ChatRequest, GenerationRequest, RequestInput};

pub(super) struct ChatCompletions {
    tokenizer: Arc<Tokenizer>,
    envelope: Envelope,
    choices: Vec<ChatChoice>,
}

impl Protocol for ChatCompletions {
    const FRAMING: Framing = Framing::DataEvents;

    fn parse(body: &JsonBody, model: &LoadedModel, _: &Config) -> Result<(GenerationRequest, Self), ApiError> {
        refuse_field(body, "echo", "use /v1/completions")?;
        refuse_field(body, "add_special_tokens", "the chat template adds them")?;
        let choice = &body["tool_choice"];
        let tool_choice = fields::tool_choice(choice, choice["function"]["name"].as_str().map(str::to_owned))?;
        let input = RequestInput::Chat(ChatRequest::new(chat_input(body)?, tool_choice));
        let mut request = fields::generation_request(body, model, input, &body["response_format"], usize::MAX)?;
        request.n = fields::n(body)?;
        request.params.logprobs = chat_logprobs(body)?;

        let object = if request.stream { "chat.completion.chunk" } else { "chat.completion" };
        let envelope = Envelope::new(body, model, "chatcmpl-", object);
        let logprobs = request.params.logprobs.filter(|_| !request.stream).map(|_| JsonList::default());
        let choices = vec![ChatChoice { logprobs, ..ChatChoice::default() }; request.n];
        Ok((request, Self { tokenizer: model.tokenizer.clone(), envelope, choices }))
    }

    fn on_start(&mut self, _: usize) -> Vec<Value> {
        let first_chunk = |index| self.chunk(index, json!({"role": "assistant", "content": ""}), None);
        (0..self.choices.len()).map(first_chunk).collect()
    }

    fn on_event(&mut self, index: usize, event: Event) -> Vec<Value> {
        match event {
            Event::PromptLogprob(_) => Vec::new(),
            Event::Output(deltas, logprob) => self.output_chunks(index, deltas, logprob),
            Event::Finished(ending) => {
                self.choices[index].finish_reason = ending.reason.name();
                self.envelope.usage += ending.usage;
                vec![self.chunk(index, json!({}), Some(ending.reason.name()))]
            }
        }
    }

    fn on_end(&mut self) -> Vec<Value> {
        Vec::from_iter(self.envelope.usage_chunk())
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(self) -> String {
        self.envelope.body(self.choices.into_iter().enumerate().map(|(index, choice)| choice.into_json(index)))
    }
}

/// The messages, the tools and the template's variables of a chat completion request.
pub(in crate::protocol) fn chat_input(body: &JsonBody) -> Result<ChatInput, ApiError> {
    check_message_count(body["messages"].as_array().map_or(0, Vec::len))?;
    let chat = Conversation::from_request(body).and_then(|conversation| conversation.parse());
    let mut chat = chat.map_err(ApiError::Messages)?;
    fields::add_template_settings(&mut chat, body)?;
    Ok(chat)
}

impl ChatCompletions {
    fn chunk(&self, index: usize, delta: Value, finish_reason: Option<&str>) -> Value {
        self.envelope.chunk(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": finish_reason}))
    }

    /// A chunk for each delta. The first carries the token's logprob, and is sent for that alone if there is none.
    fn output_chunks(&mut self, index: usize, deltas: Vec<Delta>, logprob: Option<Logprob>) -> Vec<Value> {
        let logprob = logprob.filter(|logprob| !self.tokenizer.end_ids().contains(&logprob.token));
        let mut deltas: Vec<Value> = deltas.into_iter().filter_map(|delta| self.choices[index].add(delta)).collect();
        if logprob.is_some() && deltas.is_empty() {
            deltas.push(json!({}));
        }
        let mut chunks: Vec<Value> = deltas.into_iter().map(|delta| self.chunk(index, delta, None)).collect();
        if let Some(logprob) = logprob {
            let logprob = logprob_json(&self.tokenizer, logprob);
            match &mut self.choices[index].logprobs {
                Some(kept) => kept.push(&logprob),
                None => chunks[0]["choices"][0]["logprobs"] = json!({"content": [logprob]}),
            }
        }
        chunks
    }
}

#[derive(Clone, Default)]
struct ChatChoice {
    content: String,
    reasoning: String,
    /// The calls that are whole.
    tool_calls: Vec<Value>,
    /// Only if they are wanted, and not streamed.
    logprobs: Option<JsonList>,
    finish_reason: &'static str,
}

impl ChatChoice {
    /// Adds a delta, and returns it as a stream sends it.
    fn add(&mut self, delta: Delta) -> Option<Value> {
        let index = self.tool_calls.len();
        let call = |name: &str, arguments: &str| json!({"id": new_id("call_"), "type": "function", "function": {"name": name, "arguments": arguments}});
        match delta {
            Delta::Content(text) => {
                self.content += &text;
                Some(json!({"content": text}))
            }
            Delta::Reasoning(text) => {
                self.reasoning += &text;
                Some(json!({"reasoning_content": text}))
            }
            Delta::CallName(name) => {
                let mut call = call(&name, "");
                call["index"] = index.into();
                Some(json!({"tool_calls": [call]}))
            }
            Delta::CallArguments(text) => {
                Some(json!({"tool_calls": [{"index": index, "function": {"arguments": text}}]}))
            }
            Delta::CallEnd(whole) => {
                self.tool_calls.push(call(&whole.name, &whole.arguments.to_string()));
                None
            }
        }
    }

    fn into_json(self, index: usize) -> String {
        let has_only_calls = self.content.is_empty() && !self.tool_calls.is_empty();
        let content = if has_only_calls { None } else { Some(self.content) };
        let mut message = json!({"role": "assistant", "content": content});
        if !self.reasoning.is_empty() {
            message["reasoning_content"] = self.reasoning.into();
        }
        if !self.tool_calls.is_empty() {
            message["tool_calls"] = self.tool_calls.into();
        }
        let logprobs = self.logprobs.map_or("null".into(), |list| format!(r#"{{"content":{list}}}"#));
        with_field(
            &json!({"index": index, "message": message, "finish_reason": self.finish_reason}),
            "logprobs",
            logprobs,
        )
    }
}
