//! Block formats. Each has a scalar reference, which defines its values, and one vector unpacker.
//!
//! An unpacker reads the same block of several rows at once, a row in each lane, and describes it to a [`Sink`] as
//!
//! ```text
//! value = d * scale * (code - OFFSET) + dmin * min
//! ```
//!
//! with a byte `code` for each value, a byte `scale` and `min` for each group, and floats `d` and `dmin` for
//! each span. The sink decides what to do with the codes, so one unpacker serves every kernel and processor.

mod codebook_registers;
pub(crate) mod codebooks;
pub(crate) mod float;
pub(crate) mod grid;
mod k_quants;
mod linear;
mod low_bit;
pub(crate) mod nonlinear;
mod ternary;

use packwise_gguf::TensorType;

pub use self::grid::{IQ1_M, IQ1_S, IQ2_S, IQ2_XS, IQ2_XXS, IQ3_S, IQ3_XXS};
pub use self::k_quants::{Q2_K, Q3_K, Q4_K, Q5_K, Q6_K};
pub use self::linear::{Q4_0, Q4_1, Q5_0, Q5_1, Q8_0};
pub use self::low_bit::{Q1_0, Q2_0};
pub use self::nonlinear::{IQ4_NL, IQ4_XS, MXFP4, NVFP4};
pub use self::ternary::{TQ1_0, TQ2_0};
use crate::isa::{Ints, Isa, StridedRows};
use crate::{four, unroll};

pub trait Format: 'static {
    const TYPE: TensorType;
    /// The largest code. It bounds how many products can be summed in 16 bits.
    const MAX_CODE: usize;
    /// Whether codes are signed bytes.
    const SIGNED: bool = false;
    const OFFSET: i16 = 0;
    /// How many values share a scale and a min: 16 or 32.
    const GROUP: usize = 32;
    const SIGNED_SCALES: bool = false;
    const HAS_MINS: bool = false;
    /// The order of the codes that the unpacker sends: 1, 4 or 8. In each run of `4 * INTERLEAVE` values, byte `i` of
    /// word `j` is value `INTERLEAVE * i + j`. The inputs are put in the same order.
    const INTERLEAVE: usize = 1;

    const VALUES: usize = Self::TYPE.block_values();
    const BYTES: usize = Self::TYPE.block_bytes();
    /// Whether a block has 256 values, which form one span. Otherwise each group is a span, and scales and mins are 1.
    const IS_SUPER_BLOCK: bool = Self::VALUES == 256;
    /// How many values share one `d`.
    const SPAN: usize = if Self::IS_SUPER_BLOCK { 256 } else { Self::GROUP };

    /// The scalar reference: dequantizes one block, with the float operations of the format's definition.
    fn dequantize(block: &[u8], out: &mut [f32]);

    /// Describes one block of `I::LANES` rows.
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>);
}

/// Receives a block. A group's scale must come before its codes, and a span's `d` and `dmin` after the rest of that
/// span.
pub trait Sink<I: Isa> {
    /// The scales of groups `4 * quad` to `4 * quad + 3`, a byte each. Super-blocks only.
    fn scales(&mut self, quad: usize, scales: I::Ints);
    /// The mins of the same groups. Super-blocks only.
    fn mins(&mut self, quad: usize, mins: I::Ints);
    /// The codes of values `16 * slice` to `16 * slice + 15`.
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]);
    /// `d` and `dmin` of a span. Formats without mins may pass anything for the second.
    fn block_scales(&mut self, span: usize, block_scales: [I::Floats; 2]);
}

/// Passes the names of all packed formats to another macro, after its own arguments.
#[macro_export]
macro_rules! with_all_formats {
    ($receiver:ident!($($arguments:tt)*)) => {
        $crate::$receiver! { $($arguments)*, [
            Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4
            IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S TQ1_0 TQ2_0 Q1_0 Q2_0
        ] }
    };
}

/// Evaluates `$packed` with `$format` as the [`Format`] of `$kind`, or `$other` if it is none of those listed.
#[macro_export]
macro_rules! with_format {
    ($kind:expr, $format:ident => $packed:expr, _ => $other:expr) => {
        $crate::with_all_formats!(with_format!($kind, $format => $packed, _ => $other))
    };
    ($kind:expr, $format:ident => $packed:expr, _ => $other:expr, [$($name:ident)*]) => {
        match $kind {
            $($crate::TensorType::$name => {
                type $format = $crate::formats::$name;
                $packed
            })*
            _ => $other,
        }
    };
}

/// The half-precision number at `offset`.
fn f16_at(block: &[u8], offset: usize) -> f32 {
    half::f16::from_le_bytes([block[offset], block[offset + 1]]).to_f32_const()
}

fn u16_at(block: &[u8], offset: usize) -> u16 {
    u16::from_le_bytes([block[offset], block[offset + 1]])
}

fn u32_at(block: &[u8], offset: usize) -> u32 {
    u32::from(u16_at(block, offset)) | u32::from(u16_at(block, offset + 2)) << 16
}

/// Value `index` of 32, where 16 bytes hold the first half in their low nibbles and the second in their high ones.
#[inline(always)]
fn nibble(bytes: &[u8], index: usize) -> u8 {
    bytes[index % 16] >> (index / 16 * 4) & 15
}

/// The four bytes at `offset` in each row, read so as to stay inside a block of `F`.
#[inline(always)]
fn word<F: Format, I: Isa>(isa: I, block: StridedRows, offset: usize) -> I::Ints {
    if offset + 16 <= F::BYTES {
        isa.load_transposed(block, offset)[0]
    } else {
        isa.load_transposed(block, offset - 12)[3]
    }
}

/// The `d` of a block whose last two bytes are its only half-precision number.
#[inline(always)]
fn trailing_block_scale<F: Format, I: Isa>(isa: I, block: StridedRows) -> [I::Floats; 2] {
    [word::<F, I>(isa, block, F::BYTES - 4).unpack_f16()[1]; 2]
}

/// Whether this is one of the block formats.
pub fn is_packed(kind: TensorType) -> bool {
    with_format!(kind, F => F::BYTES > 0, _ => false)
}

/// Whether the kernels can compute with tensors of this type.
pub fn supports(kind: TensorType) -> bool {
    is_packed(kind) || matches!(kind, TensorType::F32 | TensorType::F16 | TensorType::BF16 | TensorType::F8_E4M3)
}

/// Dequantizes whole blocks of a supported type, with exactly the values that the format defines.
#[inline(always)]
pub fn dequantize<I: Isa>(isa: I, kind: TensorType, blocks: &[u8], out: &mut [f32]) {
    with_format!(
        kind,
        F => for (block, out) in blocks.chunks_exact(F::BYTES).zip(out.chunks_exact_mut(F::VALUES)) {
            F::dequantize(block, out);
        },
        _ => float::with_element!(kind, E => float::widen::<E, _>(isa, blocks, out))
    )
}
