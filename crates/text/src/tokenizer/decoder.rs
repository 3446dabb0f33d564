//! Token ids to text, one at a time.

use super::Tokenizer;

/// Turns a stream of tokens into text that never ends inside a character. Bytes that can be no part of a character
/// become U+FFFD, and control tokens are left out.
#[derive(Clone, Default)]
pub(crate) struct Decoder {
    /// The first bytes of a character whose last have not come.
    pending: Vec<u8>,
    shown: Vec<u32>,
}

impl Decoder {
    /// A decoder that spells out these control tokens.
    pub fn showing(control_ids: Vec<u32>) -> Self {
        Self { pending: Vec::new(), shown: control_ids }
    }

    /// The text that this token completes.
    pub fn push(&mut self, tokenizer: &Tokenizer, id: u32) -> String {
        if self.shows(tokenizer, id) { self.push_bytes(&tokenizer.bytes(id)) } else { String::new() }
    }

    pub fn shows(&self, tokenizer: &Tokenizer, id: u32) -> bool {
        !tokenizer.is_control(id) || self.shown.contains(&id)
    }

    pub fn push_bytes(&mut self, bytes: &[u8]) -> String {
        self.pending.extend(bytes);
        let tail = self.pending.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = std::str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let ready = self.pending.len() - if may_complete { tail.len() } else { 0 };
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
            let mut decoder = Decoder::default();
            let streamed: String = bytes.chunks(rng.usize(1..5)).map(|part| decoder.push_bytes(part)).collect();
            assert_eq!(streamed + &decoder.finish(), String::from_utf8_lossy(&bytes));
        }
    }
}
