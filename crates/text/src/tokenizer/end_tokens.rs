//! Finds the end-of-generation (EOG) tokens. Many files declare only one, so the others are found by their text, as
//! llama.cpp finds them.

use packwise_gguf::Metadata;

use super::TokenType;
use super::string_index::StringIndex;
use crate::{Error, keys};

/// These end generation in any vocabulary that has them, even if the file types them as normal.
const ENDS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<|calls|>",
    "<|flush|>",
    "<|ifm|im_end|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
    "[e~[",
];

/// These could be ordinary text, and end generation only if they are special tokens.
const ENDS_IF_SPECIAL: &[&str] = &["<eos>", "<EOT>", "_<EOT>", "[EOT]", "[EOS]"];

/// Three markers of fill-in-the-middle (FIM) end generation too: each one's key, and its text where the key is absent.
const FIM_ENDS: [(&str, &[&str]); 3] = [
    (keys::FIM_PADDING, &["<|fim_pad|>", "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]"]),
    (keys::FIM_REPOSITORY, &["<|fim_repo|>", "<|repo_name|>", "<fim-repo>", "<REPO>", "<reponame>"]),
    (keys::FIM_SEPARATOR, &["<|file_sep|>", "<|plamo:file_separator|>"]),
];

/// Markers of FIM that cannot be ordinary text, although older files type them as normal.
const FIM_MARKERS: &[&str] = &[
    "<|fim_prefix|>",
    "<|fim_suffix|>",
    "<|fim_middle|>",
    "<|fim_pad|>",
    "<|fim_repo|>",
    "<|repo_name|>",
    "<|file_sep|>",
    "<fim_prefix>",
    "<fim_suffix>",
    "<fim_middle>",
    "<fim_pad>",
    "<fim-prefix>",
    "<fim-suffix>",
    "<fim-middle>",
    "<fim-pad>",
    "<fim-repo>",
    "<|code_prefix|>",
    "<|code_suffix|>",
    "<|code_middle|>",
    "<|prefix|>",
    "<|suffix|>",
    "<|middle|>",
    "<｜fim▁begin｜>",
    "<｜fim▁hole｜>",
    "<｜fim▁end｜>",
];

/// Whether llama.cpp stops at this token without being told to.
pub(crate) fn is_well_known(token: &str) -> bool {
    ENDS.contains(&token) || ENDS_IF_SPECIAL.contains(&token) || token == "</s>"
}

/// Makes control tokens of the well-known ones.
pub(super) fn retype(tokens: &StringIndex, token_types: &mut [TokenType]) {
    for id in ENDS.iter().filter_map(|token| tokens.find(token)) {
        token_types[id as usize] = TokenType::Control;
    }
    for id in FIM_MARKERS.iter().filter_map(|token| tokens.find(token)) {
        if token_types[id as usize] == TokenType::Normal {
            token_types[id as usize] = TokenType::Control;
        }
    }
}

/// The `declared` ids, those that other keys list, and the well-known ones.
pub(super) fn ids(
    metadata: &Metadata,
    declared: &[Option<u32>],
    tokens: &StringIndex,
    token_types: &[TokenType],
) -> Result<Vec<u32>, Error> {
    let special = |token: &&str| tokens.find(token).filter(|&id| token_types[id as usize].is_special());
    let in_range = |id: i64| u32::try_from(id).ok().filter(|&id| (id as usize) < tokens.len());
    let mut found: Vec<u32> = declared.iter().flatten().copied().collect();
    found.extend(metadata.optional::<Vec<i64>>(keys::EOS_IDS)?.into_iter().flatten().filter_map(in_range));
    found.extend(ENDS.iter().chain(ENDS_IF_SPECIAL).filter_map(special));
    // `</s>` is a piece of HTML where it is normal, as in Qwen, and beside Gemma's `<eos>`, where it is user-defined.
    let is_end = |&id: &u32| token_types[id as usize] == TokenType::Control || tokens.find("<eos>").is_none();
    found.extend(special(&"</s>").filter(is_end));
    for (key, names) in FIM_ENDS {
        found.extend(metadata.optional::<i64>(key)?.and_then(in_range).or_else(|| names.iter().find_map(special)));
    }
    if metadata.optional(keys::PRETOKENIZER)? == Some("flint") {
        found.extend(["<|user|>", "<|observation|>"].iter().filter_map(special));
    }
    // gpt-oss and Solar end each of a turn's several messages with <|end|>, and the turn with another token.
    let message_end = tokens.find("<|return|>").or(tokens.find("<|flush|>")).and(tokens.find("<|end|>"));
    let mut seen = std::collections::HashSet::new();
    found.retain(|&id| Some(id) != message_end && seen.insert(id));
    Ok(found)
}
