//! Arguments as a JSON object.

use serde_json::Value;

use crate::lark::{self, Member, Strictness, literal, with_optional_breaks};
use crate::tool_calls::pattern::{Input, Stop};
use crate::tool_calls::schema;

/// Copies an object without its whitespace, and finds its end. Whether it is valid is decided then.
#[derive(Clone, Default)]
pub(in crate::tool_calls) struct JsonReader {
    depth: usize,
    in_string: bool,
    is_escaped: bool,
    /// Whether whitespace has come since the last character. Dropping it must not join two numbers.
    after_space: bool,
    has_ended: bool,
}

impl JsonReader {
    pub fn read(&mut self, input: &mut Input, json: &mut String) -> Result<(), Stop> {
        while !self.has_ended {
            let character = input.rest().chars().next().ok_or(input.shortage())?;
            if self.in_string {
                self.read_in_string(character, json);
            } else {
                self.read_outside_string(character, json)?;
            }
            input.position += character.len_utf8();
        }
        Ok(())
    }

    fn read_in_string(&mut self, character: char, json: &mut String) {
        // Models write line breaks and tabs as they are, which JSON forbids.
        if character < ' ' && !self.is_escaped {
            return super::push_escaped(json, character.encode_utf8(&mut [0; 4]));
        }
        json.push(character);
        self.in_string = self.is_escaped || character != '"';
        self.is_escaped = !self.is_escaped && character == '\\';
    }

    fn read_outside_string(&mut self, character: char, json: &mut String) -> Result<(), Stop> {
        let is_scalar = |character: char| character.is_ascii_alphanumeric() || "+-.".contains(character);
        let after_space = std::mem::replace(&mut self.after_space, character.is_whitespace());
        match character {
            _ if character.is_whitespace() => return Ok(()),
            '"' => self.in_string = true,
            '{' | '[' => self.depth += 1,
            '}' | ']' => self.depth = self.depth.checked_sub(1).ok_or(Stop::Malformed)?,
            ',' | ':' => {}
            _ if is_scalar(character) && !(after_space && json.ends_with(is_scalar)) => {}
            _ => return Err(Stop::Malformed),
        }
        json.push(character);
        self.has_ended = self.depth == 0;
        Ok(())
    }
}

/// llguidance takes an object's keys only in the schema's order, so that a model which writes them in another would
/// lose optional ones. The top level is therefore spelled out here, where its schema is plain enough.
pub(super) fn rule(rule: &str, root: &Value, footer: &str, strictness: Strictness) -> String {
    let footer = with_optional_breaks(footer);
    if !schema::is_plain(root) {
        let object = lark::argument_json_rule(&format!("{rule}_object"), root, strictness);
        return format!("{rule}: {rule}_object {footer}\n{object}");
    }
    let (mut members, mut rules) = (Vec::new(), String::new());
    for (index, property) in schema::properties(root).into_iter().enumerate() {
        let (value, key) = (format!("{rule}_{index}"), literal(&format!("{}:", literal(property.key))));
        rules += &lark::argument_json_rule(&value, &schema::standalone(property.schema, root), strictness);
        members.push(Member { expression: format!(r#"{key} " "? {value}"#), is_required: property.is_required });
    }
    rules += &lark::members_rule(&format!("{rule}_members"), members, "COMMA");
    format!("{rule}: OPEN_BRACE {rule}_members CLOSE_BRACE {footer}\n{rules}")
}
