//! The environment variables, with the meanings that `huggingface_hub` gives them.

use std::path::PathBuf;
use std::time::Duration;
use std::{env, fs};

use packwise_files::decode_text;
use ureq::{Proxy, ProxyProtocol};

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
        let problem = "it must be one word of ASCII";
        let unusable = || Error::Setting { name: "HF_TOKEN or the saved token", problem };
        let saved = || fs::read(path("HF_TOKEN_PATH").or_else(|| self.in_home("token").ok())?).ok();
        let token = match text("HF_TOKEN").or_else(|| text("HUGGING_FACE_HUB_TOKEN")) {
            Some(token) => token,
            None => decode_text(&saved().unwrap_or_default()).map_err(|_| unusable())?,
        };
        let token = token.trim_start_matches('\u{feff}').trim();
        if !token.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err(unusable());
        }
        Ok((!token.is_empty()).then(|| token.to_owned()))
    }

    /// ureq's own choice would put `ALL_PROXY` first, and would connect directly if it could not parse the value.
    pub(crate) fn proxy(&self) -> Result<Option<Proxy>> {
        let names = match self.endpoint.starts_with("https:") {
            true => ["HTTPS_PROXY", "ALL_PROXY", "HTTP_PROXY"],
            false => ["HTTP_PROXY", "ALL_PROXY", "HTTPS_PROXY"],
        };
        let in_either_case = |name: &str| text(&name.to_ascii_lowercase()).or_else(|| text(name));
        let Some((name, url)) = names.into_iter().find_map(|name| Some((name, in_either_case(name)?))) else {
            return Ok(None);
        };
        let problem =
            "it must be a URL that begins with http://, https://, socks5://, socks5h://, socks4:// or socks4a://";
        let unusable = |_| Error::Setting { name, problem };
        let given = Proxy::new(&url).map_err(unusable)?;
        // As in huggingface_hub, a SOCKS5 proxy resolves names: a network that needs one may have no usable DNS.
        let resolves_here = given.protocol() == ProxyProtocol::Socks4;
        let mut proxy =
            Proxy::builder(given.protocol()).host(given.host()).port(given.port()).resolve_target(resolves_here);
        if let Some(user) = given.username() {
            proxy = proxy.username(user);
        }
        if let Some(password) = given.password() {
            proxy = proxy.password(password);
        }
        let direct = in_either_case("NO_PROXY").unwrap_or_default();
        direct.split(',').fold(proxy, |proxy, host| proxy.no_proxy(host.trim())).build().map(Some).map_err(unusable)
    }
}

/// Where Ollama may keep its models. Its Linux service runs as a user of its own.
pub(crate) fn ollama_stores() -> Vec<PathBuf> {
    let homes = env::home_dir().into_iter().chain(cfg!(target_os = "linux").then(|| "/usr/share/ollama".into()));
    path("OLLAMA_MODELS").map_or_else(|| homes.map(|home| home.join(".ollama/models")).collect(), |store| vec![store])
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
