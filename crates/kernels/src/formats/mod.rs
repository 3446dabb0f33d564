//! Block formats. Each has a scalar reference, which defines its values, and one vector unpacker.
//!
//! An unpacker reads the same block of several rows at once, a row in each lane, and describes it to a [`Sink`] as
//!
//! ```text
//! value = step * scale * (code - OFFSET) + min_step * min
//! ```
//!
//! with a byte `code` for each value, a byte `scale` and `min` for each group, and floats `step` and `min_step` for
//! each span. What happens to the codes is the sink's business, so one unpacker serves every kernel and processor.

mod codebooks;
pub(crate) mod float;
pub(crate) mod grid;
pub(crate) mod k_quants;
pub(crate) mod linear;
pub(crate) mod nonlinear;
pub(crate) mod ternary;

use packwise_gguf::TensorType;

use crate::Error;
use crate::isa::{Ints, Isa, Level, Rows, dispatch, dispatch_common};

pub(crate) trait Format: 'static {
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
    /// Whether unpacking takes so long that the speed of memory never matters.
    const SLOW: bool = false;

    const VALUES: usize = Self::TYPE.block_values();
    const BYTES: usize = Self::TYPE.block_bytes();
    /// Wide formats have one span in a block of 256. In the others each group is a span, and scales and mins are 1.
    const WIDE: bool = Self::VALUES == 256;
    /// How many values share a step.
    const SPAN: usize = if Self::WIDE { 256 } else { Self::GROUP };

    /// The scalar reference: expands one block, with the float operations of the format's definition.
    fn dequantize(block: &[u8], out: &mut [f32]);

    /// Describes one block of `I::LANES` rows.
    fn unpack<I: Isa>(isa: I, block: Rows, sink: &mut impl Sink<I>);
}

/// Receives a block. A group's scale must come before its codes, and a span's steps after all else of that span.
pub(crate) trait Sink<I: Isa> {
    /// The scales of groups `4 * quad` to `4 * quad + 3`, a byte each. Wide formats only.
    fn scales(&mut self, quad: usize, scales: I::Ints);
    /// The mins of the same groups. Wide formats only.
    fn mins(&mut self, quad: usize, mins: I::Ints);
    /// The codes of values `16 * slice` to `16 * slice + 15`.
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]);
    /// The step and the min step of a span. Formats without mins may pass anything for the second.
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]);
}

/// Repeats `$body` with `$index` as each of the listed constants, so that shifts and offsets become immediates.
macro_rules! unroll {
    ($index:ident in [$($value:literal),*] $body:block) => {
        $({ let $index: usize = $value; $body })*
    };
}
pub(crate) use unroll;

/// The array of `$value` for `$index` from 0 to 3.
macro_rules! four {
    (|$index:ident| $value:expr) => {
        $crate::formats::four!($index, $value, 0 1 2 3)
    };
    ($index:ident, $value:expr, $($each:literal)*) => {
        [$({ let $index: usize = $each; $value }),*]
    };
}
pub(crate) use four;

/// Evaluates `$packed` with `$format` as the [`Format`] of `$kind`, or else matches `$kind` against the other arms.
macro_rules! with_format {
    ($kind:expr, $format:ident => $packed:expr, $($other:tt)*) => {
        $crate::formats::with_format!(@arms $kind, $format, $packed, { $($other)* }
            linear::{Q4_0 Q4_1 Q5_0 Q5_1 Q8_0}
            k_quants::{Q2_K Q3_K Q4_K Q5_K Q6_K}
            nonlinear::{IQ4_NL IQ4_XS MXFP4 NVFP4}
            grid::{IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S}
            ternary::{TQ1_0 TQ2_0}
        )
    };
    (@arms $kind:expr, $format:ident, $packed:expr, { $($other:tt)* } $($module:ident::{$($name:ident)*})*) => {
        match $kind {
            $($(packwise_gguf::TensorType::$name => {
                type $format = $crate::formats::$module::$name;
                $packed
            })*)*
            $($other)*
        }
    };
}
pub(crate) use with_format;

/// The half-precision number at `offset`.
fn half_at(block: &[u8], offset: usize) -> f32 {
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
fn word<F: Format, I: Isa>(isa: I, block: Rows, offset: usize) -> I::Ints {
    if offset + 16 <= F::BYTES { isa.load_across(block, offset)[0] } else { isa.load_across(block, offset - 12)[3] }
}

/// The steps of a block whose last two bytes are its only half-precision number.
#[inline(always)]
fn trailing_step<F: Format, I: Isa>(isa: I, block: Rows) -> [I::Floats; 2] {
    [word::<F, I>(isa, block, F::BYTES - 4).halves()[1]; 2]
}

/// Whether the kernels can compute with tensors of this type.
pub fn supports(kind: TensorType) -> bool {
    with_format!(kind, F => F::BYTES > 0, TensorType::F32 | TensorType::F16 | TensorType::BF16 => true, _ => false)
}

/// Checks that `bytes` is the size of `rows` rows of `columns` values in a supported type; returns a row's size.
pub(crate) fn check_size(kind: TensorType, rows: usize, columns: usize, bytes: usize) -> Result<usize, Error> {
    if !supports(kind) {
        return Err(Error::UnsupportedType(kind));
    }
    let row_bytes = kind.row_bytes(columns).ok_or(Error::RaggedRow { kind, columns })?;
    if row_bytes.checked_mul(rows) != Some(bytes) {
        return Err(Error::Size { kind, rows, columns, bytes });
    }
    Ok(row_bytes)
}

/// Expands whole blocks to floats, with exactly the values that the format defines.
pub fn dequantize(kind: TensorType, blocks: &[u8], out: &mut [f32]) -> Result<(), Error> {
    check_size(kind, 1, out.len(), blocks.len())?;
    expand(crate::self_check::level(), kind, blocks, out);
    Ok(())
}

/// [`dequantize`] for arguments that are already checked.
pub(crate) fn expand(level: Level, kind: TensorType, blocks: &[u8], out: &mut [f32]) {
    with_format!(
        kind,
        F => dispatch_common!(level, |_isa| for (block, out) in blocks.chunks_exact(F::BYTES).zip(out.chunks_exact_mut(F::VALUES)) {
            F::dequantize(block, out);
        }),
        _ => float::with_element!(kind, E => dispatch!(level, |isa| float::widen::<E, _>(isa, blocks, out))),
    )
}
