//! Text to token ids and back, with the vocabulary that a GGUF file carries.

mod bpe;
pub(crate) mod byte_encoding;
mod character_map;
mod detokenizer;
pub(crate) mod end_tokens;
pub(crate) mod export;
mod load;
mod merge;
pub(crate) mod ollama;
mod pairs;
pub(crate) mod patterns;
pub(crate) mod pretokenizers;
mod splitter;
mod string_index;
mod unigram;
mod wordpiece;

use std::borrow::Cow;

use aho_corasick::AhoCorasick;
use unicode_normalization::{IsNormalized, UnicodeNormalization, is_nfc_quick};

use crate::Error;
use bpe::Bpe;
use byte_encoding::METASPACE;
pub(crate) use detokenizer::Detokenizer;
use merge::Merger;
use pretokenizers::Alphabet;
use string_index::StringIndex;
use unigram::Unigram;
use wordpiece::WordPiece;

/// A token's type, numbered as in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum TokenType {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl TokenType {
    pub(crate) fn from_number(number: i64) -> Self {
        let token_types = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Byte];
        token_types.into_iter().find(|&token_type| token_type as i64 == number).unwrap_or(Self::Unused)
    }

    /// Special tokens are matched in the raw text, before pre-tokenization.
    pub(crate) fn is_special(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }
}

enum Algorithm {
    Bpe(Bpe),
    /// The pair that forms the token with the highest score, which is the lowest rank, is merged first.
    SentencePiece {
        ranks: Vec<u32>,
        space_prefix: bool,
    },
    Unigram(Unigram),
    WordPiece(WordPiece),
}

impl Algorithm {
    fn alphabet(&self) -> Alphabet {
        match self {
            Self::Bpe(bpe) => bpe.pretokenizer.alphabet,
            Self::SentencePiece { .. } | Self::Unigram(_) | Self::WordPiece(_) => Alphabet::Metaspace,
        }
    }
}

/// What is done to the text between special tokens before any algorithm sees it.
#[derive(Clone, Copy)]
struct Normalizer {
    nfc: bool,
    lowercase: bool,
}

impl Normalizer {
    fn apply(self, text: &str) -> Cow<'_, str> {
        let composes = self.nfc && is_nfc_quick(text.chars()) != IsNormalized::Yes;
        let text = if composes { Cow::Owned(text.nfc().collect()) } else { Cow::Borrowed(text) };
        if self.lowercase { text.chars().flat_map(char::to_lowercase).collect() } else { text }
    }
}

struct SpecialToken {
    id: u32,
    /// Whether it absorbs the whitespace before it.
    lstrip: bool,
    /// Whether it absorbs the whitespace after it.
    rstrip: bool,
}

/// Inserted into the text of a control token so that it no longer matches. Both are Unicode noncharacters.
const ESCAPE: &str = "\u{FDD0}\u{FDD1}";

/// The size of the pieces in which [`Tokenizer::check_length`] counts.
const LENGTH_CHECK_BYTES: usize = 1 << 16;
/// Cutting a text in two adds no more tokens than this.
const MAX_TOKENS_FROM_A_CUT: usize = 128;

/// A model's tokenizer.
pub struct Tokenizer {
    tokens: StringIndex,
    token_types: Vec<TokenType>,
    normalizer: Normalizer,
    algorithm: Algorithm,
    specials: Vec<SpecialToken>,
    special_matcher: AhoCorasick,
    bos: Option<u32>,
    eos: Option<u32>,
    unknown: Option<u32>,
    /// What `encode` puts before and after the text.
    added_bos: Option<u32>,
    added_eos: Option<u32>,
    /// What follows the EOS between the texts of a pair.
    second_separator: Option<u32>,
    end_ids: Vec<u32>,
    suppressed_ids: Vec<u32>,
    warning: Option<&'static str>,
}

impl Tokenizer {
    /// The ids of a whole text. Special tokens in it are parsed, and BOS and EOS are added as the file says.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.added_bos.into_iter().chain(self.encode_bare(text)).chain(self.added_eos).collect()
    }

    /// As [`encode`](Self::encode), without adding BOS or EOS: transformers' `add_special_tokens=False`.
    pub fn encode_bare(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, |fragment| fragment.into())
    }

    /// As [`encode`](Self::encode), but control tokens in the text are encoded as ordinary text.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        self.added_bos
            .into_iter()
            .chain(self.encode_escaped(&self.escape_control_tokens(text)))
            .chain(self.added_eos)
            .collect()
    }

    /// Fails if a long text is certain to have more than `limit` tokens, in a time that depends on the limit and not
    /// on the text. A text that passes may still have more.
    pub fn check_length(&self, text: &str, limit: usize) -> Result<(), Error> {
        let (mut done, mut tokens, mut cuts) = (0, 0, 0);
        while text.len() > limit && text.len() - done > LENGTH_CHECK_BYTES {
            let end = text.floor_char_boundary(done + LENGTH_CHECK_BYTES);
            tokens += self.encode_escaped(&text[done..end]).len();
            (done, cuts) = (end, cuts + 1);
            if tokens.saturating_sub(cuts * MAX_TOKENS_FROM_A_CUT) > limit {
                return Err(Error::TooLong { tokens: (tokens as f64 * text.len() as f64 / done as f64) as usize });
            }
        }
        Ok(())
    }

    /// The control tokens that occur in a text.
    pub(crate) fn control_ids_in(&self, text: &str) -> Vec<u32> {
        let ids = self.special_matcher.find_iter(text).map(|found| self.specials[found.pattern()].id);
        ids.filter(|&id| self.is_control(id)).collect()
    }

    /// The ids of a rendered conversation, which begin with one BOS whether or not the template wrote it.
    pub(crate) fn encode_conversation(&self, text: &str) -> Vec<u32> {
        let mut ids = self.encode_escaped(text);
        if let Some(bos) = self.added_bos.filter(|bos| ids.first() != Some(bos)) {
            ids.insert(0, bos);
        }
        ids
    }

    /// Escapes the control tokens in `text`, so that `encode_conversation` encodes them as ordinary text.
    pub(crate) fn escape_control_tokens(&self, text: &str) -> String {
        let (mut escaped, mut done) = (String::new(), 0);
        for found in self.special_matcher.find_iter(text) {
            if self.is_control(self.specials[found.pattern()].id) {
                let after_first_character = text.ceil_char_boundary(found.start() + 1);
                escaped.extend([&text[done..after_first_character], ESCAPE]);
                done = after_first_character;
            }
        }
        escaped + &text[done..]
    }

    fn encode_escaped(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, |fragment| unescape(fragment).into())
    }

    /// `prepare` is applied to the text between special tokens.
    fn encode_with(&self, text: &str, prepare: fn(&str) -> Cow<'_, str>) -> Vec<u32> {
        let (mut ids, mut merger, mut done) = (Vec::new(), Merger::default(), 0);
        let is_space = |character: char| character.is_ascii() && character.is_whitespace();
        for found in self.special_matcher.find_iter(text) {
            let special = &self.specials[found.pattern()];
            let before = &text[done.min(found.start())..found.start()];
            let before = if special.lstrip { before.trim_end_matches(is_space) } else { before };
            self.encode_fragment(&prepare(before), done == 0, &mut merger, &mut ids);
            ids.push(special.id);
            let after = &text[found.end()..];
            let after = if special.rstrip { after.trim_start_matches(is_space) } else { after };
            done = text.len() - after.len();
        }
        self.encode_fragment(&prepare(&text[done..]), done == 0, &mut merger, &mut ids);
        ids
    }

    /// Encodes text that holds no special token. `is_first` says that none precedes it.
    fn encode_fragment(&self, text: &str, is_first: bool, merger: &mut Merger, ids: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        let text = &*self.normalizer.apply(text);
        match &self.algorithm {
            Algorithm::Bpe(bpe) => bpe.encode(self, text, is_first, merger, ids),
            Algorithm::SentencePiece { ranks, space_prefix } => {
                let marked = [if *space_prefix { METASPACE } else { "" }, &text.replace(' ', METASPACE)].concat();
                let rank = |pair: &str, _| self.tokens.find(pair).map(|id| ranks[id as usize]);
                merger.merge(&marked, rank, |piece| self.push_piece_or_bytes(piece, ids));
            }
            Algorithm::Unigram(unigram) => unigram.encode(&self.tokens, text, ids),
            Algorithm::WordPiece(wordpiece) => wordpiece.encode(&self.tokens, text, ids),
        }
    }

    fn push_piece_or_bytes(&self, piece: &str, ids: &mut Vec<u32>) {
        if let Some(id) = self.tokens.find(piece) {
            return ids.push(id);
        }
        let byte_id = |byte| self.tokens.find(&byte_encoding::byte_fallback_token(byte));
        match piece.bytes().map(byte_id).collect::<Option<Vec<u32>>>() {
            Some(byte_ids) => ids.extend(byte_ids),
            None => ids.extend(self.unknown),
        }
    }

    /// The bytes that a token stands for, which need not be whole characters. A control token gives its text.
    /// Unused tokens and ids beyond the vocabulary, which pad many models' output layers, give nothing.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let (Some(token), Some(&token_type)) = (self.token(id), self.token_types.get(id as usize)) else {
            return Vec::new();
        };
        match token_type {
            TokenType::Unused => Vec::new(),
            TokenType::Byte => {
                byte_encoding::parse_byte_fallback(token).map_or_else(|| token.into(), |byte| vec![byte])
            }
            TokenType::Normal if self.algorithm.alphabet() == Alphabet::Bytes => {
                token.chars().map(byte_encoding::char_to_byte).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            TokenType::Normal if self.algorithm.alphabet() == Alphabet::Metaspace => {
                token.replace(METASPACE, " ").into()
            }
            TokenType::Normal | TokenType::Unknown | TokenType::Control | TokenType::UserDefined => token.into(),
        }
    }

    /// The text of a whole sequence, without its control tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut detokenizer = Detokenizer::default();
        let mut text: String = ids.iter().map(|&id| detokenizer.push(self, id)).collect();
        text += &detokenizer.finish();
        let prefixed = match &self.algorithm {
            Algorithm::Bpe(bpe) => bpe.prefixes_text || bpe.pretokenizer.prefixes_lines,
            Algorithm::SentencePiece { space_prefix, .. } => *space_prefix,
            Algorithm::Unigram(unigram) => unigram.space_prefix,
            Algorithm::WordPiece(_) => true,
        };
        if prefixed && text.starts_with(' ') {
            text.remove(0);
        }
        text
    }

    /// The number of tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.tokens.len()
    }

    /// A token's entry in the vocabulary, such as `Ġthe`.
    pub fn token(&self, id: u32) -> Option<&str> {
        ((id as usize) < self.tokens.len()).then(|| self.tokens.get(id))
    }

    /// The id of a control or user-defined token.
    pub fn special_id(&self, token: &str) -> Option<u32> {
        self.tokens.find(token).filter(|&id| self.token_types[id as usize].is_special())
    }

    /// Whether this is a control token, such as `<|im_start|>`, which decoding leaves out.
    pub fn is_control(&self, id: u32) -> bool {
        matches!(self.token_types.get(id as usize), Some(TokenType::Control | TokenType::Unknown))
    }

    /// The token that begins a sequence, whether or not `encode` adds it.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a sequence.
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// The end-of-generation (EOG) tokens: EOS first, then any others that end the model's turn.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// The tokens that must never be sampled.
    pub fn suppressed_ids(&self) -> &[u32] {
        &self.suppressed_ids
    }

    /// A warning about the file's tokenizer, to show to the user.
    pub fn warning(&self) -> Option<&str> {
        self.warning
    }
}

/// Escapes one special token in `text`, whether or not it is a control token.
pub(crate) fn escape_token(text: &str, token: &str) -> String {
    let (first, rest) = token.split_at(token.ceil_char_boundary(1));
    text.replace(token, &[first, ESCAPE, rest].concat())
}

pub(crate) fn unescape(text: &str) -> String {
    text.replace(ESCAPE, "")
}
