//! The metadata keys that describe a tokenizer.

pub const ARCHITECTURE: &str = "general.architecture";
pub const NAME: &str = "general.name";
pub const MODEL: &str = "tokenizer.ggml.model";
pub const PRETOKENIZER: &str = "tokenizer.ggml.pre";
pub const TOKENS: &str = "tokenizer.ggml.tokens";
pub const TOKEN_TYPES: &str = "tokenizer.ggml.token_type";
pub const SCORES: &str = "tokenizer.ggml.scores";
pub const MERGES: &str = "tokenizer.ggml.merges";
pub const BOS: &str = "tokenizer.ggml.bos_token_id";
pub const EOS: &str = "tokenizer.ggml.eos_token_id";
pub const EOT: &str = "tokenizer.ggml.eot_token_id";
pub const EOM: &str = "tokenizer.ggml.eom_token_id";
/// Ollama's key for every id that ends generation.
pub const EOS_IDS: &str = "tokenizer.ggml.eos_token_ids";
pub const UNKNOWN: &str = "tokenizer.ggml.unknown_token_id";
/// The format misspells it.
pub const SEPARATOR: &str = "tokenizer.ggml.seperator_token_id";
pub const PADDING: &str = "tokenizer.ggml.padding_token_id";
pub const CLS: &str = "tokenizer.ggml.cls_token_id";
pub const MASK: &str = "tokenizer.ggml.mask_token_id";
pub const FIM_PADDING: &str = "tokenizer.ggml.fim_pad_token_id";
pub const FIM_REPOSITORY: &str = "tokenizer.ggml.fim_rep_token_id";
pub const FIM_SEPARATOR: &str = "tokenizer.ggml.fim_sep_token_id";
pub const SUPPRESSED_IDS: &str = "tokenizer.ggml.suppress_tokens";
pub const ADD_BOS: &str = "tokenizer.ggml.add_bos_token";
pub const ADD_EOS: &str = "tokenizer.ggml.add_eos_token";
/// Whether a separator follows the EOS between the texts of a pair.
pub const ADD_SEPARATOR: &str = "tokenizer.ggml.add_sep_token";
pub const CHARACTER_MAP: &str = "tokenizer.ggml.precompiled_charsmap";
pub const REMOVE_EXTRA_WHITESPACE: &str = "tokenizer.ggml.remove_extra_whitespaces";
pub const SPACE_PREFIX: &str = "tokenizer.ggml.add_space_prefix";
pub const PREPEND_SCHEME: &str = "tokenizer.ggml.metaspace.prepend_scheme";
pub const NFC: &str = "tokenizer.ggml.normalizer.nfc";
pub const LOWERCASE: &str = "tokenizer.ggml.normalizer.lowercase";
pub const STRIP_ACCENTS: &str = "tokenizer.ggml.normalizer.strip_accents";
pub const TEMPLATE: &str = "tokenizer.chat_template";
pub const TEMPLATE_NAMES: &str = "tokenizer.chat_templates";

// Settings of tokenizer.json for which GGUF has no standard key.
pub const IGNORE_MERGES: &str = "tokenizer.packwise.ignore_merges";
pub const LSTRIP_IDS: &str = "tokenizer.packwise.lstrip_token_ids";
pub const RSTRIP_IDS: &str = "tokenizer.packwise.rstrip_token_ids";
