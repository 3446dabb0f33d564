//! The thread that owns the models and steps their schedulers, sharing its time and the cache memory among them.

use std::any::Any;
use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock, PoisonError, Weak, mpsc};
use std::time::{Duration, Instant};

use packwise_engine::{EmbeddingClient, Job, Scheduler, Statistics};
use packwise_generation::Generation;
use packwise_gguf::{Gguf, Tensor};
use tokio::sync::oneshot;

use crate::catalog::Catalog;
use crate::error::ApiError;
use crate::event::ChoiceSink;
use crate::footprint::Footprint;
use crate::log::Log;
use crate::memory::trim_heap;
use crate::metrics::ModelMetrics;
use crate::terminal::printable;

pub(crate) type ModelScheduler = Scheduler<Generation<ChoiceSink>>;

/// How often paused jobs are looked at when there is nothing else to do.
const PAUSE_POLL: Duration = Duration::from_millis(5);

/// Why a model has stopped, once it has.
type Failure = Arc<OnceLock<String>>;
/// Something for the thread to do between steps.
type Command = Box<dyn FnOnce(&mut ModelRunners) + Send>;

struct ModelRunner {
    name: String,
    scheduler: ModelScheduler,
    metrics: ModelMetrics,
    failure: Failure,
    /// The most cache memory that this model may take.
    memory_limit: usize,
    /// The most that it has taken since it last released what it did not use.
    allocated: usize,
    /// `allocated`, for other threads.
    reported_bytes: Arc<AtomicUsize>,
    /// Where the model runs, for other threads. It changes if a GPU fails.
    device: Arc<Mutex<String>>,
    footprint: Footprint,
    /// The files that stay mapped after the model is unloaded.
    files: Vec<Gguf>,
    /// As they were last reported.
    statistics: Statistics,
    /// The time of its steps, on a clock that skips ahead while it is idle. The model that is furthest behind steps.
    time_used: Duration,
}

impl ModelRunner {
    fn step(&mut self) -> packwise_engine::Result<()> {
        // A step may be long, and the metrics should show the sequences that were just submitted.
        self.metrics.set_scheduler(self.scheduler.statistics());
        let start = Instant::now();
        let ended = self.scheduler.step_in_parallel()?;
        self.time_used += start.elapsed();
        self.allocated = self.allocated.max(self.cache_bytes());
        self.report();
        for outcome in ended {
            ChoiceSink::finish(Generation::finish(outcome), &self.metrics);
        }
        Ok(())
    }

    fn report(&mut self) {
        let statistics = self.scheduler.statistics();
        self.metrics.count_since(std::mem::replace(&mut self.statistics, statistics), statistics);
        self.metrics.set_cache(self.scheduler.model().usage());
        self.metrics.set_scheduler(statistics);
        self.reported_bytes.store(self.allocated, Ordering::Relaxed);
        *self.device.lock().unwrap_or_else(PoisonError::into_inner) = self.scheduler.model().device();
    }

    fn cache_bytes(&mut self) -> usize {
        self.scheduler.model().usage().bytes
    }

    /// Gives back up to `bytes` of cache memory that no running job needs.
    fn shrink(&mut self, bytes: usize) {
        let target = self.allocated.saturating_sub(bytes);
        while self.cache_bytes() > target && self.scheduler.evict() {}
        if self.cache_bytes() < self.allocated {
            self.scheduler.model().release_unused();
            trim_heap();
            self.allocated = self.cache_bytes();
            self.report();
        }
    }
}

impl Drop for ModelRunner {
    fn drop(&mut self) {
        self.metrics.set_cache(Default::default());
        self.metrics.set_scheduler(Default::default());
        self.files.iter().flat_map(Gguf::tensors).for_each(Tensor::release);
    }
}

struct ModelRunners {
    by_id: BTreeMap<usize, ModelRunner>,
    /// For the caches of all models.
    memory_budget: usize,
    /// For their caches and their weights.
    memory_bound: Option<usize>,
    /// Weak, because its models keep this thread alive.
    catalog: Weak<Catalog>,
    /// The `time_used` of the model that stepped last, before its step.
    clock: Duration,
    log: Log,
}

impl ModelRunners {
    /// Steps one model, and returns false if none has anything to do.
    fn step(&mut self) -> bool {
        let busy = self.by_id.iter().filter(|(_, runner)| runner.scheduler.has_work());
        let mut busy: Vec<usize> = busy.map(|(&id, _)| id).collect();
        busy.sort_by_key(|id| self.by_id[id].time_used);
        // If no model has room for all that it wants, the one that holds the most goes on, and will free it.
        let largest = busy.iter().copied().max_by_key(|id| self.by_id[id].allocated);
        let Some(id) = busy.iter().copied().find(|&id| self.make_room(id)).or(largest) else { return false };
        // A model whose only work was to end a cancelled job may have been unloaded to make room.
        let Some(runner) = self.by_id.get_mut(&id) else { return true };
        runner.time_used = runner.time_used.max(self.clock);
        self.clock = runner.time_used;
        runner.scheduler.set_sharing_cores(busy.len() > 1);
        self.with(id, ModelRunner::step);
        true
    }

    /// Takes from the other models the memory that this one wants, as far as their running jobs allow: first their
    /// cached prefixes, and then under a bound the idle models themselves. Returns whether that was enough.
    fn make_room(&mut self, id: usize) -> bool {
        loop {
            let Some(runner) = self.by_id.get(&id) else { return false };
            let limit = runner.memory_limit.min(self.share_of_bound(runner));
            let wanted = runner.scheduler.wanted_memory().min(limit);
            let (bound_left, held) = (self.bound_left(), self.shrink_others(id, wanted));
            if held + wanted > bound_left && self.unload_idle_model() {
                continue;
            }
            let room = self.memory_budget.min(bound_left).saturating_sub(held);
            let runner = self.by_id.get_mut(&id).expect("the model is loaded");
            if runner.allocated > room {
                runner.shrink(runner.allocated - room);
            }
            runner.scheduler.set_memory_limit(room.min(limit));
            return wanted <= room;
        }
    }

    /// Shrinks the caches of all models but `id` until `wanted` bytes are left, and returns what they still hold.
    fn shrink_others(&mut self, id: usize, wanted: usize) -> usize {
        let budget = self.memory_budget.min(self.bound_left());
        let mut others: Vec<_> =
            self.by_id.iter_mut().filter(|(other, _)| **other != id).map(|(_, runner)| runner).collect();
        others.sort_by_key(|other| other.time_used);
        let mut held: usize = others.iter().map(|other| other.allocated).sum();
        for other in others {
            let excess = (held + wanted).saturating_sub(budget);
            if excess > 0 {
                held -= other.allocated;
                other.shrink(excess);
                held += other.allocated;
            }
        }
        held
    }

    /// What the bound leaves for KV caches, beside the models that are loaded.
    fn bound_left(&self) -> usize {
        let Some(bound) = self.memory_bound else { return usize::MAX };
        bound.saturating_sub(Footprint::loaded_bytes(self.by_id.values().map(|runner| &runner.footprint)))
    }

    /// A busy model's reserve, and an equal part of what the bound has beyond the reserves of all busy models.
    fn share_of_bound(&self, runner: &ModelRunner) -> usize {
        let Some(bound) = self.memory_bound else { return usize::MAX };
        let busy = self.by_id.values().filter(|other| !other.scheduler.is_idle()).map(|other| &other.footprint);
        runner.footprint.cache_reserve + bound.saturating_sub(Footprint::busy_bytes(busy.clone())) / busy.count().max(1)
    }

    fn unload_idle_model(&mut self) -> bool {
        let unloaded = self.catalog.upgrade().and_then(|catalog| catalog.unload_least_recent());
        unloaded.inspect(|&id| self.remove(id)).is_some()
    }

    fn remove(&mut self, id: usize) {
        self.by_id.remove(&id);
        trim_heap();
    }

    /// Works on a model, unless it is gone. After an error or a panic it is dropped, which fails its requests.
    fn with(&mut self, id: usize, work: impl FnOnce(&mut ModelRunner) -> packwise_engine::Result<()>) {
        let Some(runner) = self.by_id.get_mut(&id) else { return };
        let cause = match catch_unwind(AssertUnwindSafe(|| work(runner))) {
            Ok(Ok(())) => return,
            Ok(Err(error)) => error.to_string(),
            Err(panic) => format!("a bug in packwise: {}", panic_message(&*panic)),
        };
        let message = format!("{} has stopped, and will be loaded again when it is next needed: {cause}", runner.name);
        self.log.error(printable(&message));
        runner.failure.get_or_init(|| cause);
        self.remove(id);
    }
}

fn panic_message(panic: &(dyn Any + Send)) -> &str {
    panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref().copied()).unwrap_or("it panicked")
}

fn run(commands: &mpsc::Receiver<Command>, mut runners: ModelRunners) {
    loop {
        // Collected first, so that a steady stream of commands cannot keep the models from stepping.
        for command in commands.try_iter().collect::<Vec<_>>() {
            command(&mut runners);
        }
        if runners.step() {
            continue;
        }
        let is_idle = runners.by_id.values().all(|runner| runner.scheduler.is_idle());
        match commands.recv_timeout(if is_idle { Duration::MAX } else { PAUSE_POLL }) {
            Ok(command) => command(&mut runners),
            Err(mpsc::RecvTimeoutError::Timeout) => {}
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
    }
}

/// A handle to the thread, which ends when this and every [`RunnerHandle`] are dropped.
pub(crate) struct Worker {
    commands: mpsc::Sender<Command>,
    next_id: AtomicUsize,
    pub memory_budget: usize,
}

impl Worker {
    /// The receiver resolves when the thread has ended.
    pub fn start(
        memory_budget: usize,
        memory_bound: Option<usize>,
        catalog: &Arc<Catalog>,
        log: Log,
    ) -> std::io::Result<(Self, oneshot::Receiver<()>)> {
        let (sender, commands) = mpsc::channel();
        let (alive, ended) = oneshot::channel();
        let (by_id, catalog, clock) = (BTreeMap::new(), Arc::downgrade(catalog), Duration::ZERO);
        std::thread::Builder::new().name("models".into()).spawn(move || {
            let _alive = alive;
            run(&commands, ModelRunners { by_id, memory_budget, memory_bound, catalog, clock, log });
        })?;
        Ok((Self { commands: sender, next_id: AtomicUsize::new(0), memory_budget }, ended))
    }

    /// Blocks until the thread has made room for the model's weights. `memory_limit` is the one that the scheduler was
    /// made with.
    pub fn add(
        &self,
        name: &str,
        mut scheduler: ModelScheduler,
        memory_limit: usize,
        footprint: Footprint,
        files: Vec<Gguf>,
        metrics: ModelMetrics,
    ) -> RunnerHandle {
        let (id, name, failure) = (self.next_id.fetch_add(1, Ordering::Relaxed), name.to_owned(), Failure::default());
        let handle = RunnerHandle {
            id,
            name: name.clone(),
            commands: self.commands.clone(),
            failure: failure.clone(),
            cache_bytes: Arc::default(),
            device: Arc::new(Mutex::new(scheduler.model().device())),
        };
        let time_used = Duration::ZERO;
        let runner = ModelRunner {
            name,
            scheduler,
            metrics,
            failure,
            memory_limit,
            allocated: 0,
            reported_bytes: handle.cache_bytes.clone(),
            device: handle.device.clone(),
            footprint,
            files,
            statistics: Statistics::default(),
            time_used,
        };
        let (done, added) = mpsc::channel::<()>();
        handle.send(move |runners| {
            runners.by_id.insert(id, runner);
            runners.make_room(id);
            drop(done);
        });
        let _ = added.recv();
        handle
    }
}

/// One model on the worker. Dropping it unloads the model.
pub(crate) struct RunnerHandle {
    id: usize,
    name: String,
    commands: mpsc::Sender<Command>,
    failure: Failure,
    cache_bytes: Arc<AtomicUsize>,
    device: Arc<Mutex<String>>,
}

impl RunnerHandle {
    pub fn id(&self) -> usize {
        self.id
    }

    /// The memory that the KV cache has allocated.
    pub fn cache_bytes(&self) -> usize {
        self.cache_bytes.load(Ordering::Relaxed)
    }

    /// Where the model runs, in words for the user.
    pub fn device(&self) -> String {
        self.device.lock().unwrap_or_else(PoisonError::into_inner).clone()
    }

    pub fn submit(&self, jobs: Vec<Job<Generation<ChoiceSink>>>) {
        self.with_scheduler(|scheduler| jobs.into_iter().for_each(|job| scheduler.submit(job)));
    }

    /// Dropping the future cancels the work.
    pub async fn embed(&self, texts: Vec<(Vec<u32>, usize)>) -> Result<Vec<Vec<f32>>, ApiError> {
        let (sender, vectors) = oneshot::channel();
        self.with_scheduler(move |scheduler| {
            let texts: Vec<_> = texts.iter().map(|(tokens, unpooled)| (&tokens[..], *unpooled)).collect();
            scheduler.submit_embedding(&texts, Box::new(EmbeddingSender(sender)));
        });
        vectors.await.map_err(|_| self.error())?.map_err(ApiError::Embedding)
    }

    pub fn has_failed(&self) -> bool {
        self.failure.get().is_some()
    }

    /// The error for a request that the worker has dropped.
    pub fn error(&self) -> ApiError {
        let cause = self.failure.get().map_or("its thread has ended", String::as_str).to_owned();
        ApiError::ModelFailed { model: self.name.clone(), cause }
    }

    fn with_scheduler(&self, command: impl FnOnce(&mut ModelScheduler) + Send + 'static) {
        let id = self.id;
        self.send(move |runners| {
            runners.with(id, |runner| {
                command(&mut runner.scheduler);
                Ok(())
            });
        });
    }

    /// If the thread has ended, the command is dropped, which closes the channels that its request waits on.
    fn send(&self, command: impl FnOnce(&mut ModelRunners) + Send + 'static) {
        let _ = self.commands.send(Box::new(command));
    }
}

impl Drop for RunnerHandle {
    fn drop(&mut self) {
        let id = self.id;
        self.send(move |runners| runners.remove(id));
    }
}

struct EmbeddingSender(oneshot::Sender<packwise_engine::Result<Vec<Vec<f32>>>>);

impl EmbeddingClient for EmbeddingSender {
    fn is_cancelled(&self) -> bool {
        self.0.is_closed()
    }

    fn finish(self: Box<Self>, result: packwise_engine::Result<Vec<Vec<f32>>>) {
        let _ = self.0.send(result);
    }
}
