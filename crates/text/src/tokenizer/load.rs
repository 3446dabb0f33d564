//! Builds a tokenizer from GGUF metadata. Where a key is absent, the default is the one that llama.cpp assumes,
//! because published files rely on it.

use aho_corasick::{AhoCorasick, MatchKind};
use packwise_gguf::{Metadata, Strings};

use super::indexed::Indexed;
use super::pretokenizers::{self, Pretokenizer};
use super::splitter::Splitter;
use super::wordpiece::WordPiece;
use super::{Algorithm, Kind, Pairs, Special, Tokenizer};
use crate::{Error, keys};

/// These end a turn in any vocabulary that has them. Many files name only one as EOS, or mark them as plain tokens.
const TURN_ENDS: &[&str] = &[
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

/// These end a turn only as control tokens. In Gemma's and Qwen's vocabularies, `</s>` is a piece of HTML.
const CONTROL_ENDS: &[&str] =
    &["</s>", "<eos>", "<EOT>", "[EOT]", "[EOS]", "<|fim_pad|>", "<|repo_name|>", "<|file_sep|>"];

const NO_PRETOKENIZER: &str = "this file does not name its pre-tokenizer (tokenizer.ggml.pre), so a generic one is \
                               used and answers may be worse; convert the model again to mend that";

impl Tokenizer {
    /// The tokenizer that a file's metadata describes.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, Error> {
        let model = metadata.optional::<&str>(keys::MODEL)?.unwrap_or("none");
        if matches!(model, "none" | "no_vocab") {
            return Err(refusal("this file has no tokenizer, so it can take token ids but not text"));
        }
        let tokens = Indexed::new(metadata.require::<&Strings>(keys::TOKENS)?.clone());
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
                pairs(metadata, pretokenizer, true)?
            }
            "gemma4" => {
                add_bos = true; // Early files say otherwise by mistake.
                pairs(metadata, &pretokenizers::LINES, false)?
            }
            "llama" => {
                (unknown, bos, eos) = (id(keys::UNKNOWN, Some(0))?, id(keys::BOS, Some(1))?, id(keys::EOS, Some(2))?);
                let scores = per_token(metadata, keys::SCORES, 0.0, tokens.len())?;
                let ranks = scores.into_iter().map(rank_of_score).collect();
                Algorithm::Scored { ranks, space_prefix: flag(keys::SPACE_PREFIX, true)? }
            }
            "bert" => {
                let named = |token| tokens.find(token);
                (bos, eos) = (id(keys::BOS, named("[CLS]"))?, id(keys::SEPARATOR, named("[SEP]"))?);
                (add_bos, add_eos) = (true, true);
                unknown = id(keys::UNKNOWN, named("[UNK]"))?;
                let unknown = unknown.ok_or_else(|| refusal(format!("the key {} is missing", keys::UNKNOWN)))?;
                let lowercase = flag(keys::LOWERCASE, true)?;
                Algorithm::WordPiece(WordPiece::new(lowercase, flag(keys::STRIP_ACCENTS, lowercase)?, unknown))
            }
            _ => {
                let known = "gpt2, llama, gemma4 and bert";
                return Err(refusal(format!("the tokenizer {model:?} is not supported; {known} are")));
            }
        };
        let added = |wanted: bool, token: Option<u32>, key: &str| match (wanted, token) {
            (true, None) => Err(refusal(format!("the tokenizer adds a token to every text, but {key} is missing"))),
            _ => Ok(token.filter(|_| wanted)),
        };
        let (first, last) = (added(add_bos, bos, keys::BOS)?, added(add_eos, eos, keys::EOS)?);

        let kinds = per_token(metadata, keys::KINDS, Kind::Normal as i64, tokens.len())?;
        let mut kinds: Vec<Kind> = kinds.into_iter().map(Kind::from_number).collect();
        for id in TURN_ENDS.iter().filter_map(|token| tokens.find(token)) {
            kinds[id as usize] = Kind::Control;
        }
        let declared_ends = [eos, id(keys::END_OF_TURN, None)?, id(keys::END_OF_MESSAGE, None)?].into_iter().flatten();
        let declared_ends = declared_ends.chain(metadata.optional::<Vec<u32>>(keys::ALL_ENDS)?.unwrap_or_default());
        let end_ids = end_ids(declared_ends, &tokens, &kinds);

        let specials = specials(metadata, &tokens, &kinds)?;
        let special_finder = (AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest))
            .build(specials.iter().map(|special| tokens.get(special.id)))
            .map_err(|error| refusal(format!("the tokenizer has too many special tokens: {error}")))?;
        Ok(Self {
            tokens,
            kinds,
            algorithm,
            specials,
            special_finder,
            bos,
            eos,
            unknown,
            first,
            last,
            end_ids,
            warning,
        })
    }
}

fn refusal(message: impl Into<String>) -> Error {
    Error::Tokenizer(message.into())
}

fn token_id(metadata: &Metadata, key: &str, default: Option<u32>, count: usize) -> Result<Option<u32>, Error> {
    match metadata.optional::<i64>(key)? {
        // Some converters write -1, signed or not, for "none".
        None | Some(-1 | 0xFFFF_FFFF) => Ok(default.filter(|&id| (id as usize) < count)),
        Some(id) if (0..count as i64).contains(&id) => Ok(Some(id as u32)),
        Some(id) => Err(refusal(format!("{key} is {id}, but the vocabulary has {count} tokens"))),
    }
}

fn per_token<T>(metadata: &Metadata, key: &str, default: T, count: usize) -> Result<Vec<T>, Error>
where
    T: Clone + for<'a> packwise_gguf::FromValue<'a>,
{
    let mut values: Vec<T> = metadata.optional(key)?.unwrap_or_else(|| vec![default; count]);
    if values.len() < count {
        return Err(refusal(format!("{key} has {} items, but the vocabulary has {count} tokens", values.len())));
    }
    values.truncate(count);
    Ok(values)
}

fn pretokenizer_named(name: &str) -> Result<&'static Pretokenizer, Error> {
    pretokenizers::ALL.iter().find(|pretokenizer| pretokenizer.names.contains(&name)).ok_or_else(|| {
        let known: Vec<_> = pretokenizers::ALL.iter().flat_map(|pretokenizer| pretokenizer.names).copied().collect();
        refusal(format!("the pre-tokenizer {name:?} is not supported; these are: {}", known.join(", ")))
    })
}

fn pairs(metadata: &Metadata, pretokenizer: &Pretokenizer, byte_level: bool) -> Result<Algorithm, Error> {
    Ok(Algorithm::Pairs(Pairs {
        merges: Indexed::new(metadata.require::<&Strings>(keys::MERGES)?.clone()),
        patterns: pretokenizer.patterns,
        splitter: Splitter::new(pretokenizer.patterns),
        byte_level,
        whole_words: metadata.optional(keys::WHOLE_WORDS)?.unwrap_or(pretokenizer.whole_words),
    }))
}

/// An integer that falls as the score rises, and is equal for equal scores.
fn rank_of_score(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits(); // The sum turns -0 into 0.
    if bits >> 31 == 1 { bits } else { !bits & 0x7FFF_FFFF }
}

fn end_ids(declared: impl Iterator<Item = u32>, tokens: &Indexed, kinds: &[Kind]) -> Vec<u32> {
    let by_name = TURN_ENDS.iter().chain(CONTROL_ENDS).filter_map(|token| tokens.find(token));
    let by_name = by_name.filter(|&id| kinds[id as usize] == Kind::Control);
    // gpt-oss ends each of a turn's several messages with <|end|>, and the turn with <|return|> or <|call|>.
    let within_a_turn = tokens.find("<|return|>").and(tokens.find("<|end|>"));
    let mut ids = Vec::new();
    for id in declared.chain(by_name) {
        if (id as usize) < tokens.len() && Some(id) != within_a_turn && !ids.contains(&id) {
            ids.push(id);
        }
    }
    ids
}

fn specials(metadata: &Metadata, tokens: &Indexed, kinds: &[Kind]) -> Result<Vec<Special>, Error> {
    let strip_left: Vec<u32> = metadata.optional(keys::STRIP_LEFT)?.unwrap_or_default();
    let strip_right: Option<Vec<u32>> = metadata.optional(keys::STRIP_RIGHT)?;
    // Phi-3's special tokens swallow the whitespace after them, which other converters' files show only by name.
    let name = metadata.optional::<&str>("general.name")?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let special = |(id, token): (u32, &str)| Special {
        id,
        strips_left: strip_left.contains(&id),
        strips_right: match &strip_right {
            Some(ids) => ids.contains(&id),
            None => is_phi3 && !matches!(token, "<unk>" | "<s>" | "<|endoftext|>"),
        },
    };
    Ok(tokens.iter().filter(|&(id, token)| kinds[id as usize].is_special() && !token.is_empty()).map(special).collect())
}
