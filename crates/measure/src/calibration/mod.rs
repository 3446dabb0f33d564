//! The text that quantization is calibrated on, and its importance matrix (imatrix).
//!
//! Both are made in rounds of a few chunks. Each round goes into the journal, so that none is done twice.

mod directions;
mod imatrix;
mod sampling;

use packwise_convert::Imatrix;
use packwise_engine::Model;
use packwise_gguf::{Gguf, Metadata};

pub use self::directions::directions;
pub use self::imatrix::calibrate;
use self::sampling::TextSampler;
use crate::{Corpus, Journal, Progress, Result};

const ROUND_CHUNKS: usize = 16;
/// Sampling goes on until every expert has had this many tokens,
const MIN_EXPERT_TOKENS: f32 = 16.0;
/// or until there are this many times the tokens that were asked for.
const MAX_EXTENSION: usize = 4;

pub struct Calibration {
    pub corpus: Corpus,
    pub imatrix: Imatrix,
}

impl Calibration {
    /// The tokens in a chunk, unless the model's context is shorter.
    pub const CHUNK_TOKENS: usize = 512;

    /// Samples at least `tokens` tokens from the model itself, and more while some expert has had too few.
    /// The same model always gives the same text.
    pub fn sample(
        file: &Gguf,
        model: &mut Model,
        tokens: usize,
        journal: &Journal,
        progress: Progress,
    ) -> Result<Self> {
        let length = Self::CHUNK_TOKENS.min(model.context()).min(tokens.max(2));
        let (wanted, sampler) = (tokens.div_ceil(length).max(1), TextSampler::new(file, length)?);
        let round_chunks = ROUND_CHUNKS.min(wanted);
        let journal = journal.depending_on((length, round_chunks));
        let mut all = Self::empty(sampling::NAME, length);
        while all.corpus.chunks.len() < wanted
            || all.imatrix.fewest_tokens() < MIN_EXPERT_TOKENS && all.corpus.chunks.len() < MAX_EXTENSION * wanted
        {
            let done = all.corpus.chunks.len();
            let chunks = done..done + round_chunks;
            let total = wanted.next_multiple_of(round_chunks).max(chunks.end) * length;
            let sample = || sampler.sample(model, chunks, &|tokens| progress(done * length + tokens, total));
            all.add(Self::journaled(&journal, &format!("sampled-{done}"), sample)?);
        }
        Ok(all)
    }

    /// Measures the imatrix of a given text.
    pub fn measure(model: &mut Model, corpus: &Corpus, journal: &Journal, progress: Progress) -> Result<Self> {
        let mut all = Self::empty(&corpus.name, corpus.chunks[0].len());
        let journal = journal.depending_on_corpus(corpus);
        for (done, chunks) in (0..).step_by(ROUND_CHUNKS).zip(corpus.chunks.chunks(ROUND_CHUNKS)) {
            let measure = || {
                let part = Corpus { name: corpus.name.clone(), chunks: chunks.to_vec() };
                let imatrix = calibrate(model, &part, &|index, _| progress(done + index, corpus.chunks.len()))?;
                Ok(Self { corpus: part, imatrix })
            };
            all.add(Self::journaled(&journal, &format!("measured-{done}"), measure)?);
        }
        Ok(all)
    }

    fn empty(name: &str, length: usize) -> Self {
        Self { corpus: Corpus { name: name.to_owned(), chunks: Vec::new() }, imatrix: Imatrix::new(name, 0, length) }
    }

    fn add(&mut self, round: Self) {
        self.corpus.chunks.extend(round.corpus.chunks);
        self.imatrix.merge(round.imatrix);
    }

    /// A round is always read from its entry, so that a resumed run has the same values as any other.
    fn journaled(journal: &Journal, name: &str, work: impl FnOnce() -> Result<Self>) -> Result<Self> {
        let entry = match journal.get(name) {
            Some(entry) => entry,
            None => {
                let Self { corpus, imatrix } = work()?;
                let (mut metadata, tensors): (Metadata, _) = imatrix.to_gguf()?;
                metadata.set("tokens", corpus.chunks.concat());
                journal.put(name, metadata, &tensors)?
            }
        };
        let tokens: Vec<u32> = entry.metadata().require("tokens").map_err(packwise_gguf::FormatError::from)?;
        let imatrix = Imatrix::from_gguf(&entry)?;
        let chunks = tokens.chunks(imatrix.chunk_size().max(1)).map(<[u32]>::to_vec).collect();
        Ok(Self { corpus: Corpus { name: String::new(), chunks }, imatrix })
    }
}
