//! Lark grammars that constrain a whole reply, in the format that the parser reads.

use serde_json::Value;

use super::parser::{Parser, Section};
use crate::lark::{self, SPACE, literal};
use crate::reasoning::ReasoningTags;
use crate::tool_calls::tool_name;

/// Content that is JSON of this schema, or tool calls if there are tools.
pub(super) fn json(parser: Option<&Parser>, schema: &Value) -> String {
    content(parser, &lark::json_rule("content", schema))
}

/// Content that fits the rule `content`, which `rules` defines, or tool calls if there are tools.
pub(super) fn content(parser: Option<&Parser>, rules: &str) -> String {
    let Some(parser) = parser else { return format!("start: content\n{rules}") };
    let (start, prefix) = (start_rule(parser), content_prefix(parser));
    match call_rules(parser, None, true) {
        Some(calls) => format!("{start}answer: {prefix} content | calls\n{rules}{calls}"),
        None => format!("{start}answer: {prefix} content\n{rules}"),
    }
}

fn content_prefix(parser: &Parser) -> String {
    match parser.format.content_prefix() {
        prefix if prefix.is_empty() || parser.section() == Section::Content => String::new(),
        prefix => format!("{SPACE} {}", literal(prefix.trim_start())),
    }
}

/// Tool calls and no content. `None` if no tool may be called.
pub(super) fn calls(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    Some(format!("{}answer: calls\n{}", start_rule(parser), call_rules(parser, only, parallel)?))
}

/// Any text that does not begin a call.
pub(super) fn no_calls(parser: &Parser) -> String {
    let (syntax, triggers) = (parser.format.syntax(), parser.format.triggers());
    let mut banned: Vec<String> = triggers.iter().copied().map(literal).collect();
    // A call that no trigger announces is known by its tool's name.
    for open in syntax.open_tags().filter(|open| !triggers.contains(open)) {
        banned
            .extend(parser.tools.iter().map(|tool| literal(&format!("{open}{}", syntax.call_start(tool_name(tool))))));
    }
    let prefix = if parser.format.prompt_opens_block() { content_prefix(parser) } else { String::new() };
    format!("start: {prefix} TEXT\nTEXT: /(?s:.*)/ & ~(/(?s:.*)/ ({}) /(?s:.*)/)\n", banned.join(" | "))
}

/// Defines `start`: any reasoning, and then `answer`.
fn start_rule(parser: &Parser) -> String {
    let ReasoningTags { open, close, separator, is_expected } = parser.tags;
    let reasoning = format!("reasoning {}", lark::spaced(separator));
    let start = match parser.section() {
        Section::Reasoning => reasoning,
        Section::Start if is_expected => {
            format!("{} ({SPACE} {} {reasoning})?", literal(parser.message_start), literal(open.trim()))
        }
        Section::Start | Section::Content => String::new(),
    };
    format!("start: {start} answer\n{}", lark::text_rule("reasoning", close))
}

/// Defines `calls`, and a rule for each tool that may be called.
fn call_rules(parser: &Parser, only: Option<&str>, parallel: bool) -> Option<String> {
    let is_wanted = |tool: &&Value| only.is_none_or(|name| tool_name(tool) == name);
    let tools: Vec<&Value> = parser.tools.iter().filter(is_wanted).collect();
    let parallel = parallel && only.is_none();
    (!tools.is_empty()).then(|| parser.format.syntax().calls_rule(&tools, parallel, parser.format.prompt_opens_block()))
}
