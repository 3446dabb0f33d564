//! Parsing for the formats that put each call between `<tool_call>` and `</tool_call>`.

use serde_json::Value;

use crate::message::{Part, ToolCall};
use crate::scanner::{Scanner, Section};

pub(super) const OPEN: &str = "<tool_call>";
pub(super) const CLOSE: &str = "</tool_call>";

/// Reads the text between the tags, given the tools. Returns `None` if it is not one whole call.
type BodyParser = fn(&str, &[Value]) -> Option<ToolCall>;

pub(super) fn parse(scanner: &mut Scanner, parse_body: BodyParser) -> Option<Section> {
    match scanner.section() {
        Section::Content if !scanner.tools.is_empty() => {
            scanner.emit_text_before(OPEN)?;
            Some(Section::ToolCall)
        }
        // An argument may contain the closing tag, so a call ends at the first one before which it is complete.
        Section::ToolCall => loop {
            let end = scanner.find_next(CLOSE)?;
            if let Some(call) = parse_call(&scanner.pending()[..end], &scanner.tools, parse_body) {
                scanner.emit([Part::Call(call)]);
                scanner.skip(end + CLOSE.len());
                return Some(Section::Content);
            }
        },
        _ => scanner.parse_text(),
    }
}

/// Models often stop without the closing tag.
pub(super) fn parse_end(scanner: &Scanner, parse_body: BodyParser) -> Option<Vec<Part>> {
    if scanner.section() != Section::ToolCall {
        return None;
    }
    Some(vec![Part::Call(parse_call(scanner.pending(), &scanner.tools, parse_body)?)])
}

fn parse_call(text: &str, tools: &[Value], parse_body: BodyParser) -> Option<ToolCall> {
    parse_body(text.trim().strip_prefix(OPEN)?.trim_start(), tools)
}
