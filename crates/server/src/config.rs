//! What to serve, and how.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use packwise_arch::Adapter;
use packwise_engine::{DiskCache, Limits, Options, Sampling, Speculation};
use packwise_gguf::{Gguf, Metadata};
use packwise_text::{ChatTemplate, Tokenizer};

use crate::error::ApiError;
use crate::library::Library;
use crate::vision::{ProjectorOpener, VisionLoader};

const DEFAULT_BODY_LIMIT: usize = 16 << 20;

/// A model to serve.
#[non_exhaustive]
pub struct ModelSpec {
    /// What `/v1/models` lists.
    pub name: String,
    /// Another name that requests may use.
    pub alias: String,
    pub more_aliases: Vec<String>,
    pub file: Gguf,
    /// Without one, the model cannot see images.
    pub vision: Option<Arc<VisionLoader>>,
    /// The file that `vision` loads. Without this, its memory is not counted.
    pub projector: Option<Arc<ProjectorOpener>>,
    /// For [`Speculation::Mtp`]: the file that holds its MTP block, if its own does not.
    pub mtp_file: Option<Gguf>,
    pub settings: ModelSettings,
}

impl ModelSpec {
    pub fn new(name: impl Into<String>, alias: impl Into<String>, file: Gguf) -> Self {
        let (more_aliases, vision, projector, mtp_file, settings) = Default::default();
        Self { name: name.into(), alias: alias.into(), more_aliases, file, vision, projector, mtp_file, settings }
    }
}

/// What one model uses in place of [`Config::options`] and of what its file says. A request's own values come first.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelSettings {
    pub context: Option<usize>,
    pub adapter: Option<Adapter>,
    /// The Jinja source of a chat template.
    pub template: Option<String>,
    /// For a conversation that has no system message.
    pub system: Option<String>,
    pub sampling: Option<Sampling>,
    pub stop: Vec<String>,
    pub max_tokens: Option<usize>,
}

impl ModelSettings {
    /// The chat template that the model in `file` is served with.
    pub fn chat_template(
        &self,
        file: &Gguf,
        tokenizer: &Tokenizer,
    ) -> Result<Option<ChatTemplate>, packwise_text::Error> {
        let Some(source) = &self.template else { return ChatTemplate::from_metadata(file.metadata(), tokenizer) };
        let mut metadata = Metadata::new();
        metadata.set("tokenizer.chat_template", source.as_str());
        ChatTemplate::from_metadata(&metadata, tokenizer)
    }
}

/// Decides where each model runs, as it is loaded.
pub trait DeviceChooser: std::fmt::Debug + Send + Sync {
    /// Completes the options, and returns the reason if there was a choice to make.
    fn choose(&self, file: &Gguf, options: &mut Options) -> packwise_engine::Result<Option<String>>;
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub options: Options,
    pub device_chooser: Option<Arc<dyn DeviceChooser>>,
    /// For each model.
    pub limits: Limits,
    /// The most bytes for the weights and KV caches of all models together.
    pub memory: Option<usize>,
    /// How long a model stays loaded without a request. `None` is for ever.
    pub idle_unload: Option<Duration>,
    /// Where to find the models to serve, in place of a fixed list.
    pub library: Option<Arc<dyn Library>>,
    pub speculation: Speculation,
    /// By a model's name, its [`ModelSpec::mtp_file`].
    pub mtp_files: BTreeMap<String, Gguf>,
    /// Whether a text that is too long to embed or rerank is cut, if its request does not say.
    pub truncates: bool,
    /// Sequences that may wait beyond one full batch. More are refused with 429.
    pub queue: usize,
    /// The largest request body, in bytes.
    pub body_limit: usize,
    pub api_key: Option<String>,
    /// Origins whose pages may call the server. `*` allows all.
    pub origins: Vec<String>,
    /// Names other than `localhost` by which a server on loopback, without a key, may be called. `*` allows all.
    pub hosts: Vec<String>,
    /// How long a client may be idle, stall in sending a request, or leave a response unread.
    pub timeout: Duration,
    /// Where all models keep their prompts across restarts.
    pub disk_cache: Option<DiskCache>,
    /// Whether to log a line for each request.
    pub logs_requests: bool,
}

impl Default for Config {
    fn default() -> Self {
        let (options, limits, speculation) = Default::default();
        Self {
            options,
            device_chooser: None,
            limits,
            memory: None,
            idle_unload: None,
            library: None,
            speculation,
            mtp_files: BTreeMap::new(),
            truncates: false,
            queue: 128,
            body_limit: DEFAULT_BODY_LIMIT,
            api_key: None,
            origins: Vec::new(),
            hosts: Vec::new(),
            timeout: Duration::from_secs(60),
            disk_cache: None,
            logs_requests: true,
        }
    }
}

impl Config {
    /// How many sequences may be running or waiting, over all models. Each takes one slot.
    pub(crate) fn slots(&self) -> usize {
        self.limits.batch + self.queue
    }

    /// Refuses a request that would not fit even an empty server.
    pub(crate) fn check_sequences(&self, sequences: usize) -> Result<(), ApiError> {
        let slots = self.slots();
        if sequences > slots { Err(ApiError::TooManySequences { sequences, slots }) } else { Ok(()) }
    }

    /// The most memory that one body's JSON may take once it is parsed, without its strings.
    pub(crate) fn json_memory(&self) -> usize {
        self.body_limit.max(DEFAULT_BODY_LIMIT).saturating_mul(3)
    }

    /// The memory for all the requests that are being received and parsed.
    pub(crate) fn request_memory(&self) -> usize {
        self.json_memory().saturating_mul(4)
    }
}
