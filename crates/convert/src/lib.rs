//! Converts checkpoints and GGUF files to GGUF files of other types.
//!
//! A [`Source`] is a model under its GGUF names, whatever it is stored as. A [`ConversionPlan`] gives each of its
//! tensors a type, and [`ConversionPlan::write`] streams them through all cores. Names, shapes and transforms come from
//! `packwise-arch`. What this crate knows of architectures is llama.cpp's rules for the named mixes, and the layouts of
//! quantized checkpoints and LoRA adapters.

#![forbid(unsafe_code)]

mod adapter;
mod amend;
mod checkpoint;
mod directions;
mod encode;
mod error;
mod export;
mod imatrix;
mod mix;
mod pipeline;
mod plan;
mod refit;
mod source;

pub use adapter::{PeftLayer, adapter_from_peft, read_adapter, read_tower_adapter, write_adapter};
pub use checkpoint::check_config;
pub use checkpoint::projector::{has_vision_tower, token_id};
pub use directions::{Directions, DirectionsByMatrix};
pub use encode::{Encoder, QuantizationError, floats};
pub use error::Error;
pub use export::{Export, Supplier};
pub use imatrix::Imatrix;
pub use mix::Mix;
pub use plan::ConversionPlan;
pub use source::{Source, Weight};

pub type Result<T> = std::result::Result<T, Error>;

/// Changes whenever the same source would convert to a different file, so that cached conversions are made again.
pub const REVISION: &str = concat!(env!("CARGO_PKG_VERSION"), "-4");
