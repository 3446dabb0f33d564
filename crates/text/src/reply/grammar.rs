//! Grammars that force a reply into a JSON schema or a tool call, in the form that the parser reads back.
//!
//! They are in llguidance's dialect of Lark, and are about text: a mark is matched by its spelling.

use serde_json::{Value, json};

use super::parser::{HARMONY_BODY, HARMONY_END, Parser};
use super::{Reply, calls};
use crate::chat::dialect::{CALL_CLOSE, CALL_OPEN, CallForm};

impl Reply {
    /// A grammar for an answer that is JSON of this schema. The model may think first, or call a tool instead.
    pub fn json_grammar(&self, schema: &Value) -> String {
        let rule = format!("json: {}\n", json_rule(schema));
        let Some(parser) = &self.parser else { return format!("start: json\n{rule}") };
        let head = literal(if parser.dialect.calls == CallForm::Harmony { "<|channel|>final<|message|>" } else { "" });
        let start = parser.start_rule();
        match parser.call_rules(None, true) {
            Some(calls) => format!("{start}answer: {head} json | calls\n{rule}{calls}"),
            None => format!("{start}answer: {head} json\n{rule}"),
        }
    }

    /// A grammar for a call to the tool named `only`, or to any tool, several times over if `parallel` and the
    /// model's form allows it. `None` if there is no such tool.
    pub fn call_grammar(&self, only: Option<&str>, parallel: bool) -> Option<String> {
        let parser = self.parser.as_ref()?;
        Some(format!("{}answer: calls\n{}", parser.start_rule(), parser.call_rules(only, parallel)?))
    }
}

impl Parser {
    /// Any thinking, then `answer`.
    fn start_rule(&self) -> String {
        let (mut open, mut close) = self.dialect.thought;
        let mut gap = r#""\n"? "\n"?"#.to_owned();
        if self.dialect.calls == CallForm::Harmony {
            (open, close, gap) = ("<|channel|>analysis<|message|>", HARMONY_END, literal("<|start|>assistant"));
        }
        let thinking = match (self.is_thinking(), self.dialect.thinks) {
            (true, _) => format!("thought {gap}"),
            (false, true) => format!("({} thought {gap})?", literal(open)),
            (false, false) => String::new(),
        };
        format!("start: {thinking} answer\n{}", text_rule("thought", close))
    }

    /// The rule `calls`, and those that it needs.
    fn call_rules(&self, only: Option<&str>, parallel: bool) -> Option<String> {
        let functions = self.tools.iter().map(|tool| &tool["function"]);
        let (mut choices, mut rules) = (Vec::new(), String::new());
        for (i, function) in functions.filter(|function| only.is_none_or(|name| function["name"] == name)).enumerate() {
            let (quoted, name) = (&function["name"], function["name"].as_str().unwrap_or_default());
            let mut schema = json!({"type": "object"});
            for (key, value) in function["parameters"].as_object().into_iter().flatten() {
                schema[key] = value.clone();
            }
            let (head, tail) = match self.dialect.calls {
                CallForm::Hermes => {
                    (format!("{CALL_OPEN}\n{{\"name\": {quoted}, \"arguments\": "), format!("}}\n{CALL_CLOSE}"))
                }
                CallForm::Xml => (format!("{CALL_OPEN}\n<function={name}>\n"), format!("</function>\n{CALL_CLOSE}")),
                CallForm::Llama3 => (format!("{{\"name\": {quoted}, \"parameters\": "), "}".into()),
                CallForm::Harmony => {
                    (format!("<|channel|>commentary to=functions.{name} <|constrain|>json{HARMONY_BODY}"), "".into())
                }
            };
            choices.push(format!("{} arguments{i} {}", literal(&head), literal(&tail)));
            rules += &match self.dialect.calls {
                CallForm::Xml => xml_rules(i, &schema),
                _ => format!("arguments{i}: {}\n", json_rule(&schema)),
            };
        }
        let repeats = parallel && only.is_none() && matches!(self.dialect.calls, CallForm::Hermes | CallForm::Xml);
        let more = if repeats { r#"("\n" call)*"# } else { "" };
        (!choices.is_empty()).then(|| format!("calls: call {more}\ncall: {}\n{rules}", choices.join(" | ")))
    }
}

/// The arguments in the order of the schema, strings bare and all else as JSON.
fn xml_rules(tool: usize, schema: &Value) -> String {
    const CLOSE: &str = "\n</parameter>\n";
    let (mut sequence, mut rules) = (String::new(), String::new());
    for (i, (key, property)) in schema["properties"].as_object().into_iter().flatten().enumerate() {
        let rule = format!("value{tool}_{i}");
        let required = schema["required"].as_array().is_some_and(|keys| keys.iter().any(|other| other == key));
        sequence +=
            &format!("({} {rule}){} ", literal(&format!("<parameter={key}>\n")), if required { "" } else { "?" });
        let words = property["enum"].as_array().and_then(|words| words.iter().map(Value::as_str).collect());
        rules += &match words.filter(|words: &Vec<&str>| !words.is_empty()) {
            Some(words) => {
                let words: Vec<String> = words.into_iter().map(|word| literal(&[word, CLOSE].concat())).collect();
                format!("{rule}: {}\n", words.join(" | "))
            }
            None if calls::types(property, schema).contains(&"string") => text_rule(&rule, CLOSE),
            None => {
                let mut property = if property.is_object() { property.clone() } else { json!({}) };
                for shared in ["$defs", "definitions"].into_iter().filter(|key| schema[key].is_object()) {
                    property[shared] = schema[shared].clone();
                }
                format!("{rule}: {rule}_json {}\n{rule}_json: {}\n", literal(CLOSE), json_rule(&property))
            }
        };
    }
    format!("arguments{tool}: {}\n{rules}", if sequence.is_empty() { "\"\"" } else { &sequence })
}

/// Any text up to and including the first `end`.
fn text_rule(name: &str, end: &str) -> String {
    format!("{name}[lazy]: /(?s:.*)/ {}\n", literal(end))
}

/// Whitespace is fixed, because a model that may pad without limit sometimes does.
fn json_rule(schema: &Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    schema["x-guidance"] =
        json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": ", "coerce_one_of": true});
    format!("%json {schema}")
}

fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}
