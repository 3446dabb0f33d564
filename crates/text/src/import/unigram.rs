//! Reads the Unigram model of a `tokenizer.json`.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::Value;

use super::json::{normalizers, steps, unsupported};
use super::{Token, Vocabulary};
use crate::keys;
use crate::tokenizer::TokenType;
use crate::tokenizer::byte_encoding::METASPACE;

pub(super) fn read(tokenizer_json: &Value, vocabulary: &mut Vocabulary) -> Result<(), String> {
    let model = &tokenizer_json["model"];
    if model["byte_fallback"] == true {
        return Err("Unigram tokenizers with byte fallback are not supported".into());
    }
    let mut pipeline = [normalizers(tokenizer_json), steps(&tokenizer_json["pre_tokenizer"], "pretokenizers")].concat();
    let metaspace = pipeline.pop().unwrap_or(&Value::Null);
    let is_usual = metaspace["replacement"] == METASPACE && metaspace["split"] != false;
    if metaspace["type"] != "Metaspace" || !is_usual || metaspace["prepend_scheme"] == "first" {
        return Err(unsupported("pre-tokenizer", &tokenizer_json["pre_tokenizer"]));
    }
    let space_prefix = metaspace["prepend_scheme"] != "never" && metaspace["add_prefix_space"] != false;

    let (metadata, mut collapses_whitespace) = (&mut vocabulary.metadata, false);
    let mut pipeline = pipeline.into_iter().peekable();
    if pipeline.next_if(|step| step["type"] == "Lowercase").is_some() {
        metadata.set(keys::LOWERCASE, true);
    }
    if let Some(step) = pipeline.next_if(|step| step["type"] == "Precompiled") {
        let bytes = BASE64_STANDARD.decode(step["precompiled_charsmap"].as_str().unwrap_or_default());
        metadata.set(keys::CHARACTER_MAP, bytes.map_err(|error| format!("its character map is not base64: {error}"))?);
    }
    // transformers has written SentencePiece's `remove_extra_whitespaces` in all these ways.
    for step in pipeline {
        let is_run = matches!(step["pattern"]["Regex"].as_str(), Some(" {2,}" | r"\s+"));
        collapses_whitespace = match step["type"].as_str() {
            Some("Replace") if is_run && (step["content"] == " " || step["content"] == METASPACE) => true,
            Some("WhitespaceSplit") if space_prefix => true,
            Some("Strip") => true,
            _ => return Err(unsupported("normalizer or pre-tokenizer", step)),
        };
    }
    metadata.set(keys::MODEL, "t5");
    metadata.set(keys::SPACE_PREFIX, space_prefix);
    metadata.set(keys::REMOVE_EXTRA_WHITESPACE, collapses_whitespace);
    let unknown = model["unk_id"].as_u64().ok_or("its Unigram model has no unk_id")?;
    metadata.set(keys::UNKNOWN, unknown as u32);

    vocabulary.has_scores = true;
    for (id, entry) in (0..).zip(model["vocab"].as_array().ok_or("it has no vocabulary")?) {
        let piece = entry[0].as_str().zip(entry[1].as_f64());
        let (text, score) = piece.ok_or_else(|| format!("the token {entry} is not a text and a score"))?;
        let token_type = if id == unknown { TokenType::Unknown } else { TokenType::Normal };
        vocabulary.insert(id, Token { text: text.to_owned(), token_type, score: score as f32 })?;
    }
    Ok(())
}
