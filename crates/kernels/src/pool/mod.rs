//! A thread pool for jobs that last microseconds.
//!
//! A decode step is a few hundred jobs in a row, so workers spin briefly between jobs and only then park. No job waits
//! for a worker to arrive: the caller starts at once, tasks go to whoever claims them, and a worker that comes late
//! finds the job closed. So a worker that is parked, pre-empted or lost to `fork` costs only its share of the speed.
#![allow(unsafe_code)]

mod cores;
mod output;

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use crate::Error;
pub(crate) use output::Output;

/// How long a worker waits for the next job before it parks.
const SPIN: Duration = Duration::from_millis(2);

/// The gate's low bits count the workers inside a job; then come these flags, then the job's number.
const INSIDE: u64 = 0xFFFF;
const OPEN: u64 = 1 << 16;
const QUIT: u64 = 1 << 17;
const NEXT_JOB: u64 = 1 << 18;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Runs `job(index)` for every index below `threads`, on threads of its own, and returns when all have.
pub type Launcher = Box<dyn Fn(usize, Job) + Send + Sync>;

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    /// Points at the caller's [`Job`] while the gate is open or anyone is inside.
    job: AtomicPtr<()>,
}

enum Threads {
    Own(Arc<Shared>, Vec<Thread>),
    Hosted(Launcher),
}

/// The next unclaimed task of one thread's share, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// Threads that share out the tasks of one job at a time.
pub struct Pool {
    threads: Threads,
    count: usize,
    /// Locked for the length of a job.
    cursors: Mutex<Vec<Cursor>>,
}

impl Pool {
    pub const MAX_THREADS: usize = 1024;

    /// The number of physical cores that this process may use, given its affinity and its cgroup's quota.
    pub fn default_threads() -> usize {
        cores::usable().min(Self::MAX_THREADS)
    }

    /// A pool of `count` threads, the caller's included.
    pub fn new(count: usize) -> Result<Self, Error> {
        let mut pool = Self::with_threads(count, Threads::Own(Arc::default(), Vec::new()))?;
        if let Threads::Own(shared, workers) = &mut pool.threads {
            for index in 1..count {
                let shared = Arc::clone(shared);
                let worker =
                    thread::Builder::new().name(format!("packwise-{index}")).spawn(move || shared.serve(index));
                workers.push(worker.map_err(Error::Spawn)?.thread().clone());
            }
        }
        Ok(pool)
    }

    /// The caller's thread and no other.
    pub(crate) fn alone() -> Self {
        Self { threads: Threads::Own(Arc::default(), Vec::new()), count: 1, cursors: Mutex::default() }
    }

    /// A pool that borrows another runtime's threads, so that two sets of spinning threads do not compete for cores.
    pub fn hosted(count: usize, launcher: Launcher) -> Result<Self, Error> {
        Self::with_threads(count, Threads::Hosted(launcher))
    }

    fn with_threads(count: usize, threads: Threads) -> Result<Self, Error> {
        if !(1..=Self::MAX_THREADS).contains(&count) {
            return Err(Error::ThreadCount(count));
        }
        Ok(Self { threads, count, cursors: Mutex::new((0..count).map(|_| Cursor::default()).collect()) })
    }

    pub fn threads(&self) -> usize {
        self.count
    }

    /// Calls `task(index)` once for each index below `tasks`.
    ///
    /// Each thread starts on a contiguous share, which keeps its reads one long stream, and then helps the others.
    /// If the pool is busy, as it is inside a task, the caller does all the work.
    pub fn for_each(&self, tasks: usize, task: impl Fn(usize) + Sync) {
        self.run(tasks, &task);
    }

    /// Calls `task(index, chunk)` for each chunk of `len` items; the last may be shorter.
    pub fn for_chunks<T: Send>(&self, items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
        let (start, total) = (AtomicPtr::new(items.as_mut_ptr()), items.len());
        self.run(total.div_ceil(len), &|index| {
            let offset = index * len;
            // SAFETY: each index is claimed once, so the chunks are disjoint parts of `items`, which stays borrowed.
            let chunk =
                unsafe { std::slice::from_raw_parts_mut(start.load(Relaxed).add(offset), len.min(total - offset)) };
            task(index, chunk);
        });
    }

    fn run(&self, tasks: usize, task: Job) {
        let count = self.count;
        let cursors = match (tasks > 1 && count > 1).then(|| self.cursors.try_lock()) {
            Some(Ok(cursors)) => cursors,
            Some(Err(TryLockError::Poisoned(cursors))) => cursors.into_inner(),
            _ => return (0..tasks).for_each(task),
        };
        let share = tasks.div_ceil(count);
        for (index, cursor) in cursors.iter().enumerate() {
            cursor.0.store(index * share, Relaxed);
        }
        let failure: Mutex<Option<Box<dyn Any + Send>>> = Mutex::new(None);
        let job = |thread: usize| {
            let claim = || {
                for owner in (thread..thread + count).map(|owner| owner % count) {
                    let (cursor, end) = (&cursors[owner].0, tasks.min((owner + 1) * share));
                    while cursor.load(Relaxed) < end {
                        let index = cursor.fetch_add(1, Relaxed);
                        if index < end {
                            task(index);
                        }
                    }
                }
            };
            if let Err(panic) = panic::catch_unwind(AssertUnwindSafe(claim)) {
                *failure.lock().unwrap_or_else(PoisonError::into_inner) = Some(panic);
            }
        };
        match &self.threads {
            Threads::Own(shared, workers) => shared.lead(&job, &workers[..workers.len().min(tasks - 1)]),
            Threads::Hosted(launcher) => launcher(count, &job),
        }
        if let Some(panic) = failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(panic);
        }
    }
}

impl Drop for Pool {
    // The workers are not joined: after `fork` they do not exist.
    fn drop(&mut self) {
        if let Threads::Own(shared, workers) = &self.threads {
            shared.gate.fetch_or(QUIT, Release);
            workers.iter().for_each(Thread::unpark);
        }
    }
}

/// Waits a moment. Every so often it offers the core to other threads, in case there are more threads than cores,
/// and then returns true.
fn pause(turns: &mut u32) -> bool {
    *turns = turns.wrapping_add(1);
    let yields = turns.is_multiple_of(128);
    if yields {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

impl Shared {
    /// Runs `job`, which must not unwind, on this thread and on every worker that arrives before it is done.
    fn lead(&self, job: Job, workers: &[Thread]) {
        self.job.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        self.gate.fetch_add(NEXT_JOB + OPEN, Release);
        workers.iter().for_each(Thread::unpark);
        job(0);
        self.gate.fetch_sub(OPEN, Relaxed);
        let mut turns = 0;
        while self.gate.load(Acquire) & INSIDE != 0 {
            pause(&mut turns);
        }
    }

    fn serve(&self, index: usize) {
        let (mut done, mut turns, mut idle_since) = (0, 0, None);
        loop {
            let gate = self.gate.load(Relaxed);
            if gate & QUIT != 0 {
                return;
            }
            if gate & OPEN != 0 && gate / NEXT_JOB != done {
                if self.gate.compare_exchange_weak(gate, gate + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: this thread entered through the open gate, after the job was stored, and `lead` does
                    // not return, so the job stays alive, until the gate is closed and everyone has left.
                    let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                    job(index);
                    self.gate.fetch_sub(1, Release);
                    (done, turns, idle_since) = (gate / NEXT_JOB, 0, None);
                }
            } else if pause(&mut turns) && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                thread::park();
                // Even if the job that woke it has closed, another is likely to follow.
                idle_since = None;
            }
        }
    }
}
