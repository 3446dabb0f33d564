//! Why a file or a key was refused.

use std::io;
use std::path::{Path, PathBuf};

use crate::TensorType;

/// A file could not be read or written.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error("{}: {problem}", path.display())]
    Format { path: PathBuf, problem: FormatError },
    #[error("{} is missing: this model is split into {count} shards, which must be in one folder", path.display())]
    MissingShard { path: PathBuf, count: usize },
    #[error(
        "{} was truncated or overwritten while it was in use; to replace a model, write a new file and rename it",
        path.display()
    )]
    Changed { path: PathBuf },
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    pub(crate) fn format(path: &Path) -> impl FnOnce(FormatError) -> Self {
        move |problem| Self::Format { path: path.to_owned(), problem }
    }
}

/// Bytes that are not a valid GGUF file, or contents that cannot be written as one.
#[derive(Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum FormatError {
    #[error("the file is empty; download it again")]
    Empty,
    #[error("this is not a GGUF file but {what}; {remedy}")]
    OtherFormat { what: &'static str, remedy: &'static str },
    #[error("this is not a GGUF file: it does not begin with \"GGUF\"")]
    NotGguf,
    #[error(
        "this is one part of a GGUF file that was cut into raw bytes; join the parts, and open the result:\n  {command}"
    )]
    Part { command: String },
    #[error("this is a big-endian GGUF file; get the little-endian one")]
    BigEndian,
    #[error("GGUF version {0} is not supported (versions 2 and 3 are); get a current conversion of the model")]
    Version(u32),
    #[error("the file is truncated or damaged: it ends at byte {size}, inside {inside}; download it again")]
    TruncatedHeader { size: usize, inside: String },
    #[error("the file is truncated: it has {size} bytes, and its tensors need {needed}; download it again")]
    TruncatedData { size: usize, needed: usize },
    #[error("{what} is {found}, over the limit of {limit}; the file is probably damaged")]
    Limit { what: &'static str, found: u64, limit: usize },
    #[error("key {key:?} has the unknown value type {id}; the file is probably damaged")]
    ValueType { key: String, id: u32 },
    #[error("the {what} {name:?} appears twice")]
    Duplicate { what: &'static str, name: String },
    #[error("general.alignment is {0}; it must be between 1 and {max}", max = crate::limits::ALIGNMENT)]
    Alignment(usize),
    #[error("tensor {tensor:?} has type {kind}, which was removed from GGUF; get the model in {instead} instead")]
    RemovedType { tensor: String, kind: &'static str, instead: TensorType },
    #[error(
        "tensor {tensor:?} has the unknown type {id}; the file is damaged, newer than this program, or made for a \
         fork of llama.cpp"
    )]
    UnknownType { tensor: String, id: u32 },
    #[error(
        "tensor {0:?} is Q2_0 in blocks of 128, from an old version of PrismML's fork of llama.cpp; get the file with \
         blocks of 64, which has g64 in its name"
    )]
    WideQ2_0(String),
    #[error("tensor {tensor:?} has rows of {row} values, but {kind} needs a multiple of {}", kind.block_values())]
    RaggedRow { tensor: String, kind: TensorType, row: usize },
    #[error("the size or position of tensor {0:?} overflows; the file is probably damaged")]
    Overflow(String),
    #[error("tensor {tensor:?} is at offset {offset}, which is not a multiple of the alignment, {alignment}")]
    Misaligned { tensor: String, offset: usize, alignment: usize },
    #[error("tensors {0:?} and {1:?} overlap; the file is probably damaged")]
    Overlap(String, String),
    #[error("this is shard {number} of {count}; to find the others, its name must hold -{number:05}-of-{count:05}")]
    ShardRenamed { number: usize, count: usize },
    #[error("this should be shard {} of {}, but says it is {} of {}", expected.0, expected.1, found.0, found.1)]
    WrongShard { expected: (usize, usize), found: (usize, usize) },
    #[error("the shards should hold {expected} tensors, but hold {found}; they come from different files")]
    ShardTensors { expected: usize, found: usize },
    #[error("{given} bytes of tensor data were given, but {expected} were declared")]
    DataLength { expected: u64, given: u64 },
    #[error(transparent)]
    Key(#[from] KeyError),
}

/// A metadata key is absent, or holds the wrong kind of value.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum KeyError {
    #[error("the metadata key {key} is missing")]
    Missing { key: String },
    #[error("the metadata key {key} should be {expected}, but is {found}")]
    Mismatch { key: String, expected: String, found: String },
}
