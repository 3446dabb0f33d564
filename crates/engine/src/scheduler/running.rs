//! A running job: its sequence, and its part in the current step.

use super::speculation::Draft;
use super::{Client, Job};
use crate::model::Progress;
use crate::{Feed, Image, Model, PAGE_TOKENS, Result, Sequence, Want};

pub(super) struct Running<C> {
    pub job: Job<C>,
    pub sequence: Sequence,
    /// How many of its tokens this step computes. Its draft tokens follow them.
    pub num_scheduled: usize,
    pub draft: Draft,
    /// The state to roll back to after a rejected draft token, if the sequence cannot be truncated.
    pub snapshot: Option<Sequence>,
    state: ClientState,
}

#[derive(Clone, Copy, PartialEq)]
enum ClientState {
    Ready,
    /// It has sampled a token, and [`Client::has_ended`] has not been called for it yet.
    Sampled,
    Ended,
}

impl<C> Running<C> {
    pub fn new(job: Job<C>, sequence: Sequence) -> Self {
        Self { job, sequence, num_scheduled: 0, draft: Draft::new(), snapshot: None, state: ClientState::Ready }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.job.tokens
    }

    /// How many of its tokens are not in the KV cache yet.
    pub fn num_uncomputed(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// Whether prefill is over and this step yields a token.
    pub fn is_decoding(&self) -> bool {
        self.job.tokens.len() > self.job.prompt_length && self.num_scheduled == self.num_uncomputed()
    }

    /// The image that must be encoded before it can go on.
    pub fn awaited_image(&self) -> Option<&Image> {
        let (start, image) = self.job.images.next_to_encode(self.sequence.len())?;
        (start <= self.sequence.len()).then_some(image)
    }

    /// How many tokens it can compute next, if it should compute `wanted`.
    pub fn chunk(&self, wanted: usize) -> usize {
        let (images, start) = (&self.job.images, self.sequence.len());
        let unencoded = images.next_to_encode(start).map_or(usize::MAX, |(first, _)| first.max(start));
        let end = unencoded.min(start + wanted);
        if end == start { 0 } else { images.chunk_end(start..end) - start }
    }

    pub fn has_ended(&self) -> bool {
        self.state == ClientState::Ended
    }

    /// The cache memory that it holds once all its tokens are computed, plus one more page.
    pub fn reserved_bytes(&self) -> usize {
        self.sequence.bytes() + self.sequence.bytes_to_extend(self.num_uncomputed() + PAGE_TOKENS)
    }

    /// The memory that this step may add.
    pub fn step_bytes(&self) -> usize {
        self.sequence.bytes_to_extend(self.num_scheduled + self.draft.num_verified)
    }

    pub fn discard_draft(&mut self) {
        self.draft.verify(&[]);
        self.snapshot = None;
    }

    /// Appends the sampled tokens, and removes rejected draft tokens from the cache.
    fn advance(&mut self, sampled: &[u32]) -> Result<()> {
        self.job.draft_stats.checked += self.draft.num_verified;
        let (checked, accepted) = (self.draft.num_verified, self.draft.verify(sampled));
        self.job.draft_stats.accepted += accepted;
        let num_valid = self.job.tokens.len() + accepted;
        self.job.extend(sampled);
        self.job.images.release(self.sequence.len());
        match self.snapshot.take() {
            Some(snapshot) if accepted < checked && !self.sequence.can_truncate(num_valid) => self.sequence = snapshot,
            _ => self.sequence.truncate(num_valid)?,
        }
        Ok(())
    }
}

impl<C: Client> Running<C> {
    /// How many of the largest logits it needs from each of this step's rows.
    fn candidates(&self) -> Option<usize> {
        let candidates = self.job.client.candidates().filter(|_| !self.job.wants_prompt_logits())?;
        Some(candidates.saturating_add(self.draft.num_verified))
    }

    /// Calls [`Client::has_ended`] for the last token, unless that has been done.
    pub fn check_stop(&mut self) {
        self.state.check_stop(&mut self.job.client);
    }
}

impl ClientState {
    fn check_stop(&mut self, client: &mut impl Client) {
        if *self == Self::Sampled {
            *self = if client.has_ended() { Self::Ended } else { Self::Ready };
        }
    }
}

/// Passes one job's rows of logits to its client.
pub(super) struct LogitsReader<'a, C> {
    feed: usize,
    job: &'a mut Job<C>,
    state: &'a mut ClientState,
    draft_tokens: &'a [u32],
    sampled: Vec<u32>,
}

impl<C: Client> LogitsReader<'_, C> {
    fn read(&mut self, position: usize, logits: &[f32]) {
        let Job { client, tokens, num_scored, scores_prompt, prompt_length, .. } = self.job;
        if let Some(&token) = tokens.get(position + 1) {
            // Any other row is being recomputed, after a preemption or a rollback.
            if *scores_prompt && position == *num_scored && position + 1 < *prompt_length {
                client.prompt_token(token, logits);
                *num_scored += 1;
            }
            return;
        }
        let drafted = &self.draft_tokens[..position + 1 - tokens.len()];
        if self.sampled != drafted {
            // An earlier draft token was rejected, so this row is of no use.
            return;
        }
        self.state.check_stop(client);
        if *self.state == ClientState::Ready {
            let token = client.next_token(logits);
            self.sampled.extend(token);
            *self.state = if token.is_some() { ClientState::Sampled } else { ClientState::Ended };
        }
    }
}

/// Applies a function to each reader, in turn or in parallel.
pub(super) type ForEach<'a, C> = &'a dyn Fn(&mut [LogitsReader<C>], &(dyn Fn(&mut LogitsReader<C>) + Sync));

/// Runs one forward pass over the jobs' scheduled tokens and draft tokens.
pub(super) fn forward<C: Client>(model: &mut Model, jobs: &mut [&mut Running<C>], for_each: ForEach<C>) -> Result<()> {
    let input = |job: &Running<C>| {
        let start = job.sequence.len();
        let scheduled = &job.tokens()[start..][..job.num_scheduled];
        (start, scheduled.iter().copied().chain(job.draft.tokens()).collect::<Vec<_>>())
    };
    let inputs: Vec<_> = jobs.iter().map(|job| input(job)).collect();
    // The feeds read the images while the readers hold the jobs.
    let images: Vec<_> = jobs.iter_mut().map(|running| std::mem::take(&mut running.job.images)).collect();
    let (mut feeds, mut readers, mut candidates) = (Vec::new(), Vec::new(), Some(0));
    for ((running, (_, input_ids)), images) in jobs.iter_mut().zip(&inputs).zip(&images) {
        let want = if running.job.wants_prompt_logits() || running.draft.num_verified > 0 {
            Want::All
        } else if running.num_scheduled == running.num_uncomputed() {
            Want::Last
        } else {
            Want::Nothing
        };
        if want != Want::Nothing {
            candidates = candidates.zip(running.candidates()).map(|(others, own)| own.max(others));
        }
        let Running { job, sequence, num_scheduled, state, .. } = running;
        feeds.push(Feed::new(sequence, input_ids, want).with_images(images));
        readers.push(LogitsReader {
            feed: readers.len(),
            job,
            state,
            draft_tokens: &input_ids[*num_scheduled..],
            sampled: Vec::new(),
        });
    }
    let check_stop = |reader: &mut LogitsReader<C>| reader.state.check_stop(&mut reader.job.client);
    let (vocabulary, queues) = (model.vocabulary(), model.is_async());
    let outcome = model.forward_reporting(&mut feeds, None, candidates, &mut |progress| match progress {
        Progress::Queued if queues => for_each(&mut readers, &check_stop),
        Progress::Queued => {}
        Progress::Rows(owners, logits) => for_each(&mut readers[owners[0].0..=owners[owners.len() - 1].0], &|reader| {
            for (&(feed, position), row) in owners.iter().zip(logits.chunks_exact(vocabulary)) {
                if feed == reader.feed {
                    reader.read(position, row);
                }
            }
            // On a GPU this waits until the next step is under way.
            if !queues {
                check_stop(reader);
            }
        }),
    });

    let sampled: Vec<Vec<u32>> = readers.into_iter().map(|reader| reader.sampled).collect();
    jobs.iter_mut().zip(images).for_each(|(running, images)| running.job.images = images);
    if let Err(error) = outcome {
        // The clients have seen these tokens, so a job that goes on must have them.
        jobs.iter_mut().zip(&sampled).for_each(|(running, sampled)| running.job.extend(sampled));
        return Err(error);
    }
    let (hidden, mut row) = (model.description().blueprint().hidden, 0);
    for ((running, sampled), (start, input_ids)) in jobs.iter_mut().zip(sampled).zip(&inputs) {
        if let Some(states) = &model.hidden_states {
            running.draft.add_states(*start, &states.outputs[row * hidden..][..input_ids.len() * hidden], hidden);
        }
        row += input_ids.len();
        running.advance(&sampled)?;
    }
    Ok(())
}
