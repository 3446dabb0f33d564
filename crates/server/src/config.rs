//! What to serve, and how.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use packwise_engine::{DiskCache, Limits, Options, Speculation};
use packwise_gguf::Gguf;

use crate::error::ApiError;
use crate::vision::VisionLoader;

const DEFAULT_BODY_LIMIT: usize = 16 << 20;

/// A model to serve.
#[non_exhaustive]
pub struct ModelSpec {
    /// What `/v1/models` lists.
    pub name: String,
    /// Another name that requests may use.
    pub alias: String,
    pub file: Gguf,
    /// Without one, the model cannot see images.
    pub vision: Option<Arc<VisionLoader>>,
}

impl ModelSpec {
    pub fn new(name: impl Into<String>, alias: impl Into<String>, file: Gguf) -> Self {
        Self { name: name.into(), alias: alias.into(), file, vision: None }
    }
}

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub options: Options,
    /// For each model.
    pub limits: Limits,
    pub speculation: Speculation,
    /// For [`Speculation::Mtp`]: by a model's name, the file that holds its MTP block, if its own does not.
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
            limits,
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
