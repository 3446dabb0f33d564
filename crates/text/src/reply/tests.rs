use serde_json::json;

use super::*;
use crate::message::ToolCall;
use crate::tool_calls::FORMATS;

// Just enough of a chat template for each format to be recognised.
const HERMES: &str = "tools <tool_call>";
const XML: &str = "<tool_call><function=<parameter=";
const LLAMA3: &str = "<|start_header_id|>ipython";
const HARMONY: &str = "<|channel|><|message|><|call|>";

fn tools() -> Vec<Value> {
    let properties = json!({
        "code": {"type": "string"}, "count": {"type": "integer"}, "flag": {"type": "boolean"},
        "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]}, "zip": {"$ref": "#/$defs/zip"},
        "list": {"type": "array"}, "loop": {"$ref": "#/properties/loop"},
    });
    let parameters = json!({"properties": properties, "$defs": {"zip": {"enum": ["10115"]}}});
    vec![json!({"function": {"name": "f", "parameters": parameters}})]
}

fn parser(template: &str, prompt: &str, tools: &[Value]) -> Parser {
    let format = *FORMATS.iter().find(|format| format.recognises(template)).unwrap();
    Parser::new(format, format.reasoning_tags(template), prompt, tools)
}

fn parse(mut parser: Parser, pieces: &[&[u8]]) -> Vec<Part> {
    let mut detokenizer = Detokenizer::default();
    let mut deltas: Vec<_> =
        pieces.iter().flat_map(|piece| parser.push(&detokenizer.push_bytes(piece), false)).collect();
    deltas.extend(parser.push("", true));
    let mut parts: Vec<Part> = deltas.into_iter().filter_map(Delta::into_part).collect();
    parts.dedup_by(|later, earlier| match (earlier, later) {
        (Part::Content(text), Part::Content(more)) | (Part::Reasoning(text), Part::Reasoning(more)) => {
            *text += more;
            true
        }
        _ => false,
    });
    parts
}

/// Whole, cut in two at every byte, and a byte at a time.
#[track_caller]
fn check(parser: Parser, reply: &str, expected: &[Part]) {
    let bytes = reply.as_bytes();
    for cut in 0..=bytes.len() {
        assert_eq!(parse(parser.clone(), &[&bytes[..cut], &bytes[cut..]]), expected, "cut at {cut}");
    }
    assert_eq!(parse(parser, &bytes.chunks(1).collect::<Vec<_>>()), expected);
}

fn content(text: &str) -> Part {
    Part::Content(text.into())
}

fn reasoning(text: &str) -> Part {
    Part::Reasoning(text.into())
}

fn call(arguments: Value) -> Part {
    Part::Call(ToolCall::new("f", arguments).unwrap())
}

#[test]
fn reasoning_is_split_from_content() {
    let after = |prompt| parser(HERMES, prompt, &[]);
    check(after(""), "<think>\né <\n\nb\n</think>\n\nc <think>\n", &[reasoning("é <\n\nb"), content("c <think>\n")]);
    check(after("assistant\n<think>\n"), "a\n</think>\n\nb", &[reasoning("a"), content("b")]);
    check(after("<think>\n\n</think>\n\n"), "a", &[content("a")]);
    check(after(""), "<think>\n\n</think>\n\na", &[content("a")]);
    check(after(""), "<think>cut short </thi", &[reasoning("cut short </thi")]);
    check(after(""), "<thin", &[content("<thin")]);
    check(
        after(""),
        "<tool_call>{\"name\": \"f\"}</tool_call>",
        &[content("<tool_call>{\"name\": \"f\"}</tool_call>")],
    );
}

#[test]
fn hermes() {
    let hermes = || parser(HERMES, "", &tools());
    let reply = "<think>a</think>Let me < see.\n\n<tool_call>\n{\"name\": \"f\", \"arguments\": {\"code\": \"é</tool_call>\"}}\n\
                 </tool_call>\n<tool_call>{\"name\": \"f\", \"arguments\": \"{}\"}</tool_call>\n";
    let calls = [call(json!({"code": "é</tool_call>"})), call(json!({}))];
    check(hermes(), reply, &[&[reasoning("a"), content("Let me < see.")], &calls[..]].concat());
    check(hermes(), "<tool_call>\n{\"name\": \"f\"}\n", &[call(json!({}))]);
    for unreadable in ["a\n<tool_call>{\"name\": </tool_call> b", "a <tool_call>{\"name\": \"f\", \"argu", "a <tool"] {
        check(hermes(), unreadable, &[content(unreadable)]);
    }
}

#[test]
fn xml_keeps_indentation_and_follows_the_schema() {
    let code = "    if a:\n\t</parameter> b </function>\n</tool_call>\n";
    for (key, text, value) in [
        ("code", code, json!(code)),
        ("code", "12", json!("12")),
        ("code", "\"quoted\"", json!("\"quoted\"")),
        ("code", "", json!("")),
        ("count", " 12", json!(12)),
        ("count", "many", json!("many")),
        ("flag", "True", json!(true)),
        ("maybe", "null", json!(null)),
        ("maybe", "true", json!("true")),
        ("zip", "10115", json!("10115")),
        ("list", "[1, {\"a\": \"é\"}]", json!([1, {"a": "é"}])),
        ("loop", "1.5", json!(1.5)),
    ] {
        let reply = format!(
            "a\n</think>\n\n<tool_call>\n<function=f>\n<parameter={key}>\n{text}\n</parameter>\n\
             <parameter=other>\nx\n</parameter>\n</function>\n</tool_call>"
        );
        let expected = [reasoning("a"), call(json!({key: value, "other": "x"}))];
        check(parser(XML, "<think>\n", &tools()), &reply, &expected);
    }
    let reply = "<tool_call>\n<function=f>\n</function>\n</tool_call>";
    check(parser(XML, "", &tools()), reply, &[call(json!({}))]);
}

#[test]
fn llama3() {
    let llama = || parser(LLAMA3, "", &tools());
    let one = r#"{"type": "function", "name": "f", "parameters": {"count": 1}}"#;
    check(llama(), one, &[call(json!({"count": 1}))]);
    check(llama(), &format!("<|python_tag|>{one}; {one}"), &[call(json!({"count": 1})), call(json!({"count": 1}))]);
    for answer in [r#"{"name": "Ada"}"#, "{ is a brace", &format!("Try {one}")] {
        check(llama(), answer, &[content(answer)]);
    }
}

#[test]
fn harmony() {
    let harmony = || parser(HARMONY, "<|start|>assistant", &tools());
    let thought = "<|channel|>analysis<|message|>é<|end|><|start|>assistant";
    check(harmony(), &format!("{thought}<|channel|>final<|message|>a <| b"), &[reasoning("é"), content("a <| b")]);
    for header in
        ["<|channel|>commentary to=functions.f <|constrain|>json", " to=functions.f<|channel|>commentary json"]
    {
        let reply = format!("{thought}{header}<|message|>{{\"count\": 1}}");
        check(harmony(), &reply, &[reasoning("é"), call(json!({"count": 1}))]);
    }
    check(harmony(), "to=functions.f<|message|> {\"count\"<|end|>", &[content("{\"count\"")]);
    check(harmony(), &format!("{thought}<|channel|>fin"), &[reasoning("é")]);
}

#[test]
fn any_jumble_of_tags_parses_the_same_streamed_and_whole() {
    let mut pieces = vec!["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>", "\n", " ", "é", "<"];
    pieces.extend(["{\"name\": \"f\", \"parameters\": {}}", "<function=f>", "</function>", "to=f ", "analysis"]);
    pieces.extend(["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>"]);
    let mut rng = fastrand::Rng::with_seed(4);
    for template in [HERMES, XML, LLAMA3, HARMONY].repeat(1000) {
        let reply: String = (0..rng.usize(..12)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
        let parser = parser(template, ["", "<think>"][rng.usize(..2)], &tools());
        let streamed = parse(parser.clone(), &reply.as_bytes().chunks(rng.usize(1..6)).collect::<Vec<_>>());
        assert_eq!(streamed, parse(parser, &[reply.as_bytes()]), "{template:?} {reply:?}");
    }
}
