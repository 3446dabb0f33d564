//! Puts each kernel's WGSL together from the files in `shaders`.
//!
//! A kernel that reads packed rows is a format's unpacker joined to a body, so a new format is one small function. A
//! binding is declared as `@bind`. The bindings that are only read are numbered first, and then those that are written,
//! each in the order of the text.

use std::collections::HashSet;
use std::fmt::Display;

use packwise_gguf::TensorType::{self, *};

use crate::codebook;
use crate::kernel::{Gemm, Gemv, Kernel};

macro_rules! wgsl {
    ($($name:literal),+) => { concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+) };
}

impl Kernel {
    pub fn source(self) -> String {
        let with_format = |kind, body: &str| [wgsl!("formats/common"), &format_source(kind), body].concat();
        let body = match self {
            Self::GetRows(kind) => with_format(kind, wgsl!("get_rows")),
            Self::Gemv(gemv) => gemv_source(gemv),
            Self::GemvTransposed(kind) => with_format(kind, wgsl!("gemv_transposed")),
            Self::Gemm(gemm) => gemm_source(gemm),
            Self::RowFactors => wgsl!("row_factors").into(),
            Self::WriteKv(kind) => {
                number("BITS", 8 * kind.block_bytes() / kind.block_values()) + wgsl!("pages", "rope_pairs", "write_kv")
            }
            Self::Attention(kind) => with_format(kind, wgsl!("pages", "attention_common", "attention")),
            Self::TiledAttention { kind, chunks } => {
                number("CHUNKS", chunks) + &with_format(kind, wgsl!("pages", "attention_common", "attention_tiled"))
            }
            Self::AttentionMerge => wgsl!("attention_merge").into(),
            Self::IndexScores(kind) => with_format(kind, wgsl!("pages", "index_scores")),
            Self::TopK => wgsl!("top_k").into(),
            Self::Hadamard => wgsl!("hadamard").into(),
            Self::SignedColumns => wgsl!("signed_columns").into(),
            Self::ScaleProducts => wgsl!("scale_products").into(),
            Self::MoeRoute => wgsl!("moe_route").into(),
            Self::MoeGroup => wgsl!("moe_group").into(),
            Self::MoeCombine => wgsl!("moe_combine").into(),
            Self::Elementwise => wgsl!("functions", "elementwise").into(),
            Self::CopyStrided => wgsl!("copy_strided").into(),
            Self::Transpose => wgsl!("transpose").into(),
            Self::InitSlot => wgsl!("init_slot").into(),
            Self::Norm => wgsl!("norm").into(),
            Self::Rope => wgsl!("rope_pairs", "rope").into(),
            Self::CausalConv => wgsl!("causal_conv").into(),
            Self::Compress => wgsl!("compress").into(),
            Self::CombineStreams => wgsl!("streams_combine").into(),
            Self::MatchStreams => wgsl!("streams_match").into(),
            Self::StreamWeights => wgsl!("streams_weights").into(),
            Self::CountPasses => wgsl!("count_passes").into(),
            Self::DeltaNet { key_dim } => number("KEY_DIM", key_dim) + wgsl!("delta_net"),
            Self::Scan { state_size } => number("STATE_SIZE", state_size) + wgsl!("scan"),
        };
        number_bindings(&(body + wgsl!("common")))
    }
}

fn constant(name: &str, value: impl Display) -> String {
    format!("const {name} = {value};\n")
}

fn number(name: &str, value: usize) -> String {
    constant(name, format_args!("{value}u"))
}

fn number_bindings(source: &str) -> String {
    const WRITTEN: &str = "<storage, read_write>";
    let mut pieces = source.split("@bind var");
    let mut numbered = pieces.next().unwrap_or_default().to_owned();
    let (mut read, mut written) = (0, pieces.clone().filter(|piece| !piece.starts_with(WRITTEN)).count());
    for piece in pieces {
        let next = if piece.starts_with(WRITTEN) { &mut written } else { &mut read };
        numbered += &format!("@group(0) @binding({next}) var{piece}");
        *next += 1;
    }
    numbered
}

/// Adds a suffix to every name that `source` declares at its top level, so that a shader can hold several versions of it.
fn with_suffix(source: &str, suffix: usize) -> String {
    let is_separator = |c: char| !c.is_alphanumeric() && c != '_';
    let declarations = source.lines().filter_map(|line| match line.split_once(' ')? {
        ("fn" | "const" | "struct" | "alias", rest) => Some(rest),
        ("@bind", rest) => Some(rest.split_once("> ")?.1),
        _ => None,
    });
    let names: HashSet<&str> = declarations.filter_map(|rest| rest.split(is_separator).next()).collect();
    let mut renamed = String::new();
    for piece in source.split_inclusive(is_separator) {
        let word = piece.trim_end_matches(is_separator);
        if names.contains(word) && !renamed.ends_with('.') {
            renamed += &format!("{word}_{suffix}{}", &piece[word.len()..]);
        } else {
            renamed += piece;
        }
    }
    renamed
}

fn gemv_source(gemv: Gemv) -> String {
    let Gemv { kinds, gated, normed, tokens, rows, lanes, int8, subgroups } = gemv;
    let matrices = kinds.iter().flatten().count();
    let mut source = [
        number("MATRICES", matrices),
        constant("GATED", gated),
        constant("NORMED", normed),
        number("TOKENS", tokens),
        number("ROWS", rows),
        number("LANES", lanes),
        constant("INT8", int8),
    ]
    .concat();
    source += if subgroups { wgsl!("reduce_subgroup") } else { wgsl!("reduce_shared") };
    source += wgsl!("formats/common", "functions", "matmul_common", "gemv");

    let outputs = if gated { 1 } else { matrices };
    for (index, &kind) in kinds.iter().flatten().enumerate() {
        let dot = match kind.block_values() {
            1 => wgsl!("formats/dot_floats"),
            _ if int8 => wgsl!("formats/dot_bytes"),
            _ => wgsl!("formats/dot_codes"),
        };
        let output = if index < outputs { wgsl!("matmul_output") } else { "" };
        let parts =
            [&number("MATRIX", index), &format_source(kind), dot, wgsl!("matmul_matrix", "gemv_matrix"), output];
        source += &with_suffix(&parts.concat(), index);
    }
    source
        + &selector("multiply", "lane: Lane, task: Task, first_sum: u32", None, matrices)
        + &selector("with_bias", "expert: u32, column: u32, value: f32", Some("f32"), matrices)
        + &selector("store", "expert: u32, row: u32, column: u32, value: f32", None, outputs)
}

/// The function `{name}_any`, whose first argument says which of the `count` versions of `name` it calls.
fn selector(name: &str, parameters: &str, result: Option<&str>, count: usize) -> String {
    let arguments: Vec<&str> = parameters.split(", ").filter_map(|parameter| parameter.split(':').next()).collect();
    let (arrow, keyword) = result.map_or((String::new(), ""), |result| (format!("-> {result}"), "return"));
    let case = |index: usize| {
        let label = if index == 0 { "default".to_owned() } else { format!("case {index}u") };
        format!("{label} {{ {keyword} {name}_{index}({}); }}\n", arguments.join(", "))
    };
    let cases: String = (0..count).map(case).collect();
    format!("fn {name}_any(matrix: u32, {parameters}) {arrow} {{\nswitch matrix {{\n{cases}}}\n}}\n")
}

fn gemm_source(gemm: Gemm) -> String {
    let Gemm { kind, rows, is_half, cooperative } = gemm;
    let mut source = String::from(if is_half { "enable f16;\n" } else { "" });
    if let Some(cooperative) = cooperative {
        let matrix = format!("coop_mat{0}x{0}", cooperative.size);
        source += &format!(
            "enable wgpu_cooperative_matrix;\nalias LeftMatrix = {matrix}<Stored, A>;\n\
             alias RightMatrix = {matrix}<Stored, B>;\nalias SumMatrix = {matrix}<f32, C>;\n"
        );
        source += &(number("SIZE", cooperative.size) + &number("LANES", cooperative.lanes));
    }
    source += if is_half { "alias Stored = f16;\n" } else { "alias Stored = f32;\n" };
    source += &(constant("IS_HALF", is_half) + &number("ROWS", rows) + &number("MATRIX", 0));
    source += wgsl!("formats/common", "matmul_common", "gemm_common");
    source += &(format_source(kind) + wgsl!("matmul_matrix", "matmul_output"));
    source + if cooperative.is_some() { wgsl!("gemm_cooperative") } else { wgsl!("gemm") }
}

/// Binds the blocks and any codebook, and defines `Run`, `unpack` and `values_of`.
fn format_source(kind: TensorType) -> String {
    let access = match kind {
        F32 | F16 | BF16 | F8_E4M3 => wgsl!("formats/quads", "formats/floats"),
        Q4_K | Q5_K => wgsl!("formats/quads", "formats/integers"),
        _ if codebook::is_needed(kind) => wgsl!("formats/words", "formats/integers", "formats/codebook"),
        _ => wgsl!("formats/words", "formats/integers"),
    };
    let constants = [
        number("BLOCK_BYTES", kind.block_bytes()),
        number("BLOCK_VALUES", kind.block_values()),
        constant("IS_BF16", kind == BF16),
        constant("HAS_HIGH_BIT", matches!(kind, Q5_0 | Q5_1 | Q5_K)),
        constant("HAS_MIN", matches!(kind, Q4_1 | Q5_1)),
    ];
    constants.concat() + access + unpacker(kind).expect("the type was checked when its buffer was made")
}

pub(crate) fn unpacker(kind: TensorType) -> Option<&'static str> {
    Some(match kind {
        F32 => wgsl!("formats/f32"),
        F16 | BF16 => wgsl!("formats/f16"),
        F8_E4M3 => wgsl!("formats/f8_e4m3"),
        Q1_0 => wgsl!("formats/q1_0"),
        Q2_0 => wgsl!("formats/q2_0"),
        Q4_0 | Q4_1 | Q5_0 | Q5_1 => wgsl!("formats/q4_0"),
        Q8_0 => wgsl!("formats/q8_0"),
        Q2_K => wgsl!("formats/q2_k"),
        Q3_K => wgsl!("formats/q3_k"),
        Q4_K | Q5_K => wgsl!("formats/q4_k"),
        Q6_K => wgsl!("formats/q6_k"),
        IQ4_NL => wgsl!("formats/lookup_tables", "formats/iq4_nl"),
        IQ4_XS => wgsl!("formats/lookup_tables", "formats/iq4_xs"),
        MXFP4 => wgsl!("formats/lookup_tables", "formats/mxfp4"),
        NVFP4 => wgsl!("formats/lookup_tables", "formats/nvfp4"),
        IQ1_S => wgsl!("formats/iq1_s"),
        IQ1_M => wgsl!("formats/iq1_m"),
        IQ2_XXS => wgsl!("formats/iq2_xxs"),
        IQ2_XS => wgsl!("formats/iq2_xs"),
        IQ2_S => wgsl!("formats/iq2_s"),
        IQ3_XXS => wgsl!("formats/iq3_xxs"),
        IQ3_S => wgsl!("formats/iq3_s"),
        TQ1_0 => wgsl!("formats/tq1_0"),
        TQ2_0 => wgsl!("formats/tq2_0"),
        _ => return None,
    })
}
