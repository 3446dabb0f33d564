//! The shaders, and how each is put together from its parts.
//!
//! A kernel that reads packed rows is a format's unpacker joined to a body, so a new format is one small function.

use packwise_gguf::TensorType::{self, *};

/// A grid's first axis is folded into its third at this many groups, as `common.wgsl` expects.
pub(crate) const FOLD: usize = 32768;
/// Formats are unpacked this many values at a time.
pub(crate) const RUN: usize = 16;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    LookUp(TensorType),
    Matvec(TensorType),
    Matmul(TensorType),
    Remember(TensorType),
    Attend(TensorType),
    Merge,
    Spread,
    Route,
    Queue,
    Blend,
    Map,
    Pick,
    Fill,
    Norm,
    Rotate,
    Convolve,
    Tally,
    DeltaNet { key_dim: usize },
}

macro_rules! wgsl {
    ($($name:literal),+) => { concat!($(include_str!(concat!("shaders/", $name, ".wgsl"))),+) };
}

impl Kernel {
    pub fn source(self) -> String {
        let (preamble, body) = match self {
            Self::LookUp(kind) => (reader(kind), wgsl!("look_up")),
            Self::Matvec(kind) => (reader(kind), wgsl!("product", "matvec")),
            Self::Matmul(kind) => (reader(kind), wgsl!("product", "matmul")),
            Self::Attend(kind) => (reader(kind), wgsl!("pages", "attend")),
            Self::Remember(kind) => {
                let bits = 8 * kind.block_bytes() / kind.block_values();
                (format!("const BITS = {bits}u;\n"), wgsl!("pages", "remember"))
            }
            Self::DeltaNet { key_dim } => (format!("const KEY_DIM = {key_dim}u;\n"), wgsl!("delta_net")),
            Self::Merge => (String::new(), wgsl!("merge")),
            Self::Spread => (String::new(), wgsl!("spread")),
            Self::Route => (String::new(), wgsl!("route")),
            Self::Queue => (String::new(), wgsl!("queue")),
            Self::Blend => (String::new(), wgsl!("blend")),
            Self::Map => (String::new(), wgsl!("map")),
            Self::Pick => (String::new(), wgsl!("pick")),
            Self::Fill => (String::new(), wgsl!("fill")),
            Self::Norm => (String::new(), wgsl!("norm")),
            Self::Rotate => (String::new(), wgsl!("rotate")),
            Self::Convolve => (String::new(), wgsl!("convolve")),
            Self::Tally => (String::new(), wgsl!("tally")),
        };
        [wgsl!("common"), &preamble, body].concat()
    }
}

fn reader(kind: TensorType) -> String {
    let unpacker = unpacker(kind).expect("the type was checked when its buffer was made");
    let switches =
        [("BRAIN", kind == BF16), ("FIVE", matches!(kind, Q5_0 | Q5_1 | Q5_K)), ("MIN", matches!(kind, Q4_1 | Q5_1))];
    let switches = switches.map(|(name, value)| format!("const {name} = {value};\n")).concat();
    format!("const BLOCK_BYTES = {}u;\n{switches}{}{unpacker}", kind.block_bytes(), wgsl!("formats/common"))
}

pub(crate) fn unpacker(kind: TensorType) -> Option<&'static str> {
    Some(match kind {
        F32 => wgsl!("formats/f32"),
        F16 | BF16 => wgsl!("formats/halves"),
        Q4_0 | Q4_1 | Q5_0 | Q5_1 => wgsl!("formats/nibbles"),
        Q8_0 => wgsl!("formats/q8_0"),
        Q2_K => wgsl!("formats/q2_k"),
        Q3_K => wgsl!("formats/q3_k"),
        Q4_K | Q5_K => wgsl!("formats/q4_k"),
        Q6_K => wgsl!("formats/q6_k"),
        IQ4_NL => wgsl!("formats/levels", "formats/iq4_nl"),
        IQ4_XS => wgsl!("formats/levels", "formats/iq4_xs"),
        MXFP4 => wgsl!("formats/levels", "formats/mxfp4"),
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
