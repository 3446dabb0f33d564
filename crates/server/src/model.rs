//! A loaded model, as requests see it. Its weights and KV cache belong to the worker.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError};

use packwise_arch::Description;
use packwise_engine::{Model, Sampling, Scheduler, Speculation};
use packwise_generation::{GrammarCompiler, GrammarError, ModelKind, Retrieval, Vision};
use packwise_gguf::Gguf;
use packwise_text::{ChatTemplate, Reply, Tokenizer};

use crate::catalog::CatalogEntry;
use crate::config::Config;
use crate::error::{ApiError, LoadFailure};
use crate::metrics::ModelMetrics;
use crate::vision::LazyVision;
use crate::worker::{RunnerHandle, Worker};

pub(crate) struct LoadedModel {
    pub name: String,
    pub runner: RunnerHandle,
    pub metrics: ModelMetrics,
    pub tokenizer: Arc<Tokenizer>,
    pub default_sampling: Sampling,
    /// The most tokens in one sequence.
    pub context: usize,
    /// The context that more cache memory would allow.
    pub requested_context: usize,
    /// The context before an embedding model's `max_seq_length` lowered it.
    pub full_context: usize,
    pub vocab_size: usize,
    pub kind: ModelKind,
    pub retrieval: Retrieval,
    /// False for an encoder or a classifier.
    can_generate: bool,
    /// Where it runs, in words for the user.
    pub device: String,
    vision: LazyVision,
    /// An error here fails only the requests that need the template.
    template: Result<Option<ChatTemplate>, Arc<packwise_text::Error>>,
    /// By the control tokens that a reply shows, of which a model has two or three sets.
    grammar_compilers: Mutex<HashMap<Vec<u32>, Arc<GrammarCompiler>>>,
}

impl LoadedModel {
    /// Loads a model, and gives it to the worker.
    pub fn load(
        entry: &CatalogEntry,
        file: &Gguf,
        config: &Config,
        worker: &Worker,
        metrics: impl FnOnce() -> ModelMetrics,
    ) -> Result<Self, LoadFailure> {
        let name = entry.name.as_str();
        let description = Description::from_gguf(file).map_err(packwise_engine::Error::from)?;
        let (kind, blueprint) = (ModelKind::of(&description), description.blueprint());
        let tokenizer = Arc::new(Tokenizer::from_gguf(file)?);
        if let Some(warning) = tokenizer.warning() {
            tracing::warn!("{warning}");
        }
        let retrieval = Retrieval::new(file, &description, tokenizer.clone())?;
        // One context is asked of all the models, so it is lowered for those that cannot go past their own.
        let mut options = config.options.clone();
        let most = match kind {
            ModelKind::Generator => blueprint.embedding.positions.map_or(usize::MAX, |_| blueprint.context),
            ModelKind::Embedder | ModelKind::Reranker => retrieval.max_length(),
        };
        let wanted = options.context.unwrap_or(blueprint.context);
        options.context = Some(wanted.min(most));
        let model = Model::load(file, &options)?;
        let (vocab_size, can_generate) = (model.vocabulary(), model.has_logits());
        let (requested_context, device) = (model.context(), model.device());
        let mut limits = config.limits;
        limits.memory = limits.memory.min(worker.memory_budget);
        let speculation = match (&config.speculation, config.mtp_files.get(name)) {
            _ if kind != ModelKind::Generator => Speculation::Off,
            (Speculation::Draft(draft), _) | (Speculation::Mtp, Some(draft)) => Speculation::Draft(current(draft)?),
            (other, _) => other.clone(),
        };
        let mut scheduler = Scheduler::new(model, limits).speculating(&speculation, file, &options)?;
        let context = scheduler.context();
        if context == 0 {
            return Err(LoadFailure::CacheTooSmall);
        }
        if let Some(disk_cache) = &config.disk_cache {
            scheduler = scheduler.with_disk_cache(disk_cache.clone(), file, &options)?;
        }
        let metrics = metrics();
        Ok(Self {
            name: name.to_owned(),
            runner: worker.add(name, scheduler, limits.memory, metrics.clone()),
            metrics,
            template: ChatTemplate::from_metadata(file.metadata(), &tokenizer).map_err(Arc::new),
            tokenizer,
            default_sampling: Sampling::recommended(file.metadata()),
            context,
            requested_context,
            full_context: wanted.min(blueprint.context),
            vocab_size,
            kind,
            retrieval: retrieval.limited_to(context),
            can_generate,
            device,
            vision: LazyVision::new(entry.vision.clone(), description, options),
            grammar_compilers: Mutex::default(),
        })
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

/// The file, watched. It is opened again if it has been changed in place.
pub(crate) fn current(file: &Gguf) -> Result<Gguf, packwise_gguf::Error> {
    file.watch();
    file.check_unchanged().map(|()| file.clone()).or_else(|_| Gguf::open(file.path()).inspect(Gguf::watch))
}
