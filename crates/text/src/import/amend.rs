//! Changes to a GGUF file's vocabulary that leave its algorithm as it is.

use packwise_gguf::{KeyError, Metadata, Strings};

use crate::keys;
use crate::tokenizer::Kind;

/// A token that was added to a tokenizer: its id, its text, and whether it is special.
pub type AddedToken = (usize, String, bool);

/// Cuts or pads the vocabulary to `rows` tokens, and puts `added` in their places. Those beyond it are left out.
pub fn amend_vocabulary(metadata: &mut Metadata, rows: usize, added: &[AddedToken]) -> Result<(), KeyError> {
    let old: &Strings = metadata.require(keys::TOKENS)?;
    if (0..old.len()).any(|id| old.bytes(id) != old.get(id).map(str::as_bytes)) {
        let (expected, found) = ("all UTF-8 to be changed".into(), "a list with other bytes".into());
        return Err(KeyError::Mismatch { key: keys::TOKENS.into(), expected, found });
    }
    let token = |id| old.get(id).map_or_else(|| format!("[PAD{id}]"), str::to_owned);
    let mut tokens: Vec<String> = (0..rows).map(token).collect();
    let mut kinds: Vec<i32> = metadata.optional(keys::KINDS)?.unwrap_or_else(|| vec![Kind::Normal as i32; old.len()]);
    kinds.resize(rows, Kind::Unused as i32);
    for (id, text, is_special) in added.iter().filter(|(id, ..)| *id < rows) {
        tokens[*id] = text.clone();
        kinds[*id] = if *is_special { Kind::Control } else { Kind::UserDefined } as i32;
    }
    metadata.set(keys::TOKENS, tokens);
    metadata.set(keys::KINDS, kinds);
    if let Some(mut scores) = metadata.optional::<Vec<f32>>(keys::SCORES)? {
        scores.resize(rows, super::PADDING_SCORE);
        metadata.set(keys::SCORES, scores);
    }
    Ok(())
}
