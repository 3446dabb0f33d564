//! Grammars for arguments in Python's and Gemma 4's notations.
//!
//! They enforce types, `enum`, `const`, the bounds of numbers, the items and lengths of arrays, and the keys of objects.
//! They leave the text of a string free.

use serde_json::{Value, json};

use super::literal::{GEMMA_QUOTE, Notation};
use crate::lark::{self, Member, Strictness, literal};
use crate::tool_calls::schema;

const NUMBER_KEYWORDS: [&str; 5] = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"];
/// A longer array's length is not enforced.
const MAX_COUNTED_ITEMS: u64 = 256;

pub(super) fn rule(notation: Notation, rule: &str, root: &Value, footer: &str, strictness: Strictness) -> String {
    let mut builder = Builder { notation, strictness, prefix: rule, root, rules: Vec::new(), targets: Vec::new() };
    let arguments = match notation {
        Notation::Python => format!(r#""(" {} ")""#, builder.members(root, |key| literal(&format!("{key}=")))),
        Notation::Gemma => builder.closed_object(root),
    };
    // Each target of a reference has a rule of its own, so recursion in the schema is none here.
    let (mut rules, mut done) = (builder.free_value_rules(), 0);
    while let Some(&target) = builder.targets.get(done) {
        rules += &format!("{rule}_target{done}: {}\n", builder.value(target));
        done += 1;
    }
    format!("{rule}: {arguments} {}\n{rules}{}", literal(footer), builder.rules.concat())
}

struct Builder<'a> {
    notation: Notation,
    strictness: Strictness,
    prefix: &'a str,
    root: &'a Value,
    rules: Vec<String>,
    targets: Vec<&'a Value>,
}

impl<'a> Builder<'a> {
    /// Adds the rule that `define` makes for a new name, and returns the name.
    fn add(&mut self, define: impl FnOnce(&str) -> String) -> String {
        let name = format!("{}_{}", self.prefix, self.rules.len());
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
                 | \"[\" ({prefix}_any (COMMA {prefix}_any)*)? \"]\"\n\
             {prefix}_object: \"{{\" ({prefix}_member (COMMA {prefix}_member)*)? \"}}\"\n\
             {prefix}_member: {key} \":\" \" \"? {prefix}_any\n"
        )
    }

    /// An expression for the values that fit `schema`.
    fn value(&mut self, schema: &'a Value) -> String {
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
            choices = parts.map(|part| self.value(part)).collect();
        }
        if choices.is_empty() {
            let types = schema::list(schema, "type").chain([&schema["type"]]).filter_map(Value::as_str);
            choices = types.map(|kind| self.of_type(kind, schema)).collect();
        }
        if choices.is_empty() {
            return format!("{}_any", self.prefix);
        }
        self.add(|name| format!("{name}: {}\n", choices.join(" | ")))
    }

    fn constant(&self, value: &Value) -> String {
        let written = literal(&self.notation.write(value));
        match value {
            Value::String(text) if self.notation == Notation::Python && !text.contains(['\'', '\\']) => {
                format!("({written} | {})", literal(&format!("'{text}'")))
            }
            _ => written,
        }
    }

    fn of_type(&mut self, kind: &str, schema: &'a Value) -> String {
        match kind {
            "string" => format!("{}_string", self.prefix),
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
        format!(r#""[" ({item} {more}){} "]""#, if min == 0 { "?" } else { "" })
    }

    fn closed_object(&mut self, schema: &'a Value) -> String {
        let notation = self.notation;
        let members = self.members(schema, |key| match notation {
            Notation::Python => format!(r#"({} | {}) ":" " "?"#, literal(&literal(key)), literal(&format!("'{key}'"))),
            Notation::Gemma => literal(&format!("{key}:")),
        });
        format!(r#""{{" {members} "}}""#)
    }

    /// `key` gives the expression for what comes before a member's value.
    fn members(&mut self, object: &'a Value, key: impl Fn(&str) -> String) -> String {
        let mut members = Vec::new();
        for property in schema::properties(object) {
            let expression = format!("{} {}", key(property.key), self.value(property.schema));
            members.push(Member { expression, is_required: property.is_required });
        }
        self.add(|name| lark::members_rule(name, members, "COMMA"))
    }
}
