//! The kernels, each with what is fixed when it is compiled, and their parameters.

use packwise_gguf::TensorType;

/// A grid's x axis overflows into z at this many workgroups, as `common.wgsl` expects.
pub(crate) const MAX_GRID_X: usize = 32768;
/// Formats are dequantized in *runs* of this many values.
pub(crate) const RUN: usize = 16;
/// The most matrices in one GEMV.
pub(crate) const MAX_MATRICES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Kernel {
    GetRows(TensorType),
    Gemv(Gemv),
    GemvTransposed(TensorType),
    Gemm(Gemm),
    RowFactors,
    WriteKv(TensorType),
    Attention(TensorType),
    /// `chunks` is the size of a head's result, in units of 64.
    TiledAttention {
        kind: TensorType,
        chunks: usize,
    },
    AttentionMerge,
    IndexScores(TensorType),
    TopK,
    Hadamard,
    SignedColumns,
    ScaleProducts,
    MoeRoute,
    MoeGroup,
    MoeCombine,
    Elementwise,
    CopyStrided,
    Transpose,
    InitSlot,
    Norm,
    Rope,
    CausalConv,
    Compress,
    CombineStreams,
    MatchStreams,
    StreamWeights,
    CountPasses,
    DeltaNet {
        key_dim: usize,
    },
    Scan {
        state_size: usize,
    },
}

/// The constants of `gemv.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gemv {
    pub kinds: [Option<TensorType>; MAX_MATRICES],
    pub gated: bool,
    pub normed: bool,
    pub tokens: usize,
    pub rows: usize,
    pub lanes: usize,
    pub int8: bool,
    pub subgroups: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gemm {
    pub kind: TensorType,
    /// The rows of input in a tile.
    pub rows: usize,
    pub is_half: bool,
    /// Only with half precision.
    pub cooperative: Option<Cooperative>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Cooperative {
    /// The side of a matrix.
    pub size: usize,
    pub lanes: usize,
}

impl Gemv {
    /// The bytes of workgroup memory, at most.
    pub fn shared_bytes(&self) -> usize {
        let sums = self.tokens * self.rows / 4 * (1 + usize::from(self.gated)) + self.tokens.div_ceil(4);
        16 * sums * self.lanes
    }
}

impl Gemm {
    pub const OUTPUTS: usize = 64;

    /// The bytes of workgroup memory.
    pub fn shared_bytes(&self) -> usize {
        let tiles = (Self::OUTPUTS + self.rows) * if self.is_half { 2 } else { 4 };
        if self.cooperative.is_some() { 40 * tiles + 4 * self.rows * Self::OUTPUTS + 16 } else { 32 * tiles }
    }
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
