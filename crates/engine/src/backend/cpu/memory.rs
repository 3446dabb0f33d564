//! The memory behind pages and recurrent states.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_kernels::{KV_TILE, KvCache, KvTile, quantize};

use super::buffers::Rows;
use crate::PAGE_TOKENS;
use crate::backend::Plan;
use crate::cache::PagePlace;

const _: () = assert!(PAGE_TOKENS == KV_TILE);

/// Numbered blocks of one size, each allocated when it is first used.
pub(super) struct Blocks {
    floats: usize,
    blocks: Vec<Rows>,
}

impl Blocks {
    pub fn new(bytes: usize) -> Self {
        Self { floats: bytes.div_ceil(size_of::<f32>()), blocks: Vec::new() }
    }

    /// Makes a block exist, as a copy of another if one is named. Otherwise it is zeros, or with `clear` unset
    /// whatever its last user left.
    pub fn prepare(&mut self, number: usize, copy_of: Option<usize>, clear: bool) {
        if self.blocks.len() <= number {
            self.blocks.resize_with(number + 1, Rows::default);
        }
        let mut block = std::mem::take(&mut self.blocks[number]);
        let was_used = !block.is_empty();
        block.shaped(1, self.floats);
        match copy_of {
            Some(source) => block.copy_from_slice(&self.blocks[source]),
            None if clear && was_used => block.fill(0.0),
            None => {}
        }
        self.blocks[number] = block;
    }

    /// Writes one row for each of the plan's tokens, a head at a time, as keys or as values.
    pub fn write(
        &mut self,
        plan: &Plan,
        place: PagePlace,
        kind: TensorType,
        head_dim: usize,
        rows: &Rows,
        values: bool,
    ) {
        for span in &plan.spans {
            for (row, position) in span.rows.clone().zip(span.start..) {
                let page: &mut [u8] = bytemuck::cast_slice_mut(&mut self.blocks[plan.page(span, place.pool, position)]);
                let offset = position % PAGE_TOKENS * place.row_bytes;
                for (head, floats) in rows.row(row).chunks_exact(head_dim).enumerate() {
                    let packed = &mut page[place.tile(head, values)][offset..][..place.row_bytes];
                    quantize(kind, floats, packed).expect("the layout checked the type");
                }
            }
        }
    }

    pub fn pages<'a>(&'a self, plan: &'a Plan, place: PagePlace) -> impl KvCache + 'a {
        Pages { blocks: &self.blocks, plan, place }
    }

    /// Lends `work` each span's number of tokens and this part of its state.
    pub fn with_states(&mut self, plan: &Plan, part: &Range<usize>, work: impl FnOnce(&mut [(usize, &mut [f32])])) {
        let mut states: Vec<Rows> =
            plan.spans.iter().map(|span| std::mem::take(&mut self.blocks[span.state])).collect();
        let parts = plan.spans.iter().zip(&mut states).map(|(span, state)| (span.rows.len(), &mut state[part.clone()]));
        work(&mut parts.collect::<Vec<_>>());
        plan.spans.iter().zip(states).for_each(|(span, state)| self.blocks[span.state] = state);
    }
}

struct Pages<'a> {
    blocks: &'a [Rows],
    plan: &'a Plan,
    place: PagePlace,
}

impl KvCache for Pages<'_> {
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_> {
        let Self { blocks, plan, place } = *self;
        let page: &[u8] = bytemuck::cast_slice(&blocks[plan.page(&plan.spans[sequence], place.pool, tile * KV_TILE)]);
        let (keys, values) = (&page[place.tile(kv_head, false)], &page[place.tile(kv_head, true)]);
        KvTile { keys, values, stride: place.row_bytes }
    }
}
