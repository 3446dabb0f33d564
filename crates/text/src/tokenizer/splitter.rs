//! Applies a pre-tokenizer's patterns in linear time.
//!
//! The patterns use look-ahead only to divide a run of whitespace or of digits. So a finite automaton matches the
//! whole run, and a [`Cut`] divides it. No input can make that backtrack.

use std::ops::Range;

use regex_automata::Input;
use regex_automata::meta::Regex;

use super::patterns::{BEFORE_THOUSANDS, THOUSANDS, THOUSANDS_AT_WORD_END};

/// An alternative of a pattern, without look-ahead, and how its matches are divided.
type Alternative<'a> = (&'a str, Cut);

const LONGEST_WHITESPACE: usize = 512;
const WHITESPACE_BY_POWERS_OF_TWO: &str = concat!(
    r"\s{512}(?!\S)|\s{256}(?!\S)|\s{128}(?!\S)|\s{64}(?!\S)|\s{32}(?!\S)|\s{16}(?!\S)|\s{8}(?!\S)|\s{4}(?!\S)",
    r"|\s{1,2}(?!\S)|\s{1}"
);
/// Digits that do not end a word, by the word characters of Oniguruma, which runs these patterns in `tokenizers`.
const DIGITS_WITHIN_WORD: &str = r"\d+[\w²³¹¼½¾--\d\u200C\u200D]";

/// Alternatives as the patterns write them, and what stands in for them.
const LOOK_AHEADS: &[(&str, &[Alternative])] = &[
    (r"\s+(?!\S)|\s+", &[(r"\s+", Cut::Whitespace)]),
    (r" +(?!\S)", &[(" +", Cut::Spaces)]),
    (WHITESPACE_BY_POWERS_OF_TWO, &[(r"\s+", Cut::PowersOfTwo)]),
    (THOUSANDS, &[(r"\p{N}+", Cut::Thousands)]),
    (THOUSANDS_AT_WORD_END, &[(DIGITS_WITHIN_WORD, Cut::Nowhere), (r"\d+", Cut::Thousands)]),
    (BEFORE_THOUSANDS, &[(r"\d+", Cut::BeforeThousands)]),
];

#[derive(Clone, Copy)]
enum Cut {
    /// The match is one word.
    Around,
    /// The match counts as text between matches.
    Nowhere,
    /// One word, less its last character if a word follows. A single character is a word anyway.
    Whitespace,
    /// The same, but a single character before a word is no match.
    Spaces,
    /// As `Whitespace`, in the fewest words whose lengths are powers of two.
    PowersOfTwo,
    /// Words of three characters, counted from the right.
    Thousands,
    /// Only before each such word that is full.
    BeforeThousands,
}

impl Cut {
    /// Calls `cut` with each offset at which a word ends, in order, and returns where the search goes on.
    fn apply(self, text: &str, Range { start, end }: Range<usize>, cut: &mut impl FnMut(usize)) -> usize {
        let spare_last = || match text[end..].chars().next() {
            Some(next) if !next.is_whitespace() => text.floor_char_boundary(end - 1),
            _ => end,
        };
        let end = match self {
            Self::Nowhere => return end,
            Self::Spaces if spare_last() == start => return end,
            Self::Whitespace | Self::Spaces | Self::PowersOfTwo if spare_last() > start => spare_last(),
            _ => end,
        };
        // The offset of each character, with the number of characters from there to the end.
        let offsets = || {
            let run = &text[start..end];
            run.char_indices().map(move |(at, _)| start + at).zip((1..=run.chars().count()).rev())
        };
        let thousands = || offsets().filter(|(_, left)| left % 3 == 0).map(|(at, _)| at);
        if let Self::BeforeThousands = self {
            thousands().for_each(cut);
            return end;
        }
        cut(start);
        match self {
            Self::Thousands => thousands().for_each(&mut *cut),
            Self::PowersOfTwo => {
                let mut offsets = offsets();
                let mut word = offsets.next();
                while let Some((at, left)) = word {
                    cut(at);
                    word = offsets.nth((1 << left.min(LONGEST_WHITESPACE).ilog2()) - 1);
                }
            }
            _ => {}
        }
        cut(end);
        end
    }
}

struct Pattern {
    alternatives: Regex,
    cuts: Vec<Cut>,
}

pub(super) struct RegexSplitter(Vec<Pattern>);

impl RegexSplitter {
    pub fn new(patterns: &[&str]) -> Self {
        let compile = |pattern: &&str| {
            let (regexes, cuts): (Vec<&str>, _) = alternatives(pattern).into_iter().unzip();
            Pattern { alternatives: Regex::new_many(&regexes).expect("the built-in patterns are valid"), cuts }
        };
        Self(patterns.iter().map(compile).collect())
    }

    pub fn split(&self, text: &str, emit: &mut dyn FnMut(&str)) {
        split(&self.0, text, emit);
    }
}

fn alternatives(pattern: &str) -> Vec<Alternative<'_>> {
    for (written, stand_ins) in LOOK_AHEADS {
        if let Some((before, after)) = pattern.split_once(written) {
            let (before, after) = (before.strip_suffix('|'), after.strip_prefix('|'));
            let [before, after] = [before, after].map(|part| part.map(alternatives).unwrap_or_default());
            return [&before[..], stand_ins, &after[..]].concat();
        }
    }
    vec![(pattern, Cut::Around)]
}

fn split(patterns: &[Pattern], text: &str, emit: &mut dyn FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((pattern, later)) = patterns.split_first() else { return emit(text) };
    let (mut done, mut searched) = (0, 0);
    let mut cut = |at: usize| {
        split(later, &text[done..at], emit);
        done = at;
    };
    while let Some(found) = pattern.alternatives.find(Input::new(text).range(searched..)) {
        searched = pattern.cuts[found.pattern().as_usize()].apply(text, found.range(), &mut cut);
    }
    cut(text.len());
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::tokenizer::pretokenizers;

    #[test]
    fn every_pretokenizer_keeps_all_of_a_long_monotonous_text() {
        // A backtracking matcher takes minutes on these, or overflows its stack.
        let text = [" ", "\n ", "A", "1", "!", "語A"].map(|unit| unit.repeat(20_000)).join("x");
        for pretokenizer in pretokenizers::ALL {
            let mut joined = String::new();
            RegexSplitter::new(pretokenizer.patterns).split(&text, &mut |word| joined += word);
            assert!(joined == text, "{} lost text", pretokenizer.names[0]);
        }
    }
}
