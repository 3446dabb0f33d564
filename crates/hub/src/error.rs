//! Why a model could not be found or fetched.

use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use crate::retry::MAX_WAIT;

const RATE_LIMIT_ADVICE: &str = " (too many requests); try again later, or set HF_TOKEN for a higher limit";

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "no such file or folder: {0} (a model is a GGUF file, a folder, a name from `packwise list`, or on Hugging Face \
         a URL, owner/repo, owner/repo:Q4_K_M, owner/repo:file.gguf or owner/repo@branch)"
    )]
    NoSuchPath(String),
    #[error(
        "{0} is not the URL of a model on Hugging Face; download it first, and name the file or its name in Ollama"
    )]
    Url(String),
    #[error("{cause}\nDid you mean:{}", indented(choices))]
    NearMiss { cause: Box<Error>, choices: Vec<String> },
    #[error("{name} could be any of these; give the full name:{}", indented(choices))]
    Ambiguous { name: String, choices: Vec<String> },
    #[error("{place} is a checkpoint, and cannot be converted to {tag}: {reason}")]
    NoSuchType { place: String, tag: String, reason: String },
    #[error(
        "{0} is a conversion whose checkpoint is unknown, so it may be outdated; name the checkpoint's folder or \
         repository, or the file that `packwise list --json` shows"
    )]
    OnlyConversion(String),
    #[error("Ollama's {name} {problem}")]
    Ollama { name: String, problem: String },
    #[error("{0} is not in the cache; `packwise list` shows what is")]
    NotPulled(String),
    #[error("{0} is in Ollama's store, which packwise only reads; remove it with `ollama rm`")]
    InOllama(String),
    #[error(
        "packwise deletes only its downloads and conversions, by the names that `packwise list` shows, and {} is not one",
        .0.display()
    )]
    OwnFile(PathBuf),
    #[error("{0:?} is not the name of a branch, tag or commit; write owner/repo@branch or owner/repo@branch:Q4_K_M")]
    BadRevision(String),
    #[error("{repo} {problem}; choose one of:{}", choices.iter().map(|c| format!("\n  {repo}@{c}")).collect::<String>())]
    ChooseRevision { repo: String, problem: String, choices: Vec<String> },
    #[error(
        "{repo} has {file} only as parts that were cut into raw bytes; download and join them, and open the result:\n  \
         {download}\n  {join}"
    )]
    Parts { repo: String, file: String, download: String, join: String },
    #[error("{place} holds no model: {reason}")]
    NoModel { place: String, reason: &'static str },
    #[error("{place} {problem}; choose one of:{}", choices.iter().map(|c| format!("\n  {place}:{c}")).collect::<String>())]
    Choose { place: String, problem: String, choices: Vec<String> },
    #[error("{place} lacks the shard {name}")]
    MissingShard { place: String, name: String },
    #[error("{repo}: {reason}")]
    Refused { repo: String, reason: String },
    #[error("{model} is not in the cache, and offline mode is on; unset HF_HUB_OFFLINE to download it")]
    Offline { model: String },
    #[error("{repo} is neither a local path nor a repository at {endpoint}; if it is private, set HF_TOKEN")]
    NoSuchRepo { repo: String, endpoint: String },
    #[error("{endpoint} has no revision {revision} of {repo}; check both names, and if it is private, set HF_TOKEN")]
    NoSuchRevision { repo: String, revision: String, endpoint: String },
    #[error(
        "{endpoint} refuses access to {repo} (HTTP {status}): it is gated or private, or does not exist. {}",
        if *with_token {
            "Check that HF_TOKEN or the saved token is valid, and that its account has accepted the model's terms"
        } else {
            "Check the name, or accept the model's terms and set HF_TOKEN"
        }
    )]
    Denied { repo: String, endpoint: String, status: u16, with_token: bool },
    #[error("cannot reach {url}: {cause}; check the network, HF_ENDPOINT and any proxy")]
    Unreachable { url: String, cause: String },
    #[error("{url} answered HTTP {status}{}", if *status == 429 { RATE_LIMIT_ADVICE } else { "" })]
    Status { url: String, status: u16, retry_after: Option<Duration> },
    #[error(
        "{cause}. It asks for a wait of {seconds} s, and packwise waits at most {} s in all",
        MAX_WAIT.as_secs()
    )]
    LongWait { cause: Box<Error>, seconds: u64 },
    #[error("{url} did not answer as the Hub does ({problem}); check HF_ENDPOINT and any proxy")]
    Protocol { url: String, problem: &'static str },
    #[error("the download of {file} stopped at byte {have} of {size} ({cause}); run the command again to resume")]
    Interrupted { file: String, have: u64, size: u64, cause: String },
    #[error("{file} arrived damaged, and was discarded: its hash is {found}, not {expected}; try again")]
    Hash { file: String, expected: String, found: String },
    #[error("{name} is not usable: {problem}")]
    Setting { name: &'static str, problem: &'static str },
    #[error(
        "cannot lock {}: {cause}; put the cache on a file system with working locks, by setting HF_HOME",
        path.display()
    )]
    Lock { path: PathBuf, cause: io::Error },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Write(#[from] packwise_gguf::Error),
}

fn indented(lines: &[String]) -> String {
    lines.iter().map(|line| format!("\n  {line}")).collect()
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
    }

    /// Whether a slip in the model's name would give this error.
    pub(crate) fn is_unknown_name(&self) -> bool {
        matches!(
            self,
            Self::NoSuchPath(_)
                | Self::NotPulled(_)
                | Self::NoSuchRepo { .. }
                | Self::Denied { .. }
                | Self::Offline { .. }
        )
    }

    /// Whether the same request may well succeed a moment later.
    pub(crate) fn is_transient(&self) -> bool {
        matches!(
            self,
            Self::Unreachable { .. } | Self::Interrupted { .. } | Self::Status { status: 408 | 429 | 500.., .. }
        )
    }

    /// Whether the Hub gave no usable answer about the model, so that a cached copy should be used.
    pub(crate) fn allows_cached_fallback(&self) -> bool {
        self.is_transient()
            || matches!(
                self,
                Self::LongWait { .. }
                    | Self::Denied { .. }
                    | Self::NoSuchRepo { .. }
                    | Self::NoSuchRevision { .. }
                    | Self::Protocol { .. }
            )
    }
}
