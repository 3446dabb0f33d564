//! The formats in which a tag opens a block of calls, anywhere in the reply.

use crate::tool_calls::arguments::{Arguments, Notation, Tags, Values};
use crate::tool_calls::pattern::Pattern;
use crate::tool_calls::pattern::Piece::{Any, Name, Text};
use crate::tool_calls::syntax::{CallForm, Syntax};

/// A block for each call, with a line break between two.
pub(super) const DEFAULTS: Syntax = Syntax {
    marks: &[],
    open: "",
    other_open: None,
    lead: "",
    forms: &[],
    reads_objects: false,
    separator: None,
    close: "",
    between_blocks: Some("\n"),
    call_id: None,
};

pub(super) const fn json(header: Pattern, footer: &'static str) -> CallForm {
    CallForm { header, arguments: Arguments::Json, footer }
}

pub(super) const fn tagged(header: Pattern, tags: Tags, footer: &'static str) -> CallForm {
    CallForm { header, arguments: Arguments::Tagged(tags), footer }
}

pub(super) const fn bare_values(key: Pattern, end: Pattern) -> Tags {
    Tags { key, end, values: Values::Bare }
}

// Calls as JSON objects.

pub(super) const JSON_OBJECT: CallForm = json(&[Text(r#"{"name": ""#), Name, Text(r#"", "arguments": "#)], "}");

const ONE_OBJECT: Syntax = Syntax { forms: &[JSON_OBJECT], reads_objects: true, between_blocks: None, ..DEFAULTS };
const OBJECT_LIST: Syntax = Syntax { lead: "[", separator: Some(", "), close: "]", ..ONE_OBJECT };

/// Hermes, Qwen2.5, Qwen3, Granite 4 and SmolLM3. They sometimes write Qwen's XML form instead.
pub(super) const HERMES: Syntax = Syntax {
    marks: &["<tool_call>", "tools"],
    open: "<tool_call>",
    lead: "\n",
    forms: &[JSON_OBJECT, XML_FUNCTION],
    reads_objects: true,
    close: "\n</tool_call>",
    ..DEFAULTS
};

pub(super) const GRANITE3: Syntax = Syntax {
    marks: &["<|start_of_role|>", "<|tool_call|>"],
    open: "<|tool_call|>",
    other_open: Some("<tool_call>"),
    ..OBJECT_LIST
};

pub(super) const APRIEL: Syntax =
    Syntax { marks: &["<tool_calls>["], open: "<tool_calls>", close: "]</tool_calls>", ..OBJECT_LIST };

pub(super) const NEMOTRON2: Syntax =
    Syntax { marks: &["<TOOLCALL>"], open: "<TOOLCALL>", close: "]</TOOLCALL>", ..OBJECT_LIST };

pub(super) const FIREFUNCTION: Syntax = Syntax { marks: &["functools["], open: "functools[", lead: "", ..OBJECT_LIST };

pub(super) const GIGACHAT3: Syntax = Syntax {
    marks: &["<|role_sep|>", "function call"],
    open: "<|message_sep|>\n\nfunction call<|role_sep|>\n",
    ..ONE_OBJECT
};

pub(super) const GIGACHAT3_1: Syntax =
    Syntax { marks: &["<|function_call|>"], open: "<|function_call|>", ..ONE_OBJECT };

pub(super) const COMMAND_A: Syntax = Syntax {
    marks: &["<|START_ACTION|>"],
    open: "<|START_ACTION|>",
    lead: "[\n    ",
    forms: &[json(
        &[Text(r#"{"tool_call_id": ""#), Any("0"), Text(r#"", "tool_name": ""#), Name, Text(r#"", "parameters": "#)],
        "}",
    )],
    separator: Some(",\n    "),
    close: "\n]<|END_ACTION|>",
    ..OBJECT_LIST
};

pub(super) const COMMAND_R: Syntax = Syntax {
    marks: &["<|CHATBOT_TOKEN|>", "Action:"],
    open: "Action:\n```json",
    lead: "\n[\n    ",
    forms: &[json(&[Text("{\n        \"tool_name\": \""), Name, Text("\",\n        \"parameters\": ")], "}")],
    separator: Some(",\n    "),
    close: "\n]```",
    ..OBJECT_LIST
};

// A name, and then JSON.

const MISTRAL_CALL: CallForm = json(&[Name, Text("[ARGS]")], "");
const MISTRAL_CALL_WITH_ID: CallForm = json(&[Name, Text("[CALL_ID]"), Any("call00000"), Text("[ARGS]")], "");

/// Mistral's templates take only ids of nine letters and digits.
fn mistral_id(index: usize, _name: &str) -> String {
    format!("call{:05}", index % 100_000)
}

pub(super) const MISTRAL: Syntax = Syntax {
    marks: &["[TOOL_CALLS]", "[ARGS]"],
    open: "[TOOL_CALLS]",
    forms: &[MISTRAL_CALL, MISTRAL_CALL_WITH_ID, json(&[Name], "")],
    between_blocks: Some(""),
    call_id: Some(mistral_id),
    ..DEFAULTS
};

pub(super) const MISTRAL_WITH_IDS: Syntax =
    Syntax { marks: &["[TOOL_CALLS]", "[CALL_ID]"], forms: &[MISTRAL_CALL_WITH_ID, MISTRAL_CALL], ..MISTRAL };

pub(super) const MISTRAL_NEMO: Syntax =
    Syntax { marks: &["[TOOL_CALLS]"], open: "[TOOL_CALLS]", call_id: Some(mistral_id), ..OBJECT_LIST };

const DEEPSEEK_V3_CALL: CallForm =
    json(&[Text("<｜tool▁call▁begin｜>function<｜tool▁sep｜>"), Name, Text("\n```json\n")], "\n```<｜tool▁call▁end｜>");
const DEEPSEEK_V3_1_CALL: CallForm =
    json(&[Text("<｜tool▁call▁begin｜>"), Name, Text("<｜tool▁sep｜>")], "<｜tool▁call▁end｜>");

/// Also R1 and its distilled models.
pub(super) const DEEPSEEK_V3: Syntax = Syntax {
    marks: &["<｜tool▁calls▁begin｜>", "```json"],
    open: "<｜tool▁calls▁begin｜>",
    forms: &[DEEPSEEK_V3_CALL, DEEPSEEK_V3_1_CALL],
    separator: Some("\n"),
    close: "<｜tool▁calls▁end｜>",
    ..DEFAULTS
};

pub(super) const DEEPSEEK_V3_1: Syntax = Syntax {
    marks: &["<｜tool▁calls▁begin｜>"],
    forms: &[DEEPSEEK_V3_1_CALL, DEEPSEEK_V3_CALL],
    separator: Some(""),
    ..DEEPSEEK_V3
};

pub(super) const KIMI: Syntax = Syntax {
    marks: &["<|tool_calls_section_begin|>"],
    open: "<|tool_calls_section_begin|>",
    forms: &[json(
        &[Text("<|tool_call_begin|>functions."), Name, Text(":"), Any("0"), Text("<|tool_call_argument_begin|>")],
        "<|tool_call_end|>",
    )],
    separator: Some(""),
    close: "<|tool_calls_section_end|>",
    call_id: Some(|index, name| format!("functions.{name}:{index}")),
    ..DEFAULTS
};

pub(super) const APERTUS: Syntax = Syntax {
    marks: &["<|tools_prefix|>"],
    open: "<|tools_prefix|>",
    forms: &[json(&[Text("{\""), Name, Text("\": ")], "}")],
    reads_objects: false,
    close: "]<|tools_suffix|>",
    ..OBJECT_LIST
};

pub(super) const FUNCTIONARY3_1: Syntax = Syntax {
    marks: &["<function=", "<|start_header_id|>"],
    open: "<function=",
    forms: &[json(&[Name, Text(">")], "")],
    close: "</function>",
    between_blocks: Some(""),
    ..DEFAULTS
};

// Python's notation, and Gemma's.

const PYTHON_CALL: CallForm = CallForm { header: &[Name], arguments: Arguments::Literal(Notation::Python), footer: "" };

pub(super) const LFM2: Syntax = Syntax {
    marks: &["<|tool_call_start|>"],
    open: "<|tool_call_start|>",
    forms: &[PYTHON_CALL, JSON_OBJECT],
    close: "]<|tool_call_end|>",
    ..OBJECT_LIST
};

/// The first of LFM2's templates list tools, and never mention calls.
pub(super) const LFM2_BY_TOOL_LIST: Syntax = Syntax { marks: &["List of tools: ", "<|im_start|>"], ..LFM2 };

pub(super) const OLMO3: Syntax = Syntax {
    marks: &["<function_calls>", "<|im_start|>"],
    open: "<function_calls>",
    forms: &[PYTHON_CALL],
    separator: Some("\n"),
    close: "</function_calls>",
    ..DEFAULTS
};

pub(super) const GEMMA4: Syntax = Syntax {
    marks: &["<|tool_call>", "<tool_call|>"],
    open: "<|tool_call>",
    forms: &[CallForm { header: &[Text("call:"), Name], arguments: Arguments::Literal(Notation::Gemma), footer: "" }],
    close: "<tool_call|>",
    between_blocks: Some(""),
    ..DEFAULTS
};

// Each argument between tags.

const XML_FUNCTION: CallForm = tagged(
    &[Text("<function="), Name, Text(">\n")],
    bare_values(&[Text("<parameter="), Name, Text(">\n")], &[Text("\n</parameter>\n")]),
    "</function>",
);

/// Qwen3-Coder, Qwen3.5, Nemotron 3 and Step. They sometimes write the Hermes form instead.
pub(super) const QWEN_XML: Syntax =
    Syntax { marks: &["<tool_call>", "<function=", "<parameter="], forms: &[XML_FUNCTION, JSON_OBJECT], ..HERMES };

pub(super) const SEED: Syntax = Syntax {
    marks: &["<seed:tool_call>"],
    open: "<seed:tool_call>",
    lead: "\n",
    forms: &[tagged(
        XML_FUNCTION.header,
        bare_values(&[Text("<parameter="), Name, Text(">")], &[Text("</parameter>\n")]),
        "</function>",
    )],
    close: "\n</seed:tool_call>",
    ..DEFAULTS
};

/// Also Laguna.
pub(super) const GLM: Syntax = Syntax {
    marks: &["<tool_call>", "<arg_key>"],
    open: "<tool_call>",
    forms: &[tagged(
        &[Name],
        bare_values(&[Text("<arg_key>"), Name, Text("</arg_key>\n<arg_value>")], &[Text("</arg_value>\n")]),
        "</tool_call>",
    )],
    ..DEFAULTS
};

pub(super) const HUNYUAN3: Syntax = Syntax {
    marks: &[":opensource", "<arg_key"],
    open: "<tool_calls:opensource>",
    lead: "\n",
    forms: &[tagged(
        &[Text("<tool_call:opensource>"), Name, Text("<tool_sep:opensource>\n")],
        bare_values(
            &[Text("<arg_key:opensource>"), Name, Text("</arg_key:opensource>\n<arg_value:opensource>")],
            &[Text("</arg_value:opensource>\n")],
        ),
        "</tool_call:opensource>",
    )],
    separator: Some("\n"),
    close: "\n</tool_calls:opensource>",
    ..DEFAULTS
};

pub(super) const MINIMAX_M2: Syntax = Syntax {
    marks: &["<minimax:tool_call>"],
    open: "<minimax:tool_call>",
    lead: "\n",
    forms: &[tagged(
        &[Text("<invoke name=\""), Name, Text("\">\n")],
        bare_values(&[Text("<parameter name=\""), Name, Text("\">")], &[Text("</parameter>\n")]),
        "</invoke>",
    )],
    separator: Some("\n"),
    close: "\n</minimax:tool_call>",
    ..DEFAULTS
};

pub(super) const MINIMAX_M3: Syntax = Syntax {
    marks: &["]<]minimax[>["],
    open: "]<]minimax[>[<tool_call>",
    forms: &[tagged(
        &[Text("]<]minimax[>[<invoke name=\""), Name, Text("\">")],
        Tags {
            key: &[Text("]<]minimax[>[<"), Name, Text(">")],
            end: &[Text("]<]minimax[>[</"), Name, Text(">")],
            values: Values::Nested,
        },
        "]<]minimax[>[</invoke>",
    )],
    close: "\n]<]minimax[>[</tool_call>",
    ..MINIMAX_M2
};

pub(super) const MINICPM5: Syntax = Syntax {
    marks: &["<function name=", "<param name="],
    open: "<function name=\"",
    forms: &[tagged(
        &[Name, Text("\">")],
        Tags { key: &[Text("<param name=\""), Name, Text("\">")], end: &[Text("</param>")], values: Values::Cdata },
        "</function>",
    )],
    ..DEFAULTS
};

/// DeepSeek's markup, whose versions differ in the name of the block and in a space before each tag's name.
macro_rules! dsml {
    ($space:literal, $block:literal) => {
        Syntax {
            marks: &["｜DSML｜"],
            open: concat!("<｜DSML｜", $space, $block, ">"),
            lead: "\n",
            forms: &[tagged(
                &[Text(concat!("<｜DSML｜", $space, "invoke name=\"")), Name, Text("\">\n")],
                Tags {
                    key: &[
                        Text(concat!("<｜DSML｜", $space, "parameter name=\"")),
                        Name,
                        Text("\" string=\""),
                        Any("true"),
                        Text("\">"),
                    ],
                    end: &[Text(concat!("</｜DSML｜", $space, "parameter>\n"))],
                    values: Values::Flagged,
                },
                concat!("</｜DSML｜", $space, "invoke>"),
            )],
            separator: Some("\n"),
            close: concat!("\n</｜DSML｜", $space, $block, ">"),
            ..DEFAULTS
        }
    };
}

pub(super) const DSML_V3_2: Syntax = dsml!("", "function_calls");
pub(super) const DSML_V4: Syntax = dsml!("", "tool_calls");
pub(super) const DSML_V4_1: Syntax = dsml!(" ", "calls");
