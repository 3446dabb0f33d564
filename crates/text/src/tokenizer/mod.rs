//! Text to token ids and back, with the vocabulary that a GGUF file carries.

mod decoder;
mod export;
mod indexed;
mod load;
mod merge;
pub(crate) mod pretokenizers;
pub(crate) mod spelling;
mod splitter;

mod wordpiece;

use aho_corasick::AhoCorasick;

pub(crate) use decoder::Decoder;
use indexed::Indexed;
use merge::Merger;
use spelling::SPACE_MARK;
use splitter::Splitter;
use wordpiece::WordPiece;

/// A token's role, numbered as in `tokenizer.ggml.token_type`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Normal = 1,
    Unknown = 2,
    Control = 3,
    UserDefined = 4,
    Unused = 5,
    Byte = 6,
}

impl Kind {
    pub(crate) fn from_number(number: i64) -> Self {
        let kinds = [Self::Normal, Self::Unknown, Self::Control, Self::UserDefined, Self::Byte];
        kinds.into_iter().find(|&kind| kind as i64 == number).unwrap_or(Self::Unused)
    }

    /// Special tokens are found in the text by their spelling, before anything else is done to it.
    pub(crate) fn is_special(self) -> bool {
        matches!(self, Self::Unknown | Self::Control | Self::UserDefined)
    }
}

enum Algorithm {
    /// Byte-pair encoding: within each word, pairs join in the order of `merges`.
    Pairs(Pairs),
    /// SentencePiece: the pair that makes the token of the best rank joins first.
    Scored {
        ranks: Vec<u32>,
        space_prefix: bool,
    },
    WordPiece(WordPiece),
}

struct Pairs {
    merges: Indexed,
    patterns: &'static [&'static str],
    splitter: Splitter,
    /// Words are spelled byte by byte. Otherwise, as in Gemma 4, they are characters with bytes as a fallback.
    byte_level: bool,
    whole_words: bool,
}

struct Special {
    id: u32,
    strips_left: bool,
    strips_right: bool,
}

/// Put inside a control token's spelling, this keeps it from being one. Both are Unicode noncharacters.
const GUARD: &str = "\u{FDD0}\u{FDD1}";

/// A model's tokenizer.
pub struct Tokenizer {
    tokens: Indexed,
    kinds: Vec<Kind>,
    algorithm: Algorithm,
    specials: Vec<Special>,
    special_finder: AhoCorasick,
    bos: Option<u32>,
    eos: Option<u32>,
    unknown: Option<u32>,
    /// What `encode` puts before and after the text.
    first: Option<u32>,
    last: Option<u32>,
    end_ids: Vec<u32>,
    warning: Option<&'static str>,
}

impl Tokenizer {
    /// The ids of a whole text. Special tokens in it are parsed, and BOS and EOS are added as the file says.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.first.into_iter().chain(self.encode_bare(text)).chain(self.last).collect()
    }

    /// As [`encode`](Self::encode), with nothing added.
    pub fn encode_bare(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, |fragment, merger, ids| self.encode_fragment(fragment, merger, ids))
    }

    /// As [`encode`](Self::encode), but control tokens that the text spells out stay ordinary text.
    pub fn encode_plain(&self, text: &str) -> Vec<u32> {
        self.first.into_iter().chain(self.encode_guarded(&self.guard(text))).chain(self.last).collect()
    }

    /// The ids of a rendered conversation, which begin with one BOS whether or not the template wrote it.
    pub(crate) fn encode_conversation(&self, text: &str) -> Vec<u32> {
        let mut ids = self.encode_guarded(text);
        if let Some(first) = self.first.filter(|first| ids.first() != Some(first)) {
            ids.insert(0, first);
        }
        ids
    }

    /// Marks the control tokens spelled in `text`, so that a conversation encodes them as ordinary text.
    pub(crate) fn guard(&self, text: &str) -> String {
        let (mut guarded, mut done) = (String::new(), 0);
        for found in self.special_finder.find_iter(text) {
            if self.is_control(self.specials[found.pattern()].id) {
                let after_first_character = text.ceil_char_boundary(found.start() + 1);
                guarded.extend([&text[done..after_first_character], GUARD]);
                done = after_first_character;
            }
        }
        guarded + &text[done..]
    }

    fn encode_guarded(&self, text: &str) -> Vec<u32> {
        self.encode_with(text, |fragment, merger, ids| self.encode_fragment(&unguard(fragment), merger, ids))
    }

    fn encode_with(&self, text: &str, encode_fragment: impl Fn(&str, &mut Merger, &mut Vec<u32>)) -> Vec<u32> {
        let (mut ids, mut merger, mut done) = (Vec::new(), Merger::default(), 0);
        let is_space = |character: char| character.is_ascii() && character.is_whitespace();
        for found in self.special_finder.find_iter(text) {
            let special = &self.specials[found.pattern()];
            let before = &text[done.min(found.start())..found.start()];
            let before = if special.strips_left { before.trim_end_matches(is_space) } else { before };
            encode_fragment(before, &mut merger, &mut ids);
            ids.push(special.id);
            let after = &text[found.end()..];
            done = text.len() - if special.strips_right { after.trim_start_matches(is_space) } else { after }.len();
        }
        encode_fragment(&text[done..], &mut merger, &mut ids);
        ids
    }

    /// Encodes text that holds no special token.
    fn encode_fragment(&self, text: &str, merger: &mut Merger, ids: &mut Vec<u32>) {
        if text.is_empty() {
            return;
        }
        match &self.algorithm {
            Algorithm::Pairs(pairs) => self.encode_pairs(pairs, text, merger, ids),
            Algorithm::Scored { ranks, space_prefix } => {
                let marked = [if *space_prefix { SPACE_MARK } else { "" }, &text.replace(' ', SPACE_MARK)].concat();
                let rank = |pair: &str, _| self.tokens.find(pair).map(|id| ranks[id as usize]);
                merger.merge(&marked, rank, |piece| self.push_piece_or_bytes(piece, ids));
            }
            Algorithm::WordPiece(wordpiece) => wordpiece.encode(&self.tokens, text, ids),
        }
    }

    fn encode_pairs(&self, pairs: &Pairs, text: &str, merger: &mut Merger, ids: &mut Vec<u32>) {
        let (mut spelled, mut merge) = (String::new(), String::new());
        pairs.splitter.split(text, &mut |word| {
            spelled.clear();
            if pairs.byte_level {
                spelled.extend(word.bytes().map(spelling::character_of));
            } else {
                spelled += &word.replace(' ', SPACE_MARK);
            }
            let whole = pairs.whole_words || (!pairs.byte_level && word.starts_with('\n'));
            if whole && let Some(id) = self.tokens.find(&spelled) {
                return ids.push(id);
            }
            let rank = |pair: &str, middle: usize| {
                merge.clear();
                merge.extend([&pair[..middle], " ", &pair[middle..]]);
                pairs.merges.find(&merge)
            };
            merger.merge(&spelled, rank, |piece| match self.tokens.find(piece) {
                Some(id) => ids.push(id),
                // Some vocabularies lack a few control bytes. Their own tokenizers drop those too.
                None if pairs.byte_level => {
                    ids.extend(piece.chars().filter_map(|byte| self.tokens.find(byte.encode_utf8(&mut [0; 4]))));
                }
                None => self.push_piece_or_bytes(piece, ids),
            });
        });
    }

    fn push_piece_or_bytes(&self, piece: &str, ids: &mut Vec<u32>) {
        let bytes = || piece.bytes().map(|byte| self.tokens.find(&spelling::fallback_token(byte))).collect();
        match self.tokens.find(piece) {
            Some(id) => ids.push(id),
            None => ids.extend(Option::<Vec<u32>>::unwrap_or_else(bytes(), || self.unknown.into_iter().collect())),
        }
    }

    /// The bytes that a token stands for, which need not be whole characters. A control token gives its spelling.
    /// Unused tokens and ids beyond the vocabulary, which pad many models' output layers, give nothing.
    pub fn bytes(&self, id: u32) -> Vec<u8> {
        let (Some(token), Some(&kind)) = (self.token(id), self.kinds.get(id as usize)) else { return Vec::new() };
        match kind {
            Kind::Unused => Vec::new(),
            Kind::Byte => spelling::fallback_byte(token).map_or_else(|| token.into(), |byte| vec![byte]),
            Kind::Normal if self.is_byte_level() => {
                token.chars().map(spelling::byte_of).collect::<Option<_>>().unwrap_or_else(|| token.into())
            }
            Kind::Normal => token.replace(SPACE_MARK, " ").into(),
            Kind::Unknown | Kind::Control | Kind::UserDefined => token.into(),
        }
    }

    /// The text of a whole sequence, without its control tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let mut decoder = Decoder::default();
        let mut text: String = ids.iter().map(|&id| decoder.push(self, id)).collect();
        text += &decoder.finish();
        let prefixed = matches!(self.algorithm, Algorithm::Scored { space_prefix: true, .. } | Algorithm::WordPiece(_));
        if prefixed && text.starts_with(' ') {
            text.remove(0);
        }
        text
    }

    fn is_byte_level(&self) -> bool {
        matches!(self.algorithm, Algorithm::Pairs(Pairs { byte_level: true, .. }))
    }

    /// The number of tokens.
    pub fn vocabulary_size(&self) -> usize {
        self.tokens.len()
    }

    /// A token as the vocabulary spells it.
    pub fn token(&self, id: u32) -> Option<&str> {
        ((id as usize) < self.tokens.len()).then(|| self.tokens.get(id))
    }

    /// The id of a control or user-defined token.
    pub fn special_id(&self, token: &str) -> Option<u32> {
        self.tokens.find(token).filter(|&id| self.kinds[id as usize].is_special())
    }

    /// Whether a token structures the conversation, and is no part of its text.
    pub fn is_control(&self, id: u32) -> bool {
        matches!(self.kinds.get(id as usize), Some(Kind::Control | Kind::Unknown))
    }

    /// The token that begins a sequence, whether or not `encode` adds it.
    pub fn bos(&self) -> Option<u32> {
        self.bos
    }

    /// The token that ends a sequence.
    pub fn eos(&self) -> Option<u32> {
        self.eos
    }

    /// Every token with which the model ends its turn, EOS first.
    pub fn end_ids(&self) -> &[u32] {
        &self.end_ids
    }

    /// A doubt about the file that its user should hear.
    pub fn warning(&self) -> Option<&str> {
        self.warning
    }
}

pub(crate) fn unguard(text: &str) -> String {
    text.replace(GUARD, "")
}
