//! Pieces of grammars in llguidance's dialect of Lark. They match text, not token ids.
//!
//! Whitespace is always bounded, because a model that may pad without limit sometimes does.

use serde_json::{Value, json};

/// The terminals that the rules for a call's arguments may use.
pub(crate) const COMMON_TERMINALS: &str = r#"SPACE: /[ \t\n]{1,16}/
COMMA: "," SPACE?
OPEN_BRACE: "{" SPACE?
CLOSE_BRACE: SPACE? "}"
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
BOOLEAN: "true" | "false" | "True" | "False"
NULL: "null" | "None"
PYTHON_STRING: /"([^"\\]|\\.)*"/ | /'([^'\\]|\\.)*'/
"#;

/// The bits in the parameter of one of llguidance's rules.
const PARAMETER_BITS: usize = 64;

/// What to do about a keyword of JSON Schema that llguidance cannot enforce.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Strictness {
    /// Fail to compile.
    Strict,
    /// Enforce the others.
    Lenient,
}

/// An expression that matches exactly this text.
pub(crate) fn literal(text: &str) -> String {
    if text.is_empty() { String::new() } else { Value::from(text).to_string() }
}

/// An expression for this text, in which each line break is optional.
pub(crate) fn with_optional_breaks(text: &str) -> String {
    text.split('\n').map(literal).collect::<Vec<_>>().join(r#" "\n"? "#)
}

/// Defines the rule `name`: any text, up to and including the first `end`.
pub(crate) fn text_rule(name: &str, end: &str) -> String {
    format!("{name}[lazy]: /(?s:.*)/ {}\n", literal(end))
}

/// Defines the rule `name`: JSON that fits `schema`, with a space after each comma and colon.
pub(crate) fn json_rule(name: &str, schema: &Value) -> String {
    format!("{name}: {}\n", json_expression(schema, [", ", ": "], Strictness::Strict))
}

/// Defines the rule `name`: JSON that fits `schema`, with or without spaces, as the model likes.
pub(crate) fn argument_json_rule(name: &str, schema: &Value, strictness: Strictness) -> String {
    format!("{name}: {}\n", json_expression(schema, [", ?", ": ?"], strictness))
}

fn json_expression(schema: &Value, [comma, colon]: [&str; 2], strictness: Strictness) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    schema["x-guidance"] = json!({
        "whitespace_flexible": false, "item_separator": comma, "key_separator": colon, "coerce_one_of": true,
        "lenient": strictness == Strictness::Lenient,
    });
    format!("%json {schema}")
}

/// A key and its value.
pub(crate) struct Member {
    pub expression: String,
    pub is_required: bool,
}

/// Defines the rule `name`: the required members and any of the others, each once, with `separator` between them.
/// They may come in any order if there are at most 64.
pub(crate) fn members_rule(name: &str, mut members: Vec<Member>, separator: &str) -> String {
    let (count, required) = (members.len(), members.iter().filter(|member| member.is_required).count());
    let optional = if required == 0 { "?" } else { "" };
    if count == 0 {
        return format!("{name}: \"\"\n");
    }
    if count > PARAMETER_BITS {
        return format!("{name}: {name}_from0{optional}\n{}", ordered_members(name, &members, separator));
    }
    // The parameter has a bit for each member that has been written. The required ones have the lowest.
    members.sort_by_key(|member| !member.is_required);
    let choice = |(bit, member): (usize, &Member)| {
        format!("{} {name}_after::set_bit({bit}) %if bit_clear({bit})", member.expression)
    };
    let choices: Vec<String> = members.iter().enumerate().map(choice).collect();
    let may_end = if required == 0 { String::new() } else { format!("%if is_ones([0:{required}])") };
    format!(
        "{name}: {name}_first{optional}\n{name}_first: {name}_next::0x0\n{name}_next::_: {}\n\
         {name}_after::_: \"\" {may_end} | {separator} {name}_next::_ %if bit_count_lt(_, {count})\n",
        choices.join(" | "),
    )
}

/// Defines `{name}_from{i}`: one or more of the members from the index `i` on.
fn ordered_members(name: &str, members: &[Member], separator: &str) -> String {
    let last_required = members.iter().rposition(|member| member.is_required);
    let rule = |(index, Member { expression, is_required }): (usize, &Member)| {
        if index + 1 == members.len() {
            return format!("{name}_from{index}: {expression}\n");
        }
        let next = format!("{name}_from{}", index + 1);
        let may_end = if last_required > Some(index) { "" } else { "?" };
        let skipped = if *is_required { String::new() } else { format!(" | {next}") };
        format!("{name}_from{index}: {expression} ({separator} {next}){may_end}{skipped}\n")
    };
    members.iter().enumerate().map(rule).collect()
}
