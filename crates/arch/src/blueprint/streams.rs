//! Hyper-connections: a residual stream that is several streams side by side.

use super::{Linear, Norm, TensorId};

/// Mixes the streams into one input for a block, and spreads the block's result over them. The one that follows the
/// last layer only mixes.
#[derive(Clone, Copy, Debug)]
pub enum HyperConnection {
    Constrained(ConstrainedConnection),
}

/// A manifold-constrained hyper-connection (mHC). For `n` streams, the projection has three parts, each with a scale:
///
/// - `n` weights of the streams in the input: `sigmoid(x) + epsilon`;
/// - `n` weights of the result in the streams: `2 * sigmoid(x)`;
/// - an `n` by `n` matrix that mixes the streams, made doubly stochastic by Sinkhorn's iteration.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConstrainedConnection {
    pub streams: usize,
    /// Over all streams together.
    pub norm: Norm,
    pub projection: Linear,
    pub scales: TensorId,
    pub bias: TensorId,
    pub iterations: usize,
    pub epsilon: f32,
}
