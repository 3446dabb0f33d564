//! The few layers of a model that between them need all of its kernels.

use std::collections::BTreeSet;
use std::mem::discriminant;

use packwise_graph::{Boundary, HostOp, Op, Step};

use crate::backend::Program;

/// With fewer layers, the head and the wait for the device would be too much of a step's time.
const MIN_LAYERS: usize = 2;

pub(super) struct Sample {
    /// In ascending order.
    pub layers: Vec<usize>,
    /// Each kind of step in the model.
    pub kinds: BTreeSet<String>,
}

impl Sample {
    /// The later layers are preferred, since those go on a GPU that cannot hold all.
    pub fn of(program: &Program) -> Self {
        let is_boundary = |step: &Step| matches!(step.op, Op::Host(HostOp::Boundary(Boundary::AfterLayers(_))));
        let stages: Vec<&[Step]> = program.graph.steps.split(is_boundary).collect();
        let all_layers = &stages[1..stages.len() - 1];
        let (mut layers, mut kinds) = (BTreeSet::new(), BTreeSet::new());
        for (layer, steps) in all_layers.iter().enumerate().rev() {
            let known = kinds.len();
            kinds.extend(steps.iter().map(|step| kind_of(program, step)));
            if kinds.len() > known || all_layers.len() - layer <= MIN_LAYERS {
                layers.insert(layer);
                // A layer that shares another's KV cache needs that one too.
                layers.extend(steps.iter().filter_map(|step| match &step.op {
                    Op::Attention(attention) => Some(program.graph.kv_caches[attention.cache.0].layer),
                    _ => None,
                }));
            }
        }
        kinds.extend(program.steps().map(|step| kind_of(program, step)));
        Self { layers: layers.into_iter().collect(), kinds }
    }
}

/// What decides a step's kernels and their work: the operation, and the types and shapes of what it reads.
fn kind_of(program: &Program, step: &Step) -> String {
    let (links, factors) = (program.description.links(), program.description.factors());
    let tensors = step.op.tensors().into_iter().map(|id| match links.get(id.0) {
        Some(link) => format!("{} {:?} {}", link.stored(program.file).kind(), link.shape, link.storage.is_encoded()),
        None => format!("{:?}", factors[id.0 - links.len()].dims()),
    });
    let cache = match &step.op {
        Op::Attention(attention) => Some(attention.cache),
        Op::SparseAttention(attention) => Some(attention.dense.cache),
        &Op::WriteKv(cache) => Some(cache),
        _ => None,
    };
    let cache = cache
        .map(|id| program.graph.kv_caches[id.0])
        .map(|spec| (program.layout.kv_type, spec.heads, spec.key_dim, spec.value_dim, spec.window, spec.ratio));
    format!("{:?} {:?} {cache:?}", discriminant(&step.op), tensors.collect::<Vec<_>>())
}
