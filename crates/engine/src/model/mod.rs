//! A loaded model.

mod embed;
mod feed;
mod forward;
mod recovery;
mod stages;

use std::sync::Arc;

use packwise_arch::Description;
use packwise_gguf::Gguf;
use packwise_graph::{Graph, lower};

pub(crate) use self::embed::{EmbeddingBatch, PendingEmbedding, Slice};
pub use self::feed::{Feed, Position, Want};
pub(crate) use self::forward::{CHUNK_TOKENS, Progress};
pub use self::stages::StageValues;
use crate::backend::{self, Backend, Program};
use crate::batch::Batch;
use crate::cache::{Cache, CacheLayout, CachePart};
use crate::runner::HiddenStates;
use crate::{Device, Error, Options, Result, Sequence, Usage};

/// A model ready to run. Its weights stay in the mapped file.
pub struct Model {
    file: Gguf,
    description: Description,
    /// Without the adapter, which is in the description. On the CPU, the device is [`Device::Cpu`].
    pub(crate) options: Options,
    context: usize,
    is_causal: bool,
    graph: Graph,
    /// An encoder has no head.
    head: Option<Arc<Graph>>,
    pooled_head: Option<Graph>,
    cache: Arc<Cache>,
    backend: Box<dyn Backend>,
    batch: Batch,
    /// For each of the batch's output rows, its feed's index and its token's index in that sequence.
    output_tokens: Vec<(usize, usize)>,
    logits: Vec<f32>,
    /// If set, each call leaves every token's last hidden state here.
    pub(crate) hidden_states: Option<HiddenStates>,
}

impl Model {
    /// Checks the file against its architecture. For the CPU, no weights are read or copied.
    pub fn load(file: &Gguf, options: &Options) -> Result<Self> {
        Self::load_as(file, Self::describe(file, options)?, options)
    }

    /// The file's description, with any adapter.
    pub(crate) fn describe(file: &Gguf, options: &Options) -> Result<Description> {
        let description = Description::from_gguf(file)?;
        let Some(adapter) = &options.adapter else { return Ok(description) };
        // On the GPU, rows that are not a multiple of 16 long need padded activations, and are never fused.
        Ok(description.adapted(adapter, if options.may_use_gpu() { 16 } else { 1 })?)
    }

    pub(crate) fn load_as(file: &Gguf, description: Description, options: &Options) -> Result<Self> {
        let layers: Vec<usize> = (0..description.blueprint().layers.len()).collect();
        Self::load_layers(file, description, &layers, options)
    }

    /// A model that skips all other layers.
    pub(crate) fn load_layers(
        file: &Gguf,
        description: Description,
        layers: &[usize],
        options: &Options,
    ) -> Result<Self> {
        let blueprint = description.blueprint();
        let context = options.context.unwrap_or(blueprint.context);
        if blueprint.embedding.positions.is_some() && context > blueprint.context {
            return Err(Error::Positions { asked: context, learned: blueprint.context });
        }
        let kv_type = options.cache_type();
        let graph = lower::model_with_layers(&description, layers, kv_type.block_values() > 1);
        let head = lower::head(&description, &graph);
        let pooled_head = lower::pooled_head(&description, &graph);
        let either_head = head.as_ref().or(pooled_head.as_ref());
        let layout = CacheLayout::new(&graph, kv_type)?;
        let program =
            Program { file, description: &description, graph: &graph, head: either_head, layout: &layout, context };
        let backend = backend::open(&program, options)?;
        let device = if backend.is_async() { options.device } else { Device::Cpu };
        Ok(Self {
            options: Options { device, adapter: None, ..options.clone() },
            is_causal: description.blueprint().is_causal(),
            file: file.clone(),
            description,
            context,
            graph,
            head: head.map(Arc::new),
            pooled_head,
            cache: Cache::new(layout),
            backend,
            batch: Batch::default(),
            output_tokens: Vec::new(),
            logits: Vec::new(),
            hidden_states: None,
        })
    }

    pub(crate) fn program(&self) -> Program<'_> {
        let Self { file, description, graph, .. } = self;
        let head = self.head.as_deref().or(self.pooled_head.as_ref());
        Program { file, description, graph, head, layout: &self.cache.layout, context: self.context }
    }

    pub fn description(&self) -> &Description {
        &self.description
    }

    /// The vocabulary size, which is the length of a row of logits.
    pub fn vocabulary(&self) -> usize {
        self.description.blueprint().vocabulary
    }

    /// The most tokens that one sequence may hold.
    pub fn context(&self) -> usize {
        self.context
    }

    pub fn threads(&self) -> usize {
        self.backend.threads()
    }

    /// Where the model runs, in words for the user.
    pub fn device(&self) -> String {
        self.backend.device()
    }

    /// The GPU, if any of the model runs on one.
    #[cfg(feature = "gpu")]
    #[doc(hidden)]
    pub fn gpu(&mut self) -> Option<&mut packwise_gpu::Gpu> {
        self.backend.gpu()
    }

    #[cfg(feature = "gpu")]
    pub(crate) fn set_exact_on_cpu(&mut self, exact: bool) {
        if let Some(cpu) = self.backend.cpu() {
            cpu.set_exact(exact);
        }
    }

    /// The kernels that have proved fastest on the CPU so far, as entries of `PACKWISE_TUNING`.
    pub fn tuning(&mut self) -> Vec<String> {
        self.backend.cpu().map(|cpu| cpu.tuning()).unwrap_or_default()
    }

    /// Whether `PACKWISE_TUNING` forbids choices that depend on timing.
    pub(crate) fn is_pinned(&mut self) -> bool {
        self.backend.cpu().is_some_and(|cpu| cpu.is_pinned())
    }

    pub(crate) fn is_recurrent(&self) -> bool {
        self.cache.layout.state_values > 0
    }

    /// Whether the host is free while the device computes.
    pub(crate) fn is_async(&self) -> bool {
        self.backend.is_async()
    }

    /// Runs `work` on another model, which meanwhile uses this model's threads, scratch memory and tuning.
    pub(crate) fn lend_cpu<R>(&mut self, borrower: &mut Self, work: impl FnOnce(&mut Self) -> R) -> R {
        let is_on_cpu = !self.is_async();
        let mut swap = |borrower: &mut Self| {
            if is_on_cpu && let (Some(ours), Some(theirs)) = (self.backend.cpu(), borrower.backend.cpu()) {
                std::mem::swap(ours, theirs);
            }
        };
        swap(borrower);
        let result = work(borrower);
        swap(borrower);
        result
    }

    /// False for an encoder, which can only [`embed`](Self::embed).
    pub fn has_logits(&self) -> bool {
        self.head.is_some()
    }

    /// Whether a sequence can always be truncated. If not, keep clones at the lengths that you may go back to.
    pub fn can_always_truncate(&self) -> bool {
        !self.is_recurrent() && self.cache.layout.page_groups.iter().all(|group| group.window.is_none())
    }

    /// A new, empty sequence. It holds no memory yet.
    pub fn sequence(&self) -> Sequence {
        Sequence::new(&self.cache)
    }

    /// The memory that all sequences hold now, in the KV cache and in recurrent states.
    pub fn usage(&self) -> Usage {
        self.cache.usage()
    }

    /// Frees the memory of the pages and states that no sequence holds. Otherwise it is kept for later sequences.
    pub fn release_unused(&mut self) {
        self.cache.free_ids().for_each(|(group, id)| self.backend.release(group, id));
    }

    /// See [`Sequence::allocate_longer`].
    pub(crate) fn allocate_sequence(&mut self, length: usize, start: &Sequence) -> (Sequence, Vec<CachePart>) {
        start.allocate_longer(length, self.backend.as_mut())
    }

    /// Only for a model on the CPU.
    pub(crate) fn part_bytes(&mut self, sequence: &Sequence, part: &CachePart) -> &mut [u8] {
        let bytes = self.backend.cache_bytes(part.group, sequence.part_id(part)).expect("the cache is on the CPU");
        &mut bytes[..part.bytes]
    }
}
