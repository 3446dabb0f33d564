//! Translates GBNF, llama.cpp's grammar format, into llguidance's dialect of Lark.
//!
//! GBNF has no lexer, and Lark's is greedy. So that the two accept the same texts, every terminal is one character.

use std::collections::HashMap;
use std::fmt::Write;

const MAX_BYTES: usize = 64 << 10;
const MAX_NESTING: usize = 64;
const MAX_REPEATS: usize = 2000;

/// What is wrong with a GBNF grammar.
#[derive(Clone, Debug, thiserror::Error)]
pub enum GbnfError {
    #[error("the grammar is longer than {MAX_BYTES} bytes")]
    TooLong,
    #[error("line {line} of the grammar: {problem}")]
    Syntax { line: usize, problem: &'static str },
    #[error("the grammar does not define the rule {0:?}")]
    Undefined(String),
}

/// Lark rules that define `content` as the grammar's `root`.
pub fn gbnf_to_lark(source: &str) -> Result<String, GbnfError> {
    if source.len() > MAX_BYTES {
        return Err(GbnfError::TooLong);
    }
    let mut translator = Translator { rest: source, numbers: HashMap::new(), rules: Vec::new() };
    let root = translator.number("root");
    translator.grammar().map_err(|problem| {
        let line = 1 + source[..source.len() - translator.rest.len()].matches('\n').count();
        GbnfError::Syntax { line, problem }
    })?;
    let undefined = translator.numbers.iter().filter(|&(_, &number)| translator.rules[number].is_none());
    if let Some((name, _)) = undefined.min_by_key(|&(_, number)| number) {
        return Err(GbnfError::Undefined((*name).into()));
    }
    let rules = translator.rules.iter().flatten().enumerate().map(|(number, body)| format!("gbnf{number}: {body}\n"));
    Ok(format!("content: gbnf{root}\n{}", rules.collect::<String>()))
}

type Parsed<T> = Result<T, &'static str>;

struct Translator<'a> {
    rest: &'a str,
    /// The index in `rules` for each name.
    numbers: HashMap<&'a str, usize>,
    /// The bodies in Lark. Groups become rules too, since Lark's parser allows little nesting.
    rules: Vec<Option<String>>,
}

impl<'a> Translator<'a> {
    fn grammar(&mut self) -> Parsed<()> {
        self.skip_space(true);
        while !self.rest.is_empty() {
            let name = self.name().ok_or("expected the name of a rule")?;
            let number = self.number(name);
            self.skip_space(false);
            if !self.eat("::=") {
                return Err("expected ::= after the name of a rule");
            }
            self.skip_space(true);
            self.rules[number] = Some(self.alternatives(0)?);
            if !self.rest.is_empty() && !self.rest.starts_with(['\n', '\r']) {
                return Err("expected the end of the rule");
            }
            self.skip_space(true);
        }
        Ok(())
    }

    fn alternatives(&mut self, nesting: usize) -> Parsed<String> {
        let mut body = self.sequence(nesting)?;
        while self.eat("|") {
            self.skip_space(true);
            body = body + " | " + &self.sequence(nesting)?;
        }
        Ok(body)
    }

    /// A line break ends a sequence, except within parentheses.
    fn sequence(&mut self, nesting: usize) -> Parsed<String> {
        let mut items = Vec::new();
        while let Some(mut item) = self.item(nesting)? {
            self.skip_space(nesting > 0);
            while let Some(repetition) = self.repetition()? {
                item = if repetition == "{0,0}" { r#""""#.into() } else { self.group(item) + &repetition };
                self.skip_space(nesting > 0);
            }
            items.push(item);
        }
        Ok(if items.is_empty() { r#""""#.into() } else { items.join(" ") })
    }

    fn item(&mut self, nesting: usize) -> Parsed<Option<String>> {
        let item = if self.eat("\"") {
            let mut characters = Vec::new();
            while !self.eat("\"") {
                characters.push(serde_json::Value::from(self.character()?.to_string()).to_string());
            }
            if characters.is_empty() { r#""""#.into() } else { characters.join(" ") }
        } else if self.eat("[") {
            self.class()?
        } else if self.eat(".") {
            "/(?s:.)/".into()
        } else if self.eat("(") {
            if nesting >= MAX_NESTING {
                return Err("parentheses are nested more than 64 deep");
            }
            self.skip_space(true);
            let body = self.alternatives(nesting + 1)?;
            if !self.eat(")") {
                return Err("expected )");
            }
            self.group(body)
        } else if self.rest.starts_with(['<', '!']) {
            return Err("tokens, such as <think> or <[1000]>, are not supported; write their text in quotes");
        } else {
            return Ok(self.name().map(|name| format!("gbnf{}", self.number(name))));
        };
        Ok(Some(item))
    }

    fn class(&mut self) -> Parsed<String> {
        let mut regex = String::from(if self.eat("^") { "/[^" } else { "/[" });
        if self.rest.starts_with(']') {
            return Err("a character class is empty");
        }
        while !self.eat("]") {
            let first = self.character()?;
            let last = if !self.rest.starts_with("-]") && self.eat("-") { self.character()? } else { first };
            if first > last {
                return Err("a range of characters is backwards");
            }
            let _ = write!(regex, r"\x{{{:x}}}-\x{{{:x}}}", u32::from(first), u32::from(last));
        }
        Ok(regex + "]/")
    }

    fn repetition(&mut self) -> Parsed<Option<String>> {
        if let Some(operator) = ["*", "+", "?"].into_iter().find(|operator| self.eat(operator)) {
            return Ok(Some(operator.into()));
        }
        if !self.eat("{") {
            return Ok(None);
        }
        let (bounds, rest) = self.rest.split_once('}').ok_or("expected }")?;
        let (min, max) = bounds.split_once(',').unwrap_or((bounds, bounds));
        let count = |text: &str| {
            let count = text.trim().parse().ok().filter(|&count: &usize| count <= MAX_REPEATS);
            count.ok_or("a number of repetitions must be from 0 to 2000")
        };
        let repetition = match (count(min)?, max.trim()) {
            (min, "") => format!("{{{min},}}"),
            (min, max) if min <= count(max)? => format!("{{{min},{}}}", count(max)?),
            _ => return Err("a range of repetitions is backwards"),
        };
        self.rest = rest;
        Ok(Some(repetition))
    }

    fn character(&mut self) -> Parsed<char> {
        let character = self.next_char()?;
        if character != '\\' {
            return Ok(character);
        }
        let digits = match self.next_char()? {
            'n' => return Ok('\n'),
            'r' => return Ok('\r'),
            't' => return Ok('\t'),
            escaped @ ('\\' | '"' | '[' | ']' | '-') => return Ok(escaped),
            'x' => 2,
            'u' => 4,
            'U' => 8,
            _ => return Err("unknown escape"),
        };
        let (hex, rest) = self.rest.split_at_checked(digits).ok_or("an escape is cut short")?;
        self.rest = rest;
        u32::from_str_radix(hex, 16).ok().and_then(char::from_u32).ok_or("an escape is not a Unicode character")
    }

    fn next_char(&mut self) -> Parsed<char> {
        let mut characters = self.rest.chars();
        let character = characters.next().ok_or("a string or a character class is not closed")?;
        self.rest = characters.as_str();
        Ok(character)
    }

    fn name(&mut self) -> Option<&'a str> {
        let rest = self.rest.trim_start_matches(|c: char| c.is_ascii_alphanumeric() || matches!(c, '-' | '_'));
        let name = &self.rest[..self.rest.len() - rest.len()];
        self.rest = rest;
        Some(name).filter(|name| !name.is_empty())
    }

    fn number(&mut self, name: &'a str) -> usize {
        *self.numbers.entry(name).or_insert_with(|| {
            self.rules.push(None);
            self.rules.len() - 1
        })
    }

    /// Defines a rule with this body, and returns its name.
    fn group(&mut self, body: String) -> String {
        self.rules.push(Some(body));
        format!("gbnf{}", self.rules.len() - 1)
    }

    fn eat(&mut self, text: &str) -> bool {
        self.rest.strip_prefix(text).map(|rest| self.rest = rest).is_some()
    }

    /// Skips comments too.
    fn skip_space(&mut self, across_lines: bool) {
        loop {
            self.rest =
                self.rest.trim_start_matches(|c| matches!(c, ' ' | '\t') || (across_lines && matches!(c, '\n' | '\r')));
            if !self.eat("#") {
                return;
            }
            self.rest = self.rest.trim_start_matches(|c| !matches!(c, '\n' | '\r'));
        }
    }
}
