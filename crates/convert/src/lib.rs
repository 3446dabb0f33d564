//! Converts checkpoints and GGUF files to GGUF files of other types.
//!
//! A [`Source`] is a model under its GGUF names, whatever it is stored as. A [`Plan`] gives each of its tensors a type,
//! and [`Plan::write`] streams them through all cores. This crate knows no architecture: names, shapes and transforms
//! all come from `packwise-arch`.

#![forbid(unsafe_code)]

mod adapter;
mod checkpoint;
mod encode;
mod error;
mod export;
mod importance;
mod mix;
mod pipeline;
mod plan;
mod source;

pub use adapter::{PeftLayer, adapter_from_peft, read_adapter, write_adapter};
pub use checkpoint::check_config;
pub use encode::{Encoder, Noise, floats};
pub use error::Error;
pub use export::{Export, Supplier};
pub use importance::Importance;
pub use mix::Mix;
pub use plan::Plan;
pub use source::{Source, Weight};

pub type Result<T> = std::result::Result<T, Error>;

/// Changes whenever the same source would convert to a different file, so that cached conversions are made again.
pub const REVISION: &str = concat!(env!("CARGO_PKG_VERSION"), "-2");
