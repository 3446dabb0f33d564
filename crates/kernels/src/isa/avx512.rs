//! AVX-512 with VNNI: Xeon since 2019, and AMD since Zen 4.

use std::arch::x86_64::*;
use std::ops::{Shl, Shr};

use super::avx2::{Avx2, F32x8, load_16};
#[cfg(feature = "emulated-isa")]
use super::emulated::{
    _mm512_abs_epi8, _mm512_add_epi8, _mm512_add_epi32, _mm512_add_ps, _mm512_and_si512, _mm512_cmp_ps_mask,
    _mm512_cmpeq_epi8_mask, _mm512_cmplt_epi8_mask, _mm512_cvtepi32_epi16, _mm512_cvtepi32_ps, _mm512_cvtepu16_epi32,
    _mm512_cvtph_ps, _mm512_cvtps_ph, _mm512_div_ps, _mm512_dpbusd_epi32, _mm512_fmadd_ps, _mm512_madd_epi16,
    _mm512_mask_blend_ps, _mm512_mask_sub_epi8, _mm512_max_ps, _mm512_movepi8_mask, _mm512_movm_epi8, _mm512_mul_ps,
    _mm512_mullo_epi16, _mm512_mullo_epi32, _mm512_or_si512, _mm512_shuffle_epi8, _mm512_sllv_epi32, _mm512_srav_epi16,
    _mm512_srav_epi32, _mm512_srlv_epi32, _mm512_sub_ps, _mm512_unpackhi_epi32, _mm512_unpackhi_epi64,
    _mm512_unpacklo_epi32, _mm512_unpacklo_epi64, _mm512_xor_si512,
};
use super::{Floats, Ints, Isa, Rows, operators};

#[derive(Clone, Copy, Debug)]
pub(crate) struct Avx512(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(crate) struct I32x16(__m512i);

#[derive(Clone, Copy)]
pub(crate) struct F32x16(__m512);

/// Runs intrinsics that touch no memory.
macro_rules! avx512 {
    ($($code:tt)*) => {
        // SAFETY: the token or vector at hand exists only where these extensions were detected.
        unsafe { $($code)* }
    };
}

impl Avx512 {
    /// Sixteen bytes of each fourth row, from `first` on.
    #[inline(always)]
    fn every_fourth(self, rows: Rows, first: usize) -> I32x16 {
        self.piece(
            #[inline(always)]
            move || I32x16::of(crate::formats::four!(|quarter| load_16(rows.row(4 * quarter + first)))),
        )
    }
}

impl Isa for Avx512 {
    const LANES: usize = 16;
    const DOT_LIMIT: usize = i32::MAX as usize;

    type Ints = I32x16;
    type Floats = F32x16;

    fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512bw") && is_x86_feature_detected!("avx512vnni");
        Avx2::<false>::detect().filter(|_| found || cfg!(feature = "emulated-isa")).map(|_| Self(()))
    }

    #[inline(always)]
    fn enter<R>(self, kernel: impl FnOnce() -> R) -> R {
        #[cfg_attr(not(feature = "emulated-isa"), target_feature(enable = "avx512bw,avx512vnni"))]
        #[target_feature(enable = "avx2,fma,f16c")]
        #[inline(never)]
        fn with_features<R>(kernel: impl FnOnce() -> R) -> R {
            kernel()
        }
        avx512!(with_features(kernel))
    }

    #[inline(always)]
    fn piece<R>(self, piece: impl FnOnce() -> R) -> R {
        #[cfg_attr(not(feature = "emulated-isa"), target_feature(enable = "avx512bw,avx512vnni"))]
        #[target_feature(enable = "avx2,fma,f16c")]
        #[cfg_attr(feature = "emulated-isa", inline(never))]
        #[cfg_attr(not(feature = "emulated-isa"), inline)]
        fn with_features<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        avx512!(with_features(piece))
    }

    #[inline(always)]
    fn ints(self, value: u32) -> I32x16 {
        I32x16::of([value; 16])
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> F32x16 {
        F32x16(bytemuck::pod_read_unaligned(&bytes[..64]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F32x16 {
        F32x16(avx512!(_mm512_cvtph_ps(bytemuck::pod_read_unaligned(&bytes[..32]))))
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> F32x16 {
        (I32x16(avx512!(_mm512_cvtepu16_epi32(bytemuck::pod_read_unaligned(&bytes[..32])))) << 16).as_floats()
    }

    #[inline(always)]
    fn load_across(self, rows: Rows, offset: usize) -> [I32x16; 4] {
        use crate::formats::four;
        let rows = rows.columns(offset, 16);
        let [a, b, c, d] = four!(|row| self.every_fourth(rows, row).0);
        avx512! {
            let (ab_low, ab_high) = (_mm512_unpacklo_epi32(a, b), _mm512_unpackhi_epi32(a, b));
            let (cd_low, cd_high) = (_mm512_unpacklo_epi32(c, d), _mm512_unpackhi_epi32(c, d));
            [
                I32x16(_mm512_unpacklo_epi64(ab_low, cd_low)),
                I32x16(_mm512_unpackhi_epi64(ab_low, cd_low)),
                I32x16(_mm512_unpacklo_epi64(ab_high, cd_high)),
                I32x16(_mm512_unpackhi_epi64(ab_high, cd_high)),
            ]
        }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx512!(_mm_prefetch::<_MM_HINT_T0>(address.cast()))
    }
}

operators!(I32x16: Add add _mm512_add_epi32, BitAnd bitand _mm512_and_si512, BitOr bitor _mm512_or_si512);
operators!(I32x16: BitXor bitxor _mm512_xor_si512);
operators!(F32x16: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl Shl<usize> for I32x16 {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(avx512!(_mm512_sllv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl Shr<usize> for I32x16 {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(avx512!(_mm512_srlv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl I32x16 {
    #[inline(always)]
    fn of(bits: impl bytemuck::Pod) -> Self {
        Self(bytemuck::cast(bits))
    }
}

// SAFETY: the type is a transparent wrapper of sixteen lanes.
unsafe impl Ints for I32x16 {
    type Floats = F32x16;

    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        Avx512(()).ints(value)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x16 {
        F32x16(avx512!(_mm512_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn as_floats(self) -> F32x16 {
        F32x16(bytemuck::cast(self.0))
    }

    #[inline(always)]
    fn halves(self) -> [F32x16; 2] {
        avx512! {
            let (low, high) = (_mm512_cvtepi32_epi16(self.0), _mm512_cvtepi32_epi16((self >> 16).0));
            [F32x16(_mm512_cvtph_ps(low)), F32x16(_mm512_cvtph_ps(high))]
        }
    }

    #[inline(always)]
    fn add_bytes(self, other: Self) -> Self {
        Self(avx512!(_mm512_add_epi8(self.0, other.0)))
    }

    #[inline(always)]
    fn equal_bytes(self, other: Self) -> Self {
        Self(avx512!(_mm512_movm_epi8(_mm512_cmpeq_epi8_mask(self.0, other.0))))
    }

    #[inline(always)]
    fn less_bytes(self, other: Self) -> Self {
        Self(avx512!(_mm512_movm_epi8(_mm512_cmplt_epi8_mask(self.0, other.0))))
    }

    #[inline(always)]
    fn look_up(self, table: [u8; 16]) -> Self {
        Self(avx512!(_mm512_shuffle_epi8(Self::of([table; 4]).0, self.0)))
    }

    #[inline(always)]
    fn spread(self, index: usize) -> Self {
        let pattern = Self::of([super::LANE_STARTS; 4]) + self.splat(index as u32 * 0x0101_0101);
        Self(avx512!(_mm512_shuffle_epi8(self.0, pattern.0)))
    }

    #[inline(always)]
    fn to_pairs(self, factor: i16) -> [Self; 2] {
        let (factor, eight) = (Self::of([factor; 32]).0, self.splat(0x0008_0008).0);
        avx512! {
            let (even, odd) = (_mm512_srav_epi16((self << 8).0, eight), _mm512_srav_epi16(self.0, eight));
            [Self(_mm512_mullo_epi16(even, factor)), Self(_mm512_mullo_epi16(odd, factor))]
        }
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        self + Self(avx512!(_mm512_madd_epi16(a.0, b.0)))
    }

    #[inline(always)]
    fn dot(self, codes: Self, inputs: Self, signed: bool) -> Self {
        if !signed {
            return Self(avx512!(_mm512_dpbusd_epi32(self.0, codes.0, inputs.0)));
        }
        // The instruction takes one unsigned operand, so a signed code lends its sign to the input.
        avx512! {
            let inputs = _mm512_mask_sub_epi8(inputs.0, _mm512_movepi8_mask(codes.0), self.splat(0).0, inputs.0);
            Self(_mm512_dpbusd_epi32(self.0, _mm512_abs_epi8(codes.0), inputs))
        }
    }

    #[inline(always)]
    fn to_scale(self, index: usize, _: bool) -> Self {
        Self(avx512!(_mm512_srav_epi32((self << (24 - 8 * index)).0, self.splat(24).0)))
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        self + Self(avx512!(_mm512_mullo_epi32(sum.0, scale.0)))
    }
}

impl F32x16 {
    #[inline(always)]
    fn split(self) -> [F32x8<false>; 2] {
        let [low, high] = bytemuck::cast(self.0);
        [F32x8(low), F32x8(high)]
    }
}

impl Floats for F32x16 {
    type Ints = I32x16;

    #[inline(always)]
    fn as_ints(self) -> I32x16 {
        I32x16::of(self.0)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..16].copy_from_slice(&bytemuck::cast::<_, [f32; 16]>(self.0));
    }

    #[inline(always)]
    fn store_f16(self, out: &mut [u8]) {
        let halves = avx512!(_mm512_cvtps_ph::<{ _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC }>(self.0));
        out[..32].copy_from_slice(bytemuck::bytes_of(&halves));
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(avx512!(_mm512_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(avx512!(_mm512_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(avx512!(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0), otherwise.0, then.0)))
    }

    #[inline(always)]
    fn sum_lanes(self) -> f32 {
        let [low, high] = self.split();
        (low + high).sum_lanes()
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        let [low, high] = self.split();
        low.max(high).max_lane()
    }
}
