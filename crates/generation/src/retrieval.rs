//! What a model for search takes and gives: token ids for a text or a pair, as sentence-transformers makes them, and
//! the meaning of the engine's vectors.

use std::collections::BTreeMap;
use std::sync::Arc;

use packwise_arch::Description;
use packwise_gguf::{Gguf, KeyError};
use packwise_text::Tokenizer;

const PROMPTS: &str = "sentence_transformers.prompts.";
/// A text of up to this many bytes is always tokenized whole.
const FIRST_PART_BYTES: usize = 1 << 16;
/// A cut in a text changes no token that is further from it than this.
const TOKENS_NEAR_A_CUT: usize = 128;

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum RetrievalError {
    #[error(transparent)]
    Key(#[from] KeyError),
    #[error("this classifier has the labels {0}, and a reranker needs one label, or yes and no")]
    Labels(String),
    /// For a very long text, `tokens` is an estimate.
    #[error("the text has {tokens} tokens, and the model takes at most {limit}")]
    TooLong { tokens: usize, limit: usize },
    #[error("the text is empty")]
    Empty,
    #[error("the model has no prompt named {name:?}; it has {known}")]
    UnknownPrompt { name: String, known: String },
    #[error("the token ids are not from this model's tokenizer, since {0}")]
    ForeignIds(String),
}

type Result<T> = std::result::Result<T, RetrievalError>;

/// What a model was made for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelKind {
    /// A language model. It can give embeddings too.
    Generator,
    Embedder,
    Reranker,
}

impl ModelKind {
    pub fn of(description: &Description) -> Self {
        let blueprint = description.blueprint();
        match blueprint.pooling {
            None => Self::Generator,
            Some(_) if blueprint.pooled_head.labels.is_empty() => Self::Embedder,
            Some(_) => Self::Reranker,
        }
    }
}

/// How a caller wants its texts tokenized.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct InputOptions<'a> {
    /// `None` is the model's default prompt, if it has one.
    pub prompt_name: Option<&'a str>,
    /// Whether an input that is too long is cut, instead of refused.
    pub truncate: bool,
    /// Without `truncate`, an input of up to this many tokens is cut all the same.
    pub truncates_up_to: usize,
    /// A lower limit than the model's.
    pub max_length: Option<usize>,
    /// Adds no BOS or EOS to a text, and expects none in token ids.
    pub is_bare: bool,
}

/// One input of `Scheduler::submit_embedding`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RetrievalInput {
    pub tokens: Vec<u32>,
    /// How many of the first tokens pooling leaves out: the prompt's, if the model says so.
    pub unpooled: usize,
    pub is_truncated: bool,
}

/// A model's settings for embedding or reranking.
pub struct Retrieval {
    tokenizer: Arc<Tokenizer>,
    vocabulary: usize,
    dimensions: usize,
    max_length: usize,
    truncates_left: bool,
    prompts: BTreeMap<String, String>,
    default_prompt_name: Option<String>,
    pools_prompt: bool,
    takes_sigmoid: bool,
    /// A reranker's text around `{query}` and `{document}`.
    template: Option<String>,
    /// The token at which the second text of a pair begins to have another token type.
    separator: Option<u32>,
}

/// The part of a text that an input can hold, and its ids.
struct Part<'a> {
    text: &'a str,
    ids: Vec<u32>,
    /// About how many tokens the rest of the text has.
    left_out: usize,
}

impl Retrieval {
    /// `description` and `tokenizer` are the file's.
    pub fn new(file: &Gguf, description: &Description, tokenizer: Arc<Tokenizer>) -> Result<Self> {
        let (metadata, blueprint) = (file.metadata(), description.blueprint());
        let key = |name: &str| format!("sentence_transformers.{name}");
        let head = &blueprint.pooled_head;
        if head.labels.len() > 1 && head.labels != ["yes", "no"] {
            return Err(RetrievalError::Labels(head.labels.join(", ")));
        }
        let names = metadata.iter().filter_map(|(key, _)| Some((key, key.strip_prefix(PROMPTS)?)));
        let prompts = names.map(|(key, name)| Ok((name.to_owned(), metadata.require::<&str>(key)?.to_owned())));
        let text = |key: &str| metadata.optional::<&str>(key).map(|text| text.map(str::to_owned));
        let width = head.layers.last().map_or(blueprint.hidden, |dense| dense.linear.outputs);
        // A language model may be run past its context.
        let context = if blueprint.pooling.is_some() { blueprint.context } else { usize::MAX };
        let retrieval = Self {
            tokenizer,
            vocabulary: blueprint.vocabulary,
            dimensions: head.truncation.map_or(width, |truncation| truncation.width),
            max_length: metadata.optional(&key("max_seq_length"))?.unwrap_or(context).min(context),
            truncates_left: metadata.optional(&key("truncate_left"))?.unwrap_or(false),
            prompts: prompts.collect::<Result<_>>()?,
            default_prompt_name: text(&key("default_prompt_name"))?,
            pools_prompt: metadata.optional(&key("include_prompt"))?.unwrap_or(true),
            takes_sigmoid: metadata.optional(&key("sigmoid"))?.unwrap_or(true),
            template: text("tokenizer.chat_template.rerank")?,
            separator: head.separator,
        };
        retrieval.prompt(None)?;
        Ok(retrieval)
    }

    /// The same for a model that is loaded with this context.
    pub fn limited_to(self, context: usize) -> Self {
        Self { max_length: self.max_length.min(context), ..self }
    }

    /// The most tokens in one input.
    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// The length of an embedding.
    pub fn dimensions(&self) -> usize {
        self.dimensions
    }

    /// A text to embed, after its prompt.
    pub fn text(&self, text: &str, options: InputOptions) -> Result<RetrievalInput> {
        let prompt = self.prompt(options.prompt_name)?;
        let [before, _, after] = if options.is_bare { Default::default() } else { self.tokenizer.added_tokens() };
        let prompted = [prompt, text].concat();
        let part = self.part(&prompted, self.truncates_left);
        let room = self.room(part.len(), before.len() + after.len(), options)?;
        let tokens = [&before, self.cut(&part.ids, room), &after].concat();
        let pools_all = self.pools_prompt || prompt.is_empty();
        let unpooled = if pools_all { 0 } else { before.len() + self.tokenizer.encode_bare(prompt).len() };
        RetrievalInput::new(tokens, unpooled, room < part.len())
    }

    /// Token ids to embed, which must be a whole input: no prompt, BOS or EOS is added.
    pub fn ids(&self, ids: &[u32], options: InputOptions) -> Result<RetrievalInput> {
        let foreign = |reason: String| Err(RetrievalError::ForeignIds(reason));
        if ids.is_empty() {
            return Err(RetrievalError::Empty);
        }
        if let Some(id) = ids.iter().find(|&&id| id as usize >= self.vocabulary) {
            return foreign(format!("they include the token id {id}, and the vocabulary has {}", self.vocabulary));
        }
        let [before, _, after] = if options.is_bare { Default::default() } else { self.tokenizer.added_tokens() };
        let Some(ids) = ids.strip_prefix(&before[..]) else {
            return foreign(format!("they do not begin with {before:?}"));
        };
        let Some(ids) = ids.strip_suffix(&after[..]) else { return foreign(format!("they do not end with {after:?}")) };
        let added = before.len() + after.len();
        let room = self.room(ids.len(), added, options)?;
        let kept = self.cut(ids, room);
        if added == 0 && !options.is_bare && !self.could_encode_to(&ids[..room]) {
            return foreign("it gives other ids for the text that they spell".into());
        }
        RetrievalInput::new([&before, kept, &after].concat(), 0, room < ids.len())
    }

    /// A query and a document for a reranker. Truncation shortens the longer of them first, or within a template the
    /// document.
    pub fn pair(&self, query: &str, document: &str, options: InputOptions) -> Result<RetrievalInput> {
        let prompt = self.prompt(options.prompt_name)?;
        match &self.template {
            // The default prompt is part of the template.
            Some(template) => self.templated_pair(template, query, document, options),
            None => self.joined_pair(&[prompt, query].concat(), document, options),
        }
    }

    /// Whether [`pair`](Self::pair) can put a named prompt before the query.
    pub fn prompts_queries(&self) -> bool {
        self.template.is_none()
    }

    /// A pair's relevance, from the logits that the engine gives for it. `is_raw` leaves out any sigmoid.
    pub fn score(&self, logits: &[f32], is_raw: bool) -> f32 {
        // A second label is "no".
        let logit = logits[0] - logits.get(1).unwrap_or(&0.0);
        if self.takes_sigmoid && !is_raw { (1.0 + (-logit).exp()).recip() } else { logit }
    }

    fn joined_pair(&self, query: &str, document: &str, options: InputOptions) -> Result<RetrievalInput> {
        let [before, between, after] = self.tokenizer.added_tokens();
        let [mut query, document] = [query, document].map(|text| self.part(text, self.truncates_left));
        // The engine would take a separator within the query for its end.
        if self.separator.is_some_and(|separator| query.ids.contains(&separator)) {
            query.ids = self.tokenizer.encode_template("{query}", &[("query", query.text)]);
        }
        let length = query.len() + document.len();
        let room = self.room(length, before.len() + between.len() + after.len(), options)?;
        let shorter = query.len().min(document.len()).min(room / 2);
        let query_room = if query.len() > document.len() { room - shorter } else { shorter };
        let (query, document) = (self.cut(&query.ids, query_room), self.cut(&document.ids, room - query_room));
        RetrievalInput::new([&before, query, &between, document, &after].concat(), 0, room < length)
    }

    fn templated_pair(
        &self,
        template: &str,
        query: &str,
        document: &str,
        options: InputOptions,
    ) -> Result<RetrievalInput> {
        let [query, document] = [query, document].map(|text| self.part(text, false));
        let fill =
            |document| self.tokenizer.encode_template(template, &[("query", query.text), ("document", document)]);
        let mut ids = fill(document.text);
        // The model answers at the end of the template, so that stays.
        let ending =
            ["{query}", "{document}"].iter().fold(template, |rest, field| rest.rsplit(field).next().unwrap_or(rest));
        let ending = self.tokenizer.encode_bare(ending);
        let length = ids.len().saturating_sub(ending.len()) + query.left_out + document.left_out;
        // A cut that left none of the document would give all documents one score.
        let truncate = options.truncate && fill("").len() < self.limit(options);
        let room = self.room(length, ending.len(), InputOptions { truncate, ..options })?;
        if room < length {
            ids.truncate(room);
            ids.extend(ending);
        }
        RetrievalInput::new(ids, 0, room < length)
    }

    /// Tokenizes only as much of a text's start, or its end, as is sure to fill an input.
    fn part<'a>(&self, text: &'a str, from_end: bool) -> Part<'a> {
        let mut bytes = FIRST_PART_BYTES;
        loop {
            let part = if from_end {
                &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
            } else {
                &text[..text.floor_char_boundary(bytes)]
            };
            let ids = self.tokenizer.encode_bare(part);
            if part.len() == text.len() || ids.len().saturating_sub(TOKENS_NEAR_A_CUT) > self.max_length {
                let left_out =
                    ((text.len() - part.len()) as f64 / part.len().max(1) as f64 * ids.len() as f64) as usize;
                return Part { text: part, ids, left_out };
            }
            bytes *= 4;
        }
    }

    /// Whether these ids come back when their text is tokenized. Control tokens have no text, so ids with one pass.
    fn could_encode_to(&self, ids: &[u32]) -> bool {
        // A list may have been cut within a character, which has up to four tokens.
        let comes_back = |end: usize| self.tokenizer.encode_bare(&self.tokenizer.decode(&ids[..end])) == ids[..end];
        let ends_in_a_character = self.tokenizer.decode(ids).ends_with(char::REPLACEMENT_CHARACTER);
        let shortest = if ends_in_a_character { ids.len().saturating_sub(3) } else { ids.len() };
        ids.iter().any(|&id| self.tokenizer.is_control(id)) || (shortest..=ids.len()).any(comes_back)
    }

    fn limit(&self, options: InputOptions) -> usize {
        options.max_length.unwrap_or(usize::MAX).min(self.max_length)
    }

    /// How many of `length` tokens stay, beside `added` others.
    fn room(&self, length: usize, added: usize, options: InputOptions) -> Result<usize> {
        let limit = self.limit(options);
        let may_cut = options.truncate || length + added <= options.truncates_up_to;
        match limit.checked_sub(added) {
            Some(room) if length <= room || (may_cut && room > 0) => Ok(room.min(length)),
            _ => Err(RetrievalError::TooLong { tokens: length + added, limit }),
        }
    }

    fn cut<'a>(&self, ids: &'a [u32], length: usize) -> &'a [u32] {
        if self.truncates_left { &ids[ids.len() - length..] } else { &ids[..length] }
    }

    fn prompt(&self, name: Option<&str>) -> Result<&str> {
        let Some(name) = name.or(self.default_prompt_name.as_deref()) else { return Ok("") };
        self.prompts.get(name).map(String::as_str).ok_or_else(|| {
            let known: Vec<_> = self.prompts.keys().map(|name| format!("{name:?}")).collect();
            let known = if known.is_empty() { "none".into() } else { known.join(", ") };
            RetrievalError::UnknownPrompt { name: name.into(), known }
        })
    }
}

impl Part<'_> {
    /// The tokens of the whole text.
    fn len(&self) -> usize {
        self.ids.len() + self.left_out
    }
}

impl RetrievalInput {
    fn new(tokens: Vec<u32>, unpooled: usize, is_truncated: bool) -> Result<Self> {
        if unpooled < tokens.len() { Ok(Self { tokens, unpooled, is_truncated }) } else { Err(RetrievalError::Empty) }
    }
}
