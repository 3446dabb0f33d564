//! Reads `tokenizer.json`. GGUF stores only the name of a pipeline, so the steps must match a known one.

use std::collections::HashMap;

use packwise_gguf::{Metadata, Strings};
use serde_json::Value;

use super::{Token, Vocabulary};
use crate::keys;
use crate::tokenizer::TokenType;
use crate::tokenizer::byte_encoding::{METASPACE, parse_byte_fallback};
use crate::tokenizer::export::bpe_steps;
use crate::tokenizer::patterns;
use crate::tokenizer::pretokenizers::{self, Alphabet, Bos, Pretokenizer};

/// Parts of patterns as checkpoints may write them, and as `patterns` does. Each pair matches the same text.
const SPELLINGS: &[(&str, &str)] = &[
    ("\r", r"\r"),
    ("\n", r"\n"),
    ("(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"),
    (r"[^\r\n\p{L}\p{N}]?+\p{L}", r"[^\r\n\p{L}\p{N}]?\p{L}"),
    (r"[^\s\p{L}\p{N}]++[\r\n]*", r"[^\s\p{L}\p{N}]+[\r\n]*"),
    (r"[^(\s|[.,!?…。，、।۔،])]", r"[^(\s|.,!?…。，、।۔،)]"),
    (r"[^\n]+|[\n]+", patterns::LINES),
];

pub(super) fn read(tokenizer_json: &Value, is_gemma4: bool) -> Result<Vocabulary, String> {
    let model = &tokenizer_json["model"];
    // Old files leave the type out.
    let implied = match (model["merges"].is_array(), model["vocab"].is_array()) {
        (true, _) => "BPE",
        (_, true) => "Unigram",
        _ => "WordPiece",
    };
    let mut vocabulary = Vocabulary::default();
    match (model["type"].as_str().unwrap_or(implied), recognise_export(tokenizer_json, is_gemma4)) {
        ("WordPiece", _) => wordpiece(tokenizer_json, &mut vocabulary)?,
        ("Unigram", _) => super::unigram::read(tokenizer_json, &mut vocabulary)?,
        ("BPE", Some((pretokenizer, settings))) => {
            vocabulary.metadata = settings;
            bpe(model, pretokenizer, &mut vocabulary)?;
        }
        ("BPE", None) if model["byte_fallback"] == true => byte_fallback(tokenizer_json, is_gemma4, &mut vocabulary)?,
        ("BPE", None) => byte_level(tokenizer_json, &mut vocabulary)?,
        (other, _) => return Err(format!("{other} tokenizers are not supported; BPE, Unigram and WordPiece are")),
    }
    Ok(vocabulary)
}

/// The tokens that the post-processor puts before and after a text, or `None` if there is no file to say.
pub(super) fn bos_and_eos(tokenizer_json: &Value) -> Result<Option<[Option<String>; 2]>, String> {
    if tokenizer_json.is_null() {
        return Ok(None);
    }
    let mut bos_and_eos = [None, None];
    for step in steps(&tokenizer_json["post_processor"], "processors") {
        match step["type"].as_str() {
            Some("ByteLevel") => {}
            Some("BertProcessing" | "RobertaProcessing") => {
                bos_and_eos = ["cls", "sep"].map(|end| step[end][0].as_str())
            }
            Some("TemplateProcessing") => {
                let parts = step["single"].as_array().into_iter().flatten();
                bos_and_eos = match parts.map(|part| part["SpecialToken"]["id"].as_str()).collect::<Vec<_>>()[..] {
                    [None] => [None, None],
                    [first, None] => [first, None],
                    [None, last] => [None, last],
                    [first, None, last] => [first, last],
                    _ => return Err(unsupported("post-processor", step)),
                };
            }
            _ => return Err(unsupported("post-processor", step)),
        }
    }
    Ok(Some(bos_and_eos.map(|token| token.map(str::to_owned))))
}

/// Whether the post-processor puts two tokens between the texts of a pair.
pub(super) fn doubles_separator(tokenizer_json: &Value) -> bool {
    steps(&tokenizer_json["post_processor"], "processors").into_iter().any(|step| {
        let parts = step["pair"].as_array().into_iter().flatten().map(|part| part["SpecialToken"].is_object());
        let between = parts.skip_while(|&is_special| is_special).skip(1).take_while(|&is_special| is_special);
        step["type"] == "RobertaProcessing" || between.count() == 2
    })
}

/// The steps of one stage of the pipeline, which may be absent, single, or a sequence listed under `list`.
pub(super) fn steps<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    match stage[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

/// Whether the normalizer begins with NFC, which has a key of its own.
pub(super) fn has_nfc(tokenizer_json: &Value) -> bool {
    steps(&tokenizer_json["normalizer"], "normalizers").first().is_some_and(|step| step["type"] == "NFC")
}

/// The normalizer's steps after any NFC.
pub(super) fn normalizers(tokenizer_json: &Value) -> Vec<&Value> {
    steps(&tokenizer_json["normalizer"], "normalizers").split_off(has_nfc(tokenizer_json).into())
}

pub(super) fn unsupported(stage: &str, step: &Value) -> String {
    format!("GGUF has no way to describe its {stage}, {step}")
}

fn insert_tokens(model: &Value, vocabulary: &mut Vocabulary, token: impl Fn(&str) -> Token) -> Result<(), String> {
    for (text, id) in model["vocab"].as_object().ok_or("it has no vocabulary")? {
        vocabulary.insert(id.as_u64().ok_or_else(|| format!("the id of {text:?} is not a number"))?, token(text))?;
    }
    Ok(())
}

fn set_unknown(model: &Value, vocabulary: &mut Vocabulary) {
    if let Some(unknown) = model["unk_token"].as_str().and_then(|token| model["vocab"][token].as_u64()) {
        vocabulary.metadata.set(keys::UNKNOWN, unknown as u32);
    }
}

fn normal(text: &str) -> Token {
    Token { text: text.to_owned(), token_type: TokenType::Normal, score: 0.0 }
}

fn normal_or_byte(text: &str) -> Token {
    let token_type = if parse_byte_fallback(text).is_some() { TokenType::Byte } else { TokenType::Normal };
    Token { token_type, ..normal(text) }
}

/// Older files write a merge as "left right", newer ones as a pair.
fn merges(model: &Value) -> Result<Vec<(&str, &str)>, String> {
    for affix in ["continuing_subword_prefix", "end_of_word_suffix"] {
        if model[affix].as_str().is_some_and(|affix| !affix.is_empty()) {
            return Err(unsupported(affix, &model[affix]));
        }
    }
    fn halves(merge: &Value) -> Option<(&str, &str)> {
        merge.as_str().map_or_else(|| merge[0].as_str().zip(merge[1].as_str()), |text| text.split_once(' '))
    }
    let merges = model["merges"].as_array().into_iter().flatten();
    merges.map(|merge| halves(merge).ok_or_else(|| format!("the merge {merge} is not a pair"))).collect()
}

fn joined(merges: &[(&str, &str)]) -> Strings {
    merges.iter().map(|(left, right)| format!("{left} {right}")).collect()
}

fn byte_level(tokenizer_json: &Value, vocabulary: &mut Vocabulary) -> Result<(), String> {
    if let Some(step) = normalizers(tokenizer_json).first() {
        return Err(unsupported("normalizer", step));
    }
    let model = &tokenizer_json["model"];
    let pretokenizer = recognise(&tokenizer_json["pre_tokenizer"], model["ignore_merges"] == true)
        .ok_or_else(|| unsupported("pre-tokenizer", &tokenizer_json["pre_tokenizer"]))?;
    bpe(model, pretokenizer, vocabulary)
}

fn bpe(model: &Value, pretokenizer: &Pretokenizer, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let (name, ignore_merges) = (pretokenizer.names[0], model["ignore_merges"] == true);
    vocabulary.metadata.set(keys::MODEL, if matches!(name, "gemma4" | "whitespace") { name } else { "gpt2" });
    vocabulary.metadata.set(keys::PRETOKENIZER, name);
    if pretokenizer.ignore_merges != ignore_merges {
        vocabulary.metadata.set(keys::IGNORE_MERGES, ignore_merges);
    }
    vocabulary.metadata.set(keys::MERGES, joined(&merges(model)?));
    if pretokenizer.alphabet == Alphabet::Bytes {
        return insert_tokens(model, vocabulary, normal);
    }
    set_unknown(model, vocabulary);
    insert_tokens(model, vocabulary, normal_or_byte)
}

/// Finds the named pre-tokenizer that splits bytes by the same patterns in the same order.
fn recognise(stage: &Value, ignore_merges: bool) -> Option<&'static Pretokenizer> {
    let (mut found, mut is_byte_level) = (Vec::new(), false);
    for step in steps(stage, "pretokenizers") {
        let behavior = (step["behavior"].as_str(), step["invert"] == true);
        found.extend(match (step["type"].as_str()?, behavior) {
            ("ByteLevel", _) if step["add_prefix_space"] != true => {
                is_byte_level = true;
                (step["use_regex"] != false).then_some(patterns::GPT2)
            }
            ("Digits", _) if step["individual_digits"] == true => Some(patterns::DIGIT),
            ("Digits", _) => Some(patterns::DIGITS),
            ("Punctuation", (Some("Contiguous"), _)) => Some(patterns::PUNCTUATION),
            ("Punctuation", (Some("Isolated"), _)) => Some(patterns::PUNCTUATION_MARK),
            ("Split", (Some("Isolated"), _) | (Some("Removed"), true)) => Some(step["pattern"]["Regex"].as_str()?),
            _ => return None,
        });
    }
    let respell = |pattern: &str| SPELLINGS.iter().fold(pattern.to_owned(), |text, (from, to)| text.replace(from, to));
    let mut found: Vec<String> = found.into_iter().map(respell).collect();
    // DeepSeek LLM has no token of several digits, so it does not matter whether its last step parts them.
    if let [first @ .., last] = &mut found[..]
        && pretokenizers::DEEPSEEK_LLM.split_last().is_some_and(|(_, known)| *known == *first)
        && last == patterns::DIGIT
    {
        *last = patterns::DIGITS.into();
    }
    let is_plain = |known: &&Pretokenizer| known.alphabet == Alphabet::Bytes && known.replacements.is_empty();
    let mut alike = pretokenizers::ALL.iter().filter(is_plain).filter(|known| is_byte_level && known.patterns == found);
    // Other names that differ only in `ignore_merges` are too new for most runtimes.
    let first = alike.next()?;
    Some(if first.ignore_merges && !ignore_merges { alike.next().unwrap_or(first) } else { first })
}

/// Recognises the steps that `Tokenizer::to_tokenizer_json` writes for the pre-tokenizers that do more than split
/// bytes, and gives the further keys that they need.
fn recognise_export(tokenizer_json: &Value, is_gemma4: bool) -> Option<(&'static Pretokenizer, Metadata)> {
    let mut normalizers = normalizers(tokenizer_json);
    let lowercase = normalizers.first().is_some_and(|step| step["type"] == "Lowercase");
    let found = [normalizers.split_off(lowercase.into()), steps(&tokenizer_json["pre_tokenizer"], "pretokenizers")];
    let prefixes_text = found[1].first().is_some_and(|step| step["type"] == "Metaspace");
    let matches = |known: &&Pretokenizer| {
        let takes_case =
            if known.alphabet == Alphabet::Characters { lowercase || !known.lowercase } else { !lowercase };
        takes_case
            && (known.alphabet != Alphabet::Bytes || !known.replacements.is_empty())
            && bpe_steps(known, prefixes_text)
                .iter()
                .zip(&found)
                .all(|(ours, found)| ours.iter().eq(found.iter().copied()))
    };
    let known =
        pretokenizers::ALL.iter().filter(matches).min_by_key(|known| (known.bos == Bos::Always) != is_gemma4)?;
    let mut settings = Metadata::new();
    if lowercase {
        settings.set(keys::LOWERCASE, true);
    }
    if prefixes_text {
        settings.set(keys::PREPEND_SCHEME, "first");
    }
    Some((known, settings))
}

/// BPE over characters with byte fallback: SentencePiece as `tokenizers` writes it.
fn byte_fallback(tokenizer_json: &Value, is_gemma4: bool, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let mut space_prefix = false;
    for step in [normalizers(tokenizer_json), steps(&tokenizer_json["pre_tokenizer"], "pretokenizers")].concat() {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == METASPACE => space_prefix = true,
            Some("Metaspace") => space_prefix = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == METASPACE => {}
            // Gemma splits at spaces after it has replaced them all.
            Some("Split") if step["pattern"]["String"] == " " => {}
            _ => return Err(unsupported("normalizer or pre-tokenizer", step)),
        }
    }
    let model = &tokenizer_json["model"];
    let merges = merges(model)?;
    let keeps_merges = is_gemma4 && !space_prefix;
    vocabulary.has_scores = !keeps_merges;
    vocabulary.metadata.set(keys::MODEL, if keeps_merges { "gemma4" } else { "llama" });
    vocabulary.metadata.set(keys::SPACE_PREFIX, space_prefix);
    if keeps_merges {
        vocabulary.metadata.set(keys::MERGES, joined(&merges));
    }
    // A token's score is minus the rank of the first merge that forms it.
    let earliest: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, &(left, right))| ([left, right].concat(), rank)).collect();
    insert_tokens(model, vocabulary, |text| Token {
        score: -(*earliest.get(text).unwrap_or(&merges.len()) as f32),
        ..normal_or_byte(text)
    })
}

fn wordpiece(tokenizer_json: &Value, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let model = &tokenizer_json["model"];
    let [normalizer] = normalizers(tokenizer_json)[..] else {
        return Err(unsupported("normalizer", &tokenizer_json["normalizer"]));
    };
    let cleans = normalizer["clean_text"] != false && normalizer["handle_chinese_chars"] != false;
    if normalizer["type"] != "BertNormalizer" || !cleans {
        return Err(unsupported("normalizer", normalizer));
    }
    if tokenizer_json["pre_tokenizer"]["type"] != "BertPreTokenizer" {
        return Err(unsupported("pre-tokenizer", &tokenizer_json["pre_tokenizer"]));
    }
    let lowercase = normalizer["lowercase"] != false;
    vocabulary.metadata.set(keys::MODEL, "bert");
    vocabulary.metadata.set(keys::LOWERCASE, lowercase);
    vocabulary.metadata.set(keys::STRIP_ACCENTS, normalizer["strip_accents"].as_bool().unwrap_or(lowercase));
    set_unknown(model, vocabulary);
    // GGUF marks the pieces that start a word, where BERT marks the others.
    let continuing = model["continuing_subword_prefix"].as_str().unwrap_or("##");
    insert_tokens(model, vocabulary, |text| match text.strip_prefix(continuing).filter(|rest| !rest.is_empty()) {
        Some(rest) => normal(rest),
        None => normal(&format!("{METASPACE}{text}")),
    })
}
