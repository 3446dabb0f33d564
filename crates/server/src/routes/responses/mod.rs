//! `/v1/responses`, without stored state: each request brings its whole conversation.

mod input;

use std::sync::Arc;

use packwise_text::{Part, ToolCall};
use serde_json::{Value, json};

use super::protocol::Protocol;
use super::{chat, new_id, now};
use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::generation::{Event, FinishReason, Task, Usage};
use crate::request::{Request, Settings};

pub(super) struct Responses {
    /// All but the output.
    response: Value,
    output: Vec<Value>,
    /// The text item that is being written.
    open: Option<(TextKind, Value, String)>,
    /// Events that have not been handed over yet.
    events: Vec<Value>,
    events_so_far: usize,
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Answer,
    Reasoning,
}

impl TextKind {
    fn name(self) -> &'static str {
        if self == Self::Answer { "output_text" } else { "reasoning_text" }
    }

    fn item(self) -> Value {
        match self {
            Self::Answer => json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}),
            Self::Reasoning => json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}),
        }
    }

    fn part(self, text: &str) -> Value {
        match self {
            Self::Answer => json!({"type": self.name(), "text": text, "annotations": [], "logprobs": []}),
            Self::Reasoning => json!({"type": self.name(), "text": text}),
        }
    }
}

impl Responses {
    fn emit(&mut self, name: &str, mut event: Value) {
        event["type"] = format!("response.{name}").into();
        event["sequence_number"] = self.events_so_far.into();
        self.events_so_far += 1;
        self.events.push(event);
    }

    /// An event about the content of the item in progress.
    fn emit_about(&mut self, item: &Value, name: &str, mut event: Value) {
        event["item_id"] = item["id"].clone();
        event["output_index"] = self.output.len().into();
        self.emit(name, event);
    }

    fn emit_response(&mut self, name: &str) -> Vec<Value> {
        self.response["output"] = self.output.clone().into();
        self.emit(name, json!({"response": self.response}));
        std::mem::take(&mut self.events)
    }

    fn begin_item(&mut self, item: &mut Value) {
        self.close_text("completed");
        item["status"] = "in_progress".into();
        self.emit("output_item.added", json!({"output_index": self.output.len(), "item": item}));
    }

    fn end_item(&mut self, mut item: Value, status: &str) {
        item["status"] = status.into();
        self.emit("output_item.done", json!({"output_index": self.output.len(), "item": item}));
        self.output.push(item);
    }

    fn write(&mut self, kind: TextKind, delta: &str) {
        let (_, item, text) = self.open.take_if(|open| open.0 == kind).unwrap_or_else(|| {
            let mut item = kind.item();
            self.begin_item(&mut item);
            self.emit_about(&item, "content_part.added", json!({"content_index": 0, "part": kind.part("")}));
            (kind, item, String::new())
        });
        let event = json!({"content_index": 0, "delta": delta, "logprobs": []});
        self.emit_about(&item, &format!("{}.delta", kind.name()), event);
        self.open = Some((kind, item, text + delta));
    }

    fn close_text(&mut self, status: &str) {
        let Some((kind, mut item, text)) = self.open.take() else { return };
        let event = json!({"content_index": 0, "text": text, "logprobs": []});
        self.emit_about(&item, &format!("{}.done", kind.name()), event);
        self.emit_about(&item, "content_part.done", json!({"content_index": 0, "part": kind.part(&text)}));
        item["content"] = json!([kind.part(&text)]);
        self.end_item(item, status);
    }

    fn call(&mut self, call: ToolCall) {
        let (name, arguments) = (call.name, call.arguments.to_string());
        let mut item = json!({"id": new_id("fc_"), "type": "function_call", "call_id": new_id("call_"), "name": name, "arguments": ""});
        self.begin_item(&mut item);
        self.emit_about(&item, "function_call_arguments.delta", json!({"delta": arguments}));
        self.emit_about(&item, "function_call_arguments.done", json!({"name": name, "arguments": arguments}));
        item["arguments"] = arguments.into();
        self.end_item(item, "completed");
    }

    fn conclude(&mut self, reason: FinishReason, Usage { prompt, cached, generated, reasoning }: Usage) -> Vec<Value> {
        let status = if reason == FinishReason::Length { "incomplete" } else { "completed" };
        self.close_text(status);
        self.response["status"] = status.into();
        self.response["incomplete_details"] =
            (reason == FinishReason::Length).then(|| json!({"reason": "max_output_tokens"})).into();
        self.response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        });
        self.emit_response(status)
    }
}

impl Protocol for Responses {
    const SAYS_DONE: bool = false;

    fn prepare(request: Request, model: &Arc<LoadedModel>) -> Result<(Self, Vec<Task>, Settings), ApiError> {
        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": now(), "model": model.name,
            "status": "in_progress", "error": null, "incomplete_details": null, "usage": null, "store": false,
            "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        let echoed = ["instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning"];
        for name in echoed.into_iter().chain(["temperature", "text", "tool_choice", "tools", "top_p"]) {
            if !request.0[name].is_null() {
                response[name] = request.0[name].clone();
            }
        }
        let request = input::as_chat(request)?;
        let settings = Settings::read(&request, model, usize::MAX)?;
        let task = chat::task(&request, model, &settings)?;
        Ok((
            Self { response, output: Vec::new(), open: None, events: Vec::new(), events_so_far: 0 },
            vec![task],
            settings,
        ))
    }

    fn begin(&mut self) -> Vec<Value> {
        [self.emit_response("created"), self.emit_response("in_progress")].concat()
    }

    fn event(&mut self, _: usize, event: Event) -> Vec<Value> {
        let parts = match event {
            Event::PromptLogprob(_) => Vec::new(),
            Event::Parts(parts, _) => parts,
            Event::Done(reason, usage) => return self.conclude(reason, usage),
        };
        for part in parts {
            match part {
                Part::Content(text) => self.write(TextKind::Answer, &text),
                Part::Reasoning(text) => self.write(TextKind::Reasoning, &text),
                Part::Call(call) => self.call(call),
            }
        }
        std::mem::take(&mut self.events)
    }

    fn end(&mut self) -> Vec<Value> {
        Vec::new()
    }

    fn fail(&mut self, error: &ApiError) -> Vec<Value> {
        self.close_text("incomplete");
        self.response["status"] = "failed".into();
        self.response["error"] = json!({"code": "server_error", "message": error.message});
        self.emit_response("failed")
    }

    fn whole(self) -> Value {
        self.response
    }
}
