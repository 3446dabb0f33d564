//! The prefix cache: finished sequences, kept for later prompts that start with the same tokens.
//!
//! A KV cache can be truncated to any length, so one entry serves all of its prefixes. A recurrent state, or a sliding
//! window that has moved on, serves only the length at which it was saved. Such models keep several snapshots of one
//! conversation, which share their pages.

use crate::{PromptImages, Sequence};

struct Entry {
    tokens: Vec<u32>,
    sequence: Sequence,
}

pub(super) struct PrefixCache {
    /// Least recently used first.
    entries: Vec<Entry>,
    capacity: usize,
    can_truncate: bool,
}

impl PrefixCache {
    pub fn new(capacity: usize, can_truncate: bool) -> Self {
        Self { entries: Vec::new(), capacity, can_truncate }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Inserts `sequence`, which holds a prefix of `tokens`.
    pub fn save(&mut self, tokens: &[u32], sequence: Sequence) {
        let tokens = &tokens[..sequence.len()];
        let covers = |longer: &[u32], shorter: &[u32]| {
            longer.starts_with(shorter) && (self.can_truncate || longer.len() == shorter.len())
        };
        if let Some(position) = self.entries.iter().position(|entry| covers(&entry.tokens, tokens)) {
            self.touch(position);
        } else if !tokens.is_empty() {
            self.entries.retain(|entry| !covers(tokens, &entry.tokens));
            self.entries.push(Entry { tokens: tokens.to_vec(), sequence });
            self.entries.drain(..self.entries.len().saturating_sub(self.capacity));
        }
    }

    /// A fork of the entry or `live` sequence that shares the longest usable prefix with `tokens`, which may have
    /// `images`.
    pub fn longest_prefix<'a>(
        &mut self,
        tokens: &[u32],
        images: &PromptImages,
        live: impl Iterator<Item = (&'a [u32], &'a Sequence)>,
    ) -> Option<Sequence> {
        let usable = |cached: &[u32], sequence: &Sequence| {
            let common = cached[..sequence.len()].iter().zip(tokens).take_while(|(a, b)| a == b).count();
            let common = images.whole_prefix(common);
            if sequence.can_truncate(common) { common } else { 0 }
        };
        let saved = self.entries.iter().enumerate();
        let saved = saved.map(|(at, entry)| (usable(&entry.tokens, &entry.sequence), Some(at), &entry.sequence));
        let live = live.map(|(cached, sequence)| (usable(cached, sequence), None, sequence));
        let (length, position, sequence) = saved.chain(live).max_by_key(|&(length, ..)| length)?;
        let mut fork = sequence.clone();
        fork.truncate(length).ok()?;
        // All chats share their first few tokens, so only a match of half the entry or more counts as a use.
        if let Some(position) = position.filter(|&at| 2 * length >= self.entries[at].tokens.len()) {
            self.touch(position);
        }
        Some(fork)
    }

    /// Marks the entry for exactly these tokens as recently used.
    pub fn touch_exact(&mut self, tokens: &[u32]) {
        if let Some(position) = self.entries.iter().position(|entry| entry.tokens == tokens) {
            self.touch(position);
        }
    }

    /// Drops the least recently used entry. Returns false if the cache is empty.
    pub fn evict(&mut self) -> bool {
        if self.entries.is_empty() {
            return false;
        }
        self.entries.remove(0);
        true
    }

    fn touch(&mut self, position: usize) {
        self.entries[position..].rotate_left(1);
    }
}
