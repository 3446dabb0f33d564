//! The tokens that pass through the graph together, and where their sequences' caches are.

use std::ops::Range;

use packwise_arch::blueprint::ImageAttention;

use crate::{PAGE_TOKENS, Position};

/// Tokens from one or more sequences. Row `i` of every buffer belongs to token `i`.
#[derive(Default)]
pub(crate) struct Batch {
    pub tokens: Vec<u32>,
    /// 1 for the second text of a pair, and otherwise 0.
    pub token_types: Vec<u32>,
    /// What RoPE and position embeddings see. These need not be the tokens' slots in the KV cache.
    pub positions: Vec<Position>,
    pub spans: Vec<Span>,
    /// For each span, one table for each of the cache's page groups.
    pub page_tables: Vec<PageTable>,
    pub page_ids: Vec<usize>,
    /// The rows whose results are wanted, in ascending order.
    pub output_rows: Vec<usize>,
    /// Input embeddings that replace those of the tokens.
    pub embeddings: RowValues,
    /// For each of the first layers, what is added to the hidden states after it.
    pub deepstack: Vec<RowValues>,
}

/// Some of a batch's rows, and for one after the other as many values as the hidden states have.
#[derive(Default)]
pub(crate) struct RowValues {
    pub rows: Vec<usize>,
    pub values: Vec<f32>,
}

impl RowValues {
    pub fn push(&mut self, row: usize, values: &[f32]) {
        self.rows.push(row);
        self.values.extend_from_slice(values);
    }
}

/// Consecutive tokens of one sequence.
pub(crate) struct Span {
    pub rows: Range<usize>,
    /// The first token's slot in the KV cache, which is the number of tokens before it.
    pub first_slot: usize,
    pub first_page_table: usize,
    /// The id of the sequence's recurrent state, if the model has one.
    pub state_id: usize,
    /// Other than causal only if the tokens are one whole image.
    pub attention: ImageAttention,
}

/// A sequence's page `evicted + i` has the id `page_ids[start + i]`.
pub(crate) struct PageTable {
    /// The number of leading pages that have left the sliding window.
    pub evicted: usize,
    pub start: usize,
}

impl Batch {
    pub fn clear(&mut self) {
        self.tokens.clear();
        self.token_types.clear();
        self.positions.clear();
        self.spans.clear();
        self.page_tables.clear();
        self.page_ids.clear();
        self.output_rows.clear();
        self.embeddings = RowValues::default();
        self.deepstack.clear();
    }

    pub fn page_table(&self, span: &Span, group: usize) -> &PageTable {
        &self.page_tables[span.first_page_table + group]
    }

    /// The id of the page that holds a slot of the span's sequence.
    pub fn page_id(&self, span: &Span, group: usize, slot: usize) -> usize {
        let table = self.page_table(span, group);
        self.page_ids[table.start + (slot / PAGE_TOKENS - table.evicted)]
    }
}

impl Span {
    /// Whether its tokens also see the later ones, in a layer with or without a sliding window.
    pub fn sees_ahead(&self, has_window: bool) -> bool {
        match self.attention {
            ImageAttention::Causal => false,
            ImageAttention::AllLayers => true,
            ImageAttention::SlidingLayers => has_window,
        }
    }

    /// The sequence's slots that these tokens fill. They are its last.
    pub fn slots(&self) -> Range<usize> {
        self.first_slot..self.first_slot + self.rows.len()
    }
}
