//! `/tokenize` and `/detokenize`, with the fields of both llama.cpp and vLLM.

use std::sync::Arc;

use axum::Router;
use axum::response::Response;
use axum::routing::post;
use packwise_text::Tokenizer;
use serde_json::{Value, json};

use super::json_body::{Fields, JsonBody};
use super::json_request::JsonRequest;
use super::output::{JsonList, with_field};
use super::response::{json_response, json_text_response};
use super::{fields, openai};
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::prepare::{MAX_COUNTED_TOKENS, chat_tokens};
use crate::server::Server;

pub(crate) fn routes() -> Router<Arc<Server>> {
    Router::new().route("/tokenize", post(tokenize)).route("/detokenize", post(detokenize))
}

async fn tokenize(request: JsonRequest) -> Result<Response, ApiError> {
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    let respond = request.blocking(move |body, _, _| {
        let (ids, with_pieces) = (ids(body, &model)?, body.flag("with_pieces")?);
        let mut tokens = JsonList::default();
        for &id in &ids {
            tokens.push(&if with_pieces { json!({"id": id, "piece": piece(&model.tokenizer, id)}) } else { id.into() });
        }
        Ok(json_text_response(with_field(
            &json!({"count": ids.len(), "max_model_len": model.context}),
            "tokens",
            tokens,
        )))
    });
    respond.await
}

fn ids(body: &JsonBody, model: &LoadedModel) -> Result<Vec<u32>, ApiError> {
    let limit = model.context.max(MAX_COUNTED_TOKENS);
    if !body["messages"].is_null() {
        return chat_tokens(openai::chat_input(body)?, model);
    }
    // The two servers differ in their defaults too.
    let (param, text, adds_special) = match (body.field::<&str>("content")?, body.field("prompt")?) {
        (Some(text), _) => ("content", text, body.flag("add_special")?),
        (None, Some(text)) => ("prompt", text, body.field("add_special_tokens")?.unwrap_or(true)),
        (None, None) => return Err(ApiError::invalid("content", "send a text as content or prompt, or messages")),
    };
    let tokenizer = &model.tokenizer;
    tokenizer.check_length(text, limit).map_err(|error| ApiError::of_text(error, param, limit))?;
    if body.field("parse_special")? == Some(false) {
        return Err(ApiError::invalid("parse_special", "parse_special cannot be turned off"));
    }
    Ok(if adds_special { tokenizer.encode(text) } else { tokenizer.encode_bare(text) })
}

/// A token's text, or its bytes if they are not valid UTF-8.
fn piece(tokenizer: &Tokenizer, id: u32) -> Value {
    String::from_utf8(tokenizer.bytes(id)).map_or_else(|error| error.into_bytes().into(), Value::from)
}

async fn detokenize(request: JsonRequest) -> Result<Response, ApiError> {
    let model = request.model().await?;
    let _slot = request.server.take_slots(1)?;
    let respond = request.blocking(move |body, _, _| {
        if !body["tokens"].is_array() {
            return Err(ApiError::invalid("tokens", "tokens must be a list of token ids"));
        }
        let ids = fields::token_ids(&body["tokens"], "tokens", &model)?;
        // As in llama.cpp, control tokens and a first token's space are kept.
        let bytes: Vec<u8> = ids.into_iter().flat_map(|id| model.tokenizer.bytes(id)).collect();
        let text = String::from_utf8_lossy(&bytes);
        Ok(json_response(&json!({"content": text, "prompt": text})))
    });
    respond.await
}
