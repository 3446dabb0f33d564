//! The memory behind pages and recurrent states.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_kernels::{KV_TILE, KvCache, KvTile, ThreadPool, quantize};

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

    /// Writes the keys and values of the plan's tokens, with a task for each page.
    pub fn write(
        &mut self,
        pool: &ThreadPool,
        plan: &Plan,
        place: PagePlace,
        kind: TensorType,
        head_dim: usize,
        [keys, values]: [&Rows; 2],
    ) {
        // Each page's number, its rows, and the slot of the first. No two sequences write to one page.
        let mut parts = Vec::new();
        for span in &plan.spans {
            let mut row = span.rows.start;
            while row < span.rows.end {
                let position = span.start + row - span.rows.start;
                let slot = position % PAGE_TOKENS;
                let count = (PAGE_TOKENS - slot).min(span.rows.end - row);
                parts.push((plan.page(span, place.pool, position), row..row + count, slot));
                row += count;
            }
        }
        let mut pages: Vec<Rows> = parts.iter().map(|(page, ..)| std::mem::take(&mut self.blocks[*page])).collect();
        pool.for_chunks(&mut pages, 1, |index, page| {
            let (page, (_, rows, first_slot)) = (bytemuck::cast_slice_mut::<f32, u8>(&mut page[0]), &parts[index]);
            for (source, are_values) in [(keys, false), (values, true)] {
                for (row, slot) in rows.clone().zip(*first_slot..) {
                    for (head, floats) in source.row(row).chunks_exact(head_dim).enumerate() {
                        let packed =
                            &mut page[place.tile(head, are_values)][slot * place.row_bytes..][..place.row_bytes];
                        quantize(kind, floats, packed).expect("the layout checked the type");
                    }
                }
            }
        });
        parts.iter().zip(pages).for_each(|((number, ..), page)| self.blocks[*number] = page);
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
