//! Hyper-connections: a residual stream that is several streams side by side.

use super::{Linear, Norm, TensorId};

/// Mixes the streams into one input for a block, and spreads the block's result over them. The one that follows the
/// last layer only mixes.
#[derive(Clone, Copy, Debug)]
pub enum HyperConnection {
    Constrained(ConstrainedConnection),
    Gated(GatedConnection),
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

/// With `x = norm(streams)` and `n` streams, the input is the mean over the streams of
/// `x * sigmoid(up(silu(down(x) / n)))`. The result is added to each stream times `2 * sigmoid(inject(x) / n)`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GatedConnection {
    pub norm: StreamNorm,
    pub down: Linear,
    pub up: Linear,
    pub inject: Option<Linear>,
}

/// A norm of each stream, with one weight over them all.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct StreamNorm {
    pub norm: Norm,
    pub weight: TensorId,
}
