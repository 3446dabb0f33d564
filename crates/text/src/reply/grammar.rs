//! Lark grammars that constrain a whole reply, in the format that the parser reads.

use serde_json::Value;

use super::parser::{Parser, Section};
use crate::lark::{self, literal};
use crate::reasoning::ReasoningTags;

/// Content that is JSON of this schema, or tool calls if there are tools.
pub(super) fn json(parser: Option<&Parser>, schema: &Value) -> String {
    content(parser, &lark::json_rule("content", schema))
}

/// Content that fits the rule `content`, which `rules` defines, or tool calls if there are tools.
pub(super) fn content(parser: Option<&Parser>, rules: &str) -> String {
    let Some(parser) = parser else { return format!("start: content\n{rules}") };
    let (start, prefix) = (start_rule(parser), literal(parser.format.content_prefix()));
    match call_rules(parser, None, true) {
        Some(calls) => format!("{start}answer: {prefix} content | calls\n{rules}{calls}"),
        None => format!("{start}answer: {prefix} content\n{rules}"),
    }
}

/// Tool calls and no content. `None` if no tool may be called.
pub(super) fn calls(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    Some(format!("{}answer: calls\n{}", start_rule(parser), call_rules(parser, only, parallel)?))
}

/// Any text that does not begin a call of one of these tools.
pub(super) fn no_calls(parser: &Parser, tools: &[Value]) -> String {
    let syntax = parser.format.syntax();
    let mut banned: Vec<String> = parser.format.triggers().into_iter().map(literal).collect();
    if !parser.format.triggers().contains(&syntax.open.trim()) {
        let start = |tool: &Value| {
            [syntax.open, &syntax.header(tool["function"]["name"].as_str().unwrap_or_default())].concat()
        };
        banned.extend(tools.iter().map(|tool| literal(start(tool).trim())));
    }
    format!("start: TEXT\nTEXT: /(?s:.*)/ & ~(/(?s:.*)/ ({}) /(?s:.*)/)\n", banned.join(" | "))
}

/// Defines `start`: any reasoning, and then `answer`.
fn start_rule(parser: &Parser) -> String {
    let ReasoningTags { open, close, separator, is_expected } = parser.tags;
    let separator = lark::with_optional_breaks(separator);
    let reasoning = match parser.section() {
        Section::Reasoning => format!("reasoning {separator}"),
        Section::Start if is_expected => format!("({} reasoning {separator})?", literal(open)),
        Section::Start | Section::Content => String::new(),
    };
    format!("start: {reasoning} answer\n{}", lark::text_rule("reasoning", close))
}

/// Defines `calls`, and a rule for each tool that may be called.
fn call_rules(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    let is_wanted = |tool: &&Value| only.is_none_or(|name| tool["function"]["name"] == name);
    let tools: Vec<&Value> = parser.tools.iter().filter(is_wanted).collect();
    let parallel = parallel && only.is_none();
    (!tools.is_empty()).then(|| parser.format.syntax().calls_rule(&tools, parallel, parser.format.prompt_opens_block()))
}
