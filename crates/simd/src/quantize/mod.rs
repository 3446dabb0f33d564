//! Quantizes floats to blocks.

mod codebook;
mod columns;
mod lanes;
pub mod low_bit;
mod pack;
mod pack_points;
mod search;
mod sequential;
mod weights;

use half::{bf16, f16};
use packwise_gguf::TensorType;

use crate::isa::{Floats, Isa};
pub use columns::{Columns, Factors, Grid, Rounded, carry, round_group};
pub use lanes::Lanes;
pub use search::{Line, Search, search_line};
pub use sequential::{Quantizer, RUN_COLUMNS, SPAN_COLUMNS, Span};
pub use weights::{QuantizeJob, groups_of_16, groups_of_32, non_linear};

/// Whether [`round`] writes this type.
pub fn can_round(kind: TensorType) -> bool {
    matches!(kind, TensorType::F32 | TensorType::F16 | TensorType::BF16 | TensorType::Q8_0 | TensorType::Q4_0)
}

/// Packs `values`, which must fill whole blocks, into `out`, with no search.
#[inline(always)]
pub fn round<I: Isa>(isa: I, kind: TensorType, values: &[f32], out: &mut [u8]) {
    let blocks = values.chunks_exact(kind.block_values()).zip(out.chunks_exact_mut(kind.block_bytes()));
    match kind {
        TensorType::F32 => out.copy_from_slice(bytemuck::cast_slice(values)),
        TensorType::F16 => to_f16(isa, values, out),
        TensorType::BF16 => {
            blocks.for_each(|(value, out)| out.copy_from_slice(&bf16::from_f32(value[0]).to_le_bytes()))
        }
        TensorType::Q8_0 => {
            for (values, out) in blocks {
                to_q8_0(values, out);
            }
        }
        TensorType::Q4_0 => blocks.for_each(|(values, out)| to_q4_0(values, out)),
        other => unreachable!("{other} is not rounded"),
    }
}

#[inline(always)]
fn to_f16<I: Isa>(isa: I, values: &[f32], out: &mut [u8]) {
    let (mut inputs, mut outputs) = (values.chunks_exact(I::LANES), out.chunks_exact_mut(2 * I::LANES));
    for (values, out) in (&mut inputs).zip(&mut outputs) {
        isa.load(values).store_f16(out);
    }
    for (&value, out) in inputs.remainder().iter().zip(outputs.into_remainder().chunks_exact_mut(2)) {
        out.copy_from_slice(&f16::from_f32(value).to_le_bytes());
    }
}

/// The largest magnitude, or NaN if there is one.
#[inline(always)]
fn largest(values: &[f32]) -> f32 {
    f32::from_bits(values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits())))
}

/// Stores `d` at the start of a block and returns its inverse.
#[inline(always)]
fn store_scale(d: f32, out: &mut [u8]) -> f32 {
    out[..2].copy_from_slice(&f16::from_f32(d).to_le_bytes());
    if d == 0.0 { 0.0 } else { 1.0 / d }
}

#[inline(always)]
fn to_q8_0(values: &[f32], out: &mut [u8]) {
    let inverse = store_scale(largest(values) / 127.0, out);
    for (code, value) in out[2..].iter_mut().zip(values) {
        *code = (value * inverse).round() as i8 as u8;
    }
}

/// The value farthest from zero gets code 0, the end of the longer side of the range.
fn to_q4_0(values: &[f32], out: &mut [u8]) {
    let size = largest(values);
    let inverse = store_scale(values.iter().copied().find(|value| value.abs() == size).unwrap_or(size) / -8.0, out);
    let code = |value: f32| ((value * inverse + 8.5) as u8).min(15);
    for (i, byte) in out[2..].iter_mut().enumerate() {
        *byte = code(values[i]) | code(values[i + 16]) << 4;
    }
}
