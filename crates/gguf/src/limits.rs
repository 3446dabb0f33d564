//! What a file may declare. Each limit is far above what any published model needs.

/// The size in bytes of the metadata and the tensor table together.
pub const HEADER_BYTES: usize = 512 << 20;
/// The number of metadata keys.
pub const KEYS: usize = 1 << 16;
/// The number of tensors in one shard.
pub const TENSORS: usize = 1 << 20;
/// The length in bytes of a key or a tensor's name.
pub const NAME_BYTES: usize = 65_535;
/// The number of dimensions of a tensor.
pub const DIMENSIONS: usize = 4;
/// How deeply arrays may be nested.
pub const ARRAY_DEPTH: usize = 8;
/// The number of arrays inside other arrays, over the whole file.
pub const NESTED_ARRAYS: usize = 1 << 16;
/// The largest `general.alignment`.
pub const ALIGNMENT: usize = 1 << 30;
