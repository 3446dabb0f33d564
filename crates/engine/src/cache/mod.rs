//! The paged KV cache, and recurrent states.
//!
//! This module only does the bookkeeping, for whatever caches and states the graph declares. The back end owns the
//! memory, and knows a page or a state by its id. Sequences share both by reference count and copy on write, so a clone
//! is a cheap fork or snapshot.

mod allocator;
mod layout;
mod parts;
mod sequence;

use std::sync::Arc;

use self::allocator::IdAllocator;
pub(crate) use self::layout::{CacheLayout, KvLayout};
pub(crate) use self::parts::CachePart;
pub use self::sequence::Sequence;

/// The tokens in one KV page, which is one tile of the attention kernel.
pub const PAGE_TOKENS: usize = 32;

/// What all of a model's sequences hold. Whatever they share counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    /// KV pages.
    pub pages: usize,
    /// Recurrent states.
    pub states: usize,
    pub bytes: usize,
}

pub(crate) struct Cache {
    pub layout: CacheLayout,
    /// One for each of the layout's page groups.
    pages: Vec<Arc<IdAllocator>>,
    states: Arc<IdAllocator>,
}

impl Cache {
    pub fn new(layout: CacheLayout) -> Arc<Self> {
        let pages = layout.page_groups.iter().map(|_| Arc::default()).collect();
        Arc::new(Self { layout, pages, states: Arc::default() })
    }

    /// The ids that have been used and are free now, each with its page group, or with `None` for a state.
    pub fn free_ids(&self) -> impl Iterator<Item = (Option<usize>, usize)> {
        let pages = self.pages.iter().enumerate().map(|(group, allocator)| (Some(group), allocator));
        let allocators = pages.chain([(None, &self.states)]);
        allocators.flat_map(|(group, allocator)| allocator.free_ids().into_iter().map(move |id| (group, id)))
    }

    pub fn usage(&self) -> Usage {
        let states = self.states.in_use();
        let mut usage = Usage { pages: 0, states, bytes: states * self.layout.state_bytes() };
        for (allocator, group) in self.pages.iter().zip(&self.layout.page_groups) {
            let pages = allocator.in_use();
            usage.pages += pages;
            usage.bytes += pages * group.page_bytes;
        }
        usage
    }
}
