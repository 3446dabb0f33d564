//! Names from earlier releases, kept so that code written against them still compiles.

#[doc(hidden)]
pub use crate::DraftStats as Guesses;
use crate::{DraftStats, Job};

impl<C> Job<C> {
    /// Now [`Self::draft_stats`].
    #[doc(hidden)]
    pub fn guesses(&self) -> DraftStats {
        self.draft_stats()
    }
}
