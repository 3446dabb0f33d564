//! Blocks of 256 values that are each -1, 0 or 1 times the block's `d`: TQ1_0 and TQ2_0.

use packwise_gguf::TensorType;

use super::k_quants::{two_bits, unpack_two_bits};
use super::{Format, Sink, f16_at, four, trailing_block_scale, unroll, word};
use crate::isa::{Ints, Isa, StridedRows};

#[inline(always)]
fn unit_scales<I: Isa>(isa: I, sink: &mut impl Sink<I>) {
    sink.scales(0, isa.ints(0x0101_0101));
    sink.scales(1, isa.ints(0x0101_0101));
}

/// Runs of 32, 16 and 4 bytes, then `d`. A byte is a base-3 fraction of five digits (four in the last run),
/// and a run holds all its first digits' values, then all its second digits', and so on.
pub struct TQ1_0;

/// Flips each byte's top bit, after which bytes compare as signed ones. Tripling a byte keeps the flip.
#[inline(always)]
fn centred<V: Ints>(fractions: V) -> V {
    fractions ^ fractions.splat(0x8080_8080)
}

/// Takes the leading digit off each byte's centred fraction: 2, less 1 under two thirds, less 1 under one third.
#[inline(always)]
fn next_digit<V: Ints>(fractions: &mut V) -> V {
    let x = *fractions;
    *fractions = x.add_bytes(x).add_bytes(x);
    x.splat(0x0202_0202).add_bytes(x.less_bytes(x.splat(0x2B2B_2B2B))).add_bytes(x.less_bytes(x.splat(0xD6D6_D6D6)))
}

impl Format for TQ1_0 {
    const TYPE: TensorType = TensorType::TQ1_0;
    const MAX_CODE: usize = 2;
    const OFFSET: i16 = 1;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 52);
        for (i, out) in out.iter_mut().enumerate() {
            let (byte, digit) = match i {
                0..160 => (i % 32, i / 32),
                160..240 => (32 + i % 16, (i - 160) / 16),
                _ => (48 + i % 4, (i - 240) / 4),
            };
            let fraction = block[byte].wrapping_mul([1, 3, 9, 27, 81][digit]);
            *out = d * f32::from(i16::from(fraction) * 3 / 256 - 1);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        unit_scales(isa, sink);
        unroll!(part in [0, 1, 2] {
            let packed = isa.load_transposed(block, 16 * part);
            let mut fractions = four!(|j| centred(packed[j]));
            unroll!(digit in [0, 1, 2, 3, 4] {
                let slice = if part < 2 { 2 * digit + part } else { 10 + digit };
                sink.codes(slice, four!(|j| next_digit(&mut fractions[j])));
            });
        });
        let mut fractions = centred(word::<Self, I>(isa, block, 48));
        sink.codes(15, four!(|_digit| next_digit(&mut fractions)));
        sink.block_scales(0, trailing_block_scale::<Self, I>(isa, block));
    }
}

/// 64 bytes of two-bit codes, laid out as in Q2_K, then `d`.
pub struct TQ2_0;

impl Format for TQ2_0 {
    const TYPE: TensorType = TensorType::TQ2_0;
    const MAX_CODE: usize = 3;
    const OFFSET: i16 = 1;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 64);
        for (i, out) in out.iter_mut().enumerate() {
            *out = d * f32::from(two_bits(block, i) as i8 - 1);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        unit_scales(isa, sink);
        unpack_two_bits(isa, block, 0, None, sink);
        sink.block_scales(0, trailing_block_scale::<Self, I>(isa, block));
    }
}
