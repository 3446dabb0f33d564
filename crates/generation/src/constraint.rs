//! Constrained decoding, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use packwise_text::{Reply, Tokenizer};

use crate::gbnf::GbnfError;
use crate::schema_limits::SchemaLimit;

/// llguidance's compiler recurses over properties and references. Only the part that it uses takes memory.
const COMPILER_STACK_BYTES: usize = 32 << 20;
/// Each takes a kilobyte or two.
const MAX_LEXER_STATES: usize = 40_000;

#[derive(Clone, Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("this model has no token that ends a reply")]
    NoEndToken,
    #[error("every token that could come next is banned, by tokenizer.ggml.suppress_tokens or ignore_eos")]
    Banned,
    #[error(transparent)]
    Schema(#[from] SchemaLimit),
    #[error(transparent)]
    Gbnf(#[from] GbnfError),
    /// llguidance's own message.
    #[error("{0}")]
    Llguidance(String),
}

impl GrammarError {
    /// Keeps only the first line. The rest quotes the grammar, which the user has never seen.
    fn llguidance(error: impl ToString) -> Self {
        Self::Llguidance(error.to_string().lines().next().unwrap_or_default().chars().take(400).collect())
    }
}

/// Compiles grammars for one model. Making one builds a trie of the whole vocabulary, so keep it.
pub struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    /// `vocab_size` is the number of logits. `reply` tells which control tokens appear in a reply's text.
    pub fn new(tokenizer: &Tokenizer, vocab_size: usize, reply: &Reply) -> Result<Self, GrammarError> {
        let end_ids: Vec<u32> = tokenizer.end_ids().iter().copied().filter(|&id| (id as usize) < vocab_size).collect();
        let &eos = end_ids.first().ok_or(GrammarError::NoEndToken)?;
        // Grammars match the reply's text. Tokens that add no text are marked as special, so that they match nothing.
        let token_bytes = |id: u32| {
            let mut bytes = tokenizer.bytes(id);
            if end_ids.contains(&id) || !reply.shows(tokenizer, id) {
                bytes.insert(0, TokTrie::SPECIAL_TOKEN_MARKER);
            }
            bytes
        };
        let tokens: Vec<Vec<u8>> = (0..vocab_size as u32).map(token_bytes).collect();
        let trie = TokTrie::from(&TokRxInfo::new(tokens.len() as u32, eos), &tokens).with_eos_tokens(&end_ids);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(GrammarError::llguidance)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        limits.max_lexer_states = MAX_LEXER_STATES;
        Ok(Self(factory))
    }

    /// Any schema in the grammar must have passed [`check_schema`](crate::check_schema).
    pub fn compile(&self, lark: String) -> Result<Constraint, GrammarError> {
        self.compile_after(lark, &[])
    }

    /// As [`compile`](Self::compile), for a text that has begun with `written`.
    pub(crate) fn compile_after(&self, lark: String, written: &[u8]) -> Result<Constraint, GrammarError> {
        let compile = || {
            let mut matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
            matcher.consume_tokens(&self.0.tok_env().tok_trie().greedy_tokenize(written))?;
            // Some grammars fail only when they are first used.
            matcher.compute_mask_or_eos().map(|_| Constraint(Box::new(matcher)))
        };
        std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            let compiled = thread.map_err(GrammarError::llguidance)?.join();
            compiled.map_err(|_| GrammarError::llguidance("its compiler failed"))?.map_err(GrammarError::llguidance)
        })
    }
}

/// One sequence's position in a grammar.
pub struct Constraint(Box<Matcher>);

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self(Box::new(self.0.deep_clone()))
    }
}

impl Constraint {
    /// The logits, with minus infinity for every token that the grammar does not allow next.
    pub(crate) fn mask(&mut self, logits: &[f32]) -> Result<Vec<f32>, GrammarError> {
        let mask = self.0.compute_mask_or_eos().map_err(GrammarError::llguidance)?;
        let masked = |(id, &logit)| if mask.is_allowed(id) { logit } else { f32::NEG_INFINITY };
        Ok((0..).zip(logits).map(masked).collect())
    }

    pub(crate) fn accept(&mut self, token: u32) -> Result<(), GrammarError> {
        self.0.consume_token(token).map_err(GrammarError::llguidance)
    }

    /// Whether the grammar allows no more tokens.
    pub(crate) fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}
