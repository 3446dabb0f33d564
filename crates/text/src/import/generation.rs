//! `generation_config.json` as GGUF metadata: sampling defaults, suppressed tokens and the tokens that end generation.

use packwise_gguf::{Array, Metadata, Strings};
use serde_json::Value;

use super::items;
use crate::tokenizer::{TokenType, end_tokens};
use crate::{Error, keys};

#[derive(Clone, Copy)]
enum Kind {
    Number,
    Integer,
    Text,
}

/// Each setting, its key under `general.sampling`, and the type that llama.cpp's converter gives it.
const SAMPLING: &[(&str, &str, Kind)] = &[
    ("sequence", "sequence", Kind::Text),
    ("top_k", "top_k", Kind::Integer),
    ("top_p", "top_p", Kind::Number),
    ("min_p", "min_p", Kind::Number),
    ("xtc_probability", "xtc_probability", Kind::Number),
    ("xtc_threshold", "xtc_threshold", Kind::Number),
    ("temperature", "temp", Kind::Number),
    ("penalty_last_n", "penalty_last_n", Kind::Integer),
    ("repetition_penalty", "penalty_repeat", Kind::Number),
    ("penalty_repeat", "penalty_repeat", Kind::Number),
    ("mirostat", "mirostat", Kind::Integer),
    ("mirostat_tau", "mirostat_tau", Kind::Number),
    ("mirostat_eta", "mirostat_eta", Kind::Number),
];
const TEMPERATURE: &str = "general.sampling.temp";

/// Settings that change which token is chosen and have no key in GGUF, each with the number that turns it off.
const WITHOUT_KEY: &[(&str, f64)] = &[
    ("typical_p", 1.0),
    ("top_h", 1.0),
    ("epsilon_cutoff", 0.0),
    ("eta_cutoff", 0.0),
    ("presence_penalty", 0.0),
    ("frequency_penalty", 0.0),
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("min_new_tokens", 0.0),
    ("begin_suppress_tokens", 0.0),
    ("sequence_bias", 0.0),
];

/// The names under which configurations give ids that end generation.
pub(super) const END_IDS: &[&str] =
    &["eos_token_id", "eos_token_ids", "eot_token_id", "eom_token_id", "stop_token_id", "stop_token_ids"];
/// The names of stop strings. GGUF can hold those that are special tokens.
const STOP_STRINGS: &[&str] = &["stop_strings", "stop_tokens", "stop"];

/// Writes the settings of a generation config into a file's metadata, which must hold its vocabulary. Keys for which
/// `config` has no setting stay as they are. Returns a warning if GGUF cannot hold some of the settings.
pub fn amend_generation(metadata: &mut Metadata, config: &Value) -> Result<Option<String>, Error> {
    let listed = END_IDS.iter().flat_map(|name| items(&config[name])).filter_map(|id| id.as_u64()?.try_into().ok());
    let listed: Vec<u32> = listed.collect();
    let stops: Vec<u32> = stop_ids(metadata, config).into_iter().flatten().collect();
    // A list of ids replaces the file's, and stop strings come on top.
    if !listed.is_empty() {
        write_ends(metadata, [listed, stops].concat())?;
    } else if !stops.is_empty() {
        write_ends(metadata, [declared_ends(metadata)?, stops].concat())?;
    }
    write_settings(metadata, config).map_err(Error::Tokenizer)
}

/// For each stop string, the id of the special token that it is, if any.
pub(super) fn stop_ids(metadata: &Metadata, config: &Value) -> Vec<Option<u32>> {
    let id = |text: &Value| {
        let id = metadata.require::<&Strings>(keys::TOKENS).ok()?.iter().position(|token| text == token)?;
        let token_type = metadata.require::<&Array>(keys::TOKEN_TYPES).ok()?.get(id)?.as_integer()?;
        TokenType::from_number(token_type as i64).is_special().then_some(id as u32)
    };
    STOP_STRINGS.iter().flat_map(|name| items(&config[name])).map(id).collect()
}

fn declared_ends(metadata: &Metadata) -> Result<Vec<u32>, Error> {
    let mut ends = metadata.optional::<Vec<i64>>(keys::EOS_IDS)?.unwrap_or_default();
    ends.extend([metadata.optional::<i64>(keys::EOT)?, metadata.optional(keys::EOM)?].into_iter().flatten());
    Ok(ends.into_iter().filter_map(|id| id.try_into().ok()).collect())
}

/// Declares that `ends` end generation, as the file's EOS does.
pub(super) fn write_ends(metadata: &mut Metadata, ends: Vec<u32>) -> Result<(), Error> {
    let tokens: &Strings = metadata.require(keys::TOKENS)?;
    let mut seen = std::collections::HashSet::new();
    let eos = metadata.optional::<i64>(keys::EOS)?.and_then(|id| u32::try_from(id).ok());
    let ends: Vec<u32> =
        eos.into_iter().chain(ends).filter(|&id| (id as usize) < tokens.len() && seen.insert(id)).collect();
    let Some((&eos, others)) = ends.split_first() else { return Ok(()) };
    // llama.cpp does not read the whole list, so its two other keys go first to tokens that it would not find itself.
    let mut others = others.to_vec();
    others.sort_by_key(|&id| end_tokens::is_well_known(&tokens[id as usize]));
    metadata.set(keys::EOS, eos);
    for (position, key) in [keys::EOT, keys::EOM].into_iter().enumerate() {
        match others.get(position) {
            Some(&id) => metadata.set(key, id),
            None => drop(metadata.remove(key)),
        }
    }
    metadata.remove(keys::EOS_IDS);
    if ends.len() > 2 {
        metadata.set(keys::EOS_IDS, ends.iter().map(|&id| id as i32).collect::<Vec<_>>());
    }
    Ok(())
}

/// Writes the sampling defaults and the suppressed tokens, and returns a warning that names what it leaves out.
pub(super) fn write_settings(metadata: &mut Metadata, config: &Value) -> Result<Option<String>, String> {
    for &(name, key, kind) in SAMPLING.iter().filter(|(name, ..)| !config[name].is_null()) {
        let value = &config[name];
        let (written, expected): (Option<packwise_gguf::Value>, _) = match kind {
            Kind::Number => (value.as_f64().map(|number| (number as f32).into()), "a number"),
            Kind::Integer => (value.as_f64().filter(|n| n.fract() == 0.0).map(|n| (n as i32).into()), "an integer"),
            Kind::Text => (value.as_str().map(Into::into), "a string"),
        };
        metadata
            .set(format!("general.sampling.{key}"), written.ok_or(format!("{name} must be {expected}, not {value}"))?);
    }
    // GGUF has no `do_sample`. Greedy decoding is a temperature of 0, and transformers samples at 1 unless told otherwise.
    match config["do_sample"].as_bool() {
        Some(false) => metadata.set(TEMPERATURE, 0.0_f32),
        Some(true) if config["temperature"].is_null() => metadata.set(TEMPERATURE, 1.0_f32),
        _ => {}
    }

    let (bad_tokens, bad_phrases): (Vec<_>, Vec<_>) =
        items(&config["bad_words_ids"]).partition(|word| items(word).count() == 1);
    let id = |id: &Value| {
        let number = id.as_i64().and_then(|id| i32::try_from(id).ok());
        number.ok_or(format!("suppress_tokens and bad_words_ids must list token ids, not {id}"))
    };
    let suppressed = items(&config["suppress_tokens"]).chain(bad_tokens.into_iter().flat_map(items));
    let suppressed: Vec<i32> = suppressed.map(id).collect::<Result<_, _>>()?;
    if !suppressed.is_empty() {
        metadata.set(keys::SUPPRESSED_IDS, suppressed);
    } else if config["suppress_tokens"].is_array() {
        metadata.remove(keys::SUPPRESSED_IDS);
    }

    let is_on = |&&(name, off): &&(&str, f64)| match config[name].as_f64() {
        Some(number) => number != off,
        None => items(&config[name]).next().is_some(),
    };
    let mut left_out: Vec<&str> = WITHOUT_KEY.iter().filter(is_on).map(|&(name, _)| name).collect();
    if !bad_phrases.is_empty() {
        left_out.push("bad_words_ids of several tokens");
    }
    if stop_ids(metadata, config).contains(&None) {
        left_out.push("stop strings that are not special tokens");
    }
    Ok((!left_out.is_empty()).then(|| {
        format!("GGUF has no key for these generation settings, so they are left out: {}", left_out.join(", "))
    }))
}
