//! The shaders, and how each is put together from its parts.
//!
//! A kernel that reads packed rows is a format's unpacker joined to a body, so a new format is one small function.

use packwise_gguf::TensorType::{self, *};

/// A grid's x axis overflows into z at this many workgroups, as `common.wgsl` expects.
pub(crate) const MAX_GRID_X: usize = 32768;
/// Formats are dequantized in *runs* of this many values.
pub(crate) const RUN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    GetRows(TensorType),
    Gemv(TensorType),
    Gemm(TensorType),
    WriteKv(TensorType),
    Attention(TensorType),
    AttentionMerge,
    Hadamard,
    SignedColumns,
    ScaleProducts,
    MoeRoute,
    MoeGroup,
    MoeCombine,
    Elementwise,
    CopyStrided,
    InitSlot,
    Norm,
    Rope,
    CausalConv,
    CountPasses,
    DeltaNet { key_dim: usize },
}

macro_rules! wgsl {
    ($($name:literal),+) => { concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+) };
}

impl Kernel {
    pub fn source(self) -> String {
        let (preamble, body) = match self {
            Self::GetRows(kind) => (dequantize_source(kind), wgsl!("get_rows")),
            Self::Gemv(kind) => (dequantize_source(kind), wgsl!("matmul_common", "gemv")),
            Self::Gemm(kind) => (dequantize_source(kind), wgsl!("matmul_common", "gemm")),
            Self::Attention(kind) => (dequantize_source(kind), wgsl!("pages", "attention")),
            Self::WriteKv(kind) => {
                let bits = 8 * kind.block_bytes() / kind.block_values();
                (format!("const BITS = {bits}u;\n"), wgsl!("pages", "write_kv"))
            }
            Self::DeltaNet { key_dim } => (format!("const KEY_DIM = {key_dim}u;\n"), wgsl!("delta_net")),
            Self::AttentionMerge => (String::new(), wgsl!("attention_merge")),
            Self::Hadamard => (String::new(), wgsl!("hadamard")),
            Self::SignedColumns => (String::new(), wgsl!("signed_columns")),
            Self::ScaleProducts => (String::new(), wgsl!("scale_products")),
            Self::MoeRoute => (String::new(), wgsl!("moe_route")),
            Self::MoeGroup => (String::new(), wgsl!("moe_group")),
            Self::MoeCombine => (String::new(), wgsl!("moe_combine")),
            Self::Elementwise => (String::new(), wgsl!("elementwise")),
            Self::CopyStrided => (String::new(), wgsl!("copy_strided")),
            Self::InitSlot => (String::new(), wgsl!("init_slot")),
            Self::Norm => (String::new(), wgsl!("norm")),
            Self::Rope => (String::new(), wgsl!("rope")),
            Self::CausalConv => (String::new(), wgsl!("causal_conv")),
            Self::CountPasses => (String::new(), wgsl!("count_passes")),
        };
        [wgsl!("common"), &preamble, body].concat()
    }
}

fn dequantize_source(kind: TensorType) -> String {
    let unpacker = unpacker(kind).expect("the type was checked when its buffer was made");
    let switches = [
        ("IS_BF16", kind == BF16),
        ("HAS_HIGH_BIT", matches!(kind, Q5_0 | Q5_1 | Q5_K)),
        ("HAS_MIN", matches!(kind, Q4_1 | Q5_1)),
    ];
    let switches = switches.map(|(name, value)| format!("const {name} = {value};\n")).concat();
    format!("const BLOCK_BYTES = {}u;\n{switches}{}{unpacker}", kind.block_bytes(), wgsl!("formats/common"))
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
        _ => return None,
    })
}

/// A field of a kernel's `Parameters`.
pub(crate) trait Word {
    fn word(self) -> u32;
}

impl Word for usize {
    fn word(self) -> u32 {
        u32::try_from(self).unwrap_or(u32::MAX)
    }
}

impl Word for bool {
    fn word(self) -> u32 {
        self.into()
    }
}

impl Word for f32 {
    fn word(self) -> u32 {
        self.to_bits()
    }
}

/// A kernel's `Parameters`, in the order of their fields.
macro_rules! parameters {
    ($($value:expr),+ $(,)?) => { &[$($crate::kernel::Word::word($value)),+] };
}

pub(crate) use parameters;

/// The grid for a kernel that gives each of 64 lanes one item.
pub(crate) fn lanes(items: usize) -> [usize; 2] {
    [items.div_ceil(64), 1]
}
