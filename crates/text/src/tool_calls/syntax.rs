//! The description of how a family of models writes tool calls.

use serde_json::Value;

use super::arguments::Arguments;
use super::pattern::{self, Pattern, Piece};
use crate::lark::{self, Strictness, literal};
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
    /// The id of the conversation's call with this index and name, if the model knows ids of one shape only.
    pub call_id: Option<fn(usize, &str) -> String>,
}

/// One call: a header with the function's name, the arguments and a footer.
#[derive(Clone, Copy)]
pub(crate) struct CallForm {
    pub(super) header: Pattern,
    pub(super) arguments: Arguments,
    pub(super) footer: &'static str,
}

impl Syntax {
    /// All its fixed text, in which to look for special tokens.
    pub fn fixed_text(&self) -> String {
        let block = [self.open, self.other_open.unwrap_or_default(), self.lead, self.close].map(str::to_owned);
        let of_form = |form: &CallForm| pattern::write(form.header, " ") + &form.arguments.fixed_text() + form.footer;
        block.into_iter().chain(self.forms.iter().map(of_form)).collect::<Vec<_>>().join(" ")
    }

    /// The calls as the model would write them.
    pub fn write(&self, calls: &[ToolCall]) -> String {
        let CallForm { header, arguments, footer } = self.forms[0];
        let write_call =
            |call: &ToolCall| pattern::write(header, &call.name) + &arguments.write(&call.arguments) + footer;
        let Self { open, lead, close, .. } = self;
        let between = match self.separator {
            Some(separator) => separator.to_owned(),
            None => format!("{close}{}{open}{lead}", self.between_blocks.unwrap_or_default()),
        };
        format!("{open}{lead}{}{close}", calls.iter().map(write_call).collect::<Vec<_>>().join(&between))
    }

    /// The text before the arguments of a call, within its block.
    pub fn header(&self, name: &str) -> String {
        pattern::write(self.forms[0].header, name)
    }

    /// The texts at which a call within a block may start.
    pub fn call_starts(&self, tools: &[Value]) -> Vec<String> {
        let mut starts = Vec::new();
        for form in self.forms {
            match form.header {
                [Piece::Name, ..] => starts.extend(tools.iter().map(|tool| super::schema::name(tool).to_owned())),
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
            let (rule, header) = (format!("call{index}"), literal(&self.header(super::schema::name(tool))));
            rules += &format!("{rule}: {header} {rule}_rest\n");
            rules += &self.forms[0].rest_rule(&format!("{rule}_rest"), tool, Strictness::Strict);
            names.push(rule);
        }
        let further = |between: Option<&str>, item: &str| match between.filter(|_| parallel) {
            Some(between) => format!("({} {item})*", literal(between)),
            None => String::new(),
        };
        let [open, lead, close] = [self.open, self.lead, self.close].map(literal);
        format!(
            "calls: {} block {}\nblock: {lead} call {} {close}\ncall: {}\n{rules}{}",
            if is_opened { "" } else { &open },
            further(self.between_blocks.filter(|_| self.separator.is_none()), &format!("{open} block")),
            further(self.separator, "call"),
            names.join(" | "),
            lark::COMMON_TERMINALS,
        )
    }
}

impl CallForm {
    /// Defines `rule`: what follows the header in a call of `tool`.
    pub(super) fn rest_rule(&self, rule: &str, tool: &Value, strictness: Strictness) -> String {
        self.arguments.rule(rule, &super::schema::parameters(tool), self.footer, strictness)
    }
}
