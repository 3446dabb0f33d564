//! What a MODEL argument names. A local path always wins over a repository of the same name.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::choice::has_suffix;
use crate::{Error, Result};

#[derive(Debug, PartialEq)]
pub(crate) enum Name<'a> {
    File(PathBuf),
    Folder(PathBuf, Option<&'a str>),
    Repo(Repo<'a>, Option<&'a str>),
}

/// `owner/name`, known to be safe in a path and in a URL.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Repo<'a>(&'a str);

impl<'a> Name<'a> {
    pub(crate) fn parse(model: &'a str) -> Result<Self> {
        let path = Path::new(model);
        if path.is_dir() {
            return Ok(Self::Folder(path.into(), None));
        }
        if path.symlink_metadata().is_ok() {
            // One file of a checkpoint stands for its folder.
            if has_suffix(model, ".safetensors") || path.ends_with(crate::choice::CONFIG) {
                let folder = path.parent().filter(|folder| !folder.as_os_str().is_empty());
                return Ok(Self::Folder(folder.unwrap_or(Path::new(".")).into(), None));
            }
            return Ok(Self::File(path.into()));
        }
        if model.contains("://") {
            return Err(Error::Url(model.into()));
        }
        let (place, selector) = model.rsplit_once(':').map_or((model, None), |(place, tag)| (place, Some(tag)));
        if Path::new(place).is_dir() {
            return Ok(Self::Folder(place.into(), selector));
        }
        // `models/mistyped.gguf` has the form of a repository, but is taken as a missing file.
        match Repo::parse(place.strip_prefix("hf.co/").filter(|rest| rest.contains('/')).unwrap_or(place)) {
            Some(repo) if selector.is_some() || !has_suffix(place, ".gguf") => Ok(Self::Repo(repo, selector)),
            _ => Err(Error::NoSuchPath(model.into())),
        }
    }
}

impl<'a> Repo<'a> {
    fn parse(text: &'a str) -> Option<Self> {
        let is_part = |part: &str| {
            part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
                && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
                && !part.contains("--")
                && !part.contains("..")
                && part.len() <= 96
        };
        text.split_once('/').filter(|&(owner, name)| is_part(owner) && is_part(name)).map(|_| Self(text))
    }

    /// The name of the repository's folder in the cache.
    pub(crate) fn folder(self) -> String {
        format!("models--{}", self.0.replace('/', "--"))
    }

    pub(crate) fn with(self, selector: Option<&str>) -> String {
        selector.map_or_else(|| self.to_string(), |selector| format!("{self}:{selector}"))
    }
}

impl fmt::Display for Repo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repositories_are_told_from_mistyped_paths() {
        let repo = Repo("some-one/Model_1.5-GGUF");
        assert_eq!(Name::parse("some-one/Model_1.5-GGUF").unwrap(), Name::Repo(repo, None));
        assert_eq!(Name::parse("hf.co/some-one/Model_1.5-GGUF:Q8_0").unwrap(), Name::Repo(repo, Some("Q8_0")));
        assert_eq!(Name::parse("some-one/Model_1.5-GGUF:a/b.gguf").unwrap(), Name::Repo(repo, Some("a/b.gguf")));
        for path in ["", "absent", "models/absent.gguf", "./absent", "../absent", "/absent", "a/b/c", "a/b c", "a--b/c"]
        {
            assert!(matches!(Name::parse(path), Err(Error::NoSuchPath(_))), "{path}");
        }
    }
}
