//! Applies a pre-tokenizer's patterns in linear time.
//!
//! The patterns' only use of look-ahead is their common ending, `\s+(?!\S)|\s+`: a run of whitespace, less its last
//! character when a word follows. Doing that step by hand lets a finite automaton match the rest, so no input can
//! make it backtrack.

use regex_automata::Input;
use regex_automata::meta::Regex;

const WHITESPACE_ENDING: &str = r"|\s+(?!\S)|\s+";

pub(super) struct RegexSplitter(Vec<Regex>);

impl RegexSplitter {
    pub fn new(patterns: &[&str]) -> Self {
        let compile = |pattern: &&str| match pattern.strip_suffix(WHITESPACE_ENDING) {
            Some(rest) => Regex::new_many(&[rest, r"\s+"]).expect("the built-in patterns are valid"),
            None => Regex::new(pattern).expect("the built-in patterns are valid"),
        };
        Self(patterns.iter().map(compile).collect())
    }

    pub fn split(&self, text: &str, emit: &mut dyn FnMut(&str)) {
        split(&self.0, text, emit);
    }
}

fn split(patterns: &[Regex], text: &str, emit: &mut dyn FnMut(&str)) {
    if text.is_empty() {
        return;
    }
    let Some((pattern, later)) = patterns.split_first() else { return emit(text) };
    let mut done = 0;
    while let Some(found) = pattern.find(Input::new(text).range(done..)) {
        let mut end = found.end();
        let is_whitespace_run = found.pattern().as_usize() == 1;
        if is_whitespace_run && end < text.len() {
            let last = text.floor_char_boundary(end - 1);
            end = if last > found.start() { last } else { end };
        }
        split(later, &text[done..found.start()], emit);
        split(later, &text[found.start()..end], emit);
        done = end;
    }
    split(later, &text[done..], emit);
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
