//! How text is split into words before byte-pair encoding, under the names that GGUF files give the methods.

use super::patterns::*;

pub(crate) struct Pretokenizer {
    /// The first is the one that the converter writes.
    pub names: &'static [&'static str],
    pub lowercase: bool,
    /// Regexes, each with the text that replaces its matches before the text is split.
    pub replacements: &'static [(&'static str, &'static str)],
    /// Applied in order, each to the pieces that the one before made. Text between matches is kept.
    pub patterns: &'static [&'static str],
    pub alphabet: Alphabet,
    /// Each line that is not empty is made to begin with a metaspace.
    pub prefixes_lines: bool,
    /// Words of whitespace give no tokens.
    pub drops_whitespace: bool,
    /// A word that is in the vocabulary is one token, whatever the merges say.
    pub ignore_merges: bool,
    /// The same, but only for a run of line breaks.
    pub whole_line_breaks: bool,
    pub bos: Bos,
}

/// What the merges start from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Alphabet {
    /// As in GPT-2.
    Bytes,
    /// Characters, with a metaspace for each space, and byte fallback, as in Gemma 4.
    Metaspace,
    /// Characters as they are.
    Characters,
}

/// Whether BOS is added to a text.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Bos {
    OffByDefault,
    OnByDefault,
    /// Early files of Gemma 4 turn it off by mistake.
    Always,
}

pub(crate) fn named(name: &str) -> Option<&'static Pretokenizer> {
    ALL.iter().find(|pretokenizer| pretokenizer.names.contains(&name))
}

const fn rule(names: &'static [&'static str], patterns: &'static [&'static str]) -> Pretokenizer {
    Pretokenizer {
        names,
        lowercase: false,
        replacements: &[],
        patterns,
        alphabet: Alphabet::Bytes,
        prefixes_lines: false,
        drops_whitespace: false,
        ignore_merges: false,
        whole_line_breaks: false,
        bos: Bos::OffByDefault,
    }
}

impl Pretokenizer {
    const fn ignoring_merges(self) -> Self {
        Self { ignore_merges: true, ..self }
    }

    const fn with_bos(self) -> Self {
        Self { bos: Bos::OnByDefault, ..self }
    }

    const fn over(self, alphabet: Alphabet) -> Self {
        Self { alphabet, ..self }
    }
}

const GPT2_NAMES: &[&str] = &[
    "gpt-2",
    "phi-2",
    "mpt",
    "olmo",
    "jais",
    "trillion",
    "gigachat",
    "mellum",
    "exaone4",
    "a.x-4.0",
    "granite-docling",
    "modern-bert",
    "roberta-bpe",
    "jina-es",
    "jina-de",
    "jina-v1-en",
    "jina-v2-es",
    "jina-v2-de",
    "jina-v2-code",
];
const SMOLLM_NAMES: &[&str] =
    &["smollm", "starcoder", "refact", "command-r", "codeshell", "exaone", "minerva-7b", "mellum2"];
const LLAMA3_NAMES: &[&str] =
    &["llama-bpe", "llama3", "llama-v3", "falcon3", "falcon-h1", "midm-2.0", "lfm2", "jina-v5-nano"];
const QWEN2_NAMES: &[&str] = &[
    "qwen2",
    "deepseek-r1-qwen",
    "stablelm2",
    "hunyuan",
    "megrez",
    "grok-2",
    "solar-open",
    "kormo",
    "f2llmv2",
    "domyn-edge",
];
const CHAMELEON: &[&str] =
    &["<sentinel:[0-9]+>", "(IMGIMG)((A|B|C|D|E|F|G|H|I){1,4})Z", r"([\t\n]|    |  )", DIGIT, PUNCTUATION_MARK, GPT2];
pub(crate) const DEEPSEEK_LLM: &[&str] =
    &[r"[\r\n]", DEEPSEEK_LETTERS, DEEPSEEK_PUNCTUATION, r"\s+$", DEEPSEEK_CJK, DIGITS];

/// Where several could describe a checkpoint, the converter takes the first, so older names come before newer ones.
pub(crate) const ALL: &[Pretokenizer] = &[
    rule(GPT2_NAMES, &[GPT2]),
    rule(SMOLLM_NAMES, &[DIGIT, GPT2]),
    rule(LLAMA3_NAMES, &[LLAMA3]).ignoring_merges().with_bos(),
    rule(&["smaug-bpe", "dbrx", "chatglm-bpe"], &[LLAMA3]),
    rule(&["glm4", "glm5"], &[LLAMA3]).ignoring_merges(),
    rule(QWEN2_NAMES, &[QWEN2]),
    rule(&["qwen35"], &[QWEN35]),
    rule(&["tekken", "pixtral"], &[TEKKEN]).ignoring_merges().with_bos(),
    rule(&["tekken-num3"], &[TEKKEN_THOUSANDS]).ignoring_merges().with_bos(),
    rule(&["gpt-4o", "llama4", "kanana2", "minimax-m2", "talkie"], &[GPT4O]),
    rule(&["granite-embed-multi-97m", "inkling2"], &[GPT4O]).ignoring_merges(),
    rule(&["tiny_aya", "cohere2moe"], &[THOUSANDS_AT_WORD_END, GPT4O]),
    rule(&["deepseek-v3", "hunyuan-dense", "joyai-llm", "hy_v4"], &[UP_TO_THREE_DIGITS, HAN_AND_KANA, DEEPSEEK3]),
    rule(&["deepseek-coder"], &[r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, DIGIT]),
    rule(&["deepseek-llm"], DEEPSEEK_LLM),
    rule(&["seed-coder"], &[SEED_CODER]),
    rule(&["falcon"], &[PUNCTUATION, GPT2, THREE_DIGITS]),
    rule(&["bloom", "poro-chat", "gpt3-finnish"], &[BLOOM]),
    rule(&["viking"], &[BLOOM, DIGIT]),
    rule(&["afmoe"], &[THOUSANDS, AFMOE_SCRIPTS, DEEPSEEK3]),
    rule(&["bailingmoe", "bailingmoe2", "llada-moe"], &[BAILING]),
    rule(&["chameleon"], CHAMELEON).with_bos(),
    rule(&["exaone-moe"], &[EXAONE_MOE]),
    rule(&["flint"], &[UP_TO_THREE_DIGITS, HAN_AND_KANA, FLINT]),
    rule(&["jais-2"], &[JAIS2]),
    rule(&["k2-horizon"], &[K2_HORIZON]),
    rule(&["kimi-k2"], &[KIMI_K2]),
    rule(&["laguna"], &[LINES, QWEN2]),
    rule(&["minicpm5"], &[UP_TO_THREE_DIGITS, MINICPM5]).ignoring_merges(),
    rule(&["spark2_5"], &[UP_TO_THREE_DIGITS, HAN_AND_KANA, SPARK, DIGIT]),
    rule(&["superbpe"], &[DIGITS, BEFORE_THOUSANDS]),
    rule(&["ufakzeka"], &[UFAKZEKA]),
    rule(&["youtu"], &[YOUTU_CJK, YOUTU]).ignoring_merges(),
    rule(&["zonos3"], &[ZONOS3]),
    rule(&["default"], &[r"[\p{P}$+<=>^~|]+", GPT2, DIGITS, THREE_DIGITS]),
    Pretokenizer {
        replacements: &[(r"\[\u200C", "["), (r"<\u200C", "<")],
        ..rule(&["nemotron-3.5-embed"], &[TEKKEN]).ignoring_merges().with_bos()
    },
    // These have no words: they merge whole lines, and runs of line breaks apart from them.
    rule(&["sarvam-moe", "domyn-small"], &[LINES]).over(Alphabet::Metaspace),
    Pretokenizer {
        whole_line_breaks: true,
        bos: Bos::Always,
        ..rule(&["gemma4", "granite-embed-multi-311m"], &[LINES]).over(Alphabet::Metaspace)
    },
    Pretokenizer {
        prefixes_lines: true,
        whole_line_breaks: true,
        ..rule(&["mmbert"], &[r"▁[^▁\n]*|\n+"]).over(Alphabet::Metaspace)
    },
    Pretokenizer {
        lowercase: true,
        replacements: &[(r"\s+", " ")],
        ..rule(&["soprano"], &[DIGIT, SOPRANO]).over(Alphabet::Characters)
    },
    Pretokenizer { drops_whitespace: true, ..rule(&["whitespace"], &[r"\S+"]).over(Alphabet::Characters) },
];
