//! One sequence's share of the cache.

use std::collections::VecDeque;
use std::fmt;
use std::sync::Arc;

use super::pool::Lease;
use super::{Cache, PAGE_TOKENS};
use crate::backend::{Backend, Plan, Span, Table};
use crate::{Error, Result};

/// What a model remembers of the tokens fed so far. Dropping it gives the memory back.
///
/// A clone is a fork, or a snapshot to roll back to by assignment. It costs no memory until one of the two goes on;
/// that one then copies its partly filled page, and its recurrent state if the model has one.
#[derive(Clone)]
pub struct Sequence {
    cache: Arc<Cache>,
    length: usize,
    /// One for each kind of page.
    runs: Vec<Run>,
    state: Option<Arc<Lease>>,
}

/// Consecutive pages, of which the first `passed` have left the window and are gone.
#[derive(Clone, Default)]
struct Run {
    passed: usize,
    pages: VecDeque<Arc<Lease>>,
}

impl Sequence {
    pub(crate) fn new(cache: &Arc<Cache>) -> Self {
        Self { cache: cache.clone(), length: 0, runs: vec![Run::default(); cache.pages.len()], state: None }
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
    /// call that fed it 256 tokens or fewer, and goes further back only while it still has the pages.
    pub fn can_truncate(&self, length: usize) -> bool {
        let has_window =
            |(run, kind): (&Run, &super::layout::PageKind)| run.passed <= first_page_seen(length, kind.window);
        length == 0
            || length >= self.length
            || (self.state.is_none() && self.runs.iter().zip(&self.cache.layout.pages).all(has_window))
    }

    /// Forgets all but the first `length` tokens.
    pub fn truncate(&mut self, length: usize) -> Result<()> {
        if !self.can_truncate(length) {
            return Err(Error::Truncation { length: self.length, target: length });
        }
        if length == 0 {
            *self = Self::new(&self.cache);
        } else if length < self.length {
            self.length = length;
            self.runs.iter_mut().for_each(|run| run.pages.truncate(length.div_ceil(PAGE_TOKENS) - run.passed));
        }
        Ok(())
    }

    /// The memory that this sequence refers to, shared or not.
    pub fn bytes(&self) -> usize {
        let pages = self.runs.iter().zip(&self.cache.layout.pages).map(|(run, kind)| run.pages.len() * kind.bytes);
        pages.sum::<usize>() + usize::from(self.state.is_some()) * self.cache.layout.state_bytes()
    }

    /// The most by which feeding this many more tokens can raise [`Usage::bytes`](super::Usage::bytes).
    pub fn bytes_to_extend(&self, tokens: usize) -> usize {
        if tokens == 0 {
            return 0;
        }
        let new_pages = (self.length + tokens).div_ceil(PAGE_TOKENS) - self.length.div_ceil(PAGE_TOKENS);
        let pages = self.runs.iter().zip(&self.cache.layout.pages).map(|(run, kind)| {
            let most = kind
                .window
                .map_or(usize::MAX, |window| (window + crate::model::CHUNK_TOKENS).div_ceil(PAGE_TOKENS) + 1);
            (new_pages + usize::from(self.must_copy(run))).min(most) * kind.bytes
        });
        let needs_state = self.state.as_ref().is_none_or(is_shared);
        pages.sum::<usize>() + usize::from(needs_state) * self.cache.layout.state_bytes()
    }

    pub(crate) fn belongs_to(&self, cache: &Arc<Cache>) -> bool {
        Arc::ptr_eq(&self.cache, cache)
    }

    /// Makes room for `tokens`, in memory that no other sequence sees, and adds them to the plan.
    pub(crate) fn extend(&mut self, tokens: &[u32], plan: &mut Plan, backend: &mut dyn Backend) {
        let (start, end) = (self.length, self.length + tokens.len());
        let rows = plan.tokens.len()..plan.tokens.len() + tokens.len();
        let first_table = plan.tables.len();
        for (index, (pool, kind)) in self.cache.pages.iter().zip(&self.cache.layout.pages).enumerate() {
            let must_copy = self.must_copy(&self.runs[index]);
            let run = &mut self.runs[index];
            while run.passed < first_page_seen(start, kind.window) {
                run.pages.pop_front();
                run.passed += 1;
            }
            if let Some(last) = run.pages.back_mut().filter(|_| must_copy) {
                let copy = pool.lease();
                backend.prepare_page(index, copy.number, Some(last.number));
                *last = copy;
            }
            while run.passed + run.pages.len() < end.div_ceil(PAGE_TOKENS) {
                let page = pool.lease();
                backend.prepare_page(index, page.number, None);
                run.pages.push_back(page);
            }
            plan.tables.push(Table { passed: run.passed, start: plan.pages.len() });
            plan.pages.extend(run.pages.iter().map(|page| page.number));
        }
        if self.cache.layout.state_values > 0 && self.state.as_ref().is_none_or(is_shared) {
            let state = self.cache.states.lease();
            backend.prepare_state(state.number, self.state.as_ref().map(|old| old.number));
            self.state = Some(state);
        }
        plan.spans.push(Span { rows, start, first_table, state: self.state.as_ref().map_or(0, |state| state.number) });
        plan.tokens.extend_from_slice(tokens);
        plan.positions.extend(start..end);
        self.length = end;
    }

    fn must_copy(&self, run: &Run) -> bool {
        !self.length.is_multiple_of(PAGE_TOKENS) && run.pages.back().is_some_and(is_shared)
    }
}

fn is_shared(lease: &Arc<Lease>) -> bool {
    Arc::strong_count(lease) > 1
}

/// The first page that the token at `position` attends to.
fn first_page_seen(position: usize, window: Option<usize>) -> usize {
    window.map_or(0, |window| (position + 1).saturating_sub(window) / PAGE_TOKENS)
}

impl fmt::Debug for Sequence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sequence").field("len", &self.length).field("bytes", &self.bytes()).finish()
    }
}
