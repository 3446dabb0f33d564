//! The notations for a call's arguments. Each is read into JSON text as it arrives, written, and made into a grammar.

mod json;
mod literal;
mod literal_grammar;
mod tagged;
mod tagged_values;

use serde_json::Value;

pub(super) use self::json::JsonReader;
use self::literal::LiteralReader;
pub(super) use self::literal::Notation;
use self::tagged::TaggedReader;
pub(super) use self::tagged::Tags;
pub(super) use self::tagged_values::Values;
use super::pattern::{self, Input, Stop};
use super::schema;
use super::syntax::{CallForm, Syntax};
use crate::jinja::dumps;
use crate::lark::Strictness;

#[derive(Clone, Copy)]
pub(super) enum Arguments {
    Json,
    /// Like JSON, but with other quotes and keys.
    Literal(Notation),
    /// Each argument between tags.
    Tagged(Tags),
}

/// The call whose arguments are being read.
pub(super) struct CallContext<'a> {
    pub syntax: &'a Syntax,
    pub form: &'a CallForm,
    /// Null if no such tool was offered.
    pub schema: &'a Value,
}

impl Arguments {
    pub fn first_character(self) -> char {
        match self {
            Self::Json | Self::Literal(Notation::Gemma) => '{',
            Self::Literal(Notation::Python) => '(',
            Self::Tagged(tags) => tags.first_character(),
        }
    }

    pub fn fixed_text(self) -> String {
        match self {
            Self::Json | Self::Literal(Notation::Python) => String::new(),
            Self::Literal(Notation::Gemma) => literal::GEMMA_QUOTE.to_owned(),
            Self::Tagged(tags) => pattern::write(tags.key, " ") + &pattern::write(tags.end, " "),
        }
    }

    pub fn reader(self) -> ArgumentsReader {
        match self {
            Self::Json => ArgumentsReader::Json(JsonReader::default()),
            Self::Literal(_) => ArgumentsReader::Literal(LiteralReader::for_arguments()),
            Self::Tagged(tags) => ArgumentsReader::Tagged(TaggedReader::new(tags)),
        }
    }

    pub fn write(self, arguments: &Value) -> String {
        match self {
            Self::Json => dumps(arguments),
            Self::Literal(notation) => notation.write_arguments(arguments),
            Self::Tagged(tags) => tags.write(arguments),
        }
    }

    /// Whether [`rule`](Self::rule) allows every key that the schema does.
    pub fn can_express(self, schema: &Value) -> bool {
        matches!(self, Self::Json) || schema::is_closed(schema)
    }

    /// Defines `rule`: arguments that fit `schema`, and then `footer`. The names of any other rules and terminals that
    /// it defines start with `rule` and an underscore.
    pub fn rule(self, rule: &str, schema: &Value, footer: &str, strictness: Strictness) -> String {
        match self {
            Self::Json => json::rule(rule, schema, footer, strictness),
            Self::Literal(notation) => literal_grammar::rule(notation, rule, schema, footer, strictness),
            Self::Tagged(tags) => tags.rule(rule, schema, footer, strictness),
        }
    }
}

#[derive(Clone)]
pub(super) enum ArgumentsReader {
    Json(JsonReader),
    Literal(LiteralReader),
    Tagged(TaggedReader),
}

impl ArgumentsReader {
    /// Reads on, and appends to `json`. It succeeds, from then on, when the arguments have ended.
    pub fn read(&mut self, input: &mut Input, json: &mut String, call: &CallContext) -> Result<(), Stop> {
        match self {
            Self::Json(reader) => reader.read(input, json),
            Self::Literal(reader) => reader.read(input, json),
            Self::Tagged(reader) => reader.read(input, json, call),
        }
    }
}

/// Appends text as it stands within a JSON string.
fn push_escaped(json: &mut String, text: &str) {
    let quoted = Value::from(text).to_string();
    *json += &quoted[1..quoted.len() - 1];
}
