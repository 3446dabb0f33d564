//! Requests to the Hub about one repository.
//!
//! Redirects are followed here and not by the HTTP library, so that one rule decides where the token goes: to the
//! endpoint's own scheme, host and port, and nowhere else.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::Value;
use ureq::http::{Response, Uri};
use ureq::tls::{RootCerts, TlsConfig};
use ureq::{Agent, Body};

use crate::listing::{Listing, is_commit};
use crate::name::{MAIN, Repo, is_revision};
use crate::retry::{Backoff, requested_wait};
use crate::settings::Settings;
use crate::{Error, Result};

const MAX_REDIRECTS: usize = 10;
const MAX_PAGES: usize = 1000;
const MAX_JSON_BYTES: u64 = 32 << 20;

pub(crate) struct Client<'a> {
    agent: Agent,
    endpoint: &'a str,
    token: Option<String>,
    /// Set once the Hub has refused the token and then answered without it.
    token_is_stale: Cell<bool>,
    pub(crate) repo: Repo<'a>,
}

impl<'a> Client<'a> {
    pub(crate) fn new(settings: &'a Settings, repo: Repo<'a>) -> Result<Self> {
        if origin(&settings.endpoint).is_none() {
            return Err(Error::Setting { name: "HF_ENDPOINT", problem: "it must be an http:// or https:// URL" });
        }
        let timeout = Some(settings.timeout);
        let config = Agent::config_builder()
            .tls_config(TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).build())
            .user_agent(concat!("packwise/", env!("CARGO_PKG_VERSION")))
            .accept_encoding("identity")
            .http_status_as_error(false)
            .max_redirects(0)
            .proxy(settings.proxy()?)
            .timeout_resolve(timeout)
            .timeout_connect(timeout)
            .timeout_per_read(timeout);
        Ok(Self {
            agent: config.build().into(),
            endpoint: &settings.endpoint,
            token: settings.token()?,
            token_is_stale: Cell::new(false),
            repo,
        })
    }

    /// The files of the revision. Without `retry`, the first failure is final.
    pub(crate) fn list(&self, retry: bool) -> Result<Listing> {
        let (api, revision) = (self.api(), self.repo.revision);
        let info = match self.json(&format!("{api}/revision/{}", escape(revision).replace('/', "%2F")), retry) {
            Err(Error::Status { status: 404, .. }) => {
                let (repo, endpoint) = (self.repo.id.into(), self.endpoint.into());
                let problem = format!("has no branch, tag or commit {revision}");
                return Err(self.other_revisions(&["branches", "tags"], problem).unwrap_or(match revision {
                    MAIN => Error::NoSuchRepo { repo, endpoint },
                    _ => Error::NoSuchRevision { repo, revision: revision.into(), endpoint },
                }));
            }
            outcome => outcome?.0,
        };
        let is_wanted = |commit: &&str| is_commit(commit) && (!is_commit(revision) || *commit == revision);
        let commit = info["sha"].as_str().filter(is_wanted);
        let commit = commit.ok_or_else(|| protocol(&api, "it names no commit, or the wrong one"))?;
        let mut listing = Listing { commit: commit.to_owned(), files: BTreeMap::new() };
        let mut url = format!("{api}/tree/{commit}?recursive=true&expand=false");
        for _ in 0..MAX_PAGES {
            let (page, next) = self.json(&url, retry)?;
            listing.add_page(&page).ok_or_else(|| protocol(&url, "it is not a list of files"))?;
            let Some(next) = next else { return Ok(listing) };
            url = join(&url, &next);
        }
        Err(protocol(&api, "its list of files has no end"))
    }

    /// An error that offers the repository's other refs of these kinds, if it has any and the Hub lists them.
    pub(crate) fn other_revisions(&self, kinds: &[&str], problem: String) -> Option<Error> {
        let (refs, _) = self.json_once(&format!("{}/refs", self.api())).ok()?;
        let names =
            kinds.iter().filter_map(|kind| refs[kind].as_array()).flatten().filter_map(|item| item["name"].as_str());
        let mut choices: Vec<String> =
            names.filter(|name| is_revision(name) && *name != self.repo.revision).map(str::to_owned).collect();
        choices.sort();
        (!choices.is_empty()).then(|| Error::ChooseRevision { repo: self.repo.id.into(), problem, choices })
    }

    fn api(&self) -> String {
        format!("{}/api/models/{}", self.endpoint, self.repo.id)
    }

    /// A file from byte `start` on. The server may send the whole file instead, with status 200.
    pub(crate) fn file(&self, commit: &str, path: &str, start: u64) -> Result<Response<Body>> {
        self.get(&format!("{}/{}/resolve/{commit}/{}", self.endpoint, self.repo.id, escape(path)), start)
    }

    pub(crate) fn denied(&self, status: u16) -> Error {
        let (repo, endpoint) = (self.repo.to_string(), self.endpoint.into());
        Error::Denied { repo, endpoint, status, with_token: self.token.is_some() }
    }

    /// The document, and the address of its next page.
    fn json(&self, url: &str, retry: bool) -> Result<(Value, Option<String>)> {
        let mut backoff = Backoff::default();
        loop {
            match self.json_once(url) {
                Err(error) if retry => backoff.wait(error)?,
                outcome => return outcome,
            }
        }
    }

    fn json_once(&self, url: &str) -> Result<(Value, Option<String>)> {
        let mut response = self.get(url, 0)?;
        let next = header(&response, "link").and_then(next_page);
        let bytes = response.body_mut().with_config().limit(MAX_JSON_BYTES).read_to_vec();
        let bytes = bytes.map_err(|cause| unreachable(url, cause))?;
        Ok((serde_json::from_slice(&bytes).map_err(|_| protocol(url, "it is not JSON"))?, next))
    }

    /// The Hub refuses an expired or revoked token even for a public repository, so that is then tried without it.
    fn get(&self, url: &str, start: u64) -> Result<Response<Body>> {
        let token = self.token.as_deref().filter(|_| !self.token_is_stale.get());
        match self.follow(url, start, token) {
            Err(Error::Denied { status: 401, .. }) if token.is_some() => self.follow(url, start, None).inspect(|_| {
                self.token_is_stale.set(true);
                tracing::info!("{} refuses HF_TOKEN or the saved token; going on without it", self.endpoint);
            }),
            outcome => outcome,
        }
    }

    fn follow(&self, first: &str, start: u64, token: Option<&str>) -> Result<Response<Body>> {
        let mut url = first.to_owned();
        for _ in 0..=MAX_REDIRECTS {
            let at_endpoint = origin(&url) == origin(self.endpoint);
            if self.endpoint.starts_with("https:") && !url.starts_with("https:") {
                return Err(protocol(first, "it leads from HTTPS to plain HTTP"));
            }
            let mut request = self.agent.get(&url);
            if let Some(token) = token.filter(|_| at_endpoint) {
                request = request.header("authorization", format!("Bearer {token}"));
            }
            if start > 0 {
                request = request.header("range", format!("bytes={start}-"));
            }
            let response = request.call().map_err(|cause| unreachable(&url, cause))?;
            match (response.status().as_u16(), header(&response, "location")) {
                (200 | 206, _) => return Ok(response),
                (301..=303 | 307 | 308, Some(location)) => url = join(&url, location),
                (status @ (401 | 403), _) if at_endpoint => return Err(self.denied(status)),
                (status, _) => {
                    let retry_after =
                        requested_wait(status, header(&response, "ratelimit"), header(&response, "retry-after"));
                    return Err(Error::Status { url: without_query(&url), status, retry_after });
                }
            }
        }
        Err(protocol(first, "it redirects without end"))
    }
}

pub(crate) fn header<'a>(response: &'a Response<Body>, name: &str) -> Option<&'a str> {
    response.headers().get(name)?.to_str().ok()
}

/// A URL for messages. The query of a download link holds its signature.
fn without_query(url: &str) -> String {
    url.split('?').next().unwrap_or(url).to_owned()
}

fn protocol(url: &str, problem: &'static str) -> Error {
    Error::Protocol { url: without_query(url), problem }
}

fn unreachable(url: &str, cause: ureq::Error) -> Error {
    Error::Unreachable { url: without_query(url), cause: cause.to_string() }
}

/// The scheme, host and port of an HTTP URL.
fn origin(url: &str) -> Option<String> {
    let uri: Uri = url.parse().ok()?;
    let default_port = match uri.scheme_str()? {
        "http" => 80,
        "https" => 443,
        _ => return None,
    };
    Some(format!("{}://{}:{}", uri.scheme()?, uri.host()?.to_ascii_lowercase(), uri.port_u16().unwrap_or(default_port)))
}

/// Where `reference`, found at `base`, leads.
fn join(base: &str, reference: &str) -> String {
    let base = without_query(base);
    if origin(reference).is_some() {
        reference.to_owned()
    } else if reference.starts_with("//") {
        format!("{}:{reference}", base.split(':').next().unwrap_or_default())
    } else if reference.starts_with('/') {
        format!("{}{reference}", origin(&base).unwrap_or_default())
    } else {
        format!("{}/{reference}", base.rsplit_once('/').map_or("", |(folder, _)| folder))
    }
}

/// The target marked `rel="next"` in a `Link` header.
fn next_page(links: &str) -> Option<String> {
    let mut links = links.split('<').filter_map(|link| link.split_once('>'));
    links.find(|(_, info)| info.replace('"', "").contains("rel=next")).map(|(target, _)| target.to_owned())
}

fn escape(path: &str) -> String {
    path.bytes().fold(String::new(), |mut url, byte| {
        if byte.is_ascii_alphanumeric() || b"/-._~".contains(&byte) {
            url.push(byte.into());
        } else {
            let _ = write!(url, "%{byte:02X}");
        }
        url
    })
}
