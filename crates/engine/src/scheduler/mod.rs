//! Continuous batching: decides which tokens of which requests go into each forward pass. It sees no tensors and
//! no text.
//!
//! A step gives every generating request one token, and spends a bounded number more on the oldest unread prompts.
//! When memory runs short, saved prefixes go first; then the youngest request gives its pages back and waits, to be
//! read again later. Logits do not depend on batch or chunking, so none of this changes any request's tokens.

mod prefixes;

use std::collections::VecDeque;

use crate::model::CHUNK_TOKENS;
use crate::{Error, Feed, Model, PAGE_TOKENS, Result, Sequence, Want};
use prefixes::Prefixes;

/// The prompt tokens in a step that others are waiting on for their next token.
const SHARED_STEP_TOKENS: usize = 96;

/// Whoever a job is run for.
pub trait Client {
    /// Chooses the next token, or ends the job with `None`. A job also ends when its context is full.
    fn next_token(&mut self, logits: &[f32]) -> Option<u32>;

    /// If the job scores its prompt: each of the prompt's tokens after the first, with the logits that came before.
    fn prompt_token(&mut self, _token: u32, _logits: &[f32]) {}

    /// Asked before each step.
    fn is_cancelled(&self) -> bool {
        false
    }
}

/// A request for tokens.
#[non_exhaustive]
pub struct Job<C> {
    pub client: C,
    /// Places in the prompt from which later prompts may differ. Models that cannot go back save their state there.
    pub boundaries: Vec<usize>,
    /// Whether the client wants [`Client::prompt_token`]. No cached prefix is used then.
    pub scores_prompt: bool,
    /// The prompt, then what was generated.
    tokens: Vec<u32>,
    prompt_length: usize,
    /// How many rows of the prompt's logits the client has had.
    scored: usize,
    cached: Option<usize>,
}

impl<C> Job<C> {
    pub fn new(prompt: Vec<u32>, client: C) -> Self {
        let (prompt_length, boundaries) = (prompt.len(), Vec::new());
        Self { client, boundaries, scores_prompt: false, tokens: prompt, prompt_length, scored: 0, cached: None }
    }

    /// How many of the prompt's tokens came from the cache.
    pub fn cached_tokens(&self) -> usize {
        self.cached.unwrap_or(0)
    }

    fn is_scoring(&self) -> bool {
        self.scores_prompt && self.scored + 1 < self.prompt_length
    }
}

/// A job that is over, with the reason if it was refused.
pub type Outcome<C> = (Job<C>, Result<()>);

/// What a [`Scheduler`] may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes for the pages and states of running jobs and saved prefixes together.
    pub memory: usize,
    /// Jobs that run at once.
    pub batch: usize,
    /// Sequences kept for later prompts.
    pub prefixes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: usize::MAX, batch: 16, prefixes: 64 }
    }
}

/// What a [`Scheduler`] holds now, and has done so far.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Statistics {
    pub running: usize,
    pub waiting: usize,
    pub prefixes: usize,
    pub preemptions: u64,
}

struct Running<C> {
    job: Job<C>,
    sequence: Sequence,
    /// The tokens that it feeds in this step.
    share: usize,
}

impl<C> Running<C> {
    fn unread(&self) -> usize {
        self.job.tokens.len() - self.sequence.len()
    }

    /// The memory that it refers to once it has read all its tokens, with room to go on for a page.
    fn demand(&self) -> usize {
        self.sequence.bytes() + self.sequence.bytes_to_extend(self.unread() + PAGE_TOKENS)
    }
}

/// Runs jobs on one model.
pub struct Scheduler<C> {
    model: Model,
    limits: Limits,
    context: usize,
    /// The oldest comes first in both.
    running: Vec<Running<C>>,
    waiting: VecDeque<Job<C>>,
    over: Vec<Outcome<C>>,
    prefixes: Prefixes,
    preemptions: u64,
}

impl<C: Client> Scheduler<C> {
    pub fn new(model: Model, limits: Limits) -> Self {
        let (mut fits, mut too_many) = (0, model.context() + 1);
        while too_many - fits > 1 {
            let tokens = fits.midpoint(too_many);
            *if model.sequence().bytes_to_extend(tokens) <= limits.memory { &mut fits } else { &mut too_many } = tokens;
        }
        let prefixes = Prefixes::new(limits.prefixes, model.can_always_truncate());
        Self {
            model,
            limits,
            context: fits,
            running: Vec::new(),
            waiting: VecDeque::new(),
            over: Vec::new(),
            prefixes,
            preemptions: 0,
        }
    }

    pub fn model(&mut self) -> &mut Model {
        &mut self.model
    }

    /// The most tokens in one job: the model's context, or fewer if the memory limit holds fewer.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn statistics(&self) -> Statistics {
        let (running, waiting) = (self.running.len(), self.waiting.len());
        Statistics { running, waiting, prefixes: self.prefixes.len(), preemptions: self.preemptions }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.over.is_empty()
    }

    /// Queues a job. If its prompt is unfit, the next step returns it with the reason.
    pub fn submit(&mut self, job: Job<C>) {
        let (tokens, context) = (job.tokens.len(), self.context);
        match self.model.check(0, &job.tokens, Want::Last) {
            _ if tokens > context => self.over.push((job, Err(Error::Context { tokens, context }))),
            _ if !self.model.has_logits() => self.over.push((job, Err(Error::NoLogits))),
            Err(error) => self.over.push((job, Err(error))),
            Ok(()) => self.waiting.push_back(job),
        }
    }

    /// Runs one forward pass, and returns the jobs that have ended, were cancelled or were refused.
    ///
    /// It fails only if a client has chosen a token that is not in the vocabulary.
    pub fn step(&mut self) -> Result<Vec<Outcome<C>>> {
        self.retire(|running| running.job.client.is_cancelled());
        let (cancelled, waiting): (VecDeque<_>, _) = self.waiting.drain(..).partition(|job| job.client.is_cancelled());
        self.waiting = waiting;
        self.over.extend(cancelled.into_iter().map(|job| (job, Ok(()))));
        self.plan();
        self.make_room();
        self.forward()?;
        // A client that chose no token has left its job with nothing to read.
        let context = self.context;
        self.retire(|running| running.unread() == 0 || running.job.tokens.len() > context);
        Ok(std::mem::take(&mut self.over))
    }

    fn retire(&mut self, is_over: impl Fn(&Running<C>) -> bool) {
        for Running { job, sequence, .. } in self.running.extract_if(.., |running| is_over(running)) {
            self.prefixes.save(&job.tokens, sequence);
            self.over.push((job, Ok(())));
        }
    }

    /// Sets each job's share of the step. A waiting job starts only when there is time left to read it, by when it
    /// can fork from whatever the jobs ahead of it have read.
    fn plan(&mut self) {
        let someone_generates = self.running.iter().any(|running| running.job.tokens.len() > running.job.prompt_length);
        let mut room = if someone_generates { SHARED_STEP_TOKENS } else { CHUNK_TOKENS };
        let snapshots = self.prefixes.wants_snapshots();
        let mut next = 0;
        while next < self.running.len() || (room > 0 && self.start_one()) {
            let running = &mut self.running[next];
            let read = running.sequence.len();
            let stops = running.job.boundaries.iter().filter(|&&boundary| snapshots && boundary > read);
            let wanted = stops.fold(running.unread(), |wanted, boundary| wanted.min(boundary - read));
            running.share = if running.unread() == 1 { 1 } else { wanted.min(room) };
            room -= if running.unread() == 1 { 0 } else { running.share };
            next += 1;
        }
    }

    fn start_one(&mut self) -> bool {
        let Some(job) = self.waiting.pop_front_if(|_| self.running.len() < self.limits.batch) else { return false };
        // The last token is always fed, for its logits.
        let reusable = &job.tokens[..if job.is_scoring() { job.scored } else { job.tokens.len() - 1 }];
        job.boundaries.iter().filter_map(|&end| reusable.get(..end)).for_each(|prefix| self.prefixes.renew(prefix));
        let live = self.running.iter().map(|running| (&running.job.tokens[..], &running.sequence));
        let sequence = self.prefixes.longest(reusable, live).unwrap_or_else(|| self.model.sequence());
        let mut new = Running { job, sequence, share: 0 };
        let demand: usize = self.running.iter().chain([&new]).map(Running::demand).sum();
        if demand > self.limits.memory && !self.running.is_empty() {
            self.waiting.push_front(new.job);
            return false;
        }
        new.job.cached.get_or_insert(new.sequence.len());
        self.running.push(new);
        true
    }

    fn make_room(&mut self) {
        loop {
            let growth: usize = self.running.iter().map(|job| job.sequence.bytes_to_extend(job.share)).sum();
            if self.model.usage().bytes + growth <= self.limits.memory {
                return;
            }
            if self.prefixes.evict() {
                continue;
            }
            // One job always fits, since the context is no longer than the memory holds.
            let [_, _, ..] = self.running[..] else { return };
            self.waiting.push_front(self.running.remove(self.running.len() - 1).job);
            self.preemptions += 1;
        }
    }

    fn forward(&mut self) -> Result<()> {
        let (mut feeds, mut readers) = (Vec::new(), Vec::new());
        for running in self.running.iter_mut().filter(|running| running.share > 0) {
            let want = match running.share == running.unread() {
                _ if running.job.is_scoring() => Want::All,
                true => Want::Last,
                false => Want::Nothing,
            };
            let Running { job: Job { client, tokens, scored, .. }, sequence, share } = running;
            let fed = &tokens[sequence.len()..][..*share];
            feeds.push(Feed::new(sequence, fed, want));
            readers.push((client, &tokens[..], scored, None));
        }
        if feeds.is_empty() {
            return Ok(());
        }
        self.model.forward_each(&mut feeds, None, |feed, position, logits| {
            let (client, tokens, scored, chosen) = &mut readers[feed];
            match tokens.get(position + 1) {
                None => *chosen = client.next_token(logits),
                Some(&token) if position == **scored => {
                    client.prompt_token(token, logits);
                    **scored += 1;
                }
                Some(_) => {} // Read again after a preemption.
            }
        })?;
        let chosen: Vec<Option<u32>> = readers.into_iter().map(|(.., chosen)| chosen).collect();
        for (running, token) in self.running.iter_mut().filter(|running| running.share > 0).zip(chosen) {
            running.job.tokens.extend(token);
            if self.prefixes.wants_snapshots() && running.job.boundaries.contains(&running.sequence.len()) {
                self.prefixes.save(&running.job.tokens, running.sequence.clone());
            }
        }
        Ok(())
    }
}
