//! A list of strings that can be searched by content.
//!
//! A vocabulary has a quarter of a million tokens and as many merges, and loading it delays the first token of
//! every run. So the index holds only positions in the list, and nothing is allocated per string.

use std::hash::BuildHasher;

use hashbrown::{DefaultHashBuilder, HashTable};
use packwise_gguf::Strings;

pub(super) struct StringIndex {
    items: Strings,
    index: HashTable<u32>,
    hasher: DefaultHashBuilder,
}

impl StringIndex {
    /// Of equal strings, `find` gives the first.
    pub fn new(items: Strings) -> Self {
        let hasher = DefaultHashBuilder::default();
        let mut index = HashTable::with_capacity(items.len());
        let at = |i: &u32| &items[*i as usize];
        for (i, item) in (0..).zip(items.iter()) {
            index.entry(hasher.hash_one(item), |j| at(j) == item, |j| hasher.hash_one(at(j))).or_insert(i);
        }
        Self { items, index, hasher }
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    pub fn get(&self, i: u32) -> &str {
        &self.items[i as usize]
    }

    pub fn find(&self, item: &str) -> Option<u32> {
        self.index.find(self.hasher.hash_one(item), |&i| self.get(i) == item).copied()
    }

    pub fn iter(&self) -> impl Iterator<Item = (u32, &str)> {
        (0..).zip(self.items.iter())
    }
}
