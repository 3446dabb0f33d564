//! The description of how a family of models writes tool calls.

use serde_json::Value;

use super::arguments::{Arguments, Notation};
use super::pattern::{self, Pattern, Piece};
use super::schema;
use crate::lark::{self, SPACE, Strictness, literal, spaced};
use crate::message::ToolCall;

/// A block of calls is `open`, `lead`, the calls with `separator` between them, and `close`. Models may leave out all
/// of these but `open`.
pub(crate) struct Syntax {
    /// Texts that are all in the source of a chat template of this format.
    pub marks: &'static [&'static str],
    pub open: &'static str,
    /// Another tag that models write for `open`.
    pub other_open: Option<&'static str>,
    pub lead: &'static str,
    /// The first is the model's own, and the others are understood as well.
    pub forms: &'static [CallForm],
    /// Whether a call may also be a JSON object with `name` and `arguments` among its keys, in any order.
    pub reads_objects: bool,
    /// `None` if each call has a block of its own.
    pub separator: Option<&'static str>,
    pub close: &'static str,
    /// What comes between two blocks. `None` if a reply has only one.
    pub between_blocks: Option<&'static str>,
    /// The tag that ends a message, if a reply may have several or the tag is not a token that ends generation.
    pub message_end: Option<&'static str>,
    /// The id of the conversation's call with this index and name, if the model knows ids of one shape only.
    pub call_id: Option<fn(usize, &str) -> String>,
}

/// One call: a header with the function's name, the arguments and a footer.
#[derive(Clone, Copy)]
pub(crate) struct CallForm {
    pub(super) header: Pattern,
    pub(super) arguments: Arguments,
    /// What the model may add before the footer.
    pub(super) optional: Pattern,
    pub(super) footer: &'static str,
}

impl Syntax {
    /// All its fixed text, in which to look for special tokens.
    pub fn fixed_text(&self) -> String {
        let optional = [self.other_open, self.between_blocks, self.message_end].map(Option::unwrap_or_default);
        let block = [self.open, self.lead, self.close].into_iter().chain(optional).map(str::to_owned);
        let of_form = |form: &CallForm| pattern::write(form.header, " ") + &form.arguments.fixed_text() + form.footer;
        block.chain(self.forms.iter().map(of_form)).collect::<Vec<_>>().join(" ")
    }

    /// The calls as the model would write them.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let CallForm { header, arguments, footer, .. } = self.forms[0];
        let write_call =
            |call: &ToolCall| pattern::write(header, &call.name) + &arguments.write(&call.arguments) + footer;
        let Self { open, lead, close, .. } = self;
        let between = match self.separator {
            Some(separator) => separator.to_owned(),
            None => format!("{close}{}{open}{lead}", self.between_blocks.unwrap_or_default()),
        };
        format!("{open}{lead}{}{close}", calls.iter().map(write_call).collect::<Vec<_>>().join(&between))
    }

    /// The tags that open a block.
    pub fn open_tags(&self) -> impl Iterator<Item = &'static str> + use<> {
        [Some(self.open.trim()), self.other_open].into_iter().flatten()
    }

    /// The text with which every call of this tool starts, within its block.
    pub fn call_start(&self, name: &str) -> String {
        let fixed = self.forms[0].header.split(|piece| matches!(piece, Piece::Any { .. })).next().unwrap_or_default();
        pattern::write(fixed, name).trim_end().to_owned()
    }

    /// Whether the text of a call's arguments holds the start of a call to one of `tools`. Where strings are not
    /// escaped, that is how a value looks whose end the model has left out.
    pub(super) fn swallows_call(&self, arguments: &str, tools: &[Value]) -> bool {
        let (closing, opening) = match self.forms[0].arguments {
            Arguments::Json | Arguments::Literal(Notation::Gemma) => return false,
            Arguments::Literal(Notation::Python) => (")", "("),
            Arguments::Tagged(_) => ("", ""),
        };
        let new_block = [self.open, self.lead].concat();
        let same_block = self.separator.map(|separator| [closing, separator].concat());
        tools.iter().map(|tool| self.call_start(schema::tool_name(tool)) + opening).any(|start| {
            same_block.iter().chain([&new_block]).any(|before| arguments.contains(&format!("{before}{start}")))
        })
    }

    /// The texts at which to look for the next call in a block, after a malformed one.
    pub fn recovery_points(&self, tools: &[Value]) -> Vec<String> {
        let mut starts = Vec::new();
        for form in self.forms {
            match form.header {
                [Piece::Name, ..] => starts.extend(tools.iter().map(|tool| schema::tool_name(tool).to_owned())),
                header => starts.push(pattern::first_text(header).to_owned()),
            }
        }
        starts.retain(|start| !start.is_empty());
        starts
    }

    /// Defines `calls`: one call of any of these tools, or several if `parallel` is set and the syntax has them.
    /// With `is_opened`, the first block lacks its `open`.
    pub fn calls_rule(&self, tools: &[&Value], parallel: bool, is_opened: bool) -> String {
        let (mut names, mut rules) = (Vec::new(), String::new());
        for (index, tool) in tools.iter().enumerate() {
            let (rule, header) =
                (format!("call{index}"), pattern::terminal(self.forms[0].header, schema::tool_name(tool)));
            rules += &format!("{rule}: HEADER{index} {SPACE} {rule}_rest\nHEADER{index}: {header}\n");
            rules += &self.forms[0].rest_rule(&format!("{rule}_rest"), tool, Strictness::Strict);
            names.push(rule);
        }
        let further =
            |item: Option<String>| item.filter(|_| parallel).map_or_else(String::new, |item| format!("({item})*"));
        let tags: Vec<String> = self.open_tags().filter(|tag| !tag.is_empty()).map(literal).collect();
        let open = match (tags.is_empty(), self.open.is_empty()) {
            (true, _) => String::new(),
            (false, true) => format!("({})?", tags.join(" | ")),
            (false, false) => format!("({})", tags.join(" | ")),
        };
        let close = spaced(self.close);
        let between_blocks = self.between_blocks.filter(|_| self.separator.is_none()).map(spaced);
        format!(
            "calls: {SPACE} {} block {} ({close})? {}\nblock: {} call {}\ncall: {}\n{rules}{}",
            if is_opened { "" } else { &open },
            further(between_blocks.map(|between| format!("{close} {between} {open} block"))),
            self.message_end.map_or_else(String::new, |end| format!("{}?", literal(end))),
            spaced(self.lead),
            further(self.separator.map(|separator| format!("{} call", spaced(separator)))),
            names.join(" | "),
            lark::COMMON_TERMINALS,
        )
    }
}

impl CallForm {
    /// Defines `rule`: what follows the header in a call of `tool`.
    pub(super) fn rest_rule(&self, rule: &str, tool: &Value, strictness: Strictness) -> String {
        self.arguments.rule(rule, &schema::parameters(tool), self, strictness)
    }
}
