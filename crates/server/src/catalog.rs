//! The models named at start-up, each loaded when it is first asked for.

use std::sync::{Arc, Mutex, OnceLock};

use axum::http::StatusCode;
use packwise_engine::{Model, Sampling, Scheduler};
use packwise_gguf::Gguf;
use packwise_text::{ChatTemplate, Tokenizer};
use serde_json::{Value, json};
use tokio::sync::OnceCell;

use crate::constraint::GrammarCompiler;
use crate::error::ApiError;
use crate::metrics::ModelMetrics;
use crate::{Server, routes};

/// A model to serve.
#[non_exhaustive]
pub struct ModelSpec {
    /// What `/v1/models` lists.
    pub name: String,
    /// Another name that requests may use.
    pub alias: String,
    pub file: Gguf,
}

impl ModelSpec {
    pub fn new(name: impl Into<String>, alias: impl Into<String>, file: Gguf) -> Self {
        Self { name: name.into(), alias: alias.into(), file }
    }
}

/// All of a loaded model that requests need. Its weights and cache are the worker's.
pub(crate) struct LoadedModel {
    pub name: String,
    /// How the worker knows it.
    pub number: usize,
    pub tokenizer: Tokenizer,
    /// A faulty template does not stop other uses of the model.
    pub template: Result<ChatTemplate, String>,
    pub sampling: Sampling,
    pub context: usize,
    pub vocabulary: usize,
    pub generates: bool,
    pub constraints: OnceLock<Result<GrammarCompiler, String>>,
    pub metrics: Arc<Mutex<ModelMetrics>>,
}

pub(crate) struct Catalog {
    entries: Vec<(ModelSpec, OnceCell<Arc<LoadedModel>>)>,
    created: u64,
}

impl Catalog {
    pub fn new(specs: Vec<ModelSpec>) -> Self {
        Self { entries: specs.into_iter().map(|spec| (spec, OnceCell::new())).collect(), created: routes::now() }
    }

    pub fn len(&self) -> usize {
        self.entries.len()
    }

    pub fn loaded(&self) -> impl Iterator<Item = &Arc<LoadedModel>> {
        self.entries.iter().filter_map(|(_, cell)| cell.get())
    }

    /// A request that names no model gets the first.
    pub fn find(&self, name: Option<&str>) -> Result<usize, ApiError> {
        let is_meant = |spec: &ModelSpec| name.is_none_or(|name| ["", &spec.name, &spec.alias].contains(&name));
        self.entries.iter().position(|(spec, _)| is_meant(spec)).ok_or_else(|| {
            let names: Vec<&str> = self.entries.iter().map(|(spec, _)| spec.name.as_str()).collect();
            let message =
                format!("The model {:?} is not served here. These are: {}.", name.unwrap_or(""), names.join(", "));
            ApiError::new(StatusCode::NOT_FOUND, "model_not_found", message)
        })
    }

    pub fn describe(&self, number: usize) -> Value {
        let (spec, cell) = &self.entries[number];
        let mut description =
            json!({"id": spec.name, "object": "model", "created": self.created, "owned_by": "packwise"});
        if let Some(loaded) = cell.get() {
            description["max_model_len"] = loaded.context.into();
        }
        description
    }
}

impl Server {
    pub(crate) async fn model(self: &Arc<Self>, name: Option<&str>) -> Result<Arc<LoadedModel>, ApiError> {
        let (number, server) = (self.catalog.find(name)?, self.clone());
        let (spec, cell) = &self.catalog.entries[number];
        let failure = |problem: String| ApiError::internal(format!("cannot load {}: {problem}", spec.name));
        let load = || async {
            let (loaded, scheduler) =
                routes::blocking(move || Ok(server.load(number))).await?.map_err(|error| failure(error.to_string()))?;
            self.worker.add(number, scheduler, loaded.metrics.clone());
            Ok(Arc::new(loaded))
        };
        cell.get_or_try_init(load).await.cloned()
    }

    fn load(
        &self,
        number: usize,
    ) -> Result<(LoadedModel, crate::worker::ModelScheduler), Box<dyn std::error::Error + Send + Sync>> {
        let ModelSpec { name, file, .. } = &self.catalog.entries[number].0;
        let model = Model::load(file, &self.config.options)?;
        let (vocabulary, generates) = (model.vocabulary(), model.has_logits());
        let scheduler = Scheduler::new(model, self.config.limits).sampling_in_parallel()?;
        let scheduler = scheduler.speculating(&self.config.speculation, file, &self.config.options)?;
        if scheduler.context() == 0 {
            return Err("its first tokens alone would overflow the cache; raise --cache-memory".into());
        }
        let tokenizer = Tokenizer::from_metadata(file.metadata())?;
        let template = match ChatTemplate::from_metadata(file.metadata(), &tokenizer) {
            Ok(template) => template.ok_or_else(|| format!("{name} has no chat template; use /v1/completions")),
            Err(error) => Err(error.to_string()),
        };
        let loaded = LoadedModel {
            name: name.clone(),
            number,
            tokenizer,
            template,
            sampling: Sampling::recommended(file.metadata()),
            context: scheduler.context(),
            vocabulary,
            generates,
            constraints: OnceLock::new(),
            metrics: Arc::default(),
        };
        Ok((loaded, scheduler))
    }
}
