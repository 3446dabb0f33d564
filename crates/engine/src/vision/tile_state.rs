//! The keys and values of one layer of a tower, for all of a tile's patches.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_graph::cpu::{Activations, SequenceState, StateSlices};
use packwise_graph::{KvId, KvSpec, StateId};
use packwise_kernels::{AlignedBuffer, Attention, Cpu, KV_TILE, KvCache, KvTile, Queries, quantize};

use crate::backend::RopeTable;

/// For each head, a tile of keys and a tile of values for every [`KV_TILE`] patches.
pub(super) struct LayerCache {
    kind: TensorType,
    patches: usize,
    heads: usize,
    row_bytes: usize,
    memory: AlignedBuffer,
}

impl LayerCache {
    pub fn new(spec: Option<&KvSpec>, kind: TensorType, patches: usize) -> Self {
        let (heads, dim) = spec.map_or((0, 0), |spec| (spec.heads, spec.key_dim));
        let mut cache =
            Self { kind, patches, heads, row_bytes: dim * kind.block_bytes(), memory: AlignedBuffer::new() };
        cache.memory.resize(heads * cache.head_bytes() / size_of::<f32>());
        cache
    }

    fn head_bytes(&self) -> usize {
        2 * self.patches.next_multiple_of(KV_TILE) * self.row_bytes
    }
}

impl KvCache for LayerCache {
    fn tile(&self, _sequence: usize, head: usize, tile: usize) -> KvTile<'_> {
        let (memory, tile_bytes): (&[u8], _) = (bytemuck::cast_slice(&self.memory), KV_TILE * self.row_bytes);
        let (keys, values) =
            memory[head * self.head_bytes() + 2 * tile * tile_bytes..][..2 * tile_bytes].split_at(tile_bytes);
        KvTile { keys, values, stride: self.row_bytes }
    }
}

/// Some consecutive patches of a tile, as a graph's steps see them.
pub(super) struct TileState<'a> {
    pub rows: Range<usize>,
    /// The angles of those rows.
    pub rope: Option<&'a RopeTable>,
    pub cache: &'a mut LayerCache,
}

impl SequenceState for TileState<'_> {
    fn rope(&mut self, cpu: &Cpu, _: usize, head_dim: usize, x: &mut Activations) {
        let (table, heads) = (self.rope.expect("the tower has a RoPE"), x.width() / head_dim);
        cpu.rope(x, heads, head_dim, table.pairing, &table.cos, &table.sin);
    }

    fn write_kv(&mut self, cpu: &Cpu, _: KvId, keys: &Activations, values: &Activations) {
        let LayerCache { kind, heads, row_bytes, .. } = *self.cache;
        let (head_bytes, dim, rows) = (self.cache.head_bytes(), keys.width() / heads, self.rows.clone());
        cpu.pool().for_chunks(
            bytemuck::cast_slice_mut::<f32, u8>(&mut self.cache.memory),
            head_bytes,
            |head, memory| {
                for (row, patch) in rows.clone().enumerate() {
                    let key_row = patch / KV_TILE * 2 * KV_TILE + patch % KV_TILE;
                    for (source, at) in [(keys, key_row), (values, key_row + KV_TILE)] {
                        let (floats, bytes) =
                            (&source.row(row)[head * dim..][..dim], &mut memory[at * row_bytes..][..row_bytes]);
                        quantize(kind, floats, bytes).expect("the cache's type is a float");
                    }
                }
            },
        );
    }

    fn attend(&mut self, cpu: &mut Cpu, _: KvId, mut shape: Attention, queries: &[f32], out: &mut [f32]) {
        shape.kv_type = self.cache.kind;
        // Every patch sees all the others, so it does not matter which of them the queries are taken to be.
        cpu.attention(
            &shape,
            queries,
            &[Queries { tokens: self.rows.len(), length: self.cache.patches }],
            self.cache,
            out,
        );
    }

    fn position(&self, _: usize) -> usize {
        unreachable!("no tower scales by position")
    }

    fn with_conv_history(&mut self, _: &Cpu, _: StateId, _: &Activations, _: &mut dyn FnMut(StateSlices)) {
        unreachable!("no tower has a recurrent state")
    }

    fn with_state(&mut self, _: StateId, _: &mut dyn FnMut(StateSlices)) {
        unreachable!("no tower has a recurrent state")
    }
}
