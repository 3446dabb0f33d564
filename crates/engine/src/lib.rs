//! Runs models: paged KV cache, batching, scheduling and sampling.
//!
//! ```no_run
//! use packwise_engine::{Feed, Model, Options};
//!
//! let file = packwise_gguf::Gguf::open("model.gguf")?;
//! let mut model = Model::load(&file, &Options::default())?;
//! let mut sequence = model.sequence();
//! let logits = model.forward(&mut [Feed::last(&mut sequence, &[1, 2, 3])])?;
//! assert_eq!(logits.len(), model.vocabulary());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A token's logits are the same to the bit whatever else is in the batch, however its sequence was split between
//! calls, on any number of threads, and on any processor but WebAssembly. On a GPU they are the same only to
//! rounding.

#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod backend;
mod batch;
mod cache;
mod compat;
mod disk_cache;
mod error;
mod model;
mod observer;
mod options;
mod runner;
mod sampler;
mod scheduler;
#[cfg(feature = "gpu")]
#[doc(hidden)]
pub mod trial;
mod vision;

pub use cache::{PAGE_TOKENS, Sequence, Usage};
#[doc(hidden)]
pub use compat::Guesses;
pub use disk_cache::DiskCache;
pub use error::{Error, Result};
#[doc(hidden)]
pub use model::StageValues;
pub use model::{Feed, Model, Position, Want};
pub use observer::Observer;
pub use options::{Device, KvType, Options};
pub use sampler::{Sampler, Sampling, SamplingError, log_probabilities};
pub use scheduler::{Client, DraftStats, EmbeddingClient, Job, Limits, Outcome, Scheduler, Speculation, Statistics};
pub use vision::{Image, Projector, PromptImages, TilePixels};
