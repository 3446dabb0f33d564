//! Keeps the KV cache of prompts in a folder, so that it outlives the process.
//!
//! Each KV page and each recurrent state is one entry, named by a hash of the model and of all the tokens up to its
//! end. Prompts that start alike therefore share entries, and a conversation's next turn writes only its new pages.

mod fingerprint;
mod store;

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use blake3::Hasher;
use packwise_gguf::Gguf;

pub(crate) use self::fingerprint::identify;
use self::store::Store;
use crate::cache::CachePart;
use crate::{Error, Model, Options, PAGE_TOKENS, Result, Sequence};

/// A folder in which [schedulers](crate::Scheduler::with_disk_cache) keep prompts. Clones share its size.
#[derive(Clone)]
pub struct DiskCache(Arc<Mutex<Store>>);

impl DiskCache {
    /// Creates the folder if it is missing. Beyond `max_bytes`, the least recently used entries are deleted.
    pub fn open(folder: impl AsRef<Path>, max_bytes: u64) -> Result<Self> {
        let folder = folder.as_ref();
        let store =
            Store::open(folder, max_bytes).map_err(|cause| Error::DiskCache { folder: folder.into(), cause })?;
        Ok(Self(Arc::new(Mutex::new(store))))
    }

    fn store(&self) -> MutexGuard<'_, Store> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for DiskCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "DiskCache({:?})", self.store().folder())
    }
}

/// One model's view of a disk cache.
pub(crate) struct ModelDiskCache {
    cache: DiskCache,
    fingerprint: Hasher,
    /// Whether the last write failed, so that a full disk is reported once.
    is_failing: bool,
}

impl ModelDiskCache {
    pub fn new(cache: DiskCache, model: &mut Model, file: &Gguf, options: &Options) -> Result<Self> {
        if model.is_async() {
            return Err(Error::DiskCacheOnGpu);
        }
        Ok(Self { cache, fingerprint: fingerprint::of(model, file, options)?, is_failing: false })
    }

    /// Writes what is missing of a sequence that holds a prefix of `tokens`.
    pub fn save(&mut self, model: &mut Model, tokens: &[u32], sequence: &Sequence) {
        // A partly filled page would serve only the same tokens again, and is quick to compute.
        let can_truncate = model.can_always_truncate();
        let length = if can_truncate { sequence.len() / PAGE_TOKENS * PAGE_TOKENS } else { sequence.len() };
        if length < PAGE_TOKENS {
            return;
        }
        let hashes = PrefixHashes::new(&self.fingerprint, &tokens[..length], [length]);
        let mut parts = sequence.parts_at(length);
        let mut store = self.cache.store();
        let mut bytes = 0;
        let fitting = parts.iter().take_while(|part| {
            bytes += Store::file_bytes(part.bytes);
            bytes <= store.capacity()
        });
        let num_fitting = fitting.count();
        if num_fitting < parts.len() && !can_truncate {
            return;
        }
        parts.truncate(num_fitting);

        // The first pages are used last, so that a prompt is deleted from its end.
        let named: Vec<_> = parts.iter().rev().map(|part| (hashes.name(part), part)).collect();
        named.iter().for_each(|(name, _)| store.touch(name));
        for (name, part) in &named {
            if store.contains(name) {
                continue;
            }
            if let Err(error) = store.write(name, model.part_bytes(sequence, part)) {
                if !std::mem::replace(&mut self.is_failing, true) {
                    tracing::warn!("cannot write to the disk cache in {}: {error}", store.folder().display());
                }
                return;
            }
            self.is_failing = false;
        }
        named.iter().for_each(|(name, _)| store.touch(name));
    }

    /// The length of the longest prefix of `tokens` that can be restored, or 0.
    pub fn longest_prefix(&self, model: &Model, tokens: &[u32]) -> usize {
        let (store, empty) = (self.cache.store(), model.sequence());
        if model.can_always_truncate() {
            let length = tokens.len() / PAGE_TOKENS * PAGE_TOKENS;
            let hashes = PrefixHashes::new(&self.fingerprint, tokens, []);
            let parts = empty.parts_at(length);
            let missing = parts.iter().find(|part| !store.contains(&hashes.name(part)));
            return missing.map_or(length, |part| part.end - PAGE_TOKENS);
        }
        let ends: BTreeSet<usize> = store.names().filter_map(end_in_name).filter(|&end| end <= tokens.len()).collect();
        let hashes = PrefixHashes::new(&self.fingerprint, tokens, ends.iter().copied());
        let is_stored = |part: &CachePart| store.contains(&hashes.name(part));
        // The last part rules out most lengths without a list of the others.
        let is_whole = |&length: &usize| {
            empty.last_part_at(length).as_ref().is_some_and(is_stored) && empty.parts_at(length).iter().all(is_stored)
        };
        ends.into_iter().rfind(is_whole).unwrap_or(0)
    }

    /// The sequence for `tokens`, which [`longest_prefix`](Self::longest_prefix) has found. It shares the whole pages
    /// of `start`, which holds a prefix of them. `None` if an entry is damaged, which is then deleted.
    pub fn restore(&self, model: &mut Model, tokens: &[u32], start: &Sequence) -> Option<Sequence> {
        let hashes = PrefixHashes::new(&self.fingerprint, tokens, [tokens.len()]);
        let mut store = self.cache.store();
        let (sequence, unfilled) = model.allocate_sequence(tokens.len(), start);
        for part in unfilled {
            if let Err(error) = store.read(&hashes.name(&part), model.part_bytes(&sequence, &part)) {
                tracing::warn!("skipped a damaged entry of the disk cache in {}: {error}", store.folder().display());
                return None;
            }
        }
        Some(sequence)
    }
}

/// The hashes of a text's prefixes, by their length.
struct PrefixHashes(BTreeMap<usize, blake3::Hash>);

impl PrefixHashes {
    /// For the end of each whole page, and for `other_ends`.
    fn new(fingerprint: &Hasher, tokens: &[u32], other_ends: impl IntoIterator<Item = usize>) -> Self {
        let ends: BTreeSet<usize> = (PAGE_TOKENS..=tokens.len()).step_by(PAGE_TOKENS).chain(other_ends).collect();
        let (mut hasher, mut start, mut hashes) = (fingerprint.clone(), 0, BTreeMap::new());
        for end in ends {
            hashes.insert(end, hasher.update(bytemuck::cast_slice(&tokens[start..end])).finalize());
            start = end;
        }
        Self(hashes)
    }

    fn name(&self, part: &CachePart) -> String {
        let kind = part.group.map_or("state".to_owned(), |group| format!("page{group}"));
        format!("{}-{}-{kind}", self.0[&part.end], part.end)
    }
}

fn end_in_name(name: &str) -> Option<usize> {
    name.split('-').nth(1)?.parse().ok().filter(|&end| end > 0)
}
