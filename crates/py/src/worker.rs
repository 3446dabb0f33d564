//! Where kernels run.
//!
//! Idle threads spin for a while, torch's and ours alike, and two spinning sets slow each other down. So jobs go to
//! torch's own OpenMP threads where there are any. Each Python thread has its own [`Cpu`], so there is no lock for
//! `fork` to leave held.
#![allow(unsafe_code)]

use std::cell::RefCell;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use packwise_kernels::{Cpu, Pool};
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

/// What a [`Cpu`] was made for. Threads do not survive `fork`, so that includes the process.
#[derive(Clone, Copy, PartialEq)]
struct Setting {
    threads: usize,
    parallel: usize,
    process: u32,
}

/// Runs `work` without the GIL, on as many threads as torch would use.
pub fn run(py: Python, exact: bool, work: impl FnOnce(&mut Cpu) -> PyResult<()> + Send) -> PyResult<()> {
    thread_local!(static CPU: RefCell<Option<(Setting, Cpu)>> = const { RefCell::new(None) });
    let threads = Torch::get(py)?.get_num_threads.call0(py)?.extract::<usize>(py)?.min(Pool::MAX_THREADS);
    let setting = Setting { threads, parallel: PARALLEL.load(Relaxed), process: std::process::id() };
    py.detach(|| {
        CPU.with_borrow_mut(|slot| {
            let cpu = match slot {
                Some((made_for, cpu)) if *made_for == setting => cpu,
                _ => &mut slot.insert((setting, pool(setting).and_then(Cpu::new).map_err(refusal)?)).1,
            };
            cpu.set_exact(exact);
            work(cpu)
        })
    })
}

fn pool(Setting { threads, parallel, .. }: Setting) -> Result<Pool, packwise_kernels::Error> {
    if parallel == 0 {
        return Pool::new(threads);
    }
    // SAFETY: the package passes `borrow_threads` the address of that function, in a library that stays loaded.
    let parallel = unsafe { std::mem::transmute::<usize, Parallel>(parallel) };
    Pool::hosted(threads, Box::new(move |threads, job| launch(parallel, threads, job)))
}

/// The runtime may give fewer threads than asked, so each takes indices until none is left.
fn launch(parallel: Parallel, threads: usize, job: &(dyn Fn(usize) + Sync)) {
    unsafe extern "C" fn enter(argument: *mut c_void) {
        // SAFETY: this is `share` below, which outlives the parallel region.
        unsafe { (*argument.cast::<&(dyn Fn() + Sync)>())() }
    }
    let next = AtomicUsize::new(0);
    let indices = || std::iter::repeat_with(|| next.fetch_add(1, Relaxed)).take_while(|&index| index < threads);
    let share: &(dyn Fn() + Sync) = &|| indices().for_each(job);
    // SAFETY: the call returns once every thread has left `enter`, and the pool's jobs never unwind.
    unsafe { parallel(enter, std::ptr::from_ref(&share).cast_mut().cast(), threads as c_uint, 0) }
}
