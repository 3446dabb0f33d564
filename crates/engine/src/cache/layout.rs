//! Where each layer's memory lies within a page or a state.

use std::ops::Range;

use packwise_arch::Blueprint;
use packwise_arch::blueprint::{Attention, Conv, KvSource, Mixer};
use packwise_gguf::TensorType;

use super::PAGE_TOKENS;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct Layout {
    pub kind: TensorType,
    /// Layers with the same window share pages, since they are done with a page at the same time.
    pub pages: Vec<PageKind>,
    /// The number of floats in a sequence's recurrent state, for all layers together.
    pub state_values: usize,
    /// For each layer, its place if it attends.
    pub page_places: Vec<Option<PagePlace>>,
    /// For each layer, its place in the state: empty unless it is recurrent.
    pub state_places: Vec<StatePlace>,
}

#[derive(Clone, Copy)]
pub(crate) struct PageKind {
    pub window: Option<usize>,
    pub bytes: usize,
}

/// From `offset`, a page holds for each head a tile of keys and then a tile of values, each `PAGE_TOKENS` rows.
#[derive(Clone, Copy)]
pub(crate) struct PagePlace {
    /// An index into [`Layout::pages`].
    pub pool: usize,
    offset: usize,
    pub row_bytes: usize,
}

#[derive(Clone, Default)]
pub(crate) struct StatePlace {
    /// The convolution's last inputs.
    pub history: Range<usize>,
    /// The delta net's matrices.
    pub matrices: Range<usize>,
}

impl PagePlace {
    /// The bytes of one head's keys, or values, in a page.
    pub fn tile(self, head: usize, values: bool) -> Range<usize> {
        let bytes = PAGE_TOKENS * self.row_bytes;
        let start = self.offset + (2 * head + usize::from(values)) * bytes;
        start..start + bytes
    }
}

impl Layout {
    pub fn new(blueprint: &Blueprint, kind: TensorType) -> Result<Self> {
        let mut layout =
            Self { kind, pages: Vec::new(), state_values: 0, page_places: Vec::new(), state_places: Vec::new() };
        for layer in &blueprint.layers {
            let (pages, state) = match &layer.mixer.body {
                Mixer::Attention(attention) => (layout.add_pages(attention)?, StatePlace::default()),
                Mixer::ShortConv(mixer) => (None, layout.add_state(mixer.conv, 0)),
                Mixer::DeltaNet(net) => {
                    (None, layout.add_state(net.conv, net.value_heads * net.key_dim * net.value_dim))
                }
            };
            layout.page_places.push(pages);
            layout.state_places.push(state);
        }
        Ok(layout)
    }

    pub fn state_bytes(&self) -> usize {
        self.state_values * size_of::<f32>()
    }

    fn add_pages(&mut self, attention: &Attention) -> Result<Option<PagePlace>> {
        let Attention { head_dim, kv_heads, window, .. } = *attention;
        if let KvSource::SharedWith(kv_owner) = attention.kv {
            return Ok(self.page_places[kv_owner]);
        }
        let row_bytes = self.kind.row_bytes(head_dim).ok_or(Error::KvType { kind: self.kind, head_dim })?;
        let pool = self.pages.iter().position(|kind| kind.window == window).unwrap_or_else(|| {
            self.pages.push(PageKind { window, bytes: 0 });
            self.pages.len() - 1
        });
        let place = PagePlace { pool, offset: self.pages[pool].bytes, row_bytes };
        self.pages[pool].bytes = place.tile(kv_heads, false).start;
        Ok(Some(place))
    }

    fn add_state(&mut self, conv: Conv, matrix_values: usize) -> StatePlace {
        let mut take = |values: usize| {
            self.state_values += values;
            self.state_values - values..self.state_values
        };
        StatePlace { history: take(conv.channels * (conv.kernel_size - 1)), matrices: take(matrix_values) }
    }
}
