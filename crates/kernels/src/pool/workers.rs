//! The pool's worker threads.
//!
//! A decode step is a few hundred jobs in a row, so workers spin briefly between jobs and only then park. No job waits
//! for a worker to arrive: the caller starts at once, and a worker that comes late finds the job closed. So a worker
//! that is parked, pre-empted or lost to `fork` costs only its share of the speed.

use std::cell::Cell;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64, AtomicUsize};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, TryLockError, Weak};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::Job;

/// How long a worker waits for the next job before it parks.
const SPIN: Duration = Duration::from_millis(2);

/// The gate's low bits count the workers inside a job; then come these flags, then the job's number.
const INSIDE: u64 = 0xFFFF;
const OPEN: u64 = 1 << 16;
const QUIT: u64 = 1 << 17;
const NEXT_JOB: u64 = 1 << 18;

thread_local!(static IS_IN_JOB: Cell<bool> = const { Cell::new(false) });

#[derive(Default)]
struct Shared {
    gate: AtomicU64,
    /// Points at the caller's [`Job`] while the gate is open or anyone is inside.
    job: AtomicPtr<()>,
    /// How many threads that job may have, the caller's included.
    threads: AtomicUsize,
}

#[derive(Default)]
pub(super) struct Workers {
    shared: Arc<Shared>,
    /// Locked for the duration of a job.
    threads: Mutex<Vec<Thread>>,
}

impl Workers {
    /// The workers that the whole process shares, for as long as anyone holds them.
    pub fn of_process() -> Arc<Self> {
        // Threads do not survive `fork`, so a child starts its own.
        static CURRENT: Mutex<(u32, Weak<Workers>)> = Mutex::new((0, Weak::new()));
        // A `fork` may also have left the lock held forever.
        let Ok(mut current) = CURRENT.try_lock() else { return Arc::default() };
        let process = std::process::id();
        current.1.upgrade().filter(|_| current.0 == process).unwrap_or_else(|| {
            let workers = Arc::default();
            *current = (process, Arc::downgrade(&workers));
            workers
        })
    }

    /// Waits for the job in progress, unless this thread is in a job itself, which might be that one.
    fn lock(&self) -> Option<MutexGuard<'_, Vec<Thread>>> {
        match self.threads.try_lock() {
            Err(TryLockError::WouldBlock) if IS_IN_JOB.get() => None,
            Ok(threads) => Some(threads),
            Err(error) => {
                drop(error);
                Some(self.threads.lock().unwrap_or_else(PoisonError::into_inner))
            }
        }
    }

    /// Starts workers until there are enough for jobs of `count` threads.
    pub fn grow(&self, count: usize) -> std::io::Result<()> {
        let Some(mut threads) = self.lock() else { return Ok(()) };
        for index in threads.len() + 1..count {
            let shared = Arc::clone(&self.shared);
            let worker = thread::Builder::new().name(format!("packwise-{index}")).spawn(move || shared.serve(index))?;
            threads.push(worker.thread().clone());
        }
        Ok(())
    }

    /// Runs `job`, which must not unwind, on this thread and on those of `count - 1` workers that arrive in time.
    pub fn run(&self, count: usize, job: Job) {
        let Some(threads) = self.lock() else { return job(0) };
        let Shared { gate, job: current, threads: allowed } = &*self.shared;
        current.store(std::ptr::from_ref(&job).cast_mut().cast(), Relaxed);
        allowed.store(count, Relaxed);
        gate.fetch_add(NEXT_JOB + OPEN, Release);
        threads.iter().take(count - 1).for_each(Thread::unpark);
        let was_in_job = IS_IN_JOB.replace(true);
        job(0);
        IS_IN_JOB.set(was_in_job);
        gate.fetch_sub(OPEN, Relaxed);
        let mut spins = 0;
        while gate.load(Acquire) & INSIDE != 0 {
            pause(&mut spins);
        }
    }
}

impl Drop for Workers {
    // The workers are not joined: after `fork` they do not exist.
    fn drop(&mut self) {
        self.shared.gate.fetch_or(QUIT, Release);
        self.threads.get_mut().unwrap_or_else(PoisonError::into_inner).iter().for_each(Thread::unpark);
    }
}

/// One iteration of a spin loop. Every 128th yields the core, in case there are more threads than cores, and returns
/// true.
fn pause(spins: &mut u32) -> bool {
    *spins = spins.wrapping_add(1);
    let yields = spins.is_multiple_of(128);
    if yields {
        thread::yield_now()
    } else {
        std::hint::spin_loop()
    }
    yields
}

impl Shared {
    fn serve(&self, index: usize) {
        IS_IN_JOB.set(true);
        let (mut done, mut spins, mut idle_since) = (0, 0, None);
        loop {
            let gate = self.gate.load(Acquire);
            if gate & QUIT != 0 {
                return;
            }
            if gate & OPEN != 0 && gate / NEXT_JOB != done && index < self.threads.load(Relaxed) {
                if self.gate.compare_exchange_weak(gate, gate + 1, Acquire, Relaxed).is_ok() {
                    // SAFETY: this thread entered through the open gate, after the job was stored, and `run` does
                    // not return, so the job stays alive, until the gate is closed and everyone has left.
                    let job = unsafe { *self.job.load(Relaxed).cast::<Job>() };
                    job(index);
                    self.gate.fetch_sub(1, Release);
                    (done, spins, idle_since) = (gate / NEXT_JOB, 0, None);
                }
            } else if pause(&mut spins) && idle_since.get_or_insert_with(Instant::now).elapsed() > SPIN {
                thread::park();
                // Even if the job that woke it has closed, another is likely to follow.
                idle_since = None;
            }
        }
    }
}
