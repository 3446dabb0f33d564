//! Attention over keys and values laid out as transformers has them: `[batch, heads, positions, head_dim]`.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_kernels::{Attention, Cpu, KV_TILE, KvCache, KvTile, Queries};
use pyo3::prelude::*;

use crate::mask::{Pattern, QueryGroup};
use crate::tensor::Tensor;

#[derive(Clone, Copy)]
struct Strided<'a> {
    memory: &'a [u8],
    /// In bytes, between sequences, heads and positions.
    strides: [usize; 3],
}

impl<'a> Strided<'a> {
    fn of(tensor: &'a Tensor) -> Self {
        Self { memory: tensor.memory(), strides: [0, 1, 2].map(|axis| tensor.strides[axis]) }
    }

    /// The memory from a sequence's head's position on.
    fn from(&self, index: [usize; 3]) -> &'a [u8] {
        &self.memory[offset(&self.strides, index)..]
    }

    /// A contiguous copy, `[heads, positions, row_bytes]`, of some positions of one sequence.
    fn gather(&self, batch: usize, heads: usize, positions: &[usize], row_bytes: usize) -> Vec<u8> {
        let mut rows = Vec::with_capacity(heads * positions.len() * row_bytes);
        for head in 0..heads {
            positions.iter().for_each(|&position| rows.extend(&self.from([batch, head, position])[..row_bytes]));
        }
        rows
    }
}

fn offset(strides: &[usize], index: [usize; 3]) -> usize {
    strides.iter().zip(index).map(|(stride, index)| stride * index).sum()
}

#[derive(Clone, Copy)]
pub struct KvTensors<'a> {
    keys: Strided<'a>,
    values: Strided<'a>,
    kind: TensorType,
    /// The number of positions.
    pub length: usize,
}

impl<'a> KvTensors<'a> {
    pub fn of(keys: &'a Tensor, values: &'a Tensor) -> PyResult<Self> {
        let [.., length, _] = keys.axes::<4>("keys")?;
        values.require(keys.dtype, "values")?;
        let fits = values.axes::<4>("values")?[..3] == keys.shape[..3];
        ensure!(fits, "keys are {:?} but values are {:?}", keys.shape, values.shape);
        ensure!(keys.is_dense_in(1) && values.is_dense_in(1), "keys and values need contiguous rows");
        Ok(Self { keys: Strided::of(keys), values: Strided::of(values), kind: keys.float_kind()?, length })
    }
}

/// What the kernel sees as its sequences: for each, a batch index and a first position.
struct KernelSequences<'a>(KvTensors<'a>, Vec<(usize, usize)>);

impl KvCache for KernelSequences<'_> {
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_> {
        let (KvTensors { keys, values, .. }, (batch, first)) = (self.0, self.1[sequence]);
        let index = [batch, kv_head, first + tile * KV_TILE];
        KvTile { keys: keys.from(index), values: values.from(index), stride: keys.strides[2] }
    }

    fn value_stride(&self) -> Option<usize> {
        Some(self.0.values.strides[2])
    }
}

/// `queries` and `out` are `[batch, tokens, heads, width]`. A query that is in no group gets zeros. The groups
/// decide `shape`'s causality and window, and the tensors its type.
pub fn attend(
    cpu: &mut Cpu,
    mut shape: Attention,
    queries: &[f32],
    kv: KvTensors,
    groups: &[QueryGroup],
    out: &mut [f32],
) {
    let (width, out_width) = (shape.heads * shape.head_dim, shape.heads * shape.output_dim());
    if groups.iter().map(|group| group.queries.len() * out_width).sum::<usize>() < out.len() {
        out.fill(0.0);
    }
    shape.kv_type = kv.kind;
    let share_a_call = |a: &QueryGroup, b: &QueryGroup| {
        a.queries.end == b.queries.start && a.pattern == b.pattern && a.gathered.is_none() && b.gathered.is_none()
    };
    for groups in groups.chunk_by(share_a_call) {
        let first = &groups[0];
        shape.causal = first.pattern != Pattern::Full;
        shape.window = if let Pattern::Window(window) = first.pattern { Some(window) } else { None };
        let copies: [Vec<u8>; 2];
        let sequences = if let Some(positions) = &first.gathered {
            let row_bytes = shape.cached_dims().map(|dim| dim * kv.kind.block_bytes());
            copies = [(kv.keys, row_bytes[0]), (kv.values, row_bytes[1])]
                .map(|(part, row_bytes)| part.gather(first.batch, shape.kv_heads, positions, row_bytes));
            let [keys, values] = [0, 1].map(|part| Strided {
                memory: &copies[part],
                strides: [0, positions.len() * row_bytes[part], row_bytes[part]],
            });
            KernelSequences(KvTensors { keys, values, ..kv }, vec![(0, 0)])
        } else {
            KernelSequences(kv, groups.iter().map(|group| (group.batch, group.span.start)).collect())
        };
        let size_of = |group: &QueryGroup| Queries {
            tokens: group.queries.len(),
            length: group.gathered.as_ref().map_or(group.span.len(), Vec::len),
        };
        let sizes: Vec<Queries> = groups.iter().map(size_of).collect();
        let (start, end) = (first.queries.start, groups[groups.len() - 1].queries.end);
        let (queries, out) = (&queries[start * width..end * width], &mut out[start * out_width..end * out_width]);
        cpu.attention(&shape, queries, &sizes, &sequences, out);
    }
}

/// Writes `rows`, which are `[batch, tokens, heads, head_dim]`, to these positions of a cache that [`KvTensors::of`] has
/// checked.
pub fn write_rows(cpu: &Cpu, cache: &mut Tensor, positions: Range<usize>, rows: &[f32]) {
    let [batches, heads, length, head_dim] = cache.axes("the cache").expect("it was checked");
    let (kind, strides, tokens) = (cache.float_kind().expect("it was checked"), cache.strides.clone(), positions.len());
    let (row_bytes, sequence_values) = (head_dim * kind.block_bytes(), tokens * heads * head_dim);
    let sequence_bytes = offset(&strides, [0, heads - 1, length - 1]) + row_bytes;
    // Each sequence is a task, unless their rows are interleaved in memory.
    let (task_sequences, task_bytes) =
        if strides[0] >= sequence_bytes { (1, strides[0]) } else { (batches, usize::MAX) };
    cpu.pool().for_chunks(cache.memory_mut(), task_bytes, |task, memory| {
        let rows = &rows[task * sequence_values..][..task_sequences * sequence_values];
        for (index, row) in rows.chunks_exact(head_dim).enumerate() {
            let (token, head) = (index / heads, index % heads);
            let start = offset(&strides, [token / tokens, head, positions.start + token % tokens]);
            packwise_kernels::quantize(kind, row, &mut memory[start..][..row_bytes]).expect("it is a float type");
        }
    });
}
