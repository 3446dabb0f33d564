//! The marks with which a model sets its thinking and its tool calls apart, as its template shows them.

/// How a model writes a tool call.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum CallForm {
    /// `<tool_call>{"name": "f", "arguments": {..}}</tool_call>`
    Hermes,
    /// `<tool_call><function=f><parameter=x>..</parameter></function></tool_call>`
    Xml,
    /// `{"name": "f", "parameters": {..}}` as the whole reply.
    Llama3,
    /// gpt-oss: a message on the commentary channel, addressed `to=functions.f`.
    Harmony,
}

pub(crate) const CALL_OPEN: &str = "<tool_call>";
pub(crate) const CALL_CLOSE: &str = "</tool_call>";

#[derive(Clone, Copy, Debug)]
pub(crate) struct Dialect {
    pub calls: CallForm,
    /// Whether the template itself writes tools and calls in that form. If not, they are put into the messages.
    pub native_tools: bool,
    /// Whether the template shows any sign of thinking.
    pub thinks: bool,
    /// What opens and closes a thought.
    pub thought: (&'static str, &'static str),
}

impl Dialect {
    pub fn of(template: &str) -> Self {
        let has = |marks: &[&str]| marks.iter().all(|mark| template.contains(mark));
        let native = if has(&["<|channel|>", "<|message|>", "<|call|>"]) {
            Some(CallForm::Harmony)
        } else if has(&[CALL_OPEN, "<function=", "<parameter="]) {
            Some(CallForm::Xml)
        } else if has(&[CALL_OPEN, "tools"]) && !has(&["<arg_key>"]) {
            Some(CallForm::Hermes)
        } else {
            has(&["<|start_header_id|>", "ipython"]).then_some(CallForm::Llama3)
        };
        let thoughts = [("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")];
        let thought = thoughts.into_iter().find(|&(_, close)| has(&[close])).unwrap_or(("<think>", "</think>"));
        let thinks = has(&[thought.1]) || native == Some(CallForm::Harmony);
        Self { calls: native.unwrap_or(CallForm::Hermes), native_tools: native.is_some(), thinks, thought }
    }
}
