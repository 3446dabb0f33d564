//! Checks a typed request against its model, and builds its prompts and grammar.

use packwise_engine::PromptImages;
use packwise_generation::{
    GenerationInput, GenerationParams, GrammarError, Guidance, VisionError, check_schema, gbnf_to_lark,
};
use packwise_text::{ChatInput, Prompt, Reply, Role};

use crate::error::ApiError;
use crate::log::RequestLog;
use crate::model::LoadedModel;
use crate::request::{ChatRequest, Format, GenerationRequest, RequestInput, ToolChoice};

/// The most stop strings in a request, and the longest.
pub const MAX_STOP_STRINGS: usize = 64;
pub const MAX_STOP_BYTES: usize = 1024;
const MAX_MESSAGES: usize = 10_000;
const MAX_TOOLS: usize = 1024;
/// The schemas of all the tools in one grammar may take this many times the limits for one schema.
const MAX_SCHEMAS_TOGETHER: f64 = 2.0;
/// The longest text that is tokenized only to be counted, unless the context is longer.
pub(crate) const MAX_COUNTED_TOKENS: usize = 1 << 19;
/// The most logprobs, alternatives included, that a response keeps in memory.
pub(crate) const MAX_LOGPROBS: usize = 1_000_000;

/// An input for each of the request's prompts, and the parameters for all of them.
pub(crate) fn prepare(
    request: GenerationRequest,
    model: &LoadedModel,
    log: &RequestLog,
) -> Result<(Vec<GenerationInput>, GenerationParams), ApiError> {
    let GenerationRequest { input, mut params, stop, format, ignore_eos, context, n, stream } = request;
    if stop.len() > MAX_STOP_STRINGS || stop.iter().any(|string| string.len() > MAX_STOP_BYTES) {
        let message = format!("stop takes up to {MAX_STOP_STRINGS} strings of up to {MAX_STOP_BYTES} bytes");
        return Err(ApiError::invalid("stop", message));
    }
    params.sampling.validate()?;
    params.streams_calls = stream;
    if ignore_eos {
        params.sampling.bias.extend(model.tokenizer.end_ids().iter().map(|&id| (id, f32::NEG_INFINITY)));
    }
    let room = Room { context: context.unwrap_or(usize::MAX).min(model.context), answer: params.max_tokens.min(1) };
    let inputs = match input {
        RequestInput::Chat(mut request) => {
            if !request.left_out.is_empty() {
                log.add("tools_left_out", request.left_out.join(","));
            }
            model.add_system_prompt(&mut request.chat);
            let (prompt, images) = fitting_prompt(&mut request, room, model, log)?;
            let mut input =
                GenerationInput::chat(model.chat_template()?, &model.tokenizer, &request.chat, prompt, &stop);
            input.images = images;
            input.guidance = chat_guidance(&request, format, &mut input.reply, params.parallel_tool_calls, model)?;
            vec![input]
        }
        RequestInput::Prompts(prompts) => {
            prompts.iter().try_for_each(|prompt| room.check("prompt", prompt))?;
            let scored = if params.prompt_logprobs { prompts.iter().map(Vec::len).sum::<usize>() * n } else { 0 };
            if scored * (1 + params.logprobs.unwrap_or(0)) > MAX_LOGPROBS {
                return Err(ApiError::TooManyLogprobs);
            }
            let guidance = format.map(|format| format_guidance(format, &Reply::plain(&[]), model)).transpose()?;
            let input = |prompt| {
                let mut input = GenerationInput::completion(prompt, &stop);
                input.guidance = guidance.clone().unwrap_or_default();
                input
            };
            prompts.into_iter().map(input).collect()
        }
    };
    Ok((inputs, params))
}

/// What a prompt must fit in. A `max_tokens` that does not fit is not an error, because agents ask for all that they
/// could ever need.
#[derive(Clone, Copy)]
pub(crate) struct Room {
    pub context: usize,
    /// The fewest tokens that must be left.
    pub answer: usize,
}

impl Room {
    pub fn check(self, param: &'static str, prompt: &[u32]) -> Result<(), ApiError> {
        if prompt.len() + self.answer > self.context {
            return Err(ApiError::ContextOverflow { param, tokens: prompt.len(), context: self.context });
        }
        Ok(())
    }
}

pub(crate) fn check_message_count(count: usize) -> Result<(), ApiError> {
    if count > MAX_MESSAGES {
        return Err(ApiError::invalid(
            "messages",
            format!("there are {count} messages, and the limit is {MAX_MESSAGES}"),
        ));
    }
    Ok(())
}

/// The tokens that a conversation would be given as, for a route that only counts or shows them.
pub(crate) fn chat_tokens(mut chat: ChatInput, model: &LoadedModel) -> Result<Vec<u32>, ApiError> {
    model.add_system_prompt(&mut chat);
    Ok(chat_prompt(&chat, model.context.max(MAX_COUNTED_TOKENS), model)?.0.ids)
}

/// Applies the chat template. It gives up early on a conversation that is far longer than `limit` tokens.
fn chat_prompt(chat: &ChatInput, limit: usize, model: &LoadedModel) -> Result<(Prompt, PromptImages), ApiError> {
    check_message_count(chat.messages.len())?;
    if chat.tools.len() > MAX_TOOLS {
        return Err(ApiError::invalid(
            "tools",
            format!("there are {} tools, and the limit is {MAX_TOOLS}", chat.tools.len()),
        ));
    }
    let (template, of_text) = (model.chat_template()?, |error| ApiError::of_text(error, "messages", limit));
    if chat.images().next().is_none() {
        return Ok((template.apply_within(&model.tokenizer, chat, limit).map_err(of_text)?, PromptImages::default()));
    }
    model.vision()?.chat(template, &model.tokenizer, chat, limit).map_err(|error| match error {
        VisionError::Text(error) => of_text(error),
        VisionError::Busy => ApiError::QueueFull,
        other => ApiError::invalid("messages", other.to_string()),
    })
}

/// The prompt for the whole conversation, or if the request allows it for as many of its last turns as fit. A turn
/// begins with a user message, and system messages always stay.
fn fitting_prompt(
    request: &mut ChatRequest,
    room: Room,
    model: &LoadedModel,
    log: &RequestLog,
) -> Result<(Prompt, PromptImages), ApiError> {
    let fit = |chat: &ChatInput| {
        let prompt = chat_prompt(chat, room.context, model)?;
        room.check("messages", &prompt.0.ids).map(|()| prompt)
    };
    let whole = fit(&request.chat);
    if !request.truncates || !matches!(whole, Err(ApiError::ContextOverflow { .. })) {
        return whole;
    }
    let messages = std::mem::take(&mut request.chat.messages);
    let turns: Vec<usize> = (1..messages.len()).filter(|&index| messages[index].role == Role::User).collect();
    let mut fit_from = |start: usize| {
        let kept =
            messages.iter().enumerate().filter(|(index, message)| *index >= start || message.role == Role::System);
        request.chat.messages = kept.map(|(_, message)| message.clone()).collect();
        fit(&request.chat)
    };
    let first_fitting = turns.partition_point(|&start| fit_from(start).is_err());
    let Some(&start) = turns.get(first_fitting).or(turns.last()) else { return whole };
    let prompt = fit_from(start)?;
    log.add("messages_dropped", messages.len() - request.chat.messages.len());
    Ok(prompt)
}

fn chat_guidance(
    request: &ChatRequest,
    format: Option<(&'static str, Format)>,
    reply: &mut Reply,
    parallel_calls: bool,
    model: &LoadedModel,
) -> Result<Guidance, ApiError> {
    let ChatRequest { chat, tool_choice, .. } = request;
    let forced = match tool_choice {
        ToolChoice::None => {
            return match (reply.forbid_calls(), format) {
                (_, Some(format)) => format_guidance(format, reply, model),
                (Some(grammar), None) => compile("tool_choice", grammar, reply, model),
                (None, None) => Ok(Guidance::Free),
            };
        }
        ToolChoice::Auto => None,
        ToolChoice::Required => Some(None),
        ToolChoice::Function(name) => Some(Some(name.as_str())),
    };
    let is_in_grammar = |tool: &serde_json::Value| match forced {
        Some(only) => only.is_none_or(|name| tool["function"]["name"] == name),
        None => format.is_some(),
    };
    // The schema of any other tool is checked when a call begins, and the call is not constrained if it fails.
    let mut load = 0.0;
    for tool in chat.tools.iter().filter(|tool| is_in_grammar(tool) || tool["function"]["strict"] == true) {
        let refusal = |limit| {
            ApiError::invalid("tools", format!("the tool {} cannot be enforced: {limit}", tool["function"]["name"]))
        };
        let share = check_schema(&tool["function"]["parameters"]).map_err(refusal)?;
        load += if is_in_grammar(tool) { share } else { 0.0 };
        if load > MAX_SCHEMAS_TOGETHER {
            return Err(ApiError::invalid(
                "tools",
                "the tools' schemas are too large to enforce together; offer fewer",
            ));
        }
    }
    match (forced, format) {
        // A forced call leaves the reply no content for a format to apply to.
        (Some(only), _) => {
            let missing = || ApiError::invalid("tool_choice", "tool_choice asks for a tool that is not in tools");
            compile("tool_choice", reply.call_grammar(only, parallel_calls).ok_or_else(missing)?, reply, model)
        }
        (None, Some(format)) => format_guidance(format, reply, model),
        (None, None) if chat.tools.is_empty() => Ok(Guidance::Free),
        (None, None) => Ok(model.grammar_compiler(reply).map_or(Guidance::Free, Guidance::Calls)),
    }
}

fn format_guidance(
    (param, format): (&'static str, Format),
    reply: &Reply,
    model: &LoadedModel,
) -> Result<Guidance, ApiError> {
    let grammar = match format {
        Format::JsonSchema(schema) => {
            check_schema(&schema).map(|_| reply.json_grammar(&schema)).map_err(GrammarError::from)
        }
        Format::Gbnf(source) => {
            gbnf_to_lark(&source).map(|rules| reply.content_grammar(&rules)).map_err(GrammarError::from)
        }
    };
    compile(param, grammar.map_err(|cause| ApiError::Grammar { param, cause })?, reply, model)
}

fn compile(param: &'static str, grammar: String, reply: &Reply, model: &LoadedModel) -> Result<Guidance, ApiError> {
    let constraint = model.grammar_compiler(reply).and_then(|compiler| compiler.compile(grammar));
    constraint.map(Guidance::Grammar).map_err(|cause| ApiError::Grammar { param, cause })
}
