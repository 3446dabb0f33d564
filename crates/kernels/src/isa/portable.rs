//! One lane in plain Rust: the fallback for any processor, and the definition of each operation.

use std::ops::{Add, BitAnd, BitOr, BitXor, Shl, Shr};

use half::f16;

use super::{Floats, Ints, Isa, Rows};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Portable;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct Word(u32);

impl Isa for Portable {
    const LANES: usize = 1;
    const DOT_LIMIT: usize = i32::MAX as usize;

    type Ints = Word;
    type Floats = f32;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(never)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        kernel()
    }

    fn ints(self, value: u32) -> Word {
        Word(value)
    }

    fn load_f32(self, bytes: &[u8]) -> f32 {
        f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]])
    }

    fn load_f16(self, bytes: &[u8]) -> f32 {
        f16::from_le_bytes([bytes[0], bytes[1]]).to_f32()
    }

    fn load_bf16(self, bytes: &[u8]) -> f32 {
        f32::from_le_bytes([0, 0, bytes[0], bytes[1]])
    }

    fn load_across(self, rows: Rows, offset: usize) -> [Word; 4] {
        let (words, _) = rows.columns(offset, 16).row(0).as_chunks();
        std::array::from_fn(|j| Word(u32::from_le_bytes(words[j])))
    }

    fn prefetch(self, _: *const u8) {}
}

macro_rules! word_operators {
    ($($operator:ident<$right:ty> $method:ident |$a:ident, $b:ident| $result:expr;)*) => {$(
        impl $operator<$right> for Word {
            type Output = Self;

            fn $method(self, $b: $right) -> Self {
                let $a = self.0;
                Self($result)
            }
        }
    )*};
}

word_operators! {
    Add<Word> add |a, b| a.wrapping_add(b.0);
    BitAnd<Word> bitand |a, b| a & b.0;
    BitOr<Word> bitor |a, b| a | b.0;
    BitXor<Word> bitxor |a, b| a ^ b.0;
    Shl<usize> shl |a, count| a << count;
    Shr<usize> shr |a, count| a >> count;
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
    type Floats = f32;

    fn splat(self, value: u32) -> Self {
        Self(value)
    }

    fn to_floats(self) -> f32 {
        self.0 as i32 as f32
    }

    fn as_floats(self) -> f32 {
        f32::from_bits(self.0)
    }

    fn halves(self) -> [f32; 2] {
        [self.0 as u16, (self.0 >> 16) as u16].map(|bits| f16::from_bits(bits).to_f32())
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

    fn look_up(self, table: [u8; 16]) -> Self {
        Self::from_bytes(|i| table[usize::from(self.byte(i))])
    }

    fn spread(self, index: usize) -> Self {
        Self::from_bytes(|_| self.byte(index))
    }

    fn to_pairs(self, factor: i16) -> [Self; 2] {
        let half = |index| u32::from((self.signed_byte(index) * i32::from(factor)) as u16);
        [Self(half(0) | half(2) << 16), Self(half(1) | half(3) << 16)]
    }

    fn add_pair_products(self, a: Self, b: Self) -> Self {
        self + Self((a.signed_half(0) * b.signed_half(0) + a.signed_half(1) * b.signed_half(1)) as u32)
    }

    #[inline(never)] // Inlined into every unrolled kernel, this would dominate the crate's build time.
    fn dot(self, codes: Self, inputs: Self, _: bool) -> Self {
        self + Self((0..4).map(|i| codes.signed_byte(i) * inputs.signed_byte(i)).sum::<i32>() as u32)
    }

    fn to_scale(self, index: usize, _: bool) -> Self {
        Self(self.signed_byte(index) as u32)
    }

    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        self + Self(sum.0.wrapping_mul(scale.0))
    }
}

impl Floats for f32 {
    type Ints = Word;

    fn as_ints(self) -> Word {
        Word(self.to_bits())
    }

    fn store(self, out: &mut [f32]) {
        out[0] = self;
    }

    fn store_f16(self, out: &mut [u8]) {
        out[..2].copy_from_slice(&f16::from_f32(self).to_le_bytes());
    }

    fn mul_add(self, factor: f32, addend: f32) -> f32 {
        self * factor + addend
    }

    fn max(self, other: f32) -> f32 {
        f32::max(self, other)
    }

    fn if_less(self, limit: f32, then: f32, otherwise: f32) -> f32 {
        if self < limit { then } else { otherwise }
    }

    fn sum_lanes(self) -> f32 {
        self
    }

    fn max_lane(self) -> f32 {
        self
    }
}
