//! One sequence's KV pages and recurrent state.

use std::collections::VecDeque;
use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use packwise_arch::blueprint::ImageAttention;

use super::allocator::Allocation;
use super::layout::PageGroup;
use super::{Cache, PAGE_TOKENS};
use crate::backend::Backend;
use crate::batch::{Batch, PageTable, Span};
use crate::model::CHUNK_TOKENS;
use crate::{Error, Position, Result};

/// The KV cache and recurrent state of the tokens fed so far. Dropping it frees the memory.
///
/// A clone is a fork, or a snapshot to roll back to by assignment. It costs no memory until one of the two is extended;
/// that one then copies its partly filled page, and its recurrent state if the model has one.
#[derive(Clone)]
pub struct Sequence {
    pub(super) cache: Arc<Cache>,
    pub(super) length: usize,
    /// One for each page group.
    pub(super) page_lists: Vec<PageList>,
    pub(super) state: Option<Arc<Allocation>>,
    /// The feeds that came with positions of their own, in order.
    positioned: Vec<PositionedSpan>,
}

#[derive(Clone, Default)]
pub(super) struct PageList {
    /// The number of pages before `pages` that have left the sliding window and been freed.
    pub(super) evicted: usize,
    pub(super) pages: VecDeque<Arc<Allocation>>,
}

#[derive(Clone)]
struct PositionedSpan {
    slots: Range<usize>,
    /// The position of the token that follows them.
    next_position: usize,
}

impl Sequence {
    pub(crate) fn new(cache: &Arc<Cache>) -> Self {
        let page_lists = vec![PageList::default(); cache.pages.len()];
        Self { cache: cache.clone(), length: 0, page_lists, state: None, positioned: Vec::new() }
    }

    /// The number of tokens fed so far.
    pub fn len(&self) -> usize {
        self.length
    }

    pub fn is_empty(&self) -> bool {
        self.length == 0
    }

    /// Whether [`truncate`](Self::truncate) to this length would succeed.
    ///
    /// A recurrent state cannot go back at all: keep a clone instead. A sliding window can always undo the last
    /// call that fed it 256 tokens or fewer, and goes further back only while it still has the pages. A feed that came
    /// with its own positions can be dropped only as a whole.
    pub fn can_truncate(&self, length: usize) -> bool {
        if length == 0 || length >= self.length {
            return true;
        }
        let has_windows = self.groups().all(|(list, group)| list.evicted <= first_visible_page(length, group.window));
        let cuts_a_span = self.positioned.iter().any(|span| span.slots.start < length && length < span.slots.end);
        self.state.is_none() && has_windows && !cuts_a_span
    }

    /// Drops all but the first `length` tokens.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        if !self.can_truncate(length) {
            return Err(Error::Truncation { length: self.length, target: length });
        }
        if length == 0 {
            *self = Self::new(&self.cache);
        } else if length < self.length {
            self.length = length;
            self.positioned.retain(|span| span.slots.end <= length);
            for list in &mut self.page_lists {
                list.pages.truncate(length.div_ceil(PAGE_TOKENS) - list.evicted);
            }
        }
        Ok(())
    }

    /// The memory that this sequence refers to, shared or not.
    pub fn bytes(&self) -> usize {
        let page_bytes: usize = self.groups().map(|(list, group)| list.pages.len() * group.page_bytes).sum();
        page_bytes + if self.state.is_some() { self.cache.layout.state_bytes() } else { 0 }
    }

    /// The most by which feeding this many more tokens can raise [`Usage::bytes`](super::Usage::bytes).
    pub fn bytes_to_extend(&self, tokens: usize) -> usize {
        if tokens == 0 {
            return 0;
        }
        let new_pages = (self.length + tokens).div_ceil(PAGE_TOKENS) - self.length.div_ceil(PAGE_TOKENS);
        let mut bytes = if self.needs_own_state() { self.cache.layout.state_bytes() } else { 0 };
        for (list, group) in self.groups() {
            let mut pages = new_pages + usize::from(self.must_copy_last_page(list));
            if let Some(window) = group.window {
                pages = pages.min((window + CHUNK_TOKENS).div_ceil(PAGE_TOKENS) + 1);
            }
            bytes += pages * group.page_bytes;
        }
        bytes
    }

    pub(crate) fn belongs_to(&self, cache: &Arc<Cache>) -> bool {
        Arc::ptr_eq(&self.cache, cache)
    }

    /// The position of the next token, unless its feed gives one.
    pub(crate) fn next_position(&self) -> usize {
        self.positioned.last().map_or(self.length, |span| span.next_position + (self.length - span.slots.end))
    }

    /// Records that the next tokens will have these positions.
    pub(crate) fn expect_positions(&mut self, positions: &[Position]) {
        if let Some(&last) = positions.as_flattened().iter().max() {
            let slots = self.length..self.length + positions.len();
            self.positioned.push(PositionedSpan { slots, next_position: last as usize + 1 });
        }
    }

    /// Makes room for these rows of the batch, in memory that no other sequence sees, and adds their span to it.
    pub(crate) fn extend(
        &mut self,
        rows: Range<usize>,
        attention: ImageAttention,
        batch: &mut Batch,
        backend: &mut dyn Backend,
    ) {
        let (first_slot, end) = (self.length, self.length + rows.len());
        let first_page_table = batch.page_tables.len();
        for (index, (allocator, group)) in self.cache.pages.iter().zip(&self.cache.layout.page_groups).enumerate() {
            let must_copy = self.must_copy_last_page(&self.page_lists[index]);
            let list = &mut self.page_lists[index];
            while list.evicted < first_visible_page(first_slot, group.window) {
                list.pages.pop_front();
                list.evicted += 1;
            }
            if must_copy && let Some(last) = list.pages.back_mut() {
                let copy = allocator.allocate();
                backend.prepare_page(index, copy.id, Some(last.id));
                *last = copy;
            }
            while list.evicted + list.pages.len() < end.div_ceil(PAGE_TOKENS) {
                let page = allocator.allocate();
                backend.prepare_page(index, page.id, None);
                list.pages.push_back(page);
            }
            batch.page_tables.push(PageTable { evicted: list.evicted, start: batch.page_ids.len() });
            batch.page_ids.extend(list.pages.iter().map(|page| page.id));
        }
        if self.cache.layout.state_values > 0 && self.needs_own_state() {
            let state = self.cache.states.allocate();
            backend.prepare_state(state.id, self.state.as_ref().map(|shared| shared.id));
            self.state = Some(state);
        }
        let state_id = self.state.as_ref().map_or(0, |state| state.id);
        batch.spans.push(Span { rows, first_slot, first_page_table, state_id, attention });
        self.length = end;
    }

    fn groups(&self) -> impl Iterator<Item = (&PageList, &PageGroup)> {
        self.page_lists.iter().zip(&self.cache.layout.page_groups)
    }

    fn must_copy_last_page(&self, list: &PageList) -> bool {
        !self.length.is_multiple_of(PAGE_TOKENS) && list.pages.back().is_some_and(is_shared)
    }

    fn needs_own_state(&self) -> bool {
        self.state.as_ref().is_none_or(is_shared)
    }
}

fn is_shared(allocation: &Arc<Allocation>) -> bool {
    Arc::strong_count(allocation) > 1
}

/// The first page that the token in `slot` attends to.
pub(super) fn first_visible_page(slot: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (slot + 1).saturating_sub(window) / PAGE_TOKENS)
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("len", &self.length).field("bytes", &self.bytes()).finish()
    }
}
