//! A checkpoint's tokenizer files as GGUF metadata.

mod amend;
mod json;
mod sentencepiece;

use std::path::Path;

use packwise_gguf::{Metadata, Strings};
use serde_json::Value;

pub use self::amend::{AddedToken, amend_vocabulary};
use crate::tokenizer::Kind;
use crate::{Error, Tokenizer, keys};

/// A tokenizer cannot make the converter allocate more tokens than this.
const MOST_TOKENS: usize = 1 << 24;
const PADDING_SCORE: f32 = -10_000.0;

#[derive(Clone)]
struct Token {
    text: String,
    kind: Kind,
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
    /// The tokens put before and after every text, if the file says.
    frame: Option<[Option<String>; 2]>,
}

impl Vocabulary {
    fn put(&mut self, id: u64, token: Token) -> Result<(), String> {
        if id >= MOST_TOKENS as u64 {
            return Err(format!("{:?} has the id {id}, and the limit is {MOST_TOKENS}", token.text));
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
/// configuration and chat template files beside them.
///
/// `rows` is the height of the model's embedding matrix, which the vocabulary is padded to match.
pub fn import_tokenizer(folder: &Path, rows: usize) -> Result<Metadata, Error> {
    let files = Files(folder);
    let settings = Settings {
        tokenizer: files.json("tokenizer_config.json")?,
        token_map: files.json("special_tokens_map.json")?,
        model: files.json("config.json")?,
        generation: files.json("generation_config.json")?,
    };
    let described = files.json("tokenizer.json")?;
    let mut vocabulary = read_vocabulary(&files, &described, &settings)?;
    let refuse = |problem| files.refusal("", problem);
    add_tokens(&mut vocabulary, &described, &settings, &files.json("added_tokens.json")?).map_err(refuse)?;
    fit(&mut vocabulary, rows).map_err(refuse)?;
    let special_ids = special_ids(&vocabulary, &settings);

    let mut metadata = vocabulary.metadata;
    let padding = |id| Token { text: format!("[PAD{id}]"), kind: Kind::Unused, score: PADDING_SCORE };
    let tokens: Vec<Token> = (0..).zip(vocabulary.tokens).map(|(id, token)| token.unwrap_or(padding(id))).collect();
    metadata.set(keys::TOKENS, Strings::from_iter(tokens.iter().map(|token| &token.text)));
    metadata.set(keys::KINDS, tokens.iter().map(|token| token.kind as i32).collect::<Vec<_>>());
    if vocabulary.has_scores {
        metadata.set(keys::SCORES, tokens.iter().map(|token| token.score).collect::<Vec<_>>());
    }
    metadata.extend(special_ids);
    metadata.extend(templates(&files, &settings.tokenizer)?);
    // Better to hear of a fault now than from whoever opens the file.
    Tokenizer::from_metadata(&metadata).map_err(|error| refuse(error.to_string()))?;
    Ok(metadata)
}

struct Files<'a>(&'a Path);

impl Files<'_> {
    fn refusal(&self, name: &str, problem: impl ToString) -> Error {
        Error::Checkpoint { path: self.0.join(name), problem: problem.to_string() }
    }

    fn bytes(&self, name: &str) -> Result<Option<Vec<u8>>, Error> {
        match std::fs::read(self.0.join(name)) {
            Ok(bytes) if bytes.starts_with(b"version https://git-lfs") => {
                Err(self.refusal(name, "it is a Git LFS pointer; run `git lfs pull` to fetch the file itself"))
            }
            Ok(bytes) => Ok(Some(bytes)),
            Err(error) if error.kind() == std::io::ErrorKind::NotFound => Ok(None),
            Err(error) => Err(self.refusal(name, error)),
        }
    }

    fn text(&self, name: &str) -> Result<Option<String>, Error> {
        let Some(bytes) = self.bytes(name)? else { return Ok(None) };
        let text = String::from_utf8(bytes).map_err(|_| self.refusal(name, "it is not UTF-8 text"))?;
        Ok(Some(text.strip_prefix('\u{FEFF}').map(str::to_owned).unwrap_or(text)))
    }

    /// An absent file reads as null, in which every lookup finds null.
    fn json(&self, name: &str) -> Result<Value, Error> {
        let Some(text) = self.text(name)? else { return Ok(Value::Null) };
        serde_json::from_str(&text).map_err(|error| self.refusal(name, format!("it is not valid JSON: {error}")))
    }
}

struct Settings {
    tokenizer: Value,
    token_map: Value,
    model: Value,
    generation: Value,
}

impl Settings {
    /// The spelling of the token in a role such as "bos".
    fn token(&self, role: &str) -> Option<&str> {
        let entries = [&self.tokenizer, &self.token_map].map(|file| &file[format!("{role}_token")]);
        entries.into_iter().find_map(|entry| entry.as_str().or(entry["content"].as_str()))
    }

    /// The ids in a role, which may be one or a list in each of three places.
    fn ids(&self, role: &str) -> Vec<u64> {
        let places = [&self.generation, &self.model, &self.model["text_config"]];
        let entries = places.map(|place| &place[format!("{role}_token_id")]);
        let lists = entries.map(|entry| entry.as_array().map_or(std::slice::from_ref(entry), Vec::as_slice));
        lists.into_iter().flatten().filter_map(Value::as_u64).collect()
    }
}

fn read_vocabulary(files: &Files, described: &Value, settings: &Settings) -> Result<Vocabulary, Error> {
    let is_gemma4 = settings.model["model_type"].as_str().is_some_and(|name| name.starts_with("gemma4"));
    // SentencePiece's own file has the true scores, which tokenizer.json keeps only as an order of merges.
    let wants_scores = described.is_null() || (described["model"]["byte_fallback"] == true && !is_gemma4);
    let mut vocabulary = match if wants_scores { files.bytes("tokenizer.model")? } else { None } {
        Some(bytes) => sentencepiece::read(&bytes).map_err(|problem| files.refusal("tokenizer.model", problem))?,
        None if described.is_null() => {
            let remedy = "load the tokenizer in transformers and call save_pretrained to write one";
            return Err(files.refusal("", format!("it has no tokenizer.json or tokenizer.model; {remedy}")));
        }
        None => json::read(described, is_gemma4).map_err(|problem| files.refusal("tokenizer.json", problem))?,
    };
    vocabulary.frame = json::frame(described).map_err(|problem| files.refusal("tokenizer.json", problem))?;
    if vocabulary.has_scores && settings.tokenizer["add_prefix_space"] == false {
        vocabulary.metadata.set(keys::SPACE_PREFIX, false);
    }
    Ok(vocabulary)
}

/// Added tokens are listed in up to three files, each more telling than the last.
fn add_tokens(
    vocabulary: &mut Vocabulary,
    described: &Value,
    settings: &Settings,
    by_name: &Value,
) -> Result<(), String> {
    let mut added: std::collections::BTreeMap<u64, (&str, &Value)> = Default::default();
    for (text, id) in by_name.as_object().into_iter().flatten() {
        added.extend(id.as_u64().map(|id| (id, (text.as_str(), &Value::Null))));
    }
    let by_id = settings.tokenizer["added_tokens_decoder"].as_object().into_iter().flatten();
    let listed = described["added_tokens"].as_array().into_iter().flatten().map(|entry| (entry["id"].as_u64(), entry));
    for (id, entry) in by_id.map(|(id, entry)| (id.parse().ok(), entry)).chain(listed) {
        let (id, text) = id.zip(entry["content"].as_str()).ok_or(format!("the added token {entry} is malformed"))?;
        added.insert(id, (text, entry));
    }
    for (key, flag) in [(keys::STRIP_LEFT, "lstrip"), (keys::STRIP_RIGHT, "rstrip")] {
        let ids: Vec<u32> = added.iter().filter(|(_, token)| token.1[flag] == true).map(|(&id, _)| id as u32).collect();
        if !ids.is_empty() {
            vocabulary.metadata.set(key, ids);
        }
    }
    for (id, (text, entry)) in added {
        let kind = match vocabulary.tokens.get(id as usize) {
            Some(Some(Token { kind: Kind::Unknown, .. })) => Kind::Unknown,
            _ if entry["special"] == true => Kind::Control,
            _ => Kind::UserDefined,
        };
        // Gemma's runs of spaces are added with marks for spaces, and are matched before the text has any.
        let is_run_of_spaces = vocabulary.has_scores && text.chars().all(|character| character == '\u{2581}');
        let text = if is_run_of_spaces { " ".repeat(text.chars().count()) } else { text.to_owned() };
        vocabulary.put(id, Token { text, kind, score: -1000.0 })?;
    }
    Ok(())
}

/// Pads the vocabulary to the model's size. Added tokens beyond it, such as a text model's image marks, are left out.
fn fit(vocabulary: &mut Vocabulary, rows: usize) -> Result<(), String> {
    let count = vocabulary.tokens.len();
    if rows > MOST_TOKENS || vocabulary.tokens.iter().skip(rows).flatten().any(|token| !token.kind.is_special()) {
        return Err(format!("the tokenizer has {count} tokens, but the model has embeddings for {rows}"));
    }
    vocabulary.tokens.resize(rows, None);
    Ok(())
}

fn special_ids(vocabulary: &Vocabulary, settings: &Settings) -> Metadata {
    let in_range = |role| settings.ids(role).into_iter().filter(|&id| id < vocabulary.tokens.len() as u64);
    let by_role = |role| settings.token(role).and_then(|text| vocabulary.find(text));
    let id = |role| by_role(role).or_else(|| in_range(role).next().map(|id| id as u32));
    let [first, last] = vocabulary.frame.clone().unwrap_or_default().map(|text| vocabulary.find(&text?));
    let (bos, eos) = (first.or(id("bos")), last.or(id("eos")));

    let mut ends: Vec<u32> = eos.into_iter().collect();
    for end in id("eos").into_iter().chain(in_range("eos").map(|id| id as u32)) {
        if !ends.contains(&end) {
            ends.push(end);
        }
    }
    let is_wordpiece = vocabulary.metadata.require(keys::MODEL) == Ok("bert");
    let ids = [
        (keys::BOS, bos),
        (keys::EOS, eos),
        (keys::END_OF_TURN, ends.get(1).copied()),
        (keys::UNKNOWN, id("unk")),
        (keys::SEPARATOR, id("sep").or(last.filter(|_| is_wordpiece))),
        (keys::PADDING, id("pad")),
        (keys::MASK, id("mask")),
    ];
    let mut metadata: Metadata = ids.into_iter().filter_map(|(key, id)| Some((key, id?.into()))).collect();
    if ends.len() > 2 {
        metadata.set(keys::ALL_ENDS, ends.iter().map(|&id| id as i32).collect::<Vec<_>>());
    }
    let adds = |role: &str, framed: Option<u32>, default: bool| match vocabulary.frame {
        Some(_) => framed.is_some(),
        None => settings.tokenizer[format!("add_{role}_token")].as_bool().unwrap_or(default),
    };
    metadata.set(keys::ADD_BOS, adds("bos", first, vocabulary.has_scores));
    metadata.set(keys::ADD_EOS, adds("eos", last, false));
    metadata
}

/// The default chat template and any named ones. As in transformers, files of their own come before settings.
fn templates(files: &Files, tokenizer_settings: &Value) -> Result<Metadata, Error> {
    let mut named: Vec<(String, String)> = Vec::new();
    if let Some(template) = files.text("chat_template.jinja")? {
        named.push(("default".into(), template));
        named.extend(files.text("additional_chat_templates/tool_use.jinja")?.map(|text| ("tool_use".into(), text)));
    } else {
        let processor_settings = files.json("chat_template.json")?;
        let entries = [tokenizer_settings, &processor_settings].map(|settings| &settings["chat_template"]);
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
