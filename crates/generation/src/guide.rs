//! Decides which tokens a reply may take next: by the request's grammar, by the schema of a call that has begun, and
//! by the thinking budget.

use std::collections::VecDeque;
use std::sync::Arc;

use packwise_text::{BegunCall, Delta, Reply, Tokenizer};

use crate::constraint::{Constraint, GrammarCompiler};
use crate::schema_limits::check_schema;

/// What constrains a reply.
#[derive(Clone, Default)]
pub enum Guidance {
    #[default]
    Free,
    /// A grammar for the whole reply, its calls included.
    Grammar(Constraint),
    /// Once a call to a known tool has begun, its arguments are constrained by that tool's schema.
    Calls(Arc<GrammarCompiler>),
}

pub(crate) struct Guide {
    guidance: Guidance,
    /// The call being written, with its constraint under [`Guidance::Calls`].
    call: Option<(BegunCall, Option<Constraint>)>,
    streams_calls: bool,
    /// How many tokens of reasoning are left.
    thinking_budget: Option<usize>,
    /// The tokens that end the reasoning, once the budget is spent.
    forced: VecDeque<u32>,
}

impl Guide {
    pub fn new(guidance: Guidance, streams_calls: bool, thinking_budget: Option<usize>) -> Self {
        Self { guidance, call: None, streams_calls, thinking_budget, forced: VecDeque::new() }
    }

    /// The constraint on the next token.
    pub fn constraint(&mut self) -> Option<&mut Constraint> {
        match &mut self.guidance {
            Guidance::Grammar(constraint) => Some(constraint),
            Guidance::Free | Guidance::Calls(_) => self.call.as_mut()?.1.as_mut(),
        }
    }

    /// Whether no token of the reply can be constrained.
    pub fn is_free(&self) -> bool {
        matches!(self.guidance, Guidance::Free)
    }

    /// Whether the grammar for the whole reply allows no more tokens.
    pub fn is_complete(&self) -> bool {
        matches!(&self.guidance, Guidance::Grammar(constraint) if constraint.is_complete())
    }

    /// The next token, if the thinking budget decides it. Call this once before each token.
    pub fn forced_token(&mut self, reply: &Reply, tokenizer: &Tokenizer) -> Option<u32> {
        if self.forced.is_empty()
            && let Some(budget) = &mut self.thinking_budget
            && let Some(end) = reply.reasoning_end(matches!(self.guidance, Guidance::Free))
        {
            match budget.checked_sub(1) {
                Some(left) => *budget = left,
                None => self.forced = tokenizer.encode_bare(&end).into(),
            }
        }
        self.forced.pop_front()
    }

    /// Call this after each token is parsed. It returns the first deltas of a call that has begun to stream.
    pub fn follow(&mut self, reply: &mut Reply) -> Vec<Delta> {
        let begun = reply.begun_call();
        if begun == self.call.as_ref().map(|&(call, _)| call) {
            return Vec::new();
        }
        self.call = begun.map(|call| (call, self.constrain(reply, call)));
        if begun.is_some() && self.constraint().is_some() { reply.trust_call(self.streams_calls) } else { Vec::new() }
    }

    /// `None` if the schema cannot be enforced, or if the token that began the arguments has broken it already.
    fn constrain(&self, reply: &Reply, call: BegunCall) -> Option<Constraint> {
        let Guidance::Calls(compiler) = &self.guidance else { return None };
        check_schema(&reply.arguments_schema(call)?).ok()?;
        let (grammar, written) = reply.arguments_grammar()?;
        compiler.compile_after(grammar, &written).ok()
    }
}
