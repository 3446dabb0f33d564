//! The device's memory behind pages and recurrent states.
//!
//! The cache numbers a page once for all layers. Here each layer keeps its part of the page in a buffer of its own.

use std::collections::HashMap;
use std::ops::Range;

use packwise_arch::Blueprint;
use packwise_arch::blueprint::Mixer;
use packwise_gpu::{self as gpu, Gpu, PageTable, Pages, SequencePages, Slots, Spans};

use crate::backend::{Plan, Span};
use crate::cache::{Layout, PagePlace};
use crate::{PAGE_TOKENS, Result};

const _: () = assert!(PAGE_TOKENS == gpu::PAGE_TOKENS);

pub(super) struct Memory {
    pools: Vec<Pool>,
    /// Each part of a state, by its place in the whole.
    states: HashMap<Range<usize>, Slots>,
    spans: Spans,
}

#[derive(Default)]
struct Pool {
    table: PageTable,
    /// By their offsets in the whole page.
    layers: HashMap<usize, Pages>,
}

impl Memory {
    /// For the layers from `first` on. It takes nothing on the device yet.
    pub fn new(blueprint: &Blueprint, layout: &Layout, first: usize) -> Result<Self> {
        let pools = layout.pages.iter().map(|_| Pool::default()).collect();
        let mut memory = Self { pools, states: HashMap::new(), spans: Spans::default() };
        for (index, layer) in blueprint.layers.iter().enumerate().skip(first) {
            let state = &layout.state_places[index];
            let parts = match &layer.mixer.body {
                Mixer::Attention(attention) => {
                    let place = layout.page_places[index].expect("attention has pages");
                    let pages = Pages::new(layout.kind, attention.kv_heads, attention.head_dim)?;
                    memory.pools[place.pool].layers.insert(offset(place), pages);
                    vec![]
                }
                Mixer::DeltaNet(net) => {
                    gpu::DeltaNet::check(net.key_dim, net.value_dim)?;
                    vec![&state.history, &state.matrices]
                }
                Mixer::ShortConv(_) => vec![&state.history],
            };
            memory.states.extend(parts.into_iter().map(|part| (part.clone(), Slots::new(part.len()))));
        }
        Ok(memory)
    }

    pub fn prepare_page(&mut self, gpu: &mut Gpu, pool: usize, page: usize, copy_of: Option<usize>) {
        self.pools[pool].layers.values_mut().for_each(|pages| gpu.prepare_page(pages, page, copy_of));
    }

    pub fn prepare_state(&mut self, gpu: &mut Gpu, state: usize, copy_of: Option<usize>) {
        self.states.values_mut().for_each(|slots| gpu.prepare_slot(slots, state, copy_of));
    }

    /// Tells the device where the chunk's sequences have their memory.
    pub fn begin(&mut self, gpu: &mut Gpu, plan: &Plan) {
        for (index, pool) in self.pools.iter_mut().enumerate() {
            let pages = |span: &Span| {
                let (table, end) = (&plan.tables[span.first_table + index], span.start + span.rows.len());
                let pages = &plan.pages[table.start..][..end.div_ceil(PAGE_TOKENS) - table.passed];
                SequencePages { positions: span.start..end, passed: table.passed, pages }
            };
            gpu.write_page_table(&plan.spans.iter().map(pages).collect::<Vec<_>>(), &mut pool.table);
        }
        if !self.states.is_empty() {
            gpu.write_spans(plan.spans.iter().map(|span| (span.rows.clone(), span.state)), &mut self.spans);
        }
    }

    pub fn pages(&mut self, place: PagePlace) -> (&PageTable, &mut Pages) {
        let Pool { table, layers } = &mut self.pools[place.pool];
        (table, layers.get_mut(&offset(place)).expect("the layer is on the device"))
    }

    pub fn states(&mut self, part: &Range<usize>) -> (&Spans, &mut Slots) {
        (&self.spans, self.states.get_mut(part).expect("the layer is on the device"))
    }
}

fn offset(place: PagePlace) -> usize {
    place.tile(0, false).start
}
