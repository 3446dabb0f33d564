//! Reads the request fields that several of OpenAI's protocols have.

use std::collections::BTreeMap;

use packwise_engine::Sampling;
use packwise_generation::GenerationParams;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::protocol::json_body::JsonBody;
use crate::request::{GenerationRequest, RequestInput, ToolChoice};

const MAX_CHOICES: usize = 128;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_TEXTS: usize = 2048;

/// A request for one choice, with the fields that all three generating protocols read.
pub(super) fn generation_request(
    body: &JsonBody,
    model: &LoadedModel,
    input: RequestInput,
) -> Result<GenerationRequest, ApiError> {
    let stop = match &body["stop"] {
        Value::String(one) => vec![one.clone()],
        _ => body.field("stop")?.unwrap_or_default(),
    };
    let mut params = GenerationParams::new(sampling(body, model)?);
    params.parallel_tool_calls = body.field("parallel_tool_calls")?.unwrap_or(true);
    Ok(GenerationRequest {
        input,
        params,
        stop,
        ignore_eos: body.flag("ignore_eos")?,
        n: 1,
        stream: body.flag("stream")?,
    })
}

fn sampling(body: &JsonBody, model: &LoadedModel) -> Result<Sampling, ApiError> {
    let mut sampling = model.default_sampling.clone();
    for (name, parameter) in [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("frequency_penalty", &mut sampling.frequency_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
    ] {
        *parameter = body.field(name)?.unwrap_or(*parameter);
    }
    let repetition_penalty = body.field("repetition_penalty")?.or(body.field("repeat_penalty")?);
    sampling.repetition_penalty = repetition_penalty.unwrap_or(sampling.repetition_penalty);
    sampling.top_k = body.field::<i64>("top_k")?.map_or(sampling.top_k, |count| count.max(0) as usize);
    sampling.seed = body.field::<i128>("seed")?.map(|seed| seed as u64);
    for (token, bias) in body.field::<BTreeMap<&str, f32>>("logit_bias")?.unwrap_or_default() {
        let Some(id) = token.parse().ok().filter(|&id: &u32| (id as usize) < model.vocab_size) else {
            let message = format!("logit_bias takes token ids below {}, not {token:?}", model.vocab_size);
            return Err(ApiError::invalid("logit_bias", message));
        };
        sampling.bias.push((id, bias));
    }
    Ok(sampling)
}

/// A limit on generated tokens. A negative one means no limit, as in llama.cpp's server.
pub(super) fn token_limit(body: &JsonBody, name: &'static str) -> Result<Option<usize>, ApiError> {
    Ok(body.field::<i64>(name)?.map(|limit| usize::try_from(limit).unwrap_or(usize::MAX)))
}

/// `max_completion_tokens`, or its older name.
pub(super) fn max_tokens(body: &JsonBody) -> Result<Option<usize>, ApiError> {
    Ok(token_limit(body, "max_completion_tokens")?.or(token_limit(body, "max_tokens")?))
}

pub(super) fn n(body: &JsonBody) -> Result<usize, ApiError> {
    Ok(body.integer_in("n", 1..=MAX_CHOICES)?.unwrap_or(1))
}

pub(super) fn top_logprobs(body: &JsonBody, name: &'static str) -> Result<Option<usize>, ApiError> {
    body.integer_in(name, 0..=MAX_TOP_LOGPROBS)
}

pub(super) fn refuse_functions(body: &JsonBody) -> Result<(), ApiError> {
    match body["functions"] {
        Value::Null => Ok(()),
        _ => Err(ApiError::invalid("functions", "functions is no longer part of the protocol; send tools")),
    }
}

/// `function` is the object in `choice` that has the function's name, if it names one.
pub(super) fn tool_choice(choice: &Value, function: &Value) -> Result<ToolChoice, ApiError> {
    if let Some(name) = function["name"].as_str() {
        return Ok(ToolChoice::Function(name.to_owned()));
    }
    match choice.as_str() {
        None if choice.is_null() => Ok(ToolChoice::Auto),
        Some("auto") => Ok(ToolChoice::Auto),
        Some("none") => Ok(ToolChoice::None),
        Some("required") => Ok(ToolChoice::Required),
        _ => Err(ApiError::invalid("tool_choice", "tool_choice must be none, auto, required or one function")),
    }
}

/// The schema that a response format asks for. `schema` is the place in `format` where the protocol keeps one.
/// The format is ignored if a call is forced, since the reply then has no content.
pub(super) fn response_schema(format: &Value, schema: &Value, choice: &ToolChoice) -> Result<Option<Value>, ApiError> {
    if format.is_null() || matches!(choice, ToolChoice::Required | ToolChoice::Function(_)) {
        return Ok(None);
    }
    match format["type"].as_str() {
        Some("text") => Ok(None),
        Some("json_object") => Ok(Some(json!({"type": "object"}))),
        Some("json_schema") if schema.is_object() => Ok(Some(schema.clone())),
        _ => {
            let message = "response_format must have the type text, json_object, or json_schema with a schema";
            Err(ApiError::invalid("response_format", message))
        }
    }
}

pub(super) struct TokenizedText<'a> {
    /// `None` if the request gave token ids.
    pub text: Option<&'a str>,
    /// Never empty.
    pub ids: Vec<u32>,
}

/// A field that holds a text or a list of token ids, or a list of either.
pub(super) fn texts<'a>(
    body: &'a JsonBody,
    name: &'static str,
    model: &LoadedModel,
) -> Result<Vec<TokenizedText<'a>>, ApiError> {
    let invalid = |problem: &str| ApiError::invalid(name, format!("{name} {problem}"));
    let items = match &body[name] {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => &items[..],
        one => std::slice::from_ref(one),
    };
    if items.len() > MAX_TEXTS {
        return Err(invalid(&format!("has {} items, and the limit is {MAX_TEXTS}", items.len())));
    }
    let tokenize = |item: &'a Value| {
        let ids = match item {
            Value::String(text) => model.tokenizer.encode(text),
            _ => Vec::deserialize(item)
                .map_err(|_| invalid("must be a text, a list of token ids, or a list of either"))?,
        };
        match ids.iter().find(|&&id| id as usize >= model.vocab_size) {
            Some(id) => Err(invalid(&format!("has the token id {id}, but the vocabulary has {}", model.vocab_size))),
            None if ids.is_empty() => Err(invalid("is empty")),
            None => Ok(TokenizedText { text: item.as_str(), ids }),
        }
    };
    items.iter().map(tokenize).collect()
}
