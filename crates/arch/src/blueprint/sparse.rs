//! Attention to summaries of groups of tokens, and to a selection of those.

use super::{Linear, Norm, PerHead, TensorId};

/// Pools every `ratio` tokens into one entry, which a token sees once the group is complete.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Compressor {
    pub ratio: usize,
    /// With twice an entry's width, groups overlap: a token's first half goes into the next group's entry.
    pub values: Linear,
    /// Each channel is pooled by a softmax of the gate, plus a bias for each place in the group. Without it, by the mean.
    pub gate: Option<(Linear, TensorId)>,
    /// As wide as an entry.
    pub norm: Norm,
    /// An index into [`Blueprint::ropes`](super::Blueprint::ropes). It lags by `ratio - 1`, to the group's first token.
    pub rope: usize,
}

/// Selects for each token the `count` groups with the highest `sum(head_weight * relu(query . key))` over its heads.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Indexer {
    pub query: Linear,
    pub query_norm: Option<Norm>,
    /// An index into [`Blueprint::ropes`](super::Blueprint::ropes).
    pub rope: usize,
    pub head_weights: Option<Linear>,
    pub keys: Compressor,
    pub count: usize,
}

/// All heads attend to one vector for each token of a window, and to the compressor's entries. Each such vector is both
/// key and value, so a head's result is rotated back.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct CompressedAttention {
    pub heads: usize,
    /// A low-rank projection and its norm. They come before `query`, and before the indexer's.
    pub query_down: (Linear, Norm),
    pub query: Linear,
    pub query_norm: Norm,
    pub key: Linear,
    pub key_norm: Norm,
    pub window: usize,
    pub compressor: Option<Compressor>,
    /// Without one, a token sees all of the compressor's entries.
    pub indexer: Option<Indexer>,
    /// Indices into [`Blueprint::ropes`](super::Blueprint::ropes).
    pub rope: usize,
    pub inverse_rope: usize,
    pub scale: f32,
    pub sinks: TensorId,
    /// A low-rank projection of each group of heads, which comes before `output`.
    pub output_down: PerHead,
    pub output: Linear,
}
