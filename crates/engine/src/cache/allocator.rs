//! Allocates the ids of KV pages and recurrent states. An id is freed when its last owner drops it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

#[derive(Default)]
pub(super) struct IdAllocator(Mutex<Ids>);

#[derive(Default)]
struct Ids {
    /// Every id that has ever been allocated is less than this.
    end: usize,
    free: Vec<usize>,
}

/// An id that is in use until this is dropped.
pub(super) struct Allocation {
    pub id: usize,
    allocator: Arc<IdAllocator>,
}

impl IdAllocator {
    /// Reuses a freed id if there is one, so that the memory behind the ids grows only to the peak in use.
    pub fn allocate(self: &Arc<Self>) -> Arc<Allocation> {
        let mut ids = self.ids();
        let id = ids.free.pop().unwrap_or(ids.end);
        ids.end = ids.end.max(id + 1);
        Arc::new(Allocation { id, allocator: self.clone() })
    }

    pub fn in_use(&self) -> usize {
        let ids = self.ids();
        ids.end - ids.free.len()
    }

    pub fn free_ids(&self) -> Vec<usize> {
        self.ids().free.clone()
    }

    fn ids(&self) -> MutexGuard<'_, Ids> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Allocation {
    fn drop(&mut self) {
        self.allocator.ids().free.push(self.id);
    }
}
