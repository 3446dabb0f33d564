//! Incremental detokenization.

use super::Tokenizer;

/// Turns a stream of tokens into text that never ends inside a character. Invalid bytes
/// become U+FFFD, and control tokens are left out.
#[derive(Clone, Default)]
pub(crate) struct Detokenizer {
    /// The bytes of an incomplete UTF-8 character.
    pending: Vec<u8>,
    kept_control_ids: Vec<u32>,
}

impl Detokenizer {
    /// A detokenizer that keeps the text of these control tokens.
    pub fn keeping(control_ids: Vec<u32>) -> Self {
        Self { pending: Vec::new(), kept_control_ids: control_ids }
    }

    /// The text that this token completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        if self.shows(tokenizer, id) { self.push_bytes(&tokenizer.bytes(id)) } else { String::new() }
    }

    pub fn kept_control_ids(&self) -> &[u32] {
        &self.kept_control_ids
    }

    /// The bytes of a character that has begun.
    pub fn pending(&self) -> &[u8] {
        &self.pending
    }

    pub fn shows(&self, tokenizer: &Tokenizer, id: u32) -> bool {
        !tokenizer.is_control(id) || self.kept_control_ids.contains(&id)
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let held_back = if may_complete { tail.len() } else { 0 };
        let ready = self.pending.len() - held_back;
        String::from_utf8_lossy(self.pending.drain(..ready).as_slice()).into_owned()
    }

    /// What is left when the stream ends.
    pub fn finish(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.pending)).into_owned()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_cutting_of_any_bytes_gives_the_text_of_the_whole() {
        let mut rng = fastrand::Rng::with_seed(2);
        let alphabet = "a é語🦀".as_bytes();
        for _ in 0..2000 {
            let run = |rng: &mut fastrand::Rng| &alphabet[rng.usize(..6)..rng.usize(6..=alphabet.len())];
            let bytes = [run(&mut rng), run(&mut rng), run(&mut rng)].concat();
            let mut detokenizer = Detokenizer::default();
            let streamed: String = bytes.chunks(rng.usize(1..5)).map(|part| detokenizer.push_bytes(part)).collect();
            assert_eq!(streamed + &detokenizer.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
