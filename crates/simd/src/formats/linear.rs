//! Blocks of 32 evenly spaced values: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.

use packwise_gguf::TensorType;

use super::{Format, Sink, four, half_at, u32_at, unroll};
use crate::isa::{Ints, Isa, Rows};

/// A half-precision step; if `MIN`, a half-precision minimum; if `FIVE`, 32 fifth bits; then 16 bytes of nibbles.
/// Without a minimum, the middle code is zero.
pub struct Nibbles<const FIVE: bool, const MIN: bool>;

pub type Q4_0 = Nibbles<false, false>;
pub type Q4_1 = Nibbles<false, true>;
pub type Q5_0 = Nibbles<true, false>;
pub type Q5_1 = Nibbles<true, true>;

impl<const FIVE: bool, const MIN: bool> Format for Nibbles<FIVE, MIN> {
    const TYPE: TensorType = match (FIVE, MIN) {
        (false, false) => TensorType::Q4_0,
        (false, true) => TensorType::Q4_1,
        (true, false) => TensorType::Q5_0,
        (true, true) => TensorType::Q5_1,
    };
    const MAX_CODE: usize = if FIVE { 31 } else { 15 };
    const OFFSET: i16 = if MIN { 0 } else { Self::MAX_CODE as i16 / 2 + 1 };
    const HAS_MINS: bool = MIN;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let (step, min) = (half_at(block, 0), half_at(block, 2));
        let fifth_bits = if FIVE { u32_at(block, Self::BYTES - 20) } else { 0 };
        for (half, out) in out.chunks_exact_mut(16).enumerate() {
            for (i, out) in out.iter_mut().enumerate() {
                let low = block[Self::BYTES - 16 + i] >> (4 * half) & 15;
                let code = u32::from(low) | (fifth_bits >> (16 * half + i) & 1) << 4;
                let value = step * (code as i32 - i32::from(Self::OFFSET)) as f32;
                *out = if MIN { value + min } else { value };
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: Rows, sink: &mut impl Sink<I>) {
        let head = isa.load_across(block, 0);
        let fifth_bits = if MIN { head[1] } else { head[0] >> 16 | head[1] << 16 };
        let packed = isa.load_across(block, Self::BYTES - 16);
        unroll!(half in [0, 1] {
            let codes = four!(|j| {
                let low = packed[j].bits(4 * half, 4, 0);
                let wanted = isa.ints(0x0804_0201 << (j % 2 * 4));
                let set = (fifth_bits.spread(2 * half + j / 2) & wanted).equal_bytes(wanted);
                if FIVE { low | set.mask(0x1010_1010) } else { low }
            });
            sink.codes(half, codes);
        });
        sink.steps(0, head[0].halves());
    }
}

/// A half-precision step, then 32 signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const TYPE: TensorType = TensorType::Q8_0;
    const MAX_CODE: usize = 128;
    const SIGNED: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let step = half_at(block, 0);
        for (out, &code) in out.iter_mut().zip(&block[2..]) {
            *out = step * f32::from(code as i8);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: Rows, sink: &mut impl Sink<I>) {
        sink.codes(0, isa.load_across(block, 2));
        sink.codes(1, isa.load_across(block, 18));
        sink.steps(0, isa.load_across(block, 0)[0].halves());
    }
}
