//! A model as a list of operations.
//!
//! ```text
//! family file -> blocks -> graph -> CPU | GPU | a fused module in transformers
//! ```
//!
//! [`lower`] turns a blueprint's blocks into operations on named values, each written once. A liveness pass then
//! assigns the values to buffers, and checks that no operation reads a value that has been overwritten. The result is a
//! [`Graph`], which also declares the KV caches and recurrent states that it needs. [`cpu`] runs its steps on the CPU,
//! for the engine and for transformers alike.

#![forbid(unsafe_code)]
#![cfg_attr(not(test), warn(clippy::disallowed_methods))]

mod allocate;
mod builder;
pub mod cpu;
pub mod lower;
mod op;

use packwise_arch::blueprint::TensorId;

pub use self::op::{
    AttentionOp, Boundary, Compress, DeltaRule, HostOp, Input, Moe, Op, RowIndex, Scan, SparseAttention, Visible,
};

/// A buffer of activations, with one row for each token. An operation gives its outputs the shapes that they need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BufferId(pub usize);

/// An index into [`Graph::kv_caches`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvId(pub usize);

/// An index into [`Graph::states`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StateId(pub usize);

#[derive(Clone, Debug)]
pub struct Graph {
    pub steps: Vec<Step>,
    /// Holds the result after the last step.
    pub output: BufferId,
    /// Every [`BufferId`] in the steps is less than this.
    pub buffers: usize,
    pub kv_caches: Vec<KvSpec>,
    pub states: Vec<StateSpec>,
}

/// An operation with its buffers, in the order that [`Op`] documents.
#[derive(Clone, Debug)]
pub struct Step {
    pub op: Op,
    pub inputs: Vec<BufferId>,
    pub outputs: Vec<BufferId>,
}

/// The keys and values that an attention block keeps for each token.
#[derive(Clone, Copy, Debug)]
pub struct KvSpec {
    /// The layer that writes them.
    pub layer: usize,
    pub heads: usize,
    pub key_dim: usize,
    /// Zero if the keys serve as the values too.
    pub value_dim: usize,
    /// If set, only this many of the latest tokens are read.
    pub window: Option<usize>,
    /// Only the last of every `ratio` tokens has a row.
    pub ratio: usize,
}

/// A recurrent state: float32 values that a block keeps for each sequence, and which start as zeros.
#[derive(Clone, Copy, Debug)]
pub struct StateSpec {
    pub layer: usize,
    pub values: usize,
}

impl Graph {
    /// Whether a row's result depends on other rows, so that a sequence's rows cannot be run in arbitrary pieces.
    pub fn mixes_tokens(&self) -> bool {
        !self.kv_caches.is_empty() || !self.states.is_empty()
    }

    /// The tensors that the steps read, in order of use and with repeats.
    pub fn tensors(&self) -> impl Iterator<Item = TensorId> {
        self.steps.iter().flat_map(|step| step.op.tensors())
    }
}
