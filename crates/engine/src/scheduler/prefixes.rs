//! Sequences kept after their requests, for later prompts that begin the same way.
//!
//! An attention cache can be cut back to any length, so one entry serves all of its prefixes. A recurrent state, or
//! a window that has moved on, serves only the length at which it was saved; such models leave several entries for
//! one conversation, which share their pages.

use crate::Sequence;

struct Entry {
    tokens: Vec<u32>,
    sequence: Sequence,
}

pub(super) struct Prefixes {
    /// The least recently wanted comes first.
    entries: Vec<Entry>,
    capacity: usize,
    one_serves_all_prefixes: bool,
}

impl Prefixes {
    pub fn new(capacity: usize, one_serves_all_prefixes: bool) -> Self {
        Self { entries: Vec::new(), capacity, one_serves_all_prefixes }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether it is worth stopping at a prompt's boundaries to save the state there.
    pub fn wants_snapshots(&self) -> bool {
        self.capacity > 0 && !self.one_serves_all_prefixes
    }

    /// Keeps `sequence`, which has been fed the start of `tokens`.
    pub fn save(&mut self, tokens: &[u32], sequence: Sequence) {
        let tokens = &tokens[..sequence.len()];
        let covers = |longer: &[u32], shorter: &[u32]| {
            longer.starts_with(shorter) && (self.one_serves_all_prefixes || longer.len() == shorter.len())
        };
        if let Some(position) = self.entries.iter().position(|entry| covers(&entry.tokens, tokens)) {
            self.touch(position);
        } else if !tokens.is_empty() {
            self.entries.retain(|entry| !covers(tokens, &entry.tokens));
            self.entries.push(Entry { tokens: tokens.to_vec(), sequence });
            self.entries.drain(..self.entries.len().saturating_sub(self.capacity));
        }
    }

    /// A fork that holds as much of the start of `tokens` as any entry or `live` sequence can give.
    pub fn longest<'a>(
        &mut self,
        tokens: &[u32],
        live: impl Iterator<Item = (&'a [u32], &'a Sequence)>,
    ) -> Option<Sequence> {
        let usable = |fed: &[u32], sequence: &Sequence| {
            let common = fed[..sequence.len()].iter().zip(tokens).take_while(|(a, b)| a == b).count();
            if sequence.can_truncate(common) { common } else { 0 }
        };
        let saved = self.entries.iter().enumerate();
        let saved = saved.map(|(at, entry)| (usable(&entry.tokens, &entry.sequence), Some(at), &entry.sequence));
        let live = live.map(|(fed, sequence)| (usable(fed, sequence), None, sequence));
        let (length, position, sequence) = saved.chain(live).max_by_key(|&(length, ..)| length)?;
        let mut fork = sequence.clone();
        fork.truncate(length).ok()?;
        // An entry that shares only its first few tokens, as all chats do, has not proved its worth.
        if let Some(position) = position.filter(|&at| 2 * length >= self.entries[at].tokens.len()) {
            self.touch(position);
        }
        Some(fork)
    }

    /// Marks the entry for exactly these tokens as still wanted.
    pub fn renew(&mut self, tokens: &[u32]) {
        if let Some(position) = self.entries.iter().position(|entry| entry.tokens == tokens) {
            self.touch(position);
        }
    }

    /// Drops the least recently wanted entry, if there is any.
    pub fn evict(&mut self) -> bool {
        (!self.entries.is_empty()).then(|| self.entries.remove(0)).is_some()
    }

    fn touch(&mut self, position: usize) {
        self.entries[position..].rotate_left(1);
    }
}
