//! One lane in plain Rust: the fallback for any processor, and the definition of each operation.
#![allow(unsafe_code)]

use std::ops::{Add, BitAnd, BitOr, BitXor, Div, Mul, Shl, Shr, Sub};

use half::f16;
use packwise_simd::isa::{Dot, Floats, Ints, Isa, StridedRows, Tiles};
use packwise_simd::{block_kernels, float_kernels, packed_kernels};

block_kernels!(Portable, []);
float_kernels!(Portable, []);
// With one lane the other kernels would gain little.
packed_kernels!(Portable, [], [gemv]);

#[derive(Clone, Copy, Debug)]
pub struct Portable;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Word(u32);

#[derive(Clone, Copy)]
pub struct Float(f32);

impl Isa for Portable {
    const LANES: usize = 1;
    const DOT: Dot = Dot::Signed;
    const TILES: Tiles = Tiles {
        gemm_tokens: 4,
        sums_in_registers: false,
        float_gemm_vectors: 2,
        float_gemv_rows: 4,
        attention_rows: 3,
    };

    type Ints = Word;
    type Floats = Float;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    fn ints(self, value: u32) -> Word {
        Word(value)
    }

    fn load_f32(self, bytes: &[u8]) -> Float {
        Float(f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]))
    }

    fn load_f16(self, bytes: &[u8]) -> Float {
        Float(f16::from_le_bytes([bytes[0], bytes[1]]).to_f32())
    }

    fn load_bf16(self, bytes: &[u8]) -> Float {
        Float(f32::from_le_bytes([0, 0, bytes[0], bytes[1]]))
    }

    fn load_f8(self, bytes: &[u8]) -> Float {
        let size = u32::from(bytes[0] & 0x7F);
        let magnitude = match size {
            0..8 => size as f32 / 512.0,
            0x7F => f32::NAN,
            _ => f32::from_bits((size + ((127 - 7) << 3)) << 20),
        };
        Float(if bytes[0] < 0x80 { magnitude } else { -magnitude })
    }

    fn load_transposed(self, rows: StridedRows, offset: usize) -> [Word; 4] {
        let (words, _) = rows.columns(offset, 16).row(0).as_chunks();
        std::array::from_fn(|j| Word(u32::from_le_bytes(words[j])))
    }

    fn prefetch(self, _: *const u8) {}
}

macro_rules! operators {
    ($($left:ident: $operator:ident<$right:ty> $method:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl $operator<$right> for $left {
            type Output = Self;

            fn $method(self, $b: $right) -> Self {
                let $a = self.0;
                Self($result)
            }
        }
    )*};
}

operators! {
    Word: Add<Word> add |a, b| a.wrapping_add(b.0);
    Word: BitAnd<Word> bitand |a, b| a & b.0;
    Word: BitOr<Word> bitor |a, b| a | b.0;
    Word: BitXor<Word> bitxor |a, b| a ^ b.0;
    Word: Shl<usize> shl |a, count| a << count;
    Word: Shr<usize> shr |a, count| a >> count;
    Float: Add<Float> add |a, b| a + b.0;
    Float: Sub<Float> sub |a, b| a - b.0;
    Float: Mul<Float> mul |a, b| a * b.0;
    Float: Div<Float> div |a, b| a / b.0;
}

impl Word {
    fn byte(self, index: usize) -> u8 {
        (self.0 >> (8 * index)) as u8
    }

    fn signed_byte(self, index: usize) -> i32 {
        i32::from(self.byte(index) as i8)
    }

    fn signed_half(self, index: usize) -> i32 {
        i32::from((self.0 >> (16 * index)) as i16)
    }

    fn from_bytes(byte: impl FnMut(usize) -> u8) -> Self {
        Self(u32::from_le_bytes(std::array::from_fn(byte)))
    }
}

// SAFETY: the type is a transparent wrapper of one lane.
unsafe impl Ints for Word {
    type Floats = Float;

    fn splat(self, value: u32) -> Self {
        Self(value)
    }

    fn to_floats(self) -> Float {
        Float(self.0 as i32 as f32)
    }

    fn as_floats(self) -> Float {
        Float(f32::from_bits(self.0))
    }

    fn unpack_f16(self) -> [Float; 2] {
        [self.0 as u16, (self.0 >> 16) as u16].map(|bits| Float(f16::from_bits(bits).to_f32()))
    }

    fn add_bytes(self, other: Self) -> Self {
        Self::from_bytes(|i| self.byte(i).wrapping_add(other.byte(i)))
    }

    fn equal_bytes(self, other: Self) -> Self {
        Self::from_bytes(|i| if self.byte(i) == other.byte(i) { 0xFF } else { 0 })
    }

    fn less_bytes(self, other: Self) -> Self {
        Self::from_bytes(|i| if self.signed_byte(i) < other.signed_byte(i) { 0xFF } else { 0 })
    }

    fn lookup_16(self, table: [u8; 16]) -> Self {
        Self::from_bytes(|i| table[usize::from(self.byte(i))])
    }

    fn broadcast_byte(self, index: usize) -> Self {
        Self::from_bytes(|_| self.byte(index))
    }

    fn to_i16_pairs(self, factor: i16) -> [Self; 2] {
        let half = |index| u32::from((self.signed_byte(index) * i32::from(factor)) as u16);
        [Self(half(0) | half(2) << 16), Self(half(1) | half(3) << 16)]
    }

    fn add_pair_products(self, a: Self, b: Self) -> Self {
        self + Self((a.signed_half(0) * b.signed_half(0) + a.signed_half(1) * b.signed_half(1)) as u32)
    }

    #[inline(never)] // Inlined into every unrolled kernel, this would dominate the crate's build time.
    fn dot(self, codes: Self, inputs: &[u32], word: usize, _: bool) -> Self {
        let inputs = Self(inputs[word]);
        self + Self((0..4).map(|i| codes.signed_byte(i) * inputs.signed_byte(i)).sum::<i32>() as u32)
    }

    fn to_scale(self, index: usize, _: bool) -> Self {
        Self(self.signed_byte(index) as u32)
    }

    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        self + Self(sum.0.wrapping_mul(scale.0))
    }
}

impl Floats for Float {
    type Ints = Word;

    fn as_ints(self) -> Word {
        Word(self.0.to_bits())
    }

    fn store(self, out: &mut [f32]) {
        out[0] = self.0;
    }

    fn store_f16(self, out: &mut [u8]) {
        out[..2].copy_from_slice(&f16::from_f32(self.0).to_le_bytes());
    }

    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(self.0.mul_add(factor.0, addend.0))
    }

    fn max(self, other: Self) -> Self {
        Self(self.0.max(other.0))
    }

    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        if self.0 < limit.0 { then } else { otherwise }
    }

    fn max_lane(self) -> f32 {
        self.0
    }
}
