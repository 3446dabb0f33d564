//! `/api/tags`, `/api/ps` and `/api/show`.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::SystemTime;

use axum::extract::State;
use axum::response::Response;
use packwise_generation::ModelKind;
use packwise_gguf::{Gguf, Value as GgufValue};
use packwise_text::ChatTemplate;
use serde_json::{Map, Value, json};

use super::{FOR_EVER, timestamp};
use crate::catalog::CatalogEntry;
use crate::error::ApiError;
use crate::protocol::json_body::Fields;
use crate::protocol::json_request::JsonRequest;
use crate::protocol::response::json_response;
use crate::server::Server;

/// Longer lists in the metadata, such as the vocabulary, are given as null.
const MAX_LIST_ITEMS: usize = 1024;

pub(super) async fn tags(State(server): State<Arc<Server>>) -> Response {
    json_response(&json!({"models": server.catalog.entries().iter().map(|entry| summary(entry)).collect::<Value>()}))
}

pub(super) async fn ps(State(server): State<Arc<Server>>) -> Response {
    let loaded = server.catalog.entries().iter().filter_map(|entry| {
        let context = entry.loaded()?.context;
        let mut model = summary(entry);
        model["expires_at"] = timestamp(SystemTime::now() + entry.time_left().unwrap_or(FOR_EVER)).into();
        model["size_vram"] = 0.into();
        model["context_length"] = context.into();
        Some(model)
    });
    json_response(&json!({"models": loaded.collect::<Value>()}))
}

pub(super) async fn show(request: JsonRequest) -> Result<Response, ApiError> {
    let name = request.body.field("model")?.or(request.body.field("name")?);
    let entry = request.server.catalog.find(name.unwrap_or_default())?;
    let file = entry.file();
    let template = ChatTemplate::source(file.metadata()).ok().flatten();
    let mut info: Map<_, _> =
        file.metadata().iter().map(|(key, value)| (key.to_owned(), metadata_json(value))).collect();
    info.retain(|key, _| !key.starts_with("tokenizer.chat_template"));
    info.insert("general.parameter_count".into(), parameters(&file).into());
    // Clients take this for the longest conversation that they may send.
    let requested = request.server.config.options.context.filter(|_| entry.kind() == ModelKind::Generator);
    if let Some(context) = entry.loaded().map(|model| model.context).or(requested) {
        info.insert(format!("{}.context_length", architecture(&file)), context.into());
    }
    Ok(json_response(&json!({
        "modelfile": "", "parameters": "", "template": template.unwrap_or_default(), "details": details(&file),
        "license": info.get("general.license").and_then(Value::as_str).unwrap_or_default(),
        "model_info": info, "capabilities": capabilities(entry, template), "modified_at": timestamp(modified_at(&file)),
    })))
}

fn summary(entry: &CatalogEntry) -> Value {
    let file = entry.file();
    let (size, modified_at) = (file.file_bytes(), timestamp(modified_at(&file)));
    // Clients use it only to tell models apart, which is not worth reading the weights for.
    let digest = blake3::hash(format!("{} {size} {modified_at}", entry.name).as_bytes());
    json!({
        "name": entry.name, "model": entry.name, "modified_at": modified_at, "size": size, "digest": digest.to_string(),
        "details": details(&file), "capabilities": capabilities(entry, ChatTemplate::source(file.metadata()).ok().flatten()),
    })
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
fn capabilities(entry: &CatalogEntry, template: Option<&str>) -> Vec<&'static str> {
    let mut capabilities = match template {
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
