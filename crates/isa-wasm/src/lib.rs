//! WebAssembly's 128-bit vectors. A module that has them does not load on an engine without, so nothing is detected.
#![cfg(target_arch = "wasm32")]
#![allow(unsafe_code)]

use std::arch::wasm32::*;
use std::ops::{Shl, Shr};

use packwise_simd::isa::{Dot, Floats, Ints, Isa, LANE_STARTS, StridedRows, Tiles};
use packwise_simd::{block_kernels, float_kernels, four, operators, packed_kernels};

block_kernels!(Simd128, [target_feature(enable = "simd128")]);
float_kernels!(Simd128, [target_feature(enable = "simd128")]);
packed_kernels!(Simd128, [target_feature(enable = "simd128")]);

#[derive(Clone, Copy, Debug)]
pub struct Simd128;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct I32x4(v128);

#[derive(Clone, Copy)]
pub struct F32x4(v128);

#[inline(always)]
fn load_16(bytes: &[u8]) -> v128 {
    bytemuck::pod_read_unaligned(&bytes[..16])
}

/// Four 16-bit numbers, one in the low half of each lane.
#[inline(always)]
fn load_halves(bytes: &[u8]) -> I32x4 {
    I32x4(u32x4_extend_low_u16x8(u64x2_splat(bytemuck::pod_read_unaligned(&bytes[..8]))))
}

impl Isa for Simd128 {
    const LANES: usize = 4;
    const DOT: Dot = Dot::Signed;
    const TILES: Tiles = Tiles {
        gemm_tokens: 4,
        sums_in_registers: false,
        float_gemm_vectors: 2,
        float_gemv_rows: 4,
        attention_rows: 3,
    };

    type Ints = I32x4;
    type Floats = F32x4;

    fn detect() -> Option<Self> {
        Some(Self)
    }

    #[inline(always)]
    fn ints(self, value: u32) -> I32x4 {
        I32x4(u32x4_splat(value))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> F32x4 {
        F32x4(load_16(bytes))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F32x4 {
        load_halves(bytes).low_half()
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> F32x4 {
        (load_halves(bytes) << 16).as_floats()
    }

    #[inline(always)]
    fn load_f8(self, bytes: &[u8]) -> F32x4 {
        let bytes = u32x4_splat(bytemuck::pod_read_unaligned(&bytes[..4]));
        I32x4(u32x4_extend_low_u16x8(u16x8_extend_low_u8x16(bytes))).unpack_f8()[0]
    }

    #[inline(always)]
    fn load_transposed(self, rows: StridedRows, offset: usize) -> [I32x4; 4] {
        let rows = rows.columns(offset, 16);
        let [a, b, c, d] = four!(|row| load_16(rows.row(row)));
        let (ab_low, ab_high) = (i32x4_shuffle::<0, 4, 1, 5>(a, b), i32x4_shuffle::<2, 6, 3, 7>(a, b));
        let (cd_low, cd_high) = (i32x4_shuffle::<0, 4, 1, 5>(c, d), i32x4_shuffle::<2, 6, 3, 7>(c, d));
        [
            I32x4(i64x2_shuffle::<0, 2>(ab_low, cd_low)),
            I32x4(i64x2_shuffle::<1, 3>(ab_low, cd_low)),
            I32x4(i64x2_shuffle::<0, 2>(ab_high, cd_high)),
            I32x4(i64x2_shuffle::<1, 3>(ab_high, cd_high)),
        ]
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}
}

operators!(I32x4: Add add i32x4_add, BitAnd bitand v128_and, BitOr bitor v128_or, BitXor bitxor v128_xor);
operators!(F32x4: Add add f32x4_add, Sub sub f32x4_sub, Mul mul f32x4_mul, Div div f32x4_div);

impl Shl<usize> for I32x4 {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(u32x4_shl(self.0, count as u32))
    }
}

impl Shr<usize> for I32x4 {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(u32x4_shr(self.0, count as u32))
    }
}

impl I32x4 {
    /// Widens each lane's low half. Moved into place, a half's bits are a float 2^112 times too small.
    #[inline(always)]
    fn low_half(self) -> F32x4 {
        let size = (self.mask(0x7FFF) << 13).as_floats() * self.splat((127 + 112) << 23).as_floats();
        let not_finite = (size.as_ints() | self.splat(0x7F80_0000)).as_floats();
        (size.select_if_less(size.splat(65536.0), size, not_finite).as_ints() | self.mask(0x8000) << 16).as_floats()
    }

    /// The even bytes and the odd bytes, sign-extended to halves.
    #[inline(always)]
    fn widen_bytes(self) -> [Self; 2] {
        [Self(i16x8_shr(i16x8_shl(self.0, 8), 8)), Self(i16x8_shr(self.0, 8))]
    }
}

// SAFETY: the type is a transparent wrapper of four lanes.
unsafe impl Ints for I32x4 {
    type Floats = F32x4;

    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        Simd128.ints(value)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x4 {
        F32x4(f32x4_convert_i32x4(self.0))
    }

    #[inline(always)]
    fn as_floats(self) -> F32x4 {
        F32x4(self.0)
    }

    #[inline(always)]
    fn unpack_f16(self) -> [F32x4; 2] {
        [self.low_half(), (self >> 16).low_half()]
    }

    #[inline(always)]
    fn add_bytes(self, other: Self) -> Self {
        Self(i8x16_add(self.0, other.0))
    }

    #[inline(always)]
    fn equal_bytes(self, other: Self) -> Self {
        Self(i8x16_eq(self.0, other.0))
    }

    #[inline(always)]
    fn less_bytes(self, other: Self) -> Self {
        Self(i8x16_lt(self.0, other.0))
    }

    #[inline(always)]
    fn lookup_16(self, table: [u8; 16]) -> Self {
        Self(i8x16_swizzle(load_16(&table), self.0))
    }

    #[inline(always)]
    fn broadcast_byte(self, index: usize) -> Self {
        let pattern = Self(bytemuck::cast(LANE_STARTS)) + self.splat(index as u32 * 0x0101_0101);
        Self(i8x16_swizzle(self.0, pattern.0))
    }

    #[inline(always)]
    fn to_i16_pairs(self, factor: i16) -> [Self; 2] {
        let ([even, odd], factor) = (self.widen_bytes(), i16x8_splat(factor));
        [Self(i16x8_mul(even.0, factor)), Self(i16x8_mul(odd.0, factor))]
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        self + Self(i32x4_dot_i16x8(a.0, b.0))
    }

    #[inline(always)]
    fn dot(self, codes: Self, inputs: &[u32], word: usize, _: bool) -> Self {
        let (codes, inputs) = (codes.widen_bytes(), self.splat(inputs[word]).widen_bytes());
        self.add_pair_products(codes[0], inputs[0]).add_pair_products(codes[1], inputs[1])
    }

    #[inline(always)]
    fn to_scale(self, index: usize, _: bool) -> Self {
        Self(i32x4_shr((self << (24 - 8 * index)).0, 24))
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        self + Self(i32x4_mul(sum.0, scale.0))
    }
}

impl F32x4 {
    #[inline(always)]
    fn lanes(self) -> [f32; 4] {
        bytemuck::cast(self.0)
    }
}

impl Floats for F32x4 {
    type Ints = I32x4;

    #[inline(always)]
    fn as_ints(self) -> I32x4 {
        I32x4(self.0)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..4].copy_from_slice(&self.lanes());
    }

    #[inline(always)]
    fn store_f16(self, out: &mut [u8]) {
        out[..8].copy_from_slice(bytemuck::bytes_of(&self.lanes().map(half::f16::from_f32)));
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        self * factor + addend
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(f32x4_pmax(self.0, other.0))
    }

    #[inline(always)]
    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(v128_bitselect(then.0, otherwise.0, f32x4_lt(self.0, limit.0)))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        let [a, b, c, d] = self.lanes();
        f32::max(f32::max(a, b), f32::max(c, d))
    }
}
