//! What a model computes, in terms that belong to no family.
//!
//! The engine runs any [`Blueprint`], so a family made of these parts needs no engine code. Every size in a
//! blueprint has been checked against the shapes of the tensors that it names.

/// A tensor's position in [`Description::links`](crate::Description::links).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TensorId(pub usize);

/// A whole model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Blueprint {
    /// The width of the residual stream.
    pub hidden: usize,
    pub vocabulary: usize,
    /// The longest sequence that the model was made for.
    pub context: usize,
    pub embedding: Embedding,
    /// The rotary embeddings that attention layers refer to.
    pub ropes: Vec<Rope>,
    pub layers: Vec<Layer>,
    pub final_norm: Option<Norm>,
    /// The projection to logits. An encoder has none.
    pub head: Option<Linear>,
    /// Logits become `cap * tanh(logits / cap)`.
    pub logit_cap: Option<f32>,
    /// How final states become one embedding, if the model says.
    pub pooling: Option<Pooling>,
}

/// From token ids to the first residual stream.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Embedding {
    pub tokens: TensorId,
    pub scale: f32,
    /// A learned row to add for each position.
    pub positions: Option<TensorId>,
    /// A table of segment embeddings, whose first row is added to every token.
    pub token_types: Option<TensorId>,
    pub norm: Option<Norm>,
    pub per_layer: Option<PerLayerEmbedding>,
    /// Only in a [`mtp`](crate::Description::predictor).
    pub mtp_input: Option<MtpInput>,
}

/// Joins each token to the final state that the model had just before it:
/// `x = projection([embedding_norm(x), hidden_norm(state)])`.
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
    /// One layer's share of each row.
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

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Layer {
    pub mixer: Block<Mixer>,
    pub feed_forward: Block<FeedForward>,
    /// Mixes in the layer's share of [`PerLayerEmbedding`].
    pub per_layer: Option<Block<PerLayerGate>>,
    /// A single number that multiplies the residual stream at the end.
    pub output_scale: Option<TensorId>,
}

/// One step along the residual stream: `x = residual_norm(x + after(body(before(x))))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Block<T> {
    pub pre_norm: Option<Norm>,
    pub body: T,
    pub post_norm: Option<Norm>,
    pub residual_norm: Option<Norm>,
}

/// Normalizes each run of `width` values.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Norm {
    /// Whether the mean is subtracted first: a layer norm, where otherwise it is an RMS norm.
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

/// The part of a layer that looks at other positions.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // There is one per layer.
pub enum Mixer {
    Attention(Attention),
    DeltaNet(DeltaNet),
    ShortConv(ShortConv),
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Attention {
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    pub query: Linear,
    /// Each head's query is followed by as many gate values, whose sigmoid scales that head's result.
    pub gated: bool,
    pub query_norm: Option<Norm>,
    pub kv: KvSource,
    pub output: Linear,
    /// An index into [`Blueprint::ropes`].
    pub rope: Option<usize>,
    pub scale: f32,
    pub soft_cap: Option<f32>,
    /// A token sees itself and the `window - 1` tokens before it.
    pub window: Option<usize>,
    /// One score per head that joins the softmax and has no value.
    pub sinks: Option<TensorId>,
    pub causal: bool,
}

/// Where an attention layer's keys and values come from.
#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // There is one per layer.
pub enum KvSource {
    /// Without a `value` projection, values start as a copy of the keys.
    Own { key: Linear, value: Option<Linear>, key_norm: Option<Norm>, value_norm: Option<Norm> },
    /// Those of an earlier layer with the same heads and window.
    SharedWith(usize),
}

/// Pair `i` of each head turns by `position * frequencies[i]`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Rope {
    /// Whether a pair is two neighbours, or one value from each half of the rotated part.
    pub interleaved: bool,
    pub frequencies: Vec<f32>,
    /// Other frequencies, for a context longer than the given length.
    pub long_context: Option<(usize, Vec<f32>)>,
    /// Multiplies the sines and cosines.
    pub magnitude: f32,
}

/// A gated delta net. Value head `h` uses key head `h % key_heads`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Queries, keys and values, side by side.
    pub qkv: Linear,
    pub conv: Conv,
    /// The state decays by `exp(decay_rate * softplus(decay(x) + decay_bias))`.
    pub decay: Linear,
    pub decay_bias: TensorId,
    pub decay_rate: TensorId,
    /// The sigmoid of this is how strongly a token is written to the state.
    pub beta: Linear,
    pub norm: Norm,
    pub gate: Linear,
    pub output: Linear,
}

/// `output(output_gate(x) * conv(input_gate(x) * input(x)))`.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ShortConv {
    pub input_gate: Linear,
    pub output_gate: Linear,
    pub input: Linear,
    pub conv: Conv,
    pub output: Linear,
}

/// A causal convolution of each channel by itself. The weight is `[channels, taps]`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Conv {
    pub weight: TensorId,
    pub channels: usize,
    pub kernel_size: usize,
}

#[derive(Clone, Debug)]
#[allow(clippy::large_enum_variant)] // There is one per layer.
pub enum FeedForward {
    Dense(Dense),
    /// Routed experts, plus perhaps one for every token, scaled by the sigmoid of its one-output gate.
    Experts {
        routed: Experts,
        shared: Option<(Linear, Dense)>,
    },
    /// The sum of two branches with norms of their own. The router reads the stream through `router_norm`.
    Branches {
        dense: Block<Dense>,
        routed: Block<Experts>,
        router_norm: Norm,
    },
}

/// `down(activation(gate(x)) * up(x))`, or `down(activation(up(x)))` without a gate.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Dense {
    pub gate: Option<Linear>,
    pub up: Linear,
    pub down: Linear,
    pub activation: Activation,
}

/// A mixture of experts. Each [`Linear`] but the router gives the rows within every matrix of a stack.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Experts {
    pub count: usize,
    pub used: usize,
    pub router: Linear,
    /// Multiplies the router's scores before the softmax.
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

/// `output(activation(gate(x)) * side_input)`.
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
    GeluTanh,
    GeluErf,
    /// `g * sigmoid(alpha * g) * (u + 1)`, with the gate `g` at most `limit` and `u` within `±limit`.
    ClampedSwiglu {
        alpha: f32,
        limit: f32,
    },
}

impl Blueprint {
    /// Whether a token's result depends only on those before it.
    pub fn is_causal(&self) -> bool {
        self.layers.iter().all(|layer| !matches!(&layer.mixer.body, Mixer::Attention(attention) if !attention.causal))
    }
}

impl Layer {
    /// The experts that it routes tokens to, if it is a mixture.
    pub fn experts(&self) -> Option<&Experts> {
        match &self.feed_forward.body {
            FeedForward::Dense(_) => None,
            FeedForward::Experts { routed, .. } => Some(routed),
            FeedForward::Branches { routed, .. } => Some(&routed.body),
        }
    }

    pub(crate) fn new(mixer: Block<Mixer>, feed_forward: Block<FeedForward>) -> Self {
        Self { mixer, feed_forward, per_layer: None, output_scale: None }
    }
}

impl<T> Block<T> {
    /// The usual block, with a norm before its body.
    pub(crate) fn new(pre_norm: Norm, body: T) -> Self {
        Self { pre_norm: Some(pre_norm), body, post_norm: None, residual_norm: None }
    }

    pub(crate) fn sandwiched(pre_norm: Norm, body: T, post_norm: Norm) -> Self {
        Self { post_norm: Some(post_norm), ..Self::new(pre_norm, body) }
    }

    pub(crate) fn post_normed(body: T, residual_norm: Norm) -> Self {
        Self { pre_norm: None, body, post_norm: None, residual_norm: Some(residual_norm) }
    }
}

impl Linear {
    /// Splits a fused projection into consecutive ones with these numbers of outputs.
    pub(crate) fn split<const N: usize>(self, outputs: [usize; N]) -> [Self; N] {
        let mut next = self.first_row;
        outputs.map(|outputs| {
            next += outputs;
            Self { first_row: next - outputs, outputs, ..self }
        })
    }
}
