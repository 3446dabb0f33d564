//! A loaded model, as requests see it. Its weights and KV cache belong to the worker.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use packwise_arch::Description;
use packwise_engine::{Model, Sampling, Scheduler, Speculation};
use packwise_generation::{GrammarCompiler, GrammarError, ModelKind, Retrieval, Vision};
use packwise_text::{ChatInput, ChatTemplate, Message, Reply, Role, Tokenizer};

use crate::catalog::CatalogEntry;
use crate::config::{Config, ModelSettings};
use crate::error::{ApiError, LoadFailure};
use crate::footprint::Footprint;
use crate::metrics::ModelMetrics;
use crate::model_files::ModelFiles;
use crate::terminal::printable;
use crate::vision::LazyVision;
use crate::worker::{RunnerHandle, Worker};

pub(crate) struct LoadedModel {
    pub name: String,
    pub settings: ModelSettings,
    pub footprint: Footprint,
    pub metrics: ModelMetrics,
    pub tokenizer: Arc<Tokenizer>,
    pub default_sampling: Sampling,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The context that more cache memory would allow.
    pub requested_context: usize,
    pub has_warned_of_context: bool,
    /// The context before an embedding model's `max_seq_length` lowered it.
    pub full_context: usize,
    pub vocab_size: usize,
    pub kind: ModelKind,
    pub retrieval: Retrieval,
    /// False for an encoder or a classifier.
    can_generate: bool,
    vision: LazyVision,
    /// An error here fails only the requests that need the template.
    template: Result<Option<ChatTemplate>, Arc<packwise_text::Error>>,
    /// By the control tokens that a reply shows, of which a model has two or three sets.
    grammar_compilers: Mutex<HashMap<Vec<u32>, Arc<GrammarCompiler>>>,
    /// Last, so that the rest has been freed when the worker drops the model and trims the heap.
    pub runner: RunnerHandle,
}

impl LoadedModel {
    /// Loads a model, and gives it to the worker.
    pub fn load(
        entry: &CatalogEntry,
        files: ModelFiles,
        config: &Config,
        worker: &Worker,
        metrics: impl FnOnce() -> ModelMetrics,
    ) -> Result<Self, LoadFailure> {
        let ModelFiles { model: file, speculation, mut footprint, projector_failure } = files;
        let (name, settings, file) = (entry.name.as_str(), &entry.settings, &file);
        let description = Description::from_gguf(file).map_err(packwise_engine::Error::from)?;
        let (kind, blueprint) = (ModelKind::of(&description), description.blueprint());
        let tokenizer = Arc::new(Tokenizer::from_gguf(file)?);
        if let Some(warning) = tokenizer.warning() {
            tracing::warn!("{}", printable(warning));
        }
        let retrieval = Retrieval::new(file, &description, tokenizer.clone())?;
        // One context is asked of all the models, so it is lowered for those that cannot go past their own.
        let mut options = config.options.clone();
        let most = match kind {
            ModelKind::Generator => blueprint.embedding.positions.map_or(usize::MAX, |_| blueprint.context),
            ModelKind::Embedder | ModelKind::Reranker => retrieval.max_length(),
        };
        options.adapter = settings.adapter.clone().or(options.adapter);
        let wanted = settings.context.or(options.context).unwrap_or(blueprint.context);
        options.context = Some(wanted.min(most));
        let reason = config.device_chooser.as_ref().map_or(Ok(None), |chooser| chooser.choose(file, &mut options))?;
        let model = Model::load(file, &options)?;
        if let Some(reason) = reason {
            tracing::info!("{}", printable(&format!("{name} runs on {}: {reason}", model.device())));
        }
        let (vocab_size, can_generate) = (model.vocabulary(), model.has_logits());
        let requested_context = model.context();
        let mut limits = config.limits;
        limits.memory = limits.memory.min(worker.memory_budget);
        let (unbounded_limit, mut draft_limit) = (limits.memory, limits.memory);
        if let Some(bound) = config.memory {
            let has_drafter = matches!(speculation, Speculation::Mtp | Speculation::Draft(_));
            limits.memory = footprint.reserve_cache(&model, has_drafter, bound, limits.memory)?;
            draft_limit = footprint.draft_cache;
        }
        let mut scheduler = Scheduler::new(model, limits);
        // A drafter keeps the limit that the scheduler has when it is made.
        scheduler.set_memory_limit(draft_limit);
        scheduler = scheduler.speculating(&speculation, file, &options)?;
        scheduler.set_memory_limit(limits.memory);
        let context = scheduler.context();
        if context == 0 {
            return Err(LoadFailure::CacheTooSmall);
        }
        let is_bound_tighter = limits.memory < unbounded_limit;
        let has_warned_of_context = context < requested_context && (is_bound_tighter || settings.context.is_some());
        if has_warned_of_context {
            let flag = if is_bound_tighter { "--memory" } else { "--cache-memory" };
            tracing::warn!("{flag} leaves {} a context of {context} tokens, not {requested_context}", printable(name));
        }
        if let Some(disk_cache) = &config.disk_cache {
            scheduler = scheduler.with_disk_cache(disk_cache.clone(), file, &options)?;
        }
        let (metrics, mut mapped) = (metrics(), vec![file.clone()]);
        if let Speculation::Draft(draft) = speculation {
            mapped.push(draft);
        }
        Ok(Self {
            name: name.to_owned(),
            settings: settings.clone(),
            runner: worker.add(name, scheduler, limits.memory, footprint.clone(), mapped, metrics.clone()),
            footprint,
            has_warned_of_context,
            metrics,
            template: settings.chat_template(file, &tokenizer).map_err(Arc::new),
            tokenizer,
            default_sampling: settings.sampling.clone().unwrap_or_else(|| Sampling::recommended(file.metadata())),
            context,
            requested_context,
            full_context: wanted.min(blueprint.context),
            vocab_size,
            kind,
            retrieval: retrieval.limited_to(context),
            can_generate,
            vision: LazyVision::new(entry, projector_failure, description, options),
            grammar_compilers: Mutex::default(),
        })
    }

    /// Its weights, and the KV cache that it has allocated.
    pub fn memory_bytes(&self) -> usize {
        let mut footprint = self.footprint.clone();
        self.vision.file().iter().for_each(|projector| footprint.add_file(projector));
        Footprint::loaded_bytes([&footprint]) + self.runner.cache_bytes()
    }

    /// Puts the model's system prompt before a conversation that has none of its own.
    pub fn add_system_prompt(&self, chat: &mut ChatInput) {
        if let Some(system) = &self.settings.system
            && chat.messages.iter().all(|message| message.role != Role::System)
        {
            chat.messages.insert(0, Message::new(Role::System, system.as_str()));
        }
    }

    pub fn require_generation(&self) -> Result<(), ApiError> {
        self.require_embedding()?;
        if self.can_generate { Ok(()) } else { Err(ApiError::EmbeddingModel { model: self.name.clone() }) }
    }

    pub fn require_embedding(&self) -> Result<(), ApiError> {
        if self.kind == ModelKind::Reranker {
            return Err(ApiError::invalid("model", format!("{} is a reranker; use /v1/rerank", self.name)));
        }
        Ok(())
    }

    pub fn require_reranking(&self) -> Result<(), ApiError> {
        if self.kind != ModelKind::Reranker {
            let message = format!("{} is not a reranker; serve one, such as BAAI/bge-reranker-v2-m3", self.name);
            return Err(ApiError::invalid("model", message));
        }
        Ok(())
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate, ApiError> {
        match &self.template {
            Ok(Some(template)) => Ok(template),
            Ok(None) => Err(ApiError::NoChatTemplate { model: self.name.clone() }),
            Err(error) => Err(ApiError::BrokenChatTemplate(error.clone())),
        }
    }

    /// The first call may have to download the projector.
    pub fn vision(&self) -> Result<Arc<Vision>, ApiError> {
        self.vision.get(&self.name, &self.tokenizer)
    }

    /// Tokenizes a text, but gives up early on one that is far longer than the context.
    pub fn encode(&self, param: &'static str, text: &str, adds_special: bool) -> Result<Vec<u32>, ApiError> {
        self.tokenizer
            .check_length(text, self.context)
            .map_err(|error| ApiError::of_text(error, param, self.context))?;
        Ok(if adds_special { self.tokenizer.encode(text) } else { self.tokenizer.encode_bare(text) })
    }

    /// The compiler for `reply`'s grammars. The first call takes up to a second.
    pub fn grammar_compiler(&self, reply: &Reply) -> Result<Arc<GrammarCompiler>, GrammarError> {
        let mut compilers = self.grammar_compilers.lock().unwrap_or_else(PoisonError::into_inner);
        if let Some(compiler) = compilers.get(reply.shown_control_ids()) {
            return Ok(compiler.clone());
        }
        let compiler = Arc::new(GrammarCompiler::new(&self.tokenizer, self.vocab_size, reply)?);
        compilers.insert(reply.shown_control_ids().to_vec(), compiler.clone());
        Ok(compiler)
    }
}
