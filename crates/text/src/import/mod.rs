//! A checkpoint's tokenizer files as GGUF metadata.

mod amend;
mod generation;
mod json;
mod sentencepiece;
mod unigram;

use std::path::Path;

use packwise_gguf::{Metadata, Strings};
use serde_json::Value;

pub use self::amend::{AddedToken, amend_vocabulary};
pub use self::generation::amend_generation;
use crate::tokenizer::TokenType;
use crate::{Error, Tokenizer, keys};

/// A tokenizer cannot make the converter allocate more tokens than this.
const MAX_VOCAB_SIZE: usize = 1 << 24;
const PADDING_SCORE: f32 = -10_000.0;

#[derive(Clone)]
struct Token {
    text: String,
    token_type: TokenType,
    score: f32,
}

/// What the two file formats have in common.
#[derive(Default)]
struct Vocabulary {
    /// By id, which may leave gaps.
    tokens: Vec<Option<Token>>,
    /// The keys that belong to the algorithm.
    metadata: Metadata,
    has_scores: bool,
    /// The tokens that the post-processor adds before and after every text, if there is a `tokenizer.json`.
    bos_and_eos: Option<[Option<String>; 2]>,
}

impl Vocabulary {
    fn insert(&mut self, id: u64, token: Token) -> Result<(), String> {
        if id >= MAX_VOCAB_SIZE as u64 {
            return Err(format!("{:?} has the id {id}, and the limit is {MAX_VOCAB_SIZE}", token.text));
        }
        self.tokens.resize(self.tokens.len().max(id as usize + 1), None);
        self.tokens[id as usize] = Some(token);
        Ok(())
    }

    fn find(&self, text: &str) -> Option<u32> {
        self.tokens.iter().position(|token| token.as_ref().is_some_and(|token| token.text == text)).map(|id| id as u32)
    }
}

/// The `tokenizer.*` keys for the checkpoint in `folder`, from its `tokenizer.json` or `tokenizer.model` and the
/// configuration and chat template files beside them, and the `general.sampling.*` keys from its
/// `generation_config.json`.
///
/// `rows` is the height of the model's embedding matrix, which the vocabulary is padded to match.
pub fn import_tokenizer(folder: &Path, rows: usize) -> Result<Metadata, Error> {
    let files = CheckpointFiles(folder);
    let config = CheckpointConfig {
        tokenizer: files.json("tokenizer_config.json")?,
        token_map: files.json("special_tokens_map.json")?,
        model: files.json("config.json")?,
        generation: files.json("generation_config.json")?,
    };
    let tokenizer_json = files.json("tokenizer.json")?;
    let mut vocabulary = read_vocabulary(&files, &tokenizer_json, &config)?;
    let folder_error = |problem| files.error("", problem);
    add_tokens(&mut vocabulary, &tokenizer_json, &config, &files.json("added_tokens.json")?).map_err(folder_error)?;
    pad_vocabulary(&mut vocabulary, rows).map_err(folder_error)?;
    let special_ids = special_ids(&vocabulary, &config);
    let mut ends = end_ids(&vocabulary, &config);

    let mut metadata = vocabulary.metadata;
    let padding = |id| Token { text: format!("[PAD{id}]"), token_type: TokenType::Unused, score: PADDING_SCORE };
    let tokens: Vec<Token> = (0..).zip(vocabulary.tokens).map(|(id, token)| token.unwrap_or(padding(id))).collect();
    metadata.set(keys::TOKENS, Strings::from_iter(tokens.iter().map(|token| &token.text)));
    metadata.set(keys::TOKEN_TYPES, tokens.iter().map(|token| token.token_type as i32).collect::<Vec<_>>());
    if vocabulary.has_scores {
        metadata.set(keys::SCORES, tokens.iter().map(|token| token.score).collect::<Vec<_>>());
    }
    metadata.extend(special_ids);
    ends.extend(generation::stop_ids(&metadata, &config.generation).into_iter().flatten());
    generation::write_ends(&mut metadata, ends)?;
    let settings = generation::write_settings(&mut metadata, &config.generation);
    if let Some(warning) = settings.map_err(|problem| files.error("generation_config.json", problem))? {
        tracing::warn!("{warning}");
    }
    metadata.extend(templates(&files, &config.tokenizer)?);
    // Load it once, so that a bad tokenizer fails the conversion and not the first run.
    Tokenizer::from_metadata(&metadata).map_err(|error| folder_error(error.to_string()))?;
    Ok(metadata)
}

struct CheckpointFiles<'a>(&'a Path);

impl CheckpointFiles<'_> {
    fn error(&self, name: &str, problem: impl ToString) -> Error {
        Error::Checkpoint { path: self.0.join(name), problem: problem.to_string() }
    }

    fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        match std::fs::read(self.0.join(name)) {
            Ok(bytes) if bytes.starts_with(b"version https://git-lfs") => {
                Err(self.error(name, "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"))
            }
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.error(name, error)),
        }
    }

    fn text(&self, name: &str) -> Result<Option<String>, Error> {
        let Some(bytes) = self.bytes(name)? else { return Ok(None) };
        packwise_files::decode_text(&bytes).map(Some).map_err(|error| self.error(name, error))
    }

    /// An absent file reads as null, in which every lookup finds null.
    fn json(&self, name: &str) -> Result<Value, Error> {
        let Some(text) = self.text(name)? else { return Ok(Value::Null) };
        let parsed = packwise_files::parse_python_json(&text, |text| serde_json::from_str(text));
        parsed.map_err(|error| self.error(name, format!("it is not valid JSON: {error}")))
    }
}

/// The items of a list. Any other value but null is a list of one.
fn items(value: &Value) -> impl Iterator<Item = &Value> {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().filter(|item| !item.is_null())
}

/// A token is named by its text, or by an object that holds it.
fn token_text(entry: &Value) -> Option<&str> {
    entry.as_str().or(entry["content"].as_str())
}

struct CheckpointConfig {
    tokenizer: Value,
    token_map: Value,
    model: Value,
    generation: Value,
}

impl CheckpointConfig {
    /// The text of a special token, by its role, such as "bos".
    fn token(&self, role: &str) -> Option<&str> {
        let entries = [&self.tokenizer, &self.token_map].map(|file| &file[format!("{role}_token")]);
        entries.into_iter().flat_map(items).find_map(token_text)
    }

    /// The ids under a name, from `generation_config.json`, `config.json` and its `text_config`. Each may hold a list.
    fn ids(&self, name: &str) -> Vec<u64> {
        let files = [&self.generation, &self.model, &self.model["text_config"]];
        files.into_iter().flat_map(|file| items(&file[name])).filter_map(Value::as_u64).collect()
    }
}

fn read_vocabulary(
    files: &CheckpointFiles,
    tokenizer_json: &Value,
    config: &CheckpointConfig,
) -> Result<Vocabulary, Error> {
    let is_gemma4 = config.model["model_type"].as_str().is_some_and(|name| name.starts_with("gemma4"));
    // SentencePiece's own file has the true scores, which tokenizer.json keeps only as an order of merges.
    let wants_scores = tokenizer_json.is_null() || (tokenizer_json["model"]["byte_fallback"] == true && !is_gemma4);
    let mut vocabulary = match if wants_scores { files.bytes("tokenizer.model")? } else { None } {
        Some(bytes) => sentencepiece::read(&bytes).map_err(|problem| files.error("tokenizer.model", problem))?,
        None if tokenizer_json.is_null() => {
            let remedy = "load the tokenizer in transformers and call save_pretrained to write one";
            return Err(files.error("", format!("it has no tokenizer.json or tokenizer.model; {remedy}")));
        }
        None => json::read(tokenizer_json, is_gemma4).map_err(|problem| files.error("tokenizer.json", problem))?,
    };
    vocabulary.bos_and_eos =
        json::bos_and_eos(tokenizer_json).map_err(|problem| files.error("tokenizer.json", problem))?;
    if let Some([_, Some(_)]) = vocabulary.bos_and_eos {
        vocabulary.metadata.set(keys::ADD_SEPARATOR, json::doubles_separator(tokenizer_json));
    }
    if json::has_nfc(tokenizer_json) {
        vocabulary.metadata.set(keys::NFC, true);
    }
    // A Unigram model's `tokenizer.json` has the last word.
    let is_settled = tokenizer_json["model"]["vocab"].is_array();
    if vocabulary.has_scores && !is_settled && config.tokenizer["add_prefix_space"] == false {
        vocabulary.metadata.set(keys::SPACE_PREFIX, false);
    }
    Ok(vocabulary)
}

/// Reads added tokens from `added_tokens.json`, `tokenizer_config.json` and `tokenizer.json`. Later files win.
fn add_tokens(
    vocabulary: &mut Vocabulary,
    tokenizer_json: &Value,
    config: &CheckpointConfig,
    by_name: &Value,
) -> Result<(), String> {
    let mut added: std::collections::BTreeMap<u64, (&str, &Value)> = Default::default();
    for (text, id) in by_name.as_object().into_iter().flatten() {
        added.extend(id.as_u64().map(|id| (id, (text.as_str(), &Value::Null))));
    }
    let by_id = config.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed =
        tokenizer_json["added_tokens"].as_array().into_iter().flatten().map(|entry| (entry["id"].as_u64(), entry));
    for (id, entry) in by_id.map(|(id, entry)| (id.parse().ok(), entry)).chain(listed) {
        let (id, text) = id.zip(entry["content"].as_str()).ok_or(format!("the added token {entry} is malformed"))?;
        added.insert(id, (text, entry));
    }
    for (key, flag) in [(keys::LSTRIP_IDS, "lstrip"), (keys::RSTRIP_IDS, "rstrip")] {
        let ids: Vec<u32> = added.iter().filter(|(_, token)| token.1[flag] == true).map(|(&id, _)| id as u32).collect();
        if !ids.is_empty() {
            vocabulary.metadata.set(key, ids);
        }
    }
    for (id, (text, entry)) in added {
        let token_type = match vocabulary.tokens.get(id as usize) {
            Some(Some(Token { token_type: TokenType::Unknown, .. })) => TokenType::Unknown,
            _ if entry["special"] == true => TokenType::Control,
            _ => TokenType::UserDefined,
        };
        // Gemma lists its runs of spaces as metaspaces, but added tokens are matched before spaces are replaced.
        let is_run_of_spaces = vocabulary.has_scores && text.chars().all(|character| character == '\u{2581}');
        let text = if is_run_of_spaces { " ".repeat(text.chars().count()) } else { text.to_owned() };
        vocabulary.insert(id, Token { text, token_type, score: -1000.0 })?;
    }
    Ok(())
}

/// Pads the vocabulary to the model's size. Added tokens beyond it, such as a text model's image tokens, are left out.
fn pad_vocabulary(vocabulary: &mut Vocabulary, rows: usize) -> Result<(), String> {
    let count = vocabulary.tokens.len();
    if rows > MAX_VOCAB_SIZE
        || vocabulary.tokens.iter().skip(rows).flatten().any(|token| !token.token_type.is_special())
    {
        return Err(format!("the tokenizer has {count} tokens, but the model has embeddings for {rows}"));
    }
    vocabulary.tokens.resize(rows, None);
    Ok(())
}

fn special_ids(vocabulary: &Vocabulary, config: &CheckpointConfig) -> Metadata {
    let in_range =
        |role| config.ids(&format!("{role}_token_id")).into_iter().filter(|&id| id < vocabulary.tokens.len() as u64);
    let by_role = |role| config.token(role).and_then(|text| vocabulary.find(text));
    let id = |role| by_role(role).or_else(|| in_range(role).next().map(|id| id as u32));
    let [first, last] = vocabulary.bos_and_eos.clone().unwrap_or_default().map(|text| vocabulary.find(&text?));
    let (bos, eos) = (first.or(id("bos")), last.or(id("eos")));

    let is_wordpiece = vocabulary.metadata.require(keys::MODEL) == Ok("bert");
    let adds_separator = vocabulary.metadata.require(keys::ADD_SEPARATOR) == Ok(true);
    let ids = [
        (keys::BOS, bos),
        (keys::EOS, eos),
        (keys::UNKNOWN, id("unk")),
        (keys::SEPARATOR, id("sep").or(last.filter(|_| is_wordpiece || adds_separator))),
        (keys::PADDING, id("pad")),
        (keys::MASK, id("mask")),
    ];
    let mut metadata: Metadata = ids.into_iter().filter_map(|(key, id)| Some((key, id?.into()))).collect();
    let adds = |role: &str, added: Option<u32>, default: bool| match vocabulary.bos_and_eos {
        Some(_) => added.is_some(),
        None => config.tokenizer[format!("add_{role}_token")].as_bool().unwrap_or(default),
    };
    metadata.set(keys::ADD_BOS, adds("bos", first, vocabulary.has_scores));
    metadata.set(keys::ADD_EOS, adds("eos", last, false));
    metadata
}

/// Every token that one of the configuration files says ends generation, with any repeats.
fn end_ids(vocabulary: &Vocabulary, config: &CheckpointConfig) -> Vec<u32> {
    let extra_tokens = ["extra_special_tokens", "model_specific_special_tokens"].map(|name| &config.tokenizer[name]);
    let files = [&config.tokenizer, &config.token_map, &config.generation].into_iter().chain(extra_tokens);
    let named = files.flat_map(|file| ["eos_token", "eot_token", "eom_token"].map(|name| &file[name])).flat_map(items);
    let by_text = named.filter_map(|entry| vocabulary.find(token_text(entry)?));
    let by_id = generation::END_IDS.iter().flat_map(|name| config.ids(name));
    by_text.chain(by_id.filter_map(|id| id.try_into().ok())).collect()
}

/// The default chat template and any named ones. As in transformers, `.jinja` files win over configuration.
fn templates(files: &CheckpointFiles, tokenizer_config: &Value) -> Result<Metadata, Error> {
    let mut named: Vec<(String, String)> = Vec::new();
    if let Some(template) = files.text("chat_template.jinja")? {
        named.push(("default".into(), template));
        named.extend(files.text("additional_chat_templates/tool_use.jinja")?.map(|text| ("tool_use".into(), text)));
    } else {
        let processor_config = files.json("chat_template.json")?;
        let entries = [tokenizer_config, &processor_config].map(|config| &config["chat_template"]);
        match entries.into_iter().find(|entry| !entry.is_null()) {
            Some(Value::String(template)) => named.push(("default".into(), template.clone())),
            Some(Value::Array(list)) => named.extend(list.iter().filter_map(|entry| {
                Some((entry["name"].as_str()?.to_owned(), entry["template"].as_str()?.to_owned()))
            })),
            _ => {}
        }
    }
    let others: Vec<String> = named.iter().map(|(name, _)| name.clone()).filter(|name| name != "default").collect();
    let key = |name: &str| if name == "default" { keys::TEMPLATE.into() } else { format!("{}.{name}", keys::TEMPLATE) };
    let mut metadata: Metadata = named.into_iter().map(|(name, template)| (key(&name), template.into())).collect();
    if !others.is_empty() {
        metadata.set(keys::TEMPLATE_NAMES, others);
    }
    Ok(metadata)
}
