//! `/v1/messages`: the response, as content blocks.

use packwise_generation::{FinishReason, TokenUsage};
use packwise_text::Delta;
use serde_json::{Value, json};

use super::{error_body, input};
use crate::config::Config;
use crate::error::ApiError;
use crate::event::{Ending, Event};
use crate::model::LoadedModel;
use crate::protocol::generate::Protocol;
use crate::protocol::json_body::JsonBody;
use crate::protocol::output::new_id;
use crate::protocol::response::Framing;
use crate::request::GenerationRequest;

pub(super) struct Messages {
    /// The response, without its content.
    message: Value,
    /// The blocks that are complete.
    content: Vec<Value>,
    open: Option<OpenBlock>,
    /// The chunks that the current `on_` method will return.
    chunks: Vec<Value>,
    max_tokens: usize,
    hides_thinking: bool,
}

struct OpenBlock {
    block: Value,
    /// The text or the thinking so far.
    text: String,
}

impl Protocol for Messages {
    const FRAMING: Framing = Framing::NamedEvents;

    fn parse(body: &JsonBody, model: &LoadedModel, _: &Config) -> Result<(GenerationRequest, Self), ApiError> {
        let request = input::parse(body, model)?;
        let message = json!({
            "id": new_id("msg_"), "type": "message", "role": "assistant", "model": model.name, "content": [],
            "stop_reason": null, "stop_sequence": null,
        });
        let (max_tokens, hides_thinking) = (request.params.max_tokens, body["thinking"]["display"] == "omitted");
        Ok((request, Self { message, content: Vec::new(), open: None, chunks: Vec::new(), max_tokens, hides_thinking }))
    }

    fn on_start(&mut self, prompt: usize) -> Vec<Value> {
        self.message["usage"] = usage_json(TokenUsage { prompt, ..TokenUsage::default() });
        vec![json!({"type": "message_start", "message": self.message})]
    }

    fn on_event(&mut self, _choice: usize, event: Event) -> Vec<Value> {
        match event {
            Event::PromptLogprob(_) => {}
            Event::Output(deltas, _) => deltas.into_iter().for_each(|delta| self.add(delta)),
            Event::Finished(ending) => self.finish(ending),
        }
        std::mem::take(&mut self.chunks)
    }

    fn on_idle(&mut self) -> Vec<Value> {
        vec![json!({"type": "ping"})]
    }

    fn on_error(&mut self, error: &ApiError) -> Vec<Value> {
        vec![error_body(error)]
    }

    fn into_body(mut self) -> String {
        self.message["content"] = self.content.into();
        self.message.to_string()
    }
}

impl Messages {
    fn add(&mut self, delta: Delta) {
        match delta {
            Delta::Content(text) => {
                self.append(json!({"type": "text", "text": ""}), &text);
                self.emit_delta(json!({"type": "text_delta", "text": text}));
            }
            Delta::Reasoning(text) => {
                self.append(json!({"type": "thinking", "thinking": "", "signature": ""}), &text);
                if !self.hides_thinking {
                    self.emit_delta(json!({"type": "thinking_delta", "thinking": text}));
                }
            }
            Delta::CallName(name) => {
                self.open(json!({"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}))
            }
            Delta::CallArguments(text) => self.emit_delta(json!({"type": "input_json_delta", "partial_json": text})),
            Delta::CallEnd(call) => {
                if let Some(open) = &mut self.open {
                    open.block["input"] = call.arguments;
                }
                self.close();
            }
        }
    }

    /// Continues the open block if it has the type of `empty`, and otherwise begins one.
    fn append(&mut self, empty: Value, text: &str) {
        if self.open.as_ref().is_none_or(|open| open.block["type"] != empty["type"]) {
            self.open(empty);
        }
        if let Some(open) = &mut self.open {
            open.text += text;
        }
    }

    fn open(&mut self, block: Value) {
        self.close();
        self.chunks.push(json!({"type": "content_block_start", "index": self.content.len(), "content_block": block}));
        self.open = Some(OpenBlock { block, text: String::new() });
    }

    fn emit_delta(&mut self, delta: Value) {
        self.chunks.push(json!({"type": "content_block_delta", "index": self.content.len(), "delta": delta}));
    }

    fn close(&mut self) {
        let Some(OpenBlock { mut block, text }) = self.open.take() else { return };
        if block["type"] == "text" {
            block["text"] = text.into();
        } else if block["type"] == "thinking" {
            let (shown, hidden) = if self.hides_thinking { ("", &text[..]) } else { (&text[..], "") };
            block["thinking"] = shown.into();
            block["signature"] = input::signature(hidden).into();
            self.emit_delta(json!({"type": "signature_delta", "signature": block["signature"]}));
        }
        self.chunks.push(json!({"type": "content_block_stop", "index": self.content.len()}));
        self.content.push(block);
    }

    fn finish(&mut self, Ending { reason, usage, stop_string, .. }: Ending) {
        self.close();
        let stop_reason = match reason {
            FinishReason::ToolCalls => "tool_use",
            FinishReason::Length if usage.generated < self.max_tokens => "model_context_window_exceeded",
            FinishReason::Length => "max_tokens",
            FinishReason::Stop if stop_string.is_some() => "stop_sequence",
            FinishReason::Stop | FinishReason::Cancelled => "end_turn",
        };
        self.message["stop_reason"] = stop_reason.into();
        self.message["stop_sequence"] = stop_string.clone().into();
        self.message["usage"] = usage_json(usage);
        let delta = json!({"stop_reason": stop_reason, "stop_sequence": stop_string});
        self.chunks.push(json!({"type": "message_delta", "delta": delta, "usage": self.message["usage"]}));
        self.chunks.push(json!({"type": "message_stop"}));
    }
}

/// In this API, `input_tokens` leaves out those that came from the cache.
fn usage_json(TokenUsage { prompt, cached, generated, .. }: TokenUsage) -> Value {
    json!({
        "input_tokens": prompt - cached, "cache_read_input_tokens": cached, "cache_creation_input_tokens": 0,
        "output_tokens": generated,
    })
}
