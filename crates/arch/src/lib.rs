//! Model architectures, each described once.
//!
//! A family is one function that names every setting and tensor twice, first for GGUF and then for transformers.
//! The function runs against either a GGUF file or a checkpoint, and records both names as it goes. The one
//! resulting [`Description`] therefore serves three readers:
//!
//! - the graph is lowered from its [`Blueprint`];
//! - the converter takes its metadata, and a [`Recipe`] for each tensor, through [`Conversion`];
//! - the transformers loader takes its config and [`Link`]s, through [`Description::for_transformers`].
//!
//! Whatever the source holds that the function did not ask for is refused by name.

#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod adapter;
pub mod blueprint;
mod checkpoint;
mod conversion;
mod describer;
mod description;
mod error;
mod families;
mod hadamard;
mod link;
mod ollama;
mod parameters;
mod projector;
mod storage;

pub use adapter::{Adapter, LowRank, Target};
pub use blueprint::Blueprint;
pub use conversion::{Conversion, POOLING_SETTINGS, Recipe};
pub use description::{Constant, Description};
pub use error::{Error, Result};
pub use families::architectures;
pub use hadamard::hadamard;
pub use link::{Link, Order, Role, Transform, Values};
pub use ollama::usual_settings;
pub use projector::{IMAGE_PROCESSOR_SETTINGS, bundles_tower, is_projector};
pub use storage::{Fold, Storage, fused_name, fused_parts, unfold_head};
