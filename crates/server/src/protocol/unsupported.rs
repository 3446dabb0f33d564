//! Fields of other servers that would change the result and that this one does not implement. Each is refused, unless
//! it has a value with which it does nothing.

use serde_json::Value;

use crate::error::ApiError;

const SAMPLING: &str = "use temperature, top_k, top_p, min_p and the penalties";
const CONSTRAINT: &str = "use response_format, or a GBNF grammar";
const LEAVE_OUT: &str = "leave it out";

/// The name, the JSON values that do nothing, and the remedy. Null, false, and an empty text, list or object always
/// do nothing, unless `true` is listed.
const FIELDS: &[(&str, &[&str], &str)] = &[
    // llama.cpp and Ollama
    ("mirostat", &["0"], SAMPLING),
    ("typical_p", &["1"], SAMPLING),
    ("typ_p", &["1"], SAMPLING),
    ("tfs_z", &["1"], SAMPLING),
    ("top_a", &["0"], SAMPLING),
    ("top_n_sigma", &["0", "-1"], SAMPLING),
    ("dynatemp_range", &["0"], SAMPLING),
    ("xtc_probability", &["0"], SAMPLING),
    ("dry_multiplier", &["0"], SAMPLING),
    ("adaptive_target", &["-1"], SAMPLING),
    ("min_keep", &["0", "1"], SAMPLING),
    ("samplers", &[], "the order is always penalties, temperature, top_k, top_p, min_p"),
    ("n_probs", &["0"], "use logprobs"),
    ("post_sampling_probs", &[], "logprobs come from the raw logits"),
    ("n_cmpl", &["1"], "use n"),
    ("n_indent", &["0"], LEAVE_OUT),
    ("t_max_predict_ms", &["0", "-1"], "use max_tokens"),
    ("grammar_lazy", &[], CONSTRAINT),
    ("grammar_triggers", &[], CONSTRAINT),
    ("lora", &[], "start the server with --lora"),
    ("reasoning_format", &[r#""auto""#, r#""deepseek""#], "reasoning is always given apart from the content"),
    ("reasoning_budget_message", &[], LEAVE_OUT),
    ("parse_tool_calls", &["true"], LEAVE_OUT),
    ("chat_template", &[], "the model's own template is used"),
    // vLLM and SGLang
    ("use_beam_search", &[], "ask for n choices"),
    ("length_penalty", &["1"], SAMPLING),
    ("min_tokens", &["0"], "use ignore_eos with max_tokens"),
    ("stop_token_ids", &[], "use stop"),
    ("stop_regex", &[], "use stop"),
    ("include_stop_str_in_output", &[], LEAVE_OUT),
    ("no_stop_trim", &[], LEAVE_OUT),
    ("skip_special_tokens", &["true"], "use logprobs to see every token"),
    ("truncate_prompt_tokens", &[], "shorten the prompt"),
    ("allowed_token_ids", &[], "use logit_bias"),
    ("bad_words", &[], "use logit_bias"),
    ("logits_processors", &[], LEAVE_OUT),
    ("prompt_logprobs", &[], "use echo with logprobs, in /v1/completions"),
    ("prompt_embeds", &[], "send text or token ids"),
    ("documents", &[], "put them in a message, or in chat_template_kwargs"),
    ("lora_path", &[], "start the server with --lora"),
    ("structured_outputs", &[], CONSTRAINT),
    ("guided_json", &[], CONSTRAINT),
    ("guided_regex", &[], CONSTRAINT),
    ("guided_choice", &[], CONSTRAINT),
    ("guided_grammar", &[], CONSTRAINT),
    ("regex", &[], CONSTRAINT),
    ("ebnf", &[], CONSTRAINT),
    // OpenAI and Anthropic
    ("functions", &[], "it is no longer part of the protocol, so send tools"),
    ("function_call", &[r#""auto""#, r#""none""#], "use tool_choice"),
    ("modalities", &[r#"["text"]"#], "models here write only text"),
    ("audio", &[], "models here write only text"),
    ("web_search_options", &[], "offer a search function in tools"),
    ("moderation", &[], LEAVE_OUT),
    ("background", &[], "stream the response"),
    ("mcp_servers", &[], "offer their functions in tools"),
    ("container", &[], LEAVE_OUT),
    ("compaction", &[], "shorten the conversation in the client"),
    ("thread", &[], "this server stores nothing, so send all the messages"),
];

pub(super) fn refuse(fields: &Value) -> Result<(), ApiError> {
    for &(name, neutral, remedy) in FIELDS {
        if !does_nothing(&fields[name], neutral) {
            return Err(ApiError::invalid(name, format!("{name} is not supported; {remedy}")));
        }
    }
    Ok(())
}

/// Refuses one field, unless it is null, false or empty.
pub(super) fn refuse_field(fields: &Value, name: &'static str, remedy: &str) -> Result<(), ApiError> {
    if does_nothing(&fields[name], &[]) {
        return Ok(());
    }
    Err(ApiError::invalid(name, format!("{name} is not supported; {remedy}")))
}

fn does_nothing(value: &Value, neutral: &[&str]) -> bool {
    match value {
        Value::Null => true,
        Value::Bool(flag) => *flag == neutral.contains(&"true"),
        Value::Number(number) => neutral.iter().any(|text| text.parse().ok() == number.as_f64()),
        _ => {
            let json = value.to_string();
            [r#""""#, "[]", "{}"].iter().chain(neutral).any(|text| *text == json)
        }
    }
}
