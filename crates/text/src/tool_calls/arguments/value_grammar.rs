//! Grammars for values in Python's notation, which here includes JSON, and in Gemma 4's.
//!
//! They enforce types, `enum`, `const`, the bounds of numbers, the items and lengths of arrays, and the keys of objects.
//! They leave the text of a string free.

use serde_json::{Value, json};

use super::literal::{GEMMA_QUOTE, Notation};
use crate::lark::{self, Member, SPACE, Strictness, literal};
use crate::tool_calls::schema;

const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// A longer array's length is not enforced.
const MAX_COUNTED_ITEMS: u64 = 256;

/// Collects the rules for the values of one tool's arguments.
pub(super) struct ValueGrammar<'a> {
    notation: Notation,
    strictness: Strictness,
    /// What the name of each rule starts with.
    prefix: &'a str,
    root: &'a Value,
    rules: Vec<String>,
    /// The schemas that references point to. Each has a rule of its own, so a cycle causes no recursion here.
    targets: Vec<&'a Value>,
}

impl<'a> ValueGrammar<'a> {
    pub fn new(notation: Notation, prefix: &'a str, root: &'a Value, strictness: Strictness) -> Self {
        Self { notation, strictness, prefix, root, rules: Vec::new(), targets: Vec::new() }
    }

    /// Defines the rule that `prefix` names: all the arguments, and then `footer`.
    pub fn arguments_rule(mut self, footer: &str) -> String {
        let arguments = match self.notation {
            Notation::Python => {
                let members = self.members(self.root, |key| literal(&format!("{key}=")), "LOOSE_STRING");
                format!(r#""(" {members} ")""#)
            }
            Notation::Gemma => self.closed_object(self.root),
        };
        format!("{}: {arguments} {}\n", self.prefix, literal(footer)) + &self.into_rules()
    }

    /// An expression for the values that fit `schema`.
    pub fn value(&mut self, schema: &'a Value) -> String {
        self.value_with(schema, &format!("{}_string", self.prefix))
    }

    /// The rules that the expressions so far refer to.
    pub fn into_rules(mut self) -> String {
        let (mut rules, mut done) = (self.free_value_rules(), 0);
        while let Some(&target) = self.targets.get(done) {
            let value = self.value(target);
            rules += &format!("{}_target{done}: {value}\n", self.prefix);
            done += 1;
        }
        rules + &self.rules.concat()
    }

    /// Adds the rule that `define` makes for a new name, and returns the name.
    fn add(&mut self, define: impl FnOnce(&str) -> String) -> String {
        let name = format!("{}_value{}", self.prefix, self.rules.len());
        self.rules.push(define(&name));
        name
    }

    fn free_value_rules(&self) -> String {
        let (prefix, quote) = (self.prefix, literal(GEMMA_QUOTE));
        let (string, key) = match self.notation {
            Notation::Python => (": PYTHON_STRING".to_owned(), "PYTHON_STRING"),
            Notation::Gemma => (format!("[lazy]: {quote} /(?s:.*)/ {quote}"), r"/[\w$@.-]+/"),
        };
        format!(
            "{prefix}_string{string}\n\
             {prefix}_any: {prefix}_string | NUMBER | BOOLEAN | NULL | {prefix}_object \
                 | \"[\" {SPACE} ({prefix}_any (COMMA {prefix}_any)* {SPACE})? \"]\"\n\
             {prefix}_object: \"{{\" {SPACE} ({prefix}_member (COMMA {prefix}_member)* {SPACE})? \"}}\"\n\
             {prefix}_member: {key} \":\" {SPACE} {prefix}_any\n"
        )
    }

    /// `string` is the expression for any string, unless it is within an array or an object.
    fn value_with(&mut self, schema: &'a Value, string: &str) -> String {
        if let Some(target) = schema::referenced(schema, self.root) {
            let known = self.targets.iter().position(|other| std::ptr::eq(*other, target));
            let index = known.unwrap_or(self.targets.len());
            self.targets.extend(known.is_none().then_some(target));
            return format!("{}_target{index}", self.prefix);
        }
        let constants = schema::list(schema, "enum").chain(schema.get("const"));
        let mut choices: Vec<String> = constants.map(|constant| self.constant(constant)).collect();
        if choices.is_empty() {
            let only_part = schema::list(schema, "allOf").filter(|_| schema["allOf"].get(1).is_none());
            let parts = schema::list(schema, "anyOf").chain(schema::list(schema, "oneOf")).chain(only_part);
            choices = parts.map(|part| self.value_with(part, string)).collect();
        }
        if choices.is_empty() {
            choices = schema::declared_types(schema).map(|kind| self.of_type(kind, schema, string)).collect();
        }
        if choices.is_empty() {
            return format!("{}_any", self.prefix);
        }
        self.add(|name| format!("{name}: {}\n", choices.join(" | ")))
    }

    fn constant(&self, value: &Value) -> String {
        let written = literal(&self.notation.write(value));
        match value {
            Value::Bool(_) | Value::Null => format!("({written} | {})", literal(&value.to_string())),
            Value::String(text) if self.notation == Notation::Python && !text.contains(['\'', '\\']) => {
                format!("({written} | {})", literal(&format!("'{text}'")))
            }
            _ => written,
        }
    }

    fn of_type(&mut self, kind: &str, schema: &'a Value, string: &str) -> String {
        match kind {
            "string" => string.to_owned(),
            "boolean" => "BOOLEAN".to_owned(),
            "null" => "NULL".to_owned(),
            "integer" | "number" => {
                let (mut number, strictness) = (json!({"type": kind}), self.strictness);
                for keyword in NUMBER_KEYWORDS.into_iter().filter(|keyword| schema[keyword].is_number()) {
                    number[keyword] = schema[keyword].clone();
                }
                self.add(|name| lark::argument_json_rule(name, &number, strictness))
            }
            "array" if schema.get("prefixItems").is_none() => self.array(schema),
            "object" if schema::is_closed(schema) => self.closed_object(schema),
            "object" => format!("{}_object", self.prefix),
            _ => format!("{}_any", self.prefix),
        }
    }

    fn array(&mut self, schema: &'a Value) -> String {
        let bound = |keyword| schema[keyword].as_u64().filter(|&count| count <= MAX_COUNTED_ITEMS);
        let (min, item) = (bound("minItems").unwrap_or(0), self.value(&schema["items"]));
        let more = match bound("maxItems") {
            Some(0) => return r#""[" "]""#.to_owned(),
            Some(1) => String::new(),
            Some(max) => format!("(COMMA {item}){{{},{}}}", min.clamp(1, max) - 1, max - 1),
            None => format!("(COMMA {item}){{{},}}", min.saturating_sub(1)),
        };
        format!(r#""[" {SPACE} ({item} {more} {SPACE}){} "]""#, if min == 0 { "?" } else { "" })
    }

    fn closed_object(&mut self, schema: &'a Value) -> String {
        let notation = self.notation;
        let key = |key: &str| match notation {
            Notation::Python => {
                format!(
                    r#"({} | {}) ":" {SPACE}"#,
                    literal(&Value::from(key).to_string()),
                    literal(&format!("'{key}'"))
                )
            }
            Notation::Gemma => literal(&format!("{key}:")),
        };
        let members = self.members(schema, key, &format!("{}_string", self.prefix));
        format!(r#""{{" {SPACE} {members} {SPACE} "}}""#)
    }

    /// `key` gives the expression for what comes before a member's value.
    fn members(&mut self, object: &'a Value, key: impl Fn(&str) -> String, string: &str) -> String {
        let mut members = Vec::new();
        for property in schema::properties(object) {
            let expression = format!("{} {}", key(property.key), self.value_with(property.schema, string));
            members.push(Member { expression, is_required: property.is_required });
        }
        self.add(|name| lark::members_rule(name, members, "COMMA"))
    }
}
