//! Checks a typed request against its model, and builds its prompts and grammar.

use packwise_generation::{GenerationInput, GenerationParams};

use crate::catalog::LoadedModel;
use crate::error::ApiError;
use crate::request::{ChatRequest, GenerationRequest, RequestInput, ToolChoice};

const MAX_STOP_STRINGS: usize = 64;
const MAX_STOP_BYTES: usize = 1024;

/// An input for each of the request's prompts, and the parameters for all of them.
pub(crate) fn prepare(
    request: GenerationRequest,
    model: &LoadedModel,
) -> Result<(Vec<GenerationInput>, GenerationParams), ApiError> {
    let GenerationRequest { input, mut params, stop, ignore_eos, .. } = request;
    if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        let message = format!("stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", message));
    }
    params.sampling.validate()?;
    if ignore_eos {
        params.sampling.bias.extend(model.tokenizer.end_ids().iter().map(|&id| (id, f32::NEG_INFINITY)));
    }
    let inputs = match input {
        RequestInput::Chat(chat) => vec![chat_input(chat, &params, &stop, model)?],
        RequestInput::Prompts(prompts) => {
            prompts.iter().try_for_each(|prompt| check_length("prompt", prompt, params.max_tokens, model))?;
            prompts.into_iter().map(|prompt| GenerationInput::completion(prompt, &stop)).collect()
        }
    };
    Ok((inputs, params))
}

fn chat_input(
    request: ChatRequest,
    params: &GenerationParams,
    stop: &[String],
    model: &LoadedModel,
) -> Result<GenerationInput, ApiError> {
    let ChatRequest { mut chat, tool_choice, schema } = request;
    if tool_choice == ToolChoice::None {
        chat.tools.clear();
    }
    let template = model.chat_template()?;
    let mut input = GenerationInput::chat(template, &model.tokenizer, &chat, stop).map_err(ApiError::Messages)?;
    check_length("messages", &input.prompt, params.max_tokens, model)?;

    let call_grammar = |only| {
        let grammar = input.reply.call_grammar(only, params.parallel_tool_calls);
        grammar.ok_or_else(|| ApiError::invalid("tool_choice", "tool_choice asks for a tool that is not in tools"))
    };
    let (param, grammar) = match (&tool_choice, schema) {
        (ToolChoice::Required, _) => ("tool_choice", call_grammar(None)?),
        (ToolChoice::Function(name), _) => ("tool_choice", call_grammar(Some(name))?),
        (ToolChoice::None | ToolChoice::Auto, Some(schema)) => ("response_format", input.reply.json_grammar(&schema)),
        (ToolChoice::None | ToolChoice::Auto, None) => return Ok(input),
    };
    let constraint =
        model.compile_grammar(&input.reply, grammar).map_err(|cause| ApiError::Grammar { param, cause })?;
    input.constraint = Some(constraint);
    Ok(input)
}

/// Requires room for the prompt and, unless `max_tokens` is 0, for one token more. A `max_tokens` that does not fit is
/// not an error, because agents ask for all that they could ever need.
pub(crate) fn check_length(
    param: &'static str,
    prompt: &[u32],
    max_tokens: usize,
    model: &LoadedModel,
) -> Result<(), ApiError> {
    if prompt.len() + max_tokens.min(1) > model.context {
        return Err(ApiError::ContextOverflow { param, tokens: prompt.len(), context: model.context });
    }
    Ok(())
}
