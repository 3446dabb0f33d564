//! `/api/tags`, `/api/ps` and `/api/show`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::response::Response;
use packwise_generation::ModelKind;
use packwise_gguf::{Gguf, Value as GgufValue};
use serde_json::{Map, Value, json};

use super::{FOR_EVER, timestamp};
use crate::catalog::{CatalogEntry, ModelStatus};
use crate::config::ModelSettings;
use crate::error::ApiError;
use crate::library::LibraryModel;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::response::json_response;
use crate::server::Server;

/// Longer lists in the metadata, such as the vocabulary, are given as null.
const MAX_LIST_ITEMS: usize = 1024;

pub(super) async fn tags(State(server): State<Arc<Server>>) -> Result<Response, ApiError> {
    let unconverted = server.read_library().await?;
    let mut models: Vec<Value> = server.catalog.entries().iter().map(|entry| summary(entry)).collect();
    models.extend(unconverted.iter().map(checkpoint_summary));
    Ok(json_response(&json!({"models": models})))
}

/// `device`, `requests` and `expires_in` are our own, for `packwise ps`.
pub(super) async fn ps(State(server): State<Arc<Server>>) -> Response {
    let describe = |entry: &Arc<CatalogEntry>| {
        let ModelStatus { model, requests, time_left, .. } = entry.status()?;
        let mut json = summary(entry);
        json["size"] = model.memory_bytes().into();
        json["size_vram"] = 0.into();
        json["context_length"] = model.context.into();
        json["expires_at"] = timestamp(SystemTime::now() + time_left.unwrap_or(FOR_EVER).min(FOR_EVER)).into();
        json["expires_in"] = time_left.map(|time| time.as_secs_f64()).into();
        json["device"] = model.runner.device().into();
        json["requests"] = requests.into();
        Some(json)
    };
    json_response(&json!({"models": server.catalog.entries().iter().filter_map(describe).collect::<Value>()}))
}

pub(super) async fn show(request: JsonRequest) -> Result<Response, ApiError> {
    let name = request.body.field("model")?.or(request.body.field("name")?).unwrap_or_default();
    if request.server.catalog.find(name).is_err()
        && let Some(model) = request.server.read_library().await?.iter().find(|model| model.is_named(name))
    {
        let mut shown = checkpoint_summary(model);
        shown["model_info"] = json!({});
        return Ok(json_response(&shown));
    }
    let entry = request.server.catalog.find(name)?;
    let (file, settings) = (entry.file(), &entry.settings);
    let mut info: Map<_, _> =
        file.metadata().iter().map(|(key, value)| (key.to_owned(), metadata_json(value))).collect();
    info.retain(|key, _| !key.starts_with("tokenizer.chat_template"));
    info.insert("general.parameter_count".into(), parameters(&file).into());
    // Clients take this for the longest conversation that they may send.
    let requested =
        settings.context.or(request.server.config.options.context).filter(|_| entry.kind() == ModelKind::Generator);
    if let Some(context) = entry.loaded().map(|model| model.context).or(requested) {
        info.insert(format!("{}.context_length", architecture(&file)), context.into());
    }
    Ok(json_response(&json!({
        "modelfile": "", "parameters": parameter_lines(settings), "system": settings.system,
        "template": entry.template_source().unwrap_or_default(), "details": details(&file),
        "license": info.get("general.license").and_then(Value::as_str).unwrap_or_default(),
        "model_info": info, "capabilities": capabilities(&entry), "modified_at": timestamp(modified_at(&file)),
    })))
}

fn summary(entry: &CatalogEntry) -> Value {
    let file = entry.file();
    let (size, modified_at) = (file.file_bytes(), timestamp(modified_at(&file)));
    let digest = digest(&entry.name, size, &modified_at);
    json!({
        "name": entry.name, "model": entry.name, "modified_at": modified_at, "size": size, "digest": digest,
        "details": details(&file), "capabilities": capabilities(entry),
    })
}

/// Little is known of a checkpoint until its first request has converted it.
fn checkpoint_summary(LibraryModel { name, bytes, can_chat, can_see, .. }: &LibraryModel) -> Value {
    let capabilities = [("completion", can_chat), ("tools", can_chat), ("vision", can_see)];
    let capabilities: Vec<&str> = capabilities.into_iter().filter(|&(_, &has)| has).map(|(name, _)| name).collect();
    let modified_at = timestamp(SystemTime::UNIX_EPOCH);
    json!({
        "name": name, "model": name, "modified_at": modified_at, "size": bytes,
        "digest": digest(name, *bytes, &modified_at), "details": {"format": "safetensors"}, "capabilities": capabilities,
    })
}

/// Clients use it only to tell models apart, which is not worth reading the weights for.
fn digest(name: &str, size: u64, modified_at: &str) -> String {
    blake3::hash(format!("{name} {size} {modified_at}").as_bytes()).to_string()
}

/// The configured defaults, one on each line, by the names of a Modelfile.
fn parameter_lines(settings: &ModelSettings) -> String {
    let mut lines = Vec::new();
    lines.extend(settings.context.map(|tokens| format!("num_ctx {tokens}")));
    lines.extend(settings.max_tokens.map(|tokens| format!("num_predict {tokens}")));
    if let Some(sampling) = &settings.sampling {
        let numbers = [
            ("temperature", sampling.temperature),
            ("top_k", sampling.top_k as f32),
            ("top_p", sampling.top_p),
            ("min_p", sampling.min_p),
            ("repeat_penalty", sampling.repetition_penalty),
            ("frequency_penalty", sampling.frequency_penalty),
            ("presence_penalty", sampling.presence_penalty),
        ];
        lines.extend(numbers.map(|(name, value)| format!("{name} {value}")));
        lines.push(format!("repeat_last_n {}", i64::try_from(sampling.repeat_last_n).unwrap_or(-1)));
        lines.extend(sampling.seed.map(|seed| format!("seed {seed}")));
    }
    lines.extend(settings.stop.iter().map(|stop| format!("stop {}", json!(stop))));
    lines.join("\n")
}

fn details(file: &Gguf) -> Value {
    let mut bytes_by_type = BTreeMap::new();
    for tensor in file.tensors() {
        *bytes_by_type.entry(tensor.kind()).or_insert(0) += tensor.byte_len();
    }
    let commonest = bytes_by_type.into_iter().max_by_key(|&(_, bytes)| bytes).map(|(kind, _)| kind.name());
    let millions = parameters(file) as f64 / 1e6;
    let size = if millions < 1000.0 { format!("{millions:.2}M") } else { format!("{:.1}B", millions / 1000.0) };
    json!({
        "parent_model": "", "format": "gguf", "family": architecture(file), "families": [architecture(file)],
        "parameter_size": size, "quantization_level": commonest,
    })
}

/// Any model with a chat template can call tools, if need be in the generic format.
fn capabilities(entry: &CatalogEntry) -> Vec<&'static str> {
    let mut capabilities = match entry.template_source() {
        _ if entry.kind() == ModelKind::Embedder => vec!["embedding"],
        _ if entry.kind() == ModelKind::Reranker => Vec::new(),
        Some(template) if template.to_lowercase().contains("think") => vec!["completion", "tools", "thinking"],
        Some(_) => vec!["completion", "tools"],
        None => vec!["completion"],
    };
    capabilities.extend(entry.vision.as_ref().map(|_| "vision"));
    capabilities
}

fn metadata_json(value: &GgufValue) -> Value {
    match value {
        GgufValue::String(text) => text.as_str().into(),
        GgufValue::Bool(flag) => (*flag).into(),
        GgufValue::Array(items) if items.len() <= MAX_LIST_ITEMS => {
            items.iter().map(|item| metadata_json(&item)).collect()
        }
        number => number.as_integer().map_or_else(|| json!(number.as_float()), |integer| json!(integer)),
    }
}

fn architecture(file: &Gguf) -> &str {
    file.metadata().optional("general.architecture").ok().flatten().unwrap_or_default()
}

fn parameters(file: &Gguf) -> usize {
    file.tensors().iter().map(|tensor| tensor.values()).sum()
}

fn modified_at(file: &Gguf) -> SystemTime {
    file.path().metadata().and_then(|status| status.modified()).unwrap_or(SystemTime::UNIX_EPOCH)
}
