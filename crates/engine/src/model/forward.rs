//! The forward pass: checks the feeds, cuts them into batches and returns their logits.

use std::ops::Range;

use packwise_arch::blueprint::ImageAttention;

use super::{Feed, Model, Want};
use crate::batch::RowValues;
use crate::runner::GraphRunner;
use crate::{Error, Observer, PAGE_TOKENS, PromptImages, Result};

/// The most tokens in one batch. It bounds the activation buffers, whatever the prompt's length.
pub(crate) const CHUNK_TOKENS: usize = 256;
/// The most rows of logits that exist at once. One row can be a megabyte.
pub(super) const LOGIT_ROWS: usize = 32;

/// What a forward pass reports as it goes.
pub(crate) enum Progress<'a> {
    /// The head has been submitted. On a GPU, there is time for other work until its logits come.
    Queued,
    /// Rows of logits in the feeds' order, and for each its feed's index and its token's index in that sequence.
    Rows(&'a [(usize, usize)], &'a [f32]),
}

/// Takes a batch's output rows from the graph's output. Each row comes with its feed's and its token's index.
pub(crate) type ReadOutputs<'a> = dyn FnMut(&mut GraphRunner, &[(usize, usize)]) + 'a;

impl Model {
    /// Appends each feed's tokens to its sequence, and returns the wanted rows of logits, in the feeds' order.
    ///
    /// After an error no sequence has changed, except that the model runs no more after a GPU's failure, or once a
    /// [watched](packwise_gguf::Gguf::watch) file has changed.
    pub fn forward(&mut self, feeds: &mut [Feed]) -> Result<&[f32]> {
        let mut logits = std::mem::take(&mut self.logits);
        logits.clear();
        let outcome = self.forward_each(feeds, None, |_, _, row| logits.extend_from_slice(row));
        self.logits = logits;
        outcome.map(|()| &self.logits[..])
    }

    /// Like [`forward`](Self::forward), but passes each row of logits to `receive` with its feed's index and its
    /// token's index in the sequence, so that they need never all be in memory.
    pub fn forward_each(
        &mut self,
        feeds: &mut [Feed],
        observer: Option<&mut (dyn Observer + '_)>,
        mut receive: impl FnMut(usize, usize, &[f32]),
    ) -> Result<()> {
        let vocabulary = self.vocabulary();
        self.forward_reporting(feeds, observer, None, &mut |progress| {
            if let Progress::Rows(tokens, logits) = progress {
                for (&(feed, index), row) in tokens.iter().zip(logits.chunks_exact(vocabulary)) {
                    receive(feed, index, row);
                }
            }
        })
    }

    /// With `candidates`, all but that many of a row's largest logits may be reported as minus infinity.
    pub(crate) fn forward_reporting(
        &mut self,
        feeds: &mut [Feed],
        observer: Option<&mut (dyn Observer + '_)>,
        candidates: Option<usize>,
        report: &mut dyn FnMut(Progress),
    ) -> Result<()> {
        let head = self.head.clone().ok_or(Error::NoLogits)?;
        let file = self.file.clone();
        self.run(feeds, observer, &mut |runner, tokens| {
            for (group, tokens) in tokens.chunks(LOGIT_ROWS).enumerate() {
                let first_row = group * LOGIT_ROWS;
                runner.run_head(&head, first_row..first_row + tokens.len());
                if let Some(count) = candidates {
                    runner.backend.keep_largest(head.output, count);
                }
                runner.backend.submit();
                report(Progress::Queued);
                if file.check_unchanged().is_ok() {
                    report(Progress::Rows(tokens, runner.backend.read(head.output)));
                }
            }
        })
    }

    /// Checks tokens that are to follow `length` others.
    pub(crate) fn check(&self, length: usize, tokens: &[u32], want: Want) -> Result<()> {
        let vocabulary = self.vocabulary();
        if tokens.is_empty() && want == Want::Last {
            return Err(Error::NoTokens);
        }
        if length + tokens.len() > self.context {
            return Err(Error::Context { tokens: length + tokens.len(), context: self.context });
        }
        match tokens.iter().find(|&&token| token as usize >= vocabulary) {
            Some(&token) => Err(Error::Token { token, vocabulary }),
            None => Ok(()),
        }
    }

    fn check_feed(&self, feed: &Feed) -> Result<()> {
        if !feed.sequence.belongs_to(&self.cache) {
            return Err(Error::ForeignSequence);
        }
        self.check(feed.sequence.len(), feed.tokens, feed.want)?;

        let (tokens, hidden) = (feed.tokens.len(), self.description.blueprint().hidden);
        if let Some(embeddings) = feed.embeddings.filter(|embeddings| embeddings.len() != tokens * hidden) {
            return Err(Error::EmbeddingsLength { values: embeddings.len(), tokens, hidden });
        }
        if let Some(images) = feed.images {
            images.check(feed.sequence.len()..feed.sequence.len() + tokens, self)?;
        }
        let end = match feed.positions {
            Some(positions) if positions.len() != tokens => {
                return Err(Error::PositionsLength { positions: positions.len(), tokens });
            }
            Some(positions) => positions.as_flattened().iter().max().map_or(0, |&last| last as usize + 1),
            None => feed.sequence.next_position() + tokens,
        };
        if end > self.context { Err(Error::Position { position: end - 1, context: self.context }) } else { Ok(()) }
    }

    /// Runs the model, up to its final norm, over one batch of the feeds' tokens after another.
    pub(crate) fn run(
        &mut self,
        feeds: &mut [Feed],
        mut observer: Option<&mut (dyn Observer + '_)>,
        read_outputs: &mut ReadOutputs,
    ) -> Result<()> {
        feeds.iter().try_for_each(|feed| self.check_feed(feed))?;
        if let Some(states) = &mut self.hidden_states {
            states.outputs.clear();
        }
        let mut remaining: usize = feeds.iter().map(|feed| feed.tokens.len()).sum();
        // With bidirectional attention, a text cannot be cut.
        let limit = if self.is_causal { CHUNK_TOKENS } else { remaining };
        let (mut feed, mut first_token) = (0, 0);
        while remaining > 0 {
            // Batches of even size spare a prompt just over the limit from reading all the weights for a few tokens.
            let batches = remaining.div_ceil(limit);
            let size = remaining.div_ceil(batches).next_multiple_of(PAGE_TOKENS).min(limit).min(remaining);
            self.batch.clear();
            self.output_tokens.clear();
            while self.batch.tokens.len() < size {
                let (current, start) = (&mut feeds[feed], first_token);
                let (tokens, length) = (current.tokens.len(), current.sequence.len());
                let count = (tokens - start).min(size - self.batch.tokens.len());
                let end =
                    start + current.images.map_or(count, |images| images.chunk_end(length..length + count) - length);
                self.add_to_batch(feed, current, start..end);
                if end < tokens {
                    // A sequence has only one span in a batch.
                    first_token = end;
                    break;
                }
                (feed, first_token) = (feed + 1, 0);
            }
            remaining -= self.batch.tokens.len();

            self.run_batch(0, observer.as_deref_mut(), &|| false, read_outputs)?;
        }
        Ok(())
    }

    /// As [`run`](Self::run) with all the feeds in one batch, until `should_pause` says so. It then returns a step,
    /// which the next call takes as `paused_at` instead of its feeds.
    pub(super) fn run_pausing(
        &mut self,
        feeds: &mut [Feed],
        paused_at: Option<usize>,
        should_pause: &dyn Fn() -> bool,
        read_outputs: &mut ReadOutputs,
    ) -> Result<Option<usize>> {
        if paused_at.is_none() {
            feeds.iter().try_for_each(|feed| self.check_feed(feed))?;
            self.batch.clear();
            self.output_tokens.clear();
            for (index, feed) in feeds.iter_mut().enumerate() {
                self.add_to_batch(index, feed, 0..feed.tokens.len());
            }
        }
        // A GPU's steps are only queued, so a pause would free nothing.
        let can_pause = !self.is_async();
        self.run_batch(paused_at.unwrap_or(0), None, &|| can_pause && should_pause(), read_outputs)
    }

    fn run_batch(
        &mut self,
        first_step: usize,
        observer: Option<&mut (dyn Observer + '_)>,
        should_pause: &dyn Fn() -> bool,
        read_outputs: &mut ReadOutputs,
    ) -> Result<Option<usize>> {
        let mut runner = GraphRunner {
            backend: self.backend.as_mut(),
            description: &self.description,
            graph: &self.graph,
            batch: &self.batch,
            observer,
            hidden_states: self.hidden_states.as_mut(),
        };
        if let Some(next_step) = runner.run_model(first_step, should_pause) {
            return Ok(Some(next_step));
        }
        if !self.output_tokens.is_empty() {
            read_outputs(&mut runner, &self.output_tokens);
        }
        self.end_batch().map(|()| None)
    }

    pub(super) fn end_batch(&mut self) -> Result<()> {
        self.backend.end()?;
        Ok(self.file.check_unchanged()?)
    }

    pub(super) fn add_to_batch(&mut self, feed_index: usize, feed: &mut Feed, tokens: Range<usize>) {
        let (batch, count) = (&mut self.batch, tokens.len());
        if count == 0 {
            return;
        }
        let first_output = match feed.want {
            Want::All => 0,
            Want::Last if tokens.end == feed.tokens.len() => count - 1,
            Want::Last | Want::Nothing => count,
        };
        let (first_row, length) = (batch.tokens.len(), feed.sequence.len());
        batch.output_rows.extend(first_row + first_output..first_row + count);
        self.output_tokens.extend((first_output..count).map(|token| (feed_index, length + token)));

        if let Some(embeddings) = feed.embeddings {
            let hidden = self.description.blueprint().hidden;
            batch.embeddings.rows.extend(first_row..first_row + count);
            batch.embeddings.values.extend_from_slice(&embeddings[tokens.start * hidden..tokens.end * hidden]);
        }
        match (feed.positions, feed.images) {
            (Some(positions), _) => {
                if tokens.start == 0 {
                    feed.sequence.expect_positions(positions);
                }
                batch.positions.extend_from_slice(&positions[tokens.clone()]);
            }
            (None, Some(images)) => batch.positions.extend((length..length + count).map(|slot| images.position(slot))),
            (None, None) => {
                let first = feed.sequence.next_position();
                batch.positions.extend((first..first + count).map(|position| [position as u32; _]));
            }
        }
        let separator = self.description.blueprint().pooled_head.separator;
        let first_text_end = separator.and_then(|separator| feed.tokens.iter().position(|&token| token == separator));
        batch.token_types.extend(tokens.clone().map(|index| u32::from(first_text_end.is_some_and(|end| index > end))));
        batch.tokens.extend_from_slice(&feed.tokens[tokens]);
        let attention = feed.images.map_or(ImageAttention::Causal, |images| images.attention_at(length));
        feed.sequence.extend(first_row..first_row + count, attention, batch, self.backend.as_mut());
        if let Some(images) = feed.images {
            self.add_images(images, length..length + count, first_row);
        }
    }

    /// Gives the rows from `first_row` on the values of the images in these slots.
    fn add_images(&mut self, images: &PromptImages, slots: Range<usize>, first_row: usize) {
        let (batch, hidden) = (&mut self.batch, self.description.blueprint().hidden);
        let padding = self.file.metadata().optional::<u32>("tokenizer.ggml.padding_token_id").unwrap_or(None);
        let padding = padding.filter(|&id| (id as usize) < self.description.blueprint().vocabulary).unwrap_or(0);
        for (slot, values) in images.values(slots.clone()) {
            let (row, (embedding, deepstack)) = (first_row + slot - slots.start, values.split_at(hidden));
            // Per-layer embeddings take an image's tokens for padding.
            batch.tokens[row] = padding;
            batch.embeddings.push(row, embedding);
            let layers = batch.deepstack.len().max(deepstack.len() / hidden);
            batch.deepstack.resize_with(layers, RowValues::default);
            batch
                .deepstack
                .iter_mut()
                .zip(deepstack.chunks_exact(hidden))
                .for_each(|(layer, added)| layer.push(row, added));
        }
    }
}
