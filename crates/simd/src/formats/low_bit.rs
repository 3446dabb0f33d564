//! Blocks of one-bit and two-bit codes that lie in order, lowest bits first: Q1_0 and Q2_0.
//!
//! A byte holds neighbouring values, so moving each code to a byte of its own in that order would take several
//! instructions. The unpackers take the same field of each of a word's four bytes, and the inputs are interleaved to
//! match; see [`Format::INTERLEAVE`].

use packwise_gguf::TensorType;

use super::{Format, Sink, f16_at, four, unroll};
use crate::isa::{Ints, Isa, StridedRows};

/// A half-precision scale `d`, then 128 bits. A set bit is `d`, and a clear one `-d`.
pub struct Q1_0;

/// For each bit of a nibble, a table of its code: 2 if it is set, and otherwise 0.
const BIT_CODES: [[u8; 16]; 4] = {
    let (mut tables, mut at) = ([[0; 16]; 4], 0);
    while at < 64 {
        let (bit, nibble) = (at / 16, at % 16);
        tables[bit][nibble] = (nibble as u8 >> bit & 1) * 2;
        at += 1;
    }
    tables
};

impl Format for Q1_0 {
    const TYPE: TensorType = TensorType::Q1_0;
    const MAX_CODE: usize = 2;
    const OFFSET: i16 = 1;
    const INTERLEAVE: usize = 8;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 0);
        for (out, byte) in out.as_chunks_mut::<8>().0.iter_mut().zip(&block[2..]) {
            for (bit, out) in out.iter_mut().enumerate() {
                *out = if byte >> bit & 1 == 1 { d } else { -d };
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let (d, packed) = (isa.load_transposed(block, 0)[0].unpack_f16(), isa.load_transposed(block, 2));
        unroll!(group in [0, 1, 2, 3] {
            unroll!(half in [0, 1] {
                let nibbles = packed[group].bits(4 * half, 4, 0);
                sink.codes(2 * group + half, four!(|bit| nibbles.lookup_16(BIT_CODES[bit])));
            });
            sink.block_scales(group, d);
        });
    }
}

/// A half-precision scale `d`, then 64 two-bit codes, for -1, 0, 1 and 2 times `d`.
pub struct Q2_0;

impl Format for Q2_0 {
    const TYPE: TensorType = TensorType::Q2_0;
    const MAX_CODE: usize = 3;
    const OFFSET: i16 = 1;
    const INTERLEAVE: usize = 4;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 0);
        for (out, byte) in out.as_chunks_mut::<4>().0.iter_mut().zip(&block[2..]) {
            for (field, out) in out.iter_mut().enumerate() {
                *out = d * f32::from((byte >> (2 * field) & 3) as i8 - 1);
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let (d, packed) = (isa.load_transposed(block, 0)[0].unpack_f16(), isa.load_transposed(block, 2));
        unroll!(group in [0, 1] {
            unroll!(half in [0, 1] {
                sink.codes(2 * group + half, four!(|field| packed[2 * group + half].bits(2 * field, 2, 0)));
            });
            sink.block_scales(group, d);
        });
    }
}
