//! Stop strings. Text that could be the start of one is held back, so no part of a stop string is ever shown.

/// Passes text through until a stop string appears.
#[derive(Clone, Default)]
pub(crate) struct StopStrings {
    strings: Vec<String>,
    /// Text that may turn out to begin a stop string.
    pending: String,
    /// The index of the string that has appeared.
    matched: Option<usize>,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(strings: &[String]) -> Self {
        Self { strings: strings.iter().filter(|string| !string.is_empty()).cloned().collect(), ..Self::default() }
    }

    /// The text that is now safe to show, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.pending += text;
        // The string that ends first wins, so that the outcome does not depend on how the text was split.
        let find =
            |(index, string): (usize, &String)| self.pending.find(string).map(|at| (at + string.len(), at, index));
        if let Some((_, start, index)) = self.strings.iter().enumerate().filter_map(find).min() {
            self.matched = Some(index);
            self.pending.truncate(start);
            return (self.finish(), true);
        }
        let safe = self.strings.iter().map(|string| partial_match_start(&self.pending, string)).min();
        (self.pending.drain(..safe.unwrap_or(self.pending.len())).collect(), false)
    }

    /// The string that has appeared.
    pub fn matched(&self) -> Option<&str> {
        Some(&self.strings[self.matched?])
    }

    /// What was held back when the stream ended.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.pending)
    }
}

/// The start of the longest suffix of `text` that is a prefix of `pattern`, or the length of `text` if there is none.
fn partial_match_start(text: &str, pattern: &str) -> usize {
    let mut starts =
        (text.len().saturating_sub(pattern.len())..text.len()).filter(|&start| text.is_char_boundary(start));
    starts.find(|&start| pattern.starts_with(&text[start..])).unwrap_or(text.len())
}

/// The result of [`find_first`].
pub(crate) struct Found {
    /// The length of the text that is certain to come before any tag.
    pub offset: usize,
    /// The index of the tag that starts there, if a whole one does.
    pub tag: Option<usize>,
}

/// Looks for tags in text that goes on, unless `is_last` is set. Its time depends only on the text before the result.
pub(crate) fn find_first(text: &str, tags: &[&str], is_last: bool) -> Found {
    for (offset, byte) in text.bytes().enumerate() {
        for (index, tag) in tags.iter().enumerate().filter(|(_, tag)| tag.as_bytes().first() == Some(&byte)) {
            if text[offset..].starts_with(tag) {
                return Found { offset, tag: Some(index) };
            }
            if !is_last && tag.starts_with(&text[offset..]) {
                return Found { offset, tag: None };
            }
        }
    }
    Found { offset: text.len(), tag: None }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_text_before_the_first_stop_comes_out_however_it_is_cut() {
        let mut rng = fastrand::Rng::with_seed(3);
        let mut word = |most: usize| (0..rng.usize(..most)).map(|_| ['a', 'b', 'é'][rng.usize(..3)]).collect();
        for _ in 0..3000 {
            let (strings, pieces): ([String; 2], [String; 6]) = ([word(6), word(6)], [(); 6].map(|()| word(4)));
            let whole = pieces.concat();
            let ends = (1..=whole.len()).filter(|&end| whole.is_char_boundary(end));
            let cuts = ends.flat_map(|end| strings.iter().map(move |string| (end, string)));
            let first = cuts.filter(|(end, string)| !string.is_empty() && whole[..*end].ends_with(*string));
            let expected = first.map(|(end, string)| (end, end - string.len())).min();

            let (mut stops, mut shown) = (StopStrings::new(&strings), String::new());
            let stopped = pieces.iter().any(|piece| {
                let (text, stopped) = stops.push(piece);
                shown += &text;
                stopped
            });
            assert_eq!(stopped, expected.is_some());
            assert_eq!(shown + &stops.finish(), whole[..expected.map_or(whole.len(), |(_, start)| start)]);
        }
    }
}
