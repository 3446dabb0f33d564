//! Turns the address of a page or a file on the Hub into a model's name.

use percent_encoding::percent_decode_str;
use ureq::http::Uri;

use crate::name::MAIN;
use crate::{Error, Result};

const HOSTS: [&str; 4] = ["huggingface.co", "www.huggingface.co", "hf.co", "www.hf.co"];

/// The parts of the site whose addresses look like a model's.
const OTHER_SECTIONS: [&str; 6] = ["datasets", "spaces", "collections", "papers", "blog", "docs"];

/// `owner/repo[@revision][:file]`, or `None` if `text` is not an address. The scheme may be left out.
pub(crate) fn model_at(text: &str, endpoint: &str) -> Result<Option<String>> {
    let on_mirror = text.strip_prefix(endpoint).and_then(|rest| rest.strip_prefix('/'));
    let address = text.strip_prefix("https://").or_else(|| text.strip_prefix("http://")).unwrap_or(text);
    let on_hub = address.split_once('/').filter(|(host, _)| HOSTS.contains(&host.to_ascii_lowercase().as_str()));
    let refused = || Error::Url(text.into());
    let Some(rest) = on_mirror.or(on_hub.map(|(_, rest)| rest)) else {
        return if text.contains("://") { Err(refused()) } else { Ok(None) };
    };
    let repo = rest.split(['/', '?', '#']).nth(1).ok_or_else(refused)?;
    // Ollama's form, `hf.co/owner/repo:Q4_K_M`.
    if repo.contains([':', '@']) {
        return Ok(Some(rest.to_owned()));
    }
    let uri: Uri = format!("/{}", rest.replace(' ', "%20")).parse().map_err(|_| refused())?;
    let decode = |part: &str| percent_decode_str(part).decode_utf8_lossy().into_owned();
    let segments: Vec<String> = uri.path().split('/').filter(|part| !part.is_empty()).map(decode).collect();
    let [owner, repo, route @ ..] = &segments[..] else { return Err(refused()) };
    if OTHER_SECTIONS.contains(&owner.as_str()) {
        return Err(refused());
    }
    let (revision, selector) = match route {
        [kind, rest @ ..] if ["tree", "blob", "resolve", "raw", "commit"].contains(&kind.as_str()) => {
            let revision_parts = if rest.first().is_some_and(|first| first == "refs") { 3 } else { 1 };
            let (revision, path) = rest.split_at(revision_parts.min(rest.len()));
            // Any file but a GGUF stands for its folder.
            let is_selector = kind == "tree" || path.last().is_none_or(|file| file.to_lowercase().contains(".gguf"));
            (revision.join("/"), path[..path.len() - usize::from(!is_selector)].join("/"))
        }
        _ => Default::default(),
    };
    // A model's page puts the GGUF file that is being viewed in the query.
    let viewed = uri.query().unwrap_or_default().split('&').find_map(|pair| pair.strip_prefix("show_file_info="));
    let selector =
        viewed.map(|file| decode(&file.replace('+', " "))).filter(|file| file.ends_with(".gguf")).unwrap_or(selector);

    let mut name = format!("{owner}/{}", repo.strip_suffix(".git").unwrap_or(repo));
    if !revision.is_empty() && revision != MAIN {
        name += &format!("@{revision}");
    }
    if !selector.is_empty() {
        name += &format!(":{selector}");
    }
    Ok(Some(name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn name(text: &str) -> Result<Option<String>> {
        model_at(text, "https://mirror.example/hub")
    }

    #[test]
    fn every_kind_of_page_names_its_model() {
        for (path, expected) in [
            ("o/r", "o/r"),
            ("o/r/", "o/r"),
            ("o/r.git", "o/r"),
            ("o/r?local-app=ollama#usage", "o/r"),
            ("o/r?show_file_info=Q8%2Fm+1.gguf", "o/r:Q8/m 1.gguf"),
            ("o/r/discussions/3", "o/r"),
            ("o/r:Q4_K_M", "o/r:Q4_K_M"),
            ("o/r@v1:a #2.gguf", "o/r@v1:a #2.gguf"),
            ("o/r/tree/main", "o/r"),
            ("o/r/tree/4.0bpw/Q8_0", "o/r@4.0bpw:Q8_0"),
            ("o/r/blob/main/config.json", "o/r"),
            ("o/r/blob/main/small/model.safetensors", "o/r:small"),
            ("o/r/blob/refs%2Fpr%2F7/m.gguf", "o/r@refs/pr/7:m.gguf"),
            ("o/r/resolve/refs/pr/7/m.gguf", "o/r@refs/pr/7:m.gguf"),
            ("o/r/resolve/main/a/m%20%232 gr%C3%B6ßer.gguf?download=true", "o/r:a/m #2 größer.gguf"),
        ] {
            for site in ["https://huggingface.co", "http://www.huggingface.co", "hf.co", "https://mirror.example/hub"] {
                assert_eq!(name(&format!("{site}/{path}")).unwrap().as_deref(), Some(expected), "{site}/{path}");
            }
        }
    }

    #[test]
    fn other_addresses_are_refused() {
        for url in ["https://example.com/o/r", "https://hf.co.example.com/o/r", "https://hf.co/o", "hf.co/datasets/o/r"]
        {
            assert!(matches!(name(url), Err(Error::Url(_))), "{url}");
        }
        assert_eq!(name("o/r").unwrap(), None);
    }
}
