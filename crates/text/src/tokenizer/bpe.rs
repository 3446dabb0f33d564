//! Byte-pair encoding: within each word, pairs are merged in the order of the merge list.

use std::borrow::Cow;

use regex_automata::meta::Regex;

use super::Tokenizer;
use super::byte_encoding::{METASPACE, byte_to_char};
use super::merge::Merger;
use super::pretokenizers::{Alphabet, Pretokenizer};
use super::splitter::RegexSplitter;
use super::string_index::StringIndex;

pub(super) struct Bpe {
    pub merges: StringIndex,
    pub pretokenizer: &'static Pretokenizer,
    /// A word that is in the vocabulary becomes that token without merging.
    pub ignore_merges: bool,
    /// The text is made to begin with a metaspace, unless it begins with a special token.
    pub prefixes_text: bool,
    replacements: Vec<(Regex, &'static str)>,
    splitter: RegexSplitter,
}

impl Bpe {
    pub fn new(
        merges: StringIndex,
        pretokenizer: &'static Pretokenizer,
        ignore_merges: bool,
        prefixes_text: bool,
    ) -> Self {
        let compile = |&(pattern, content)| (Regex::new(pattern).expect("the built-in patterns are valid"), content);
        let replacements = pretokenizer.replacements.iter().map(compile).collect();
        let splitter = RegexSplitter::new(pretokenizer.patterns);
        Self { merges, pretokenizer, ignore_merges, prefixes_text, replacements, splitter }
    }

    pub fn encode(&self, tokenizer: &Tokenizer, text: &str, is_first: bool, merger: &mut Merger, ids: &mut Vec<u32>) {
        let Pretokenizer { alphabet, drops_whitespace, whole_line_breaks, .. } = *self.pretokenizer;
        let (tokens, byte_level) = (&tokenizer.tokens, alphabet == Alphabet::Bytes);
        let (mut bytes, mut merge) = (String::new(), String::new());
        self.splitter.split(&self.rewrite(text, is_first), &mut |word| {
            if drops_whitespace && word.starts_with(char::is_whitespace) {
                return;
            }
            let whole = self.ignore_merges || (whole_line_breaks && word.starts_with('\n'));
            let word = if byte_level {
                bytes.clear();
                bytes.extend(word.bytes().map(byte_to_char));
                bytes.as_str()
            } else {
                word
            };
            if whole && let Some(id) = tokens.find(word) {
                return ids.push(id);
            }
            let rank = |pair: &str, middle: usize| {
                merge.clear();
                merge.extend([&pair[..middle], " ", &pair[middle..]]);
                self.merges.find(&merge)
            };
            merger.merge(word, rank, |piece| match tokens.find(piece) {
                Some(id) => ids.push(id),
                // Some vocabularies lack a few control bytes. Their own tokenizers drop those too.
                None if byte_level => {
                    ids.extend(piece.chars().filter_map(|byte| tokens.find(byte.encode_utf8(&mut [0; 4]))));
                }
                None => tokenizer.push_piece_or_bytes(piece, ids),
            });
        });
    }

    /// Makes the pre-tokenizer's replacements, and puts in the metaspaces.
    fn rewrite<'t>(&self, text: &'t str, is_first: bool) -> Cow<'t, str> {
        let mut text = Cow::Borrowed(text);
        for (pattern, content) in &self.replacements {
            text = pattern.split(&*text).map(|kept| &text[kept]).collect::<Vec<_>>().join(content).into();
        }
        if self.pretokenizer.alphabet != Alphabet::Metaspace {
            return text;
        }
        let prefixed = |text: &str| {
            let is_bare = !text.is_empty() && !text.starts_with(METASPACE);
            [if is_bare { METASPACE } else { "" }, text].concat()
        };
        let text = text.replace(' ', METASPACE);
        Cow::Owned(if self.pretokenizer.prefixes_lines {
            text.split('\n').map(prefixed).collect::<Vec<_>>().join("\n")
        } else if self.prefixes_text && is_first {
            prefixed(&text)
        } else {
            text
        })
    }
}
