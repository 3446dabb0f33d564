//! Layers, and the blocks that they are made of.

use super::{CompressedAttention, HyperConnection, Indexer, Linear, NgramEmbedding, Norm, TensorId};

/// Any number of blocks, applied to the residual stream one after the other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    pub blocks: Vec<Block>,
    /// A single number that multiplies the residual stream at the end.
    pub output_scale: Option<TensorId>,
}

/// `x = residual_norm(x + scale * post_norm(body(pre_norm(x))))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    pub pre_norm: Option<Norm>,
    pub body: Body,
    pub post_norm: Option<Norm>,
    pub scale: f32,
    pub residual_norm: Option<Norm>,
    /// Takes the place of the residual connection.
    pub connection: Option<HyperConnection>,
}

/// What a block computes. Its result is as wide as its input.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer has only a few.
pub enum Body {
    Attention(Attention),
    LatentAttention(LatentAttention),
    CompressedAttention(CompressedAttention),
    DeltaNet(DeltaNet),
    Mamba(Mamba),
    ShortConv(ShortConv),
    Mlp(Mlp),
    Experts(Experts),
    PerLayerGate(PerLayerGate),
    /// It takes and gives all the streams.
    NgramEmbedding(NgramEmbedding),
    /// `sigmoid(gate(x)) * body(x)`, where the gate has one output.
    Gated {
        gate: Linear,
        body: Box<Body>,
    },
    /// The sum of `post_norm(body(pre_norm(x)))` over these blocks, which have no residual connections of their own.
    Parallel(Vec<Block>),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    /// The width of a head's query and key.
    pub head_dim: usize,
    /// The width of a head's value and result.
    pub value_dim: usize,
    pub query: Linear,
    /// Each head's query is followed by `value_dim` gate values, whose sigmoid scales that head's result.
    pub gated: bool,
    pub query_norm: Option<Norm>,
    /// Whether queries and keys are normalized after RoPE, and not before it.
    pub norms_follow_rope: bool,
    pub temperature: Option<Temperature>,
    pub kv: KvSource,
    /// The softplus of this scales the heads' results. It has an output for each head, or for each of their values.
    pub softplus_gate: Option<Linear>,
    pub output: Linear,
    /// An index into [`Blueprint::ropes`](super::Blueprint::ropes).
    pub rope: Option<usize>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A token sees itself and the `window - 1` tokens before it, and unless `causal` as many after it.
    pub window: Option<usize>,
    /// With one, a token sees only the groups of tokens that it selects, and the unfinished group.
    pub indexer: Option<Indexer>,
    /// One score per head that joins the softmax and has no value.
    pub sinks: Option<TensorId>,
    pub causal: bool,
}

/// Where an attention block's keys and values come from.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer has only a few.
pub enum KvSource {
    /// Without a `value` projection, values are the output of the `key` projection.
    Own { key: Linear, value: Option<Linear>, key_norm: Option<Norm>, value_norm: Option<Norm> },
    /// The KV cache of an earlier layer with the same heads and window.
    SharedWith(usize),
}

/// Scales a query by `1 + beta * log(1 + floor(position / period))`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Temperature {
    pub beta: f32,
    pub period: usize,
}

/// Multi-head latent attention (MLA). All heads' keys and values are projections of one latent vector, and only that
/// and one rotated key are cached.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct LatentAttention {
    pub heads: usize,
    /// A low-rank projection and its norm, which come before `query`.
    pub query_down: Option<(Linear, Norm)>,
    /// For each head: the part that is not rotated, and then as many values as `rope_key` has.
    pub query: Linear,
    pub latent: Linear,
    pub latent_norm: Norm,
    pub rope_key: Linear,
    /// From the part of a query that is not rotated to the latent space: the transpose of the projection to keys.
    pub query_to_latent: PerHead,
    pub latent_to_value: PerHead,
    pub output: Linear,
    /// An index into [`Blueprint::ropes`](super::Blueprint::ropes).
    pub rope: usize,
    /// Whether neighbouring values are moved half a head apart before RoPE, as some of transformers' classes do.
    pub separates_pairs: bool,
    pub scale: f32,
}

/// A product of each head with a matrix of its own. The tensor has the same number of rows for every head.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PerHead {
    pub weight: TensorId,
    pub heads: usize,
    /// Where the matrix starts among its head's rows.
    pub first_row: usize,
    pub rows: usize,
    pub columns: usize,
    /// Whether the matrix has a row for each input, and not for each output.
    pub transposed: bool,
}

/// A gated delta net.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Whether value head `h` uses key head `h % key_heads`, as in GGUF. Otherwise value heads are grouped by key head.
    pub tiled: bool,
    /// Queries, keys and values side by side, and the gate of the result.
    pub qkv_gate: ProjectionPair,
    pub gate_activation: Activation,
    pub conv: Conv,
    /// The sigmoid of `beta` is the delta rule's learning rate. The state decays by
    /// `exp(decay_rate * softplus(decay + decay_bias))`.
    pub beta_decay: ProjectionPair,
    pub decay_bias: TensorId,
    pub decay_rate: TensorId,
    pub norm: Norm,
    pub output: Linear,
}

/// Two projections of a delta net's input.
#[derive(Clone, Copy, Debug)]
pub enum ProjectionPair {
    Apart([Linear; 2]),
    /// One projection, which gives all the outputs of one key head and then all those of the next.
    ByKeyHead(Linear),
}

/// Mamba-2: `output(norm(scan(silu(conv(input(x))), time_step(x)) * silu(gate(x))))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mamba {
    pub heads: usize,
    pub head_dim: usize,
    /// Consecutive heads share `B` and `C`, and are normalized together, in this many groups.
    pub groups: usize,
    pub state_size: usize,
    pub gate: Linear,
    /// `x`, `B` and `C`, side by side.
    pub input: Linear,
    pub conv: Conv,
    /// `dt = softplus(time_step(x) + time_step_bias)`, and the state decays by `exp(dt * decay_rate)`.
    pub time_step: Linear,
    pub time_step_bias: TensorId,
    pub decay_rate: TensorId,
    /// `D`: how much of each head's input is added to its result.
    pub skip: TensorId,
    /// The norm of one group. It has no weight of its own, since `norm_weight` differs between the groups.
    pub norm: Norm,
    pub norm_weight: TensorId,
    pub output: Linear,
}

/// `output(output_gate(x) * conv(input_gate(x) * input(x)))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShortConv {
    pub input_gate: Linear,
    pub output_gate: Linear,
    pub input: Linear,
    pub conv: Conv,
    pub output: Linear,
}

/// A causal depthwise convolution. The weight is `[channels, kernel_size]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conv {
    pub weight: TensorId,
    pub bias: Option<TensorId>,
    pub channels: usize,
    pub kernel_size: usize,
    /// The distance in tokens from one tap to the next.
    pub dilation: usize,
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate.
///
/// Here and in [`Experts`], `gate` may be `up` itself, which is then computed once. With ReLU that gives a squared ReLU.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Mlp {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

/// Routed experts (MoE). Each [`Linear`] but the router gives the rows within every matrix of a stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Experts {
    pub count: usize,
    /// How many experts each token is routed to.
    pub used: usize,
    pub router: Linear,
    /// If set, the router reads the block's input through this norm and not through the block's `pre_norm`.
    pub router_norm: Option<Norm>,
    /// Multiplies the router's logits.
    pub router_scale: f32,
    pub routing: Routing,
    /// A factor for each expert's result.
    pub scales: Option<TensorId>,
    /// Projections to and from a narrower space in which the experts work.
    pub latent: Option<[Linear; 2]>,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

/// How a router's logits become the choice of experts and their weights.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Routing {
    pub scoring: Scoring,
    /// Added to scores other than a softmax's for the choice, but not for the weights.
    pub bias: Option<TensorId>,
    /// A table of each token's experts. With one, the scores give only the weights.
    pub by_token: Option<TensorId>,
    pub groups: Option<ExpertGroups>,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
    /// Multiplies the weights at the end.
    pub scale: f32,
}

/// How logits become the experts' scores.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scoring {
    Softmax,
    Sigmoid,
    SqrtSoftplus,
}

/// A token chooses only among the `used` best of `count` groups of consecutive experts. A group is as good as the sum of
/// its two best sigmoid scores, or as its one best softmax score.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ExpertGroups {
    pub count: usize,
    pub used: usize,
}

/// `output(activation(gate(x)) * per_layer_input)`; see [`PerLayerEmbedding`](super::PerLayerEmbedding).
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct PerLayerGate {
    pub gate: Linear,
    pub output: Linear,
    pub activation: Activation,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activation {
    Silu,
    Sigmoid,
    GeluTanh,
    GeluErf,
    Relu,
    Softplus,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with the gate `g` at most `limit` and `u` within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
    /// `silu(g) * u`, within the same limits.
    LimitedSwiglu {
        limit: f32,
    },
}

impl Conv {
    /// How many earlier tokens it reaches back over.
    pub fn history(self) -> usize {
        (self.kernel_size - 1) * self.dilation
    }
}

impl Temperature {
    pub fn factor(self, position: usize) -> f32 {
        1.0 + self.beta * libm::logf(1.0 + (position / self.period) as f32)
    }
}

impl Linear {
    /// Whether both are the same rows of the same matrix.
    pub fn is(&self, other: &Self) -> bool {
        (self.weight, self.first_row) == (other.weight, other.first_row)
    }
}

impl Layer {
    pub(crate) fn new(blocks: impl Into<Vec<Block>>) -> Self {
        Self { blocks: blocks.into(), output_scale: None }
    }

    /// The body of every block, each followed by the bodies nested in it.
    pub fn bodies(&self) -> Vec<&Body> {
        self.blocks.iter().flat_map(|block| block.body.with_nested()).collect()
    }

    /// The layer's first attention, if it has any.
    pub fn attention(&self) -> Option<&Attention> {
        self.bodies().into_iter().find_map(|body| match body {
            Body::Attention(attention) => Some(attention),
            _ => None,
        })
    }

    /// The layer's first routed experts, if it has any.
    pub fn experts(&self) -> Option<&Experts> {
        self.bodies().into_iter().find_map(|body| match body {
            Body::Experts(experts) => Some(experts),
            _ => None,
        })
    }
}

impl Block {
    /// A block with no norms.
    pub(crate) fn plain(body: Body) -> Self {
        Self { pre_norm: None, body, post_norm: None, scale: 1.0, residual_norm: None, connection: None }
    }

    /// The usual block, with a norm before its body.
    pub(crate) fn new(pre_norm: Norm, body: Body) -> Self {
        Self { pre_norm: Some(pre_norm), ..Self::plain(body) }
    }

    pub(crate) fn sandwiched(pre_norm: Norm, body: Body, post_norm: Norm) -> Self {
        Self { post_norm: Some(post_norm), ..Self::new(pre_norm, body) }
    }

    /// The block of the original transformer and of BERT, with a norm after the residual sum.
    pub(crate) fn post_normed(body: Body, residual_norm: Norm) -> Self {
        Self { residual_norm: Some(residual_norm), ..Self::plain(body) }
    }
}

impl Body {
    /// This body, followed by those nested in it.
    pub fn with_nested(&self) -> Vec<&Self> {
        let mut bodies = vec![self];
        match self {
            Self::Gated { body, .. } => bodies.extend(body.with_nested()),
            Self::Parallel(blocks) => bodies.extend(blocks.iter().flat_map(|block| block.body.with_nested())),
            _ => {}
        }
        bodies
    }

    /// Calls `change` on this body and on those nested in it.
    pub(crate) fn visit_mut(&mut self, change: &mut impl FnMut(&mut Self)) {
        change(self);
        match self {
            Self::Gated { body, .. } => body.visit_mut(change),
            Self::Parallel(blocks) => blocks.iter_mut().for_each(|block| block.body.visit_mut(change)),
            _ => {}
        }
    }
}
