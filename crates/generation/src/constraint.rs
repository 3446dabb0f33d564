//! Constrained decoding, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use packwise_text::{Reply, Tokenizer};

#[derive(Clone, Debug, thiserror::Error)]
pub enum GrammarError {
    #[error("this model has no token that ends a reply")]
    NoEndToken,
    #[error("every token that could come next is banned, by tokenizer.ggml.suppress_tokens or ignore_eos")]
    Banned,
    /// llguidance's own message.
    #[error("{0}")]
    Llguidance(String),
}

impl GrammarError {
    /// Keeps only the first line. The rest quotes the grammar, which the user has never seen.
    fn llguidance(error: impl ToString) -> Self {
        Self::Llguidance(error.to_string().lines().next().unwrap_or_default().to_owned())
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
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn compile(&self, lark: String) -> Result<Constraint, GrammarError> {
        let matcher = Matcher::new(self.0.create_parser(TopLevelGrammar::from_lark(lark)));
        match matcher.get_error() {
            Some(error) => Err(GrammarError::llguidance(error)),
            None => Ok(Constraint(matcher)),
        }
    }
}

/// One sequence's position in a grammar.
pub struct Constraint(Matcher);

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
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
