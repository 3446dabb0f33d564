//! `/v1/rerank`, in the form of Jina and llama-server. A request with `texts` is in the form of Hugging Face's TEI.

use std::sync::Arc;

use axum::Router;
use axum::response::Response;
use axum::routing::post;
use packwise_generation::{ModelKind, RetrievalInput};
use serde_json::{Value, json};
use tokio::task::spawn_blocking;

use super::fields::texts;
use super::json_body::{Fields, JsonBody};
use super::json_request::JsonRequest;
use super::response::json_response;
use super::retrieval_fields::input_options;
use crate::config::Config;
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::retrieval::{self, Results, refusal};
use crate::server::Server;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/v1/rerank", post(rerank)).route("/rerank", post(rerank))
}

async fn rerank(request: JsonRequest) -> Result<Response, ApiError> {
    let request = request.preferring(ModelKind::Reranker);
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    model.require_reranking()?;
    let body = &request.body;
    let is_tei = body["documents"].is_null() && !body["texts"].is_null();
    let (name, returns_texts) =
        if is_tei { ("texts", body.flag("return_text")?) } else { ("documents", body.flag("return_documents")?) };
    let (top_n, is_raw) = (body.field("top_n")?.unwrap_or(usize::MAX), body.flag("raw_scores")?);
    let (log, tokenizing) = (request.log.clone(), model.clone());
    let read = request.blocking(move |body, server, _| {
        let documents = documents(body, name)?;
        let pairs = pairs(body, name, &documents, &tokenizing, &server.config)?;
        let returned: Vec<String> = documents.into_iter().filter(|_| returns_texts).map(str::to_owned).collect();
        Ok((pairs, returned))
    });
    let (pairs, returned) = read.await?;
    let Results { items, tokens } = retrieval::rerank(&model, pairs, is_raw, &log).await?;

    let write = move || {
        let result = |&(index, score): &(usize, f32)| match (is_tei, returned.get(index)) {
            (true, None) => json!({"index": index, "score": score}),
            (true, Some(text)) => json!({"index": index, "score": score, "text": text}),
            (false, None) => json!({"index": index, "relevance_score": score}),
            (false, Some(text)) => json!({"index": index, "relevance_score": score, "document": {"text": text}}),
        };
        let results: Value = items.iter().take(top_n).map(result).collect();
        if is_tei {
            return json_response(&results);
        }
        let usage = json!({"prompt_tokens": tokens, "total_tokens": tokens});
        json_response(&json!({"object": "list", "model": model.name, "usage": usage, "results": results}))
    };
    Ok(spawn_blocking(write).await?)
}

fn documents<'a>(body: &'a JsonBody, name: &'static str) -> Result<Vec<&'a str>, ApiError> {
    let invalid = || ApiError::invalid(name, format!("{name} must be a list of texts, or of objects with a text"));
    if body[name].as_array().ok_or_else(invalid)?.is_empty() {
        return Ok(Vec::new());
    }
    texts(body, name)?.iter().map(|item| item.as_str().or(item["text"].as_str()).ok_or_else(invalid)).collect()
}

fn pairs(
    body: &JsonBody,
    name: &'static str,
    documents: &[&str],
    model: &LoadedModel,
    config: &Config,
) -> Result<Vec<RetrievalInput>, ApiError> {
    let query: &str = body.field("query")?.ok_or_else(|| ApiError::invalid("query", "query must be a text"))?;
    if query.len().saturating_mul(documents.len()) > config.body_limit {
        let message = "the query is read with each document, and that many copies of it are over --body-limit; \
                       shorten it, or send fewer documents";
        return Err(ApiError::invalid("query", message));
    }
    let options = input_options(body, config.truncates)?;
    if options.is_bare {
        return Err(ApiError::invalid("add_special_tokens", "a reranker always needs its special tokens"));
    }
    if options.prompt_name.is_some() && !model.retrieval.prompts_queries() {
        return Err(ApiError::invalid("prompt_name", "this model's instruction is fixed in its template"));
    }
    let pair = |(index, document): (usize, &&str)| {
        body.check_client()?;
        model.retrieval.pair(query, document, options).map_err(|error| refusal(error, name, index, options.truncate))
    };
    documents.iter().enumerate().map(pair).collect()
}
