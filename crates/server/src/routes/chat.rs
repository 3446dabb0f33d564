//! `/v1/chat/completions`

use std::sync::Arc;

use packwise_text::{Conversation, Part, Reply};
use serde_json::{Value, json};

use super::new_id;
use super::protocol::{Envelope, Protocol, finish_reason, finite, token_name};
use crate::catalog::LoadedModel;
use crate::constraint::Constraint;
use crate::error::ApiError;
use crate::generation::{Event, FinishReason, Logprob, Task};
use crate::request::{Request, Settings};

pub(super) struct Chat {
    model: Arc<LoadedModel>,
    envelope: Envelope,
    choices: Vec<Choice>,
    logprobs: bool,
}

#[derive(Clone, Default)]
struct Choice {
    content: String,
    reasoning: String,
    calls: Vec<Value>,
    logprobs: Vec<Value>,
    finish_reason: &'static str,
}

/// The prompt for a chat completion request, with the grammar that its `tool_choice` or `response_format` asks for.
pub(super) fn task(request: &Request, model: &LoadedModel, settings: &Settings) -> Result<Task, ApiError> {
    let template = model.template.as_ref().map_err(|problem| ApiError::invalid("model", problem))?;
    let unfit = |error| ApiError::invalid("messages", error);
    if !request.0["functions"].is_null() {
        return Err(ApiError::invalid("functions", "functions is no longer part of the protocol; send tools"));
    }
    let mut conversation = Conversation::from_request(&request.0).map_err(unfit)?;
    let choice = &request.0["tool_choice"];
    if choice == "none" {
        conversation.tools.clear();
    }
    let prompt = template.prompt(&model.tokenizer, &conversation).map_err(unfit)?;
    settings.check_length("messages", &prompt.ids, model)?;
    let reply = Reply::chat(template, &model.tokenizer, &prompt, &conversation.tools, &settings.stop);

    let forced = choice["function"]["name"].as_str();
    let grammar = if forced.is_some() || choice == "required" {
        let missing = || ApiError::invalid("tool_choice", "tool_choice asks for a tool that is not in tools");
        Some(("tool_choice", reply.call_grammar(forced, !settings.one_call).ok_or_else(missing)?))
    } else if choice.is_null() || choice == "auto" || choice == "none" {
        answer_schema(&request.0["response_format"])?.map(|schema| ("response_format", reply.json_grammar(&schema)))
    } else {
        return Err(ApiError::invalid("tool_choice", "tool_choice must be none, auto, required or one function"));
    };
    let constraint = grammar.map(|(parameter, grammar)| Constraint::new(model, &reply, grammar, parameter));
    Ok(Task { prompt: prompt.ids, boundaries: prompt.boundaries, reply, constraint: constraint.transpose()? })
}

fn answer_schema(format: &Value) -> Result<Option<Value>, ApiError> {
    let schema = &format["json_schema"]["schema"];
    match format["type"].as_str() {
        None if format.is_null() => Ok(None),
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") if schema.is_object() => Ok(Some(schema.clone())),
        _ => {
            let message = "response_format must have the type text, json_object, or json_schema with a schema";
            Err(ApiError::invalid("response_format", message))
        }
    }
}

impl Chat {
    fn chunk(&self, index: usize, delta: Value, finish_reason: Option<&str>) -> Value {
        self.envelope.chunk(json!({"index": index, "delta": delta, "logprobs": null, "finish_reason": finish_reason}))
    }

    fn describe(&self, logprob: Logprob) -> Value {
        let describe = |(token, value)| {
            let bytes = self.model.tokenizer.bytes(token);
            json!({"token": token_name(&bytes), "logprob": finite(value), "bytes": bytes})
        };
        let mut described = describe((logprob.token, logprob.value));
        described["top_logprobs"] = logprob.top_logprobs.into_iter().map(describe).collect();
        described
    }
}

impl Choice {
    /// Adds a part, and returns its delta.
    fn add(&mut self, part: Part) -> Value {
        match part {
            Part::Content(text) => {
                self.content += &text;
                json!({"content": text})
            }
            Part::Reasoning(text) => {
                self.reasoning += &text;
                json!({"reasoning_content": text})
            }
            Part::Call(call) => {
                let function = json!({"name": call.name, "arguments": call.arguments.to_string()});
                let mut call = json!({"id": new_id("call_"), "type": "function", "function": function});
                self.calls.push(call.clone());
                call["index"] = (self.calls.len() - 1).into();
                json!({"tool_calls": [call]})
            }
        }
    }
}

impl Protocol for Chat {
    fn prepare(request: Request, model: &Arc<LoadedModel>) -> Result<(Self, Vec<Task>, Settings), ApiError> {
        let mut settings = Settings::read(&request, model, usize::MAX)?;
        let logprobs = request.flag("logprobs")?;
        settings.top_logprobs = request.top_logprobs("top_logprobs")?.or(Some(0)).filter(|_| logprobs);
        let task = task(&request, model, &settings)?;
        let envelope = Envelope::new(&request, model, "chatcmpl-", "chat.completion.chunk");
        let choices = vec![Choice::default(); settings.choices];
        Ok((Self { model: model.clone(), envelope, choices, logprobs }, vec![task], settings))
    }

    fn begin(&mut self) -> Vec<Value> {
        (0..self.choices.len())
            .map(|index| self.chunk(index, json!({"role": "assistant", "content": ""}), None))
            .collect()
    }

    fn event(&mut self, index: usize, event: Event) -> Vec<Value> {
        match event {
            Event::PromptLogprob(_) => Vec::new(),
            Event::Parts(parts, logprob) => {
                let logprob = logprob.filter(|logprob| !self.model.tokenizer.end_ids().contains(&logprob.token));
                let mut deltas: Vec<Value> = parts.into_iter().map(|part| self.choices[index].add(part)).collect();
                if logprob.is_some() && deltas.is_empty() {
                    deltas.push(json!({}));
                }
                let mut chunks: Vec<Value> = deltas.into_iter().map(|delta| self.chunk(index, delta, None)).collect();
                if let Some(logprob) = logprob.map(|logprob| self.describe(logprob)) {
                    chunks[0]["choices"][0]["logprobs"] = json!({"content": [logprob]});
                    self.choices[index].logprobs.push(logprob);
                }
                chunks
            }
            Event::Done(reason, usage) => {
                let has_called = reason == FinishReason::Stop && !self.choices[index].calls.is_empty();
                let reason = if has_called { "tool_calls" } else { finish_reason(reason) };
                self.choices[index].finish_reason = reason;
                self.envelope.usage += usage;
                vec![self.chunk(index, json!({}), Some(reason))]
            }
        }
    }

    fn end(&mut self) -> Vec<Value> {
        self.envelope.usage_chunk()
    }

    fn whole(self) -> Value {
        let describe = |(index, choice): (usize, Choice)| {
            let content = Some(choice.content).filter(|text| !text.is_empty() || choice.calls.is_empty());
            let mut message = json!({"role": "assistant", "content": content});
            if !choice.reasoning.is_empty() {
                message["reasoning_content"] = choice.reasoning.into();
            }
            if !choice.calls.is_empty() {
                message["tool_calls"] = choice.calls.into();
            }
            let logprobs = self.logprobs.then(|| json!({"content": choice.logprobs}));
            json!({"index": index, "message": message, "logprobs": logprobs, "finish_reason": choice.finish_reason})
        };
        let mut whole = self.envelope.whole(self.choices.into_iter().enumerate().map(describe).collect());
        whole["object"] = "chat.completion".into();
        whole
    }
}
