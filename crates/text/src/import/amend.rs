//! Changes to a GGUF file's vocabulary that leave its algorithm as it is.

use packwise_gguf::{KeyError, Metadata, Strings};

use crate::keys;
use crate::tokenizer::TokenType;

/// A token that was added to a tokenizer: its id, its text, and whether it is special.
pub type AddedToken = (usize, String, bool);

/// Truncates or pads the vocabulary to `rows` tokens, and writes the `added` tokens whose ids are below `rows`.
pub fn amend_vocabulary(metadata: &mut Metadata, rows: usize, added: &[AddedToken]) -> Result<(), KeyError> {
    let old: &Strings = metadata.require(keys::TOKENS)?;
    if (0..old.len()).any(|id| old.bytes(id) != old.get(id).map(str::as_bytes)) {
        let (expected, found) = ("all UTF-8 to be changed".into(), "a list with other bytes".into());
        return Err(KeyError::Mismatch { key: keys::TOKENS.into(), expected, found });
    }
    let token = |id| old.get(id).map_or_else(|| format!("[PAD{id}]"), str::to_owned);
    let mut tokens: Vec<String> = (0..rows).map(token).collect();
    let mut token_types: Vec<i32> =
        metadata.optional(keys::TOKEN_TYPES)?.unwrap_or_else(|| vec![TokenType::Normal as i32; old.len()]);
    token_types.resize(rows, TokenType::Unused as i32);
    for (id, text, is_special) in added.iter().filter(|(id, ..)| *id < rows) {
        tokens[*id] = text.clone();
        token_types[*id] = if *is_special { TokenType::Control } else { TokenType::UserDefined } as i32;
    }
    metadata.set(keys::TOKENS, tokens);
    metadata.set(keys::TOKEN_TYPES, token_types);
    if let Some(mut scores) = metadata.optional::<Vec<f32>>(keys::SCORES)? {
        scores.resize(rows, super::PADDING_SCORE);
        metadata.set(keys::SCORES, scores);
    }
    Ok(())
}
