//! Four-bit codes that index a table of 16 non-linear levels: IQ4_NL, IQ4_XS, MXFP4 and NVFP4.
#![allow(non_camel_case_types, clippy::upper_case_acronyms)]

use packwise_gguf::TensorType;

use super::{Format, Sink, f16_at, four, nibble, u16_at, unroll};
use crate::isa::{Floats, Ints, Isa, StridedRows};

pub(crate) const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

/// Twice the values of a four-bit float.
const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// The code of each level in a format with this offset.
pub(super) const fn codes_of(levels: [i8; 16], offset: i16) -> [u8; 16] {
    let (mut codes, mut i) = ([0; 16], 0);
    while i < 16 {
        codes[i] = (levels[i] as i16 + offset) as u8;
        i += 1;
    }
    codes
}

/// Expands the 32 values in 16 bytes of nibbles.
#[inline(always)]
fn expand_group(nibbles: &[u8], levels: &[i8; 16], scale: f32, out: &mut [f32]) {
    for (i, out) in out.iter_mut().enumerate() {
        *out = scale * f32::from(levels[usize::from(nibble(nibbles, i))]);
    }
}

/// Sends the 32 codes of `group` from the 16 bytes of nibbles at `offset`.
#[inline(always)]
fn unpack_group<I: Isa>(
    isa: I,
    block: StridedRows,
    offset: usize,
    table: [u8; 16],
    group: usize,
    sink: &mut impl Sink<I>,
) {
    let packed = isa.load_transposed(block, offset);
    unroll!(half in [0, 1] {
        sink.codes(2 * group + half, four!(|j| packed[j].bits(4 * half, 4, 0).lookup_16(table)));
    });
}

/// A half-precision scale `d` and 16 bytes of nibbles.
pub struct IQ4_NL;

impl Format for IQ4_NL {
    const TYPE: TensorType = TensorType::IQ4_NL;
    const MAX_CODE: usize = 127;
    const SIGNED: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        expand_group(&block[2..], &IQ4_LEVELS, f16_at(block, 0), out);
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        unpack_group(isa, block, 2, const { codes_of(IQ4_LEVELS, 0) }, 0, sink);
        sink.block_scales(0, isa.load_transposed(block, 0)[0].unpack_f16());
    }
}

/// The scale `d`, the high two and then the low four bits of a scale (plus 32) for each 32 values, and their nibbles.
pub struct IQ4_XS;

impl Format for IQ4_XS {
    const TYPE: TensorType = TensorType::IQ4_XS;
    const MAX_CODE: usize = 127;
    const SIGNED: bool = true;
    const SIGNED_SCALES: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 0);
        for (group, out) in out.chunks_exact_mut(32).enumerate() {
            let low = block[4 + group / 2] >> (group % 2 * 4) & 15;
            let high = (u16_at(block, 2) >> (2 * group) & 3) as u8;
            expand_group(&block[8 + 16 * group..], &IQ4_LEVELS, d * f32::from((low | high << 4) as i8 - 32), out);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let [head, low, ..] = isa.load_transposed(block, 0);
        unroll!(quad in [0, 1] {
            let high = (head >> (16 + 8 * quad)).mask(0xFF);
            let high = (high << 4 | high << 10 | high << 16 | high << 22).mask(0x3030_3030);
            sink.scales(quad, (split_nibbles(low, quad) | high).add_bytes(isa.ints(0xE0E0_E0E0)));
        });
        unroll!(group in [0, 1, 2, 3, 4, 5, 6, 7] {
            unpack_group(isa, block, 8 + 16 * group, const { codes_of(IQ4_LEVELS, 0) }, group, sink);
        });
        sink.block_scales(0, head.unpack_f16());
    }
}

/// The four nibbles of each lane's low or high half, a byte each.
#[inline(always)]
pub(super) fn split_nibbles<V: Ints>(nibbles: V, half: usize) -> V {
    let bytes =
        nibbles.broadcast_byte(2 * half).mask(0x0000_00FF) | nibbles.broadcast_byte(2 * half + 1).mask(0x00FF_0000);
    (bytes | bytes << 4).mask(0x0F0F_0F0F)
}

/// A power of two, as an exponent byte, and 16 bytes of four-bit floats.
pub struct MXFP4;

impl Format for MXFP4 {
    const TYPE: TensorType = TensorType::MXFP4;
    const MAX_CODE: usize = 24;
    const OFFSET: i16 = 12;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let exponent = u32::from(block[0]);
        let d = f32::from_bits(if exponent < 2 { 0x0020_0000 << exponent } else { (exponent - 1) << 23 });
        expand_group(&block[1..], &FP4_LEVELS, d, out);
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        unpack_group(isa, block, 1, const { codes_of(FP4_LEVELS, Self::OFFSET) }, 0, sink);
        let exponent = isa.load_transposed(block, 0)[0].mask(0xFF);
        // `d` is 2^(exponent - 128). The two smallest are subnormal, and there the normal form is not positive.
        let normal = ((exponent + isa.ints(u32::MAX)) << 23).as_floats();
        let subnormal = ((exponent.mask(1) + isa.ints(1)) << 21).as_floats();
        sink.block_scales(0, [normal.max(subnormal); 2]);
    }
}

/// Four unsigned eight-bit float scales, each for 16 four-bit floats in 8 bytes.
pub struct NVFP4;

impl Format for NVFP4 {
    const TYPE: TensorType = TensorType::NVFP4;
    const MAX_CODE: usize = 24;
    const OFFSET: i16 = 12;
    const GROUP: usize = 16;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        for (group, out) in out.chunks_exact_mut(16).enumerate() {
            let (exponent, mantissa) = (u32::from(block[group] >> 3 & 15), u32::from(block[group] & 7));
            let units = match exponent {
                _ if block[group] == 0x7F => 0,
                0 => mantissa,
                _ => (8 + mantissa) << (exponent - 1),
            };
            for (i, out) in out.iter_mut().enumerate() {
                let code = block[4 + 8 * group + i % 8] >> (i / 8 * 4) & 15;
                *out = units as f32 / 1024.0 * f32::from(FP4_LEVELS[usize::from(code)]);
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let table = const { codes_of(FP4_LEVELS, Self::OFFSET) };
        let block_scales = isa.load_transposed(block, 0)[0];
        let block_scales = block_scales ^ (block_scales & block_scales.equal_bytes(isa.ints(0x7F7F_7F7F)));
        // Shifted into half precision, an eight-bit float keeps its subnormals and is 128 times too small.
        let block_scales =
            [(block_scales << 7).mask(0x3F80_3F80).unpack_f16(), (block_scales >> 1).mask(0x3F80_3F80).unpack_f16()];
        unroll!(pair in [0, 1] {
            let packed = isa.load_transposed(block, 4 + 16 * pair);
            unroll!(odd in [0, 1] {
                sink.codes(2 * pair + odd, four!(|j| packed[2 * odd + j % 2].bits(j / 2 * 4, 4, 0).lookup_16(table)));
                sink.block_scales(2 * pair + odd, [block_scales[odd][pair] * isa.floats(128.0); 2]);
            });
        });
    }
}
