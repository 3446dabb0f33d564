//! Reads one call as it arrives, in whichever of its syntax's forms fits.

use serde_json::{Map, Value};

use super::arguments::{ArgumentsReader, CallContext, JsonReader};
use super::pattern::{Input, Stop};
use super::schema;
use super::syntax::{CallForm, Syntax};
use crate::lark::{self, Strictness};
use crate::message::ToolCall;

#[derive(Clone)]
pub(crate) struct ReadCall {
    pub call: ToolCall,
    /// The arguments as JSON text.
    pub json: String,
}

#[derive(Clone)]
pub(crate) struct CallReader {
    /// Where in the reply the call starts.
    pub start: usize,
    /// How far any form got.
    pub furthest: usize,
    /// The index of the form that is being tried. After the last comes a JSON object.
    form: usize,
    position: usize,
    state: State,
    /// The arguments so far, as JSON text.
    pub json: String,
}

#[derive(Clone)]
enum State {
    Header,
    Arguments { name: String, tool: Option<usize>, start: usize, reader: ArgumentsReader },
    Object(JsonReader),
}

impl CallReader {
    pub fn new(start: usize) -> Self {
        Self { start, furthest: start, form: 0, position: start, state: State::Header, json: String::new() }
    }

    /// Reads on. Once it succeeds, `input` is at the end of the call. With `keeps_form`, no further form is tried.
    pub fn read(
        &mut self,
        input: &mut Input,
        syntax: &Syntax,
        tools: &[Value],
        keeps_form: bool,
    ) -> Result<ReadCall, Stop> {
        loop {
            input.position = self.position;
            let result = match syntax.forms.get(self.form) {
                Some(form) => self.read_form(input, syntax, form, tools),
                None if syntax.reads_objects && self.form == syntax.forms.len() => self.read_object(input, syntax),
                None => return Err(Stop::Malformed),
            };
            self.position = input.position;
            self.furthest = self.furthest.max(input.position);
            match result {
                Err(Stop::Malformed) if !keeps_form => {
                    *self = Self { furthest: self.furthest, form: self.form + 1, ..Self::new(self.start) };
                }
                result => return result,
            }
        }
    }

    /// Once the arguments of a call to an offered tool have begun: the tool's index, and where they start.
    pub fn begun(&self) -> Option<(usize, usize)> {
        match self.state {
            State::Arguments { tool, start, .. } => Some((tool?, start)),
            _ => None,
        }
    }

    /// A grammar for the rest of the reply from the start of the arguments. `None` if the call has not [`begun`], or
    /// its form cannot express arguments that the schema allows.
    ///
    /// [`begun`]: Self::begun
    pub fn grammar(&self, syntax: &Syntax, tools: &[Value]) -> Option<String> {
        let (form, tool) = (syntax.forms.get(self.form)?, &tools[self.begun()?.0]);
        form.arguments.can_express(&schema::parameters(tool)).then(|| {
            let rest = form.rest_rule("rest", tool, Strictness::Lenient);
            format!("start: rest /(?s:.*)/\n{rest}{}", lark::COMMON_TERMINALS)
        })
    }

    fn read_form(
        &mut self,
        input: &mut Input,
        syntax: &Syntax,
        form: &CallForm,
        tools: &[Value],
    ) -> Result<ReadCall, Stop> {
        if let State::Header = self.state {
            let mut after = *input;
            let name = after.expect(form.header)?.name.to_owned();
            if after.peek()? != form.arguments.first_character() {
                return Err(Stop::Malformed);
            }
            *input = after;
            let tool = tools.iter().position(|tool| schema::name(tool) == name);
            self.state = State::Arguments { name, tool, start: input.position, reader: form.arguments.reader() };
        }
        let State::Arguments { name, tool, reader, .. } = &mut self.state else { return Err(Stop::Malformed) };
        let schema = tool.map_or(&Value::Null, |index| &tools[index]["function"]["parameters"]);
        reader.read(input, &mut self.json, &CallContext { syntax, form, schema })?;
        if !input.accept(form.footer)? {
            return Err(Stop::Malformed);
        }
        let call = serde_json::from_str(&self.json).ok().and_then(|arguments| ToolCall::new(name, arguments));
        Ok(ReadCall { call: call.ok_or(Stop::Malformed)?, json: std::mem::take(&mut self.json) })
    }

    fn read_object(&mut self, input: &mut Input, syntax: &Syntax) -> Result<ReadCall, Stop> {
        if let State::Header = self.state {
            if input.peek()? != '{' {
                return Err(Stop::Malformed);
            }
            self.state = State::Object(JsonReader::default());
        }
        let State::Object(reader) = &mut self.state else { return Err(Stop::Malformed) };
        reader.read(input, &mut self.json)?;
        // With no tag before it, an object that has only a name is more likely an answer in JSON.
        let needs_arguments = syntax.open.is_empty();
        let call = serde_json::from_str(&self.json).ok().and_then(|object| call_from_object(object, needs_arguments));
        call.map(|call| ReadCall { json: call.arguments.to_string(), call }).ok_or(Stop::Malformed)
    }
}

/// The arguments may be encoded as a string.
fn call_from_object(mut object: Value, needs_arguments: bool) -> Option<ToolCall> {
    let key = ["arguments", "parameters"].into_iter().find(|key| object.get(key).is_some());
    let arguments = match key.map(|key| object[key].take()) {
        None if needs_arguments => return None,
        None | Some(Value::Null) => Map::new().into(),
        Some(Value::String(text)) => serde_json::from_str(&text).ok()?,
        Some(arguments) => arguments,
    };
    ToolCall::new(object["name"].as_str().or(object["tool_name"].as_str())?, arguments)
}
