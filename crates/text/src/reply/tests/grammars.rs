//! The grammars, under llguidance.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};

use super::*;
use crate::lark;
use crate::message::ToolCall;

fn compile(lark: String) -> Matcher {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
    let matcher = Matcher::new(factory.quiet().create_parser(TopLevelGrammar::from_lark(lark)));
    assert_eq!(matcher.get_error(), None);
    matcher
}

fn accepts(matcher: &Matcher, text: &str) -> bool {
    let mut matcher = matcher.deep_clone();
    text.bytes().all(|byte| matcher.consume_token(byte.into()).is_ok()) && matcher.is_accepting().unwrap()
}

fn tool(parameters: Value) -> [Value; 1] {
    [json!({"function": {"name": "f", "parameters": parameters}})]
}

fn forced(format: &'static dyn ToolCallFormat, tools: &[Value]) -> Matcher {
    compile(grammar::calls(&parser_of(format, tools), None, true).unwrap())
}

/// A random text that the grammar accepts. Where it may write anything, it copies from `sample`, to find a way out.
fn walk(mut matcher: Matcher, sample: &str, rng: &mut fastrand::Rng) -> String {
    let (mut text, mut copied) = (Vec::new(), &b""[..]);
    while !(matcher.is_accepting().unwrap() && (matcher.is_stopped() || rng.u8(..4) == 0)) {
        let mask = matcher.compute_mask_or_eos().unwrap();
        let allowed: Vec<u8> = (0..255).filter(|&byte| mask.is_allowed(byte.into())).collect();
        if copied.is_empty() && allowed.len() > 100 {
            copied = &sample.as_bytes()[rng.usize(..sample.len())..];
        }
        let byte = match copied.split_off_first() {
            Some(&byte) if allowed.contains(&byte) => byte,
            _ => {
                copied = &[];
                let Some(&byte) = rng.choice(&allowed) else { break };
                byte
            }
        };
        matcher.consume_token(byte.into()).unwrap();
        text.push(byte);
    }
    String::from_utf8(text).unwrap()
}

#[test]
fn whatever_a_forced_call_allows_is_read_as_valid_calls() {
    let properties = json!({
        "code": {"type": "string"}, "unit": {"$ref": "#/$defs/unit"}, "flag": {"type": "boolean"},
        "count": {"type": "integer", "minimum": 3, "maximum": 9},
    });
    let definitions = json!({"unit": {"enum": ["C", "F"]}});
    let tools = tool(json!({"properties": properties, "required": ["unit", "count"], "$defs": definitions}));
    let mut rng = fastrand::Rng::with_seed(5);
    for &format in FORMATS {
        let (matcher, sample) = (forced(format, &tools), written(format, &[json!({"code": "x"})]));
        let sample = &sample[sample.find("x\"").or(sample.rfind("x]<")).or(sample.rfind('x')).unwrap()..];
        for _ in 0..10 {
            let reply = walk(matcher.deep_clone(), sample, &mut rng);
            let parts = merge(stream(parser_of(format, &tools), &reply, 1, true));
            let is_valid = |part: &Part| {
                let Part::Call(ToolCall { name, arguments, .. }) = part else {
                    return matches!(part, Part::Reasoning(_));
                };
                // MiniMax M3's grammar leaves values free.
                let has_values = format.syntax().marks == ["]<]minimax[>["]
                    || (arguments["count"].as_u64().is_some_and(|count| (3..=9).contains(&count))
                        && arguments.get("flag").is_none_or(Value::is_boolean));
                name == "f" && has_values && (arguments["unit"] == "C" || arguments["unit"] == "F")
            };
            assert!(matches!(parts.last(), Some(Part::Call(_))) && parts.iter().all(is_valid), "{reply:?} {parts:?}");
        }
    }
}

#[test]
fn a_forced_call_is_held_to_its_schema() {
    let node = json!({"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}, "n": {"type": "integer"}}});
    let properties = json!({"a": {"type": "integer"}, "b": {"$ref": "#/$defs/node"}, "all": {"$ref": "#"}});
    let tools = tool(json!({"properties": properties, "required": ["a"], "$defs": {"node": node}}));
    for &format in FORMATS {
        let matcher = forced(format, &tools);
        let allows = |arguments: Value| accepts(&matcher, &written(format, &[arguments]));
        assert!(
            allows(json!({"b": {"next": {"next": {"n": 1}}}, "all": {"a": 2}, "a": 1})),
            "{:?}",
            format.syntax().marks
        );
        assert!(!allows(json!({"b": {"n": 1}})) && !allows(json!({"a": 1, "c": 1})));
        let single = compile(grammar::calls(&parser_of(format, &tools), None, false).unwrap());
        assert!(!accepts(&single, &written(format, &[json!({"a": 1}), json!({"a": 2})])));
    }
}

#[test]
fn an_answer_in_json_or_a_call() {
    let schema = json!({"properties": {"name": {"type": "string"}}, "required": ["name"], "type": "object"});
    let tools = tool(json!({"properties": {"a": {"type": "integer"}}}));
    for &format in FORMATS {
        let matcher = compile(grammar::json(Some(&parser_of(format, &tools)), &schema));
        let answer = format!("{}{{\"name\": \"fa\"}}", format.content_prefix());
        assert!(accepts(&matcher, &answer), "{:?}", format.syntax().marks);
        assert!(accepts(&matcher, &written(format, &[json!({"a": 1})])), "{:?}", format.syntax().marks);
    }
}

#[test]
fn forbidden_calls_cannot_begin() {
    for &format in FORMATS {
        let matcher = compile(grammar::no_calls(&parser_of(format, &tools())));
        assert!(accepts(&matcher, &format!("{}Of {{\"name\": 1}} <b>é", format.content_prefix())));
        assert!(!accepts(&matcher, &written(format, &[json!({})])), "{:?}", format.syntax().marks);
    }
}

#[test]
fn a_grammar_is_not_much_larger_than_its_schema() {
    let words: Vec<String> = (0..1000).map(|index| format!("word{index}")).collect();
    let referring = |count| Value::from_iter(words[..count].iter().map(|key| (key, json!({"$ref": "#/$defs/word"}))));
    let wide = |count| json!({"properties": referring(count), "required": words, "$defs": {"word": {"enum": words}}});
    let deep = (0..60).fold(json!({}), |items, _| json!({"type": ["array", "array"], "items": items}));
    for schema in [wide(lark::MAX_UNORDERED_MEMBERS), wide(1000), json!({"properties": {"a": deep}})] {
        let tools = tool(schema);
        for &format in FORMATS {
            assert!(grammar::calls(&parser_of(format, &tools), None, true).unwrap().len() < 2 << 20);
        }
    }
}
