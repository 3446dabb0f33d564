//! Reads `tokenizer.model`, SentencePiece's protocol buffer. Only a few fields matter, so it is decoded by hand.

use super::{Token, Vocabulary};
use crate::keys;
use crate::tokenizer::TokenType;

const DAMAGED: &str = "it is not a SentencePiece model, or it is incomplete";
const UNIGRAM: u64 = 1;
const BPE: u64 = 2;

pub(super) fn read(bytes: &[u8]) -> Result<Vocabulary, String> {
    let mut vocabulary = Vocabulary { has_scores: true, ..Vocabulary::default() };
    let (mut algorithm, mut space_prefix, mut collapses_whitespace) = (UNIGRAM, true, true);
    let mut character_map: &[u8] = &[];
    for (section, value) in fields(bytes).ok_or(DAMAGED)? {
        let (1..=3, Field::Bytes(message)) = (section, value) else { continue };
        let mut token = Token { text: String::new(), token_type: TokenType::Normal, score: 0.0 };
        for (number, value) in fields(message).ok_or(DAMAGED)? {
            // In sentencepiece_model.proto, section 1 is a piece, 2 the trainer's spec and 3 the normalizer's.
            match (section, number, value) {
                (1, 1, Field::Bytes(text)) => token.text = String::from_utf8(text.into()).map_err(|_| DAMAGED)?,
                (1, 2, Field::Bytes(&[a, b, c, d])) => token.score = f32::from_le_bytes([a, b, c, d]),
                (1, 3, Field::Integer(kind)) => token.token_type = TokenType::from_number(kind as i64),
                (2, 3, Field::Integer(kind)) => algorithm = kind,
                (3, 2, Field::Bytes(bytes)) => character_map = bytes,
                (3, 3, Field::Integer(flag)) => space_prefix = flag != 0,
                (3, 4, Field::Integer(flag)) => collapses_whitespace = flag != 0,
                _ => {}
            }
        }
        if section == 1 {
            vocabulary.tokens.push(Some(token));
        }
    }
    if vocabulary.tokens.is_empty() {
        return Err(DAMAGED.into());
    }
    let first_of = |kind| vocabulary.tokens.iter().flatten().position(|token| token.token_type == kind);
    match (algorithm, first_of(TokenType::Unknown)) {
        (BPE, _) if character_map.is_empty() => vocabulary.metadata.set(keys::MODEL, "llama"),
        (BPE, _) => return Err("BPE models with a normalization rule other than identity are not supported".into()),
        (UNIGRAM, Some(unknown)) if first_of(TokenType::Byte).is_none() => {
            vocabulary.metadata.set(keys::MODEL, "t5");
            vocabulary.metadata.set(keys::UNKNOWN, unknown as u32);
            vocabulary.metadata.set(keys::CHARACTER_MAP, character_map.to_vec());
            vocabulary.metadata.set(keys::REMOVE_EXTRA_WHITESPACE, collapses_whitespace);
        }
        _ => return Err("only models of the type BPE, or Unigram without byte fallback, are supported".into()),
    }
    vocabulary.metadata.set(keys::SPACE_PREFIX, space_prefix);
    Ok(vocabulary)
}

enum Field<'a> {
    Integer(u64),
    /// A string, a message or a fixed-width number.
    Bytes(&'a [u8]),
}

fn fields(mut rest: &[u8]) -> Option<Vec<(u64, Field<'_>)>> {
    let mut fields = Vec::new();
    while !rest.is_empty() {
        let tag = varint(&mut rest)?;
        let length = match tag & 7 {
            0 => None,
            1 => Some(8),
            2 => Some(usize::try_from(varint(&mut rest)?).ok()?),
            5 => Some(4),
            _ => return None,
        };
        let value = match length {
            Some(length) => Field::Bytes(rest.split_off(..length)?),
            None => Field::Integer(varint(&mut rest)?),
        };
        fields.push((tag >> 3, value));
    }
    Some(fields)
}

fn varint(rest: &mut &[u8]) -> Option<u64> {
    let length = rest.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(rest.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7F)))
}
