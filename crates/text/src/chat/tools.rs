//! Finds a template's tool-call format, and makes up for what the template leaves out: the list of tools, calls, or
//! their results.

use std::collections::{HashMap, VecDeque};

use serde_json::{Value, json};

use crate::jinja::dumps;
use crate::message::{Message, Role, ToolCall, append_paragraph};
use crate::reply::{Delta, Parser};
use crate::tool_calls::{FORMATS, TAUGHT, ToolCallFormat};

const PROBE_NAMES: [&str; 2] = ["probe_first", "probe_second"];
const PROBE_QUESTION: &str = "probe_question";
const PROBE_RESULT: &str = "probe_result";
/// How far before a probe's name its call may start, and how far after it the call may end.
const PROBE_REACH: usize = 512;

/// What a template does with tools.
#[derive(Clone, Copy)]
pub(crate) struct ToolSupport {
    pub format: &'static dyn ToolCallFormat,
    lists_tools: bool,
    writes_calls: bool,
    /// Whether it takes a call's arguments as JSON text, and not as an object.
    wants_text_arguments: bool,
    /// Whether it writes several calls in one message.
    writes_parallel_calls: bool,
    writes_results: bool,
}

impl ToolSupport {
    /// `render` applies the template, whose source is `source`, to messages and tools.
    pub(super) fn probe(source: &str, render: impl Fn(&[Value], &[Value]) -> Option<String>) -> Self {
        let tools = PROBE_NAMES.map(probe_tool);
        let with_format = |format| Self {
            format,
            lists_tools: false,
            writes_calls: false,
            wants_text_arguments: false,
            writes_parallel_calls: true,
            writes_results: false,
        };
        // What is rendered after the question, for a conversation with this many calls.
        let history = |support: Self, calls| {
            let mut messages = probe_conversation(calls);
            support.adapt(&mut messages, &mut Vec::new());
            let messages: Vec<_> = messages.into_iter().map(|message| support.template_message(message)).collect();
            let text = render(&messages, &tools).unwrap_or_default();
            text.rsplit_once(PROBE_QUESTION).map_or_else(String::new, |(_, after)| after.to_owned())
        };
        let as_written = |format, wants_text_arguments| Self {
            writes_calls: true,
            writes_results: true,
            wants_text_arguments,
            ..with_format(format)
        };

        let mut candidates = FORMATS.iter().copied().filter(|format| format.recognises(source));
        let mut variants = candidates.clone().flat_map(|format| [as_written(format, false), as_written(format, true)]);
        let mut support = match variants.find(|&variant| reads_probe(variant.format, &history(variant, 1), 0, &tools)) {
            Some(support) => {
                Self { writes_parallel_calls: reads_probe(support.format, &history(support, 2), 1, &tools), ..support }
            }
            None => {
                let writes_unknown_form = history(as_written(TAUGHT, false), 1).contains("probe_value");
                match candidates.next().filter(|_| !writes_unknown_form) {
                    Some(format) => with_format(format),
                    None => return with_format(TAUGHT),
                }
            }
        };
        support.writes_results = history(Self { writes_results: true, ..support }, 1).contains(PROBE_RESULT);
        let question = [json!({"role": "user", "content": PROBE_QUESTION})];
        support.lists_tools = render(&question, &tools).is_some_and(|text| text.contains(PROBE_NAMES[1]));
        support
    }

    /// Rewrites whatever the template cannot render.
    pub(super) fn adapt(self, messages: &mut Vec<Message>, tools: &mut Vec<Value>) {
        let syntax = self.format.syntax();
        link_results(messages, syntax.call_id);
        if !self.writes_parallel_calls {
            split_parallel_calls(messages);
        }
        for message in messages.iter_mut() {
            if !self.writes_calls && !message.tool_calls.is_empty() {
                append_paragraph(&mut message.content, &syntax.write(&std::mem::take(&mut message.tool_calls)));
            }
            if !self.writes_results && message.role == Role::Tool {
                *message = Message::new(Role::User, format!("<tool_response>\n{}\n</tool_response>", message.content));
            }
        }
        tools.iter_mut().for_each(|tool| self.format.adapt_tool(tool));
        if !self.lists_tools && !tools.is_empty() {
            let after_system = messages.iter().take_while(|message| message.role == Role::System).count();
            messages.insert(after_system, Message::new(Role::System, self.instructions(&std::mem::take(tools))));
        }
    }

    pub(super) fn template_message(self, message: Message) -> Value {
        let mut message = self.format.template_message(message);
        let calls = message.get_mut("tool_calls").and_then(Value::as_array_mut).filter(|_| self.wants_text_arguments);
        for call in calls.into_iter().flatten() {
            call["function"]["arguments"] = dumps(&call["function"]["arguments"]).into();
        }
        message
    }

    fn instructions(self, tools: &[Value]) -> String {
        let listed = tools.iter().map(dumps).collect::<Vec<_>>().join("\n");
        let example = ToolCall::new("its_name", json!({"a_parameter": "its value"}));
        format!(
            "You can call these tools:\n<tools>\n{listed}\n</tools>\n\nTo call one, write:\n{}\n\n\
             Once you have a tool's result, or if you need no tool, answer the user in plain text.",
            self.format.syntax().write(example.as_slice()),
        )
    }
}

fn probe_tool(name: &str) -> Value {
    let properties = json!({"probe_key": {"type": "string", "description": "A value"}});
    let parameters = json!({"type": "object", "properties": properties, "required": ["probe_key"]});
    json!({"type": "function", "function": {"name": name, "description": "A tool", "parameters": parameters}})
}

fn probe_call(index: usize) -> ToolCall {
    ToolCall { name: PROBE_NAMES[index].to_owned(), arguments: json!({"probe_key": "probe_value"}), id: String::new() }
}

fn probe_conversation(calls: usize) -> Vec<Message> {
    let assistant = Message { tool_calls: (0..calls).map(probe_call).collect(), ..Message::new(Role::Assistant, "") };
    let results = std::iter::repeat_n(Message::new(Role::Tool, PROBE_RESULT), calls);
    [Message::new(Role::User, PROBE_QUESTION), assistant].into_iter().chain(results).collect()
}

/// Whether a reply that starts somewhere in `history` has the probe's call of this index.
fn reads_probe(format: &'static dyn ToolCallFormat, history: &str, index: usize, tools: &[Value]) -> bool {
    let Some(name) = history.find(PROBE_NAMES[index]) else { return false };
    let (wanted, end) = (Delta::CallEnd(probe_call(index)), history.floor_char_boundary(name + PROBE_REACH));
    let parser = Parser::new(format, format.reasoning_tags(""), "", tools);
    let mut starts = (name.saturating_sub(PROBE_REACH)..=name).filter(|&start| history.is_char_boundary(start));
    starts.any(|start| parser.clone().push(&history[start..end], true).contains(&wanted))
}

/// Gives each call an id, and each result the id and the name of its call. A result that has no id belongs to the
/// oldest call without a result. With `make_id`, every id is replaced.
fn link_results(messages: &mut [Message], make_id: Option<fn(usize, &str) -> String>) {
    // For each call of the latest message with calls, by the client's id: our id and the name.
    let mut unanswered: HashMap<String, VecDeque<(String, String)>> = HashMap::new();
    let (mut order, mut count) = (VecDeque::new(), 0);
    for message in messages {
        if !message.tool_calls.is_empty() {
            unanswered.clear();
            order.clear();
        }
        for call in &mut message.tool_calls {
            let given = call.id.clone();
            match make_id {
                Some(make_id) => call.id = make_id(count, &call.name),
                None if given.is_empty() => call.id = format!("call{count:05}"),
                None => {}
            }
            count += 1;
            unanswered.entry(given.clone()).or_default().push_back((call.id.clone(), call.name.clone()));
            order.push_back(given);
        }
        if message.role == Role::Tool {
            let oldest = order.pop_front().unwrap_or_default();
            let given = if unanswered.contains_key(&message.tool_call_id) { &message.tool_call_id } else { &oldest };
            if let Some((id, name)) = unanswered.get_mut(given).and_then(VecDeque::pop_front) {
                message.tool_call_id = id;
                if message.name.is_empty() {
                    message.name = name;
                }
            }
        }
    }
}

/// For templates that take one call in a message: gives each call a message of its own, followed by its result.
fn split_parallel_calls(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let mut results: VecDeque<Message> =
            std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)).collect();
        for call in std::mem::take(&mut message.tool_calls) {
            let result = results.iter().position(|result| result.tool_call_id == call.id);
            // The first call keeps the message's text.
            let text = std::mem::replace(&mut message, Message::new(Role::Assistant, ""));
            messages.push(Message { role: Role::Assistant, tool_calls: vec![call], ..text });
            messages.extend(result.and_then(|index| results.remove(index)));
        }
        messages.extend(results);
    }
}
