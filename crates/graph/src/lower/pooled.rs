//! From pooled hidden states to embeddings or a classifier's logits.

use packwise_arch::Description;
use packwise_arch::blueprint::{Activation, DenseActivation};

use super::Lowering;
use crate::{Graph, Input, Op};

/// The layers that follow pooling, if the model has any. It shares no buffer with `model`.
pub fn pooled_head(description: &Description, model: &Graph) -> Option<Graph> {
    let blueprint = description.blueprint();
    if blueprint.pooled_head.layers.is_empty() {
        return None;
    }
    let mut lowering = Lowering::new(description);
    let mut x = lowering.input(Input::Hidden, "pooled", blueprint.hidden);
    for dense in &blueprint.pooled_head.layers {
        x = lowering.linear("dense", &dense.linear, x);
        let activation = match dense.activation {
            DenseActivation::Identity => None,
            DenseActivation::Tanh => Some(Op::SoftCap(1.0)),
            DenseActivation::Gelu => Some(Op::Activation(Activation::GeluErf)),
            DenseActivation::Silu => Some(Op::Activation(Activation::Silu)),
        };
        if let Some(activation) = activation {
            x = lowering.graph.map(activation, &[x]);
        }
        x = lowering.norm(&dense.norm, x);
    }
    Some(lowering.finish(x, model.buffers))
}
