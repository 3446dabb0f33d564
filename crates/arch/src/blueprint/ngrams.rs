//! Embeddings of the n-grams that end at each token.

use super::{Conv, Linear, StreamNorm, TensorId};

/// Adds to each residual stream a projection of the token's n-gram embeddings, gated by how well their key matches that
/// stream, and a convolution of the same.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NgramEmbedding {
    pub table: NgramTable,
    pub key: Linear,
    pub key_norm: StreamNorm,
    pub query_norm: StreamNorm,
    pub value: Linear,
    pub conv_norm: StreamNorm,
    pub conv: Conv,
}

/// A hash table with several heads for each length of n-gram from 2 on. A token's embedding is their rows, side by side.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct NgramTable {
    pub rows: TensorId,
    pub width: usize,
    /// A hash is the XOR of each token's id times its multiplier. The first is for the current token.
    pub multipliers: Vec<u64>,
    /// Each head takes the row `offset + hash % size`.
    pub offsets: Vec<u64>,
    pub sizes: Vec<u64>,
    /// It stands for the tokens before the start of the sequence, and for those before an earlier one of itself.
    pub separator: u32,
}
