//! Ends a stream of text at the first of some strings, none of which may get out even in part.

/// Passes text through until a stop string appears.
#[derive(Clone, Default)]
pub(super) struct StopStrings {
    strings: Vec<String>,
    /// Text that may turn out to begin a stop string.
    held: String,
}

impl StopStrings {
    /// Empty strings are ignored.
    pub fn new(strings: &[String]) -> Self {
        Self { strings: strings.iter().filter(|string| !string.is_empty()).cloned().collect(), held: String::new() }
    }

    /// The text that is now safe to show, and whether a stop string follows it.
    pub fn push(&mut self, text: &str) -> (String, bool) {
        self.held += text;
        // The string that ends first wins, so that the outcome does not depend on how the text was cut up.
        let found = self.strings.iter().filter_map(|string| self.held.find(string).map(|at| (at + string.len(), at)));
        if let Some((_, start)) = found.min() {
            self.held.truncate(start);
            return (self.finish(), true);
        }
        let safe = self.strings.iter().map(|string| partial_match_start(&self.held, string)).min();
        (self.held.drain(..safe.unwrap_or(self.held.len())).collect(), false)
    }

    /// What was held back when the stream ended.
    pub fn finish(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

/// Where the longest ending of `text` that could grow into `mark` starts; the length of `text` if there is none.
pub(super) fn partial_match_start(text: &str, mark: &str) -> usize {
    let mut starts = (text.len().saturating_sub(mark.len())..text.len()).filter(|&start| text.is_char_boundary(start));
    starts.find(|&start| mark.starts_with(&text[start..])).unwrap_or(text.len())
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
