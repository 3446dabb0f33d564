//! Blocks of 32 uniformly quantized values: Q4_0, Q4_1, Q5_0, Q5_1 and Q8_0.

use packwise_gguf::TensorType;

use super::{Format, Sink, f16_at, four, u32_at, unroll};
use crate::isa::{Ints, Isa, StridedRows};

/// A half-precision scale `d`; if `HAS_MIN`, a half-precision minimum; if `HAS_HIGH_BIT`, 32 fifth bits; then 16 bytes
/// of nibbles. Without a minimum, the middle code is zero.
pub struct LegacyQuant<const HAS_HIGH_BIT: bool, const HAS_MIN: bool>;

pub type Q4_0 = LegacyQuant<false, false>;
pub type Q4_1 = LegacyQuant<false, true>;
pub type Q5_0 = LegacyQuant<true, false>;
pub type Q5_1 = LegacyQuant<true, true>;

impl<const HAS_HIGH_BIT: bool, const HAS_MIN: bool> Format for LegacyQuant<HAS_HIGH_BIT, HAS_MIN> {
    const TYPE: TensorType = match (HAS_HIGH_BIT, HAS_MIN) {
        (false, false) => TensorType::Q4_0,
        (false, true) => TensorType::Q4_1,
        (true, false) => TensorType::Q5_0,
        (true, true) => TensorType::Q5_1,
    };
    const MAX_CODE: usize = if HAS_HIGH_BIT { 31 } else { 15 };
    const OFFSET: i16 = if HAS_MIN { 0 } else { Self::MAX_CODE as i16 / 2 + 1 };
    const HAS_MINS: bool = HAS_MIN;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let (d, min) = (f16_at(block, 0), f16_at(block, 2));
        let high_bits = if HAS_HIGH_BIT { u32_at(block, Self::BYTES - 20) } else { 0 };
        for (half, out) in out.chunks_exact_mut(16).enumerate() {
            for (i, out) in out.iter_mut().enumerate() {
                let low = block[Self::BYTES - 16 + i] >> (4 * half) & 15;
                let code = u32::from(low) | (high_bits >> (16 * half + i) & 1) << 4;
                let value = d * (code as i32 - i32::from(Self::OFFSET)) as f32;
                *out = if HAS_MIN { value + min } else { value };
            }
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        let head = isa.load_transposed(block, 0);
        let high_bits = if HAS_MIN { head[1] } else { head[0] >> 16 | head[1] << 16 };
        let packed = isa.load_transposed(block, Self::BYTES - 16);
        unroll!(half in [0, 1] {
            let codes = four!(|j| {
                let low = packed[j].bits(4 * half, 4, 0);
                let wanted = isa.ints(0x0804_0201 << (j % 2 * 4));
                let set = (high_bits.broadcast_byte(2 * half + j / 2) & wanted).equal_bytes(wanted);
                if HAS_HIGH_BIT { low | set.mask(0x1010_1010) } else { low }
            });
            sink.codes(half, codes);
        });
        sink.block_scales(0, head[0].unpack_f16());
    }
}

/// A half-precision scale `d`, then 32 signed bytes.
pub struct Q8_0;

impl Format for Q8_0 {
    const TYPE: TensorType = TensorType::Q8_0;
    const MAX_CODE: usize = 128;
    const SIGNED: bool = true;

    #[inline(always)]
    fn dequantize(block: &[u8], out: &mut [f32]) {
        let d = f16_at(block, 0);
        for (out, &code) in out.iter_mut().zip(&block[2..]) {
            *out = d * f32::from(code as i8);
        }
    }

    #[inline(always)]
    fn unpack<I: Isa>(isa: I, block: StridedRows, sink: &mut impl Sink<I>) {
        sink.codes(0, isa.load_transposed(block, 2));
        sink.codes(1, isa.load_transposed(block, 18));
        sink.block_scales(0, isa.load_transposed(block, 0)[0].unpack_f16());
    }
}
