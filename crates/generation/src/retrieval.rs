//! What a model for search takes and gives: token ids for a text or a pair, as sentence-transformers makes them, and
//! the meaning of the engine's vectors.

use std::collections::BTreeMap;
use std::sync::Arc;

use packwise_arch::Description;
use packwise_gguf::{Gguf, KeyError};
use packwise_text::Tokenizer;

const PROMPTS: &str = "sentence_transformers.prompts.";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RetrievalError {
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("this classifier has the labels {0}, and a reranker needs one label, or yes and no")]
    Labels(String),
    #[error("the text has {tokens} tokens, and the model takes at most {limit}")]
    TooLong { tokens: usize, limit: usize },
    #[error("the text has no tokens")]
    Empty,
    #[error("the model has no prompt named {name:?}; it has {known}")]
    UnknownPrompt { name: String, known: String },
}

type Result<T> = std::result::Result<T, RetrievalError>;

/// One input of `Model::embed_prompted`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RetrievalInput {
    pub tokens: Vec<u32>,
    /// How many of the first tokens pooling leaves out: the prompt's, if the model says so.
    pub unpooled: usize,
}

/// A model's settings for embedding or reranking.
#[derive(Clone)]
pub struct Retrieval {
    tokenizer: Arc<Tokenizer>,
    is_embedder: bool,
    /// Only for a reranker.
    score: Option<Score>,
    max_length: usize,
    truncates_left: bool,
    prompts: BTreeMap<String, String>,
    default_prompt_name: Option<String>,
    pools_prompt: bool,
    normalizes: bool,
    /// A reranker's text around `{query}` and `{document}`.
    template: Option<String>,
    /// The token at which the second text of a pair begins to have another token type.
    separator: Option<u32>,
}

#[derive(Clone, Copy)]
struct Score {
    /// Whether the logit of a second label, "no", is subtracted.
    is_difference: bool,
    is_sigmoid: bool,
}

impl Retrieval {
    /// `description` and `tokenizer` are the file's.
    pub fn new(file: &Gguf, description: &Description, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let (metadata, blueprint) = (file.metadata(), description.blueprint());
        let key = |name: &str| format!("sentence_transformers.{name}");
        let head = &blueprint.pooled_head;
        let is_sigmoid = metadata.optional(&key("sigmoid"))?.unwrap_or(true);
        let score = match &head.labels[..] {
            [] => None,
            [_] => Some(Score { is_difference: false, is_sigmoid }),
            [yes, no] if yes == "yes" && no == "no" => Some(Score { is_difference: true, is_sigmoid }),
            labels => return Err(RetrievalError::Labels(labels.join(", "))),
        };
        let names = metadata.iter().filter_map(|(key, _)| Some((key, key.strip_prefix(PROMPTS)?)));
        let prompts = names.map(|(key, name)| Ok((name.to_owned(), metadata.require::<&str>(key)?.to_owned())));
        let text = |key: &str| metadata.optional::<&str>(key).map(|text| text.map(str::to_owned));
        let normalizes = metadata.optional(&format!("{}.normalize_embeddings", description.architecture()))?;
        let retrieval = Self {
            is_embedder: score.is_none() && blueprint.pooling.is_some(),
            score,
            max_length: metadata.optional(&key("max_seq_length"))?.unwrap_or(usize::MAX).min(blueprint.context),
            truncates_left: metadata.optional(&key("truncate_left"))?.unwrap_or(false),
            prompts: prompts.collect::<Result<_>>()?,
            default_prompt_name: text(&key("default_prompt_name"))?,
            pools_prompt: metadata.optional(&key("include_prompt"))?.unwrap_or(true),
            // The engine has normalized a truncated embedding already, before it cut it.
            normalizes: normalizes.unwrap_or(true) && !head.truncation.is_some_and(|cut| cut.normalizes_first),
            template: text("tokenizer.chat_template.rerank")?,
            separator: head.separator,
            tokenizer,
        };
        retrieval.prompt(None)?;
        Ok(retrieval)
    }

    /// The same for a model that is loaded with this context.
    pub fn limited_to(self, context: usize) -> Self {
        Self { max_length: self.max_length.min(context), ..self }
    }

    /// Whether the model was made for embeddings. A chat model is not, though it can give them.
    pub fn is_embedder(&self) -> bool {
        self.is_embedder
    }

    pub fn is_reranker(&self) -> bool {
        self.score.is_some()
    }

    /// The most tokens in one input.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Whether the engine's embeddings are still to be scaled to unit length.
    pub fn normalizes(&self) -> bool {
        self.normalizes
    }

    /// Each prompt's name and text.
    pub fn prompts(&self) -> impl Iterator<Item = (&str, &str)> {
        self.prompts.iter().map(|(name, text)| (name.as_str(), text.as_str()))
    }

    pub fn default_prompt_name(&self) -> Option<&str> {
        self.default_prompt_name.as_deref()
    }

    /// A text to embed, after the named prompt or else the default one.
    pub fn text(&self, text: &str, prompt_name: Option<&str>, truncate: bool) -> Result<RetrievalInput> {
        let (prompt, [before, _, after]) = (self.prompt(prompt_name)?, self.tokenizer.added_tokens());
        let ids = self.tokenizer.encode_bare(&[prompt, text].concat());
        let room = self.room(ids.len(), before.len() + after.len(), truncate)?;
        let tokens = [&before, self.cut(&ids, room), &after].concat();
        let mut unpooled = 0;
        if !self.pools_prompt && !prompt.is_empty() {
            let ids = self.tokenizer.encode(prompt);
            unpooled = ids.len() - usize::from(ids.last().is_some_and(|&id| self.tokenizer.is_control(id)));
        }
        if unpooled < tokens.len() { Ok(RetrievalInput { tokens, unpooled }) } else { Err(RetrievalError::Empty) }
    }

    /// A query and a document for a reranker. Truncation shortens the longer of them first, or within a template the
    /// document.
    pub fn pair(&self, query: &str, document: &str, truncate: bool) -> Result<RetrievalInput> {
        let tokens = match &self.template {
            Some(template) => self.templated_pair(template, query, document, truncate)?,
            None => self.joined_pair(&[self.prompt(None)?, query].concat(), document, truncate)?,
        };
        if tokens.is_empty() { Err(RetrievalError::Empty) } else { Ok(RetrievalInput { tokens, unpooled: 0 }) }
    }

    /// A pair's relevance, from the logits that the engine gives for it.
    pub fn score(&self, logits: &[f32]) -> f32 {
        let Score { is_difference, is_sigmoid } = self.score.expect("only a reranker gives scores");
        let logit = if is_difference { logits[0] - logits[1] } else { logits[0] };
        if is_sigmoid { (1.0 + (-logit).exp()).recip() } else { logit }
    }

    fn joined_pair(&self, query: &str, document: &str, truncate: bool) -> Result<Vec<u32>> {
        let [before, between, after] = self.tokenizer.added_tokens();
        let [mut query_ids, document] = [query, document].map(|text| self.tokenizer.encode_bare(text));
        // The engine would take a separator within the query for its end.
        if self.separator.is_some_and(|separator| query_ids.contains(&separator)) {
            query_ids = self.tokenizer.encode_template("{query}", &[("query", query)]);
        }
        let room = self.room(query_ids.len() + document.len(), before.len() + between.len() + after.len(), truncate)?;
        let shorter = query_ids.len().min(document.len()).min(room / 2);
        let query_room = if query_ids.len() > document.len() { room - shorter } else { shorter };
        Ok([&before, self.cut(&query_ids, query_room), &between, self.cut(&document, room - query_room), &after]
            .concat())
    }

    fn templated_pair(&self, template: &str, query: &str, document: &str, truncate: bool) -> Result<Vec<u32>> {
        let fields = [("query", query), ("document", document)];
        let mut ids = self.tokenizer.encode_template(template, &fields);
        // The model answers at the end of the template, so that stays.
        let ending =
            ["{query}", "{document}"].iter().fold(template, |rest, field| rest.rsplit(field).next().unwrap_or(rest));
        let ending = self.tokenizer.encode_bare(ending);
        let length = ids.len().saturating_sub(ending.len());
        let room = self.room(length, ending.len(), truncate)?;
        if room < length {
            ids.splice(room.., ending);
        }
        Ok(ids)
    }

    /// How many of `length` tokens stay, beside `added` others.
    fn room(&self, length: usize, added: usize, truncate: bool) -> Result<usize> {
        match self.max_length.checked_sub(added) {
            Some(room) if length <= room || (truncate && room > 0) => Ok(room.min(length)),
            _ => Err(RetrievalError::TooLong { tokens: length + added, limit: self.max_length }),
        }
    }

    fn cut<'a>(&self, ids: &'a [u32], length: usize) -> &'a [u32] {
        if self.truncates_left { &ids[ids.len() - length..] } else { &ids[..length] }
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.default_prompt_name()) else { return Ok("") };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known: Vec<_> = self.prompts.keys().map(|name| format!("{name:?}")).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            RetrievalError::UnknownPrompt { name: name.into(), known }
        })
    }
}
