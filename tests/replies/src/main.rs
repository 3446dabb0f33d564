//! For tests/binary/test_tool_calls.py. It reads a case from each line of its input, and prints a line for each.
//!
//! A case has a chat `template`, a `request`, the `tokens` of a reply, the vocabulary's `control` tokens, and perhaps
//! `stop` strings. The result has the `prompt` and the reply's `parts`. With `constrain`, the parts are also `streamed`,
//! and if the grammar of a `forced` call or of a `begun` one refuses the reply, the result has the text up to there.

use std::error::Error;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use packwise_gguf::{Metadata, Value as Key};
use packwise_text::{ChatTemplate, Conversation, Delta, Reply, Tokenizer};
use serde_json::{Value, json};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const CONTEXT: usize = 1 << 19;
const FIRST_TOKENS: [&str; 3] = ["<unk>", "<s>", "</s>"];

fn main() {
    // A thread has as small a stack as the server's have.
    std::thread::spawn(|| answer_lines().unwrap()).join().unwrap();
}

fn answer_lines() -> Result<()> {
    let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env())?;
    factory.quiet();
    for line in std::io::stdin().lines() {
        let result = run(&serde_json::from_str(&line?)?, &factory);
        println!("{}", result.unwrap_or_else(|error| json!({"error": error.to_string()})));
    }
    Ok(())
}

fn run(case: &Value, factory: &ParserFactory) -> Result<Value> {
    let metadata = vocabulary(case);
    let tokenizer = Tokenizer::from_metadata(&metadata)?;
    let template = ChatTemplate::from_metadata(&metadata, &tokenizer)?.ok_or("no template")?;
    let input = Conversation::from_request(&case["request"])?.parse()?;
    let prompt = template.apply_within(&tokenizer, &input, CONTEXT)?;
    let start = Reply::chat(&template, &tokenizer, &prompt, &input.tools, &strings(&case["stop"]));

    let id = |token: &String| (0..).find(|&id| tokenizer.token(id) == Some(token)).unwrap_or_default();
    let ids: Vec<u32> = strings(&case["tokens"]).iter().map(id).collect();
    let shown = ids.iter().filter(|&&id| start.shows(&tokenizer, id));
    let text: Vec<u8> = shown.flat_map(|&id| tokenizer.bytes(id)).collect();

    // One reply is left alone. The other is treated as the server treats it: each begun call is constrained and streams.
    let (mut free, mut trusted) = (start.clone(), start.clone());
    let (mut parts, mut streamed, mut begun, mut last_call, mut done) = (vec![], vec![], vec![], None, 0);
    for &id in &ids {
        parts.extend(free.push_deltas(&tokenizer, id));
        streamed.extend(trusted.push_deltas(&tokenizer, id));
        done += if start.shows(&tokenizer, id) { tokenizer.bytes(id).len() } else { 0 };
        if std::mem::replace(&mut last_call, trusted.begun_call()) != last_call
            && case["constrain"] == true
            && let Some((grammar, written)) = trusted.arguments_grammar()
        {
            begun.push(refusal(factory, grammar, &text[done - written.len()..]));
            streamed.extend(trusted.trust_call(true));
        }
    }
    parts.extend(free.finish_deltas());
    streamed.extend(trusted.finish_deltas());
    let grammar = (case["constrain"] == true).then(|| start.call_grammar(None, true)).flatten();
    let forced = grammar.and_then(|grammar| refusal(factory, grammar, &text));
    Ok(
        json!({"prompt": prompt.text, "parts": list(parts), "streamed": list(streamed), "forced": forced, "begun": begun}),
    )
}

/// A SentencePiece vocabulary with a token for each byte and for each of the reply's tokens.
fn vocabulary(case: &Value) -> Metadata {
    let (normal, control, byte) = (1, 3, 6);
    let controls = FIRST_TOKENS.map(String::from).into_iter().chain(strings(&case["control"]));
    let mut tokens: Vec<(String, i32)> = controls.map(|token| (token, control)).collect();
    tokens.extend((0..=255).map(|value| (format!("<0x{value:02X}>"), byte)));
    for token in strings(&case["tokens"]) {
        if tokens.iter().all(|(known, _)| *known != token) {
            tokens.push((token, normal));
        }
    }
    let (tokens, types): (Vec<String>, Vec<i32>) = tokens.into_iter().unzip();
    Metadata::from_iter([
        ("tokenizer.ggml.model", Key::from("llama")),
        ("tokenizer.ggml.tokens", tokens.into()),
        ("tokenizer.ggml.token_type", types.into()),
        ("tokenizer.chat_template", case["template"].as_str().unwrap_or_default().into()),
    ])
}

/// `None` if the grammar accepts the text, and allows the reply to end after it.
fn refusal(factory: &ParserFactory, grammar: String, text: &[u8]) -> Option<String> {
    let mut matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
    if let Some(error) = matcher.get_error() {
        return Some(error);
    }
    let accepted = text.iter().take_while(|&&byte| matcher.consume_token(byte.into()).is_ok()).count();
    let is_whole = accepted == text.len() && matcher.is_accepting().unwrap_or(false);
    (!is_whole).then(|| String::from_utf8_lossy(&text[..accepted]).into_owned())
}

fn strings(list: &Value) -> Vec<String> {
    list.as_array().into_iter().flatten().filter_map(Value::as_str).map(str::to_owned).collect()
}

fn list(deltas: Vec<Delta>) -> Value {
    let to_json = |delta| match delta {
        Delta::Reasoning(text) => json!(["reasoning", text]),
        Delta::Content(text) => json!(["content", text]),
        Delta::CallName(name) => json!(["name", name]),
        Delta::CallArguments(text) => json!(["arguments", text]),
        Delta::CallEnd(call) => json!(["call", {"name": call.name, "arguments": call.arguments}]),
    };
    deltas.into_iter().map(to_json).collect()
}
