//! `/v1/responses`, without stored state: each request brings its whole conversation.

mod input;
mod tools;

use std::time::SystemTime;

use packwise_generation::{FinishReason, TokenUsage};
use packwise_text::{Delta, ToolCall};
use serde_json::{Value, json};

use self::tools::Tools;
use crate::config::Config;
use crate::error::ApiError;
use crate::event::Event;
use crate::model::LoadedModel;
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::JsonBody;
use crate::protocol::output::{new_id, unix_seconds};
use crate::protocol::response::Framing;
use crate::request::GenerationRequest;

/// The fields of a request that its response repeats.
const ECHOED_FIELDS: [&str; 10] = [
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "reasoning",
    "temperature",
    "text",
    "tool_choice",
    "tools",
    "top_p",
];

pub(super) struct Responses {
    /// The response object. Its `output` is filled in whenever it is sent.
    response: Value,
    /// The items that are complete.
    output: Vec<Value>,
    open_text: Option<OpenText>,
    /// The call that is being written, and its arguments so far.
    open_call: Option<(Value, String)>,
    tools: Tools,
    /// The chunks that the current `on_` method will return.
    chunks: Vec<Value>,
    sequence_number: usize,
}

/// The message or reasoning item that is being written.
struct OpenText {
    kind: TextKind,
    item: Value,
    text: String,
}

impl Protocol for Responses {
    const FRAMING: Framing = Framing::NamedEvents;

    fn parse(body: &JsonBody, model: &LoadedModel, _: &Config) -> Result<(GenerationRequest, Self), ApiError> {
        let (request, tools) = input::parse(body, model)?;
        let mut response = json!({
            "id": new_id("resp_"), "object": "response", "created_at": unix_seconds(SystemTime::now()),
            "model": model.name, "status": "in_progress", "error": null, "incomplete_details": null, "usage": null,
            "store": false, "tools": [], "tool_choice": "auto", "parallel_tool_calls": true,
        });
        for name in ECHOED_FIELDS.into_iter().filter(|name| !body[name].is_null()) {
            response[name] = body[name].clone();
        }
        Ok((
            request,
            Self {
                response,
                output: Vec::new(),
                open_text: None,
                open_call: None,
                tools,
                chunks: Vec::new(),
                sequence_number: 0,
            },
        ))
    }

    /// Codex shortens its conversation only on a `response.failed` with this code.
    fn streams_refusal(error: &ApiError) -> bool {
        matches!(error, ApiError::ContextOverflow { .. })
    }

    fn on_start(&mut self, _: usize) -> Vec<Value> {
        self.emit_response("created");
        self.emit_response("in_progress");
        std::mem::take(&mut self.chunks)
    }

    fn on_event(&mut self, _choice: usize, event: Event) -> Vec<Value> {
        match event {
            Event::PromptLogprob(_) => {}
            Event::Output(deltas, _) => deltas.into_iter().for_each(|delta| match delta {
                Delta::Content(text) => self.append_text(TextKind::Content, &text),
                Delta::Reasoning(text) => self.append_text(TextKind::Reasoning, &text),
                Delta::CallName(name) => self.begin_call(&name),
                Delta::CallArguments(text) => self.append_arguments(&text),
                Delta::CallEnd(call) => self.close_call(Some(call)),
            }),
            Event::Finished(ending) => self.finish(ending.reason, ending.usage),
        }
        std::mem::take(&mut self.chunks)
    }

    /// Codex's idle timer ignores comments.
    fn on_idle(&mut self) -> Vec<Value> {
        self.emit_response("in_progress");
        std::mem::take(&mut self.chunks)
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        self.close_text("incomplete");
        self.response["status"] = "failed".into();
        let code = if Self::streams_refusal(error) { error.code() } else { "server_error" };
        self.response["error"] = json!({"code": code, "message": error.message()});
        self.emit_response("failed");
        std::mem::take(&mut self.chunks)
    }

    fn into_body(self) -> String {
        self.response.to_string()
    }
}

impl Responses {
    fn emit(&mut self, name: &str, mut chunk: Value) {
        chunk["type"] = format!("response.{name}").into();
        chunk["sequence_number"] = self.sequence_number.into();
        self.sequence_number += 1;
        self.chunks.push(chunk);
    }

    /// Emits a chunk about the content of the item in progress.
    fn emit_for_item(&mut self, item: &Value, name: &str, mut chunk: Value) {
        chunk["item_id"] = item["id"].clone();
        chunk["output_index"] = self.output.len().into();
        self.emit(name, chunk);
    }

    fn emit_response(&mut self, name: &str) {
        self.response["output"] = self.output.clone().into();
        self.emit(name, json!({"response": self.response}));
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

    /// Continues the open item if it is of this kind, and otherwise begins one.
    fn append_text(&mut self, kind: TextKind, delta: &str) {
        let mut open = self.open_text.take_if(|open| open.kind == kind).unwrap_or_else(|| {
            let mut item = kind.new_item();
            self.begin_item(&mut item);
            self.emit_for_item(&item, "content_part.added", json!({"content_index": 0, "part": kind.part("")}));
            OpenText { kind, item, text: String::new() }
        });
        let chunk = json!({"content_index": 0, "delta": delta, "logprobs": []});
        self.emit_for_item(&open.item, &format!("{}.delta", kind.part_type()), chunk);
        open.text += delta;
        self.open_text = Some(open);
    }

    fn close_text(&mut self, status: &str) {
        let Some(OpenText { kind, mut item, text }) = self.open_text.take() else { return };
        let chunk = json!({"content_index": 0, "text": text, "logprobs": []});
        self.emit_for_item(&item, &format!("{}.done", kind.part_type()), chunk);
        self.emit_for_item(&item, "content_part.done", json!({"content_index": 0, "part": kind.part(&text)}));
        item["content"] = json!([kind.part(&text)]);
        self.end_item(item, status);
    }

    fn begin_call(&mut self, name: &str) {
        let tool = self.tools.find(name);
        let (id, kind, text_key) =
            if tool.is_custom { ("ctc_", "custom_tool_call", "input") } else { ("fc_", "function_call", "arguments") };
        let mut item =
            json!({"id": new_id(id), "type": kind, "call_id": new_id("call_"), "name": tool.name, text_key: ""});
        if let Some(namespace) = tool.namespace {
            item["namespace"] = namespace.into();
        }
        self.begin_item(&mut item);
        self.open_call = Some((item, String::new()));
    }

    /// A custom tool's input is known only once its JSON is whole.
    fn append_arguments(&mut self, delta: &str) {
        let Some((item, arguments)) = self.open_call.take() else { return };
        if item["type"] == "function_call" {
            self.emit_for_item(&item, "function_call_arguments.delta", json!({"delta": delta}));
        }
        self.open_call = Some((item, arguments + delta));
    }

    /// With `None`, the call has been cut off.
    fn close_call(&mut self, whole: Option<ToolCall>) {
        let Some((mut item, arguments)) = self.open_call.take() else { return };
        if item["type"] == "function_call" {
            let chunk = json!({"name": item["name"], "arguments": arguments});
            self.emit_for_item(&item, "function_call_arguments.done", chunk);
            item["arguments"] = arguments.into();
        } else {
            let input = whole.as_ref().and_then(|call| call.arguments["input"].as_str()).unwrap_or(&arguments);
            self.emit_for_item(&item, "custom_tool_call_input.delta", json!({"delta": input}));
            self.emit_for_item(&item, "custom_tool_call_input.done", json!({"input": input}));
            item["input"] = input.into();
        }
        self.end_item(item, if whole.is_some() { "completed" } else { "incomplete" });
    }

    fn finish(&mut self, reason: FinishReason, usage: TokenUsage) {
        let is_cut_off = reason == FinishReason::Length;
        let status = if is_cut_off { "incomplete" } else { "completed" };
        self.close_text(status);
        self.close_call(None);
        self.response["status"] = status.into();
        self.response["incomplete_details"] = is_cut_off.then(|| json!({"reason": "max_output_tokens"})).into();
        let TokenUsage { prompt, cached, generated, reasoning, .. } = usage;
        self.response["usage"] = json!({
            "input_tokens": prompt, "input_tokens_details": {"cached_tokens": cached, "cache_write_tokens": 0},
            "output_tokens": generated, "output_tokens_details": {"reasoning_tokens": reasoning},
            "total_tokens": prompt + generated,
        });
        self.emit_response(status);
    }
}

#[derive(Clone, Copy, PartialEq)]
enum TextKind {
    Content,
    Reasoning,
}

impl TextKind {
    fn part_type(self) -> &'static str {
        match self {
            Self::Content => "output_text",
            Self::Reasoning => "reasoning_text",
        }
    }

    fn new_item(self) -> Value {
        match self {
            Self::Content => json!({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}),
            Self::Reasoning => json!({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}),
        }
    }

    fn part(self, text: &str) -> Value {
        match self {
            Self::Content => json!({"type": self.part_type(), "text": text, "annotations": [], "logprobs": []}),
            Self::Reasoning => json!({"type": self.part_type(), "text": text}),
        }
    }
}
