//! Differences in configuration, tokenizer and chat template.
//!
//! Settings are compared as the architecture reads them, so that two spellings of one model count as equal.

use std::collections::BTreeSet;

use packwise_arch::Description;
use packwise_arch::blueprint::Rope;
use packwise_gguf::{Gguf, Metadata, Value};
use packwise_text::Tokenizer;
use serde_json::Value as Json;

use super::Difference;
use crate::{Result, Text};

/// Settings that change no result by themselves. Token ids belong to the tokenizer, and a tied head to the tensors.
const HARMLESS: &[&str] = &["max_position_embeddings", "n_positions", "tie_word_embeddings"];
/// Text on which pre-tokenizers disagree.
const PRETOKENIZER_PROBE: &str = "  It's 1234567.89,\r\n\n\tI'LL   DON'T x=y_z (a/b)!!! naïve 模型 🙂\u{a0}end  ";

pub(super) fn config([(a_file, a), (b_file, b)]: [(&Gguf, &Description); 2]) -> Vec<Difference> {
    if a.architecture() != b.architecture() {
        return vec![Difference::fault("config", "general.architecture", changed(a.architecture(), b.architecture()))];
    }
    let (a_config, b_config) = (a.for_transformers()["config"].take(), b.for_transformers()["config"].take());
    let names: BTreeSet<&String> =
        [&a_config, &b_config].into_iter().flat_map(Json::as_object).flat_map(|map| map.keys()).collect();
    let mut differences = Vec::new();
    for name in names.into_iter().filter(|name| !name.ends_with("_token_id") && !name.starts_with("rope")) {
        if !equivalent(&a_config[name], &b_config[name]) {
            let difference = if HARMLESS.contains(&name.as_str()) { Difference::note } else { Difference::fault };
            differences.push(difference("config", name, changed(&a_config[name], &b_config[name])));
        }
    }
    let (a_ropes, b_ropes) = (&a.blueprint().ropes, &b.blueprint().ropes);
    if a_ropes.len() != b_ropes.len() || a_ropes.iter().zip(b_ropes).any(|(a, b)| !ropes_equivalent(a, b)) {
        let detail = format!("the RoPE frequencies differ: {}", changed(rope_settings(a_file), rope_settings(b_file)));
        differences.push(Difference::fault("config", "rope scaling or base", detail));
    }
    if a.blueprint().pooling != b.blueprint().pooling {
        let pooling = |side: &Description| side.blueprint().pooling.map_or("none".into(), |kind| format!("{kind:?}"));
        differences.push(Difference::fault("config", "pooling", changed(pooling(a), pooling(b))));
    }
    differences
}

pub(super) fn changed(reference: impl std::fmt::Display, candidate: impl std::fmt::Display) -> String {
    format!("{reference} in the reference, {candidate} here")
}

fn close(a: f64, b: f64) -> bool {
    (a - b).abs() <= 1e-5 * a.abs().max(b.abs())
}

pub(super) fn equivalent(a: &Json, b: &Json) -> bool {
    a.as_f64().zip(b.as_f64()).map_or(a == b, |(a, b)| close(a, b))
}

fn ropes_equivalent(a: &Rope, b: &Rope) -> bool {
    let numbers = |rope: &Rope| -> Vec<f32> {
        let beyond = rope.long_context.iter().flat_map(|(length, more)| more.iter().copied().chain([*length as f32]));
        rope.frequencies.iter().copied().chain([rope.magnitude]).chain(beyond).collect()
    };
    let (a, b) = (numbers(a), numbers(b));
    a.len() == b.len() && a.iter().zip(&b).all(|(&a, &b)| close(a.into(), b.into()))
}

/// The file's RoPE keys and tensors, for a message.
fn rope_settings(file: &Gguf) -> String {
    let keys = file.metadata().iter().filter(|(key, _)| key.contains(".rope."));
    let keys = keys.map(|(key, value)| format!("{} = {value}", key.split_once('.').map_or(key, |(_, rest)| rest)));
    let factors = file.tensors().iter().map(|tensor| tensor.name().to_owned()).filter(|name| name.starts_with("rope_"));
    format!("({})", keys.chain(factors).collect::<Vec<_>>().join(", "))
}

pub(super) fn tokenizer(a_keys: &Metadata, b_keys: &Metadata, text: &Text) -> Result<Vec<Difference>> {
    let fault = |name: &str, detail: String| Difference::fault("tokenizer", name, detail);
    let a = Tokenizer::from_metadata(a_keys)?;
    let b = match Tokenizer::from_metadata(b_keys) {
        Ok(tokenizer) => tokenizer,
        Err(error) => return Ok(vec![fault("tokenizer", format!("it cannot be used: {error}"))]),
    };
    let spell = |tokenizer: &Tokenizer, ids: &[u32]| {
        let spelled: Vec<_> = ids.iter().map(|&id| format!("{id} {:?}", tokenizer.token(id).unwrap_or(""))).collect();
        if spelled.is_empty() { "none".to_owned() } else { spelled.join(", ") }
    };
    let mut differences = Vec::new();
    let mut compare_ids = |name: &str, ids: &dyn Fn(&Tokenizer) -> Vec<u32>| {
        if ids(&a) != ids(&b) {
            differences.push(fault(name, changed(spell(&a, &ids(&a)), spell(&b, &ids(&b)))));
        }
    };
    compare_ids("end-of-turn id (eos_token_id)", &|tokenizer| tokenizer.eos().into_iter().collect());
    compare_ids("end-of-turn ids (eos, eot)", &|tokenizer| {
        BTreeSet::from_iter(tokenizer.end_ids()).into_iter().copied().collect()
    });
    compare_ids("tokens added to every text (bos_token_id, add_bos_token)", &|tokenizer| tokenizer.encode(""));

    // Converters invent names for the rows that pad a vocabulary.
    let spelling = |tokenizer: &'_ Tokenizer, id| Some(tokenizer.bytes(id)).filter(|_| !is_padding(tokenizer, id));
    let ids = 0..a.vocabulary_size().min(b.vocabulary_size()) as u32;
    let respelled =
        |&id: &u32| a.token(id) != b.token(id) && (a.is_control(id) || spelling(&a, id) != spelling(&b, id));
    let respelled: Vec<u32> = ids.filter(respelled).collect();
    if let Some(&first) = respelled.first() {
        let example = changed(spell(&a, &[first]), spell(&b, &[first]));
        differences.push(fault("vocabulary", format!("{} tokens differ; the first is {example}", respelled.len())));
    }
    let sample = format!("{}{PRETOKENIZER_PROBE}", text.body);
    let (a_ids, b_ids) = (a.encode_bare(&sample), b.encode_bare(&sample));
    if let Some(at) = (0..a_ids.len().max(b_ids.len())).find(|&at| a_ids.get(at) != b_ids.get(at)) {
        let next = |tokenizer, ids: &[u32]| spell(tokenizer, &ids[at..ids.len().min(at + 3)]);
        let detail = format!("text is cut differently at token {at}: {}", changed(next(&a, &a_ids), next(&b, &b_ids)));
        differences.push(fault("pre-tokenizer or merges", detail));
    }
    Ok(differences)
}

fn is_padding(tokenizer: &Tokenizer, id: u32) -> bool {
    tokenizer.token(id).is_some_and(|token| token.starts_with("[PAD") || token.starts_with("<dummy"))
}

pub(super) fn templates(a: &Metadata, b: &Metadata) -> Vec<Difference> {
    let entries = a.iter().chain(b.iter()).filter(|(_, value)| matches!(value, Value::String(_)));
    let keys: BTreeSet<&str> =
        entries.map(|(key, _)| key).filter(|key| key.starts_with("tokenizer.chat_template")).collect();
    let difference = |key: &str| match [a, b].map(|side| side.require::<&str>(key).ok().map(str::trim_end)) {
        [Some(a), Some(b)] if a == b => None,
        [Some(a), Some(b)] => {
            let at = a.chars().zip(b.chars()).take_while(|(a, b)| a == b).count();
            let from =
                |text: &str| format!("{:?}", text.chars().skip(at.saturating_sub(12)).take(48).collect::<String>());
            let detail = format!("the chat template differs at character {at}: {}", changed(from(a), from(b)));
            Some(Difference::fault("template", key, detail))
        }
        [Some(_), None] => Some(Difference::fault("template", key, "the reference's chat template is missing here")),
        [None, _] => Some(Difference::note("template", key, "the reference has no such chat template")),
    };
    keys.into_iter().filter_map(difference).collect()
}
