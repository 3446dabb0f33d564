//! Jinja as transformers sets it up. A model learned its prompts from Python's rendering, down to the spaces in
//! JSON and the quotes in a printed list, so this module closes the gaps between that and minijinja.

use std::fmt::{self, Write};
use std::sync::Arc;

use minijinja::value::{Kwargs, Object, ObjectRepr, Value, ValueKind};
use minijinja::{Environment, Error, ErrorKind};

/// Instructions that one rendering may run: about a second's worth. A real template takes hundreds per message.
const FUEL: u64 = 20_000_000;
/// The nesting limit for printed values, which stops a value that contains itself.
const MAX_DEPTH: usize = 128;

pub(crate) fn environment() -> Environment<'static> {
    let mut environment = Environment::new();
    environment.set_trim_blocks(true);
    environment.set_lstrip_blocks(true);
    environment.set_fuel(Some(FUEL));
    environment.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    environment.set_formatter(|output, _, value| Ok(output.write_str(&string(value)?)?));
    environment.add_filter("string", string);
    environment.add_filter("tojson", tojson);
    environment.add_filter("length", length);
    environment.add_test("iterable", is_collection);
    environment.add_test("sequence", is_collection);
    environment.add_test("number", |value: &Value| matches!(value.kind(), ValueKind::Number | ValueKind::Bool));
    environment.add_function("raise_exception", |message: String| Err::<Value, _>(invalid(message)));
    environment.add_function("strftime_now", strftime_now);
    environment
}

/// A JSON value for a template. Integers keep their digits, where serde_json has kept them.
pub(crate) fn from_json(value: &serde_json::Value) -> Value {
    use serde_json::Value as Json;
    match value {
        Json::Null => Value::from(()),
        Json::Bool(flag) => Value::from(*flag),
        Json::String(text) => Value::from(text.as_str()),
        Json::Array(items) => items.iter().map(from_json).collect(),
        Json::Object(members) => members.iter().map(|(key, member)| (key.as_str(), from_json(member))).collect(),
        Json::Number(number) => {
            match (number.as_i64(), number.as_i128(), number.as_f64().filter(|_| number.is_f64())) {
                (Some(integer), ..) => Value::from(integer),
                (_, Some(integer), _) => Value::from(integer),
                (.., Some(float)) => Value::from(float),
                _ => Value::from_object(LongNumber(number.to_string())),
            }
        }
    }
}

/// A number that minijinja has no type for. It can only be printed.
#[derive(Debug)]
struct LongNumber(String);

impl Object for LongNumber {
    fn repr(self: &Arc<Self>) -> ObjectRepr {
        ObjectRepr::Plain
    }

    fn render(self: &Arc<Self>, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

/// transformers has a `generation` block, which marks text for training and prints it unchanged.
pub(crate) fn without_generation_tags(source: &str) -> String {
    let mut parts = source.split("{%");
    let head = parts.next().unwrap_or_default().to_owned();
    parts.fold(head, |done, part| {
        let tag = part.split("%}").next().unwrap_or_default().trim_matches(['-', '+', ' ']);
        match tag {
            "generation" => done + "{%" + &part.replacen(tag, "if true", 1),
            "endgeneration" => done + "{%" + &part.replacen(tag, "endif", 1),
            _ => done + "{%" + part,
        }
    })
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

fn is_collection(value: &Value) -> bool {
    use ValueKind::{Iterable, Map, Seq, String, Undefined};
    matches!(value.kind(), Seq | Map | String | Iterable | Undefined)
}

fn length(value: &Value) -> Result<usize, Error> {
    if value.is_undefined() { Ok(0) } else { minijinja::filters::length(value) }
}

fn strftime_now(format: &str) -> Result<String, Error> {
    let mut text = String::new();
    write!(text, "{}", chrono::Local::now().format(format))
        .map_err(|_| invalid(format!("bad date format {format}")))?;
    Ok(text)
}

/// Python's `str`.
fn string(value: &Value) -> Result<String, Error> {
    match value.kind() {
        ValueKind::String | ValueKind::Undefined => Ok(value.to_string()),
        _ => PythonPrinter { json: false, ..PythonPrinter::JSON }.print(value),
    }
}

/// Python's `json.dumps`, which unlike Jinja's own filter leaves HTML and other languages' letters alone.
fn tojson(value: &Value, ensure_ascii: Option<bool>, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let separators: Option<Vec<String>> = options.get("separators")?;
    let (comma, colon) = match separators.as_deref() {
        Some([comma, colon]) => (comma.as_str(), colon.as_str()),
        _ => (if indent.is_some() { "," } else { ", " }, ": "),
    };
    let ascii = options.get::<Option<bool>>("ensure_ascii")?.or(ensure_ascii) == Some(true);
    let sorted = options.get::<Option<bool>>("sort_keys")? == Some(true);
    options.assert_all_used()?;
    PythonPrinter { json: true, comma, colon, indent: indent.map(|width| width.min(64)), ascii, sorted }.print(value)
}

/// A value as `json.dumps` prints it by default.
pub(crate) fn dumps(value: &serde_json::Value) -> String {
    PythonPrinter::JSON.print(&from_json(value)).unwrap_or_else(|_| value.to_string())
}

/// JSON or Python's `repr`, which differ only in their scalars.
struct PythonPrinter<'a> {
    json: bool,
    comma: &'a str,
    colon: &'a str,
    indent: Option<usize>,
    ascii: bool,
    sorted: bool,
}

impl PythonPrinter<'_> {
    const JSON: Self = Self { json: true, comma: ", ", colon: ": ", indent: None, ascii: false, sorted: false };

    fn print(&self, value: &Value) -> Result<String, Error> {
        let mut text = String::new();
        self.write(&mut text, value, 0)?;
        Ok(text)
    }

    fn write(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Seq | ValueKind::Iterable | ValueKind::Map => return self.write_items(text, value, depth),
            ValueKind::String => *text += &self.quoted(value.as_str().unwrap_or_default()),
            ValueKind::None | ValueKind::Undefined => *text += if self.json { "null" } else { "None" },
            ValueKind::Bool if self.json => *text += if value.is_true() { "true" } else { "false" },
            ValueKind::Number if !value.is_integer() => *text += &float(f64::try_from(value.clone())?),
            _ => *text += &value.to_string(),
        }
        Ok(())
    }

    fn write_items(&self, text: &mut String, value: &Value, depth: usize) -> Result<(), Error> {
        if depth > MAX_DEPTH {
            return Err(invalid(format!("a value is nested more than {MAX_DEPTH} deep")));
        }
        let is_map = value.kind() == ValueKind::Map;
        let mut items: Vec<Value> = value.try_iter()?.collect();
        if is_map && self.sorted {
            items.sort();
        }
        let line = |depth: usize| self.indent.map_or(String::new(), |width| format!("\n{}", " ".repeat(width * depth)));
        text.push(if is_map { '{' } else { '[' });
        for (position, item) in items.iter().enumerate() {
            *text += if position > 0 { self.comma } else { "" };
            *text += &line(depth + 1);
            self.write(text, item, depth + 1)?;
            if is_map {
                *text += self.colon;
                self.write(text, &value.get_item(item)?, depth + 1)?;
            }
        }
        if !items.is_empty() {
            *text += &line(depth);
        }
        text.push(if is_map { '}' } else { ']' });
        Ok(())
    }

    fn quoted(&self, content: &str) -> String {
        let quote = if self.json || (content.contains('\'') && !content.contains('"')) { '"' } else { '\'' };
        let mut text = String::from(quote);
        for character in content.chars() {
            match character {
                '\\' | '\n' | '\r' | '\t' => text.extend(character.escape_default()),
                _ if character == quote => text.extend(['\\', quote]),
                _ if !self.json && character.is_control() => text += &format!("\\x{:02x}", character as u32),
                '\u{8}' => text += "\\b",
                '\u{c}' => text += "\\f",
                _ if character < ' ' || (self.ascii && character > '~') => {
                    text.extend(character.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
                }
                _ => text.push(character),
            }
        }
        text.push(quote);
        text
    }
}

/// Python's `repr` of a float. It differs from Rust's only in the exponent, which has a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text.split_once('e').and_then(|(digits, exponent)| Some((digits, exponent.parse::<i32>().ok()?))) {
        Some((digits, exponent)) => format!("{digits}e{exponent:+03}"),
        None => text,
    }
}
