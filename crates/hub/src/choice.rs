//! Picks the model out of the files of a folder or a repository.

use std::path::Path;

use packwise_gguf::ShardName;

use crate::{Error, Located, Result};

pub(crate) const CONFIG: &str = "config.json";
const DEFAULT_TAG: &str = "Q4_K_M";

/// The small files that conversion reads, if they are there.
const COMPANIONS: &[&str] = &[
    "generation_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/tool_use.jinja",
    "1_Pooling/config.json",
    "model.safetensors.index.json",
];

/// The files that make up one model, in the order in which to fetch them.
#[derive(Debug, PartialEq)]
pub(crate) enum Choice {
    Gguf(Vec<String>),
    Checkpoint(Vec<String>),
}

impl Choice {
    pub(crate) fn files(&self) -> &[String] {
        let (Self::Gguf(files) | Self::Checkpoint(files)) = self;
        files
    }

    pub(crate) fn under(&self, folder: &Path) -> Located {
        match self {
            Self::Gguf(shards) => Located::Gguf(folder.join(&shards[0])),
            Self::Checkpoint(_) => Located::Checkpoint(folder.to_owned()),
        }
    }
}

pub(crate) fn has_suffix(name: &str, suffix: &str) -> bool {
    name.to_ascii_lowercase().ends_with(suffix)
}

/// `files` are relative paths with `/` between their parts. `selector` is a file, or a tag such as `Q4_K_M`.
pub(crate) fn choose(place: &str, files: &[String], selector: Option<&str>) -> Result<Choice> {
    let models = gguf_models(files);
    let wanted = selector.unwrap_or(DEFAULT_TAG);
    if selector.is_none()
        && let Some(checkpoint) = checkpoint(files)
    {
        all_shards(place, files, &checkpoint[checkpoint.len() - 1])?;
        return Ok(Choice::Checkpoint(checkpoint));
    }
    let matches = match (selector, &models[..]) {
        (Some(name), _) if files.iter().any(|file| file == name) => vec![name],
        (_, []) => return Err(Error::NoModel { place: place.into(), reason: why_no_model(files) }),
        (None, [only]) => vec![only.as_str()],
        _ if has_suffix(wanted, ".gguf") => {
            files.iter().map(String::as_str).filter(|file| base_name(file).eq_ignore_ascii_case(wanted)).collect()
        }
        _ => tagged(&models, wanted),
    };
    let (problem, choices) = match matches[..] {
        [only] => return all_shards(place, files, only).map(Choice::Gguf),
        [] => (format!("has no {wanted}"), models.clone()),
        _ => (format!("has more than one {wanted}"), matches.into_iter().map(str::to_owned).collect()),
    };
    Err(Error::Choose { place: place.into(), problem, choices })
}

fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// Each GGUF model by its first shard. Vision projectors (mmproj), MTP heads and imatrix files are not models.
fn gguf_models(files: &[String]) -> Vec<String> {
    let is_model = |file: &&String| {
        let name = base_name(file).to_ascii_lowercase();
        let is_imatrix = name.starts_with("imatrix") || name.ends_with(".imatrix.gguf");
        name.ends_with(".gguf") && !(name.contains("mmproj") || name.starts_with("mtp-") || is_imatrix)
    };
    let first_shard = |file: &String| ShardName::parse(file).map_or_else(|| file.clone(), |name| name.sibling(1));
    let mut models: Vec<String> = files.iter().filter(is_model).map(first_shard).collect();
    models.sort();
    models.dedup();
    models
}

/// The models whose path holds `tag` as a whole word: `Q4_K` is not in `Q4_K_M`, nor `F16` in `BF16`.
fn tagged<'a>(models: &'a [String], tag: &str) -> Vec<&'a str> {
    let holds = |model: &str, tag: &str| {
        let (model, tag) = (model.to_ascii_lowercase(), tag.to_ascii_lowercase());
        model.match_indices(&tag).any(|(at, _)| {
            !model[..at].ends_with(char::is_alphanumeric) && model[at + tag.len()..].starts_with(['.', '-', '/'])
        })
    };
    let all: Vec<&str> = models.iter().map(String::as_str).filter(|model| holds(model, tag)).collect();
    // Unsloth publishes `UD-Q4_K_M` beside the plain `Q4_K_M`.
    let plain: Vec<&str> = all.iter().copied().filter(|model| !holds(model, &format!("UD-{tag}"))).collect();
    if plain.is_empty() { all } else { plain }
}

fn all_shards(place: &str, files: &[String], file: &str) -> Result<Vec<String>> {
    let Some(name) = ShardName::parse(file).filter(|name| name.count() > 1 && name.number() > 0) else {
        return Ok(vec![file.to_owned()]);
    };
    let shards: Vec<String> = (1..=name.count()).map(|number| name.sibling(number)).collect();
    match shards.iter().find(|shard| !files.contains(shard)) {
        Some(missing) => Err(Error::MissingShard { place: place.into(), name: missing.clone() }),
        None => Ok(shards),
    }
}

/// The configuration, then the other small files, then the weights.
pub(crate) fn checkpoint(files: &[String]) -> Option<Vec<String>> {
    let present = |name: &&str| files.iter().any(|file| file == name);
    let mut weights: Vec<&str> =
        files.iter().map(String::as_str).filter(|file| file.ends_with(".safetensors") && !file.contains('/')).collect();
    // Mistral's repositories hold a second copy, `consolidated.safetensors`, under other tensor names.
    if weights.iter().any(|file| file.starts_with("model")) {
        weights.retain(|file| file.starts_with("model"));
    }
    let small = [CONFIG].iter().chain(COMPANIONS).copied().filter(present);
    (present(&CONFIG) && !weights.is_empty()).then(|| small.chain(weights).map(str::to_owned).collect())
}

fn why_no_model(files: &[String]) -> &'static str {
    let any = |suffix| files.iter().any(|file| has_suffix(file, suffix));
    if checkpoint(files).is_some() {
        "it is a safetensors checkpoint with no GGUF files; leave out the part after the colon, or use `packwise convert`"
    } else if any("adapter_config.json") {
        "it is a LoRA adapter, which needs a base model"
    } else if any(".safetensors") {
        "it has safetensors files, but no config.json beside them"
    } else if any(".bin") || any(".pt") || any(".pth") {
        "its weights are not in safetensors form; load it in transformers and save it with `save_pretrained`"
    } else {
        "it has neither a .gguf model nor a config.json with .safetensors weights"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(files: &str, selector: Option<&str>) -> String {
        let files: Vec<String> = files.split(' ').map(str::to_owned).collect();
        choose("o/r", &files, selector).map_or_else(|error| error.to_string(), |choice| choice.files().join(" "))
    }

    #[test]
    fn tags_match_whole_words() {
        let files =
            "m-BF16.gguf m.f16.gguf m-Q4_K.gguf m-Q4_K_M.gguf m-UD-Q4_K_M.gguf m-UD-Q4_K_XL.gguf mmproj-F16.gguf";
        assert_eq!(chosen(files, None), "m-Q4_K_M.gguf");
        assert_eq!(chosen(files, Some("F16")), "m.f16.gguf");
        assert_eq!(chosen(files, Some("q4_k")), "m-Q4_K.gguf");
        assert_eq!(chosen(files, Some("Q4_K_XL")), "m-UD-Q4_K_XL.gguf");
        assert_eq!(chosen(files, Some("UD-Q4_K_M")), "m-UD-Q4_K_M.gguf");
        assert_eq!(chosen(files, Some("mmproj-F16.gguf")), "mmproj-F16.gguf");
    }

    #[test]
    fn any_shard_brings_the_others() {
        let files = "Q8_0/m-00001-of-00002.gguf Q8_0/m-00002-of-00002.gguf";
        for selector in [None, Some("Q8_0"), Some("m-00002-of-00002.gguf")] {
            assert_eq!(chosen(files, selector), files);
        }
        assert_eq!(chosen("m-00002-of-00002.gguf", None), "o/r lacks the shard m-00001-of-00002.gguf");
    }

    #[test]
    fn an_ambiguous_name_lists_the_choices() {
        assert_eq!(
            chosen("a-Q8_0.gguf a-F16.gguf imatrix.gguf", None),
            "o/r has no Q4_K_M; choose one of:\n  o/r:a-F16.gguf\n  o/r:a-Q8_0.gguf"
        );
        assert!(chosen("a-Q4_K_M.gguf b-Q4_K_M.gguf", None).contains("more than one Q4_K_M"));
        assert!(chosen("a-Q8_0.gguf", Some("Q4_0")).contains("has no Q4_0"));
    }

    #[test]
    fn a_checkpoint_takes_only_what_conversion_reads() {
        let files = "README.md consolidated.safetensors model.safetensors onnx/model.onnx tokenizer.json config.json";
        assert_eq!(chosen(files, None), "config.json tokenizer.json model.safetensors");
        assert!(chosen("config.json pytorch_model.bin", None).contains("not in safetensors form"));
    }
}
