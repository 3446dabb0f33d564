//! BERT's tokenizer: clean the text, cut it at spaces and punctuation, then take each word's longest known pieces.

use regex_automata::meta::Regex;
use unicode_normalization::UnicodeNormalization;

use super::byte_encoding::METASPACE;
use super::string_index::StringIndex;

/// A longer word is unknown, which also bounds the quadratic search for its pieces.
pub(super) const MAX_WORD_CHARS: usize = 100;

/// Punctuation and Chinese characters are words by themselves.
const SINGLE_CHARACTER_WORDS: &str = concat!(
    r"\p{P}[:punct:]\x{4E00}-\x{9FFF}\x{3400}-\x{4DBF}\x{F900}-\x{FAFF}",
    r"\x{20000}-\x{2A6DF}\x{2A700}-\x{2B81F}\x{2B920}-\x{2CEAF}\x{2F800}-\x{2FA1F}"
);

pub(super) struct WordPiece {
    pub lowercase: bool,
    pub strip_accents: bool,
    pub unknown: u32,
    invisible: Regex,
    accents: Regex,
    words: Regex,
}

impl WordPiece {
    pub fn new(lowercase: bool, strip_accents: bool, unknown: u32) -> Self {
        let compile = |pattern: &str| Regex::new(pattern).expect("the built-in patterns are valid");
        Self {
            lowercase,
            strip_accents,
            unknown,
            invisible: compile(r"[\p{Cc}\p{Cf}\p{Co}\x{FFFD}--\t\n\r]+"),
            accents: compile(r"\p{Mn}+"),
            words: compile(&format!(r"[{SINGLE_CHARACTER_WORDS}]|[^\s{SINGLE_CHARACTER_WORDS}]+")),
        }
    }

    pub fn encode(&self, tokens: &StringIndex, text: &str, ids: &mut Vec<u32>) {
        let mut text = without(&self.invisible, text);
        if self.strip_accents {
            text = without(&self.accents, &text.nfd().collect::<String>());
        }
        if self.lowercase {
            text = text.chars().flat_map(char::to_lowercase).collect();
        }
        for word in self.words.find_iter(&text) {
            ids.extend(pieces(tokens, &text[word.range()]).unwrap_or_else(|| vec![self.unknown]));
        }
    }
}

fn without(pattern: &Regex, text: &str) -> String {
    pattern.split(text).map(|kept| &text[kept]).collect()
}

fn pieces(tokens: &StringIndex, word: &str) -> Option<Vec<u32>> {
    // The metaspace itself is in no WordPiece vocabulary, and must not pass for the start of a word.
    if word.chars().nth(MAX_WORD_CHARS).is_some() || word.contains(METASPACE) {
        return None;
    }
    let marked = format!("{METASPACE}{word}");
    let (mut rest, mut ids) = (marked.as_str(), Vec::new());
    while !rest.is_empty() {
        let mut ends = rest.char_indices().rev().map(|(start, character)| start + character.len_utf8());
        let (id, end) = ends.find_map(|end| Some((tokens.find(&rest[..end])?, end)))?;
        ids.push(id);
        rest = &rest[end..];
    }
    Some(ids)
}
