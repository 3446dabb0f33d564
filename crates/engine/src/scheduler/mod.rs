//! Continuous batching: decides which tokens of which requests go into each forward pass. It sees no tensors and
//! no text.
//!
//! A step gives every generating request one token, and spends a bounded number more on the oldest unread prompts.
//! When memory runs short, saved prefixes go first, and then guesses; then the youngest request gives its pages back
//! and waits, to be read again later. Logits do not depend on batch or chunking, so none of this changes any token.

mod job;
mod prefixes;
mod running;
mod speculation;

use std::collections::VecDeque;
use std::time::Instant;

use packwise_gguf::Gguf;
use packwise_kernels::Pool;

pub use self::job::{Client, Guesses, Job};
use self::prefixes::Prefixes;
use self::running::{ClientThreads, Running};
pub use self::speculation::Speculation;
use self::speculation::Speculator;
use crate::model::CHUNK_TOKENS;
use crate::{Error, Model, Options, Result, Want};

/// The prompt tokens in a step that others are waiting on for their next token.
const SHARED_STEP_TOKENS: usize = 96;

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
    speculator: Option<Speculator>,
    client_threads: Option<ClientThreads<C>>,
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
            speculator: None,
            client_threads: None,
            preemptions: 0,
        }
    }

    /// Makes steps check guesses at the tokens to come. `file` and `options` are those of the scheduler's model.
    /// A second model's cache has a limit of its own, as large as the first one's.
    pub fn speculating(mut self, how: &Speculation, file: &Gguf, options: &Options) -> Result<Self> {
        self.speculator = Speculator::new(how, &mut self.model, file, options, self.limits)?;
        self.running.iter_mut().for_each(|running| running.draft = speculation::Draft::new());
        Ok(self)
    }

    /// Lets the clients of a step take their logits on the model's threads, side by side, so that the time for
    /// sampling and grammar masks does not grow with the batch.
    pub fn sampling_in_parallel(mut self) -> Result<Self>
    where
        C: Send,
    {
        self.client_threads = Some(ClientThreads::new(Pool::shared(self.model.threads())?));
        Ok(self)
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
        self.guess()?;
        self.make_room();
        self.forward()?;
        let context = self.context;
        self.retire(|running| running.has_ended() || running.job.tokens.len() > context);
        Ok(std::mem::take(&mut self.over))
    }

    fn retire(&mut self, is_over: impl Fn(&Running<C>) -> bool) {
        for mut running in self.running.extract_if(.., |running| is_over(running)) {
            running.review();
            let Running { job, sequence, draft, .. } = running;
            if let Some(speculator) = &mut self.speculator {
                speculator.save(&job.tokens, draft);
            }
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
        let mut new = Running::new(job, sequence);
        let demand: usize = self.running.iter().chain([&new]).map(Running::demand).sum();
        if demand > self.limits.memory && !self.running.is_empty() {
            self.waiting.push_front(new.job);
            return false;
        }
        new.job.cached.get_or_insert(new.sequence.len());
        self.running.push(new);
        true
    }

    fn guess(&mut self) -> Result<()> {
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        speculator.plan(&mut self.model, &mut self.running, self.context)?;
        for running in self.running.iter_mut().filter(|running| running.draft.checked > 0) {
            running.snapshot = (!self.model.can_always_truncate()).then(|| running.sequence.clone());
        }
        Ok(())
    }

    fn make_room(&mut self) {
        loop {
            let growth: usize = self.running.iter().map(Running::growth).sum();
            if self.model.usage().bytes + growth <= self.limits.memory {
                return;
            }
            if self.prefixes.evict() {
                continue;
            }
            if let Some(running) = self.running.iter_mut().rfind(|running| running.draft.checked > 0) {
                running.drop_guesses();
                continue;
            }
            // One job always fits, since the context is no longer than the memory holds.
            let [_, _, ..] = self.running[..] else { return };
            let mut youngest = self.running.remove(self.running.len() - 1);
            youngest.review();
            if youngest.has_ended() {
                self.over.push((youngest.job, Ok(())));
            } else {
                self.waiting.push_front(youngest.job);
                self.preemptions += 1;
            }
        }
    }

    fn forward(&mut self) -> Result<()> {
        let mut jobs: Vec<_> = self.running.iter_mut().filter(|running| running.share > 0).collect();
        if jobs.is_empty() {
            return Ok(());
        }
        let rows = jobs.iter().map(|running| running.share + running.draft.checked).sum();
        let is_decoding = jobs.iter().all(|running| running.is_generating());
        let speculator = self.speculator.as_mut().filter(|speculator| is_decoding && speculator.is_timed);
        let timed = speculator.map(|speculator| (speculator, Instant::now()));
        running::forward(&mut self.model, &mut jobs, self.client_threads.as_ref())?;
        if let Some((speculator, start)) = timed {
            speculator.record_step(rows, start.elapsed());
        }
        for running in jobs {
            if self.prefixes.wants_snapshots() && running.job.boundaries.contains(&running.sequence.len()) {
                self.prefixes.save(&running.job.tokens, running.sequence.clone());
            }
        }
        Ok(())
    }
}
