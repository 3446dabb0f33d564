//! The tags around a model's reasoning, such as `<think>` and `</think>`.

#[derive(Clone, Copy, Debug)]
pub(crate) struct ReasoningTags {
    pub open: &'static str,
    pub close: &'static str,
    /// What comes between `close` and the answer, as a Lark expression.
    pub separator: &'static str,
    /// Whether the model is known to reason. The tags are parsed either way, but a grammar allows them only if so.
    pub is_expected: bool,
}

impl ReasoningTags {
    /// The tags that a chat template mentions, or else `<think>` and `</think>`.
    pub fn detect(template: &str) -> Self {
        let others = [("<|channel>thought", "<channel|>"), ("[THINK]", "[/THINK]")];
        let mentioned = others.into_iter().find(|(_, close)| template.contains(close));
        let (open, close) = mentioned.unwrap_or(("<think>", "</think>"));
        Self { open, close, separator: r#""\n"? "\n"?"#, is_expected: template.contains(close) }
    }

    /// The special tokens in the tags. `open` may have text after its token, as in `<|channel>thought`.
    pub fn special_tokens(&self) -> [&'static str; 2] {
        [self.open.split_inclusive(['>', ']']).next().unwrap_or(self.open), self.close]
    }
}
