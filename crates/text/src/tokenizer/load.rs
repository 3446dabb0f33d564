//! Builds a tokenizer from GGUF metadata. Where a key is absent, the default is the one that llama.cpp assumes,
//! because published files rely on it.

use aho_corasick::{AhoCorasick, MatchKind};
use packwise_gguf::{Gguf, Metadata, Strings};

use super::bpe::Bpe;
use super::character_map::CharacterMap;
use super::pretokenizers::{self, Alphabet, Bos, Pretokenizer};
use super::string_index::StringIndex;
use super::unigram::Unigram;
use super::wordpiece::WordPiece;
use super::{Algorithm, Normalizer, SpecialToken, TokenType, Tokenizer, end_tokens, ollama};
use crate::{Error, keys};

const NO_PRETOKENIZER: &str = "this file does not name its pre-tokenizer (tokenizer.ggml.pre), so a generic one is \
                               used and answers may be worse; convert the model again to fix that";

impl Tokenizer {
    /// A file's tokenizer, without any tokens that the model has no embeddings for.
    pub fn from_gguf(file: &Gguf) -> Result<Self, Error> {
        let rows = file.tensor("token_embd.weight").and_then(|table| table.dims().get(1).copied());
        Self::load(file.metadata(), rows.unwrap_or(usize::MAX))
    }

    /// The tokenizer that a file's metadata describes.
    pub fn from_metadata(metadata: &Metadata) -> Result<Self, Error> {
        Self::load(metadata, usize::MAX)
    }

    fn load(metadata: &Metadata, rows: usize) -> Result<Self, Error> {
        let model = match metadata.optional::<&str>(keys::MODEL)?.unwrap_or("none") {
            "none" | "no_vocab" => {
                return Err(tokenizer_error("this file has no tokenizer, so it can take token ids but not text"));
            }
            "llama" if ollama::is_mislabelled_gemma4(metadata) => "gemma4",
            model => model,
        };
        let listed: &Strings = metadata.require(keys::TOKENS)?;
        let tokens =
            StringIndex::new(if listed.len() > rows { listed.iter().take(rows).collect() } else { listed.clone() });
        let token_types = per_token(metadata, keys::TOKEN_TYPES, TokenType::Normal as i64, tokens.len())?;
        let mut token_types: Vec<TokenType> = token_types.into_iter().map(TokenType::from_number).collect();
        let id = |key: &str, default: Option<u32>| {
            token_id(metadata, key, default, listed.len()).map(|id| id.filter(|&id| (id as usize) < rows))
        };
        let flag = |key: &str, default: bool| metadata.optional(key).map(|flag| flag.unwrap_or(default));

        let (mut warning, mut unknown) = (None, id(keys::UNKNOWN, None)?);
        let (mut bos, mut eos) = (id(keys::BOS, None)?, id(keys::EOS, None)?);
        let (mut add_bos, mut add_eos) = (flag(keys::ADD_BOS, true)?, flag(keys::ADD_EOS, false)?);
        let mut normalizer = Normalizer { nfc: flag(keys::NFC, false)?, lowercase: flag(keys::LOWERCASE, false)? };
        let algorithm = match model {
            "gpt2" | "gemma4" | "whitespace" => {
                let name = if model == "gpt2" { metadata.optional(keys::PRETOKENIZER)? } else { Some(model) };
                let implied = ollama::implied_pretokenizer(metadata, &tokens);
                let pretokenizer = match (name.filter(|name| !matches!(*name, "" | "default")), implied) {
                    (Some(name), _) => pretokenizer_named(name)?,
                    (None, Some(implied)) => implied,
                    (None, None) => {
                        warning = Some(NO_PRETOKENIZER);
                        pretokenizer_named("default")?
                    }
                };
                if pretokenizer.alphabet == Alphabet::Bytes {
                    ollama::check_byte_level(&tokens, &token_types)?;
                }
                // Ollama gives Phi-4 and OLMo 2 the name of Llama 3's pre-tokenizer, but they take no BOS.
                let by_default =
                    pretokenizer.bos == Bos::OnByDefault && implied.is_none_or(|it| it.bos == Bos::OnByDefault);
                add_bos = pretokenizer.bos == Bos::Always || flag(keys::ADD_BOS, by_default && bos.is_some())?;
                normalizer.lowercase |= pretokenizer.lowercase;
                Algorithm::Bpe(bpe(metadata, pretokenizer)?)
            }
            "llama" => {
                (unknown, bos, eos) = (id(keys::UNKNOWN, Some(0))?, id(keys::BOS, Some(1))?, id(keys::EOS, Some(2))?);
                let scores = per_token(metadata, keys::SCORES, 0.0, tokens.len())?;
                let ranks = scores.into_iter().map(rank_of_score).collect();
                Algorithm::SentencePiece { ranks, space_prefix: flag(keys::SPACE_PREFIX, !ollama::is_gemma(metadata))? }
            }
            "t5" => {
                (unknown, eos) = (id(keys::UNKNOWN, Some(2))?, id(keys::EOS, Some(1))?);
                (add_bos, add_eos) = (flag(keys::ADD_BOS, false)?, flag(keys::ADD_EOS, true)?);
                Algorithm::Unigram(unigram(metadata, &tokens, &token_types, unknown)?)
            }
            "bert" => {
                let named = |token| tokens.find(token);
                (bos, eos) = (id(keys::BOS, id(keys::CLS, named("[CLS]"))?)?, id(keys::SEPARATOR, named("[SEP]"))?);
                (add_bos, add_eos) = (true, true);
                unknown = id(keys::UNKNOWN, named("[UNK]"))?;
                let unknown = unknown.ok_or_else(no_unknown_token)?;
                // WordPiece changes the case itself, after it has stripped the accents.
                let lowercase = flag(keys::LOWERCASE, true)?;
                normalizer.lowercase = false;
                Algorithm::WordPiece(WordPiece::new(lowercase, flag(keys::STRIP_ACCENTS, lowercase)?, unknown))
            }
            _ => {
                let known = "gpt2, llama, gemma4, whitespace, t5 and bert";
                return Err(tokenizer_error(format!("the tokenizer {model:?} is not supported; {known} are")));
            }
        };
        if model != "bert" && flag(keys::STRIP_ACCENTS, false)? {
            return Err(tokenizer_error(format!("{} is supported for bert, and not for {model}", keys::STRIP_ACCENTS)));
        }
        let added = |wanted: bool, token: Option<u32>, key: &str| match (wanted, token) {
            (true, None) => {
                Err(tokenizer_error(format!("the tokenizer adds a token to every text, but {key} is missing")))
            }
            _ => Ok(token.filter(|_| wanted)),
        };
        let (added_bos, added_eos) = (added(add_bos, bos, keys::BOS)?, added(add_eos, eos, keys::EOS)?);
        let separator = id(keys::SEPARATOR, eos)?.filter(|_| added_eos.is_some());
        let second_separator = if doubles_separator(metadata, model)? { separator } else { None };

        if algorithm.alphabet() != Alphabet::Bytes {
            ollama::retype(metadata, model, &tokens, &mut token_types);
        }
        end_tokens::retype(&tokens, &mut token_types);
        let declared_ends = [eos, id(keys::EOT, None)?, id(keys::EOM, None)?];
        let end_ids = end_tokens::ids(metadata, &declared_ends, &tokens, &token_types)?;
        let suppressed_ids = metadata.optional::<Vec<i64>>(keys::SUPPRESSED_IDS)?.unwrap_or_default();

        let specials = specials(metadata, &tokens, &token_types)?;
        let special_matcher = (AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest))
            .build(specials.iter().map(|special| tokens.get(special.id)))
            .map_err(|error| tokenizer_error(format!("the tokenizer has too many special tokens: {error}")))?;
        Ok(Self {
            tokens,
            token_types,
            normalizer,
            algorithm,
            specials,
            special_matcher,
            bos,
            eos,
            unknown,
            added_bos,
            added_eos,
            second_separator,
            end_ids,
            suppressed_ids: suppressed_ids.into_iter().filter_map(|id| id.try_into().ok()).collect(),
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
    pretokenizers::named(name).ok_or_else(|| {
        let known: Vec<_> = pretokenizers::ALL.iter().flat_map(|pretokenizer| pretokenizer.names).copied().collect();
        tokenizer_error(format!("the pre-tokenizer {name:?} is not supported; these are: {}", known.join(", ")))
    })
}

fn bpe(metadata: &Metadata, pretokenizer: &'static Pretokenizer) -> Result<Bpe, Error> {
    let prefixes_text = match metadata.optional::<&str>(keys::PREPEND_SCHEME)? {
        None | Some("never") => false,
        Some("first" | "always") if pretokenizer.prefixes_lines => false,
        Some("first") if pretokenizer.alphabet == Alphabet::Metaspace => true,
        Some(scheme) => {
            let (key, name) = (keys::PREPEND_SCHEME, pretokenizer.names[0]);
            return Err(tokenizer_error(format!("{key} = {scheme:?} is not supported with the pre-tokenizer {name}")));
        }
    };
    let merges = StringIndex::new(metadata.require::<&Strings>(keys::MERGES)?.clone());
    let ignore_merges = metadata.optional(keys::IGNORE_MERGES)?.unwrap_or(pretokenizer.ignore_merges);
    Ok(Bpe::new(merges, pretokenizer, ignore_merges, prefixes_text))
}

fn no_unknown_token() -> Error {
    tokenizer_error(format!("the key {} is missing", keys::UNKNOWN))
}

fn unigram(
    metadata: &Metadata,
    tokens: &StringIndex,
    token_types: &[TokenType],
    unknown: Option<u32>,
) -> Result<Unigram, Error> {
    let scores = per_token(metadata, keys::SCORES, 0.0, tokens.len())?;
    let unknown = unknown.ok_or_else(no_unknown_token)?;
    let mut unigram = Unigram::new(tokens, token_types, &scores, unknown).map_err(tokenizer_error)?;
    unigram.space_prefix = metadata.optional(keys::SPACE_PREFIX)?.unwrap_or(false);
    unigram.collapses_whitespace = metadata.optional(keys::REMOVE_EXTRA_WHITESPACE)?.unwrap_or(false);
    // The bytes may be stored as signed.
    let bytes: Vec<i16> = metadata.optional(keys::CHARACTER_MAP)?.unwrap_or_default();
    if !bytes.is_empty() {
        let map = CharacterMap::new(bytes.into_iter().map(|byte| byte as u8).collect());
        let damaged = || tokenizer_error(format!("{} is damaged; convert the model again", keys::CHARACTER_MAP));
        unigram.character_map = Some(map.ok_or_else(damaged)?);
    }
    Ok(unigram)
}

/// RoBERTa and XLM-R put two separators between the texts of a pair. BERT and ModernBERT put one, whatever a file says.
fn doubles_separator(metadata: &Metadata, model: &str) -> Result<bool, Error> {
    if model == "bert" || metadata.optional(keys::ARCHITECTURE)? == Some("modern-bert") {
        return Ok(false);
    }
    let is_roberta = model == "t5" || metadata.optional(keys::PRETOKENIZER)? == Some("roberta-bpe");
    Ok(metadata.optional(keys::ADD_SEPARATOR)?.unwrap_or(is_roberta))
}

/// Maps scores to integers in reverse order, so that the highest score has the lowest rank.
fn rank_of_score(score: f32) -> u32 {
    let bits = (score + 0.0).to_bits(); // The sum turns -0 into 0.
    if bits >> 31 == 1 { bits } else { !bits & 0x7FFF_FFFF }
}

fn specials(metadata: &Metadata, tokens: &StringIndex, token_types: &[TokenType]) -> Result<Vec<SpecialToken>, Error> {
    let lstrip_ids: Option<Vec<u32>> = metadata.optional(keys::LSTRIP_IDS)?;
    let rstrip_ids: Option<Vec<u32>> = metadata.optional(keys::RSTRIP_IDS)?;
    // Phi-3's special tokens have `rstrip`, and some encoders' masks `lstrip`. Other converters do not record that, so
    // the name of the model or of its pre-tokenizer has to tell.
    let name = metadata.optional::<&str>(keys::NAME)?.unwrap_or_default().to_lowercase();
    let is_phi3 = name.contains("phi-3") || name.contains("phi3");
    let stripping_mask = match metadata.optional::<&str>(keys::PRETOKENIZER)? {
        Some("jina-v2-de" | "jina-v2-es" | "jina-v2-code" | "mmbert") => Some("<mask>"),
        _ => name.contains("modern-bert").then_some("[MASK]"),
    };
    let special = |(id, token): (u32, &str)| SpecialToken {
        id,
        lstrip: lstrip_ids.as_ref().map_or(stripping_mask == Some(token), |ids| ids.contains(&id)),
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
