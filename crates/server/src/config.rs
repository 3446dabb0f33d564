//! What to serve, and how.

use packwise_engine::{Limits, Options, Speculation};
use packwise_gguf::Gguf;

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

#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Config {
    pub options: Options,
    /// For each model.
    pub limits: Limits,
    pub speculation: Speculation,
    /// Sequences that may wait beyond one full batch. More are refused with 429.
    pub queue: usize,
    /// The largest request body, in bytes.
    pub body_limit: usize,
    pub api_key: Option<String>,
    /// Origins whose pages may call the server. `*` allows all.
    pub origins: Vec<String>,
}

impl Default for Config {
    fn default() -> Self {
        let (options, limits, speculation) = Default::default();
        Self { options, limits, speculation, queue: 128, body_limit: 16 << 20, api_key: None, origins: Vec::new() }
    }
}

impl Config {
    /// How many sequences may be running or waiting, over all models. Each takes one slot.
    pub(crate) fn slots(&self) -> usize {
        self.limits.batch + self.queue
    }
}
