//! What a MODEL argument names. A local path always wins over a repository of the same name.

use std::fmt;
use std::path::{Path, PathBuf};

use crate::choice::has_suffix;
use crate::listing::is_plain_path;
use crate::resolve::with_tag;
use crate::{Error, Result};

#[derive(Debug, PartialEq)]
pub(crate) enum Name<'a> {
    File(PathBuf),
    Folder(PathBuf, Option<&'a str>),
    Repo(Repo<'a>, Option<&'a str>),
}

pub(crate) const MAIN: &str = "main";

/// One revision of a repository. Both parts are known to be safe in a path.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Repo<'a> {
    /// `owner/name`
    pub(crate) id: &'a str,
    /// A branch, a tag, a commit, or a ref such as `refs/pr/1`.
    pub(crate) revision: &'a str,
}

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
        let (place, selector) = model.rsplit_once(':').map_or((model, None), |(place, tag)| (place, Some(tag)));
        if Path::new(place).is_dir() {
            return Ok(Self::Folder(place.into(), selector));
        }
        let (id, revision) = place.split_once('@').unwrap_or((place, MAIN));
        // `models/mistyped.gguf` has the form of a repository, but is taken as a missing file.
        if !is_repo_id(id) || (selector.is_none() && has_suffix(place, ".gguf")) {
            return Err(Error::NoSuchPath(model.into()));
        }
        if !is_revision(revision) {
            return Err(Error::BadRevision(revision.into()));
        }
        Ok(Self::Repo(Repo { id, revision }, selector))
    }
}

/// Splits a name before its `@revision` or `:tag`.
pub(crate) fn split_place(model: &str) -> (&str, &str) {
    model.split_at(model.find(['@', ':']).unwrap_or(model.len()))
}

pub(crate) fn is_repo_id(text: &str) -> bool {
    let is_part = |part: &str| {
        part.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
            && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
            && !part.contains("--")
            && !part.contains("..")
            && part.len() <= 96
    };
    text.split_once('/').is_some_and(|(owner, name)| is_part(owner) && is_part(name))
}

/// A revision becomes a path under the cache's `refs`.
pub(crate) fn is_revision(text: &str) -> bool {
    is_plain_path(text) && !text.contains(char::is_whitespace) && text.len() <= 255
}

impl Repo<'_> {
    /// The name of the repository's folder in the cache.
    pub(crate) fn folder(self) -> String {
        format!("models--{}", self.id.replace('/', "--"))
    }

    pub(crate) fn with(self, selector: Option<&str>) -> String {
        with_tag(&self.to_string(), selector)
    }
}

impl fmt::Display for Repo<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.revision {
            MAIN => f.write_str(self.id),
            revision => write!(f, "{}@{revision}", self.id),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn repositories_are_told_from_mistyped_paths() {
        let repo = Repo { id: "some-one/Model_1.5-GGUF", revision: MAIN };
        assert_eq!(Name::parse("some-one/Model_1.5-GGUF").unwrap(), Name::Repo(repo, None));
        assert_eq!(Name::parse("some-one/Model_1.5-GGUF:Q8_0").unwrap(), Name::Repo(repo, Some("Q8_0")));
        assert_eq!(Name::parse("some-one/Model_1.5-GGUF:a/b.gguf").unwrap(), Name::Repo(repo, Some("a/b.gguf")));
        for path in ["", "absent", "models/absent.gguf", "./absent", "../absent", "/absent", "a/b/c", "a/b c", "a--b/c"]
        {
            assert!(matches!(Name::parse(path), Err(Error::NoSuchPath(_))), "{path}");
        }
    }

    #[test]
    fn a_revision_comes_before_the_selector_and_stays_inside_the_cache() {
        let at = |revision, selector| Name::Repo(Repo { id: "o/r", revision }, selector);
        assert_eq!(Name::parse("o/r@4.0bpw").unwrap(), at("4.0bpw", None));
        assert_eq!(Name::parse("o/r@refs/pr/1:a/b@c.gguf").unwrap(), at("refs/pr/1", Some("a/b@c.gguf")));
        for name in ["o/r@", "o/r@..", "o/r@a/../../b", "o/r@/a", "o/r@a/", "o/r@a\\b", "o/r@a b", "o/r@a:b:c"] {
            assert!(matches!(Name::parse(name), Err(Error::BadRevision(_))), "{name}");
        }
    }
}
