//! A job that holds a sequence, and its part in one step.

use packwise_kernels::Pool;

use super::speculation::Draft;
use super::{Client, Job};
use crate::model::Progress;
use crate::{Feed, Model, PAGE_TOKENS, Result, Sequence, Want};

pub(super) struct Running<C> {
    pub job: Job<C>,
    pub sequence: Sequence,
    /// How many of its tokens it feeds in this step. Its guesses follow them.
    pub share: usize,
    pub draft: Draft,
    /// What a wrong guess goes back to, where the sequence cannot be cut.
    pub snapshot: Option<Sequence>,
    turn: Turn,
}

/// Where a client stands.
#[derive(Clone, Copy, PartialEq)]
enum Turn {
    Ready,
    /// It has chosen a token, and is yet to be asked whether that ends the job.
    Chosen,
    Ended,
}

impl<C> Running<C> {
    pub fn new(job: Job<C>, sequence: Sequence) -> Self {
        Self { job, sequence, share: 0, draft: Draft::new(), snapshot: None, turn: Turn::Ready }
    }

    pub fn tokens(&self) -> &[u32] {
        &self.job.tokens
    }

    pub fn unread(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// Whether it is past its prompt, and this step brings it a token.
    pub fn is_generating(&self) -> bool {
        self.job.tokens.len() > self.job.prompt_length && self.share == self.unread()
    }

    pub fn has_ended(&self) -> bool {
        self.turn == Turn::Ended
    }

    /// The memory that it refers to once it has read all its tokens, with room to go on for a page.
    pub fn demand(&self) -> usize {
        self.sequence.bytes() + self.sequence.bytes_to_extend(self.unread() + PAGE_TOKENS)
    }

    /// The memory that this step may add.
    pub fn growth(&self) -> usize {
        self.sequence.bytes_to_extend(self.share + self.draft.checked)
    }

    pub fn drop_guesses(&mut self) {
        self.draft.settle(&[]);
        self.snapshot = None;
    }

    /// Adds the chosen tokens, and takes back whatever was fed beyond them.
    fn advance(&mut self, chosen: &[u32]) -> Result<()> {
        self.job.guesses.checked += self.draft.checked;
        let (checked, accepted) = (self.draft.checked, self.draft.settle(chosen));
        self.job.guesses.accepted += accepted;
        let right = self.job.tokens.len() + accepted;
        self.job.tokens.extend(chosen);
        match self.snapshot.take() {
            Some(snapshot) if accepted < checked && !self.sequence.can_truncate(right) => self.sequence = snapshot,
            _ => self.sequence.truncate(right)?,
        }
        Ok(())
    }
}

impl<C: Client> Running<C> {
    /// Lets the client look at its last token, if it has not yet.
    pub fn review(&mut self) {
        self.turn.review(&mut self.job.client);
    }
}

impl Turn {
    fn review(&mut self, client: &mut impl Client) {
        if *self == Self::Chosen {
            *self = if client.has_ended() { Self::Ended } else { Self::Ready };
        }
    }
}

/// Takes one job's logits.
struct Reader<'a, C> {
    feed: usize,
    job: &'a mut Job<C>,
    turn: &'a mut Turn,
    guesses: &'a [u32],
    chosen: Vec<u32>,
}

impl<C: Client> Reader<'_, C> {
    fn read(&mut self, position: usize, logits: &[f32]) {
        let Job { client, tokens, scored, scores_prompt, prompt_length, .. } = self.job;
        if let Some(&token) = tokens.get(position + 1) {
            // Other rows are being read again, after a preemption or a wrong guess.
            if *scores_prompt && position == *scored && position + 1 < *prompt_length {
                client.prompt_token(token, logits);
                *scored += 1;
            }
            return;
        }
        let guessed = &self.guesses[..position + 1 - tokens.len()];
        if self.chosen != guessed {
            return;
        }
        self.turn.review(client);
        if *self.turn == Turn::Ready {
            let token = client.next_token(logits);
            self.chosen.extend(token);
            *self.turn = if token.is_some() { Turn::Chosen } else { Turn::Ended };
        }
    }
}

/// Does something with each reader, on a pool's threads.
type ForEach<C> = fn(&Pool, &mut [Reader<C>], &(dyn Fn(&mut Reader<C>) + Sync));

/// Threads for clients that may be sent to them.
pub(super) struct ClientThreads<C>(Pool, ForEach<C>);

impl<C: Send> ClientThreads<C> {
    pub fn new(pool: Pool) -> Self {
        Self(pool, |pool, readers, work| pool.for_chunks(readers, 1, |_, reader| work(&mut reader[0])))
    }
}

/// Runs one forward pass over the jobs' shares and guesses.
pub(super) fn forward<C: Client>(
    model: &mut Model,
    jobs: &mut [&mut Running<C>],
    threads: Option<&ClientThreads<C>>,
) -> Result<()> {
    let input = |job: &Running<C>| {
        let start = job.sequence.len();
        (start, job.tokens()[start..][..job.share].iter().copied().chain(job.draft.tokens()).collect::<Vec<_>>())
    };
    let inputs: Vec<_> = jobs.iter().map(|job| input(job)).collect();
    let (mut feeds, mut readers) = (Vec::new(), Vec::new());
    for (running, (_, fed)) in jobs.iter_mut().zip(&inputs) {
        let want = match running.share == running.unread() {
            _ if running.job.is_scoring() || running.draft.checked > 0 => Want::All,
            true => Want::Last,
            false => Want::Nothing,
        };
        let Running { job, sequence, share, turn, .. } = running;
        feeds.push(Feed::new(sequence, fed, want));
        readers.push(Reader { feed: readers.len(), job, turn, guesses: &fed[*share..], chosen: Vec::new() });
    }
    let for_each = |readers: &mut [Reader<C>], work: &(dyn Fn(&mut Reader<C>) + Sync)| match threads {
        Some(ClientThreads(pool, for_each)) => for_each(pool, readers, work),
        None => readers.iter_mut().for_each(work),
    };
    let review = |reader: &mut Reader<C>| reader.turn.review(&mut reader.job.client);
    let (vocabulary, queues) = (model.vocabulary(), model.queues());
    model.forward_reporting(&mut feeds, None, &mut |progress| match progress {
        Progress::Queued if queues => for_each(&mut readers, &review),
        Progress::Queued => {}
        Progress::Rows(owners, logits) => for_each(&mut readers[owners[0].0..=owners[owners.len() - 1].0], &|reader| {
            for (&(feed, position), row) in owners.iter().zip(logits.chunks_exact(vocabulary)) {
                if feed == reader.feed {
                    reader.read(position, row);
                }
            }
            // On a GPU this waits until the next step is under way.
            if !queues {
                review(reader);
            }
        }),
    })?;

    let chosen: Vec<Vec<u32>> = readers.into_iter().map(|reader| reader.chosen).collect();
    let (hidden, mut row) = (model.description().blueprint().hidden, 0);
    for ((running, chosen), (start, fed)) in jobs.iter_mut().zip(chosen).zip(&inputs) {
        if let Some(states) = &model.states {
            running.draft.add_states(*start, &states.made[row * hidden..][..fed.len() * hidden], hidden);
        }
        row += fed.len();
        running.advance(&chosen)?;
    }
    Ok(())
}
