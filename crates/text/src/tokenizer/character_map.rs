//! SentencePiece's precompiled normalization rules: a double-array trie whose leaves point at replacement strings.
//!
//! They are applied as `tokenizers` applies them, a grapheme at a time, because that is what indexes were built with.

use unicode_segmentation::UnicodeSegmentation;

/// A longer grapheme is looked up a character at a time.
const MAX_GRAPHEME_BYTES: usize = 5;

pub(super) struct CharacterMap {
    /// The trie's size in bytes, the trie, and then the replacements, each ending in NUL.
    pub bytes: Vec<u8>,
    replacements_start: usize,
}

impl CharacterMap {
    /// `None` if the bytes are not such a map.
    pub fn new(bytes: Vec<u8>) -> Option<Self> {
        let trie_bytes = u32::from_le_bytes(*bytes.first_chunk()?) as usize;
        let replacements_start = trie_bytes.checked_add(4)?;
        std::str::from_utf8(bytes.get(replacements_start..)?).ok()?;
        (trie_bytes > 0 && trie_bytes.is_multiple_of(4)).then_some(Self { bytes, replacements_start })
    }

    pub fn apply(&self, text: &str) -> String {
        let mut mapped = String::with_capacity(text.len());
        for grapheme in text.graphemes(true) {
            match (grapheme.len() <= MAX_GRAPHEME_BYTES).then(|| self.replacement(grapheme)).flatten() {
                Some(replacement) => mapped += replacement,
                None => mapped.extend(grapheme.split_inclusive(|_| true).map(|c| self.replacement(c).unwrap_or(c))),
            }
        }
        mapped
    }

    /// What replaces the shortest prefix of `text` that has a rule.
    fn replacement(&self, text: &str) -> Option<&str> {
        let (trie, replacements) = self.bytes.split_at(self.replacements_start);
        let unit = |index: u32| trie[4..].as_chunks().0.get(index as usize).copied().map(u32::from_le_bytes);
        let offset = |unit: u32| (unit >> 10) << ((unit >> 6) & 8);
        let mut node = offset(unit(0)?);
        for byte in text.bytes().take_while(|&byte| byte != 0).map(u32::from) {
            let child = unit(node ^ byte).filter(|child| child & 0x8000_00FF == byte)?;
            node ^= byte ^ offset(child);
            let has_leaf = child & 0x100 != 0;
            if has_leaf {
                let rest = replacements.get((unit(node)? & 0x7FFF_FFFF) as usize..)?;
                return std::str::from_utf8(rest.split(|&byte| byte == 0).next()?).ok();
            }
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_map_of_noise_changes_text_without_panicking() {
        let mut rng = fastrand::Rng::with_seed(5);
        let changes = |_: &u32| {
            let mut unit = || u32::from(rng.choice(*b"abc").unwrap()) | rng.u32(..2) << 8 | rng.u32(..140) << 10;
            let trie: Vec<u32> = (0..128).map(|index| if index < 64 { unit() % 8 } else { unit() }).collect();
            let trie = [512].into_iter().chain(trie).flat_map(u32::to_le_bytes);
            CharacterMap::new(trie.chain("é\0x\0".bytes()).collect()).unwrap().apply("abc\0é") != "abc\0é"
        };
        assert!((0..2000).filter(changes).count() > 0);
        assert!(CharacterMap::new(vec![200, 0, 0, 0, 1, 2]).is_none());
    }
}
