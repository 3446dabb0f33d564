//! Why a model could not be found or fetched.

use std::io;
use std::path::{Path, PathBuf};

#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    #[error(
        "no such file or folder: {0} (a model is a GGUF file, a folder, owner/repo, owner/repo:Q4_K_M or \
         owner/repo:file.gguf)"
    )]
    NoSuchPath(String),
    #[error("{0} is a URL; name the model as owner/repo or owner/repo:file.gguf, or download the file first")]
    Url(String),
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
    #[error("{url} answered HTTP {status}")]
    Status { url: String, status: u16 },
    #[error("{url} did not answer as the Hub does ({problem}); check HF_ENDPOINT and any proxy")]
    Protocol { url: String, problem: &'static str },
    #[error("the download of {file} stopped at byte {have} of {size} ({cause}); run the command again to resume")]
    Interrupted { file: String, have: u64, size: u64, cause: String },
    #[error("{file} arrived damaged, and was discarded: its hash is {found}, not {expected}; try again")]
    Hash { file: String, expected: String, found: String },
    #[error("{name} is not usable: {problem}")]
    Setting { name: &'static str, problem: &'static str },
    #[error("cannot {action} {}: {cause}", path.display())]
    Io { action: &'static str, path: PathBuf, cause: io::Error },
    #[error(transparent)]
    Write(#[from] packwise_gguf::Error),
}

impl Error {
    pub(crate) fn io(action: &'static str, path: &Path) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { action, path: path.to_owned(), cause }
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
        self.is_transient() || matches!(self, Self::Denied { .. } | Self::NoSuchRepo { .. } | Self::Protocol { .. })
    }
}
