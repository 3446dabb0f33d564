//! NEON with the dot-product extension: Apple Silicon, Graviton 2 and most phones since 2018. With `I8MM`, also the
//! eight-bit matrix instructions: Apple since M2, and Graviton 3.
#![cfg(target_arch = "aarch64")]
#![allow(unsafe_code)]

use std::arch::aarch64::*;
use std::arch::{asm, is_aarch64_feature_detected};
use std::ops::{Shl, Shr};

use packwise_simd::isa::{Dot, F8_OVER_F16, Floats, Ints, Isa, LANE_STARTS, StridedRows, Tiles};
use packwise_simd::{block_kernels, float_kernels, operators, packed_kernels};

block_kernels!(Neon<false>, [target_feature(enable = "dotprod")]);
float_kernels!(Neon<false>, [target_feature(enable = "dotprod")]);
packed_kernels!(Neon<false>, [target_feature(enable = "dotprod")]);

mod i8mm {
    use super::*;

    // The matrix instruction takes two tokens' interleaved inputs, which pays only in the GEMM.
    packed_kernels!(Neon<true>, [target_feature(enable = "dotprod,i8mm")], [gemm]);
}

#[derive(Clone, Copy, Debug)]
pub struct Neon<const I8MM: bool>(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct I32x4<const I8MM: bool>(uint32x4_t);

#[derive(Clone, Copy)]
pub struct F32x4<const I8MM: bool>(float32x4_t);

/// Runs instructions that touch no memory.
macro_rules! neon {
    ($($code:tt)*) => {
        // SAFETY: the `Isa` token or vector in use exists only where these extensions were detected.
        unsafe { $($code)* }
    };
}

/// Adds to each lane the products of its bytes in `a` with those of lane `LANE` of `b`. The intrinsic is not stable.
#[target_feature(enable = "dotprod")]
#[inline]
fn sdot<const LANE: usize>(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    neon!(
        asm!("sdot {:v}.4s, {:v}.16b, {:v}.4b[{}]", inout(vreg) sum, in(vreg) a, in(vreg) b, const LANE, options(pure, nomem, nostack))
    );
    sum
}

/// Adds to a 2 by 2 matrix the products of the two rows of eight bytes in `a` with the two in `b`.
#[target_feature(enable = "i8mm")]
#[inline]
fn smmla(mut sum: uint32x4_t, a: uint32x4_t, b: uint32x4_t) -> uint32x4_t {
    neon!(
        asm!("smmla {:v}.4s, {:v}.16b, {:v}.16b", inout(vreg) sum, in(vreg) a, in(vreg) b, options(pure, nomem, nostack))
    );
    sum
}

#[inline(always)]
fn widen_halves<const I8MM: bool>(halves: uint16x4_t) -> F32x4<I8MM> {
    let floats;
    neon!(asm!("fcvtl {:v}.4s, {:v}.4h", lateout(vreg) floats, in(vreg) halves, options(pure, nomem, nostack)));
    F32x4(floats)
}

#[inline(always)]
fn load_16(bytes: &[u8]) -> uint32x4_t {
    bytemuck::pod_read_unaligned(&bytes[..16])
}

impl<const I8MM: bool> Isa for Neon<I8MM> {
    const LANES: usize = 4;
    const DOT: Dot = if I8MM { Dot::Matrix } else { Dot::Signed };
    const TILES: Tiles =
        Tiles { gemm_tokens: 6, sums_in_registers: true, float_gemm_vectors: 4, float_gemv_rows: 4, attention_rows: 6 };

    type Ints = I32x4<I8MM>;
    type Floats = F32x4<I8MM>;

    fn detect() -> Option<Self> {
        (is_aarch64_feature_detected!("dotprod") && (!I8MM || is_aarch64_feature_detected!("i8mm"))).then_some(Self(()))
    }

    #[inline(always)]
    fn inline_late<R>(self, piece: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "dotprod")]
        #[inline]
        fn inlined_piece<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        #[target_feature(enable = "dotprod,i8mm")]
        #[inline]
        fn inlined_piece_i8mm<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        neon!(if const { I8MM } { inlined_piece_i8mm(piece) } else { inlined_piece(piece) })
    }

    #[inline(always)]
    fn ints(self, value: u32) -> I32x4<I8MM> {
        I32x4(neon!(vdupq_n_u32(value)))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> F32x4<I8MM> {
        I32x4::<I8MM>(load_16(bytes)).as_floats()
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F32x4<I8MM> {
        widen_halves(bytemuck::pod_read_unaligned(&bytes[..8]))
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> F32x4<I8MM> {
        I32x4::<I8MM>(neon!(vshll_n_u16::<16>(bytemuck::pod_read_unaligned(&bytes[..8])))).as_floats()
    }

    #[inline(always)]
    fn load_f8(self, bytes: &[u8]) -> F32x4<I8MM> {
        neon! {
            let bytes = vreinterpret_s8_u32(vdup_n_u32(bytemuck::pod_read_unaligned(&bytes[..4])));
            // The sign lands in the two top bits, and the exclusive or leaves only NaN's carry in the second.
            let shifted = vreinterpret_u16_s16(vget_low_s16(vshll_n_s8::<7>(bytes)));
            let second = vand_u16(vadd_u16(shifted, vdup_n_u16(0x80)), vdup_n_u16(0x4000));
            widen_halves(veor_u16(shifted, second)) * self.floats(F8_OVER_F16)
        }
    }

    #[inline(always)]
    fn load_transposed(self, rows: StridedRows, offset: usize) -> [I32x4<I8MM>; 4] {
        let rows = rows.columns(offset, 16);
        neon! {
            let ac = vzipq_u32(load_16(rows.row(0)), load_16(rows.row(2)));
            let bd = vzipq_u32(load_16(rows.row(1)), load_16(rows.row(3)));
            let (low, high) = (vzipq_u32(ac.0, bd.0), vzipq_u32(ac.1, bd.1));
            [I32x4(low.0), I32x4(low.1), I32x4(high.0), I32x4(high.1)]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        neon!(asm!("prfm pldl1keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)))
    }
}

operators!(I32x4<I8MM>: Add add vaddq_u32, BitAnd bitand vandq_u32, BitOr bitor vorrq_u32, BitXor bitxor veorq_u32);
operators!(F32x4<I8MM>: Add add vaddq_f32, Sub sub vsubq_f32, Mul mul vmulq_f32, Div div vdivq_f32);

impl<const I8MM: bool> Shl<usize> for I32x4<I8MM> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(neon!(vshlq_u32(self.0, vdupq_n_s32(count as i32))))
    }
}

impl<const I8MM: bool> Shr<usize> for I32x4<I8MM> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(neon!(vshlq_u32(self.0, vdupq_n_s32(-(count as i32)))))
    }
}

impl<const I8MM: bool> I32x4<I8MM> {
    /// The same bits as another vector type.
    #[inline(always)]
    fn view<T: bytemuck::Pod>(self) -> T {
        bytemuck::cast(self.0)
    }

    #[inline(always)]
    fn of(vector: impl bytemuck::Pod) -> Self {
        Self(bytemuck::cast(vector))
    }
}

// SAFETY: the type is a transparent wrapper of four lanes.
unsafe impl<const I8MM: bool> Ints for I32x4<I8MM> {
    type Floats = F32x4<I8MM>;

    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        Neon::<I8MM>(()).ints(value)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x4<I8MM> {
        F32x4(neon!(vcvtq_f32_s32(self.view())))
    }

    #[inline(always)]
    fn as_floats(self) -> F32x4<I8MM> {
        F32x4(self.view())
    }

    #[inline(always)]
    fn unpack_f16(self) -> [F32x4<I8MM>; 2] {
        neon!([widen_halves(vmovn_u32(self.0)), widen_halves(vshrn_n_u32::<16>(self.0))])
    }

    #[inline(always)]
    fn add_bytes(self, other: Self) -> Self {
        Self::of(neon!(vaddq_u8(self.view(), other.view())))
    }

    #[inline(always)]
    fn equal_bytes(self, other: Self) -> Self {
        Self::of(neon!(vceqq_u8(self.view(), other.view())))
    }

    #[inline(always)]
    fn less_bytes(self, other: Self) -> Self {
        Self::of(neon!(vcltq_s8(self.view(), other.view())))
    }

    #[inline(always)]
    fn lookup_16(self, table: [u8; 16]) -> Self {
        Self::of(neon!(vqtbl1q_u8(bytemuck::cast(table), self.view())))
    }

    #[inline(always)]
    fn broadcast_byte(self, index: usize) -> Self {
        let starts = Self::of(LANE_STARTS);
        (starts + self.splat(index as u32 * 0x0101_0101)).lookup_16(self.view())
    }

    #[inline(always)]
    fn to_i16_pairs(self, factor: i16) -> [Self; 2] {
        neon! {
            let (even, odd) = (vshrq_n_s16::<8>(vshlq_n_s16::<8>(self.view())), vshrq_n_s16::<8>(self.view()));
            [Self::of(vmulq_n_s16(even, factor)), Self::of(vmulq_n_s16(odd, factor))]
        }
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        neon! {
            let low = vmull_s16(vget_low_s16(a.view()), vget_low_s16(b.view()));
            self + Self::of(vpaddq_s32(low, vmull_high_s16(a.view(), b.view())))
        }
    }

    #[inline(always)]
    fn dot(self, codes: Self, inputs: &[u32], word: usize, _: bool) -> Self {
        let inputs = load_16(bytemuck::cast_slice(inputs));
        Self(neon!(match word {
            0 => sdot::<0>(self.0, codes.0, inputs),
            1 => sdot::<1>(self.0, codes.0, inputs),
            2 => sdot::<2>(self.0, codes.0, inputs),
            _ => sdot::<3>(self.0, codes.0, inputs),
        }))
    }

    /// Eight codes of rows 0 and 1, then of rows 2 and 3.
    #[inline(always)]
    fn interleave([first, second]: [Self; 2]) -> [Self; 2] {
        neon!([Self(vzip1q_u32(first.0, second.0)), Self(vzip2q_u32(first.0, second.0))])
    }

    /// Both tokens' lanes 0 and 1, then their lanes 2 and 3.
    #[inline(always)]
    fn interleave_tokens([first, second]: [Self; 2]) -> [Self; 2] {
        neon!([Self::of(vzip1q_u64(first.view(), second.view())), Self::of(vzip2q_u64(first.view(), second.view()))])
    }

    #[inline(always)]
    fn dot_two([low, high]: [Self; 2], codes: [Self; 4], inputs: [&[u32; 4]; 2]) -> [Self; 2] {
        assert!(I8MM);
        let [first, second] = Self::interleave_tokens([Self::of(*inputs[0]), Self::of(*inputs[1])]);
        neon!([
            Self(smmla(smmla(low.0, first.0, codes[0].0), second.0, codes[2].0)),
            Self(smmla(smmla(high.0, first.0, codes[1].0), second.0, codes[3].0)),
        ])
    }

    #[inline(always)]
    fn deinterleave_tokens(mixed: [Self; 2]) -> [Self; 2] {
        // Interleaving transposes a 2 by 2 matrix of pairs, so it is its own inverse.
        Self::interleave_tokens(mixed)
    }

    #[inline(always)]
    fn to_scale(self, index: usize, _: bool) -> Self {
        Self::of(neon!(vshrq_n_s32::<24>((self << (24 - 8 * index)).view())))
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        Self(neon!(vmlaq_u32(self.0, sum.0, scale.0)))
    }
}

impl<const I8MM: bool> Floats for F32x4<I8MM> {
    type Ints = I32x4<I8MM>;

    #[inline(always)]
    fn as_ints(self) -> I32x4<I8MM> {
        I32x4::of(self.0)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..4].copy_from_slice(&bytemuck::cast::<_, [f32; 4]>(self.0));
    }

    #[inline(always)]
    fn store_f16(self, out: &mut [u8]) {
        let halves: uint16x4_t;
        neon!(asm!("fcvtn {:v}.4h, {:v}.4s", lateout(vreg) halves, in(vreg) self.0, options(pure, nomem, nostack)));
        out[..8].copy_from_slice(bytemuck::bytes_of(&halves));
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(neon!(vfmaq_f32(addend.0, self.0, factor.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(neon!(vmaxq_f32(self.0, other.0)))
    }

    #[inline(always)]
    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(neon!(vbslq_f32(vcltq_f32(self.0, limit.0), then.0, otherwise.0)))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        neon!(vmaxvq_f32(self.0))
    }
}
