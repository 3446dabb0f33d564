//! Lark grammars that constrain a reply to a JSON schema or to tool calls, in the format that the parser reads.

use serde_json::{Value, json};

use super::parser::Parser;
use crate::lark;
use crate::reasoning::ReasoningTags;
use crate::scanner::Section;

/// Content that is JSON of this schema, or tool calls if there are tools.
pub(super) fn json(parser: Option<&Parser>, schema: &Value) -> String {
    let Some(parser) = parser else { return lark::json_rule("start", "", schema, "") };
    let start = start_rule(parser);
    let content = lark::json_rule("content", parser.format.content_prefix(), schema, "");
    match call_rules(parser, None, true) {
        Some(calls) => format!("{start}answer: content | calls\n{content}{calls}"),
        None => format!("{start}answer: content\n{content}"),
    }
}

/// Tool calls and no content. `None` if no tool may be called.
pub(super) fn calls(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    Some(format!("{}answer: calls\n{}", start_rule(parser), call_rules(parser, only, parallel)?))
}

/// Defines `start`: any reasoning, and then `answer`.
fn start_rule(parser: &Parser) -> String {
    let ReasoningTags { open, close, separator, is_expected } = parser.scanner.reasoning_tags;
    let reasoning = if parser.scanner.section() == Section::Reasoning {
        format!("reasoning {separator}")
    } else if is_expected {
        format!("({} reasoning {separator})?", lark::literal(open))
    } else {
        String::new()
    };
    format!("start: {reasoning} answer\n{}", lark::text_rule("reasoning", close))
}

/// Defines `calls`, and a rule for each tool that may be called.
fn call_rules(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    let functions = parser.scanner.tools.iter().map(|tool| &tool["function"]);
    let (mut names, mut rules) = (Vec::new(), String::new());
    for function in functions.filter(|function| only.is_none_or(|name| function["name"] == name)) {
        let mut schema = json!({"type": "object"});
        for (key, value) in function["parameters"].as_object().into_iter().flatten() {
            schema[key] = value.clone();
        }
        let rule = format!("call{}", names.len());
        rules += &parser.format.call_rule(&rule, function["name"].as_str().unwrap_or_default(), &schema);
        names.push(rule);
    }
    let repeats = parallel && only.is_none() && parser.format.allows_parallel_calls();
    let more = if repeats { r#"("\n" call)*"# } else { "" };
    (!names.is_empty()).then(|| format!("calls: call {more}\ncall: {}\n{rules}", names.join(" | ")))
}
