//! A thread pool for jobs that last microseconds.
#![allow(unsafe_code)]

mod cores;
mod workers;

use std::any::Any;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicPtr, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, Mutex, PoisonError, TryLockError};

use self::workers::Workers;
use crate::Error;

type Job<'a> = &'a (dyn Fn(usize) + Sync);

/// Runs `job(index)` for every index below `threads`, on threads of its own, and returns when all have.
pub type Launcher = Box<dyn Fn(usize, Job) + Send + Sync>;

enum Threads {
    Own(Arc<Workers>),
    Hosted(Launcher),
}

/// The next unclaimed task of one thread's share, on a cache line of its own.
#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

/// A work-stealing thread pool that runs one job at a time.
pub struct ThreadPool {
    threads: Threads,
    count: usize,
    /// Locked for the duration of a job.
    cursors: Mutex<Vec<Cursor>>,
}

impl ThreadPool {
    pub const MAX_THREADS: usize = 1024;

    /// The number of physical cores that this process may use, given its affinity and its cgroup's quota. Efficiency
    /// cores with less than half the speed of the others are left out.
    pub fn default_threads() -> usize {
        cores::usable().min(Self::MAX_THREADS)
    }

    /// A pool of `count` threads, the caller's included.
    pub fn new(count: usize) -> Result<Self, Error> {
        Self::with_workers(count, Arc::default())
    }

    /// Like [`Self::new`], but all such pools in the process share their workers, so that one pool's idle threads do
    /// not spin on cores that another needs. Concurrent jobs run one after another.
    pub fn shared(count: usize) -> Result<Self, Error> {
        Self::with_workers(count, if count > 1 { Workers::of_process() } else { Arc::default() })
    }

    fn with_workers(count: usize, workers: Arc<Workers>) -> Result<Self, Error> {
        let pool = Self::with_threads(count, Threads::Own(Arc::clone(&workers)))?;
        workers.grow(count).map_err(Error::Spawn)?;
        Ok(pool)
    }

    /// The caller's thread and no other.
    pub(crate) fn single_threaded() -> Self {
        Self { threads: Threads::Own(Arc::default()), count: 1, cursors: Mutex::default() }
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
    /// Each thread starts on a contiguous share, which keeps its reads one long stream, and then steals from the
    /// others. If the pool is busy, as it is inside a task, the caller does all the work.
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

    /// Calls `work(index, row)` for each row of `width` items, in parallel if there are enough to gain from it.
    pub fn for_rows<T: Send>(&self, items: &mut [T], width: usize, work: impl Fn(usize, &mut [T]) + Sync) {
        const TASK_ITEMS: usize = 4096;
        assert!(width > 0 && items.len().is_multiple_of(width), "{} values are not rows of {width}", items.len());
        let rows = TASK_ITEMS.div_ceil(width);
        self.for_chunks(items, rows * width, |task, part| {
            for (index, row) in (task * rows..).zip(part.chunks_exact_mut(width)) {
                work(index, row);
            }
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
            Threads::Own(workers) => workers.run(count.min(tasks), &job),
            Threads::Hosted(launcher) => launcher(count, &job),
        }
        if let Some(panic) = failure.into_inner().unwrap_or_else(PoisonError::into_inner) {
            panic::resume_unwind(panic);
        }
    }
}
