//! Chooses the threads that kernels run on.
//!
//! Idle threads spin for a while, torch's and ours alike, and two spinning sets slow each other down. So jobs go to
//! torch's own OpenMP threads where there are any. But an OpenMP job waits for every thread, even one that has lost
//! its core to another process, and ours does not; so while such waits are long, jobs go to threads of our own.
//!
//! Each Python thread has its own [`Cpu`], and a child process starts its own threads, so `fork` leaves no lock held.
#![allow(unsafe_code)]

use std::cell::{Cell, RefCell};
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::{Duration, Instant};

use packwise_kernels::{Cpu, ThreadPool};
use pyo3::prelude::*;

use crate::refusal;
use crate::tensor::Torch;

/// `GOMP_parallel(function, argument, threads, flags)`, which GNU's, LLVM's and Intel's runtimes export.
type Parallel = unsafe extern "C" fn(unsafe extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

static PARALLEL: AtomicUsize = AtomicUsize::new(0);

/// Runs jobs through the `GOMP_parallel` at `address` from now on, or on threads of our own if it is 0.
#[pyfunction]
pub fn borrow_threads(address: usize) {
    PARALLEL.store(address, Relaxed);
}

/// How long this Python thread has lately waited for OpenMP's threads.
#[derive(Clone, Copy, Default)]
struct StallRecord {
    total: Duration,
    stalled: Duration,
    avoid_until: Option<Instant>,
}

thread_local!(static STALLS: Cell<StallRecord> = Cell::default());

impl StallRecord {
    /// Longer than waking a thread takes, and shorter than a scheduler's time slice.
    const STALL: Duration = Duration::from_micros(700);
    const WINDOW: Duration = Duration::from_millis(100);
    const BACKOFF: Duration = Duration::from_secs(3);

    fn add(mut self, worked: Duration, waited: Duration) -> Self {
        self.total += worked + waited;
        if waited > Self::STALL.max(worked / 2) {
            self.stalled += waited;
        }
        if self.total < Self::WINDOW {
            return self;
        }
        Self { avoid_until: (self.stalled > self.total / 5).then(|| Instant::now() + Self::BACKOFF), ..Self::default() }
    }
}

/// What a [`Cpu`] was made for. Threads do not survive `fork`, so that includes the process.
#[derive(Clone, Copy, PartialEq)]
struct PoolSetting {
    threads: usize,
    parallel: usize,
    process: u32,
}

/// Runs `work` without the GIL, on as many threads as torch would use.
pub fn run(py: Python, exact: bool, work: impl FnOnce(&mut Cpu) -> PyResult<()> + Send) -> PyResult<()> {
    thread_local!(static CPU: RefCell<Option<(PoolSetting, Cpu)>> = const { RefCell::new(None) });
    let threads = Torch::get(py)?.get_num_threads.call0(py)?.extract::<usize>(py)?.min(ThreadPool::MAX_THREADS);
    let avoids_openmp = STALLS.get().avoid_until.is_some_and(|until| Instant::now() < until);
    let parallel = if avoids_openmp { 0 } else { PARALLEL.load(Relaxed) };
    let setting = PoolSetting { threads, parallel, process: std::process::id() };
    py.detach(|| {
        CPU.with_borrow_mut(|slot| {
            let cpu = match slot {
                Some((made_for, cpu)) => {
                    if *made_for != setting {
                        cpu.set_pool(pool(setting).map_err(refusal)?);
                        *made_for = setting;
                    }
                    cpu
                }
                None => &mut slot.insert((setting, pool(setting).and_then(Cpu::new).map_err(refusal)?)).1,
            };
            cpu.set_exact(exact);
            work(cpu)
        })
    })
}

fn pool(PoolSetting { threads, parallel, .. }: PoolSetting) -> Result<ThreadPool, packwise_kernels::Error> {
    if parallel == 0 {
        return ThreadPool::shared(threads);
    }
    // SAFETY: the package passes `borrow_threads` the address of that function, in a library that stays loaded.
    let parallel = unsafe { std::mem::transmute::<usize, Parallel>(parallel) };
    ThreadPool::hosted(threads, Box::new(move |threads, job| launch(parallel, threads, job)))
}

/// The runtime may give fewer threads than asked, so each takes indices until none is left.
fn launch(parallel: Parallel, threads: usize, job: &(dyn Fn(usize) + Sync)) {
    unsafe extern "C" fn enter(argument: *mut c_void) {
        // SAFETY: this is `work` below, which outlives the parallel region.
        unsafe { (*argument.cast::<&(dyn Fn() + Sync)>())() }
    }
    let next = AtomicUsize::new(0);
    let indices = || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < threads);
    thread_local!(static FINISHED: Cell<Option<Instant>> = const { Cell::new(None) });
    let work: &(dyn Fn() + Sync) = &|| {
        indices().for_each(job);
        FINISHED.set(Some(Instant::now()));
    };
    let start = Instant::now();
    // SAFETY: the call returns once every thread has left `enter`, and the pool's jobs never unwind.
    unsafe { parallel(enter, std::ptr::from_ref(&work).cast_mut().cast(), threads as c_uint, 0) };
    let finished = FINISHED.get().unwrap_or(start);
    STALLS.set(STALLS.get().add(finished - start, finished.elapsed()));
}
