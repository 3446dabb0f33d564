use std::collections::HashSet;
use std::panic::{self, AssertUnwindSafe};
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::{Barrier, Mutex};
use std::thread;

use packwise_kernels::ThreadPool;

#[test]
fn every_task_runs_once_whatever_the_thread_count() {
    let hosted = ThreadPool::hosted(
        3,
        Box::new(|count, job| thread::scope(|s| (0..count).for_each(|i| drop(s.spawn(move || job(i)))))),
    );
    for pool in [ThreadPool::new(1), ThreadPool::new(2), ThreadPool::new(9), hosted] {
        let pool = pool.unwrap();
        for len in 0..200 {
            let mut items = vec![0; len];
            pool.for_chunks(&mut items, 3, |index, chunk| chunk.iter_mut().for_each(|item| *item += index + 1));
            assert!(items.iter().enumerate().all(|(at, &item)| item == at / 3 + 1));
        }
    }
}

#[test]
fn a_job_inside_a_job_runs_on_its_caller() {
    let (pool, total) = (ThreadPool::new(2).unwrap(), AtomicUsize::new(0));
    pool.for_each(5, |_| pool.for_each(7, |index| _ = total.fetch_add(index, Relaxed)));
    assert_eq!(total.into_inner(), 5 * 21);
}

#[test]
fn shared_pools_use_the_same_threads_and_keep_to_their_own_count() {
    let [large, small] = [4, 2].map(|count| ThreadPool::shared(count).unwrap());
    let threads_of = |pool: &ThreadPool| {
        let (seen, all) = (Mutex::new(HashSet::new()), Barrier::new(pool.threads()));
        pool.for_each(20 * pool.threads(), |_| {
            let is_new = seen.lock().unwrap().insert(thread::current().id());
            if is_new {
                all.wait();
            }
        });
        seen.into_inner().unwrap()
    };
    let (of_large, of_small) = (threads_of(&large), threads_of(&small));
    assert!(of_large.len() == 4 && of_small.len() == 2 && of_small.is_subset(&of_large));

    let total = AtomicUsize::new(0);
    let nested = |outer: &ThreadPool, inner: &ThreadPool| {
        outer.for_each(50, |_| inner.for_each(3, |_| _ = total.fetch_add(1, Relaxed)))
    };
    thread::scope(|scope| {
        scope.spawn(|| nested(&large, &small));
        scope.spawn(|| nested(&small, &large));
    });
    assert_eq!(total.into_inner(), 300);
}

#[test]
fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
    let pool = ThreadPool::new(3).unwrap();
    assert!(panic::catch_unwind(AssertUnwindSafe(|| pool.for_each(50, |index| assert_ne!(index, 40)))).is_err());
    let total = AtomicUsize::new(0);
    pool.for_each(50, |_| _ = total.fetch_add(1, Relaxed));
    assert_eq!(total.into_inner(), 50);
}

#[test]
fn impossible_sizes_are_refused() {
    assert!(ThreadPool::new(0).is_err() && ThreadPool::new(ThreadPool::MAX_THREADS + 1).is_err());
}

#[test]
#[cfg(target_os = "linux")]
fn an_idle_worker_falls_asleep() {
    let (pool, worker) = (ThreadPool::new(2).unwrap(), Mutex::new(None));
    let (caller, both) = (thread::current().id(), Barrier::new(2));
    pool.for_each(2, |_| {
        both.wait();
        if thread::current().id() != caller {
            *worker.lock().unwrap() = Some(std::fs::canonicalize("/proc/thread-self").unwrap());
        }
    });
    let status = worker.into_inner().unwrap().unwrap().join("status");
    let asleep = (0..10_000).any(|_| {
        thread::sleep(std::time::Duration::from_millis(2));
        std::fs::read_to_string(&status).unwrap().contains("State:\tS")
    });
    assert!(asleep);
}
