//! The loop shared by byte-pair encoding and SentencePiece: merge the best pair of neighbours until none is left.
//!
//! A heap of candidates over a linked list of pieces keeps it O(n log n), which matters because SentencePiece has
//! no words and merges a whole document at once.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

/// Scratch space, reused from word to word.
#[derive(Default)]
pub(super) struct Merger {
    /// For the piece that starts at each byte offset, where it ends; `NO_PIECE` where no piece starts.
    ends: Vec<usize>,
    /// For the piece that starts at each byte offset, where the one before it starts.
    previous: Vec<usize>,
    /// Rank, start and end of a pair: the lowest rank comes first, then the leftmost.
    candidates: BinaryHeap<Reverse<(u32, usize, usize)>>,
}

const NO_PIECE: usize = usize::MAX;

impl Merger {
    /// Splits `word` into characters and merges them. `rank(pair, middle)` is the rank of the merge of
    /// `pair[..middle]` and `pair[middle..]`, if there is one.
    pub fn merge<'w>(
        &mut self,
        word: &'w str,
        mut rank: impl FnMut(&str, usize) -> Option<u32>,
        mut emit: impl FnMut(&'w str),
    ) {
        self.ends.clear();
        self.ends.resize(word.len(), NO_PIECE);
        self.previous.resize(word.len() + 1, 0);
        for (start, character) in word.char_indices() {
            self.ends[start] = start + character.len_utf8();
            self.previous[self.ends[start]] = start;
        }
        let mut consider = |merger: &mut Self, start: usize| {
            let middle = merger.ends[start];
            if let Some(&end) = merger.ends.get(middle)
                && let Some(rank) = rank(&word[start..end], middle - start)
            {
                merger.candidates.push(Reverse((rank, start, end)));
            }
        };
        for (start, _) in word.char_indices() {
            consider(self, start);
        }
        while let Some(Reverse((_, start, end))) = self.candidates.pop() {
            let middle = self.ends[start];
            if self.ends.get(middle) != Some(&end) {
                continue; // Stale: one of the two has been merged with another piece.
            }
            self.ends[start] = end;
            self.ends[middle] = NO_PIECE;
            self.previous[end] = start;
            if start > 0 {
                consider(self, self.previous[start]);
            }
            consider(self, start);
        }
        let mut start = 0;
        while let Some(&end) = self.ends.get(start) {
            emit(&word[start..end]);
            start = end;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The definition, in quadratic time.
    fn naive(word: &str, rank: impl Fn(&str, usize) -> Option<u32>) -> Vec<String> {
        let mut pieces: Vec<String> = word.chars().map(String::from).collect();
        let best = |pieces: &[String]| {
            pieces.windows(2).enumerate().filter_map(|(i, pair)| Some((rank(&pair.concat(), pair[0].len())?, i))).min()
        };
        while let Some((_, i)) = best(&pieces) {
            let right = pieces.remove(i + 1);
            pieces[i] += &right;
        }
        pieces
    }

    #[test]
    fn agrees_with_the_definition() {
        let (mut rng, mut merger) = (fastrand::Rng::with_seed(1), Merger::default());
        for _ in 0..2000 {
            let word: String = (0..rng.usize(..24)).map(|_| ['a', 'b', 'é', '語'][rng.usize(..4)]).collect();
            let salt = rng.u32(..);
            let rank = |pair: &str, middle: usize| {
                let hash = pair.bytes().fold(salt ^ middle as u32, |h, b| (h ^ u32::from(b)).wrapping_mul(16777619));
                Some((hash >> 8) % 7).filter(|&rank| rank < 4)
            };
            let mut pieces = Vec::new();
            merger.merge(&word, rank, |piece| pieces.push(piece));
            assert_eq!(pieces, naive(&word, rank));
        }
    }
}
