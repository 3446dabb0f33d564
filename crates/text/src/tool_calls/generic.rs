//! For models whose template has no known format. The system message teaches them the Hermes format, which most
//! instruction-tuned models can follow, and earlier calls and results are written into the messages as text.

use serde_json::Value;

use super::format::ToolCallFormat;
use super::hermes::Hermes;
use super::tagged::{CLOSE, OPEN};
use crate::jinja::dumps;
use crate::message::{Message, Part, Role, append_paragraph};
use crate::scanner::{Scanner, Section};

pub(super) struct Generic;

impl ToolCallFormat for Generic {
    fn recognises(&self, _template: &str) -> bool {
        true
    }

    fn adapt_input(&self, messages: &mut Vec<Message>, tools: &mut Vec<Value>) {
        for message in messages.iter_mut() {
            for call in std::mem::take(&mut message.tool_calls) {
                append_paragraph(&mut message.content, &format!("{OPEN}\n{}\n{CLOSE}", dumps(&call.function_json())));
            }
            if message.role == Role::Tool {
                *message = Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
            }
        }
        if !tools.is_empty() {
            let listed = tools.drain(..).map(|tool| dumps(&tool)).collect::<Vec<_>>().join("\n");
            let instructions = format!(
                "You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n\
                 {OPEN}\n{{\"name\": \"its name\", \"arguments\": {{\"a parameter\": \"its value\"}}}}\n{CLOSE}"
            );
            let after_system = messages.iter().take_while(|message| message.role == Role::System).count();
            messages.insert(after_system, Message::new(Role::System, instructions));
        }
    }

    fn special_tokens(&self, has_tools: bool) -> &'static [&'static str] {
        Hermes.special_tokens(has_tools)
    }

    fn parse(&self, scanner: &mut Scanner) -> Option<Section> {
        Hermes.parse(scanner)
    }

    fn parse_end(&self, scanner: &Scanner) -> Option<Vec<Part>> {
        Hermes.parse_end(scanner)
    }

    fn call_rule(&self, rule: &str, name: &str, schema: &Value) -> String {
        Hermes.call_rule(rule, name, schema)
    }

    fn allows_parallel_calls(&self) -> bool {
        Hermes.allows_parallel_calls()
    }
}
