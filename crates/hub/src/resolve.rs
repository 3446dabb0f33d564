//! What a MODEL argument stands for: a path, an address, a repository, a short name, or a model of Ollama's.

use std::collections::BTreeSet;
use std::path::Path;

use packwise_gguf::ShardName;

use crate::cache::RepoCache;
use crate::choice::{self, base_name};
use crate::inventory::{Origin, Pulled};
use crate::name::{Name, split_place};
use crate::near_miss::{near_names, near_paths};
use crate::ollama::{OllamaModel, Store};
use crate::{Error, Hub, Located, Result, conversion_cache, listing, model_name, url};

/// A model on the local disk, with what its name said about it.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Resolved {
    /// What to call it: a repository's full name, Ollama's name, or a file's or checkpoint folder's without its path.
    pub name: String,
    pub located: Located,
    /// The type that a checkpoint is to be converted to, if its name gave one.
    pub convert_to: Option<String>,
    pub ollama: Option<OllamaModel>,
}

pub(crate) enum Target {
    /// A name that [`Name::parse`] takes.
    Name(String),
    /// A name in Ollama's store.
    Ollama(String),
    /// The listed name of a conversion whose checkpoint is unknown.
    Orphan(String),
}

impl Hub {
    /// Finds a model by any form of its name, and downloads it if need be.
    pub fn resolve(&self, model: &str) -> Result<Resolved> {
        self.resolve_exactly(model).map_err(|error| self.with_suggestions(model, error))
    }

    fn resolve_exactly(&self, model: &str) -> Result<Resolved> {
        let full_name = match self.target_to_open(model)? {
            Target::Name(name) => name,
            Target::Orphan(name) => return Err(Error::OnlyConversion(name)),
            Target::Ollama(name) => {
                let ollama = self.ollama().read(&name)?;
                let located = Located::Gguf(ollama.gguf.clone());
                return Ok(Resolved { name, located, convert_to: None, ollama: Some(ollama) });
            }
        };
        let parsed = Name::parse(&full_name)?;
        let (located, selector) = match parsed {
            Name::File(ref path) => (Located::Gguf(path.clone()), None),
            Name::Folder(ref folder, selector) => {
                let (place, files) = (folder.display().to_string(), listing::walk(folder)?);
                (self.chooser(selector)(&place, &files)?.under(folder), selector)
            }
            Name::Repo(repo, selector) => (self.locate_in_repo(repo, selector)?, selector),
        };
        let is_checkpoint = matches!(located, Located::Checkpoint(_));
        let convert_to = selector.filter(|_| is_checkpoint).and_then(|tag| (self.converter.parse_type)(tag).ok());
        let name = match (parsed, &located) {
            (Name::Repo(repo, selector), _) => repo.with(selector),
            (_, Located::Checkpoint(folder)) => with_tag(&model_name(folder), convert_to.as_deref()),
            (_, Located::Gguf(file)) => conversion_cache::name_of(file).unwrap_or_else(|| file_stem(file)),
        };
        Ok(Resolved { name, located, convert_to, ollama: None })
    }

    /// The names, as [`resolve`](Self::resolve) takes them, of the models in a folder and the folders directly inside.
    pub fn models_in(&self, folder: &Path) -> Result<Vec<String>> {
        let files = listing::walk(folder)?;
        let mut paths: Vec<_> = choice::gguf_models(&files).iter().map(|file| folder.join(file)).collect();
        let has_checkpoint = |path: &Path| listing::walk(path).is_ok_and(|files| choice::checkpoint(&files).is_some());
        if has_checkpoint(folder) {
            paths.insert(0, folder.to_owned());
        } else {
            let inner = listing::entries(folder).into_iter().filter(|(name, _)| !name.starts_with('.'));
            paths.extend(inner.map(|(_, path)| path).filter(|path| has_checkpoint(path)));
        }
        Ok(paths.iter().map(|path| path.to_string_lossy().into_owned()).collect())
    }

    pub(crate) fn ollama(&self) -> Store {
        Store::open(crate::settings::ollama_stores())
    }

    /// As [`target`](Self::target), but a short name alone stands for the version that has been pulled.
    pub(crate) fn target_to_open(&self, model: &str) -> Result<Target> {
        let target = self.target(model)?;
        let Target::Name(name) = &target else { return Ok(target) };
        if name == model || model.contains(['/', ':', '@']) {
            return Ok(target);
        }
        let mut versions = self.pulled()?;
        versions.retain(|version| version.place == *name && version.has_weights());
        let current: Vec<&Pulled> = versions.iter().filter(|version| !version.name.contains('@')).collect();
        let versions = if current.is_empty() { versions.iter().collect() } else { current };
        let names: Vec<String> = versions.iter().map(|version| version.name.clone()).collect();
        match &names[..] {
            [only] => Ok(Target::Name(only.clone())),
            _ if names.is_empty() || names.contains(name) => Ok(target),
            _ => match names.iter().find(|version| **version == with_tag(name, Some(choice::DEFAULT_TAG))) {
                Some(default) => Ok(Target::Name(default.clone())),
                None => Err(Error::Ambiguous { name: model.into(), choices: names }),
            },
        }
    }

    /// Makes no request. A local path comes first, then the cache, then Ollama's store, and then the Hub.
    pub(crate) fn target(&self, model: &str) -> Result<Target> {
        if matches!(Name::parse(model), Ok(Name::File(_) | Name::Folder(..))) {
            return Ok(Target::Name(model.into()));
        }
        let in_ollama = self.ollama().find(model).map(str::to_owned);
        let name = match url::model_at(model, &self.settings.endpoint) {
            Ok(name) => name.unwrap_or_else(|| model.into()),
            Err(error) => return in_ollama.map(Target::Ollama).ok_or(error),
        };
        match (Name::parse(&name), in_ollama) {
            (Ok(Name::Repo(repo, selector)), Some(in_ollama)) => {
                let cache = RepoCache::new(&self.settings.cache()?, repo);
                let is_ours = self.refresh || cache.find_downloaded(&self.chooser(selector)).is_some();
                Ok(if is_ours { Target::Name(name) } else { Target::Ollama(in_ollama) })
            }
            (Err(Error::NoSuchPath(_)), in_ollama) => self.short_name_target(&name, in_ollama),
            _ => Ok(Target::Name(name)),
        }
    }

    fn short_name_target(&self, model: &str, in_ollama: Option<String>) -> Result<Target> {
        let (short, suffix) = split_place(model);
        if let Some(name) = in_ollama.as_ref().filter(|_| !suffix.is_empty() || short.contains('/')) {
            return Ok(Target::Ollama(name.clone()));
        }
        // With no usable cache, the name is still an unknown one.
        let pulled = self.pulled().unwrap_or_default();
        if pulled.iter().any(|found| found.origin == Origin::Orphan && found.name == model) {
            return Ok(Target::Orphan(model.into()));
        }
        let matching = |short: &str| -> Vec<&Pulled> {
            let is_named =
                |place: &str| place == short || base_name(&place.replace('\\', "/")).eq_ignore_ascii_case(short);
            pulled.iter().filter(|model| model.origin != Origin::Ollama && is_named(&model.place)).collect()
        };
        let mut matches = matching(short);
        if matches.is_empty() {
            matches = matching(&format!("{short}-GGUF"));
        }
        let places: BTreeSet<String> = matches.iter().map(|found| format!("{}{suffix}", found.place)).collect();
        let choices: Vec<String> = places.into_iter().chain(in_ollama).collect();
        match (&choices[..], matches.first()) {
            ([], _) => Err(Error::NoSuchPath(model.into())),
            ([only], None) => Ok(Target::Ollama(only.clone())),
            ([only], Some(found)) if found.origin == Origin::Orphan => Ok(Target::Orphan(only.clone())),
            ([only], Some(_)) => Ok(Target::Name(only.clone())),
            _ => Err(Error::Ambiguous { name: model.into(), choices }),
        }
    }

    pub(crate) fn with_suggestions(&self, model: &str, error: Error) -> Error {
        if !error.is_unknown_name() {
            return error;
        }
        let name = url::model_at(model, &self.settings.endpoint).ok().flatten().unwrap_or_else(|| model.into());
        let mut choices = near_paths(model);
        choices.extend(near_names(&name, self.pulled().unwrap_or_default().into_iter().map(|pulled| pulled.name)));
        if choices.is_empty() { error } else { Error::NearMiss { cause: Box::new(error), choices } }
    }
}

pub(crate) fn with_tag(name: &str, tag: Option<&str>) -> String {
    tag.map_or_else(|| name.to_owned(), |tag| format!("{name}:{tag}"))
}

/// A GGUF file's name without its folder, shard number and suffix.
pub fn file_stem(file: &Path) -> String {
    let name = file.file_name().unwrap_or_default().to_string_lossy();
    ShardName::parse(&name).map_or(name.strip_suffix(".gguf").unwrap_or(&name), |shard| shard.stem()).to_owned()
}
