//! Work on many threads, with the results in order and only a few of them held at once.

use std::num::NonZeroUsize;
use std::sync::{Mutex, mpsc};
use std::thread;

use crate::Result;

/// Passes `work`'s result for each job to `finish`, which runs on the calling thread. The first error ends it all.
pub(crate) fn in_order<Job, Done: Send>(
    threads: NonZeroUsize,
    jobs: impl Iterator<Item = Job> + Send,
    work: impl Fn(Job) -> Result<Done> + Sync,
    mut finish: impl FnMut(Done) -> Result<()>,
) -> Result<()> {
    let (jobs, work) = (&Mutex::new(jobs), &work);
    thread::scope(|scope| {
        // Each job's result channel is queued when the job is taken, which keeps the results in order.
        let (queue, receivers) = mpsc::sync_channel(2 * threads.get());
        for _ in 0..threads.get() {
            let queue = queue.clone();
            let take = move || {
                let mut jobs = jobs.lock().ok()?;
                let (job, (sender, receiver)) = (jobs.next()?, mpsc::channel());
                queue.send(receiver).ok().map(|()| (job, sender))
            };
            scope.spawn(move || {
                while let Some((job, sender)) = take() {
                    let _ = sender.send(work(job));
                }
            });
        }
        drop(queue);
        // A channel stays empty only if its worker panicked, and the scope passes that panic on.
        receivers.into_iter().map_while(|receiver| receiver.recv().ok()).try_for_each(|done| finish(done?))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Error;

    #[test]
    fn results_come_in_order_and_an_error_stops_endless_work() {
        let work = |job: u64| {
            thread::sleep(std::time::Duration::from_micros(job % 7 * 50));
            if job == 100 { Err(Error::tensor("x", "failed")) } else { Ok(job) }
        };
        let mut seen = Vec::new();
        let finish = |job| {
            seen.push(job);
            Ok(())
        };
        assert!(in_order(NonZeroUsize::new(5).unwrap(), 0.., work, finish).is_err());
        assert!(seen.into_iter().eq(0..100));
    }
}
