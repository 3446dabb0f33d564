//! What a command and its trial's process say to each other: a line of JSON for each request and each answer.

use std::fmt::Display;

use serde::{Deserialize, Serialize};

/// Starts an answer's line. A driver may print lines of its own.
pub(super) const ANSWER_PREFIX: &str = "packwise-trial ";

/// Each comment gives the answer, which comes as a `Result` with a [`Failure`].
#[derive(Serialize, Deserialize)]
pub(super) enum Request {
    /// `Option<Adapter>`
    Adapter,
    /// The names of the variants that the adapter can run.
    Open(Setup),
    /// [`Baseline`]
    RunOnCpu,
    /// The [`Times`] of a tuning.
    Time(String),
    /// The [`Accuracy`] of a tuning.
    Check(String),
}

/// The options that the model will be loaded with.
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub threads: Option<usize>,
    pub exact: bool,
    pub kv_type: Option<String>,
    /// The tensors that a LoRA adapter adds to, with its ranks.
    pub lora: Vec<(String, usize)>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Adapter {
    pub name: String,
    pub driver: String,
    pub is_software: bool,
}

/// In seconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Times {
    pub prefill: f64,
    pub decode: f64,
}

/// The CPU's own results.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Baseline {
    pub error: f32,
    pub times: Times,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(super) struct Accuracy {
    pub error: f32,
    pub is_right: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Failure {
    pub cause: String,
    /// Whether it is the driver's fault, and so worth remembering. A want of memory, for one, may pass.
    pub is_lasting: bool,
}

impl Failure {
    pub fn lasting(cause: impl Display) -> Self {
        Self { cause: cause.to_string(), is_lasting: true }
    }

    pub fn passing(cause: impl Display) -> Self {
        Self { cause: cause.to_string(), is_lasting: false }
    }
}
