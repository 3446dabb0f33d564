//! Picks the model out of the files of a folder or a repository.

use std::collections::BTreeSet;
use std::path::Path;

use packwise_gguf::{PartName, ShardName};

use crate::{Error, Located, Result, TypeParser};

pub(crate) const CONFIG: &str = "config.json";
pub(crate) const DEFAULT_TAG: &str = "Q4_K_M";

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
    "preprocessor_config.json",
    "processor_config.json",
    "additional_chat_templates/tool_use.jinja",
    "model.safetensors.index.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "hf_quant_config.json",
    "quantize_config.json",
    "quantization_config.json",
];

/// What marks a draft model for speculative decoding in a file's name, as llama.cpp has it.
const DRAFT_MARKS: [&str; 4] = ["mtp-", "eagle3-", "dflash-", "dspark-"];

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
            let is_named = |file: &&str| *file == wanted || base_name(file).eq_ignore_ascii_case(wanted);
            let whole = files.iter().map(|file| whole_name(file));
            whole.filter(is_named).collect::<BTreeSet<_>>().into_iter().collect()
        }
        _ => tagged(&models, wanted),
    };
    let (problem, choices) = match matches[..] {
        [only] => {
            let is_whole = files.iter().any(|file| file == only);
            return match files.iter().find(|file| !is_whole && whole_name(file) == only) {
                // The caller refuses a part, and says how to join it to the others.
                Some(part) => Ok(Choice::Gguf(vec![part.clone()])),
                None => all_shards(place, files, only).map(Choice::Gguf),
            };
        }
        [] => (format!("has no {wanted}"), models.clone()),
        _ => (format!("has more than one {wanted}"), matches.into_iter().map(str::to_owned).collect()),
    };
    Err(Error::Choose { place: place.into(), problem, choices })
}

/// Picks a model, given what to call the place and its files.
pub(crate) type Chooser<'a> = &'a dyn Fn(&str, &[String]) -> Result<Choice>;

/// As [`choose`], but a type that no GGUF file has picks the checkpoint, which can be converted to it.
pub(crate) fn choose_or_convert(
    place: &str,
    files: &[String],
    selector: Option<&str>,
    parse_type: TypeParser,
) -> Result<Choice> {
    let chosen = choose(place, files, selector);
    let Some(tag) = selector.filter(|tag| chosen.is_err() && !is_ambiguous(files, tag)) else { return chosen };
    match (parse_type(tag), checkpoint(files).is_some()) {
        // Ollama's name for the default.
        _ if tag == "latest" => choose(place, files, None),
        (Ok(_), true) if !matches!(chosen, Err(Error::MissingShard { .. })) => choose(place, files, None),
        (Err(reason), true) if gguf_models(files).is_empty() => {
            Err(Error::NoSuchType { place: place.into(), tag: tag.into(), reason })
        }
        _ => chosen,
    }
}

pub(crate) fn is_ambiguous(files: &[String], selector: &str) -> bool {
    let same_names = files.iter().filter(|file| base_name(file).eq_ignore_ascii_case(selector));
    same_names.count() > 1 || tagged(&gguf_models(files), selector).len() > 1
}

/// The shortest way to name `model` among `files`: its type if that picks it, and otherwise its path.
pub(crate) fn selector_for(files: &[String], model: &str) -> String {
    let types = model.rsplit(['-', '.', '/']).filter(|word| is_type(&word.to_ascii_lowercase()));
    let mut tags = types.flat_map(|word| [word.to_owned(), format!("UD-{word}")]);
    let picks_it = |tag: &String| choose("", files, Some(tag)).is_ok_and(|choice| choice.files()[0] == model);
    tags.find(picks_it).unwrap_or_else(|| model.to_owned())
}

/// Whether a word in lower case starts as the name of a tensor type does.
pub(crate) fn is_type(word: &str) -> bool {
    let digits = ["bf", "fp", "f", "iq", "tq", "q", "mxfp", "nvfp"].iter().find_map(|start| word.strip_prefix(start));
    digits.is_some_and(|rest| rest.starts_with(|first: char| first.is_ascii_digit()))
}

/// The `mtp-*.gguf` that goes with the file `model`: one in its folder or above, or else in a folder named `MTP`. Of
/// several, it is the one whose name has the most in common with the model's, at its start and then at its end.
pub(crate) fn mtp_file<'a>(files: &'a [String], model: &str) -> Option<&'a str> {
    let folder = |file: &'a str| &file[..file.len() - base_name(file).len()];
    let own_name = base_name(model).to_ascii_lowercase();
    let rank = |file: &'a str| {
        let name = base_name(file).to_ascii_lowercase();
        let name = name.strip_prefix("mtp-").filter(|name| name.ends_with(".gguf"))?;
        let is_above = model.starts_with(folder(file));
        let place = if is_above { 1 + folder(file).len() } else { 0 };
        let words = |name: &str| name.split(['-', '.']).map(str::to_owned).collect::<Vec<_>>();
        let (theirs, ours) = (words(name), words(&own_name));
        let start = theirs.iter().zip(&ours).take_while(|(a, b)| a == b).count();
        let end = theirs.iter().rev().zip(ours.iter().rev()).take_while(|(a, b)| a == b).count();
        // Failing the model's own type, Q8_0 is nearly as exact as F16 and twice as fast.
        let rank = (place, start, end, name.contains("q8_0"), std::cmp::Reverse(file));
        (is_above || folder(file).eq_ignore_ascii_case("mtp/")).then_some(rank)
    };
    files.iter().filter_map(|file| rank(file)).max().map(|(.., file)| file.0)
}

pub(crate) fn base_name(path: &str) -> &str {
    path.rsplit('/').next().unwrap_or(path)
}

/// The name of the file that `file` is a raw part of, or else its own.
fn whole_name(file: &str) -> &str {
    PartName::parse(file).map_or(file, |part| part.whole())
}

/// Whether a GGUF file is a vision projector (mmproj), a draft model or an importance matrix.
pub(crate) fn is_sidecar(file: &str) -> bool {
    let name = base_name(file).to_ascii_lowercase();
    // A model that was quantized with an importance matrix may say so after its type.
    let has_type = (1..=8).any(|bits| name.contains(&format!("q{bits}_")));
    name.contains("mmproj")
        || DRAFT_MARKS.iter().any(|mark| name.starts_with(mark))
        || name.starts_with("imatrix")
        || (name.ends_with("imatrix.gguf") && !has_type)
}

/// Whether a draft's mark is inside the name. `MTP` in capitals is how whole models say that they keep that block.
fn may_be_draft(file: &str) -> bool {
    let name = base_name(file).replace("MTP", "").to_ascii_lowercase();
    DRAFT_MARKS.iter().any(|mark| name.contains(mark))
}

/// Each GGUF model by its first shard.
pub(crate) fn gguf_models(files: &[String]) -> Vec<String> {
    let candidates =
        files.iter().map(|file| whole_name(file)).filter(|file| has_suffix(file, ".gguf") && !is_sidecar(file));
    let first_shard = |file: &str| ShardName::parse(file).map_or_else(|| file.to_owned(), |name| name.sibling(1));
    let mut models: Vec<String> = candidates.map(first_shard).collect();
    // If every file has such a mark, it is part of the model's own name.
    if !models.iter().all(|model| may_be_draft(model)) {
        models.retain(|model| !may_be_draft(model));
    }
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
    let modules = files.iter().map(String::as_str).filter(|file| is_in_module(file, CONFIG));
    let dense = files.iter().map(String::as_str).filter(|file| is_in_module(file, "model.safetensors"));
    let small = [CONFIG].iter().chain(COMPANIONS).copied().filter(present).chain(modules).chain(dense);
    (present(&CONFIG) && !weights.is_empty()).then(|| small.chain(weights).map(str::to_owned).collect())
}

/// sentence-transformers saves each module in a numbered folder, such as `1_Pooling`.
fn is_in_module(file: &str, name: &str) -> bool {
    let Some((folder, _)) = file.split_once('/').filter(|&(_, rest)| rest == name) else { return false };
    folder.split_once('_').is_some_and(|(number, _)| number.parse::<u8>().is_ok())
}

fn why_no_model(files: &[String]) -> &'static str {
    let any = |suffix| files.iter().any(|file| has_suffix(file, suffix));
    if any(".gguf") {
        "its GGUF files are draft models, vision projectors (mmproj) or importance matrices, which need a main model"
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
    fn drafts_and_other_sidecars_are_not_models() {
        for sidecar in [
            "eagle3-m-Q4_K_M",
            "DFlash-m-Q4_K_M",
            "x/dspark-m-F16",
            "MTP-m-Q8_0",
            "m-mtp-Q4_K_M",
            "m-EAGLE3-Q8_0",
            "m-imatrix",
        ] {
            assert_eq!(chosen(&format!("{sidecar}.gguf m-MXFP4.gguf"), None), "m-MXFP4.gguf", "{sidecar}");
        }
        assert!(chosen("eagle3-m-Q8_0.gguf m-MXFP4.gguf", Some("Q8_0")).contains("has no Q8_0"));
        assert!(chosen("eagle3-m-Q8_0.gguf", None).contains("draft models"));
        assert_eq!(chosen("eagle3-m.gguf m.gguf", Some("eagle3-m.gguf")), "eagle3-m.gguf");
    }

    #[test]
    fn models_with_such_words_in_their_names_are_still_found() {
        for model in ["m-MTP-Q4_K_M.gguf", "m-imatrix-Q4_K_M.gguf", "m-Q4_K_M-imatrix.gguf"] {
            assert_eq!(chosen(&format!("{model} m-F16.gguf"), None), model);
        }
        assert_eq!(chosen("m-mtp-Q4_K_M.gguf m-mtp-Q8_0.gguf mtp-m-Q4_K_M.gguf", None), "m-mtp-Q4_K_M.gguf");
    }

    #[test]
    fn the_closest_mtp_file_is_taken() {
        let found = |files: &str, model| {
            let files: Vec<String> = files.split(' ').map(str::to_owned).collect();
            mtp_file(&files, model).unwrap_or("none").to_owned()
        };
        let files = "mtp-m-4B-F16.gguf mtp-m-4B-Q4_0.gguf mtp-m-4B-Q8_0.gguf mtp-m-9B-Q4_K_M.gguf";
        assert_eq!(found(files, "m-4B-Q4_0.gguf"), "mtp-m-4B-Q4_0.gguf");
        assert_eq!(found(files, "Q4/m-4B-Q4_K_M.gguf"), "mtp-m-4B-Q8_0.gguf");
        assert_eq!(found("mtp-m.gguf a/mtp-m.gguf b/mtp-m.gguf", "b/m.gguf"), "b/mtp-m.gguf");
        assert_eq!(found("MTP/mtp-m.gguf", "m.gguf"), "MTP/mtp-m.gguf");
        assert_eq!(found("a/mtp-m.gguf m-MTP.gguf mtp-m.txt", "m.gguf"), "none");
    }

    #[test]
    fn raw_parts_count_as_one_model_unless_they_have_been_joined() {
        let parts = "m.Q8_0.gguf.part1of2 m.Q8_0.gguf.part2of2";
        for selector in [None, Some("Q8_0"), Some("m.Q8_0.gguf")] {
            assert_eq!(chosen(parts, selector), "m.Q8_0.gguf.part1of2");
            assert_eq!(chosen(&format!("{parts} m.Q8_0.gguf"), selector), "m.Q8_0.gguf");
        }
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
