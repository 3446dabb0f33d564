//! Vision towers: what a projector file (mmproj) computes from an image.
//!
//! A tower's [`Blueprint`](super::Blueprint) has the layers, the RoPE and the norms around them. Its rows are patches, a
//! position's first two axes are a patch's row and column, and `embedding.tokens` is the projection of patches.

use super::{Activation, ImageMarkup, ImageProcessing, Linear, Norm, PerHead, TensorId};

/// The parts of a vision tower that a language model has no counterpart of.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Tower {
    /// The side of a patch, in pixels.
    pub patch_size: usize,
    /// A square of this many patches a side becomes one token of the language model.
    pub merge: usize,
    pub patches: PatchEmbedding,
    pub positions: Option<PatchPositions>,
    /// Whether each half of a head holds the whole RoPE pairs of one axis.
    pub ropes_halves_apart: bool,
    pub clamps: Vec<Clamp>,
    /// From the last hidden states to the language model's input embeddings.
    pub connector: Vec<ConnectorStep>,
    /// Each has a layer of the tower, and what is made of the hidden states after it. Result `n` is added to the
    /// language model's hidden states after its layer `n`.
    pub deepstack: Vec<(usize, Vec<ConnectorStep>)>,
    /// The width of the language model's hidden states.
    pub output: usize,
    pub image_attention: ImageAttention,
    pub processing: ImageProcessing,
    pub markup: &'static ImageMarkup,
}

/// `post_norm(sum of projections(pre_norm(patch)))`. A patch is `[channels, frames, rows, columns]`, where every frame
/// is the same picture.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PatchEmbedding {
    pub frames: usize,
    pub pre_norm: Option<Norm>,
    pub projections: Vec<Linear>,
    pub post_norm: Option<Norm>,
}

/// A table of learned position embeddings.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PatchPositions {
    pub table: TensorId,
    /// How many positions it has along one axis.
    pub side: usize,
    pub kind: PositionKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PositionKind {
    /// A square grid, resized to the image's patches by bilinear interpolation with antialiasing.
    Resized,
    /// A square grid, interpolated bilinearly with its corners on the image's corner patches.
    CornerAligned,
    /// A row for each column of patches, and then one for each row of them. A patch takes the sum of its two.
    PerAxis,
}

/// The least and the greatest value of a projection's inputs, and of its outputs.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Clamp {
    pub weight: TensorId,
    pub input: [TensorId; 2],
    pub output: [TensorId; 2],
}

#[derive(Clone, Copy, Debug)]
pub enum ConnectorStep {
    /// Puts the patches of each token side by side: a pixel shuffle.
    Concatenate,
    /// The same, with the patches' values of one channel next to each other.
    Interleave,
    /// Takes the mean of each token's patches.
    Average,
    Norm(Norm),
    Scale(f32),
    /// `(x - bias) * scale`
    Standardize {
        bias: TensorId,
        scale: TensorId,
    },
    Linear(Linear),
    /// A product with a matrix that has a row for each input.
    Transposed(PerHead),
    Activation(Activation),
}

/// The layers of the language model in which an image's tokens also see the later tokens of that image.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ImageAttention {
    Causal,
    AllLayers,
    SlidingLayers,
}

impl Tower {
    /// The side of the square of pixels that becomes one token.
    pub fn token_size(&self) -> usize {
        self.patch_size * self.merge
    }

    /// The number of values for each of an image's tokens: its embedding, and then each deepstack result.
    pub fn token_values(&self) -> usize {
        self.output * (1 + self.deepstack.len())
    }
}
