//! Text to measure on, cut into chunks as llama.cpp cuts it.

use packwise_gguf::Gguf;
use packwise_text::Tokenizer;

use crate::{Error, Result};

/// A text, and what to call it in messages and files.
#[derive(Clone, Debug)]
pub struct Text {
    pub(crate) name: String,
    pub(crate) body: String,
}

impl Text {
    /// Drops a byte-order mark and makes every line end in `\n`, so that it does not matter where a file was saved.
    /// The last line's ending is dropped too, as llama.cpp drops it.
    pub fn new(name: &str, contents: &str) -> Self {
        let body = contents.trim_start_matches('\u{FEFF}').replace("\r\n", "\n").replace('\r', "\n");
        Self { name: name.to_owned(), body: body.strip_suffix('\n').unwrap_or(&body).to_owned() }
    }

    /// About 1,400 tokens of prose, code, arithmetic and other languages, written for this purpose by a model.
    pub fn built_in() -> Self {
        Self::new("the built-in text", include_str!("sample.txt"))
    }
}

/// Runs of tokens that are each fed to an empty sequence.
#[derive(Clone, Debug)]
pub struct Corpus {
    pub(crate) name: String,
    pub(crate) chunks: Vec<Vec<u32>>,
}

impl Corpus {
    /// Chunks of exactly `length` tokens. What is left over at the end is not used.
    pub fn whole_chunks(file: &Gguf, text: &Text, length: usize) -> Result<Self> {
        Self::cut(file, text, length, length)
    }

    /// Chunks of `length` tokens, and a shorter one at the end.
    pub fn all(file: &Gguf, text: &Text, length: usize) -> Result<Self> {
        Self::cut(file, text, length, length.min(2))
    }

    fn cut(file: &Gguf, text: &Text, length: usize, shortest: usize) -> Result<Self> {
        let tokenizer = Tokenizer::from_gguf(file)?;
        let tokens = tokenizer.encode_plain(&text.body);
        let added_bos = tokenizer.bos().filter(|bos| tokenizer.encode("").first() == Some(bos));
        let with_bos = |chunk: &[u32]| [&[added_bos.unwrap_or(chunk[0])], &chunk[1..]].concat();
        let chunks: Vec<_> =
            tokens.chunks(length.max(1)).filter(|chunk| chunk.len() >= shortest).map(with_bos).collect();
        if chunks.is_empty() {
            return Err(Error::ShortText { name: text.name.clone(), tokens: tokens.len(), needed: shortest });
        }
        Ok(Self { name: text.name.clone(), chunks })
    }

    /// Keeps only the first `count` chunks.
    pub fn take(mut self, count: usize) -> Self {
        self.chunks.truncate(count.max(1));
        self
    }

    /// At most `count` chunks, spread evenly over the text.
    #[doc(hidden)]
    pub fn spread(&self, count: usize) -> Self {
        let count = count.min(self.chunks.len());
        let chunks = (0..count).map(|index| self.chunks[index * self.chunks.len() / count].clone()).collect();
        Self { name: self.name.clone(), chunks }
    }

    pub fn tokens(&self) -> usize {
        self.chunks.iter().map(Vec::len).sum()
    }
}
