//! The operations that every back end implements.

use std::ops::Range;

use packwise_arch::blueprint::{
    Activation, ConstrainedConnection, Conv, Experts, Linear, NgramTable, Norm, PerHead, Temperature, TensorId,
};
use packwise_kernels::{DeltaNet, StateSpace};

use crate::{KvId, StateId};

/// Each comment gives the inputs and the outputs. `x` on both sides means that the operation works in place. A buffer
/// of indices holds each in the bits of a float.
#[derive(Clone, Debug)]
pub enum Op {
    Host(HostOp),
    /// `-> y`: one row of a table for each token.
    GetRows {
        table: TensorId,
        width: usize,
        index: RowIndex,
    },
    /// `-> y`: the rows of each token's n-grams. The state is each sequence's last tokens.
    NgramRows {
        table: NgramTable,
        state: StateId,
    },
    /// `x -> y0, y1, ...`: one product for each projection, as one job.
    Matmul(Vec<Linear>),
    /// `x -> y`: the product of each head with its own matrix.
    PerHead(PerHead),
    /// `x, y -> z`: cuts both rows into this many equal runs, and puts each run of `y` after that of `x`.
    Join {
        runs: usize,
    },
    /// `x -> y`: these columns of each group of `period` columns.
    Columns {
        columns: Range<usize>,
        period: usize,
    },
    /// `x -> y`: this many copies of the row, side by side.
    Repeat(usize),
    /// `x -> y`: makes one row of every `count`. Their values are side by side, or else `interleaved`.
    MergeRows {
        count: usize,
        interleaved: bool,
    },
    /// `x, weights -> y`: weighted sums of this many streams. `weights` is `[streams, sums]`.
    CombineStreams(usize),
    /// `x -> y`: the mean of this many streams.
    MeanOfStreams(usize),
    /// `keys, queries -> y`: for each of this many streams, the sigmoid of the signed square root of their scaled dot
    /// product.
    MatchStreams(usize),
    /// `x -> x`: turns the outputs of the connection's projection into its weights.
    StreamWeights(ConstrainedConnection),
    /// `x -> y`, where `y` may be the buffer of `x`.
    Norm(Norm),

    /// `x -> x`
    Activation(Activation),
    /// `x, up -> x`: `activation(x) * up`.
    Glu(Activation),
    /// `x, gate -> x`: `x * sigmoid(gate)`, where `gate` has one value for each row.
    RowGate,
    /// `x, y -> x`
    Add,
    /// `x, y -> x`. If `y` is narrower, each of its values multiplies a run of `x`.
    Mul,
    /// `x -> x`
    Scale(f32),
    /// `x -> x`: multiplies by the one value of a tensor.
    ScaleBy(TensorId),
    /// `x -> x`: multiplies each column by its value in a tensor.
    ScaleColumns(TensorId),
    /// `x -> x`: subtracts from each column its value in a tensor.
    SubtractColumns(TensorId),
    /// `x -> x`: keeps the values between the one value of a tensor and that of another.
    Clamp([TensorId; 2]),
    /// `x -> x`: multiplies each row by a factor that depends on its position.
    Temperature(Temperature),
    /// `x -> x`: `cap * tanh(x / cap)`.
    SoftCap(f32),

    /// `x -> x`: applies one of the blueprint's RoPEs to each head.
    Rope {
        rope: usize,
        head_dim: usize,
    },
    /// `x -> x`: the Walsh-Hadamard transform of each head, around a quantized KV cache. It works on groups
    /// as long as the largest power of two that divides `head_dim`.
    Hadamard {
        cache: KvId,
        head_dim: usize,
    },
    /// `keys, values ->`, or `keys ->` if the cache has no values.
    WriteKv(KvId),
    /// `queries -> y`
    Attention(AttentionOp),
    /// `queries, any selected indices -> y`
    SparseAttention(SparseAttention),
    /// `values, any gates -> y`: the pooled group in the row of its last token, and zeros in the other rows.
    Compress(Compress),
    /// `queries, any weights of their heads -> indices`: each token's best entries of a cache, in ascending order.
    Select {
        cache: KvId,
        count: usize,
    },
    /// `x -> y`. The state is each sequence's last [`Conv::history`] inputs.
    Conv {
        conv: Conv,
        history: StateId,
        silu: bool,
    },
    /// `qkv, decay, beta -> y`. It overwrites all three inputs.
    DeltaRule(DeltaRule),
    /// `x B C, dt -> y`. It overwrites both inputs.
    Scan(Scan),
    /// `x, scores -> y`: routes each row, and sums its experts' weighted results. `scores` are the router's logits, after
    /// any sigmoid or softplus.
    Moe(Box<Moe>),
}

/// Steps that need something from the graph's caller, who therefore runs them.
#[derive(Clone, Copy, Debug)]
pub enum HostOp {
    /// `-> y`
    Input(Input),
    /// `x -> x`: replaces the rows of tokens that the caller has given as embeddings.
    InsertEmbeddings,
    /// `x -> x`: sets the rows of padding tokens to zero.
    MaskPadding,
    /// `x, y -> z`: joins the rows of two buffers of the same width.
    Concat,
    /// `hidden states, every other live buffer ->`
    Boundary(Boundary),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Input {
    /// What a part of a model is applied to.
    Hidden,
    /// For a layer by itself, its per-layer embedding.
    PerLayer,
    /// For an MTP block, the main model's last hidden state before each token.
    PreviousHidden,
    /// For a vision tower, each patch's position embedding.
    PatchPositions,
}

/// A point at which the caller may look at the live buffers, change their rows or move them to another device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Boundary {
    /// This many layers have run: 0 follows the embedding.
    AfterLayers(usize),
    /// No later step mixes tokens, so rows that nobody wants may be dropped.
    RowsIndependent,
}

/// Which row of a table each token takes.
#[derive(Clone, Copy, Debug)]
pub enum RowIndex {
    Token,
    Position,
    TokenType,
}

#[derive(Clone, Copy, Debug)]
pub struct AttentionOp {
    pub cache: KvId,
    pub heads: usize,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    pub sinks: Option<TensorId>,
    pub causal: bool,
    /// Whether a key is the cached key and value side by side, and a value is the cached key.
    pub latent: bool,
}

/// Attention in which each token sees rows of its own.
#[derive(Clone, Copy, Debug)]
pub struct SparseAttention {
    pub dense: AttentionOp,
    pub visible: Visible,
}

#[derive(Clone, Copy, Debug)]
pub enum Visible {
    /// The cache's window, and the selected entries of any second cache. Without a selection, all its entries.
    WindowAnd(Option<KvId>),
    /// The tokens of the selected groups of this many, and those of the unfinished group.
    Groups(usize),
}

/// The pooling of a [`Compressor`](packwise_arch::blueprint::Compressor). The state holds the unfinished groups.
#[derive(Clone, Copy, Debug)]
pub struct Compress {
    pub ratio: usize,
    /// The width of an entry.
    pub width: usize,
    pub bias: Option<TensorId>,
    pub state: StateId,
}

impl Compress {
    pub(crate) const STATE_PER_VALUE: usize = 3;
}

/// The selective scan of Mamba-2. The state is `[heads, head_dim, state_size]`.
#[derive(Clone, Copy, Debug)]
pub struct Scan {
    pub shape: StateSpace,
    pub state: StateId,
    pub time_step_bias: TensorId,
    pub decay_rate: TensorId,
    pub skip: TensorId,
}

/// The recurrence of a gated delta net. The state is `[value_heads, key_dim, value_dim]`.
#[derive(Clone, Copy, Debug)]
pub struct DeltaRule {
    pub shape: DeltaNet,
    pub state: StateId,
    pub decay_bias: TensorId,
    pub decay_rate: TensorId,
}

#[derive(Clone, Debug)]
pub struct Moe {
    /// Its router and any latent projections are steps of their own.
    pub experts: Experts,
    /// The LoRA matrices A and B of the gate, up and down projections.
    pub lora: [Option<[Linear; 2]>; 3],
}

/// What an operation does to the buffers of its inputs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Aliasing {
    /// Only reads them.
    None,
    /// Writes its output over its first input.
    InPlace,
    /// Can write its output over its first input, or elsewhere.
    OptionallyInPlace,
    /// Uses them all as scratch memory.
    OverwritesInputs,
}

impl Op {
    pub(crate) fn aliasing(&self) -> Aliasing {
        match self {
            Self::Host(HostOp::InsertEmbeddings | HostOp::MaskPadding)
            | Self::Activation(_)
            | Self::Glu(_)
            | Self::RowGate
            | Self::Add
            | Self::Mul
            | Self::Scale(_)
            | Self::ScaleBy(_)
            | Self::ScaleColumns(_)
            | Self::SubtractColumns(_)
            | Self::Clamp(_)
            | Self::Temperature(_)
            | Self::StreamWeights(_)
            | Self::SoftCap(_)
            | Self::Rope { .. }
            | Self::Hadamard { .. } => Aliasing::InPlace,
            Self::Norm(_) => Aliasing::OptionallyInPlace,
            Self::DeltaRule(_) | Self::Scan(_) => Aliasing::OverwritesInputs,
            Self::Host(HostOp::Input(_) | HostOp::Concat | HostOp::Boundary(_))
            | Self::GetRows { .. }
            | Self::NgramRows { .. }
            | Self::Matmul(_)
            | Self::PerHead(_)
            | Self::Join { .. }
            | Self::Columns { .. }
            | Self::WriteKv(_)
            | Self::Repeat(_)
            | Self::MergeRows { .. }
            | Self::CombineStreams(_)
            | Self::MeanOfStreams(_)
            | Self::MatchStreams(_)
            | Self::Attention(_)
            | Self::SparseAttention(_)
            | Self::Compress(_)
            | Self::Select { .. }
            | Self::Conv { .. }
            | Self::Moe(_) => Aliasing::None,
        }
    }

    /// The tensors that the operation reads.
    pub fn tensors(&self) -> Vec<TensorId> {
        let of_linear = |linear: &Linear| [Some(linear.weight), linear.bias].into_iter().flatten();
        match self {
            Self::GetRows { table: tensor, .. }
            | Self::ScaleBy(tensor)
            | Self::ScaleColumns(tensor)
            | Self::SubtractColumns(tensor) => vec![*tensor],
            Self::Clamp(bounds) => bounds.to_vec(),
            Self::NgramRows { table, .. } => vec![table.rows],
            Self::PerHead(product) => vec![product.weight],
            Self::Matmul(linears) => linears.iter().flat_map(of_linear).collect(),
            Self::Norm(norm) => norm.weight.into_iter().chain(norm.bias).collect(),
            Self::Attention(attention) => attention.sinks.into_iter().collect(),
            Self::SparseAttention(attention) => attention.dense.sinks.into_iter().collect(),
            Self::Compress(compress) => compress.bias.into_iter().collect(),
            Self::StreamWeights(connection) => vec![connection.scales, connection.bias],
            Self::Conv { conv, .. } => [conv.weight].into_iter().chain(conv.bias).collect(),
            Self::Scan(scan) => vec![scan.time_step_bias, scan.decay_rate, scan.skip],
            Self::DeltaRule(rule) => vec![rule.decay_bias, rule.decay_rate],
            Self::Moe(moe) => {
                let linears = moe.projections().into_iter().chain(moe.lora.iter().flatten().flatten());
                let Experts { scales, routing, .. } = moe.experts;
                linears.flat_map(of_linear).chain(scales).chain(routing.bias).chain(routing.by_token).collect()
            }
            Self::Host(_)
            | Self::Join { .. }
            | Self::Repeat(_)
            | Self::MergeRows { .. }
            | Self::CombineStreams(_)
            | Self::MeanOfStreams(_)
            | Self::MatchStreams(_)
            | Self::Select { .. }
            | Self::Temperature(_)
            | Self::Columns { .. }
            | Self::Activation(_)
            | Self::Glu(_)
            | Self::RowGate
            | Self::Add
            | Self::Mul
            | Self::Scale(_)
            | Self::SoftCap(_)
            | Self::Rope { .. }
            | Self::Hadamard { .. }
            | Self::WriteKv(_) => Vec::new(),
        }
    }
}

impl Moe {
    /// The gate, up and down projections.
    pub fn projections(&self) -> [&Linear; 3] {
        [&self.experts.gate, &self.experts.up, &self.experts.down]
    }
}
