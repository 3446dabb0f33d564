//! Continuous batching: decides which tokens of which requests go into each forward pass. It sees no tensors and
//! no text.
//!
//! A step decodes one token for every generating request, and spends a token budget on chunked prefill of the oldest
//! prompts. When the KV cache is full, cached prefixes are evicted first, then draft tokens are discarded, and then the
//! youngest request is preempted: it frees its pages and is recomputed later. Logits do not depend on batch or
//! chunking, so none of this changes any token.

mod job;
mod prefix_cache;
mod running;
mod speculation;

use std::collections::VecDeque;
use std::time::Instant;

use packwise_gguf::Gguf;
use packwise_kernels::ThreadPool;

pub use self::job::{Client, DraftStats, Job};
use self::prefix_cache::PrefixCache;
use self::running::{ForEach, Running};
pub use self::speculation::Speculation;
use self::speculation::Speculator;
use crate::model::CHUNK_TOKENS;
use crate::{Error, Model, Options, Result, Want};

/// The prefill budget of a step that also decodes. It bounds the latency that a new prompt adds to running jobs.
const MAX_PREFILL_TOKENS_WHILE_DECODING: usize = 96;

/// A finished job, with the error if it was refused.
pub type Outcome<C> = (Job<C>, Result<()>);

/// What a [`Scheduler`] may use.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Limits {
    /// Bytes of KV cache and recurrent state, for running jobs and the prefix cache together.
    pub memory: usize,
    /// The most jobs that run at once: slots in llama.cpp, `max_num_seqs` in vLLM.
    pub batch: usize,
    /// The most sequences in the prefix cache.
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
    /// This and `waiting` are in order of arrival.
    running: Vec<Running<C>>,
    waiting: VecDeque<Job<C>>,
    finished: Vec<Outcome<C>>,
    prefix_cache: PrefixCache,
    speculator: Option<Speculator>,
    /// Made by the first `step_in_parallel`.
    pool: Option<ThreadPool>,
    preemptions: u64,
}

impl<C: Client> Scheduler<C> {
    pub fn new(model: Model, limits: Limits) -> Self {
        let context = longest_context_within(&model, limits.memory);
        let prefix_cache = PrefixCache::new(limits.prefixes, model.can_always_truncate());
        Self {
            model,
            limits,
            context,
            running: Vec::new(),
            waiting: VecDeque::new(),
            finished: Vec::new(),
            prefix_cache,
            speculator: None,
            pool: None,
            preemptions: 0,
        }
    }

    /// Turns on speculative decoding. `file` and `options` are those of the scheduler's model.
    /// A draft model's KV cache has a separate limit of the same size.
    pub fn speculating(mut self, how: &Speculation, file: &Gguf, options: &Options) -> Result<Self> {
        self.speculator = Speculator::new(how, &mut self.model, file, options, self.limits)?;
        self.running.iter_mut().for_each(|running| running.draft = speculation::Draft::new());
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
        Statistics { running, waiting, prefixes: self.prefix_cache.len(), preemptions: self.preemptions }
    }

    pub fn is_idle(&self) -> bool {
        self.running.is_empty() && self.waiting.is_empty() && self.finished.is_empty()
    }

    /// Queues a job. If its prompt is invalid, the next step returns it with the reason.
    pub fn submit(&mut self, job: Job<C>) {
        let (tokens, context) = (job.tokens.len(), self.context);
        match self.model.check(0, &job.tokens, Want::Last) {
            _ if tokens > context => self.finished.push((job, Err(Error::Context { tokens, context }))),
            _ if !self.model.has_logits() => self.finished.push((job, Err(Error::NoLogits))),
            Err(error) => self.finished.push((job, Err(error))),
            Ok(()) => self.waiting.push_back(job),
        }
    }

    /// Runs one forward pass, and returns the jobs that have ended, were cancelled or were refused.
    ///
    /// It fails only if a client has chosen a token that is not in the vocabulary.
    pub fn step(&mut self) -> Result<Vec<Outcome<C>>> {
        self.step_with(&|readers, work| readers.iter_mut().for_each(work))
    }

    /// Like `step`, but runs the clients in parallel on the model's threads, so that the time for sampling and
    /// grammar masks does not grow with the batch.
    pub fn step_in_parallel(&mut self) -> Result<Vec<Outcome<C>>>
    where
        C: Send,
    {
        let pool = self.pool.take().map_or_else(|| ThreadPool::shared(self.model.threads()), Ok)?;
        let outcomes = self.step_with(&|readers, work| pool.for_chunks(readers, 1, |_, reader| work(&mut reader[0])));
        self.pool = Some(pool);
        outcomes
    }

    fn step_with(&mut self, for_each: ForEach<C>) -> Result<Vec<Outcome<C>>> {
        self.retire(|running| running.job.client.is_cancelled());
        let (cancelled, waiting): (VecDeque<_>, _) = self.waiting.drain(..).partition(|job| job.client.is_cancelled());
        self.waiting = waiting;
        self.finished.extend(cancelled.into_iter().map(|job| (job, Ok(()))));
        self.schedule();
        self.propose_drafts()?;
        self.free_memory();
        self.forward(for_each)?;
        let context = self.context;
        self.retire(|running| running.has_ended() || running.job.tokens.len() > context);
        Ok(std::mem::take(&mut self.finished))
    }

    fn retire(&mut self, is_finished: impl Fn(&Running<C>) -> bool) {
        for mut running in self.running.extract_if(.., |running| is_finished(running)) {
            running.check_stop();
            let Running { job, sequence, draft, .. } = running;
            if let Some(speculator) = &mut self.speculator {
                speculator.save(&job.tokens, draft);
            }
            self.prefix_cache.save(&job.tokens, sequence);
            self.finished.push((job, Ok(())));
        }
    }

    /// Decides how many tokens each job computes in this step. A waiting job is admitted only while there is token
    /// budget left, so it can reuse any prefix that the jobs ahead of it have computed.
    fn schedule(&mut self) {
        let any_decoding = self.running.iter().any(|running| running.job.tokens.len() > running.job.prompt_length);
        let max_num_batched_tokens = if any_decoding { MAX_PREFILL_TOKENS_WHILE_DECODING } else { CHUNK_TOKENS };
        let mut token_budget = max_num_batched_tokens;
        let needs_snapshots = self.prefix_cache.needs_snapshots();
        let mut next = 0;
        while next < self.running.len() || (token_budget > 0 && self.admit_next()) {
            let running = &mut self.running[next];
            next += 1;
            if running.num_uncomputed() == 1 {
                // Decode, which does not count against the budget.
                running.num_scheduled = 1;
                continue;
            }
            // Chunked prefill. A chunk ends at the next boundary if a snapshot must be saved there.
            let num_computed = running.sequence.len();
            let mut chunk = running.num_uncomputed().min(token_budget);
            for &boundary in &running.job.boundaries {
                if needs_snapshots && boundary > num_computed {
                    chunk = chunk.min(boundary - num_computed);
                }
            }
            running.num_scheduled = chunk;
            token_budget -= chunk;
        }
    }

    /// Starts the oldest waiting job from its longest cached prefix, if there is a free slot and enough memory.
    fn admit_next(&mut self) -> bool {
        let Some(job) = self.waiting.pop_front_if(|_| self.running.len() < self.limits.batch) else { return false };
        // The last token is always computed, because its logits are needed.
        let num_reusable = if job.wants_prompt_logits() { job.num_scored } else { job.tokens.len() - 1 };
        let reusable = &job.tokens[..num_reusable];
        for prefix in job.boundaries.iter().filter_map(|&end| reusable.get(..end)) {
            self.prefix_cache.touch_exact(prefix);
        }
        let live = self.running.iter().map(|running| (&running.job.tokens[..], &running.sequence));
        let sequence = self.prefix_cache.longest_prefix(reusable, live).unwrap_or_else(|| self.model.sequence());
        let mut new = Running::new(job, sequence);
        let reserved_bytes: usize = self.running.iter().chain([&new]).map(Running::reserved_bytes).sum();
        if reserved_bytes > self.limits.memory && !self.running.is_empty() {
            self.waiting.push_front(new.job);
            return false;
        }
        new.job.num_cached.get_or_insert(new.sequence.len());
        self.running.push(new);
        true
    }

    fn propose_drafts(&mut self) -> Result<()> {
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        speculator.propose(&mut self.model, &mut self.running, self.context)?;
        for running in self.running.iter_mut().filter(|running| running.draft.num_verified > 0) {
            running.snapshot = (!self.model.can_always_truncate()).then(|| running.sequence.clone());
        }
        Ok(())
    }

    /// Evicts cached prefixes, then discards drafts, then preempts jobs, until the step fits the memory limit.
    fn free_memory(&mut self) {
        loop {
            let step_bytes: usize = self.running.iter().map(Running::step_bytes).sum();
            if self.model.usage().bytes + step_bytes <= self.limits.memory {
                return;
            }
            if self.prefix_cache.evict() {
                continue;
            }
            if let Some(running) = self.running.iter_mut().rfind(|running| running.draft.num_verified > 0) {
                running.discard_draft();
                continue;
            }
            // One job always fits, since the context is no longer than the memory holds.
            if self.running.len() < 2 {
                return;
            }
            let mut youngest = self.running.remove(self.running.len() - 1);
            youngest.check_stop();
            if youngest.has_ended() {
                self.finished.push((youngest.job, Ok(())));
            } else {
                self.waiting.push_front(youngest.job);
                self.preemptions += 1;
            }
        }
    }

    fn forward(&mut self, for_each: ForEach<C>) -> Result<()> {
        let mut jobs: Vec<_> = self.running.iter_mut().filter(|running| running.num_scheduled > 0).collect();
        if jobs.is_empty() {
            return Ok(());
        }
        let rows = jobs.iter().map(|running| running.num_scheduled + running.draft.num_verified).sum();
        let is_decoding = jobs.iter().all(|running| running.is_decoding());
        let speculator = self.speculator.as_mut().filter(|speculator| is_decoding && speculator.is_timed);
        let timed = speculator.map(|speculator| (speculator, Instant::now()));
        running::forward(&mut self.model, &mut jobs, for_each)?;
        if let Some((speculator, start)) = timed {
            speculator.record_step(rows, start.elapsed());
        }
        for running in jobs {
            if self.prefix_cache.needs_snapshots() && running.job.boundaries.contains(&running.sequence.len()) {
                self.prefix_cache.save(&running.job.tokens, running.sequence.clone());
            }
        }
        Ok(())
    }
}

/// The length of the longest sequence whose cache fits in `memory` bytes, by binary search.
fn longest_context_within(model: &Model, memory: usize) -> usize {
    let (mut fits, mut too_many) = (0, model.context() + 1);
    while too_many - fits > 1 {
        let tokens = fits.midpoint(too_many);
        if model.sequence().bytes_to_extend(tokens) <= memory {
            fits = tokens;
        } else {
            too_many = tokens;
        }
    }
    fits
}
