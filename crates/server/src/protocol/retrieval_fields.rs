//! Reads the request fields that the routes for embeddings and reranking share.

use packwise_generation::{InputOptions, RetrievalInput};
use serde::Deserialize;
use serde_json::Value;

use super::fields::texts;
use super::json_body::{Fields, JsonBody};
use super::unsupported::refuse_field;
use crate::error::ApiError;
use crate::model::LoadedModel;
use crate::retrieval::refusal;

const PROMPT: &str = "choose one of the model's prompts with prompt_name, or put the words in the text";
const TRUNCATION: &str = "use truncate or truncate_prompt_tokens";

/// Fields of other servers that would change the result, each with the remedy.
const UNSUPPORTED: [(&str, &str); 8] = [
    ("input_type", PROMPT),
    ("instruction", PROMPT),
    ("task", PROMPT),
    ("late_chunking", "each text is embedded by itself"),
    ("max_chunks_per_doc", TRUNCATION),
    ("max_tokens_per_doc", TRUNCATION),
    ("truncation_direction", "texts are cut on the side that the model's file says"),
    ("truncation_side", "texts are cut on the side that the model's file says"),
];

/// `truncates` applies if the request does not say.
pub(super) fn input_options(body: &Value, truncates: bool) -> Result<InputOptions<'_>, ApiError> {
    UNSUPPORTED.iter().try_for_each(|(name, remedy)| refuse_field(body, name, remedy))?;
    let mut options = InputOptions::default();
    options.prompt_name = body.field("prompt_name")?;
    options.is_bare = body.field("add_special_tokens")? == Some(false);
    // The second name is Jina's.
    options.truncate = body.field("truncate")?.or(body.field("truncation")?).unwrap_or(truncates);
    // In vLLM, -1 is the model's limit.
    if let Some(limit) = body.field::<i64>("truncate_prompt_tokens")? {
        (options.truncate, options.max_length) = (true, usize::try_from(limit).ok());
    }
    Ok(options)
}

/// The inputs for the field `name`, which holds a text or a list of token ids, or a list of either.
pub(super) fn embedding_inputs(
    body: &JsonBody,
    name: &'static str,
    mut options: InputOptions,
    model: &LoadedModel,
) -> Result<Vec<RetrievalInput>, ApiError> {
    // Clients rely on any text that fits the context being served. Cut, it gets sentence-transformers' vector.
    let has_own_limit = model.retrieval.max_length() == model.requested_context && options.max_length.is_none();
    if has_own_limit && body["truncate"].is_null() && body["truncation"].is_null() {
        options.truncates_up_to = model.full_context;
    }
    let input = |(index, item): (usize, &Value)| {
        body.check_client()?;
        let input = match (item, Vec::<u32>::deserialize(item)) {
            (Value::String(text), _) => model.retrieval.text(text, options),
            (_, Ok(ids)) if options.prompt_name.is_none() => model.retrieval.ids(&ids, options),
            (_, Ok(_)) => return Err(ApiError::invalid("prompt_name", "prompt_name needs texts, not token ids")),
            (_, Err(_)) => {
                let message = format!("{name} must be a text, a list of token ids, or a list of either");
                return Err(ApiError::invalid(name, message));
            }
        };
        input.map_err(|error| refusal(error, name, index, options.truncate))
    };
    texts(body, name)?.iter().enumerate().map(input).collect()
}
