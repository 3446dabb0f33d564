//! Reads `tokenizer.json`. GGUF can only name a pipeline, so each step must be one that a name stands for.

use std::collections::HashMap;

use packwise_gguf::Strings;
use serde_json::Value;

use super::{Token, Vocabulary};
use crate::keys;
use crate::tokenizer::Kind;
use crate::tokenizer::pretokenizers::{self, Pretokenizer};
use crate::tokenizer::spelling::{SPACE_MARK, fallback_byte};

pub(super) fn read(described: &Value, is_gemma4: bool) -> Result<Vocabulary, String> {
    let model = &described["model"];
    // Old files leave the type out.
    let implied = if model["merges"].is_array() { "BPE" } else { "WordPiece" };
    let mut vocabulary = Vocabulary::default();
    match model["type"].as_str().unwrap_or(implied) {
        "WordPiece" => wordpiece(described, &mut vocabulary)?,
        "BPE" if model["byte_fallback"] == true => characters(described, is_gemma4, &mut vocabulary)?,
        "BPE" => byte_level(described, &mut vocabulary)?,
        other => return Err(format!("{other} tokenizers are not supported; BPE and WordPiece are")),
    }
    Ok(vocabulary)
}

/// The tokens that the post-processor puts before and after a text, or `None` if there is no file to say.
pub(super) fn frame(described: &Value) -> Result<Option<[Option<String>; 2]>, String> {
    if described.is_null() {
        return Ok(None);
    }
    let mut frame = [None, None];
    for step in steps(&described["post_processor"], "processors") {
        match step["type"].as_str() {
            Some("ByteLevel") => {}
            Some("BertProcessing" | "RobertaProcessing") => frame = ["cls", "sep"].map(|end| step[end][0].as_str()),
            Some("TemplateProcessing") => {
                let parts = step["single"].as_array().into_iter().flatten();
                frame = match parts.map(|part| part["SpecialToken"]["id"].as_str()).collect::<Vec<_>>()[..] {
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
    Ok(Some(frame.map(|token| token.map(str::to_owned))))
}

/// The steps of one stage of the pipeline, which may be absent, single, or a sequence listed under `list`.
fn steps<'a>(stage: &'a Value, list: &str) -> Vec<&'a Value> {
    match stage[list].as_array() {
        Some(inner) => inner.iter().flat_map(|step| steps(step, list)).collect(),
        None if stage.is_null() => Vec::new(),
        None => vec![stage],
    }
}

fn unsupported(stage: &str, step: &Value) -> String {
    format!("GGUF has no way to describe its {stage}, {step}")
}

fn put_tokens(model: &Value, vocabulary: &mut Vocabulary, token: impl Fn(&str) -> Token) -> Result<(), String> {
    for (text, id) in model["vocab"].as_object().ok_or("it has no vocabulary")? {
        vocabulary.put(id.as_u64().ok_or_else(|| format!("the id of {text:?} is not a number"))?, token(text))?;
    }
    Ok(())
}

fn normal(text: &str) -> Token {
    Token { text: text.to_owned(), kind: Kind::Normal, score: 0.0 }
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

fn byte_level(described: &Value, vocabulary: &mut Vocabulary) -> Result<(), String> {
    // Qwen composes accents first. No GGUF runtime does, and nearly all text comes composed already.
    if let Some(step) = steps(&described["normalizer"], "normalizers").iter().find(|step| step["type"] != "NFC") {
        return Err(unsupported("normalizer", step));
    }
    let model = &described["model"];
    let whole_words = model["ignore_merges"] == true;
    let pretokenizer = recognise(&described["pre_tokenizer"], whole_words)
        .ok_or_else(|| unsupported("pre-tokenizer", &described["pre_tokenizer"]))?;
    vocabulary.metadata.set(keys::MODEL, "gpt2");
    vocabulary.metadata.set(keys::PRETOKENIZER, pretokenizer.names[0]);
    if pretokenizer.whole_words != whole_words {
        vocabulary.metadata.set(keys::WHOLE_WORDS, whole_words);
    }
    vocabulary.metadata.set(keys::MERGES, joined(&merges(model)?));
    put_tokens(model, vocabulary, normal)
}

/// Finds the named pre-tokenizer that cuts by the same patterns in the same order.
fn recognise(stage: &Value, whole_words: bool) -> Option<&'static Pretokenizer> {
    let (mut patterns, mut is_byte_level) = (Vec::new(), false);
    for step in steps(stage, "pretokenizers") {
        let behavior = (step["behavior"].as_str(), step["invert"] == true);
        patterns.extend(match (step["type"].as_str()?, behavior) {
            ("ByteLevel", _) if step["add_prefix_space"] != true => {
                is_byte_level = true;
                (step["use_regex"] != false).then_some(pretokenizers::GPT2)
            }
            ("Digits", _) if step["individual_digits"] == true => Some(pretokenizers::DIGIT),
            ("Digits", _) => Some(pretokenizers::DIGITS),
            ("Punctuation", (Some("Contiguous"), _)) => Some(pretokenizers::PUNCTUATION),
            ("Split", (Some("Isolated"), _) | (Some("Removed"), true)) => Some(step["pattern"]["Regex"].as_str()?),
            _ => return None,
        });
    }
    let respell = |pattern: &&str| {
        let contractions =
            ("(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])", "(?i:'s|'t|'re|'ve|'m|'ll|'d)");
        pattern.replace('\r', r"\r").replace('\n', r"\n").replace(contractions.0, contractions.1)
    };
    let patterns: Vec<String> = patterns.iter().map(respell).collect();
    let alike = pretokenizers::ALL.iter().filter(|known| is_byte_level && known.patterns == patterns);
    alike.min_by_key(|known| known.whole_words != whole_words)
}

/// BPE over characters with bytes as a fallback: SentencePiece as `tokenizers` writes it.
fn characters(described: &Value, is_gemma4: bool, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let mut space_prefix = false;
    let (normalizer, pre_tokenizer) = (&described["normalizer"], &described["pre_tokenizer"]);
    for step in [steps(normalizer, "normalizers"), steps(pre_tokenizer, "pretokenizers")].concat() {
        match step["type"].as_str() {
            Some("Prepend") if step["prepend"] == SPACE_MARK => space_prefix = true,
            Some("Metaspace") => space_prefix = step["prepend_scheme"] != "never" && step["add_prefix_space"] != false,
            Some("Replace") if step["pattern"]["String"] == " " && step["content"] == SPACE_MARK => {}
            // Gemma splits at spaces after it has replaced them all.
            Some("Split") if step["pattern"]["String"] == " " => {}
            _ => return Err(unsupported("normalizer or pre-tokenizer", step)),
        }
    }
    let model = &described["model"];
    let merges = merges(model)?;
    let keeps_merges = is_gemma4 && !space_prefix;
    vocabulary.has_scores = !keeps_merges;
    vocabulary.metadata.set(keys::MODEL, if keeps_merges { "gemma4" } else { "llama" });
    vocabulary.metadata.set(keys::SPACE_PREFIX, space_prefix);
    if keeps_merges {
        vocabulary.metadata.set(keys::MERGES, joined(&merges));
    }
    // A token is as good as the earliest merge that makes it.
    let earliest: HashMap<String, usize> =
        merges.iter().enumerate().rev().map(|(rank, &(left, right))| ([left, right].concat(), rank)).collect();
    put_tokens(model, vocabulary, |text| Token {
        text: text.to_owned(),
        kind: if fallback_byte(text).is_some() { Kind::Byte } else { Kind::Normal },
        score: -(*earliest.get(text).unwrap_or(&merges.len()) as f32),
    })
}

fn wordpiece(described: &Value, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let (normalizer, model) = (&described["normalizer"], &described["model"]);
    let cleans = normalizer["clean_text"] != false && normalizer["handle_chinese_chars"] != false;
    if normalizer["type"] != "BertNormalizer" || !cleans {
        return Err(unsupported("normalizer", normalizer));
    }
    if described["pre_tokenizer"]["type"] != "BertPreTokenizer" {
        return Err(unsupported("pre-tokenizer", &described["pre_tokenizer"]));
    }
    let lowercase = normalizer["lowercase"] != false;
    vocabulary.metadata.set(keys::MODEL, "bert");
    vocabulary.metadata.set(keys::LOWERCASE, lowercase);
    vocabulary.metadata.set(keys::STRIP_ACCENTS, normalizer["strip_accents"].as_bool().unwrap_or(lowercase));
    if let Some(unknown) = model["unk_token"].as_str().and_then(|token| model["vocab"][token].as_u64()) {
        vocabulary.metadata.set(keys::UNKNOWN, unknown as u32);
    }
    // GGUF marks the pieces that start a word, where BERT marks the others.
    let continuing = model["continuing_subword_prefix"].as_str().unwrap_or("##");
    put_tokens(model, vocabulary, |text| match text.strip_prefix(continuing).filter(|rest| !rest.is_empty()) {
        Some(rest) => normal(rest),
        None => normal(&format!("{SPACE_MARK}{text}")),
    })
}
