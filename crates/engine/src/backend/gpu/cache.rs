//! The GPU's memory for KV pages and recurrent states.
//!
//! A page has one id for all the KV caches of its group. Here each KV cache keeps its part of the page in a buffer of
//! its own, and likewise each recurrent state.

use packwise_gpu::{self as gpu, Gpu, KvShape, PageTable, Pages, SequencePages, Slots, Spans};
use packwise_graph::{KvId, KvSpec, StateId};

use crate::backend::Program;
use crate::batch::{Batch, Span};
use crate::{PAGE_TOKENS, Result};

const _: () = assert!(PAGE_TOKENS == gpu::PAGE_TOKENS);

pub(super) struct GpuCache {
    /// For each page group, its table and whether it has a sliding window.
    page_tables: Vec<(PageTable, bool)>,
    /// For each of the graph's KV caches whose layer is on the device, its page group and its pages.
    kv: Vec<Option<(usize, Pages)>>,
    states: Vec<Option<Slots>>,
    spans: Spans,
}

impl GpuCache {
    /// For the layers from `first_layer` on. It allocates nothing on the device yet.
    pub fn new(program: &Program, first_layer: usize) -> Result<Self> {
        let (layout, mut kv) = (program.layout, Vec::new());
        for cache in &layout.kv {
            let KvSpec { heads, key_dim, value_dim, ratio, .. } = cache.spec;
            let pages = Pages::new(layout.kv_type, KvShape { heads, key_dim, value_dim, ratio })?;
            kv.push((cache.spec.layer >= first_layer).then_some((cache.group, pages)));
        }
        let states = program.graph.states.iter();
        Ok(Self {
            page_tables: layout
                .page_groups
                .iter()
                .map(|group| (PageTable::default(), group.window.is_some()))
                .collect(),
            kv,
            states: states.map(|spec| (spec.layer >= first_layer).then(|| Slots::new(spec.values))).collect(),
            spans: Spans::default(),
        })
    }

    pub fn prepare_page(&mut self, gpu: &mut Gpu, group: usize, page: usize, copy_of: Option<usize>) {
        for (_, pages) in self.kv.iter_mut().flatten().filter(|(its_group, _)| *its_group == group) {
            gpu.prepare_page(pages, page, copy_of);
        }
    }

    pub fn prepare_state(&mut self, gpu: &mut Gpu, state: usize, copy_of: Option<usize>) {
        self.states.iter_mut().flatten().for_each(|slots| gpu.prepare_slot(slots, state, copy_of));
    }

    /// Tells the device where the batch's sequences have their pages and states.
    pub fn begin(&mut self, gpu: &mut Gpu, batch: &Batch) {
        for (group, (on_device, has_window)) in self.page_tables.iter_mut().enumerate() {
            let pages_of = |span: &Span| {
                let (table, slots) = (batch.page_table(span, group), span.slots());
                let pages = &batch.page_ids[table.start..][..slots.end.div_ceil(PAGE_TOKENS) - table.evicted];
                SequencePages {
                    positions: slots,
                    passed: table.evicted,
                    pages,
                    sees_ahead: span.sees_ahead(*has_window),
                }
            };
            gpu.write_page_table(&batch.spans.iter().map(pages_of).collect::<Vec<_>>(), on_device);
        }
        if self.states.iter().any(Option::is_some) {
            let span_of =
                |span: &Span| gpu::Span { rows: span.rows.clone(), state: span.state_id, first_slot: span.first_slot };
            gpu.write_spans(batch.spans.iter().map(span_of), &mut self.spans);
        }
    }

    pub fn kv(&self, id: KvId) -> (&PageTable, &Pages) {
        let (group, pages) = self.kv[id.0].as_ref().expect("the layer is on the device");
        (&self.page_tables[*group].0, pages)
    }

    pub fn kv_mut(&mut self, id: KvId) -> (&PageTable, &mut Pages) {
        let (group, pages) = self.kv[id.0].as_mut().expect("the layer is on the device");
        (&self.page_tables[*group].0, pages)
    }

    pub fn state(&mut self, id: StateId) -> (&Spans, &mut Slots) {
        (&self.spans, self.states[id.0].as_mut().expect("the layer is on the device"))
    }
}
