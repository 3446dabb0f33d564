//! What sequences remember: pages of keys and values, and recurrent states.
//!
//! This module only does the bookkeeping. The memory itself is the back end's, which knows a page or a state by its
//! number in a pool. Sequences share both by reference count and copy one only when they must write to it, so a
//! fork and a snapshot are the same cheap thing: a clone.

mod layout;
mod pool;
mod sequence;

use std::sync::Arc;

pub(crate) use self::layout::{Layout, PagePlace, StatePlace};
use self::pool::Pool;
pub use self::sequence::Sequence;

/// The positions in one page: one tile of the attention kernel.
pub const PAGE_TOKENS: usize = 32;

/// What all of a model's sequences hold. Whatever they share counts once.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Usage {
    pub pages: usize,
    /// Recurrent states.
    pub states: usize,
    pub bytes: usize,
}

pub(crate) struct Cache {
    pub layout: Layout,
    /// One for each of the layout's kinds of page.
    pages: Vec<Arc<Pool>>,
    states: Arc<Pool>,
}

impl Cache {
    pub fn new(layout: Layout) -> Arc<Self> {
        let pages = layout.pages.iter().map(|_| Arc::default()).collect();
        Arc::new(Self { layout, pages, states: Arc::default() })
    }

    pub fn usage(&self) -> Usage {
        let states = self.states.leased();
        let mut usage = Usage { pages: 0, states, bytes: states * self.layout.state_bytes() };
        for (pool, kind) in self.pages.iter().zip(&self.layout.pages) {
            let pages = pool.leased();
            usage.pages += pages;
            usage.bytes += pages * kind.bytes;
        }
        usage
    }
}
