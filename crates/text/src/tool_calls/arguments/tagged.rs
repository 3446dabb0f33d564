//! Arguments between tags, as in `<parameter=city>Oslo</parameter>`.
//!
//! Values are not escaped, so a closing tag counts only if the next argument or the call's footer follows it.

use serde_json::Value;

use super::literal::Notation;
use super::tagged_values::Values;
use super::value_grammar::ValueGrammar;
use super::{CallContext, push_escaped};
use crate::lark::{self, Member, SPACE, Strictness, literal, with_optional_breaks};
use crate::stop::{Found, find_first};
use crate::tool_calls::pattern::{self, Input, Pattern, Piece, Stop};
use crate::tool_calls::schema::{self, TYPES, allowed_types, type_of};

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

    /// The opening tag for a value of this JSON type.
    fn key_tag(self, key: &str, kind: &'static str) -> String {
        let flag = Piece::Text(self.values.flag(kind).unwrap_or_default());
        let pieces = self.key.iter().map(|&piece| if matches!(piece, Piece::Any { .. }) { flag } else { piece });
        pattern::write(&pieces.collect::<Vec<_>>(), key)
    }

    pub(super) fn write(self, arguments: &Value) -> String {
        let write = |(key, value): (&String, &Value)| {
            self.key_tag(key, type_of(value)) + &self.values.write(value) + &pattern::write(self.end, key)
        };
        arguments.as_object().into_iter().flatten().map(write).collect()
    }

    /// A string ends at a closing tag that is followed by the first character of another tag. So in the grammar that
    /// character is not part of a tag, but of what comes before it.
    pub(super) fn rule(self, rule: &str, root: &Value, footer: &str, strictness: Strictness) -> String {
        let mut values = ValueGrammar::new(Notation::Python, rule, root, strictness);
        // Each property gets a copy of the `enum` that it refers to, if there is room.
        let definitions = if schema::can_split(root) { root } else { &Value::Null };
        let (mut members, mut rules) = (Vec::new(), String::new());
        for (index, property) in schema::properties(root).into_iter().enumerate() {
            let name = format!("{rule}_{index}");
            let (types, texts) = (allowed_types(property.schema, root), string_choices(property.schema, definitions));
            rules += &self.member_rule(&name, property.key, &types, texts, || values.value(property.schema));
            members.push(Member { expression: name, is_required: property.is_required });
        }
        rules += &lark::members_rule(&format!("{rule}_members"), members, "");
        rules += &values.into_rules();
        format!("{rule}: {} {rule}_members {}\n{rules}", self.tag_start(), self.tag_rest(footer))
    }

    fn tag_start(self) -> String {
        format!("{SPACE} {}", literal(&self.first_character().to_string()))
    }

    fn tag_rest(self, tag: &str) -> String {
        with_optional_breaks(tag.strip_prefix(self.first_character()).unwrap_or(tag))
    }

    /// Defines `rule`: one argument with its tags, and the start of the next tag. `texts` are the only strings allowed,
    /// and `value` gives the expression for a value that is not bare text.
    fn member_rule(
        self,
        rule: &str,
        key: &str,
        types: &[&'static str],
        texts: Option<Vec<&str>>,
        value: impl FnOnce() -> String,
    ) -> String {
        let terminal = rule.to_uppercase();
        let end_tag = with_optional_breaks(pattern::write(self.end, key).trim_end());
        let mut rules = format!("{terminal}_END: {end_tag} {}\n", self.tag_start());
        let opening = |kind| self.tag_rest(&self.key_tag(key, kind));

        let mut choices = Vec::new();
        let is_text = types.is_empty() || types.contains(&"string") || self.values == Values::Nested;
        if let Some(texts) = texts {
            let texts: Vec<_> = texts.into_iter().map(|text| format!("{} {terminal}_END", literal(text))).collect();
            rules += &format!("{terminal}: {}\n", texts.join(" | "));
            choices.push(format!("{} {terminal}", opening("string")));
        } else if is_text {
            rules += &format!("{rule}_text[lazy]: /(?s:.*)/ {terminal}_END\n");
            choices.push(format!("{} {rule}_text", opening("string")));
        }
        // Where no flag tells them apart, text stands for a value of any other type as well.
        if !is_text || (self.values.flag("string").is_some() && !is_only_string(types)) {
            let kinds = if types.is_empty() { &TYPES[..] } else { types };
            let mut tags: Vec<_> = kinds.iter().filter(|&&kind| kind != "string").map(|kind| opening(kind)).collect();
            tags.dedup();
            choices.push(format!("({}) {} {terminal}_END", tags.join(" | "), value()));
        }
        format!("{rule}: {}\n{rules}", choices.join(" | "))
    }
}

fn is_only_string(types: &[&str]) -> bool {
    types == ["string"]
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
        let says_string = self.tags.values.flag("string").map(|flag| flag == captures.any);
        let is_string = says_string.unwrap_or_else(|| {
            let types = allowed_types(&call.schema["properties"][captures.name], call.schema);
            self.tags.values == Values::Bare && is_only_string(&types)
        });
        *json += &format!("{}{}:", if self.count == 0 { '{' } else { ',' }, Value::from(captures.name));
        json.extend(is_string.then_some('"'));
        self.count += 1;
        let is_json = says_string == Some(false);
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
