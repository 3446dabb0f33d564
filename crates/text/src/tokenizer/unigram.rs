//! SentencePiece's Unigram model: each word becomes the pieces with the highest sum of scores (Viterbi).

use super::TokenType;
use super::byte_encoding::METASPACE;
use super::character_map::CharacterMap;
use super::string_index::StringIndex;

/// How far a character that is in no piece scores below the worst piece.
const UNKNOWN_PENALTY: f64 = 10.0;
/// It bounds the search at each position. SentencePiece's pieces have at most 16 characters by default.
const MAX_PIECE_BYTES: usize = 512;

pub(super) struct Unigram {
    /// `None` for an unused token.
    pub scores: Vec<Option<f32>>,
    pub lowest_score: f32,
    longest_piece: usize,
    pub unknown: u32,
    pub character_map: Option<CharacterMap>,
    pub space_prefix: bool,
    /// Whether the text is trimmed, and each run of whitespace is one space.
    pub collapses_whitespace: bool,
}

/// The best way to cut a word up to some byte: its score, and where its last piece starts.
#[derive(Clone, Copy)]
struct Path {
    score: f64,
    start: usize,
    id: u32,
}

impl Unigram {
    /// A model that does not normalize.
    pub fn new(tokens: &StringIndex, types: &[TokenType], scores: &[f32], unknown: u32) -> Result<Self, String> {
        let pieces = || tokens.iter().filter(|&(id, _)| types[id as usize] == TokenType::Normal);
        let is_bad = |&(id, piece): &(u32, &str)| piece.len() > MAX_PIECE_BYTES || !scores[id as usize].is_finite();
        if let Some((id, _)) = pieces().find(is_bad) {
            return Err(format!("the token {id} has no finite score, or is longer than {MAX_PIECE_BYTES} bytes"));
        }
        let lowest_score = pieces().map(|(id, _)| scores[id as usize]).fold(0.0, f32::min);
        let score = |(&score, &kind): (&f32, _)| (kind != TokenType::Unused).then_some(score.max(lowest_score));
        Ok(Self {
            scores: scores.iter().zip(types).map(score).collect(),
            lowest_score,
            longest_piece: pieces().map(|(_, piece)| piece.len()).fold(char::MAX.len_utf8(), usize::max),
            unknown,
            character_map: None,
            space_prefix: false,
            collapses_whitespace: false,
        })
    }

    pub fn encode(&self, tokens: &StringIndex, text: &str, ids: &mut Vec<u32>) {
        let mapped = self.character_map.as_ref().map(|map| map.apply(text));
        let text = mapped.as_deref().unwrap_or(text);
        let parts: Vec<&str> = if self.collapses_whitespace { text.split_whitespace().collect() } else { vec![text] };
        let mut paths = Vec::new();
        for (index, part) in parts.into_iter().enumerate().filter(|(_, part)| !part.is_empty()) {
            let mut marked = part.replace(' ', METASPACE);
            let needs_space = if self.space_prefix { !marked.starts_with(METASPACE) } else { index > 0 };
            if needs_space {
                marked.insert_str(0, METASPACE);
            }
            let mut start = 0;
            for end in marked.match_indices(METASPACE).map(|(at, _)| at).chain([marked.len()]) {
                self.encode_word(tokens, &marked[start..end], &mut paths, ids);
                start = end;
            }
        }
    }

    /// `paths` is scratch memory.
    fn encode_word(&self, tokens: &StringIndex, word: &str, paths: &mut Vec<Path>, ids: &mut Vec<u32>) {
        paths.clear();
        paths.resize(word.len() + 1, Path { score: f64::NEG_INFINITY, start: 0, id: self.unknown });
        paths[0].score = 0.0;
        let unknown = (self.unknown, f64::from(self.lowest_score) - UNKNOWN_PENALTY);
        for (start, first) in word.char_indices() {
            let ends = start + 1..=word.len().min(start + self.longest_piece);
            for end in ends.filter(|&end| word.is_char_boundary(end)) {
                let piece = tokens.find(&word[start..end]).and_then(|id| Some((id, self.scores[id as usize]?.into())));
                let Some((id, score)) = piece.or((end == start + first.len_utf8()).then_some(unknown)) else {
                    continue;
                };
                let score = paths[start].score + score;
                if score > paths[end].score {
                    paths[end] = Path { score, start, id };
                }
            }
        }
        let (first_id, mut end) = (ids.len(), word.len());
        while end > 0 {
            let Path { start, id, .. } = paths[end];
            // A run of unknown characters is one token.
            if id != self.unknown || ids[first_id..].last() != Some(&id) {
                ids.push(id);
            }
            end = start;
        }
        ids[first_id..].reverse();
    }
}
