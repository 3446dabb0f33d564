//! Turns model names into local files.
//!
//! A name is a file, a folder, `owner/repo`, `owner/repo:Q4_K_M` or `owner/repo:file.gguf`. Downloads go into the
//! cache that Python's `huggingface_hub` uses, in its layout and under its locks, so neither fetches a file twice.

#![forbid(unsafe_code)]

mod cache;
mod choice;
mod client;
mod conversion_cache;
mod download;
mod error;
mod listing;
mod name;
mod settings;

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use cache::RepoCache;
use choice::{Choice, choose};
use client::Client;
pub use conversion_cache::{CachedConversion, model_name};
pub use error::Error;
use name::{Name, Repo};
use settings::Settings;

type Result<T> = std::result::Result<T, Error>;

/// A model on the local disk.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Located {
    /// A GGUF file, or one shard of it.
    Gguf(PathBuf),
    /// A folder with `config.json` and safetensors weights.
    Checkpoint(PathBuf),
}

type ConfigCheck = fn(&Path) -> std::result::Result<(), String>;

/// Finds models, and downloads them if need be. Progress goes to stderr.
pub struct Hub {
    settings: Settings,
    refresh: bool,
    check_config: ConfigCheck,
}

impl Hub {
    /// Reads the `HF_*` variables.
    pub fn from_env() -> Self {
        Self { settings: Settings::from_env(), refresh: false, check_config: |_| Ok(()) }
    }

    /// Asks the Hub for a newer version even when the cache has the model.
    pub fn refresh(self) -> Self {
        Self { refresh: true, ..self }
    }

    /// Calls `check` on a checkpoint's folder once its `config.json` has arrived, so that it can refuse the model
    /// before the weights are downloaded.
    pub fn check_config(self, check: ConfigCheck) -> Self {
        Self { check_config: check, ..self }
    }

    pub fn locate(&self, model: &str) -> Result<Located> {
        match Name::parse(model)? {
            Name::File(path) => Ok(Located::Gguf(path)),
            Name::Folder(folder, selector) => {
                Ok(choose(&folder.display().to_string(), &listing::walk(&folder)?, selector)?.under(&folder))
            }
            Name::Repo(repo, selector) => self.locate_in_repo(repo, selector),
        }
    }

    /// The cache entry for the GGUF file that `recipe` makes from the checkpoint in `folder`.
    pub fn cached_conversion(&self, folder: &Path, recipe: &str) -> Result<CachedConversion> {
        CachedConversion::new(&self.settings.assets()?, folder, recipe)
    }

    /// A folder in the cache for large files that are needed only for a while.
    pub fn scratch_folder(&self) -> Result<PathBuf> {
        let folder = self.settings.assets()?.join("packwise/scratch");
        std::fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        Ok(folder)
    }

    fn locate_in_repo(&self, repo: Repo, selector: Option<&str>) -> Result<Located> {
        let cache = RepoCache::new(&self.settings.cache()?, repo);
        if (self.settings.offline || !self.refresh)
            && let Some(located) = cache.current(selector)
        {
            return Ok(located);
        }
        let error = match self.settings.offline {
            true => Error::Offline { model: repo.with(selector) },
            false => match self.fetch(&cache, repo, selector) {
                Err(error) if !self.refresh && error.allows_cached_fallback() => error,
                outcome => return outcome,
            },
        };
        let located = cache.find_downloaded(selector).ok_or(error)?;
        let (Located::Gguf(path) | Located::Checkpoint(path)) = &located;
        note(format_args!("without the Hub, using what the cache has of {repo}: {}", path.display()));
        Ok(located)
    }

    fn fetch(&self, cache: &RepoCache, repo: Repo, selector: Option<&str>) -> Result<Located> {
        let client = Client::new(&self.settings, repo)?;
        let listing = client.list()?;
        let choice = choose(&repo.to_string(), &listing.paths(), selector)?;
        let snapshot = cache.snapshot(&listing.commit);
        for path in choice.files() {
            download::fetch(&client, cache, &listing, path, self.settings.progress)?;
            if matches!(choice, Choice::Checkpoint(_)) && path == choice::CONFIG {
                (self.check_config)(&snapshot).map_err(|reason| Error::Refused { repo: repo.to_string(), reason })?;
            }
        }
        // Last, so that an interrupted update leaves the earlier version in use.
        cache.make_current(&listing)?;
        Ok(choice.under(&snapshot))
    }
}

/// Writes a line to stderr. A closed stderr is not an error.
fn note(line: std::fmt::Arguments) {
    let _ = writeln!(io::stderr(), "{line}");
}
