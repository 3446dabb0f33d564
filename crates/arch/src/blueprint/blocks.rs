//! Layers, and the blocks that they are made of.

use super::{Linear, Norm, TensorId};

/// Any number of blocks, applied to the residual stream one after the other.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    pub blocks: Vec<Block>,
    /// A single number that multiplies the residual stream at the end.
    pub output_scale: Option<TensorId>,
}

/// `x = residual_norm(x + post_norm(body(pre_norm(x))))`
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block {
    pub pre_norm: Option<Norm>,
    pub body: Body,
    pub post_norm: Option<Norm>,
    pub residual_norm: Option<Norm>,
}

/// What a block computes. Its result is as wide as its input.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // A layer has only a few.
pub enum Body {
    Attention(Attention),
    DeltaNet(DeltaNet),
    ShortConv(ShortConv),
    Mlp(Mlp),
    Experts(Experts),
    PerLayerGate(PerLayerGate),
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
    pub kv: KvSource,
    pub output: Linear,
    /// An index into [`Blueprint::ropes`](super::Blueprint::ropes).
    pub rope: Option<usize>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A token sees itself and the `window - 1` tokens before it, and unless `causal` as many after it.
    pub window: Option<usize>,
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
    /// Queries, keys and values, side by side.
    pub qkv: Linear,
    pub conv: Conv,
    /// The state decays by `exp(decay_rate * softplus(decay(x) + decay_bias))`.
    pub decay: Linear,
    pub decay_bias: TensorId,
    pub decay_rate: TensorId,
    /// The sigmoid of this is the delta rule's learning rate.
    pub beta: Linear,
    pub norm: Norm,
    pub gate: Linear,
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
    pub channels: usize,
    pub kernel_size: usize,
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate.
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
    /// Multiplies the router's logits before the softmax.
    pub router_scale: f32,
    /// Whether the chosen experts' weights are scaled to sum to one.
    pub renormalize: bool,
    /// A factor for each expert's result.
    pub scales: Option<TensorId>,
    pub gate: Linear,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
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
    /// `g * sigmoid(alpha * g) * (u + 1)`, with the gate `g` at most `limit` and `u` within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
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
        Self { pre_norm: None, body, post_norm: None, residual_norm: None }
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
