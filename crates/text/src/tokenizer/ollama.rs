//! Corrections for the tokenizers that Ollama's converter writes. Ollama makes up for their faults in its own code.
//!
//! Each correction applies only where the metadata cannot be right as it stands, so files from early versions of
//! llama.cpp get some of them too.

use packwise_gguf::Metadata;

use super::TokenType;
use super::byte_encoding::{METASPACE, parse_byte_fallback};
use super::pretokenizers::{self, Pretokenizer};
use super::string_index::StringIndex;
use crate::{Error, keys};

/// Published vocabularies, each told by one token and its id, with their pre-tokenizers.
const VOCABULARIES: &[(u32, &str, &str)] = &[
    (128_009, "<|eot_id|>", "llama-bpe"),
    (151_643, "<|endoftext|>", "qwen2"),
    (248_044, "<|endoftext|>", "qwen35"),
    (199_999, "<|endoftext|>", "gpt-4o"), // gpt-oss and Phi-4-mini
    (100_257, "<|endoftext|>", "dbrx"),   // Phi-4 and OLMo 2
    (50_256, "<|endoftext|>", "gpt-2"),
    (999, "<SPECIAL_999>", "tekken"),
    (3, "<repo_name>", "smollm"),
];

/// Architectures whose published models all have one pre-tokenizer.
const ARCHITECTURES: &[(&[&str], &str)] = &[
    (&["gptoss", "gpt-oss"], "gpt-4o"),
    (&["lfm2", "lfm2moe"], "lfm2"),
    (&["mistral3"], "tekken"),
    (&["qwen35", "qwen35moe"], "qwen35"),
];

/// Keys that only Ollama's files of Gemma 3 have.
const GEMMA3_KEYS: &[&str] = &[
    "gemma3.mm.tokens_per_image",
    "gemma3.vision.block_count",
    "gemma3.rope.global.freq_base",
    "gemma3.rope.local.freq_base",
    "tokenizer.ggml.add_padding_token",
    "tokenizer.ggml.add_unknown_token",
];

/// Gemma has no system turn. A system message opens the first user turn.
const GEMMA3_TEMPLATE: &str = r"{{- bos_token }}
{%- set has_system = messages[0].role == 'system' %}
{%- for message in (messages[1:] if has_system else messages) %}
    {%- if (message.role == 'user') != loop.index0 is even %}
        {{- raise_exception('the user and the assistant must take turns') }}
    {%- endif %}
    {{- '<start_of_turn>' + ('model' if message.role == 'assistant' else message.role) + '\n' }}
    {%- if loop.first and has_system %}{{ messages[0].content + '\n\n' }}{% endif %}
    {{- message.content | trim + '<end_of_turn>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<start_of_turn>model\n' }}{% endif %}";

fn architecture(metadata: &Metadata) -> &str {
    metadata.require(keys::ARCHITECTURE).unwrap_or_default()
}

/// Gemma puts no space before a text. Ollama's files do not say so.
pub(super) fn is_gemma(metadata: &Metadata) -> bool {
    architecture(metadata).starts_with("gemma")
}

/// Ollama calls Gemma 4's tokenizer `llama`, and gives it scores that are only the ids.
pub(super) fn is_mislabelled_gemma4(metadata: &Metadata) -> bool {
    metadata.require(keys::PRETOKENIZER) == Ok("gemma4")
        || (architecture(metadata) == "gemma4" && metadata.get(keys::MERGES).is_some())
}

/// The pre-tokenizer that goes with this vocabulary or architecture. Ollama writes `default` for most.
pub(super) fn implied_pretokenizer(metadata: &Metadata, tokens: &StringIndex) -> Option<&'static Pretokenizer> {
    let by_token = VOCABULARIES.iter().find(|&&(id, token, _)| tokens.find(token) == Some(id));
    let by_architecture = ARCHITECTURES.iter().find(|(names, _)| names.contains(&architecture(metadata)));
    pretokenizers::named(by_token.map(|entry| entry.2).or(by_architecture.map(|entry| entry.1))?)
}

/// Ollama calls any vocabulary from a `tokenizer.json` byte-level, and drops the settings that another kind needs.
pub(super) fn check_byte_level(tokens: &StringIndex, token_types: &[TokenType]) -> Result<(), Error> {
    let is_piece = |token| tokens.find(token).is_some_and(|id| !token_types[id as usize].is_special());
    if is_piece(METASPACE) && is_piece("<0x0A>") {
        return Err(Error::Tokenizer(format!(
            "{} is \"gpt2\", but the vocabulary is SentencePiece's, as when Ollama imports a checkpoint that has no \
             tokenizer.model; convert the checkpoint with `packwise convert`",
            keys::MODEL
        )));
    }
    Ok(())
}

/// Restores the types that Ollama writes as normal: those of byte tokens, and of Gemma's markers and HTML tags, which
/// come before the byte tokens and which no merge forms.
pub(super) fn retype(metadata: &Metadata, model: &str, tokens: &StringIndex, token_types: &mut [TokenType]) {
    let tags_end = tokens.find("<0x00>").filter(|_| model == "llama" && is_gemma(metadata)).unwrap_or(0);
    for (id, token) in tokens.iter().filter(|(_, token)| token.starts_with(['<', '['])) {
        let token_type = &mut token_types[id as usize];
        if *token_type == TokenType::Normal && parse_byte_fallback(token).is_some() {
            *token_type = TokenType::Byte;
        } else if *token_type == TokenType::Normal && id < tags_end {
            *token_type = TokenType::UserDefined;
        }
    }
}

/// A chat template for a file that has none because Ollama keeps its own beside the file.
pub(crate) fn chat_template(metadata: &Metadata) -> Option<&'static str> {
    let is_ollamas = GEMMA3_KEYS.iter().any(|key| metadata.get(key).is_some())
        || metadata.get("gemma3.attention.layer_norm_rms_epsilon").is_none();
    (architecture(metadata) == "gemma3" && is_ollamas).then_some(GEMMA3_TEMPLATE)
}
