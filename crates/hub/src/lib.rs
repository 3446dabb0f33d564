//! Turns model names into local files.
//!
//! A name is a file, a folder, `owner/repo`, `owner/repo:Q4_K_M` or `owner/repo:file.gguf`, with an optional
//! `@revision` before the colon; or a URL on the Hub, the short name of a cached model, or a name in Ollama's store.
//!
//! Downloads go into the cache that Python's `huggingface_hub` uses, in its layout and
//! under its locks, so neither fetches a file twice.

#![forbid(unsafe_code)]

mod cache;
mod cached_repo;
mod choice;
mod client;
mod conversion_cache;
mod download;
mod error;
mod inventory;
mod listing;
mod lock;
mod name;
mod near_miss;
mod ollama;
mod projector;
mod removal;
mod resolve;
mod retry;
mod settings;
mod shared_blob;
mod url;

use std::path::{Path, PathBuf};

use cache::RepoCache;
use choice::{Choice, choose_or_convert, mtp_file};
use client::Client;
use conversion_cache::DEFAULT_TYPE;
pub use conversion_cache::{CachedConversion, model_name, relevant_files};
use download::StartCheck;
pub use error::Error;
pub use inventory::{Origin, Part, Pulled};
pub use lock::Lock;
use name::{MAIN, Name, Repo};
pub use near_miss::looks_like_path;
pub use ollama::OllamaModel;
use packwise_gguf::{Gguf, MappedFile, PartName};
pub use projector::projector_file;
pub use removal::Removal;
use resolve::Target;
pub use resolve::{Resolved, file_stem};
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

impl Located {
    pub fn path(&self) -> &Path {
        let (Self::Gguf(path) | Self::Checkpoint(path)) = self;
        path
    }
}

type ConfigCheck = fn(&Path) -> std::result::Result<(), String>;
type HeaderCheck = Box<dyn Fn(&Gguf) -> std::result::Result<(), String>>;
/// Gives the usual spelling of a type that a checkpoint can be converted to, or says why there is no such type.
type TypeParser = fn(&str) -> std::result::Result<String, String>;

struct Converter {
    revision: &'static str,
    parse_type: TypeParser,
}

/// Finds models, and downloads them if need be. Progress bars go to stderr, and notes to `tracing`.
pub struct Hub {
    settings: Settings,
    refresh: bool,
    check_config: ConfigCheck,
    check_header: HeaderCheck,
    converter: Converter,
}

impl Hub {
    /// Reads the `HF_*` variables.
    pub fn from_env() -> Self {
        Self {
            settings: Settings::from_env(),
            refresh: false,
            check_config: |_| Ok(()),
            check_header: Box::new(|_| Ok(())),
            converter: Converter { revision: "", parse_type: |_| Err("leave out the part after the colon".into()) },
        }
    }

    /// Asks the Hub for a newer version even when the cache has the model.
    pub fn refresh(self) -> Self {
        Self { refresh: true, ..self }
    }

    /// Calls `check` on a checkpoint's folder once everything but the weights has arrived, so that it can refuse the
    /// model before they are downloaded.
    pub fn check_config(self, check: ConfigCheck) -> Self {
        Self { check_config: check, ..self }
    }

    /// Calls `check` as soon as the header of a GGUF file or shard has arrived, so that it can refuse the model before
    /// the rest is downloaded. The file that it gets has the metadata and no tensors.
    pub fn check_header(self, check: impl Fn(&Gguf) -> std::result::Result<(), String> + 'static) -> Self {
        Self { check_header: Box::new(check), ..self }
    }

    /// Lets `checkpoint:TYPE` name a checkpoint, for the types that `parse_type` takes. Conversions that another
    /// `revision` of the converter made are outdated.
    pub fn converter(self, revision: &'static str, parse_type: TypeParser) -> Self {
        Self { converter: Converter { revision, parse_type }, ..self }
    }

    pub fn locate(&self, model: &str) -> Result<Located> {
        Ok(self.resolve(model)?.located)
    }

    /// The `mtp-*.gguf` beside a GGUF model, in its folder or its repository, if there is one.
    pub fn locate_mtp(&self, model: &str) -> Result<Option<PathBuf>> {
        let located = self.find_beside(model, mtp_file)?.map(|name| self.locate(&name)).transpose()?;
        Ok(located.map(|located| located.path().to_owned()))
    }

    /// The name, as [`locate`](Self::locate) takes it, of the projector (mmproj) beside a GGUF model. It is not downloaded.
    pub fn find_projector(&self, model: &str) -> Result<Option<String>> {
        match self.resolve(model)?.ollama {
            Some(ollama) => Ok(ollama.projector.map(|path| path.to_string_lossy().into_owned())),
            None => self.find_beside(model, projector_file),
        }
    }

    /// `choose` is given the files of the model's folder or repository, and the model's own.
    fn find_beside(
        &self,
        model: &str,
        choose: for<'a> fn(&'a [String], &str) -> Option<&'a str>,
    ) -> Result<Option<String>> {
        let Target::Name(model) = self.target_to_open(model)? else { return Ok(None) };
        let Located::Gguf(path) = self.locate(&model)? else { return Ok(None) };
        let (root, repo) = match Name::parse(&model)? {
            Name::File(_) => (path.parent().unwrap_or(&path).to_owned(), None),
            Name::Folder(folder, _) => (folder, None),
            Name::Repo(repo, _) => {
                let is_snapshot = |folder: &&Path| folder.parent().is_some_and(|parent| parent.ends_with("snapshots"));
                (path.ancestors().find(is_snapshot).unwrap_or(&path).to_owned(), Some(repo))
            }
        };
        let own_name = path.strip_prefix(&root).unwrap_or(&path).to_string_lossy().replace('\\', "/");
        let Some(repo) = repo else {
            let files = listing::walk(if root.as_os_str().is_empty() { Path::new(".") } else { &root })?;
            return Ok(choose(&files, &own_name).map(|file| root.join(file).to_string_lossy().into_owned()));
        };
        let files = match RepoCache::new(&self.settings.cache()?, repo).listed() {
            Some(files) => files,
            None => listing::walk(&root)?,
        };
        Ok(choose(&files, &own_name).map(|file| repo.with(Some(file))))
    }

    /// The cache entry for the GGUF file that `recipe` makes from the checkpoint in `folder`.
    pub fn cached_conversion(&self, folder: &Path, recipe: &str) -> Result<CachedConversion> {
        CachedConversion::new(&self.settings.assets()?, folder, recipe)
    }

    /// The cache entry for the checkpoint in `folder` in the type `kind`, by the [`converter`](Self::converter).
    pub fn conversion(&self, folder: &Path, kind: &str) -> Result<CachedConversion> {
        let default = self.cached_conversion(folder, &format!("{DEFAULT_TYPE} {}", self.converter.revision))?;
        default.record_source();
        Ok(if kind == DEFAULT_TYPE { default } else { default.in_type(kind) })
    }

    /// The folder in the cache for the results of trials of GPUs. It may not exist yet.
    pub fn gpu_trials_folder(&self) -> Result<PathBuf> {
        Ok(self.settings.assets()?.join("packwise/gpu-trials"))
    }

    /// A folder in the cache for large files that are needed only for a while.
    pub fn scratch_folder(&self) -> Result<PathBuf> {
        let folder = self.settings.assets()?.join("packwise/scratch");
        std::fs::create_dir_all(&folder).map_err(Error::io("create", &folder))?;
        Ok(folder)
    }

    fn chooser(&self, selector: Option<&str>) -> impl Fn(&str, &[String]) -> Result<Choice> {
        let parse_type = self.converter.parse_type;
        move |place, files| choose_or_convert(place, files, selector, parse_type)
    }

    fn locate_in_repo(&self, repo: Repo, selector: Option<&str>) -> Result<Located> {
        let cache = RepoCache::new(&self.settings.cache()?, repo);
        if (self.settings.offline || !self.refresh)
            && let Some(located) = cache.current(&self.chooser(selector))
        {
            return Ok(located);
        }
        let downloaded =
            cache.find_downloaded(&self.chooser(selector)).filter(|_| self.settings.offline || !self.refresh);
        let error = match self.settings.offline {
            true => Error::Offline { model: repo.with(selector) },
            // With a copy to fall back on, the listing is not worth waiting for.
            false => match self.fetch(&cache, repo, selector, downloaded.is_none()) {
                Err(error) if error.allows_cached_fallback() => error,
                outcome => return outcome,
            },
        };
        let located = downloaded.ok_or(error)?;
        tracing::info!("without the Hub, using what the cache has of {repo}: {}", located.path().display());
        Ok(located)
    }

    fn fetch(&self, cache: &RepoCache, repo: Repo, selector: Option<&str>, retry_listing: bool) -> Result<Located> {
        let client = Client::new(&self.settings, repo)?;
        let listing = client.list(retry_listing)?;
        let choice = self.chooser(selector)(&repo.to_string(), &listing.paths()).map_err(|error| match error {
            // EXL2 repositories keep each size on a branch of its own.
            Error::NoModel { reason, .. } if repo.revision == MAIN => {
                let problem = format!("holds no model on its main branch ({reason}), but has other branches");
                client.other_revisions(&["branches"], problem).unwrap_or(error)
            }
            _ => error,
        })?;
        let snapshot = cache.snapshot(&listing.commit);
        let fetch = |path: &str, check: Option<StartCheck>| {
            download::fetch(&client, cache, &listing, path, self.settings.progress, check)
        };
        match &choice {
            Choice::Gguf(shards) => {
                if let Some(part) = PartName::parse(&shards[0]) {
                    return Err(parts_error(repo, &listing.commit, part));
                }
                for shard in shards {
                    let check = |start: &Path| self.check_start(start, &repo.with(Some(shard)));
                    fetch(shard, Some(&check))?;
                    // A first shard may hold nothing but the metadata.
                    check(&snapshot.join(shard))?;
                }
            }
            Choice::Checkpoint(files) => {
                let (weights, small): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.ends_with(".safetensors"));
                small.into_iter().try_for_each(|file| fetch(file, None))?;
                (self.check_config)(&snapshot).map_err(|reason| Error::Refused { repo: repo.to_string(), reason })?;
                weights.into_iter().try_for_each(|file| fetch(file, None))?;
            }
        }
        // Last, so that an interrupted update leaves the earlier version in use.
        cache.make_current(&listing)?;
        Ok(choice.under(&snapshot))
    }

    /// Judges a GGUF file by its start, and returns whether that held the whole header.
    fn check_start(&self, start: &Path, name: &str) -> Result<bool> {
        let refused = |reason: String| Error::Refused { repo: name.into(), reason };
        let header = Gguf::from_start(MappedFile::open(start)?.bytes()).map_err(|error| refused(error.to_string()))?;
        header.map_or(Ok(false), |header| (self.check_header)(&header).map(|()| true).map_err(refused))
    }
}

fn parts_error(repo: Repo, commit: &str, part: PartName) -> Error {
    let revision = if repo.revision == MAIN { String::new() } else { format!(" --revision {commit}") };
    let download = format!("hf download {}{revision} --include {} --local-dir .", repo.id, part.quoted_glob());
    Error::Parts { repo: repo.to_string(), file: part.whole().into(), download, join: part.join_command() }
}
