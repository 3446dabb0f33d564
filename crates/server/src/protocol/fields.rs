//! Reads the request fields that several APIs have.

use std::collections::BTreeMap;

use packwise_engine::Sampling;
use serde::Deserialize;
use serde_json::{Map, Value, json};

use super::json_body::{Fields, JsonBody};
use super::unsupported;
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::request::{Format, GenerationRequest, RequestInput};

const MAX_TOP_LOGPROBS: usize = 20;
const MAX_TEXTS: usize = 2048;
/// The names of the thinking budget in llama.cpp and vLLM.
const THINKING_BUDGETS: [&str; 4] =
    ["thinking_budget_tokens", "reasoning_budget_tokens", "reasoning_budget", "thinking_token_budget"];

/// A request for one choice, with the settings that every API takes: in the body, or for Ollama in `options`.
pub(super) fn generation_request(
    fields: &Value,
    model: &LoadedModel,
    input: RequestInput,
    stream: bool,
) -> Result<GenerationRequest, ApiError> {
    unsupported::refuse(fields)?;
    let mut request = GenerationRequest::new(input, sampling(fields, model)?, stream);
    request.stop = match &fields["stop"] {
        Value::String(one) => vec![one.clone()],
        _ => fields.field("stop")?.unwrap_or_else(|| model.settings.stop.clone()),
    };
    request.ignore_eos = fields.flag("ignore_eos")?;
    request.params.parallel_tool_calls = fields.field("parallel_tool_calls")?.unwrap_or(true);
    request.params.thinking_budget = token_limit(fields, &THINKING_BUDGETS)?;
    if let Some(schema) = fields.field::<Map<String, Value>>("json_schema")? {
        set_format(&mut request, "json_schema", Format::JsonSchema(schema.into()))?;
    }
    if let Some(grammar) = fields.field::<String>("grammar")?.filter(|grammar| !grammar.is_empty()) {
        set_format(&mut request, "grammar", Format::Gbnf(grammar))?;
    }
    Ok(request)
}

pub(super) fn set_format(request: &mut GenerationRequest, param: &'static str, format: Format) -> Result<(), ApiError> {
    match request.format.replace((param, format)) {
        Some((other, _)) => Err(ApiError::invalid(param, format!("{other} and {param} both set the format; send one"))),
        None => Ok(()),
    }
}

fn sampling(fields: &Value, model: &LoadedModel) -> Result<Sampling, ApiError> {
    let mut sampling = model.default_sampling.clone();
    for (name, parameter) in [
        ("temperature", &mut sampling.temperature),
        ("top_p", &mut sampling.top_p),
        ("min_p", &mut sampling.min_p),
        ("frequency_penalty", &mut sampling.frequency_penalty),
        ("presence_penalty", &mut sampling.presence_penalty),
    ] {
        *parameter = fields.field(name)?.unwrap_or(*parameter);
    }
    let repetition_penalty = fields.field("repetition_penalty")?.or(fields.field("repeat_penalty")?);
    sampling.repetition_penalty = repetition_penalty.unwrap_or(sampling.repetition_penalty);
    sampling.repeat_last_n = token_limit(fields, &["repeat_last_n"])?.unwrap_or(sampling.repeat_last_n);
    sampling.top_k = fields.field::<i64>("top_k")?.map_or(sampling.top_k, |count| count.max(0) as usize);
    sampling.seed = fields.field::<i128>("seed")?.map(|seed| seed as u64).or(sampling.seed);
    for (token, bias) in fields.field::<BTreeMap<&str, f32>>("logit_bias")?.unwrap_or_default() {
        let Some(id) = token.parse().ok().filter(|&id: &u32| (id as usize) < model.vocab_size) else {
            let message = format!("logit_bias takes token ids below {}, not {token:?}", model.vocab_size);
            return Err(ApiError::invalid("logit_bias", message));
        };
        sampling.bias.push((id, bias));
    }
    // Two spellings of one id, such as 1 and 01, must not make the list longer than the vocabulary.
    sampling.bias.sort_by_key(|&(id, _)| id);
    sampling.bias.dedup_by_key(|&mut (id, _)| id);
    Ok(sampling)
}

/// A number of tokens, under the first of these names that is given. A negative one means no limit, as in llama.cpp.
pub(super) fn token_limit(fields: &Value, names: &[&'static str]) -> Result<Option<usize>, ApiError> {
    for name in names {
        if let Some(limit) = fields.field::<i64>(name)? {
            return Ok(Some(usize::try_from(limit).unwrap_or(usize::MAX)));
        }
    }
    Ok(None)
}

pub(super) fn top_logprobs(fields: &Value, name: &'static str) -> Result<Option<usize>, ApiError> {
    fields.integer_in(name, 0..=MAX_TOP_LOGPROBS)
}

/// The number of alternatives, if `logprobs` is true.
pub(super) fn chat_logprobs(fields: &Value) -> Result<Option<usize>, ApiError> {
    let top_logprobs = top_logprobs(fields, "top_logprobs")?.unwrap_or(0);
    Ok(fields.flag("logprobs")?.then_some(top_logprobs))
}

/// A function in the form that chat templates expect. Null fields are left out.
pub(super) fn template_tool(name: &str, description: &Value, parameters: &Value, strict: &Value) -> Value {
    let fields = [("description", description), ("parameters", parameters), ("strict", strict)];
    let mut function = json!({"name": name});
    for (key, value) in fields.into_iter().filter(|(_, value)| !value.is_null()) {
        function[key] = value.clone();
    }
    json!({"type": "function", "function": function})
}

/// The items of a field that holds a text or a list of token ids, or a list of either.
pub(super) fn texts<'a>(body: &'a JsonBody, name: &'static str) -> Result<&'a [Value], ApiError> {
    let items = match &body[name] {
        Value::Array(items) if items.first().is_some_and(|first| !first.is_number()) => &items[..],
        one => std::slice::from_ref(one),
    };
    if items.len() > MAX_TEXTS {
        return Err(ApiError::invalid(name, format!("{name} has {} items, and the limit is {MAX_TEXTS}", items.len())));
    }
    Ok(items)
}

/// The token ids in a list, which must be the model's.
pub(super) fn token_ids(list: &Value, name: &'static str, model: &LoadedModel) -> Result<Vec<u32>, ApiError> {
    let invalid = |problem: &str| ApiError::invalid(name, format!("{name} {problem}"));
    let ids = Vec::<u32>::deserialize(list)
        .map_err(|_| invalid("must be a text, a list of token ids, or a list of either"))?;
    match ids.iter().find(|&&id| id as usize >= model.vocab_size) {
        Some(id) => Err(invalid(&format!("has the token id {id}, but the vocabulary has {}", model.vocab_size))),
        None => Ok(ids),
    }
}

/// The ids of each of [`texts`], none of them empty.
pub(super) fn tokenize_all(
    body: &JsonBody,
    name: &'static str,
    model: &LoadedModel,
) -> Result<Vec<Vec<u32>>, ApiError> {
    let adds_special = body.field("add_special_tokens")?.unwrap_or(true);
    let tokenize = |item: &Value| {
        body.check_client()?;
        let ids = match item {
            Value::String(text) => model.encode(name, text, adds_special)?,
            _ => token_ids(item, name, model)?,
        };
        if ids.len() > model.context {
            return Err(ApiError::ContextOverflow { param: name, tokens: ids.len(), context: model.context });
        }
        if ids.is_empty() { Err(ApiError::invalid(name, format!("{name} is empty"))) } else { Ok(ids) }
    };
    texts(body, name)?.iter().map(tokenize).collect()
}
