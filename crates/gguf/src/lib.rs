//! Reads and writes the GGUF container. This crate knows nothing about model architectures.
//!
//! [`Gguf::open`] memory-maps (mmap) a file, or every shard of a split file, and checks the header once. After that a
//! [`Tensor`] is a view of the mapping that is known to hold exactly the bytes its type and shape call for.
//! [`Writer`] streams a new file, which appears under its name only when it is complete.

mod cursor;
mod error;
mod file;
mod header;
#[doc(hidden)]
pub mod huge_pages;
pub mod limits;
mod mapped_file;
mod metadata;
mod part_name;
mod shard_name;
mod sniff;
mod staged;
mod storage;
mod tensor;
mod tensor_type;
mod value;
mod watch;
mod writer;

pub use error::{Error, FormatError, KeyError};
pub use file::Gguf;
pub use mapped_file::MappedFile;
pub use metadata::{FromValue, Metadata};
#[doc(hidden)]
pub use part_name::PartName;
pub use shard_name::ShardName;
pub use staged::StagedFile;
pub use tensor::{Tensor, TensorInfo};
pub use tensor_type::TensorType;
pub use value::{Array, Strings, Value};
pub use writer::Writer;
