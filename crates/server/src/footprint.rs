//! The memory that models take, as `--memory` counts it.

use std::collections::BTreeMap;
use std::path::PathBuf;

use packwise_arch::Adapter;
use packwise_engine::Model;
use packwise_gguf::Gguf;

use crate::error::LoadFailure;

/// A model is refused if the bound leaves room for fewer tokens than this, unless its context is shorter anyway.
const MIN_CONTEXT: usize = 512;
/// A drafter's KV cache gets the main model's reserve, divided by this.
const DRAFT_CACHE_DIVISOR: usize = 2;

#[derive(Clone, Default)]
pub(crate) struct Footprint {
    /// The size of each mapped file: the model's, its projector's and its draft model's.
    files: BTreeMap<PathBuf, usize>,
    adapter: usize,
    /// The limit of the drafter's KV cache. The engine does not report its use, so it counts in full.
    pub draft_cache: usize,
    /// The KV cache for one sequence of the whole context, which a busy model must be able to get.
    pub cache_reserve: usize,
}

impl Footprint {
    pub fn add_file(&mut self, file: &Gguf) {
        self.files.insert(file.path().to_owned(), file.file_bytes() as usize);
    }

    /// An adapter is held twice: as it was read, and in the layout of the model.
    pub fn set_adapter(&mut self, adapter: &Adapter) {
        let values: usize = adapter.updates().values().map(|update| update.a.len() + update.b.len()).sum();
        self.adapter = 2 * values * size_of::<f32>();
    }

    /// What these models hold while they are loaded, apart from their KV caches. A file that they share counts once.
    pub fn loaded_bytes<'a>(models: impl IntoIterator<Item = &'a Self>) -> usize {
        let (mut files, mut bytes) = (BTreeMap::new(), 0);
        for model in models {
            files.extend(model.files.iter().map(|(path, &bytes)| (path, bytes)));
            bytes += model.adapter + model.draft_cache;
        }
        bytes + files.values().sum::<usize>()
    }

    /// What these models need to run at the same time.
    pub fn busy_bytes<'a>(models: impl IntoIterator<Item = &'a Self> + Clone) -> usize {
        Self::loaded_bytes(models.clone()) + models.into_iter().map(|model| model.cache_reserve).sum::<usize>()
    }

    /// Refuses a model whose weights alone fill `bound`.
    pub fn check_weights(&self, bound: usize) -> Result<(), LoadFailure> {
        let weights = Self::loaded_bytes([self]);
        if weights < bound { Ok(()) } else { Err(LoadFailure::WeightsOverBound { weights, bound }) }
    }

    /// Sets the reserves for `model`, and returns the most that its KV cache may take within `bound` and `cache_limit`.
    pub fn reserve_cache(
        &mut self,
        model: &Model,
        has_drafter: bool,
        bound: usize,
        cache_limit: usize,
    ) -> Result<usize, LoadFailure> {
        let cache_bytes = |tokens| model.sequence().bytes_to_extend(tokens).min(cache_limit);
        let draft_bytes = |cache: usize| if has_drafter { cache / DRAFT_CACHE_DIVISOR } else { 0 };
        let (weights, tokens) = (Self::loaded_bytes([&*self]), model.context().min(MIN_CONTEXT));
        let (room, least) = (bound.saturating_sub(weights), cache_bytes(tokens));
        if least + draft_bytes(least) > room {
            return Err(LoadFailure::CacheOverBound { weights, cache: least + draft_bytes(least), tokens, bound });
        }
        let own_room = if has_drafter { room - room / (DRAFT_CACHE_DIVISOR + 1) } else { room };
        self.cache_reserve = cache_bytes(model.context()).min(own_room);
        self.draft_cache = draft_bytes(self.cache_reserve).min(room - self.cache_reserve);
        Ok((room - self.draft_cache).min(cache_limit))
    }
}
