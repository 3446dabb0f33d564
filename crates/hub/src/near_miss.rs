//! What a mistyped name or path may have meant.

use std::path::{Path, PathBuf};

use crate::choice::{CONFIG, base_name, has_suffix};
use crate::listing::entries;

const MAX_SUGGESTIONS: usize = 5;
const MIN_SIMILARITY: f64 = 0.75;

fn similarity(first: &str, second: &str) -> f64 {
    strsim::normalized_damerau_levenshtein(&first.to_lowercase(), &second.to_lowercase())
}

fn closest(mut scored: Vec<(f64, String)>) -> Vec<String> {
    scored.retain(|(score, _)| *score >= MIN_SIMILARITY);
    scored.sort_by(|a, b| b.0.total_cmp(&a.0));
    scored.into_iter().take(MAX_SUGGESTIONS).map(|(_, name)| name).collect()
}

/// Those of `names` that are close to `typed` or contain it, leaving owners and tags aside.
pub(crate) fn near_names(typed: &str, names: impl IntoIterator<Item = String>) -> Vec<String> {
    let core = |name: &str| {
        let core = base_name(name.split([':', '@']).next().unwrap_or(name)).to_lowercase();
        core.trim_end_matches("-gguf").to_owned()
    };
    let wanted = core(typed);
    let score = |name: &str| {
        let contains = wanted.len() >= 3 && core(name).contains(&wanted);
        similarity(&wanted, &core(name)).max(if contains { MIN_SIMILARITY } else { 0.0 })
    };
    closest(names.into_iter().filter(|name| name != typed).map(|name| (score(&name), name)).collect())
}

/// Existing paths that differ from `typed` by a slip in its first missing part.
pub(crate) fn near_paths(typed: &str) -> Vec<String> {
    let path = Path::new(typed);
    let is_missing = |part: &&Path| !part.as_os_str().is_empty() && !part.exists();
    let Some(missing) = path.ancestors().take_while(is_missing).last() else { return Vec::new() };
    let (Some(folder), Some(name)) = (missing.parent(), missing.file_name()) else { return Vec::new() };
    let (name, rest) = (name.to_string_lossy(), path.strip_prefix(missing).unwrap_or(path));
    let candidates = entries(&Path::new(".").join(folder)).into_iter().filter_map(|(sibling, _)| {
        let score = similarity(&name, &sibling).max(similarity(&name, sibling.trim_end_matches(".gguf")));
        let corrected: PathBuf = folder.join(sibling).components().chain(rest.components()).collect();
        let corrected = corrected.to_str().filter(|_| score >= MIN_SIMILARITY && corrected.exists())?;
        (Path::new(corrected).is_dir() || has_model_suffix(corrected)).then(|| (score, corrected.to_owned()))
    });
    closest(candidates.collect())
}

fn has_model_suffix(text: &str) -> bool {
    [".gguf", ".safetensors", ".ggml"].iter().any(|suffix| has_suffix(text, suffix))
}

/// Whether `text` reads as a model's path or address and not as a sentence, whether or not the model exists.
pub fn looks_like_path(text: &str) -> bool {
    if Path::new(text).symlink_metadata().is_ok() {
        return true;
    }
    let text = text.trim();
    // A tag is one word.
    let tagged = text.rsplit_once(':').filter(|(_, tag)| !tag.is_empty() && !tag.contains([' ', '/', '\\']));
    let place = tagged.map_or(text, |(place, _)| place);
    let path = Path::new(place);
    if path.exists() {
        return true;
    }
    if text.contains('\n') || text.ends_with(['.', '!', '?']) {
        return false;
    }
    let first_word = place.split_whitespace().next().unwrap_or_default();
    let is_rooted = ["./", "../", "~/", ".\\", "..\\", "\\\\"].iter().any(|start| first_word.starts_with(start))
        || (first_word.starts_with('/') && first_word.trim_start_matches('/').contains('/'))
        || first_word.get(1..3).is_some_and(|root| root == ":\\" || root == ":/");
    let is_in_a_folder = path.ancestors().skip(1).any(|folder| folder.file_name().is_some() && folder.is_dir());
    has_model_suffix(text)
        || has_model_suffix(place)
        || (path.ends_with(CONFIG) || place.ends_with(['/', '\\']))
        || is_rooted
        || is_in_a_folder
        || !near_paths(place).is_empty()
}
