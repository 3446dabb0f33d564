//! Blocks of 256 values that are each -1, 0 or 1 times the block's step: TQ1_0 and TQ2_0.

use packwise_gguf::TensorType;

use super::k_quants::{two_bits, unpack_two_bits};
use super::{Format, Sink, four, half_at, trailing_step, unroll, word};
use crate::isa::{Ints, Isa, Rows};

#[inline(always)]
fn unit_scales<I: Isa>(isa: I, sink: &mut impl Sink<I>) {
    sink.scales(0, isa.ints(0x0101_0101));
    sink.scales(1, isa.ints(0x0101_0101));
}

/// Runs of 32, 16 and 4 bytes, then the step. A byte is a base-3 fraction of five digits (four in the last run),
/// and a run holds all its first digits' values, then all its second digits', and so on.
pub(crate) struct TQ1_0;

/// Takes the leading digit off each byte's fraction.
#[inline(always)]
fn next_digit<V: Ints>(fractions: &mut V) -> V {
    let (even, odd) = (fractions.mask(0x00FF_00FF), (*fractions >> 8).mask(0x00FF_00FF));
    *fractions = fractions.add_bytes(*fractions).add_bytes(*fractions);
    ((even + even + even) >> 8).mask(0x0003_0003) | (odd + odd + odd).mask(0x0300_0300)
}

impl Format for TQ1_0 {
    const TYPE: TensorType = TensorType::TQ1_0;
    const MAX_CODE: usize = 2;
    const OFFSET: i16 = 1;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let step = half_at(block, 52);
        for (i, out) in out.iter_mut().enumerate() {
            let (byte, digit) = match i {
                0..160 => (i % 32, i / 32),
                160..240 => (32 + i % 16, (i - 160) / 16),
                _ => (48 + i % 4, (i - 240) / 4),
            };
            let fraction = block[byte].wrapping_mul([1, 3, 9, 27, 81][digit]);
            *out = step * f32::from(i16::from(fraction) * 3 / 256 - 1);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: Rows, sink: &mut impl Sink<I>) {
        unit_scales(isa, sink);
        unroll!(part in [0, 1, 2] {
            let mut fractions = isa.load_across(block, 16 * part);
            unroll!(digit in [0, 1, 2, 3, 4] {
                let slice = if part < 2 { 2 * digit + part } else { 10 + digit };
                sink.codes(slice, four!(|j| next_digit(&mut fractions[j])));
            });
        });
        let mut fractions = word::<Self, I>(isa, block, 48);
        sink.codes(15, four!(|_digit| next_digit(&mut fractions)));
        sink.steps(0, trailing_step::<Self, I>(isa, block));
    }
}

/// 64 bytes of two-bit codes, laid out as in Q2_K, then the step.
pub(crate) struct TQ2_0;

impl Format for TQ2_0 {
    const TYPE: TensorType = TensorType::TQ2_0;
    const MAX_CODE: usize = 3;
    const OFFSET: i16 = 1;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let step = half_at(block, 64);
        for (i, out) in out.iter_mut().enumerate() {
            *out = step * f32::from(two_bits(block, i) as i8 - 1);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: Rows, sink: &mut impl Sink<I>) {
        unit_scales(isa, sink);
        unpack_two_bits(isa, block, 0, None, sink);
        sink.steps(0, trailing_step::<Self, I>(isa, block));
    }
}
