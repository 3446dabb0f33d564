//! Reads requests. Unknown fields are ignored, since clients send many; a known one of the wrong type is refused.

use std::collections::BTreeMap;

use axum::body::Body;
use axum::http::StatusCode;
use packwise_engine::Sampling;
use serde::Deserialize;
use serde_json::Value;

use crate::catalog::LoadedModel;
use crate::error::ApiError;

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;
const MAX_TOP_LOGPROBS: usize = 20;
const MAX_CHOICES: usize = 128;

/// The text, unless it came as token ids, and its ids.
pub(crate) type Text<'a> = (Option<&'a str>, Vec<u32>);

/// A JSON object.
pub(crate) struct Request(pub Value);

impl Request {
    pub async fn read(body: Body, limit: usize) -> Result<Self, ApiError> {
        let bytes = axum::body::to_bytes(body, limit).await.map_err(|_| {
            let message = format!("The body is incomplete, or over the limit of {limit} bytes that --body-limit sets.");
            ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "request_too_large", message)
        })?;
        let malformed = |problem: String| ApiError::new(StatusCode::BAD_REQUEST, "invalid_json", problem);
        match serde_json::from_slice(bytes.strip_prefix("\u{FEFF}".as_bytes()).unwrap_or(&bytes)) {
            Ok(value @ Value::Object(_)) => Ok(Self(value)),
            Ok(_) => Err(malformed("The body must be a JSON object.".into())),
            Err(error) => Err(malformed(format!("The body is not valid JSON: {error}."))),
        }
    }

    /// Null counts as absent.
    pub fn field<'a, T: Deserialize<'a>>(&'a self, name: &str) -> Result<Option<T>, ApiError> {
        Option::deserialize(&self.0[name]).map_err(|error| ApiError::invalid(name, format!("{name}: {error}")))
    }

    pub fn flag(&self, name: &str) -> Result<bool, ApiError> {
        Ok(self.field(name)? == Some(true))
    }

    pub fn count(&self, name: &str, least: usize, most: usize) -> Result<Option<usize>, ApiError> {
        match self.field(name)? {
            Some(count) if !(least..=most).contains(&count) => {
                Err(ApiError::invalid(name, format!("{name} must be from {least} to {most}, not {count}")))
            }
            count => Ok(count),
        }
    }

    /// The number of alternatives to report beside each token's log probability.
    pub fn top_logprobs(&self, name: &str) -> Result<Option<usize>, ApiError> {
        self.count(name, 0, MAX_TOP_LOGPROBS)
    }

    /// A field that holds a text or a list of token ids, or a list of either.
    pub fn texts(&self, name: &str, model: &LoadedModel, most: usize) -> Result<Vec<Text<'_>>, ApiError> {
        let refusal = |problem: String| ApiError::invalid(name, format!("{name} {problem}"));
        let items = match &self.0[name] {
            Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => &items[..],
            one => std::slice::from_ref(one),
        };
        if items.len() > most {
            return Err(refusal(format!("has {} items, and the limit is {most}", items.len())));
        }
        let encode = |item: &Value| match item {
            Value::String(text) => Ok(model.tokenizer.encode(text)),
            _ => Vec::deserialize(item)
                .map_err(|_| refusal("must be a text, a list of token ids, or a list of either".into())),
        };
        let check = |ids: Vec<u32>| match ids.iter().find(|&&id| id as usize >= model.vocabulary) {
            Some(id) => Err(refusal(format!("has the token id {id}, but the vocabulary has {}", model.vocabulary))),
            None if ids.is_empty() => Err(refusal("is empty".into())),
            None => Ok(ids),
        };
        items.iter().map(|item| Ok((item.as_str(), check(encode(item)?)?))).collect()
    }
}

/// What the generating endpoints have in common.
pub(crate) struct Settings {
    pub sampling: Sampling,
    pub max_tokens: usize,
    pub stop: Vec<String>,
    pub choices: usize,
    /// `None` if no log probabilities are wanted.
    pub top_logprobs: Option<usize>,
    pub scores_prompt: bool,
    /// The reply ends with its first tool call.
    pub one_call: bool,
}

impl Settings {
    pub fn read(request: &Request, model: &LoadedModel, default_max_tokens: usize) -> Result<Self, ApiError> {
        if !model.generates {
            return Err(ApiError::invalid(
                "model",
                format!("{} is an embedding model; use /v1/embeddings", model.name),
            ));
        }
        let stop: Vec<String> = match &request.0["stop"] {
            Value::String(one) => vec![one.clone()],
            _ => request.field("stop")?.unwrap_or_default(),
        };
        if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|string| string.len() > MAX_STOP_BYTES) {
            return Err(ApiError::invalid(
                "stop",
                format!("stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes"),
            ));
        }
        // Clients of llama.cpp's server write -1 for "no limit".
        let limit = request.field::<i64>("max_completion_tokens")?.or(request.field("max_tokens")?);
        Ok(Self {
            sampling: sampling(request, model)?,
            max_tokens: limit.map_or(default_max_tokens, |limit| usize::try_from(limit).unwrap_or(usize::MAX)),
            stop,
            choices: request.count("n", 1, MAX_CHOICES)?.unwrap_or(1),
            top_logprobs: None,
            scores_prompt: false,
            one_call: request.field("parallel_tool_calls")? == Some(false),
        })
    }

    /// A limit on the answer that is merely too generous is no fault: agents ask for all that they could ever need.
    pub fn check_length(&self, parameter: &str, prompt: &[u32], model: &LoadedModel) -> Result<(), ApiError> {
        if prompt.len() + self.max_tokens.min(1) > model.context {
            return Err(ApiError::too_long(parameter, prompt.len(), model.context));
        }
        Ok(())
    }
}

fn sampling(request: &Request, model: &LoadedModel) -> Result<Sampling, ApiError> {
    let mut sampling = model.sampling.clone();
    let numbers = [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("frequency_penalty", &mut sampling.frequency_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
    ];
    for (name, setting) in numbers {
        *setting = request.field(name)?.unwrap_or(*setting);
    }
    let repetition_penalty = request.field("repetition_penalty")?.or(request.field("repeat_penalty")?);
    sampling.repetition_penalty = repetition_penalty.unwrap_or(sampling.repetition_penalty);
    sampling.top_k = request.field::<i64>("top_k")?.map_or(sampling.top_k, |count| count.max(0) as usize);
    sampling.seed = request.field::<i128>("seed")?.map(|seed| seed as u64);
    for (token, bias) in request.field::<BTreeMap<&str, f32>>("logit_bias")?.unwrap_or_default() {
        let id = token.parse().ok().filter(|&id: &u32| (id as usize) < model.vocabulary).ok_or_else(|| {
            ApiError::invalid(
                "logit_bias",
                format!("logit_bias takes token ids below {}, not {token:?}", model.vocabulary),
            )
        })?;
        sampling.bias.push((id, bias));
    }
    sampling.check().map_err(|problem| ApiError::invalid(problem.split(' ').next().unwrap_or_default(), &problem))?;
    if request.flag("ignore_eos")? {
        sampling.bias.extend(model.tokenizer.end_ids().iter().map(|&id| (id, f32::NEG_INFINITY)));
    }
    Ok(sampling)
}
