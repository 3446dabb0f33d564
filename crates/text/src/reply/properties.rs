//! What holds for any reply in any format. The fuzzer and a seeded test both run [`check`].

use serde_json::{Value, json};

use super::{Delta, Parser};
use crate::message::{Part, ToolCall};
use crate::tool_calls::{FORMATS, ToolCallFormat};

/// It is in no tag, so whatever drops it loses text.
const MARK: &str = "§";

pub(super) fn tools() -> Vec<Value> {
    let properties = json!({
        "code": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "zip": {"$ref": "#/$defs/zip"},
        "list": {"type": "array"}, "loop": {"$ref": "#/properties/loop"},
    });
    let parameters = json!({"properties": properties, "$defs": {"zip": {"enum": ["10115"]}}});
    vec![json!({"function": {"name": "f", "parameters": parameters}})]
}

pub(super) fn call(arguments: Value) -> ToolCall {
    ToolCall { name: "f".into(), arguments, id: String::new() }
}

/// Panics if a property fails. The first three bytes choose the format, the prompt and the size of the pieces. Each of
/// the others is an ASCII character, or chooses a fragment of the format's text.
pub fn check(bytes: &[u8]) {
    let [format, prompt, piece_size, bytes @ ..] = bytes else { return };
    let format = FORMATS[usize::from(*format) % FORMATS.len()];
    let (tags, fragments) = (format.reasoning_tags(""), fragments(format));
    let piece = |&byte: &u8| match byte.checked_sub(128) {
        Some(index) => fragments[usize::from(index) % fragments.len()].clone(),
        None => char::from(byte).to_string(),
    };
    let start = if prompt & 1 == 0 { format.content_prefix() } else { "" };
    let text = start.to_owned() + &bytes.iter().map(piece).collect::<String>();
    let parser = Parser::new(format, tags, if prompt & 2 == 0 { "" } else { tags.open }, &tools());
    let piece_size = 1 + usize::from(piece_size % 8);

    let whole = merge(parser.clone().push(&text, true));
    assert_eq!(
        merge(stream(parser.clone(), &text, piece_size, false)),
        whole,
        "pieces differ from the whole: {text:?}"
    );
    merge(stream(parser, &text, piece_size, true));

    // Only calls and the headers of messages may hold text that is not passed on.
    let has_header = !format.content_prefix().is_empty()
        && (prompt & 3 != 0 || format.syntax().message_end.is_some_and(|end| text.contains(end)));
    let marks = |part: &Part| match part {
        Part::Reasoning(text) | Part::Content(text) => Some(text.matches(MARK).count()),
        Part::Call(_) => None,
    };
    if let Some(shown) = whole.iter().map(marks).sum::<Option<usize>>().filter(|_| !has_header) {
        assert_eq!(shown, text.matches(MARK).count(), "text was lost: {text:?}");
    }
}

/// Whole calls, their parts, and the format's tags.
fn fragments(format: &dyn ToolCallFormat) -> Vec<String> {
    let (syntax, tags) = (format.syntax(), format.reasoning_tags(""));
    let arguments = [json!({"code": "a \"b\"", "list": [1, {"k": null}]}), json!({"count": 2}), json!({})];
    let calls = syntax.write(&arguments.map(call));
    let mut fragments = vec![syntax.write(&[call(json!({"code": MARK}))]), " ".repeat(600), syntax.call_start("f")];
    fragments.extend([MARK, "\u{3000}", "\\u00e9"].map(str::to_owned));
    let fixed = [tags.open, tags.close, tags.separator, format.content_prefix(), syntax.open, syntax.close];
    fragments.extend(fixed.into_iter().chain(syntax.message_end).chain(syntax.other_open).map(str::to_owned));
    for part in calls.split_inclusive(['>', ']', ':', '(', ',', '\n']) {
        if !fragments.iter().any(|known| known == part) {
            fragments.push(part.to_owned());
        }
    }
    fragments.extend(calls.char_indices().step_by(calls.len() / 8).map(|(end, _)| calls[..end].to_owned()));
    fragments
}

/// The deltas for a text that comes `piece_size` characters at a time. With `trusts`, begun calls stream.
pub(super) fn stream(mut parser: Parser, text: &str, piece_size: usize, trusts: bool) -> Vec<Delta> {
    let mut deltas = Vec::new();
    for piece in text.chars().collect::<Vec<_>>().chunks(piece_size) {
        deltas.extend(parser.push(&String::from_iter(piece), false));
        if trusts {
            deltas.extend(parser.trust_call(true));
        }
    }
    deltas.extend(parser.push("", true));
    deltas
}

/// Joins neighbouring text, and checks that each call is what its pieces add up to.
pub(super) fn merge(deltas: Vec<Delta>) -> Vec<Part> {
    let (mut parts, mut begun) = (Vec::new(), None);
    for delta in deltas {
        match (delta, parts.last_mut()) {
            (Delta::Content(more), Some(Part::Content(text)))
            | (Delta::Reasoning(more), Some(Part::Reasoning(text))) => *text += &more,
            (Delta::CallName(name), _) => begun = Some((name, String::new())),
            (Delta::CallArguments(more), _) => begun.as_mut().expect("arguments follow a name").1 += &more,
            (Delta::CallEnd(call), _) => {
                let (name, json) = begun.take().expect("a call ends after its name");
                assert_eq!((&name, serde_json::from_str(&json).ok().as_ref()), (&call.name, Some(&call.arguments)));
                parts.push(Part::Call(call));
            }
            (delta, _) => parts.extend(delta.into_part()),
        }
    }
    parts
}
