//! Holds a reply to a grammar, with llguidance.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use packwise_text::Reply;

use crate::catalog::LoadedModel;
use crate::error::ApiError;

/// A model's vocabulary, arranged for matching. It is built on first use.
pub(crate) struct GrammarCompiler(ParserFactory);

impl GrammarCompiler {
    fn new(model: &LoadedModel, reply: &Reply) -> Result<Self, String> {
        let tokenizer = &model.tokenizer;
        let ends: Vec<u32> =
            tokenizer.end_ids().iter().copied().filter(|&id| (id as usize) < model.vocabulary).collect();
        let &end = ends.first().ok_or("this model has no token that ends a reply")?;
        // Grammars are about the text that the reply will show. Tokens that add none can match nothing.
        let spell = |id: u32| match tokenizer.bytes(id) {
            bytes if ends.contains(&id) || !reply.shows(tokenizer, id) => {
                [&[TokTrie::SPECIAL_TOKEN_MARKER], &bytes[..]].concat()
            }
            bytes => bytes,
        };
        let words: Vec<Vec<u8>> = (0..model.vocabulary as u32).map(spell).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(&ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(|error| error.to_string())?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }
}

pub(crate) struct Constraint(Matcher);

impl Clone for Constraint {
    fn clone(&self) -> Self {
        Self(self.0.deep_clone())
    }
}

impl Constraint {
    /// `parameter` is the request's field that the grammar comes from.
    pub fn new(model: &LoadedModel, reply: &Reply, grammar: String, parameter: &str) -> Result<Self, ApiError> {
        let refusal = |problem: &str| {
            // After its first line, llguidance quotes the grammar, which the client has never seen.
            let problem = problem.lines().next().unwrap_or_default();
            ApiError::invalid(parameter, format!("{parameter} cannot be enforced: {problem}"))
        };
        let constraints = model.constraints.get_or_init(|| GrammarCompiler::new(model, reply));
        let GrammarCompiler(factory) = constraints.as_ref().map_err(|problem| refusal(problem))?;
        let matcher = Matcher::new(factory.create_parser(TopLevelGrammar::from_lark(grammar)));
        matcher.get_error().map_or(Ok(Self(matcher)), |problem| Err(refusal(&problem)))
    }

    /// The logits, with minus infinity for every token that the grammar rules out next.
    pub fn allowed(&mut self, logits: &[f32]) -> Result<Vec<f32>, ApiError> {
        let mask = self.0.compute_mask_or_eos().map_err(failure)?;
        let keep = |(id, &logit)| if mask.is_allowed(id) { logit } else { f32::NEG_INFINITY };
        Ok((0..).zip(logits).map(keep).collect())
    }

    pub fn accept(&mut self, token: u32) -> Result<(), ApiError> {
        self.0.consume_token(token).map_err(failure)
    }

    /// Whether nothing more may follow.
    pub fn is_complete(&self) -> bool {
        self.0.is_stopped()
    }
}

fn failure(error: impl std::fmt::Display) -> ApiError {
    ApiError::internal(format!("the schema could not be followed: {error}"))
}
