//! A sequence as a list of pages and a state, which can be copied out of memory and back.

use super::PAGE_TOKENS;
use super::sequence::{PageList, Sequence, first_visible_page};
use crate::backend::Backend;

/// A KV page, or the recurrent state.
#[derive(Clone, Copy)]
pub(crate) struct CachePart {
    /// The page group, or `None` for the state.
    pub group: Option<usize>,
    /// The number of tokens that its contents depend on.
    pub end: usize,
    pub bytes: usize,
}

impl Sequence {
    /// What a sequence of this model and of `length` tokens needs in order to go on, ordered by `end`.
    pub(crate) fn parts_at(&self, length: usize) -> Vec<CachePart> {
        let layout = &self.cache.layout;
        let mut parts = Vec::new();
        for (index, group) in layout.page_groups.iter().enumerate() {
            for page in first_visible_page(length, group.window)..length.div_ceil(PAGE_TOKENS) {
                let end = length.min((page + 1) * PAGE_TOKENS);
                parts.push(CachePart { group: Some(index), end, bytes: group.page_bytes });
            }
        }
        parts.sort_by_key(|part| part.end);
        parts.extend(self.last_part_at(length).filter(|part| part.group.is_none()));
        parts
    }

    /// The last of [`parts_at`](Self::parts_at).
    pub(crate) fn last_part_at(&self, end: usize) -> Option<CachePart> {
        let layout = &self.cache.layout;
        if layout.state_values > 0 {
            return Some(CachePart { group: None, end, bytes: layout.state_bytes() });
        }
        let (index, group) = layout.page_groups.iter().enumerate().next_back()?;
        Some(CachePart { group: Some(index), end, bytes: group.page_bytes })
    }

    /// The back end's id for one of this sequence's parts.
    pub(crate) fn part_id(&self, part: &CachePart) -> usize {
        match part.group {
            Some(group) => {
                let list = &self.page_lists[group];
                list.pages[(part.end - 1) / PAGE_TOKENS - list.evicted].id
            }
            None => self.state.as_ref().expect("a recurrent model's sequence has a state").id,
        }
    }

    /// A longer sequence that shares this one's whole pages, and the other parts of it, which the caller must fill.
    pub(crate) fn allocate_longer(&self, length: usize, backend: &mut dyn Backend) -> (Self, Vec<CachePart>) {
        let (mut longer, mut unfilled) = (Self::new(&self.cache), Vec::new());
        longer.length = length;
        for (list, group) in longer.page_lists.iter_mut().zip(&self.cache.layout.page_groups) {
            list.evicted = first_visible_page(length, group.window);
        }
        for part in self.parts_at(length) {
            let Some(group) = part.group else {
                let state = self.cache.states.allocate();
                backend.prepare_state(state.id, None);
                longer.state = Some(state);
                unfilled.push(part);
                continue;
            };
            let PageList { evicted, pages } = &self.page_lists[group];
            let index = ((part.end - 1) / PAGE_TOKENS).checked_sub(*evicted).filter(|_| part.end <= self.length);
            let page = index.map(|index| pages[index].clone()).unwrap_or_else(|| {
                let page = self.cache.pages[group].allocate();
                backend.prepare_page(group, page.id, None);
                unfilled.push(part);
                page
            });
            longer.page_lists[group].pages.push_back(page);
        }
        (longer, unfilled)
    }
}
