//! The K-quants: super-blocks of 256 uniformly quantized values, with a small integer scale for each group.
#![allow(non_camel_case_types)]

use packwise_gguf::TensorType;

use super::{Format, Sink, f16_at, four, trailing_block_scale, unroll, word};
use crate::isa::{Ints, Isa, StridedRows};

/// Two-bit code `index` of 256. Each run of 32 bytes holds 128 values, 32 in each pair of bits.
#[inline(always)]
pub(super) fn two_bits(bytes: &[u8], index: usize) -> u8 {
    bytes[index / 128 * 32 + index % 32] >> (index / 32 % 4 * 2) & 3
}

/// Sends the two-bit codes at `offset`, each with a third bit from `third_bits` (32 bytes, a bit for each 32 values).
#[inline(always)]
pub(super) fn unpack_two_bits<I: Isa>(
    isa: I,
    block: StridedRows,
    offset: usize,
    third_bits: Option<usize>,
    sink: &mut impl Sink<I>,
) {
    unroll!(side in [0, 1] {
        let high = isa.load_transposed(block, third_bits.unwrap_or(0) + 16 * side);
        unroll!(half in [0, 1] {
            let packed = isa.load_transposed(block, offset + 32 * half + 16 * side);
            unroll!(pair in [0, 1, 2, 3] {
                let codes = four!(|j| {
                    let low = packed[j].bits(2 * pair, 2, 0);
                    if third_bits.is_some() { low | high[j].bits(4 * half + pair, 1, 2) } else { low }
                });
                sink.codes(8 * half + 2 * pair + side, codes);
            });
        });
    });
}

/// 16 bytes with a scale (low nibble) and a min for each 16 values, 64 bytes of codes, `d` and `dmin`.
pub struct Q2_K;

impl Format for Q2_K {
    const TYPE: TensorType = TensorType::Q2_K;
    const MAX_CODE: usize = 3;
    const GROUP: usize = 16;
    const HAS_MINS: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let (d, dmin) = (f16_at(block, 80), f16_at(block, 82));
        for (group, out) in out.chunks_exact_mut(16).enumerate() {
            let (scale, min) = (d * f32::from(block[group] & 15), dmin * f32::from(block[group] >> 4));
            for (i, out) in out.iter_mut().enumerate() {
                *out = scale * f32::from(two_bits(&block[16..], 16 * group + i)) - min;
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let head = isa.load_transposed(block, 0);
        unroll!(quad in [0, 1, 2, 3] {
            sink.scales(quad, head[quad].bits(0, 4, 0));
            sink.mins(quad, head[quad].bits(4, 4, 0));
        });
        unpack_two_bits(isa, block, 16, None, sink);
        sink.block_scales(0, negate_min(word::<Self, I>(isa, block, 80)).unpack_f16());
    }
}

/// These formats subtract their mins, so the sign of the second half-precision number is flipped.
#[inline(always)]
fn negate_min<V: Ints>(block_scales: V) -> V {
    block_scales ^ block_scales.splat(0x8000_0000)
}

/// 32 bytes of third bits, 64 of low bits, 12 that hold a six-bit scale (plus 32) for each 16 values, and `d`.
pub struct Q3_K;

impl Format for Q3_K {
    const TYPE: TensorType = TensorType::Q3_K;
    const MAX_CODE: usize = 7;
    const OFFSET: i16 = 4;
    const GROUP: usize = 16;
    const SIGNED_SCALES: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 108);
        for (group, out) in out.chunks_exact_mut(16).enumerate() {
            let low = block[96 + group % 8] >> (group / 8 * 4) & 15;
            let high = block[104 + group % 4] >> (group / 4 * 2) & 3;
            let scale = d * f32::from((low | high << 4) as i8 - 32);
            for (i, out) in (16 * group..).zip(out) {
                let code = two_bits(&block[32..], i) | (block[i % 32] >> (i / 32) & 1) << 2;
                *out = scale * f32::from(code as i8 - 4);
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let [_, first, second, high] = isa.load_transposed(block, 92);
        unroll!(quad in [0, 1, 2, 3] {
            let biased = [first, second][quad % 2].bits(quad / 2 * 4, 4, 0) | high.bits(2 * quad, 2, 4);
            sink.scales(quad, biased.add_bytes(isa.ints(0xE0E0_E0E0)));
        });
        unpack_two_bits(isa, block, 32, Some(0), sink);
        sink.block_scales(0, trailing_block_scale::<Self, I>(isa, block));
    }
}

/// `d`, `dmin`, 12 bytes that hold a six-bit scale and min for each 32 values; if `HAS_HIGH_BIT`, 32 bytes of
/// fifth bits; then 128 bytes of nibbles, where each 32 bytes hold two groups.
pub struct Q4Or5K<const HAS_HIGH_BIT: bool>;

pub type Q4_K = Q4Or5K<false>;
pub type Q5_K = Q4Or5K<true>;

impl<const HAS_HIGH_BIT: bool> Format for Q4Or5K<HAS_HIGH_BIT> {
    const TYPE: TensorType = if HAS_HIGH_BIT { TensorType::Q5_K } else { TensorType::Q4_K };
    const MAX_CODE: usize = if HAS_HIGH_BIT { 31 } else { 15 };
    const HAS_MINS: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let (d, dmin) = (f16_at(block, 0), f16_at(block, 2));
        for (group, out) in out.chunks_exact_mut(32).enumerate() {
            let [a, b, c] = [4, 8, 12].map(|start| block[start + group % 4]);
            let (scale, min) = if group < 4 { (a & 63, b & 63) } else { (c & 15 | a >> 6 << 4, c >> 4 | b >> 6 << 4) };
            let (scale, min) = (d * f32::from(scale), dmin * f32::from(min));
            let nibbles = &block[Self::BYTES - 128 + group / 2 * 32..][..32];
            for (i, out) in out.iter_mut().enumerate() {
                let fifth = if HAS_HIGH_BIT { block[16 + i] >> group & 1 } else { 0 };
                *out = scale * f32::from(nibbles[i] >> (group % 2 * 4) & 15 | fifth << 4) - min;
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let [block_scales, a, b, c] = isa.load_transposed(block, 0);
        sink.scales(0, a.bits(0, 6, 0));
        sink.scales(1, c.bits(0, 4, 0) | a.bits(6, 2, 4));
        sink.mins(0, b.bits(0, 6, 0));
        sink.mins(1, c.bits(4, 4, 0) | b.bits(6, 2, 4));
        unroll!(side in [0, 1] {
            let high_bits = isa.load_transposed(block, 16 + 16 * side);
            unroll!(pair in [0, 1, 2, 3] {
                let packed = isa.load_transposed(block, Self::BYTES - 128 + 32 * pair + 16 * side);
                unroll!(odd in [0, 1] {
                    let group = 2 * pair + odd;
                    let codes = four!(|j| {
                        let low = packed[j].bits(4 * odd, 4, 0);
                        if HAS_HIGH_BIT { low | high_bits[j].bits(group, 1, 4) } else { low }
                    });
                    sink.codes(2 * group + side, codes);
                });
            });
        });
        sink.block_scales(0, negate_min(block_scales).unpack_f16());
    }
}

/// 128 bytes of low nibbles, 64 of high bit pairs, a signed byte of scale for each 16 values, and `d`.
pub struct Q6_K;

impl Format for Q6_K {
    const TYPE: TensorType = TensorType::Q6_K;
    const MAX_CODE: usize = 63;
    const OFFSET: i16 = 32;
    const GROUP: usize = 16;
    const SIGNED_SCALES: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 208);
        for (group, out) in out.chunks_exact_mut(16).enumerate() {
            let (scale, start) = (d * f32::from(block[192 + group] as i8), 16 * group);
            let low = &block[start / 128 * 64 + start % 64..][..16];
            let high = &block[128 + start / 128 * 32 + start % 32..][..16];
            for (i, out) in out.iter_mut().enumerate() {
                let code = low[i] >> (start / 64 % 2 * 4) & 15 | (high[i] >> (start / 32 % 4 * 2) & 3) << 4;
                *out = scale * f32::from(code as i8 - 32);
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let scales = isa.load_transposed(block, 192);
        unroll!(quad in [0, 1, 2, 3] {
            sink.scales(quad, scales[quad]);
        });
        unroll!(half in [0, 1] {
            unroll!(side in [0, 1] {
                let high = isa.load_transposed(block, 128 + 32 * half + 16 * side);
                unroll!(odd in [0, 1] {
                    let low = isa.load_transposed(block, 64 * half + 32 * odd + 16 * side);
                    // A byte of each holds the parts of two codes, a nibble apiece. Swapping two nibbles joins them.
                    let high = four!(|j| (high[j] >> (2 * odd)).mask(0x3333_3333));
                    let swap = four!(|j| (low[j] >> 4 ^ high[j]).mask(0x0F0F_0F0F));
                    let (lower, upper) = (four!(|j| low[j] ^ swap[j] << 4), four!(|j| high[j] ^ swap[j]));
                    sink.codes(8 * half + 2 * odd + side, lower);
                    sink.codes(8 * half + 2 * odd + 4 + side, upper);
                });
            });
        });
        sink.block_scales(0, trailing_block_scale::<Self, I>(isa, block));
    }
}
