//! The CPU's memory for KV pages and recurrent states, and the steps that read and write it.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_graph::cpu::{Activations, PagedSequences, SequenceState, StateSlices};
use packwise_graph::{KvId, StateId};
use packwise_kernels::{AlignedBuffer, Attention, Cpu, KV_TILE, KvCache, KvTile, Queries, ThreadPool, quantize};

use crate::PAGE_TOKENS;
use crate::backend::Program;
use crate::backend::rope::RopeTable;
use crate::batch::{Batch, Span};
use crate::cache::{CacheLayout, KvLayout};

const _: () = assert!(PAGE_TOKENS == KV_TILE);

pub(super) struct CpuCache {
    layout: CacheLayout,
    /// One for each page group.
    pages: Vec<Slab>,
    states: Slab,
    /// For the current batch: the angles of each RoPE, and each span as the attention kernel takes it.
    ropes: Vec<RopeTable>,
    queries: Vec<Queries>,
}

/// Pages or states of one size, by id. Each is allocated when it is first used.
struct Slab {
    floats: usize,
    items: Vec<AlignedBuffer>,
}

impl Slab {
    fn new(bytes: usize) -> Self {
        Self { floats: bytes.div_ceil(size_of::<f32>()), items: Vec::new() }
    }

    /// Makes an item exist, as a copy of another if one is named. Otherwise a new one is zeros, and one that is reused
    /// is set to zeros only if `clear` is set.
    fn prepare(&mut self, id: usize, copy_of: Option<usize>, clear: bool) {
        if self.items.len() <= id {
            self.items.resize_with(id + 1, AlignedBuffer::new);
        }
        let mut item = std::mem::take(&mut self.items[id]);
        let is_reused = !item.is_empty();
        item.resize(self.floats);
        match copy_of {
            Some(source) => item.copy_from_slice(&self.items[source]),
            None if clear && is_reused => item.fill(0.0),
            None => {}
        }
        self.items[id] = item;
    }

    /// Lets `work` change several items, which must be distinct.
    fn with_items(&mut self, ids: impl Iterator<Item = usize> + Clone, work: impl FnOnce(&mut [AlignedBuffer])) {
        let mut items: Vec<AlignedBuffer> = ids.clone().map(|id| std::mem::take(&mut self.items[id])).collect();
        work(&mut items);
        ids.zip(items).for_each(|(id, item)| self.items[id] = item);
    }
}

impl CpuCache {
    pub fn new(program: &Program) -> Self {
        let (layout, ropes) = (program.layout, &program.description.blueprint().ropes);
        Self {
            layout: layout.clone(),
            pages: layout.page_groups.iter().map(|group| Slab::new(group.page_bytes)).collect(),
            states: Slab::new(layout.state_bytes()),
            ropes: ropes.iter().map(|rope| RopeTable::new(rope, program.context)).collect(),
            queries: Vec::new(),
        }
    }

    pub fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>) {
        self.pages[group].prepare(page, copy_of, false);
    }

    pub fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.states.prepare(state, copy_of, true);
    }

    /// A page of a group, or with no group a state.
    pub fn item(&mut self, group: Option<usize>, id: usize) -> &mut AlignedBuffer {
        let slab = group.map_or(&mut self.states, |group| &mut self.pages[group]);
        &mut slab.items[id]
    }

    pub fn begin(&mut self, batch: &Batch, pool: &ThreadPool) {
        self.ropes.iter_mut().for_each(|table| table.fill(&batch.positions, Some(pool)));
        self.queries.clear();
        self.queries
            .extend(batch.spans.iter().map(|span| Queries { tokens: span.rows.len(), length: span.slots().end }));
    }

    /// The state of the sequences in the batch that has begun.
    pub fn of<'a>(&'a mut self, batch: &'a Batch) -> impl SequenceState + 'a {
        BatchState { cache: self, batch }
    }
}

struct BatchState<'a> {
    cache: &'a mut CpuCache,
    batch: &'a Batch,
}

/// Rows of the batch that go into one page. No two sequences write to the same page.
struct PageWrite {
    page: usize,
    rows: Range<usize>,
    /// The first row's slot in its sequence.
    slot: usize,
}

fn page_writes(batch: &Batch, group: usize) -> Vec<PageWrite> {
    let mut writes = Vec::new();
    for span in &batch.spans {
        let mut row = span.rows.start;
        while row < span.rows.end {
            let slot = span.first_slot + row - span.rows.start;
            let end = span.rows.end.min(row + PAGE_TOKENS - slot % PAGE_TOKENS);
            writes.push(PageWrite { page: batch.page_id(span, group, slot), rows: row..end, slot });
            row = end;
        }
    }
    writes
}

impl SequenceState for BatchState<'_> {
    fn rope(&mut self, cpu: &Cpu, rope: usize, head_dim: usize, x: &mut Activations) {
        let (table, heads) = (&self.cache.ropes[rope], x.width() / head_dim);
        cpu.rope(x, heads, head_dim, table.pairing, &table.cos, &table.sin);
    }

    fn position(&self, row: usize) -> usize {
        self.batch.positions[row][0] as usize
    }

    fn write_kv(&mut self, cpu: &Cpu, cache: KvId, keys: &Activations, values: &Activations) {
        let (kv, kind) = (self.cache.layout.kv[cache.0], self.cache.layout.kv_type);
        let writes = page_writes(self.batch, kv.group);
        self.cache.pages[kv.group].with_items(writes.iter().map(|write| write.page), |pages| {
            cpu.pool().for_chunks(pages, 1, |index, page| {
                let (page, write) = (bytemuck::cast_slice_mut::<f32, u8>(&mut page[0]), &writes[index]);
                // A row's heads are rounded in one call, since a call for each would cost more than the rounding.
                let mut rounded = Vec::new();
                let mut store = |floats: &[f32], row_bytes: usize, start: &dyn Fn(usize) -> usize| {
                    rounded.resize(kv.spec.heads * row_bytes, 0);
                    quantize(kind, floats, &mut rounded).expect("the layout checked the type");
                    for (head, bytes) in rounded.chunks_exact(row_bytes).enumerate() {
                        page[start(head)..][..row_bytes].copy_from_slice(bytes);
                    }
                };
                let slots = write.rows.clone().zip(write.slot..);
                for (row, slot) in slots.filter(|(_, slot)| (slot + 1).is_multiple_of(kv.spec.ratio)) {
                    let offset = slot % PAGE_TOKENS / kv.spec.ratio;
                    let (key_bytes, value_bytes) = (kv.key_row_bytes, kv.value_row_bytes);
                    store(keys.row(row), key_bytes, &|head| kv.keys(head).start + offset * key_bytes);
                    if kv.spec.value_dim > 0 {
                        store(values.row(row), value_bytes, &|head| kv.values(head).start + offset * value_bytes);
                    }
                }
            });
        });
    }

    fn attend(&mut self, cpu: &mut Cpu, cache: KvId, shape: Attention, queries: &[f32], out: &mut [f32]) {
        let kv = self.cache.layout.kv[cache.0];
        let sees_ahead = |span: &Span| span.sees_ahead(kv.spec.window.is_some());
        let (sees_ahead, mut shape) = (self.batch.spans.iter().map(sees_ahead).collect::<Vec<_>>(), shape);
        shape.sees_ahead = &sees_ahead;
        shape.kv_type = self.cache.layout.kv_type;
        let pages = PagedKv { pages: &self.cache.pages[kv.group].items, batch: self.batch, kv };
        cpu.attention(&shape, queries, &self.cache.queries, &pages, out);
    }

    fn with_conv_history(&mut self, _: &Cpu, id: StateId, _: &Activations, convolve: &mut dyn FnMut(StateSlices)) {
        self.with_state(id, convolve);
    }

    fn with_state(&mut self, id: StateId, update: &mut dyn FnMut(StateSlices)) {
        let (spans, range) = (&self.batch.spans, &self.cache.layout.states[id.0]);
        self.cache.states.with_items(spans.iter().map(|span| span.state_id), |states| {
            let slices = spans.iter().zip(states).map(|(span, state)| (span.rows.len(), &mut state[range.clone()]));
            update(&mut slices.collect::<Vec<_>>());
        });
    }

    fn paged(&self) -> Option<&dyn PagedSequences> {
        Some(self)
    }
}

impl PagedSequences for BatchState<'_> {
    fn tokens(&self) -> &[u32] {
        &self.batch.tokens
    }

    fn sequences(&self) -> &[Queries] {
        &self.cache.queries
    }

    fn kv_type(&self) -> TensorType {
        self.cache.layout.kv_type
    }

    fn row(&self, cache: KvId, sequence: usize, head: usize, slot: usize) -> [&[u8]; 2] {
        let (kv, span) = (&self.cache.layout.kv[cache.0], &self.batch.spans[sequence]);
        let page = &self.cache.pages[kv.group].items[self.batch.page_id(span, kv.group, slot)];
        let (page, row): (&[u8], _) = (bytemuck::cast_slice(page), slot % PAGE_TOKENS / kv.spec.ratio);
        [(kv.keys(head), kv.key_row_bytes), (kv.values(head), kv.value_row_bytes)]
            .map(|(tile, row_bytes)| &page[tile][row * row_bytes..][..row_bytes])
    }
}

struct PagedKv<'a> {
    pages: &'a [AlignedBuffer],
    batch: &'a Batch,
    kv: KvLayout,
}

impl KvCache for PagedKv<'_> {
    fn tile(&self, sequence: usize, kv_head: usize, tile: usize) -> KvTile<'_> {
        let Self { pages, batch, kv } = self;
        let page: &[u8] = bytemuck::cast_slice(&pages[batch.page_id(&batch.spans[sequence], kv.group, tile * KV_TILE)]);
        KvTile { keys: &page[kv.keys(kv_head)], values: &page[kv.values(kv_head)], stride: kv.key_row_bytes }
    }

    fn value_stride(&self) -> Option<usize> {
        Some(self.kv.value_row_bytes)
    }
}
