//! Names from earlier releases, kept so that code written against them still compiles.

#[doc(hidden)]
pub use crate::ThreadPool as Pool;
