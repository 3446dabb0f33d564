//! Lowers a model, or a part of one, to a [`Graph`]. This is the only forward pass.

mod attention;
mod blocks;
mod embedding;
mod pooled;
mod recurrent;
mod sparse;
mod streams;
mod tower;

use packwise_arch::Description;
use packwise_arch::blueprint::{Activation, Body, Layer, Linear, Norm};

pub use self::pooled::pooled_head;
pub use self::tower::{StageResult, TowerStage, tower};
use crate::allocate::{Allocation, allocate};
use crate::builder::{Builder, Value};
use crate::{Boundary, Graph, HostOp, Input, KvSpec, Op, StateSpec};

/// From tokens to the last hidden states, after the final norm.
///
/// With `quantized_kv`, heads go through a Hadamard transform on their way into and out of the KV cache.
pub fn model(description: &Description, quantized_kv: bool) -> Graph {
    model_with_layers(description, &(0..description.blueprint().layers.len()).collect::<Vec<_>>(), quantized_kv)
}

/// Like [`model`], but it skips all other layers.
pub fn model_with_layers(description: &Description, layers: &[usize], quantized_kv: bool) -> Graph {
    let blueprint = description.blueprint();
    let mut lowering = Lowering { quantized_kv, ..Lowering::new(description) };
    let mut hidden = lowering.embedding(&blueprint.embedding);
    hidden = lowering.spread(hidden);
    lowering.boundary(Boundary::AfterLayers(0), hidden);
    for &index in layers {
        lowering.layer = index;
        let (layer, is_last) = (&blueprint.layers[index], Some(&index) == layers.last());
        // The blocks up to here are the layer's only ones that can mix tokens.
        let mixing = layer.blocks.iter().rposition(|block| mixes_tokens(&block.body)).map_or(0, |last| last + 1);
        for block in &layer.blocks[..mixing] {
            hidden = lowering.residual_block(block, hidden);
        }
        if is_last {
            lowering.boundary(Boundary::RowsIndependent, hidden);
        }
        for block in &layer.blocks[mixing..] {
            hidden = lowering.residual_block(block, hidden);
        }
        hidden = lowering.output_scale(layer, hidden);
        lowering.boundary(Boundary::AfterLayers(index + 1), hidden);
    }
    if let Some(connection) = &blueprint.final_connection {
        hidden = lowering.final_mix(connection, hidden);
    }
    hidden = lowering.norm(&blueprint.final_norm, hidden);
    lowering.finish(hidden, 0)
}

/// From last hidden states to logits, if the model has a head. It shares no buffer with `model`.
pub fn head(description: &Description, model: &Graph) -> Option<Graph> {
    let blueprint = description.blueprint();
    let mut lowering = Lowering::new(description);
    let hidden = lowering.input(Input::Hidden, "hidden", blueprint.hidden);
    let mut logits = lowering.linear("logits", &blueprint.head?, hidden);
    logits = lowering.scale(blueprint.logit_scale, logits);
    if let Some(cap) = blueprint.logit_cap {
        logits = lowering.graph.map(Op::SoftCap(cap), &[logits]);
    }
    Some(lowering.finish(logits, model.buffers))
}

/// One graph for each block of a layer, for batches that may hold padding. Each graph's output is the next one's input.
pub fn layer(description: &Description, layer: &Layer) -> Vec<Graph> {
    let blueprint = description.blueprint();
    let graph_of = |(index, block)| {
        part(description, blueprint.streams * blueprint.hidden, |lowering, x| {
            let hidden = lowering.residual_block(block, x);
            if index + 1 == layer.blocks.len() { lowering.output_scale(layer, hidden) } else { hidden }
        })
    };
    layer.blocks.iter().enumerate().map(graph_of).collect()
}

/// A block's body without its norms and residual connection, for batches that may hold padding.
pub fn body(description: &Description, body: &Body) -> Graph {
    part(description, description.blueprint().hidden, |lowering, x| lowering.body(body, x, x))
}

pub fn norm(description: &Description, norm: Norm) -> Graph {
    part(description, norm.width, |lowering, x| lowering.norm(&Some(norm), x))
}

/// An activation function by itself. It takes rows of any width.
pub fn activation(activation: Activation) -> Graph {
    let mut graph = Builder::default();
    let x = graph.compute("x", 1, Op::Host(HostOp::Input(Input::Hidden)), &[]);
    let y = graph.map(Op::Activation(activation), &[x]);
    let Allocation { steps, output, buffers } = allocate(graph, y, 0);
    Graph { steps, output, buffers, kv_caches: Vec::new(), states: Vec::new() }
}

fn part(description: &Description, width: usize, lower: impl FnOnce(&mut Lowering, Value) -> Value) -> Graph {
    let mut lowering = Lowering { has_padding: true, ..Lowering::new(description) };
    let x = lowering.input(Input::Hidden, "hidden", width);
    let y = lower(&mut lowering, x);
    lowering.finish(y, 0)
}

fn mixes_tokens(body: &Body) -> bool {
    match body {
        Body::Attention(_) | Body::LatentAttention(_) | Body::DeltaNet(_) | Body::Mamba(_) | Body::ShortConv(_) => true,
        Body::CompressedAttention(_) | Body::NgramEmbedding(_) => true,
        // A table is read by the batch's tokens, so all of the batch's rows must still be there.
        Body::Experts(experts) => experts.routing.by_token.is_some(),
        Body::Mlp(_) | Body::PerLayerGate(_) => false,
        Body::Gated { body, .. } => mixes_tokens(body),
        Body::Parallel(blocks) => blocks.iter().any(|block| mixes_tokens(&block.body)),
    }
}

struct Lowering<'a> {
    description: &'a Description,
    quantized_kv: bool,
    has_padding: bool,
    graph: Builder,
    kv_caches: Vec<KvSpec>,
    states: Vec<StateSpec>,
    /// The index of the layer that is being lowered.
    layer: usize,
    /// In a whole model with per-layer embeddings, those of all layers: `[tokens, layers * width]`.
    per_layer_inputs: Option<Value>,
}

impl<'a> Lowering<'a> {
    fn new(description: &'a Description) -> Self {
        Self {
            description,
            quantized_kv: false,
            has_padding: false,
            graph: Builder::default(),
            kv_caches: Vec::new(),
            states: Vec::new(),
            layer: 0,
            per_layer_inputs: None,
        }
    }

    fn finish(self, output: Value, first_buffer: usize) -> Graph {
        let Allocation { steps, output, buffers } = allocate(self.graph, output, first_buffer);
        Graph { steps, output, buffers, kv_caches: self.kv_caches, states: self.states }
    }

    fn input(&mut self, input: Input, name: &'static str, width: usize) -> Value {
        self.graph.compute(name, width, Op::Host(HostOp::Input(input)), &[])
    }

    fn boundary(&mut self, boundary: Boundary, hidden: Value) {
        self.graph.effect(Op::Host(HostOp::Boundary(boundary)), &[hidden]);
    }

    /// A projection, within its bounds if it has any.
    fn linear(&mut self, name: &'static str, linear: &Linear, x: Value) -> Value {
        let mut clamps = self.description.tower().into_iter().flat_map(|tower| &tower.clamps);
        let Some(clamp) = clamps.find(|clamp| clamp.weight == linear.weight) else {
            return self.adapted_linear(name, linear, x);
        };
        let x = self.graph.map(Op::Clamp(clamp.input), &[x]);
        let y = self.adapted_linear(name, linear, x);
        self.graph.map(Op::Clamp(clamp.output), &[y])
    }

    /// A projection, with its LoRA update if the model has an adapter.
    fn adapted_linear(&mut self, name: &'static str, linear: &Linear, x: Value) -> Value {
        let y = self.graph.matmul(name, linear, x);
        let Some([a, b]) = self.description.lora_of(linear) else { return y };
        let low_rank = self.graph.matmul("lora_a", &a, x);
        let update = self.graph.matmul("lora_b", &b, low_rank);
        self.graph.map(Op::Add, &[y, update])
    }

    fn norm(&mut self, norm: &Option<Norm>, x: Value) -> Value {
        let Some(norm) = *norm else { return x };
        assert!(x.width.is_multiple_of(norm.width), "{} does not fit a norm of {}", x.name, norm.width);
        self.graph.map(Op::Norm(norm), &[x])
    }

    fn scale(&mut self, factor: f32, x: Value) -> Value {
        if factor == 1.0 { x } else { self.graph.map(Op::Scale(factor), &[x]) }
    }

    fn output_scale(&mut self, layer: &Layer, hidden: Value) -> Value {
        layer.output_scale.map_or(hidden, |scale| self.graph.map(Op::ScaleBy(scale), &[hidden]))
    }
}
