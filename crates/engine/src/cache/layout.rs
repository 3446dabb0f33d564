//! Where each of the graph's KV caches lies within a page, and each recurrent state within a sequence's states.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_graph::{Graph, KvSpec};

use super::PAGE_TOKENS;
use crate::{Error, Result};

#[derive(Clone)]
pub(crate) struct CacheLayout {
    pub kv_type: TensorType,
    pub page_groups: Vec<PageGroup>,
    /// One for each of the graph's KV caches.
    pub kv: Vec<KvLayout>,
    /// One for each of the graph's states, within the `state_values` floats that a sequence has for them all.
    pub states: Vec<Range<usize>>,
    pub state_values: usize,
}

/// KV caches with the same window share their pages, because they finish with a page at the same time.
#[derive(Clone, Copy)]
pub(crate) struct PageGroup {
    pub window: Option<usize>,
    pub page_bytes: usize,
}

/// From `offset`, a page holds for each head a tile of keys and then a tile of values, each of `PAGE_TOKENS` rows,
/// or of fewer if only some tokens have a row.
#[derive(Clone, Copy)]
pub(crate) struct KvLayout {
    pub spec: KvSpec,
    /// An index into [`CacheLayout::page_groups`].
    pub group: usize,
    offset: usize,
    pub key_row_bytes: usize,
    pub value_row_bytes: usize,
}

impl KvLayout {
    /// The bytes of one head's keys in a page.
    pub fn keys(&self, head: usize) -> Range<usize> {
        let start = self.offset + head * self.head_bytes();
        start..start + self.rows() * self.key_row_bytes
    }

    pub fn values(&self, head: usize) -> Range<usize> {
        let start = self.keys(head).end;
        start..start + self.rows() * self.value_row_bytes
    }

    fn rows(&self) -> usize {
        PAGE_TOKENS.div_ceil(self.spec.ratio)
    }

    fn head_bytes(&self) -> usize {
        self.rows() * (self.key_row_bytes + self.value_row_bytes)
    }
}

impl CacheLayout {
    pub fn new(graph: &Graph, kv_type: TensorType) -> Result<Self> {
        let mut layout = Self { kv_type, page_groups: Vec::new(), kv: Vec::new(), states: Vec::new(), state_values: 0 };
        for &spec in &graph.kv_caches {
            layout.add_kv(spec)?;
        }
        for spec in &graph.states {
            layout.states.push(layout.state_values..layout.state_values + spec.values);
            layout.state_values += spec.values;
        }
        Ok(layout)
    }

    pub fn state_bytes(&self) -> usize {
        self.state_values * size_of::<f32>()
    }

    fn add_kv(&mut self, spec: KvSpec) -> Result<()> {
        let kind = self.kv_type;
        let row_bytes = |head_dim| kind.row_bytes(head_dim).ok_or(Error::KvType { kind, head_dim });
        let (key_row_bytes, value_row_bytes) = (row_bytes(spec.key_dim)?, row_bytes(spec.value_dim)?);
        let group = self.page_groups.iter().position(|group| group.window == spec.window).unwrap_or_else(|| {
            self.page_groups.push(PageGroup { window: spec.window, page_bytes: 0 });
            self.page_groups.len() - 1
        });
        let page_bytes = &mut self.page_groups[group].page_bytes;
        let kv = KvLayout { spec, group, offset: *page_bytes, key_row_bytes, value_row_bytes };
        *page_bytes += spec.heads * kv.head_bytes();
        self.kv.push(kv);
        Ok(())
    }
}
