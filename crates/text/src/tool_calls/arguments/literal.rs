//! Arguments in Python's notation, `(a='x', b=[True])`, and in Gemma 4's, `{a:<|"|>x<|"|>,b:[true]}`.

use serde_json::Value;

use super::push_escaped;
use crate::jinja::dumps;
use crate::tool_calls::pattern::{Input, Piece, Stop};

pub(super) const GEMMA_QUOTE: &str = "<|\"|>";

#[derive(Clone, Copy, PartialEq)]
pub(in crate::tool_calls) enum Notation {
    Python,
    Gemma,
}

impl Notation {
    pub(super) fn write_arguments(self, arguments: &Value) -> String {
        if self == Self::Gemma {
            return self.write(arguments);
        }
        let pairs = arguments.as_object().into_iter().flatten();
        format!("({})", pairs.map(|(key, value)| format!("{key}={}", self.write(value))).collect::<Vec<_>>().join(", "))
    }

    pub(super) fn write(self, value: &Value) -> String {
        let join = |items: Vec<String>| items.join(if self == Self::Gemma { "," } else { ", " });
        let member = |(key, value): (&String, &Value)| match self {
            Self::Python => format!("{}: {}", Value::from(key.as_str()), self.write(value)),
            Self::Gemma => format!("{key}:{}", self.write(value)),
        };
        match (value, self) {
            (Value::Array(items), _) => format!("[{}]", join(items.iter().map(|item| self.write(item)).collect())),
            (Value::Object(members), _) => format!("{{{}}}", join(members.iter().map(member).collect())),
            (Value::String(text), Self::Gemma) => format!("{GEMMA_QUOTE}{text}{GEMMA_QUOTE}"),
            (Value::Null, Self::Python) => "None".to_owned(),
            (Value::Bool(true), Self::Python) => "True".to_owned(),
            (Value::Bool(false), Self::Python) => "False".to_owned(),
            _ => dumps(value),
        }
    }
}

/// Translates either notation to JSON text. Templates mix them with JSON, so it takes the quotes and constants of all.
#[derive(Clone, Default)]
pub(in crate::tool_calls) struct LiteralReader {
    /// Whether the outermost parentheses hold keyword arguments, and not a tuple.
    is_arguments: bool,
    depth: usize,
    /// The quote of the string that is being read.
    quote: Option<&'static str>,
    /// A comma is held back, since Python allows one before a closing bracket.
    has_comma: bool,
    has_ended: bool,
}

impl LiteralReader {
    pub(super) fn for_arguments() -> Self {
        Self { is_arguments: true, ..Self::default() }
    }

    /// The value of a text that is one list or dictionary.
    pub(super) fn parse(text: &str) -> Option<Value> {
        let (mut input, mut json) = (Input { text: text.trim(), position: 0, is_last: true }, String::new());
        (text.trim().starts_with(['[', '{']) && Self::default().read(&mut input, &mut json).is_ok()).then_some(())?;
        serde_json::from_str(&json).ok().filter(|_| input.rest().is_empty())
    }

    pub(super) fn read(&mut self, input: &mut Input, json: &mut String) -> Result<(), Stop> {
        while !self.has_ended {
            match self.quote {
                Some(quote) => self.read_in_string(input, json, quote)?,
                None => self.read_token(input, json)?,
            }
        }
        Ok(())
    }

    fn read_token(&mut self, input: &mut Input, json: &mut String) -> Result<(), Stop> {
        let character = input.peek()?;
        let is_outermost = |depth: usize| depth == 0 && self.is_arguments;
        match character {
            ',' if !self.has_comma => self.has_comma = true,
            ':' | '=' => json.push(':'),
            '(' | '[' | '{' => {
                let is_object = character == '{' || (character == '(' && is_outermost(self.depth));
                self.push_value(json, if is_object { "{" } else { "[" });
                self.depth += 1;
            }
            ')' | ']' | '}' => {
                self.depth = self.depth.checked_sub(1).ok_or(Stop::Malformed)?;
                json.push(if character == '}' || (character == ')' && is_outermost(self.depth)) { '}' } else { ']' });
                self.has_comma = false;
                self.has_ended = self.depth == 0;
            }
            _ => return self.read_quote_or_word(input, json),
        }
        input.position += 1;
        Ok(())
    }

    fn read_quote_or_word(&mut self, input: &mut Input, json: &mut String) -> Result<(), Stop> {
        for quote in [GEMMA_QUOTE, "\"", "'"] {
            if input.accept(quote)? {
                self.quote = Some(quote);
                self.push_value(json, "\"");
                return Ok(());
            }
        }
        let window = input.window();
        let length = window.rest().find([':', '=', ',', ')', ']', '}', '<']).ok_or(window.shortage())?;
        let (word, after) = window.rest().split_at(length);
        let token = match word.trim_end() {
            key if after.starts_with([':', '=']) => Value::from(key).to_string(),
            "True" | "true" => "true".to_owned(),
            "False" | "false" => "false".to_owned(),
            "None" | "null" => "null".to_owned(),
            number if number.parse::<serde_json::Number>().is_ok() => number.to_owned(),
            _ => return Err(Stop::Malformed),
        };
        self.push_value(json, &token);
        input.position += length;
        Ok(())
    }

    fn push_value(&mut self, json: &mut String, start: &str) {
        if std::mem::take(&mut self.has_comma) {
            json.push(',');
        }
        *json += start;
    }

    fn read_in_string(&mut self, input: &mut Input, json: &mut String, quote: &str) -> Result<(), Stop> {
        let rest = input.rest();
        let character = rest.chars().next().ok_or(input.shortage())?;
        if rest.len() < quote.len() && quote.starts_with(rest) {
            return Err(input.shortage());
        }
        let after_quote = Input { position: input.position + quote.len(), ..*input };
        if rest.starts_with(quote) && (quote == GEMMA_QUOTE || self.may_follow_string(after_quote)?) {
            json.push('"');
            self.quote = None;
            *input = after_quote;
        } else if character == '\\' && quote != GEMMA_QUOTE {
            read_escape(input, json)?;
        } else {
            push_escaped(json, &rest[..character.len_utf8()]);
            input.position += character.len_utf8();
        }
        Ok(())
    }

    /// Several templates do not escape the quotes in a string, so a quote ends one only if what follows fits.
    fn may_follow_string(&self, mut after: Input) -> Result<bool, Stop> {
        let next = match after.peek() {
            Err(Stop::Malformed) => return Ok(false),
            next => next?,
        };
        if self.depth > 1 || !self.is_arguments {
            return Ok(",:)]}".contains(next));
        }
        after.position += next.len_utf8();
        match next {
            ':' | '}' => Ok(true),
            ')' if after.rest().is_empty() && !after.is_last => Err(Stop::Incomplete),
            ')' => Ok(after.rest().chars().next().is_none_or(|next| next.is_whitespace() || "],<".contains(next))),
            ',' if after.accept(")")? => Ok(true),
            ',' => {
                let key = after.accept_pattern(&[Piece::Name, Piece::Text("=")])?;
                Ok(key.is_some_and(|key| !key.name.contains(['\'', '"', ' ', '(', ')'])))
            }
            _ => Ok(false),
        }
    }
}

/// As in Python, a backslash that begins no escape stands for itself.
fn read_escape(input: &mut Input, json: &mut String) -> Result<(), Stop> {
    let after = &input.rest()[1..];
    let kind = after.chars().next().ok_or(input.shortage())?;
    let digits = match kind {
        'x' => 2,
        'u' => 4,
        'U' => 8,
        _ => 0,
    };
    if after.len() <= digits && !input.is_last {
        return Err(Stop::Incomplete);
    }
    let hex = after.get(1..=digits).filter(|hex| digits > 0 && hex.bytes().all(|byte| byte.is_ascii_hexdigit()));
    let code = hex.and_then(|hex| char::from_u32(u32::from_str_radix(hex, 16).ok()?));
    match (kind, hex, code) {
        // JSON joins a pair of surrogates by itself.
        ('u', Some(hex), _) => json.extend(["\\u", hex]),
        (_, _, Some(character)) => push_escaped(json, character.encode_utf8(&mut [0; 4])),
        ('\'', ..) => json.push('\''),
        ('"' | '\\' | '/' | 'b' | 'f' | 'n' | 'r' | 't', ..) => json.extend(['\\', kind]),
        _ => {
            *json += "\\\\";
            input.position += 1;
            return Ok(());
        }
    }
    input.position += 2 + digits;
    Ok(())
}
