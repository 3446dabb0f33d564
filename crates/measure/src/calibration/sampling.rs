//! Samples calibration text from a model: documents and chat turns, each from a different opening.

use std::collections::VecDeque;
use std::ops::Range;

use packwise_engine::{Feed, Model, Sampler, Sampling, Sequence, Want};
use packwise_gguf::Gguf;
use packwise_text::{ChatInput, ChatTemplate, Message, Role, Tokenizer};

use super::Calibration;
use super::imatrix::ImatrixCollector;
use crate::{Corpus, Error, Result};

pub(super) const NAME: &str = "text sampled from the model";
/// One on each line, written for this purpose by a model. A line that starts with `? ` is a user's message.
const OPENINGS: &str = include_str!("openings.txt");
/// The most tokens that follow one opening.
const PASSAGE_TOKENS: usize = 224;
/// Once the openings are used up, every other passage starts with this many random tokens, to reach other experts.
const RANDOM_TOKENS: usize = 2;
const TOP_K: usize = 200;
/// Chunks are sampled side by side, as many as have KV caches of this size together.
const KV_BYTES: usize = 1_700_000_000;

pub(super) struct TextSampler {
    tokenizer: Tokenizer,
    /// Each opening's tokens.
    openings: Vec<Vec<u32>>,
    chunk_tokens: usize,
}

/// One chunk in the making.
struct Writer {
    sequence: Sequence,
    tokens: Vec<u32>,
    sampler: Sampler,
    random: fastrand::Rng,
    /// The index of the next passage, over all chunks.
    passage: usize,
    /// What is still to be fed of an opening.
    opening: VecDeque<u32>,
    sampled: usize,
}

impl TextSampler {
    pub fn new(file: &Gguf, chunk_tokens: usize) -> Result<Self> {
        let tokenizer = Tokenizer::from_gguf(file)?;
        // A file is worth converting even if only another program can render its template.
        let template = ChatTemplate::from_metadata(file.metadata(), &tokenizer).ok().flatten();
        let as_chat = |question: &str| {
            let mut chat = ChatInput::default();
            chat.messages.push(Message::new(Role::User, question));
            Some(template.as_ref()?.apply(&tokenizer, &chat).ok()?.ids)
        };
        let as_text = |question: &str| tokenizer.encode_plain(&format!("Question: {question}\nAnswer:"));
        let encode = |line: &str| match line.strip_prefix("? ") {
            Some(question) => as_chat(question).unwrap_or_else(|| as_text(question)),
            None => tokenizer.encode_plain(&line.replace("\\n", "\n")),
        };
        let openings = OPENINGS.lines().map(encode).collect();
        Ok(Self { tokenizer, openings, chunk_tokens })
    }

    /// Writes the chunks with these indices, and measures their imatrix on the way. `progress` is told the tokens so far.
    pub fn sample(&self, model: &mut Model, chunks: Range<usize>, progress: &dyn Fn(usize)) -> Result<Calibration> {
        let side_by_side =
            (KV_BYTES / model.sequence().bytes_to_extend(self.chunk_tokens).max(1)).clamp(1, chunks.len());
        let (mut collector, mut finished) = (ImatrixCollector::new(model), Vec::new());
        for first in chunks.clone().step_by(side_by_side) {
            let indices = first..chunks.end.min(first + side_by_side);
            let mut writers: Vec<Writer> = indices.map(|index| self.writer(model, index)).collect();
            for position in 0..self.chunk_tokens {
                progress(finished.len() * self.chunk_tokens + position * writers.len());
                let mut feeds = Vec::new();
                for Writer { sequence, tokens, .. } in &mut writers {
                    feeds.push(Feed::new(sequence, &tokens[position..], Want::Last));
                }
                let mut rows = Vec::new();
                model.forward_each(&mut feeds, Some(&mut collector), |_, _, logits| rows.push(logits.to_vec()))?;
                for (writer, logits) in writers.iter_mut().zip(rows) {
                    self.extend(writer, &logits)?;
                }
            }
            finished.extend(writers.into_iter().map(|writer| writer.tokens[..self.chunk_tokens].to_vec()));
        }
        model.release_unused();
        let corpus = Corpus { name: NAME.to_owned(), chunks: finished };
        Ok(Calibration { imatrix: collector.finish(&corpus)?, corpus })
    }

    fn writer(&self, model: &Model, index: usize) -> Writer {
        let mut sampling = Sampling::default();
        (sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p) = (1.0, TOP_K, 1.0, 0.0);
        sampling.seed = Some(index as u64);
        let mut writer = Writer {
            sequence: model.sequence(),
            tokens: Vec::new(),
            sampler: Sampler::new(sampling, &[]),
            random: fastrand::Rng::with_seed(index as u64),
            passage: index * self.chunk_tokens.div_ceil(PASSAGE_TOKENS),
            opening: VecDeque::new(),
            sampled: 0,
        };
        self.begin_passage(&mut writer, model.vocabulary());
        writer.tokens.push(writer.opening.pop_front().unwrap_or(0));
        writer
    }

    fn begin_passage(&self, writer: &mut Writer, vocabulary: usize) {
        writer.opening = self.openings[writer.passage % self.openings.len()].clone().into();
        if writer.passage >= self.openings.len() && writer.random.bool() {
            let ids = 0..vocabulary.min(self.tokenizer.vocabulary_size()) as u32;
            writer.opening = self.tokenizer.encode_plain("").into();
            writer.opening.extend((0..RANDOM_TOKENS).map(|_| writer.random.u32(ids.clone())));
        }
        (writer.passage, writer.sampled) = (writer.passage + 1, 0);
    }

    /// Adds the next token of an opening, or one that is sampled from `logits`.
    fn extend(&self, writer: &mut Writer, logits: &[f32]) -> Result<()> {
        if let Some(token) = writer.opening.pop_front() {
            writer.tokens.push(token);
            return Ok(());
        }
        let token = writer.sampler.sample(logits).ok_or(Error::NotFinite)?;
        writer.tokens.push(token);
        writer.sampled += 1;
        if writer.sampled == PASSAGE_TOKENS || self.tokenizer.end_ids().contains(&token) {
            self.begin_passage(writer, logits.len());
        }
        Ok(())
    }
}
