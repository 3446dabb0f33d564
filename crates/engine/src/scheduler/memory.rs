//! Keeps a scheduler within its memory limit, and lets several schedulers share one.

use super::running::Running;
use super::{Client, Scheduler};
use crate::{Model, PAGE_TOKENS};

impl<C: Client> Scheduler<C> {
    /// The cache memory that the running jobs and the next to start will hold once their prompts are computed.
    pub fn wanted_memory(&self) -> usize {
        let next = self.waiting.front().map_or(0, |job| job.tokens.len() + PAGE_TOKENS);
        self.reserved_bytes() + self.embeddings.reserved_bytes() + self.model.sequence().bytes_to_extend(next)
    }

    /// Lowers or raises [`Limits::memory`](super::Limits::memory) from the next step on. The context stays as it is,
    /// so a job that runs alone may exceed a lowered limit.
    pub fn set_memory_limit(&mut self, bytes: usize) {
        self.memory_allowed = bytes;
        self.limits.memory = bytes.min(self.gpu_history.memory);
    }

    /// Frees cache memory that no running job needs: the least recently used cached prefix, or else a paused job's.
    /// Returns false if there is none.
    pub fn evict(&mut self) -> bool {
        if self.prefix_cache.evict() {
            return true;
        }
        let Some(paused) = self.paused.pop() else { return false };
        self.preempt(paused);
        true
    }

    pub(super) fn reserved_bytes(&self) -> usize {
        self.running.iter().map(Running::reserved_bytes).sum()
    }

    /// Evicts until `bytes` more fit the limit, and returns whether they do.
    pub(super) fn make_room(&mut self, bytes: usize) -> bool {
        while self.model.usage().bytes + bytes > self.limits.memory {
            if !self.evict() {
                return false;
            }
        }
        true
    }

    /// Evicts, then discards drafts, then preempts jobs, until the step fits the memory limit.
    pub(super) fn free_memory(&mut self) {
        while !self.make_room(self.running.iter().map(Running::step_bytes).sum()) {
            if let Some(running) = self.running.iter_mut().rfind(|running| running.draft.num_verified > 0) {
                running.discard_draft();
                continue;
            }
            // One job always fits, since the context is no longer than the memory holds.
            if self.running.len() < 2 {
                return;
            }
            let youngest = self.running.remove(self.running.len() - 1);
            self.preempt(youngest);
        }
    }

    pub(super) fn preempt(&mut self, mut running: Running<C>) {
        running.check_stop();
        if running.has_ended() {
            self.finished.push((running.job, Ok(())));
        } else {
            self.waiting.push_front(running.job);
            self.preemptions += 1;
        }
    }
}

/// The length of the longest sequence whose cache fits in `memory` bytes, by binary search.
pub(super) fn longest_context_within(model: &Model, memory: usize) -> usize {
    let (mut fits, mut too_many) = (0, model.context() + 1);
    while too_many - fits > 1 {
        let tokens = fits.midpoint(too_many);
        if model.sequence().bytes_to_extend(tokens) <= memory {
            fits = tokens;
        } else {
            too_many = tokens;
        }
    }
    fits
}
