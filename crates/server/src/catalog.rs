//! The models named at start-up, and how one is loaded.

use std::sync::{Arc, OnceLock};

use packwise_engine::{Model, Sampling, Scheduler};
use packwise_generation::{Constraint, GrammarCompiler, GrammarError};
use packwise_text::{ChatTemplate, Reply, Tokenizer};
use tokio::sync::OnceCell;

use crate::config::{Config, ModelSpec};
use crate::error::{ApiError, LoadFailure};
use crate::worker::{ModelId, ModelScheduler};

pub(crate) struct Catalog(Vec<CatalogEntry>);

pub(crate) struct CatalogEntry {
    pub id: ModelId,
    pub spec: ModelSpec,
    /// Set on first use.
    pub loaded: OnceCell<Arc<LoadedModel>>,
}

impl Catalog {
    pub fn new(specs: Vec<ModelSpec>) -> Self {
        Self(
            specs
                .into_iter()
                .enumerate()
                .map(|(id, spec)| CatalogEntry { id, spec, loaded: OnceCell::new() })
                .collect(),
        )
    }

    pub fn entries(&self) -> &[CatalogEntry] {
        &self.0
    }

    pub fn names(&self) -> Vec<String> {
        self.0.iter().map(|entry| entry.spec.name.clone()).collect()
    }

    /// The model with this name or alias. An empty name means the first.
    pub fn find(&self, name: &str) -> Result<&CatalogEntry, ApiError> {
        let matches = |entry: &&CatalogEntry| name.is_empty() || name == entry.spec.name || name == entry.spec.alias;
        self.0.iter().find(matches).ok_or_else(|| ApiError::ModelNotFound { name: name.into(), served: self.names() })
    }
}

/// What requests need of a loaded model. Its weights and KV cache belong to the worker.
pub(crate) struct LoadedModel {
    pub id: ModelId,
    pub name: String,
    pub tokenizer: Arc<Tokenizer>,
    pub default_sampling: Sampling,
    /// The most tokens in one sequence.
    pub context: usize,
    pub vocab_size: usize,
    /// False for an embedding model.
    pub can_generate: bool,
    /// An error here fails only the requests that need the template.
    template: Result<Option<ChatTemplate>, Arc<packwise_text::Error>>,
    grammar_compiler: OnceLock<Result<GrammarCompiler, GrammarError>>,
}

impl LoadedModel {
    /// Loads a model, and returns it with the scheduler that the worker is to run.
    pub fn load(entry: &CatalogEntry, config: &Config) -> Result<(Self, ModelScheduler), LoadFailure> {
        let ModelSpec { name, file, .. } = &entry.spec;
        let model = Model::load(file, &config.options)?;
        let (vocab_size, can_generate) = (model.vocabulary(), model.has_logits());
        let scheduler = Scheduler::new(model, config.limits);
        let scheduler = scheduler.speculating(&config.speculation, file, &config.options)?;
        if scheduler.context() == 0 {
            return Err(LoadFailure::CacheTooSmall);
        }
        let tokenizer = Tokenizer::from_gguf(file)?;
        if let Some(warning) = tokenizer.warning() {
            tracing::warn!("{warning}");
        }
        let loaded = Self {
            id: entry.id,
            name: name.clone(),
            template: ChatTemplate::from_metadata(file.metadata(), &tokenizer).map_err(Arc::new),
            tokenizer: Arc::new(tokenizer),
            default_sampling: Sampling::recommended(file.metadata()),
            context: scheduler.context(),
            vocab_size,
            can_generate,
            grammar_compiler: OnceLock::new(),
        };
        Ok((loaded, scheduler))
    }

    pub fn chat_template(&self) -> Result<&ChatTemplate, ApiError> {
        match &self.template {
            Ok(Some(template)) => Ok(template),
            Ok(None) => Err(ApiError::NoChatTemplate { model: self.name.clone() }),
            Err(error) => Err(ApiError::BrokenChatTemplate(error.clone())),
        }
    }

    /// Compiles one of `reply`'s grammars.
    pub fn compile_grammar(&self, reply: &Reply, lark: String) -> Result<Constraint, GrammarError> {
        let compiler =
            self.grammar_compiler.get_or_init(|| GrammarCompiler::new(&self.tokenizer, self.vocab_size, reply));
        compiler.as_ref().map_err(Clone::clone)?.compile(lark)
    }
}
