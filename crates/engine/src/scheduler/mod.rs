//! Continuous batching: decides which tokens of which requests go into each forward pass. It sees no tensors and
//! no text.
//!
//! A step decodes one token for every generating request, and spends a token budget on chunked prefill of the oldest
//! prompts. It also does a share of the next image to encode, and of the next texts to embed. When the KV cache is
//! full, cached prefixes are evicted first, then paused requests are preempted, then draft tokens are discarded, and
//! then the youngest request is preempted: it frees its pages and is recomputed later. Logits do not depend on batch or
//! chunking, so none of this changes any token.

mod embedding;
mod images;
mod job;
mod memory;
mod prefix_cache;
mod recovery;
mod running;
mod speculation;

use std::collections::VecDeque;
use std::time::Instant;

use packwise_gguf::Gguf;
use packwise_kernels::ThreadPool;

pub use self::embedding::EmbeddingClient;
use self::embedding::EmbeddingQueue;
pub use self::job::{Client, DraftStats, Job};
use self::prefix_cache::PrefixCache;
use self::recovery::GpuHistory;
use self::running::{ForEach, Running};
pub use self::speculation::Speculation;
use self::speculation::Speculator;
use crate::disk_cache::ModelDiskCache;
use crate::model::{CHUNK_TOKENS, EmbeddingBatch};
use crate::vision::ImageEncoder;
use crate::{DiskCache, Error, Model, Options, PromptImages, Result, Sequence, Want};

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
    /// Images that have been through the projector, which leaves out those that came from a cache.
    pub encoded_images: u64,
}

/// Runs jobs on one model.
pub struct Scheduler<C> {
    model: Model,
    limits: Limits,
    /// The memory limit that was last given. The one in `limits` is lower if the GPU cannot hold that much.
    memory_allowed: usize,
    gpu_history: GpuHistory,
    context: usize,
    /// This and `waiting` are in order of arrival.
    running: Vec<Running<C>>,
    waiting: VecDeque<Job<C>>,
    /// Jobs that were running until their clients paused them.
    paused: Vec<Running<C>>,
    finished: Vec<Outcome<C>>,
    embeddings: EmbeddingQueue,
    /// Made for the first image.
    image_encoder: Option<ImageEncoder>,
    prefix_cache: PrefixCache,
    disk_cache: Option<ModelDiskCache>,
    is_sharing_cores: bool,
    speculator: Option<Speculator>,
    /// Made by the first `step_in_parallel`.
    pool: Option<ThreadPool>,
    preemptions: u64,
}

impl<C: Client> Scheduler<C> {
    pub fn new(model: Model, limits: Limits) -> Self {
        let context = memory::longest_context_within(&model, limits.memory);
        let prefix_cache = PrefixCache::new(limits.prefixes, model.can_always_truncate());
        Self {
            model,
            limits,
            memory_allowed: limits.memory,
            gpu_history: GpuHistory::default(),
            context,
            running: Vec::new(),
            waiting: VecDeque::new(),
            paused: Vec::new(),
            finished: Vec::new(),
            embeddings: EmbeddingQueue::default(),
            image_encoder: None,
            prefix_cache,
            disk_cache: None,
            is_sharing_cores: false,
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

    /// Also keeps prompts on disk, and looks for them there. `file` and `options` are those of the scheduler's model.
    pub fn with_disk_cache(mut self, cache: DiskCache, file: &Gguf, options: &Options) -> Result<Self> {
        if self.model.has_logits() {
            self.disk_cache = Some(ModelDiskCache::new(cache, &mut self.model, file, options)?);
        }
        Ok(self)
    }

    /// Says whether other models wait for the cores while this one steps. If so, it keeps its steps short.
    pub fn set_sharing_cores(&mut self, is_sharing: bool) {
        self.is_sharing_cores = is_sharing;
    }

    pub fn model(&mut self) -> &mut Model {
        &mut self.model
    }

    /// The most tokens in one job: the model's context, or fewer if the memory limit holds fewer.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn statistics(&self) -> Statistics {
        let (running, waiting) = (self.running.len(), self.waiting.len() + self.paused.len());
        let encoded_images = self.image_encoder.as_ref().map_or(0, |encoder| encoder.count);
        Statistics {
            running,
            waiting,
            prefixes: self.prefix_cache.len(),
            preemptions: self.preemptions,
            encoded_images,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.paused.is_empty() && self.waiting.is_empty() && !self.has_work()
    }

    /// Whether a step would do anything. It would not if the scheduler is idle, or if all its jobs are paused.
    pub fn has_work(&self) -> bool {
        let mut held = self.waiting.iter().chain(self.paused.iter().map(|paused| &paused.job));
        let can_go_on = held.any(|job| !job.client.is_paused() || job.client.is_cancelled());
        can_go_on || !self.running.is_empty() || !self.finished.is_empty() || self.embeddings.next_batch().is_some()
    }

    /// Queues a job. If its prompt is invalid, the next step returns it with the reason.
    pub fn submit(&mut self, mut job: Job<C>) {
        let (tokens, context) = (job.tokens.len(), self.context);
        if self.disk_cache.is_some() && job.boundaries.is_empty() {
            // Otherwise a model whose cache cannot be truncated would save nothing that serves this prompt again.
            job.boundaries.push(tokens.saturating_sub(1));
        }
        // Another question about the same images diverges after them.
        job.boundaries.extend(job.images.end());
        match self.model.check(0, &job.tokens, Want::Last).and_then(|()| job.images.check_model(&self.model)) {
            _ if tokens > context => self.finished.push((job, Err(Error::Context { tokens, context }))),
            _ if !self.model.has_logits() => self.finished.push((job, Err(Error::NoLogits))),
            Err(error) => self.finished.push((job, Err(error))),
            Ok(()) => self.waiting.push_back(job),
        }
    }

    /// Queues texts to embed, which the steps then compute a part at a time. Each comes with the number of its first
    /// tokens that pooling leaves out.
    pub fn submit_embedding(&mut self, texts: &[(&[u32], usize)], client: Box<dyn EmbeddingClient>) {
        let context = self.context;
        let start = |&(text, unpooled): &(&[u32], usize)| match text.len() {
            tokens if tokens > context => Err(Error::Context { tokens, context }),
            _ => self.model.start_embedding(text, unpooled),
        };
        match texts.iter().map(start).collect::<Result<Vec<_>>>() {
            Ok(pending) if !pending.is_empty() => self.embeddings.push(pending, client),
            result => client.finish(result.map(|_| Vec::new())),
        }
    }

    /// Runs one forward pass, and returns the jobs that have ended, were cancelled or were refused.
    ///
    /// It fails if a client has chosen a token that is not in the vocabulary, or if the model [can run no
    /// more](Model::forward). If a GPU is lost, the model is loaded again, on the CPU if need be, and the jobs go on.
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
        self.try_step(for_each).or_else(|error| self.recover_from(error))?;
        Ok(std::mem::take(&mut self.finished))
    }

    fn try_step(&mut self, for_each: ForEach<C>) -> Result<()> {
        self.pause_and_resume();
        self.retire(|running| running.job.client.is_cancelled());
        let (cancelled, waiting): (VecDeque<_>, _) = self.waiting.drain(..).partition(|job| job.client.is_cancelled());
        self.waiting = waiting;
        self.finished.extend(cancelled.into_iter().map(|job| (job, Ok(()))));
        self.step_images()?;
        self.schedule();
        self.propose_drafts()?;
        self.free_memory();
        self.forward(for_each)?;
        let context = self.context;
        self.retire(|running| running.has_ended() || running.job.tokens.len() > context);
        self.step_embeddings()
    }

    fn pause_and_resume(&mut self) {
        let stays_paused =
            |running: &mut Running<C>| running.job.client.is_paused() && !running.job.client.is_cancelled();
        self.paused.extend(self.running.extract_if(.., stays_paused));
        for mut paused in std::mem::take(&mut self.paused) {
            let has_place = self.running.len() < self.limits.batch || paused.job.client.is_cancelled();
            if has_place && !stays_paused(&mut paused) {
                self.running.push(paused);
            } else {
                self.paused.push(paused);
            }
        }
    }

    fn retire(&mut self, is_finished: impl Fn(&Running<C>) -> bool) {
        for mut running in self.running.extract_if(.., |running| is_finished(running)) {
            running.check_stop();
            let Running { job, sequence, draft, .. } = running;
            if let Some(speculator) = &mut self.speculator {
                speculator.save(&job.tokens, draft);
            }
            if let Some(disk_cache) = &mut self.disk_cache {
                disk_cache.save(&mut self.model, job.cache_keys(), &sequence);
            }
            self.prefix_cache.save(job.cache_keys(), sequence);
            self.finished.push((job, Ok(())));
        }
    }

    /// The most tokens of prompts, or of texts to embed, in one step.
    fn prefill_budget(&self) -> usize {
        let any_decoding = self.running.iter().any(|running| running.job.tokens.len() > running.job.prompt_length);
        if any_decoding || self.is_sharing_cores { MAX_PREFILL_TOKENS_WHILE_DECODING } else { CHUNK_TOKENS }
    }

    /// Whether prefill should stop at a prompt's boundaries to save snapshots.
    fn needs_snapshots(&self) -> bool {
        (self.limits.prefixes > 0 || self.disk_cache.is_some()) && !self.model.can_always_truncate()
    }

    /// A batch of texts begins only when it fits beside the running jobs, or when there are none.
    fn step_embeddings(&mut self) -> Result<()> {
        self.embeddings.drop_cancelled();
        let Some(batch) = self.embeddings.next_batch() else { return Ok(()) };
        let fits = self.reserved_bytes() + self.embeddings.reserved_bytes() <= self.limits.memory;
        if !(fits || batch.has_begun() || self.running.is_empty()) {
            return Ok(());
        }
        self.make_room(batch.bytes_to_finish());
        let max_tokens = self.prefill_budget();
        self.embeddings.step(&mut self.model, max_tokens)
    }

    /// Decides how many tokens each job computes in this step. A waiting job is admitted only while there is token
    /// budget left, so it can reuse any prefix that the jobs ahead of it have computed.
    fn schedule(&mut self) {
        let (mut token_budget, needs_snapshots) = (self.prefill_budget(), self.needs_snapshots());
        let mut next = 0;
        while next < self.running.len() || (token_budget > 0 && self.admit_next()) {
            let running = &mut self.running[next];
            next += 1;
            if running.num_uncomputed() == 1 {
                // Decode, which does not count against the budget.
                running.num_scheduled = running.chunk(1);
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
            running.num_scheduled = running.chunk(chunk);
            token_budget = token_budget.saturating_sub(running.num_scheduled);
        }
    }

    /// Starts the oldest waiting job from its longest cached prefix, if there is a free slot and enough memory.
    fn admit_next(&mut self) -> bool {
        // A job whose image a running one has still to compute can reuse that, if it waits.
        let shares_image = |job: &Job<C>| {
            self.running.iter().any(|running| running.job.images.has_ahead(running.sequence.len(), &job.images))
        };
        let place = self.waiting.iter().position(|job| !job.client.is_paused() && !shares_image(job));
        let Some(place) = place.filter(|_| self.running.len() < self.limits.batch) else { return false };
        let job = self.waiting.remove(place).expect("the place is in the queue");
        // The last token is always computed, because its logits are needed.
        let num_reusable = if job.wants_prompt_logits() { job.num_scored } else { job.tokens.len() - 1 };
        let reusable = &job.cache_keys()[..num_reusable];
        for prefix in job.boundaries.iter().filter_map(|&end| reusable.get(..end)) {
            self.prefix_cache.touch_exact(prefix);
        }
        let live = self.running.iter().map(|running| (running.job.cache_keys(), &running.sequence));
        let sequence =
            self.prefix_cache.longest_prefix(reusable, &job.images, live).unwrap_or_else(|| self.model.sequence());
        let mut new = Running::new(job, sequence);
        let reserved_bytes = self.reserved_bytes() + self.embeddings.reserved_bytes() + new.reserved_bytes();
        let is_embedding = self.embeddings.next_batch().is_some_and(EmbeddingBatch::has_begun);
        if reserved_bytes > self.limits.memory && (!self.running.is_empty() || is_embedding) {
            self.waiting.insert(place, new.job);
            return false;
        }
        if let Some(restored) = self.restore(&new.job.cache_keys()[..num_reusable], &new.job.images, &new.sequence) {
            new.sequence = restored;
        }
        new.job.num_cached.get_or_insert(new.sequence.len());
        self.running.push(new);
        true
    }

    /// The longest prefix of `tokens` in the disk cache, if it is longer than `start`.
    fn restore(&mut self, mut tokens: &[u32], images: &PromptImages, start: &Sequence) -> Option<Sequence> {
        // Each failure deletes an entry, so the next prefix is shorter.
        loop {
            let length = self.disk_cache.as_ref()?.longest_prefix(&self.model, tokens);
            if length <= start.len() {
                return None;
            }
            if images.whole_prefix(length) < length {
                tokens = &tokens[..images.whole_prefix(length)];
                continue;
            }
            self.make_room(start.bytes_to_extend(length - start.len()));
            if let Some(restored) = self.disk_cache.as_ref()?.restore(&mut self.model, &tokens[..length], start) {
                return Some(restored);
            }
        }
    }

    fn propose_drafts(&mut self) -> Result<()> {
        let Some(speculator) = &mut self.speculator else { return Ok(()) };
        speculator.propose(&mut self.model, &mut self.running, self.context)?;
        for running in self.running.iter_mut().filter(|running| running.draft.num_verified > 0) {
            running.snapshot = (!self.model.can_always_truncate()).then(|| running.sequence.clone());
        }
        Ok(())
    }

    fn forward(&mut self, for_each: ForEach<C>) -> Result<()> {
        let needs_snapshots = self.needs_snapshots();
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
            if needs_snapshots && running.job.boundaries.contains(&running.sequence.len()) {
                if let Some(disk_cache) = &mut self.disk_cache {
                    disk_cache.save(&mut self.model, running.job.cache_keys(), &running.sequence);
                }
                self.prefix_cache.save(running.job.cache_keys(), running.sequence.clone());
            }
        }
        Ok(())
    }
}
