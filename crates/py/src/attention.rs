//! Attention over keys and values laid out as transformers has them: `[batch, heads, positions, head_dim]`.

use packwise_gguf::TensorType;
use packwise_kernels::{Attention, Cpu, KV_TILE, KvCache, KvTile, Queries};
use pyo3::prelude::*;

use crate::mask::{Pattern, Run};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
pub struct Strided<'a> {
    memory: &'a [u8],
    /// In bytes, between sequences, heads and positions.
    strides: [usize; 3],
}

impl<'a> Strided<'a> {
    pub fn new(memory: &'a [u8], strides: [usize; 3]) -> Self {
        Self { memory, strides }
    }

    pub fn offset(strides: &[usize], index: [usize; 3]) -> usize {
        strides.iter().zip(index).map(|(stride, index)| stride * index).sum()
    }

    fn from(&self, index: [usize; 3]) -> &'a [u8] {
        &self.memory[Self::offset(&self.strides, index)..]
    }
}

/// Keys and values.
#[derive(Clone, Copy)]
pub struct Memory<'a>(pub [Strided<'a>; 2]);

impl<'a> Memory<'a> {
    /// Returns their type and their shape too.
    pub fn of(keys: &'a Tensor, values: &'a Tensor) -> PyResult<(Self, TensorType, [usize; 4])> {
        let shape = keys.axes("keys")?;
        values.require(keys.dtype, "values")?;
        ensure!(keys.shape == values.shape, "keys are {:?} but values are {:?}", keys.shape, values.shape);
        ensure!(
            keys.is_dense_in(1) && values.is_dense_in(1) && (shape[2] == 1 || keys.strides[2] == values.strides[2]),
            "keys and values need contiguous rows, the same distance apart"
        );
        let view = |part: &'a Tensor| Strided::new(part.memory(), [0, 1, 2].map(|axis| part.strides[axis]));
        Ok((Self([keys, values].map(view)), keys.float_kind()?, shape))
    }
}

/// Each sequence is a batch index and its first position.
struct Sequences<'a>(Memory<'a>, Vec<(usize, usize)>);

impl KvCache for Sequences<'_> {
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_> {
        let (Memory([keys, values]), (batch, first)) = (self.0, self.1[sequence]);
        let index = [batch, kv_head, first + tile * KV_TILE];
        KvTile { keys: keys.from(index), values: values.from(index), stride: keys.strides[2] }
    }
}

/// `queries` and `out` are `[batch][tokens][heads][head_dim]`. A query that is in no run gets zeros.
pub fn attend(cpu: &mut Cpu, mut shape: Attention, queries: &[f32], memory: Memory, runs: &[Run], out: &mut [f32]) {
    let width = shape.heads * shape.head_dim;
    if runs.iter().map(|run| run.queries.len() * width).sum::<usize>() < out.len() {
        out.fill(0.0);
    }
    let together = |a: &Run, b: &Run| {
        a.queries.end == b.queries.start && a.pattern == b.pattern && a.scattered.is_none() && b.scattered.is_none()
    };
    for runs in runs.chunk_by(together) {
        let first = &runs[0];
        shape.causal = first.pattern != Pattern::Full;
        shape.window = if let Pattern::Window(window) = first.pattern { Some(window) } else { None };
        let gathered: [Vec<u8>; 2];
        let cache = if let Some(positions) = &first.scattered {
            let row = shape.head_dim * shape.kv_type.block_bytes();
            let rows = || (0..shape.kv_heads).flat_map(|head| positions.iter().map(move |&at| [first.batch, head, at]));
            gathered = memory.0.map(|part| rows().map(|index| &part.from(index)[..row]).collect::<Vec<_>>().concat());
            let parts = gathered.each_ref().map(|part| Strided::new(part, [0, positions.len() * row, row]));
            Sequences(Memory(parts), vec![(0, 0)])
        } else {
            Sequences(memory, runs.iter().map(|run| (run.batch, run.span.start)).collect())
        };
        let length = |run: &Run| run.scattered.as_ref().map_or(run.span.len(), Vec::len);
        let sizes: Vec<_> = runs.iter().map(|run| Queries { tokens: run.queries.len(), length: length(run) }).collect();
        let rows = first.queries.start * width..runs[runs.len() - 1].queries.end * width;
        cpu.attention(&shape, &queries[rows.clone()], &sizes, &cache, &mut out[rows]);
    }
}
