//! Goes on with all jobs after a GPU has failed.

use super::{Client, Scheduler};
use crate::{Error, Result};

impl<C: Client> Scheduler<C> {
    /// Loads the model again, if `error` allows that. The KV cache is gone, so every job is preempted.
    pub(super) fn recover_from(&mut self, error: Error) -> Result<()> {
        self.model.recover_from(error)?;
        if let Some(speculator) = &mut self.speculator {
            speculator.follow(&self.model)?;
        }
        while let Some(mut running) = self.running.pop().or_else(|| self.paused.pop()) {
            if running.job.tokens.len() > self.context {
                running.check_stop();
                self.finished.push((running.job, Ok(())));
            } else {
                self.preempt(running);
            }
        }
        while self.prefix_cache.evict() {}
        self.embeddings.restart(&self.model);
        Ok(())
    }
}
