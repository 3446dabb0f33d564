//! Builds a tokenizer from GGUF metadata. Where a key is absent, the default is the one that llama.cpp assumes,
//! because published files rely on it.

use aho_corasick::{AhoCorasick, MatchKind};
use packwise_gguf::{Metadata, Strings};

use super::pretokenizers::{self, Pretokenizer};
use super::splitter::RegexSplitter;
use super::string_index::StringIndex;
use super::wordpiece::WordPiece;
use super::{Algorithm, Bpe, SpecialToken, TokenType, Tokenizer};
use crate::{Error, keys};

/// End-of-generation tokens in any vocabulary that has them. Many files name only one as EOS, or type them as normal.
const EOG_TOKENS: &[&str] = &[
    "<|im_end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|eot|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<turn|>",
    "<|tool_response>",
    "<｜end▁of▁sentence｜>",
];

/// These end generation only if they are control tokens. In Gemma's and Qwen's vocabularies, `</s>` is a piece of HTML.
const EOG_CONTROL_TOKENS: &[&str] =
    &["</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"];

const NO_PRETOKENIZER: &str = "this file does not name its pre-tokenizer (tokenizer.ggml.pre), so a generic one is \
                               used and answers may be worse; convert the model again to fix that";

impl Tokenizer {
    /// The tokenizer that a file's metadata describes.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, Error> {
        let model = metadata.optional::<&str>(keys::MODEL)?.unwrap_or("none");
        if matches!(model, "none" | "no_vocab") {
            return Err(tokenizer_error("this file has no tokenizer, so it can take token ids but not text"));
        }
        let tokens = StringIndex::new(metadata.require::<&Strings>(keys::TOKENS)?.clone());
        let id = |key: &str, default: Option<u32>| token_id(metadata, key, default, tokens.len());
        let flag = |key: &str, default: bool| metadata.optional(key).map(|flag| flag.unwrap_or(default));

        let (mut warning, mut unknown) = (None, id(keys::UNKNOWN, None)?);
        let (mut bos, mut eos) = (id(keys::BOS, None)?, id(keys::EOS, None)?);
        let (mut add_bos, mut add_eos) = (flag(keys::ADD_BOS, true)?, flag(keys::ADD_EOS, false)?);
        let algorithm = match model {
            "gpt2" => {
                let name = metadata.optional::<&str>(keys::PRETOKENIZER)?.filter(|name| !name.is_empty());
                warning = name.is_none().then_some(NO_PRETOKENIZER);
                let pretokenizer = pretokenizer_named(name.unwrap_or("default"))?;
                add_bos = flag(keys::ADD_BOS, pretokenizer.adds_bos)?;
                bpe(metadata, pretokenizer, true)?
            }
            "gemma4" => {
                add_bos = true; // Early files say otherwise by mistake.
                bpe(metadata, &pretokenizers::LINES, false)?
            }
            "llama" => {
                (unknown, bos, eos) = (id(keys::UNKNOWN, Some(0))?, id(keys::BOS, Some(1))?, id(keys::EOS, Some(2))?);
                let scores = per_token(metadata, keys::SCORES, 0.0, tokens.len())?;
                let ranks = scores.into_iter().map(rank_of_score).collect();
                Algorithm::SentencePiece { ranks, space_prefix: flag(keys::SPACE_PREFIX, true)? }
            }
            "bert" => {
                let named = |token| tokens.find(token);
                (bos, eos) = (id(keys::BOS, named("[CLS]"))?, id(keys::SEPARATOR, named("[SEP]"))?);
                (add_bos, add_eos) = (true, true);
                unknown = id(keys::UNKNOWN, named("[UNK]"))?;
                let unknown =
                    unknown.ok_or_else(|| tokenizer_error(format!("the key {} is missing", keys::UNKNOWN)))?;
                let lowercase = flag(keys::LOWERCASE, true)?;
                Algorithm::WordPiece(WordPiece::new(lowercase, flag(keys::STRIP_ACCENTS, lowercase)?, unknown))
            }
            _ => {
                let known = "gpt2, llama, gemma4 and bert";
                return Err(tokenizer_error(format!("the tokenizer {model:?} is not supported; {known} are")));
            }
        };
        let added = |wanted: bool, token: Option<u32>, key: &str| match (wanted, token) {
            (true, None) => {
                Err(tokenizer_error(format!("the tokenizer adds a token to every text, but {key} is missing")))
            }
            _ => Ok(token.filter(|_| wanted)),
        };
        let (added_bos, added_eos) = (added(add_bos, bos, keys::BOS)?, added(add_eos, eos, keys::EOS)?);

        let token_types = per_token(metadata, keys::TOKEN_TYPES, TokenType::Normal as i64, tokens.len())?;
        let mut token_types: Vec<TokenType> = token_types.into_iter().map(TokenType::from_number).collect();
        for id in EOG_TOKENS.iter().filter_map(|token| tokens.find(token)) {
            token_types[id as usize] = TokenType::Control;
        }
        let declared_ends = [eos, id(keys::EOT, None)?, id(keys::EOM, None)?].into_iter().flatten();
        let declared_ends = declared_ends.chain(metadata.optional::<Vec<u32>>(keys::EOS_IDS)?.unwrap_or_default());
        let end_ids = end_ids(declared_ends, &tokens, &token_types);

        let specials = specials(metadata, &tokens, &token_types)?;
        let special_matcher = (AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest))
            .build(specials.iter().map(|special| tokens.get(special.id)))
            .map_err(|error| tokenizer_error(format!("the tokenizer has too many special tokens: {error}")))?;
        Ok(Self {
            tokens,
            token_types,
            algorithm,
            specials,
            special_matcher,
            bos,
            eos,
            unknown,
            added_bos,
            added_eos,
            end_ids,
            warning,
        })
    }
}

fn tokenizer_error(message: impl Into<String>) -> Error {
    Error::Tokenizer(message.into())
}

fn token_id(metadata: &Metadata, key: &str, default: Option<u32>, count: usize) -> Result<Option<u32>, Error> {
    match metadata.optional::<i64>(key)? {
        // Some converters write -1, signed or not, for "none".
        None | Some(-1 | 0xFFFF_FFFF) => Ok(default.filter(|&id| (id as usize) < count)),
        Some(id) if (0..count as i64).contains(&id) => Ok(Some(id as u32)),
        Some(id) => Err(tokenizer_error(format!("{key} is {id}, but the vocabulary has {count} tokens"))),
    }
}

fn per_token<T>(metadata: &Metadata, key: &str, default: T, count: usize) -> Result<Vec<T>, Error>
where
    T: Clone + for<'a> packwise_gguf::FromValue<'a>,
{
    let mut values: Vec<T> = metadata.optional(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() < count {
        return Err(tokenizer_error(format!(
            "{key} has {} items, but the vocabulary has {count} tokens",
            values.len()
        )));
    }
    values.truncate(count);
    Ok(values)
}

fn pretokenizer_named(name: &str) -> Result<&'static Pretokenizer, Error> {
    pretokenizers::ALL.iter().find(|pretokenizer| pretokenizer.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = pretokenizers::ALL.iter().flat_map(|pretokenizer| pretokenizer.names).copied().collect();
        tokenizer_error(format!("the pre-tokenizer {name:?} is not supported; these are: {}", known.join(", ")))
    })
}

fn bpe(metadata: &Metadata, pretokenizer: &Pretokenizer, byte_level: bool) -> Result<Algorithm, Error> {
    Ok(Algorithm::Bpe(Bpe {
        merges: StringIndex::new(metadata.require::<&Strings>(keys::MERGES)?.clone()),
        patterns: pretokenizer.patterns,
        splitter: RegexSplitter::new(pretokenizer.patterns),
        byte_level,
        ignore_merges: metadata.optional(keys::IGNORE_MERGES)?.unwrap_or(pretokenizer.ignore_merges),
    }))
}

/// Maps scores to integers in reverse order, so that the highest score has the lowest rank.
fn rank_of_score(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits(); // The sum turns -0 into 0.
    if bits >> 31 == 1 { bits } else { !bits & 0x7FFF_FFFF }
}

fn end_ids(declared: impl Iterator<Item = u32>, tokens: &StringIndex, token_types: &[TokenType]) -> Vec<u32> {
    let by_name = EOG_TOKENS.iter().chain(EOG_CONTROL_TOKENS).filter_map(|token| tokens.find(token));
    let by_name = by_name.filter(|&id| token_types[id as usize] == TokenType::Control);
    // gpt-oss ends each of a turn's several messages with <|end|>, and the turn with <|return|> or <|call|>.
    let harmony_end = tokens.find("<|return|>").and(tokens.find("<|end|>"));
    let mut ids = Vec::new();
    for id in declared.chain(by_name) {
        if (id as usize) < tokens.len() && Some(id) != harmony_end && !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}

fn specials(metadata: &Metadata, tokens: &StringIndex, token_types: &[TokenType]) -> Result<Vec<SpecialToken>, Error> {
    let lstrip_ids: Vec<u32> = metadata.optional(keys::LSTRIP_IDS)?.unwrap_or_default();
    let rstrip_ids: Option<Vec<u32>> = metadata.optional(keys::RSTRIP_IDS)?;
    // Phi-3's special tokens have `rstrip`. Other converters do not record that, so the model's name has to tell.
    let name = metadata.optional::<&str>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let special = |(id, token): (u32, &str)| SpecialToken {
        id,
        lstrip: lstrip_ids.contains(&id),
        rstrip: match &rstrip_ids {
            Some(ids) => ids.contains(&id),
            None => is_phi3 && !matches!(token, "<unk>" | "<s>" | "<|endoftext|>"),
        },
    };
    Ok(tokens
        .iter()
        .filter(|&(id, token)| token_types[id as usize].is_special() && !token.is_empty())
        .map(special)
        .collect())
}
