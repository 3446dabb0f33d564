//! What follows pooling: a classifier, or the projections of an embedding.

use super::{Linear, Norm};

/// From one pooled hidden state to an embedding, or to a logit for each label.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct PooledHead {
    pub layers: Vec<Dense>,
    /// The names of a classifier's outputs. An embedding has none.
    pub labels: Vec<String>,
    /// In a pair of texts, the tokens after the first of this id have the token type 1.
    pub separator: Option<u32>,
    pub truncation: Option<Truncation>,
}

/// `norm(activation(linear(x)))`
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dense {
    pub linear: Linear,
    pub activation: DenseActivation,
    pub norm: Option<Norm>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DenseActivation {
    Identity,
    Tanh,
    Gelu,
    Silu,
}

/// sentence-transformers' `truncate_dim`, which keeps only the first values of an embedding.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Truncation {
    pub width: usize,
    /// Whether the whole embedding is scaled to unit length first.
    pub normalizes_first: bool,
}

impl Dense {
    pub(crate) fn new(linear: Linear, activation: DenseActivation) -> Self {
        Self { linear, activation, norm: None }
    }
}
