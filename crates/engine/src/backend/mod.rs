//! The operations that layers are made of.
//!
//! A back end owns the weights, the cache's memory and a handful of [`Buffer`]s. Layers name these and never see
//! their contents, so the same layers can drive a device that keeps everything on its own side.

mod cpu;
#[cfg(feature = "gpu")]
pub(crate) mod gpu;

use std::ops::Range;

use packwise_arch::blueprint::{Activation, Attention, Conv, DeltaNet, Experts, Linear, Norm, TensorId};
use packwise_kernels::Cpu;

pub(crate) use self::cpu::CpuBackend;
use crate::cache::{PagePlace, StatePlace};
use crate::{Observer, PAGE_TOKENS, Result};

/// Rows of floats, usually one row for each token. An operation gives its output the shape it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Buffer {
    /// The residual stream.
    Stream,
    /// A block's normalized input.
    Input,
    /// What a block adds to the stream.
    Result,
    Query,
    Key,
    Value,
    Gate,
    Up,
    Mixed,
    /// Every layer's side input.
    Side,
    /// The first of an adapter's two products.
    Narrow,
    /// The second: what the adapter adds.
    Update,
    Logits,
}

impl Buffer {
    pub const COUNT: usize = Self::Logits as usize + 1;
}

/// One chunk of tokens, from one or more sequences.
#[derive(Default)]
pub(crate) struct Plan {
    pub tokens: Vec<u32>,
    pub positions: Vec<usize>,
    pub spans: Vec<Span>,
    /// For each span, one table for each kind of page.
    pub tables: Vec<Table>,
    pub pages: Vec<usize>,
    /// The rows whose results are wanted, in order.
    pub wanted: Vec<usize>,
}

/// Consecutive tokens of one sequence.
pub(crate) struct Span {
    pub rows: Range<usize>,
    /// The position of the first.
    pub start: usize,
    pub first_table: usize,
    pub state: usize,
}

/// A sequence's page `passed + i` has the number `pages[start + i]`.
pub(crate) struct Table {
    pub passed: usize,
    pub start: usize,
}

impl Plan {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.positions.clear();
        self.spans.clear();
        self.tables.clear();
        self.pages.clear();
        self.wanted.clear();
    }

    /// The number of the page that holds a position of the span's sequence.
    pub fn page(&self, span: &Span, pool: usize, position: usize) -> usize {
        let table = &self.tables[span.first_table + pool];
        self.pages[table.start + (position / PAGE_TOKENS - table.passed)]
    }
}

/// Which row of a table each token takes.
#[derive(Clone, Copy)]
pub(crate) enum Index {
    Token,
    Position,
    First,
}

#[derive(Clone, Copy)]
pub(crate) enum Combine {
    Add,
    Multiply,
    /// Multiplies by the sigmoid of the other buffer, which may have one value for a whole row.
    SigmoidGate,
}

#[derive(Clone, Copy)]
pub(crate) enum Rescale {
    By(f32),
    /// By the one value of a tensor.
    ByTensor(TensorId),
    /// `cap * tanh(x / cap)`
    SoftCap(f32),
}

pub(crate) trait Backend: Send {
    fn threads(&self) -> usize;
    fn device(&self) -> String {
        "the CPU".to_owned()
    }
    /// The threads and scratch memory, if it computes on the processor.
    fn cpu(&mut self) -> Option<&mut Cpu> {
        None
    }
    /// Whether operations only join a queue, so that the host is free until it reads their result.
    fn queues(&self) -> bool {
        false
    }

    /// Makes a page ready for writing, as a copy of another or with any contents.
    fn prepare_page(&mut self, pool: usize, page: usize, copy_of: Option<usize>);
    /// Makes a recurrent state ready, as a copy of another or as zeros.
    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>);
    /// Starts a chunk. The operations that follow are given the same plan.
    fn begin(&mut self, plan: &Plan);
    fn begin_layer(&mut self, _layer: usize) {}
    /// Ends a chunk, and reports a failure of the device. After one, [`read`](Self::read) gives no rows.
    fn end(&mut self) -> Result<()> {
        Ok(())
    }

    fn look_up(&mut self, plan: &Plan, table: TensorId, width: usize, index: Index, output: Buffer);
    /// Several products with one input, as one job.
    fn project(&mut self, input: Buffer, outputs: &[(&Linear, Buffer)]);
    /// The output may be the input.
    fn normalize(&mut self, norm: &Norm, input: Buffer, output: Buffer);
    /// `gate = activation(gate) * up`
    fn activate(&mut self, activation: Activation, gate: Buffer, up: Option<Buffer>);
    /// What `other` holds afterwards is not defined.
    fn combine(&mut self, how: Combine, target: Buffer, other: Buffer);
    fn rescale(&mut self, how: Rescale, target: Buffer);
    /// Copies these columns from each run of `period` in every row.
    fn pick_columns(&mut self, input: Buffer, columns: Range<usize>, period: usize, output: Buffer);
    fn copy_rows(&mut self, input: Buffer, rows: Range<usize>, output: Buffer);
    /// Drops all but the plan's wanted rows.
    fn keep_wanted(&mut self, plan: &Plan, target: Buffer);

    /// Applies one of the blueprint's rotary embeddings to each head.
    fn rotate(&mut self, rope: usize, head_dim: usize, target: Buffer);
    /// Writes keys and values to the sequences' pages. This and `attend` may alter their inputs.
    fn remember(&mut self, plan: &Plan, attention: &Attention, place: PagePlace, keys: Buffer, values: Buffer);
    fn attend(&mut self, plan: &Plan, attention: &Attention, place: PagePlace, queries: Buffer, output: Buffer);
    fn convolve(&mut self, plan: &Plan, conv: Conv, place: &StatePlace, silu: bool, input: Buffer, output: Buffer);
    /// The inputs are the convolved queries, keys and values, and the projections for decay and strength.
    fn delta_net(&mut self, plan: &Plan, net: &DeltaNet, place: &StatePlace, inputs: [Buffer; 3], output: Buffer);
    /// Routes each row and sums its experts' weighted results. The buffers are the scores, input and output.
    fn experts(&mut self, experts: &Experts, buffers: [Buffer; 3], observer: Option<&mut (dyn Observer + '_)>);

    /// Fills a buffer from the host.
    fn write(&mut self, values: &[f32], width: usize, buffer: Buffer);
    /// Sets the queued operations going, without waiting for them.
    fn submit(&mut self) {}
    /// Waits for a buffer and brings it to the host.
    fn read(&mut self, buffer: Buffer) -> &[f32];
}
