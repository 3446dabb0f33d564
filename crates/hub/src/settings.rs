//! The environment variables, with the meanings that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use crate::{Error, Result};

pub(crate) struct Settings {
    pub(crate) endpoint: String,
    pub(crate) offline: bool,
    pub(crate) progress: bool,
    /// How long a connection may stay silent.
    pub(crate) timeout: Duration,
    home: Option<PathBuf>,
}

impl Settings {
    pub(crate) fn from_env() -> Self {
        let user_cache = || path("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
        let seconds = text("HF_HUB_DOWNLOAD_TIMEOUT").and_then(|seconds| seconds.parse::<u32>().ok());
        Self {
            endpoint: text("HF_ENDPOINT").as_deref().unwrap_or("https://huggingface.co").trim_end_matches('/').into(),
            offline: flag("HF_HUB_OFFLINE") || flag("TRANSFORMERS_OFFLINE"),
            progress: !flag("HF_HUB_DISABLE_PROGRESS_BARS"),
            timeout: Duration::from_secs(seconds.unwrap_or(10).max(1).into()),
            home: path("HF_HOME").or_else(|| Some(user_cache()?.join("huggingface"))),
        }
    }

    fn in_home(&self, name: &str) -> Result<PathBuf> {
        let unset = Error::Setting { name: "HF_HOME", problem: "it is unset, and there is no home folder" };
        self.home.as_ref().map(|home| home.join(name)).ok_or(unset)
    }

    /// The folder of downloads.
    pub(crate) fn cache(&self) -> Result<PathBuf> {
        path("HF_HUB_CACHE").or_else(|| path("HUGGINGFACE_HUB_CACHE")).map_or_else(|| self.in_home("hub"), Ok)
    }

    /// The folder that the Hub's cache sets aside for files that other programs make.
    pub(crate) fn assets(&self) -> Result<PathBuf> {
        path("HF_ASSETS_CACHE").map_or_else(|| self.in_home("assets"), Ok)
    }

    pub(crate) fn token(&self) -> Result<Option<String>> {
        if flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            return Ok(None);
        }
        let saved = || fs::read(path("HF_TOKEN_PATH").or_else(|| self.in_home("token").ok())?).ok();
        let token = text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN"));
        let token = token.or_else(|| Some(String::from_utf8_lossy(&saved()?).into_owned())).unwrap_or_default();
        let token = token.trim_start_matches('\u{feff}').trim();
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            let problem = "it must be one word of ASCII, and a token file must be saved as UTF-8";
            return Err(Error::Setting { name: "HF_TOKEN or the saved token", problem });
        }
        Ok((!token.is_empty()).then(|| token.to_owned()))
    }
}

fn text(name: &str) -> Option<String> {
    env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn flag(name: &str) -> bool {
    text(name).is_some_and(|value| ["1", "on", "yes", "true"].contains(&value.to_ascii_lowercase().as_str()))
}

fn path(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    match (path.strip_prefix("~"), env::home_dir()) {
        (Ok(rest), Some(home)) => Some(home.join(rest)),
        _ => Some(path),
    }
}
