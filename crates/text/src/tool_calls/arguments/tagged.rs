//! Arguments between tags, as in `<parameter=city>Oslo</parameter>`.
//!
//! Values are not escaped, so a closing tag counts only if the next argument or the call's footer follows it.

use serde_json::Value;

use super::tagged_values::Values;
use super::{CallContext, push_escaped};
use crate::lark::{self, Member, Strictness, literal, with_optional_breaks};
use crate::stop::{Found, find_first};
use crate::tool_calls::pattern::{self, Input, Pattern, Piece, Stop};
use crate::tool_calls::schema::{self, allowed_types};

/// The tags before and after a value. A line break that they have next to the value is not part of it.
#[derive(Clone, Copy)]
pub(in crate::tool_calls) struct Tags {
    pub key: Pattern,
    pub end: Pattern,
    pub values: Values,
}

impl Tags {
    /// That of `key`, which is also that of the call's footer.
    pub(super) fn first_character(self) -> char {
        pattern::first_text(self.key).chars().next().unwrap_or('<')
    }

    /// In DSML, the tag says whether the value is a string.
    fn key_tag(self, key: &str, is_string: bool) -> String {
        let flag = Piece::Any(if is_string { "true" } else { "false" });
        let pieces = self.key.iter().map(|&piece| if matches!(piece, Piece::Any(_)) { flag } else { piece });
        pattern::write(&pieces.collect::<Vec<_>>(), key)
    }

    pub(super) fn write(self, arguments: &Value) -> String {
        let write = |(key, value): (&String, &Value)| {
            self.key_tag(key, value.is_string()) + &self.values.write(value) + &pattern::write(self.end, key)
        };
        arguments.as_object().into_iter().flatten().map(write).collect()
    }

    /// A string ends at a closing tag that is followed by the first character of another tag, so that character is
    /// part of what comes before each tag.
    pub(super) fn rule(self, rule: &str, root: &Value, footer: &str, strictness: Strictness) -> String {
        let first = self.first_character();
        let rest_of = |tag: &str| with_optional_breaks(tag.trim_start().strip_prefix(first).unwrap_or(tag));
        let next_tag = format!("SPACE? {}", literal(first.encode_utf8(&mut [0; 4])));
        let (mut members, mut rules) = (Vec::new(), String::new());
        for (index, property) in schema::properties(root).into_iter().enumerate() {
            let (value, types) = (format!("{rule}_{index}"), allowed_types(property.schema, root));
            let (end, end_tag) = (format!("{}_END", value.to_uppercase()), pattern::write(self.end, property.key));
            rules += &format!("{end}: {} {next_tag}\n", with_optional_breaks(end_tag.trim_end()));

            let (mut choices, key) = (Vec::new(), |is_string| rest_of(&self.key_tag(property.key, is_string)));
            let is_text = types.is_empty() || types.contains(&"string") || self.values == Values::Nested;
            if let Some(texts) = string_choices(property.schema, root) {
                let texts: Vec<_> = texts.into_iter().map(|text| format!("{} {end}", literal(text))).collect();
                rules += &format!("{}: {}\n", value.to_uppercase(), texts.join(" | "));
                choices.push(format!("{} {}", key(true), value.to_uppercase()));
            } else if is_text {
                rules += &format!("{value}_text[lazy]: /(?s:.*)/ {end}\n");
                choices.push(format!("{} {value}_text", key(true)));
            }
            if !is_text || (self.values == Values::Flagged && !is_only_string(&types)) {
                rules += &lark::argument_json_rule(&value, &schema::standalone(property.schema, root), strictness);
                choices.push(format!("{} {value} {end}", key(false)));
            }
            members
                .push(Member { expression: format!("({})", choices.join(" | ")), is_required: property.is_required });
        }
        rules += &lark::members_rule(&format!("{rule}_members"), members, "");
        format!("{rule}: {next_tag} {rule}_members {}\n{rules}", rest_of(footer))
    }
}

fn is_only_string(types: &[&str]) -> bool {
    !types.is_empty() && types.iter().all(|kind| *kind == "string")
}

/// The values of an `enum` or `const`, if they are all strings.
fn string_choices<'a>(schema: &'a Value, root: &'a Value) -> Option<Vec<&'a str>> {
    let schema = schema::referenced(schema, root).unwrap_or(schema);
    let choices: Option<Vec<&str>> =
        schema::list(schema, "enum").chain(schema.get("const")).map(Value::as_str).collect();
    choices.filter(|choices| !choices.is_empty())
}

#[derive(Clone)]
pub(in crate::tool_calls) struct TaggedReader {
    tags: Tags,
    value: Option<OpenValue>,
    count: usize,
    has_ended: bool,
}

#[derive(Clone)]
struct OpenValue {
    key: String,
    /// Whether it is known to be a string, so that it can be passed on as it comes.
    is_string: bool,
    /// Whether its tag says that it is JSON.
    is_json: bool,
    /// Where the text that has not been passed on starts.
    start: usize,
}

impl TaggedReader {
    pub(super) fn new(tags: Tags) -> Self {
        Self { tags, value: None, count: 0, has_ended: false }
    }

    pub(super) fn read(&mut self, input: &mut Input, json: &mut String, call: &CallContext) -> Result<(), Stop> {
        while !self.has_ended {
            if self.value.is_some() {
                self.read_value(input, json, call)?;
            } else if { *input }.accept(call.form.footer)? {
                *json += if self.count == 0 { "{}" } else { "}" };
                self.has_ended = true;
            } else {
                self.read_key(input, json, call)?;
            }
        }
        Ok(())
    }

    fn read_key(&mut self, input: &mut Input, json: &mut String, call: &CallContext) -> Result<(), Stop> {
        let mut after = *input;
        let captures = after.expect(self.tags.key)?;
        if matches!(self.tags.key, [.., Piece::Text(text)] if text.ends_with('\n')) {
            after.position += usize::from(after.rest().chars().next().ok_or(after.shortage())? == '\n');
        }
        *input = after;
        let is_string = match self.tags.values {
            Values::Flagged => captures.any != "false",
            Values::Bare => is_only_string(&allowed_types(&call.schema["properties"][captures.name], call.schema)),
            Values::Cdata | Values::Nested => false,
        };
        *json += &format!("{}{}:", if self.count == 0 { '{' } else { ',' }, Value::from(captures.name));
        json.extend(is_string.then_some('"'));
        self.count += 1;
        let is_json = captures.any == "false";
        self.value = Some(OpenValue { key: captures.name.to_owned(), is_string, is_json, start: input.position });
        Ok(())
    }

    fn read_value(&mut self, input: &mut Input, json: &mut String, call: &CallContext) -> Result<(), Stop> {
        let Some(value) = &mut self.value else { return Ok(()) };
        let end = find_end(self.tags, &value.key, input, call);
        let mut text = &input.text[value.start..input.position];
        if matches!(self.tags.end, [Piece::Text(tag), ..] if tag.starts_with('\n')) {
            text = text.strip_suffix('\n').unwrap_or(text);
        }
        if value.is_string {
            push_escaped(json, text);
            value.start += text.len();
        }
        input.position = end?;
        if value.is_string {
            json.push('"');
        } else {
            let schema = if value.is_json { &Value::Null } else { &call.schema["properties"][&value.key] };
            let quoted = serde_json::from_str::<String>(text).ok().filter(|_| value.is_json);
            *json += &quoted.map_or_else(|| self.tags.values.parse(text, schema, call.schema), Value::from).to_string();
        }
        self.value = None;
        Ok(())
    }
}

/// Advances `input` over text that is certain to be in the value. If the value ends there, returns where to go on.
fn find_end(tags: Tags, key: &str, input: &mut Input, call: &CallContext) -> Result<usize, Stop> {
    let candidates = [pattern::first_text(tags.end), call.form.footer.trim()];
    loop {
        let Found { offset, tag } = find_first(input.rest(), &candidates, input.is_last);
        input.position += offset;
        tag.ok_or(input.shortage())?;
        let mut after = *input;
        let is_closed = after.accept_pattern(tags.end)?.is_some_and(|end| end.name.is_empty() || end.name == key);
        if is_closed && ({ after }.accept(call.form.footer)? || { after }.accept_pattern(tags.key)?.is_some()) {
            return Ok(after.position);
        }
        if ends_unclosed(*input, call)? {
            return Ok(input.position);
        }
        input.position = input.text.ceil_char_boundary(input.position + 1);
    }
}

/// Whether the model has forgotten a closing tag: the call ends here, and then the reply ends or another call begins.
fn ends_unclosed(mut input: Input, CallContext { syntax, form, .. }: &CallContext) -> Result<bool, Stop> {
    if !input.accept(form.footer)? {
        return Ok(false);
    }
    let is_block_closed = input.accept(syntax.close)?;
    if input.is_at_end()? {
        return Ok(is_block_closed);
    }
    Ok((!is_block_closed || input.accept(syntax.open)?) && input.accept_pattern(form.header)?.is_some())
}
