mod grammars;

use serde_json::json;

use super::properties::{self, merge, stream, tools};
use super::*;
use crate::tool_calls::{FORMATS, ToolCallFormat};

// Just enough of a chat template for each format to be recognised.
const HERMES: &str = "tools <tool_call>";
const XML: &str = "<tool_call><function=<parameter=";
const LLAMA3: &str = "<|start_header_id|>ipython";
const HARMONY: &str = "<|channel|><|message|><|call|>";

fn parser(template: &str, prompt: &str, tools: &[Value]) -> Parser {
    let format = *FORMATS.iter().find(|format| format.recognises(template)).unwrap();
    Parser::new(format, format.reasoning_tags(template), prompt, tools)
}

fn parse(mut parser: Parser, pieces: &[&[u8]]) -> Vec<Part> {
    let mut detokenizer = Detokenizer::default();
    let mut deltas: Vec<_> =
        pieces.iter().flat_map(|piece| parser.push(&detokenizer.push_bytes(piece), false)).collect();
    deltas.extend(parser.push("", true));
    merge(deltas)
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
    Part::Call(properties::call(arguments))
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
fn a_hermes_block_may_hold_a_list() {
    let one = r#"{"name": "f", "arguments": {"count": 1}}"#;
    let expected = [call(json!({"count": 1})), call(json!({"count": 1})), content("a")];
    for list in [format!("[{one}, {one}]"), format!("[\n{one},\n{one}\n]\n"), format!("\n{one}\n{one}\n")] {
        check(parser(HERMES, "", &tools()), &format!("<tool_call>{list}</tool_call>a"), &expected);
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

fn parser_of(format: &'static dyn ToolCallFormat, tools: &[Value]) -> Parser {
    let tags = format.reasoning_tags("");
    Parser::new(format, tags, tags.separator, tools)
}

/// A reply that makes these calls.
fn written(format: &dyn ToolCallFormat, arguments: &[Value]) -> String {
    let text = format.syntax().write(&arguments.iter().cloned().map(properties::call).collect::<Vec<_>>());
    text[if format.prompt_opens_block() { format.syntax().open.len() } else { 0 }..].to_owned()
}

#[test]
fn every_format_reads_what_it_writes() {
    let long: Value = serde_json::from_str("-1234567890123456789012345678901234567890123").unwrap();
    let arguments = json!({"code": " a\\n\n\t\"é', <b> {", "count": long, "flag": false, "list": [0.5, {"k": "v"}]});
    for &format in FORMATS {
        let reply = written(format, std::slice::from_ref(&arguments));
        assert!(reply.contains("-1234567890123456789012345678901234567890123"));
        check(parser_of(format, &tools()), &reply, &[call(arguments.clone())]);
    }
}

#[test]
fn a_bad_call_or_a_tag_in_prose_does_not_swallow_the_next_call() {
    for &format in FORMATS.iter().filter(|format| !format.triggers().is_empty()) {
        let syntax = format.syntax();
        let [bad, good] = [json!({"code": "bad", "count": 1}), json!({"code": "good"})].map(properties::call);
        let (bad, good) = (syntax.write(&[bad]), syntax.write(&[good]));
        let good = if syntax.open.is_empty() { [format.triggers()[0], &good].concat() } else { good };
        let prose = format!("Put it between {} and {} tags.\n", syntax.open, syntax.close);
        let cut_off = bad.char_indices().map(|(end, _)| format!("{}\n", &bad[..end]));
        for before in cut_off.chain([prose]) {
            let reply = format!("{}{before}{good}", format.content_prefix());
            let parts = merge(stream(parser_of(format, &tools()), &reply, 3, false));
            assert_eq!(parts.last(), Some(&call(json!({"code": "good"}))), "{reply:?}");
            let is_made_up = |part: &Part| matches!(part, Part::Call(call) if call.name != "f");
            assert!(!parts.iter().any(is_made_up), "{reply:?} {parts:?}");
        }
    }
}

#[test]
fn a_bad_call_in_a_list_does_not_swallow_the_next() {
    for &format in FORMATS.iter().filter(|format| format.syntax().separator.is_some()) {
        let reply = written(format, &[json!({"code": "bad"}), json!({"code": "good"})]);
        // Leave out what ends the first call's string.
        let end = reply.find("bad").unwrap() + 3;
        let reply = [&reply[..end], &reply[reply.ceil_char_boundary(end + 1)..]].concat();
        let parts = merge(stream(parser_of(format, &tools()), &reply, 3, false));
        assert!(parts.contains(&call(json!({"code": "good"}))), "{reply:?} {parts:?}");
    }
}

#[test]
fn prose_outside_a_list_of_calls_is_not_a_call() {
    let lfm2 = || parser("<|tool_call_start|>", "", &tools());
    let (bad, prose) = ("<|tool_call_start|>[f(1 2)", "Or f(count=2).");
    for reply in [format!("{bad}]<|tool_call_end|> {prose}"), format!("Write <|tool_call_start|> first. {prose}")] {
        check(lfm2(), &reply, &[content(&reply)]);
    }
    let reply = format!("{bad}, f(count=1)]<|tool_call_end|>{prose}");
    check(lfm2(), &reply, &[content(&format!("{bad},")), call(json!({"count": 1})), content(prose)]);
}

#[test]
fn only_a_call_that_ends_an_unclosed_thought_is_a_call() {
    let one = "<tool_call>{\"name\": \"f\", \"arguments\": {}}</tool_call>";
    let thinking = || parser(HERMES, "<think>", &tools());
    check(thinking(), &format!("a\n{one}\n{one}\n"), &[reasoning("a"), call(json!({})), call(json!({}))]);
    check(thinking(), &format!("a {one} b"), &[reasoning(&format!("a {one} b"))]);
    check(thinking(), &format!("a {one}</think>b"), &[reasoning(&format!("a {one}")), content("b")]);
}

#[test]
fn a_trusted_call_streams_its_arguments() {
    let code = "word ".repeat(40);
    for &format in FORMATS {
        let deltas = stream(parser_of(format, &tools()), &written(format, &[json!({"code": code})]), 5, true);
        let pieces = deltas.iter().filter(|delta| matches!(delta, Delta::CallArguments(_))).count();
        // These two must see the whole value before they know how it is encoded.
        let is_buffered = ["]<]minimax[>[", "<param name="].iter().any(|mark| format.syntax().marks.contains(mark));
        assert!(pieces > 30 || is_buffered, "{deltas:?}");
        assert_eq!(merge(deltas), [call(json!({"code": code}))]);
    }
}

/// Quadratic parsing would take hours over these.
#[test]
fn long_replies_are_parsed() {
    let (spaces, code) = (" ".repeat(100_000), "a<\"' ".repeat(20_000));
    for &format in FORMATS {
        let parse = |reply: &str| merge(stream(parser_of(format, &tools()), reply, 4, false));
        let text = format!("a{spaces}b");
        assert_eq!(parse(&format!("{spaces}{}{text}", format.content_prefix())), [content(&text)]);
        let reply = written(format, &[json!({"code": code})]);
        assert_eq!(parse(&format!("{reply}{spaces}")), [call(json!({"code": code}))]);
        let unfinished = &reply[..reply.find("a<").unwrap()];
        assert!(!parse(&unfinished.repeat(1000)).is_empty());
    }
}

#[test]
fn random_replies_have_the_properties_that_the_fuzzer_checks() {
    let mut rng = fastrand::Rng::with_seed(4);
    for _ in 0..20_000 {
        let mut bytes = vec![rng.u8(..), rng.u8(..), rng.u8(..)];
        bytes.extend((0..rng.usize(..14)).map(|_| if rng.u8(..4) == 0 { rng.u8(..) } else { rng.u8(128..) }));
        properties::check(&bytes);
    }
}
