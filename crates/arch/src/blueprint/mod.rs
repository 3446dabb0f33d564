//! What a model computes, in terms that belong to no family.
//!
//! `packwise-graph` lowers any [`Blueprint`] to operations, so a family made of these parts needs no other code. Every
//! size in a blueprint has been checked against the shapes of the tensors that it names.

mod blocks;
mod images;
mod ngrams;
mod pooled;
mod sparse;
mod streams;
mod tower;

pub use self::blocks::*;
pub use self::images::*;
pub use self::ngrams::*;
pub use self::pooled::{Dense, DenseActivation, PooledHead, Truncation};
pub use self::sparse::*;
pub use self::streams::*;
pub use self::tower::*;

/// A tensor's index in [`Description::links`](crate::Description::links).
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct TensorId(pub usize);

/// A whole model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blueprint {
    /// The width of the residual stream.
    pub hidden: usize,
    /// How many such streams there are. With several, blocks have a [`HyperConnection`].
    pub streams: usize,
    pub vocabulary: usize,
    /// The context length that the model was trained for.
    pub context: usize,
    pub embedding: Embedding,
    /// The rotary position embeddings that attention blocks refer to.
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    /// Mixes the streams into one, before the final norm.
    pub final_connection: Option<HyperConnection>,
    pub final_norm: Option<Norm>,
    /// The projection to logits. An encoder has none.
    pub head: Option<Linear>,
    /// Multiplies the logits, before any cap.
    pub logit_scale: f32,
    /// Logits become `cap * tanh(logits / cap)`.
    pub logit_cap: Option<f32>,
    /// How the last hidden states become one embedding, if the model says.
    pub pooling: Option<Pooling>,
    /// A model with any layers here has no `head`.
    pub pooled_head: PooledHead,
    /// Only in a [projector](crate::Description::projector).
    pub tower: Option<Box<Tower>>,
}

/// From token ids to the first hidden states.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    pub tokens: TensorId,
    pub scale: f32,
    /// Learned position embeddings.
    pub positions: Option<TensorId>,
    /// Token type embeddings. Every token has type 0, except after a [`PooledHead::separator`].
    pub token_types: Option<TensorId>,
    pub norm: Option<Norm>,
    pub per_layer: Option<PerLayerEmbedding>,
    /// Only in an [MTP block](crate::Description::mtp).
    pub mtp_input: Option<MtpInput>,
}

/// Combines each token's embedding with the main model's last hidden state at the position before:
/// `x = projection(concat(embedding_norm(x), hidden_norm(hidden)))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct MtpInput {
    pub embedding_norm: Norm,
    pub hidden_norm: Norm,
    pub projection: Linear,
}

/// A small extra input for each layer: `(norm(projection(x) / √hidden) + √width * tokens[id]) / √2`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PerLayerEmbedding {
    /// The width of one layer's input.
    pub width: usize,
    pub tokens: TensorId,
    pub projection: Linear,
    pub norm: Norm,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pooling {
    Mean,
    First,
    Last,
}

/// Normalizes each group of `width` values.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm {
    /// True for a layer norm, which subtracts the mean first, and false for an RMS norm.
    pub centered: bool,
    pub width: usize,
    pub epsilon: f32,
    pub weight: Option<TensorId>,
    pub bias: Option<TensorId>,
}

/// A product with some rows of a matrix, so that projections which a file fuses are still separate here.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear {
    pub weight: TensorId,
    pub bias: Option<TensorId>,
    pub first_row: usize,
    pub outputs: usize,
    pub inputs: usize,
}

/// The axes of a position in M-RoPE: time, height and width. Text has the same position on all three.
pub const POSITION_AXES: usize = 3;

/// Pair `i` of each head is rotated by `(position[axes[i]] - lag) * frequencies[i]`.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Rope {
    /// Whether a pair is two neighbours, or one value from each half of the rotated part.
    pub interleaved: bool,
    pub frequencies: Vec<f32>,
    /// All zeros, except in M-RoPE.
    pub axes: Vec<usize>,
    /// LongRoPE's frequencies for a context longer than the given length.
    pub long_context: Option<(usize, Vec<f32>)>,
    /// Multiplies the sines and cosines.
    pub magnitude: f32,
    pub lag: usize,
}

impl Embedding {
    /// A table, and nothing more.
    pub(crate) fn of(tokens: TensorId) -> Self {
        Self { tokens, scale: 1.0, positions: None, token_types: None, norm: None, per_layer: None, mtp_input: None }
    }
}

impl Rope {
    /// The same rotation of the last pairs of a head, and not of the first. It needs an interleaved RoPE of magnitude 1.
    pub(crate) fn at_end_of(&self, head_dim: usize) -> Self {
        let still = vec![0.0; head_dim / 2 - self.frequencies.len()];
        Self { frequencies: [&still[..], &self.frequencies].concat(), axes: vec![0; head_dim / 2], ..self.clone() }
    }

    pub(crate) fn inverse(&self) -> Self {
        Self { frequencies: self.frequencies.iter().map(|frequency| -frequency).collect(), ..self.clone() }
    }
}

impl Blueprint {
    /// Whether a token's result depends only on those before it.
    pub fn is_causal(&self) -> bool {
        self.layers.iter().filter_map(Layer::attention).all(|attention| attention.causal)
    }
}

impl Linear {
    /// Splits a fused projection into consecutive ones with these numbers of outputs.
    pub(crate) fn split<const N: usize>(self, outputs: [usize; N]) -> [Self; N] {
        let mut next = self.first_row;
        outputs.map(|outputs| {
            let first_row = next;
            next += outputs;
            Self { first_row, outputs, ..self }
        })
    }
}
