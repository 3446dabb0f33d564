//! Attention in which each token sees rows of its own, and the indexer that selects them.
//!
//! A token's rows are copied out of the cache and attended to as a sequence by themselves. Every head of the token uses
//! each row, so the copy costs little beside the products.

use packwise_kernels::{KV_TILE, KvCache, KvTile, Matrix, Queries};

use super::{Executor, PagedSequences, attention_shape, paged};
use crate::{BufferId, Graph, KvId, SparseAttention, Visible};

/// The tokens of one call to a kernel take about this many bytes of copied rows, or of scores.
const SCRATCH_BYTES: usize = 16 << 20;

/// Each row of the batch, as its sequence and its slot there.
fn tokens(sequences: &[Queries]) -> impl Iterator<Item = (usize, usize)> {
    let slots = sequences.iter().map(|sequence| sequence.length - sequence.tokens..sequence.length);
    slots.enumerate().flat_map(|(sequence, slots)| slots.map(move |slot| (sequence, slot)))
}

/// The rows that one token sees: each as its cache and its slot.
struct View {
    sequence: usize,
    rows: Vec<(KvId, usize)>,
}

/// Copied rows: for each token, head and row, a key and then any value.
struct Gathered<'a> {
    bytes: &'a [u8],
    heads: usize,
    /// The room for one token's head, in rows.
    rows: usize,
    row_bytes: usize,
    /// Zero where keys are also the values.
    value_offset: usize,
}

impl KvCache for Gathered<'_> {
    fn tile(&self, token: usize, head: usize, tile: usize) -> KvTile<'_> {
        let keys = &self.bytes[((token * self.heads + head) * self.rows + tile * KV_TILE) * self.row_bytes..];
        KvTile { keys, values: &keys[self.value_offset..], stride: self.row_bytes }
    }
}

impl SparseAttention {
    /// `selected` has room for more groups than an early token has.
    fn rows_seen_from(&self, graph: &Graph, slot: usize, selected: Option<&[f32]>) -> Vec<(KvId, usize)> {
        let cache = self.dense.cache;
        let groups = |ratio: usize| -> Vec<usize> {
            match selected {
                Some(selected) => {
                    selected.iter().take((slot + 1) / ratio).map(|bits| bits.to_bits() as usize).collect()
                }
                None => (0..(slot + 1) / ratio).collect(),
            }
        };
        match self.visible {
            Visible::WindowAnd(entries) => {
                let first = (slot + 1).saturating_sub(graph.kv_caches[cache.0].window.unwrap_or(usize::MAX));
                let mut rows: Vec<_> = (first..=slot).map(|slot| (cache, slot)).collect();
                if let Some(entries) = entries {
                    let ratio = graph.kv_caches[entries.0].ratio;
                    rows.extend(groups(ratio).into_iter().map(|group| (entries, (group + 1) * ratio - 1)));
                }
                rows
            }
            Visible::Groups(ratio) => {
                let whole = groups(ratio).into_iter().flat_map(|group| group * ratio..(group + 1) * ratio);
                whole.chain((slot + 1) / ratio * ratio..slot + 1).map(|slot| (cache, slot)).collect()
            }
        }
    }
}

impl Executor<'_> {
    pub(super) fn sparse_attention(&mut self, graph: &Graph, op: &SparseAttention, inputs: &[BufferId], y: BufferId) {
        let (spec, cache) = (graph.kv_caches[op.dense.cache.0], paged(self.sequences));
        if let Visible::Groups(ratio) = op.visible {
            // Where every token sees all before it, dense attention gives the same bits without a copy.
            let count = self.workspace.buffers[inputs[1]].width();
            if cache.sequences().iter().all(|sequence| sequence.length / ratio <= count) {
                return self.attention(&op.dense, spec, inputs[0], y);
            }
        }
        let sinks = op.dense.sinks.map(|sinks| self.weights.vector(sinks));
        let mut shape = attention_shape(&op.dense, spec, sinks.as_deref());
        (shape.kv_type, shape.window) = (cache.kv_type(), None);
        let bytes_of = |dim| shape.kv_type.row_bytes(dim).expect("the cache has rows of this type");
        let (key_bytes, value_bytes) = (bytes_of(spec.key_dim), bytes_of(spec.value_dim));
        let (row_bytes, value_offset) = (key_bytes + value_bytes, if value_bytes == 0 { 0 } else { key_bytes });

        let (buffers, scratch) = (&mut self.workspace.buffers, &mut self.workspace.gathered);
        let mut output = std::mem::take(&mut buffers[y]);
        let (queries, selected) = (&buffers[inputs[0]], inputs.get(1).map(|&selected| &buffers[selected]));
        let views = tokens(cache.sequences()).enumerate().map(|(row, (sequence, slot))| View {
            sequence,
            rows: op.rows_seen_from(graph, slot, selected.map(|selected| selected.row(row))),
        });
        let views: Vec<View> = views.collect();
        let rows = views.iter().map(|view| view.rows.len()).max().unwrap_or(1);
        let (step, width) = (SCRATCH_BYTES.div_ceil(spec.heads * rows * row_bytes), shape.heads * shape.output_dim());

        let outputs = output.reshape(queries.rows(), width).chunks_mut(step * width);
        for ((views, queries), output) in views.chunks(step).zip(queries.chunks(step * queries.width())).zip(outputs) {
            scratch.resize(scratch.len().max(views.len() * spec.heads * rows * row_bytes), 0);
            let bytes = &mut scratch[..views.len() * spec.heads * rows * row_bytes];
            self.cpu.pool().for_chunks(bytes, KV_TILE * row_bytes, |tile, bytes| {
                for (index, bytes) in (tile * KV_TILE..).zip(bytes.chunks_exact_mut(row_bytes)) {
                    let (view, head) = (&views[index / rows / spec.heads], index / rows % spec.heads);
                    let Some(&(source, slot)) = view.rows.get(index % rows) else { continue };
                    let [key, value] = cache.row(source, view.sequence, head, slot);
                    bytes[..key_bytes].copy_from_slice(key);
                    bytes[key_bytes..].copy_from_slice(value);
                }
            });
            let sequences: Vec<_> = views.iter().map(|view| Queries { tokens: 1, length: view.rows.len() }).collect();
            let gathered = Gathered { bytes, heads: spec.heads, rows, row_bytes, value_offset };
            self.cpu.attention(&shape, queries, &sequences, &gathered, output);
        }
        buffers[y] = output;
    }

    pub(super) fn select(&mut self, graph: &Graph, (id, count): (KvId, usize), inputs: &[BufferId], y: BufferId) {
        let (spec, cache) = (graph.kv_caches[id.0], paged(self.sequences));
        let (buffers, scratch) = (&mut self.workspace.buffers, &mut self.workspace.gathered);
        let mut output = std::mem::take(&mut buffers[y]);
        let (queries, weights) = (&buffers[inputs[0]], inputs.get(1).map(|&weights| &buffers[weights]));
        let (heads, selected) = (queries.width() / spec.key_dim, output.reshape(queries.rows(), count));
        self.cpu.pool().for_rows(selected, count, |_, selected| write_indices(0..count, selected));

        let mut end = 0;
        for (sequence, &Queries { tokens, length }) in cache.sequences().iter().enumerate() {
            end += tokens;
            // Earlier tokens have no more groups than they may select.
            let choosing = (length + 1).saturating_sub((count + 1) * spec.ratio).min(tokens);
            if choosing == 0 {
                continue;
            }
            let groups = length / spec.ratio;
            let row_bytes = cache.row(id, sequence, 0, spec.ratio - 1)[0].len();
            scratch.resize(scratch.len().max(groups * row_bytes), 0);
            let bytes = &mut scratch[..groups * row_bytes];
            self.cpu.pool().for_chunks(bytes, KV_TILE * row_bytes, |tile, bytes| {
                copy_entries(cache, (id, sequence, spec.ratio), tile * KV_TILE, bytes.chunks_exact_mut(row_bytes));
            });
            let keys = Matrix::new(cache.kv_type(), groups, spec.key_dim, bytes).expect("the cache has such rows");

            let (step, mut dots) = (SCRATCH_BYTES.div_ceil(size_of::<f32>() * heads * groups), Vec::new());
            for first in (end - choosing..end).step_by(step) {
                let rows = first..end.min(first + step);
                dots.resize(rows.len() * heads * groups, 0.0);
                let queries = &queries[rows.start * queries.width()..rows.end * queries.width()];
                self.cpu.matmul(queries, &mut [(keys, &mut dots)]);
                let selected = &mut selected[rows.start * count..rows.end * count];
                self.cpu.pool().for_chunks(selected, count, |index, selected| {
                    let row = first + index;
                    let mut scores = vec![0.0; (length - (end - 1 - row)) / spec.ratio];
                    for (head, dots) in dots[index * heads * groups..].chunks_exact(groups).take(heads).enumerate() {
                        let weight = weights.map_or(1.0, |weights| weights.row(row)[head]);
                        scores.iter_mut().zip(dots).for_each(|(score, dot)| *score += weight * dot.max(0.0));
                    }
                    write_indices(highest(&scores, count), selected);
                });
            }
        }
        buffers[y] = output;
    }
}

fn copy_entries<'a>(
    cache: &dyn PagedSequences,
    (id, sequence, ratio): (KvId, usize, usize),
    first_group: usize,
    rows: impl Iterator<Item = &'a mut [u8]>,
) {
    for (group, row) in (first_group..).zip(rows) {
        row.copy_from_slice(cache.row(id, sequence, 0, (group + 1) * ratio - 1)[0]);
    }
}

/// The indices of the `count` highest scores, in ascending order. Of equal scores the earlier wins.
fn highest(scores: &[f32], count: usize) -> Vec<usize> {
    let mut indices: Vec<usize> = (0..scores.len()).collect();
    indices.select_nth_unstable_by(count - 1, |&a, &b| scores[b].total_cmp(&scores[a]).then(a.cmp(&b)));
    indices.truncate(count);
    indices.sort_unstable();
    indices
}

fn write_indices(indices: impl IntoIterator<Item = usize>, row: &mut [f32]) {
    row.iter_mut().zip(indices).for_each(|(bits, index)| *bits = f32::from_bits(index as u32));
}
