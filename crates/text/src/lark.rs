//! Pieces of grammars in llguidance's dialect of Lark. They match text, not token ids.
//!
//! Whitespace is always bounded, because a model that may pad without limit sometimes does.

use serde_json::{Value, json};

/// Optional whitespace.
pub(crate) const SPACE: &str = r"/[ \t\n]{1,16}/?";

/// The terminals that the rules for a call's arguments may use. In a `LOOSE_STRING`, a quote before a word is part of
/// the string, since some templates do not escape it.
pub(crate) const COMMON_TERMINALS: &str = r#"COMMA: /,[ \t\n]{0,16}/
NUMBER: /-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?/
BOOLEAN: "true" | "false" | "True" | "False"
NULL: "null" | "None"
PYTHON_STRING: /"([^"\\]|\\.)*"/ | /'([^'\\]|\\.)*'/
LOOSE_STRING: /"([^"\\]|\\.|" ?[a-zA-Z0-9])*"/ | /'([^'\\]|\\.|' ?[a-zA-Z0-9])*'/
"#;

/// The most members that may come in any order: the bits in the parameter of one of llguidance's rules.
pub(crate) const MAX_UNORDERED_MEMBERS: usize = 64;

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

/// An expression for this text, with any whitespace or none around each of its lines.
///
/// llguidance's lexer is greedy and does not backtrack. So whitespace is a lexeme of its own: as the start of one tag, it
/// would rule out every other tag.
pub(crate) fn spaced(text: &str) -> String {
    let lines = text.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.fold(SPACE.to_owned(), |expression, line| format!("{expression} {} {SPACE}", literal(line)))
}

/// Defines the rule `name`: any text, up to and including the first `end`.
pub(crate) fn text_rule(name: &str, end: &str) -> String {
    format!("{name}[lazy]: /(?s:.*)/ {}\n", literal(end))
}

/// Defines the rule `name`: JSON that fits `schema`, with a space after each comma and colon.
pub(crate) fn json_rule(name: &str, schema: &Value) -> String {
    json_rule_with(name, schema, json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "}))
}

/// Defines the rule `name`: JSON that fits `schema`, on one line or indented, as the model likes.
pub(crate) fn argument_json_rule(name: &str, schema: &Value, strictness: Strictness) -> String {
    let options = json!({"whitespace_pattern": r"[ \t\n]{1,32}", "lenient": strictness == Strictness::Lenient});
    json_rule_with(name, schema, options)
}

fn json_rule_with(name: &str, schema: &Value, mut options: Value) -> String {
    let mut schema = if schema.is_object() { schema.clone() } else { json!({}) };
    options["coerce_one_of"] = true.into();
    // Or else a model that begins to write \u00e9 is forced into a control character.
    options["json_allow_general_unicode_escapes"] = true.into();
    schema["x-guidance"] = options;
    format!("{name}: %json {schema}\n")
}

/// A key and its value.
pub(crate) struct Member {
    pub expression: String,
    pub is_required: bool,
}

/// Defines the rule `name`: the required members and any of the others, each once, with `separator` between them.
/// They may come in any order if there are at most [`MAX_UNORDERED_MEMBERS`].
pub(crate) fn members_rule(name: &str, mut members: Vec<Member>, separator: &str) -> String {
    let (count, required) = (members.len(), members.iter().filter(|member| member.is_required).count());
    let optional = if required == 0 { "?" } else { "" };
    if count == 0 {
        return format!("{name}: \"\"\n");
    }
    if count > MAX_UNORDERED_MEMBERS {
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
