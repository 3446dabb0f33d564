//! AVX-512 with VNNI: Xeon since Cascade Lake. With `VBMI`, also byte permutations, which look up the IQ1 to IQ3
//! codebooks in registers: Intel since Ice Lake, and AMD since Zen 4.
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code)]

#[cfg(feature = "emulated")]
mod emulated;

use std::arch::x86_64::*;
use std::ops::{Shl, Shr};

#[cfg(feature = "emulated")]
use emulated::{
    _mm512_add_epi8, _mm512_add_epi32, _mm512_add_ps, _mm512_and_si512, _mm512_cmp_ps_mask, _mm512_cmpeq_epi8_mask,
    _mm512_cmplt_epi8_mask, _mm512_cvtepi32_ps, _mm512_cvtepu16_epi32, _mm512_cvtph_ps, _mm512_cvtps_ph, _mm512_div_ps,
    _mm512_dpbusd_epi32, _mm512_fmadd_ps, _mm512_mask_blend_epi8, _mm512_mask_blend_ps, _mm512_max_ps,
    _mm512_movm_epi8, _mm512_mul_ps, _mm512_mullo_epi16, _mm512_mullo_epi32, _mm512_multishift_epi64_epi8,
    _mm512_or_si512, _mm512_permutexvar_epi8, _mm512_permutexvar_epi16, _mm512_reduce_max_ps, _mm512_shuffle_epi8,
    _mm512_sllv_epi32, _mm512_srav_epi16, _mm512_srav_epi32, _mm512_srlv_epi32, _mm512_sub_ps,
    _mm512_ternarylogic_epi32, _mm512_test_epi8_mask, _mm512_unpackhi_epi32, _mm512_unpackhi_epi64,
    _mm512_unpacklo_epi32, _mm512_unpacklo_epi64, _mm512_xor_si512, dot_halves,
};
use packwise_simd::isa::{Dot, F8_OVER_F16, Floats, Ints, Isa, LANE_STARTS, StridedRows, Tiles};
use packwise_simd::{float_kernels, four, operators, packed_kernels};

float_kernels!(
    Avx512<false>,
    [
        target_feature(enable = "avx2,fma,f16c"),
        cfg_attr(not(feature = "emulated"), target_feature(enable = "avx512bw,avx512vnni"))
    ]
);
packed_kernels!(
    Avx512<false>,
    [
        target_feature(enable = "avx2,fma,f16c"),
        cfg_attr(not(feature = "emulated"), target_feature(enable = "avx512bw,avx512vnni"))
    ]
);

mod vbmi {
    use super::*;

    packed_kernels!(
        Avx512<true>,
        [target_feature(enable = "avx2,fma,f16c"), cfg_attr(not(feature = "emulated"), target_feature(enable = "avx512bw,avx512vnni,avx512vbmi"))],
        [gemv small_batch gemm],
        [IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_S IQ3_XXS IQ3_S]
    );
}

#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VBMI: bool>(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct I32x16<const VBMI: bool>(__m512i);

#[derive(Clone, Copy)]
pub struct F32x16<const VBMI: bool>(__m512);

/// Runs intrinsics that touch no memory.
macro_rules! avx512 {
    ($($code:tt)*) => {
        // SAFETY: the `Isa` token or vector in use exists only where these extensions were detected.
        unsafe { $($code)* }
    };
}

/// `vpdpwssd`. The compiler would split its intrinsic into two instructions.
#[cfg(not(feature = "emulated"))]
#[target_feature(enable = "avx512bw,avx512vnni")]
#[inline]
fn dot_halves(mut sum: __m512i, a: __m512i, b: __m512i) -> __m512i {
    // SAFETY: the instruction is enabled, and touches no memory.
    unsafe {
        std::arch::asm!("vpdpwssd {}, {}, {}", inout(zmm_reg) sum, in(zmm_reg) a, in(zmm_reg) b, options(pure, nomem, nostack, preserves_flags));
    }
    sum
}

/// The same value, with its origin hidden from the optimizer.
#[inline(always)]
fn opaque(mut value: usize) -> usize {
    // SAFETY: the assembly is empty.
    unsafe { std::arch::asm!("/* {0} */", inout(reg) value, options(pure, nomem, nostack, preserves_flags)) };
    value
}

impl<const VBMI: bool> Isa for Avx512<VBMI> {
    const LANES: usize = 16;
    const DOT: Dot = Dot::Vnni;
    const TILES: Tiles =
        Tiles { gemm_tokens: 6, sums_in_registers: true, float_gemm_vectors: 4, float_gemv_rows: 8, attention_rows: 8 };
    const PERMUTES_BYTES: bool = VBMI;

    type Ints = I32x16<VBMI>;
    type Floats = F32x16<VBMI>;

    fn detect() -> Option<Self> {
        let has_avx2 =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        let has_avx512 = is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512vnni")
            && (!VBMI || is_x86_feature_detected!("avx512vbmi"));
        (has_avx2 && (has_avx512 || cfg!(feature = "emulated"))).then_some(Self(()))
    }

    #[inline(always)]
    fn inline_late<R>(self, piece: impl FnOnce() -> R) -> R {
        #[cfg_attr(not(feature = "emulated"), target_feature(enable = "avx512bw,avx512vnni"))]
        #[target_feature(enable = "avx2,fma,f16c")]
        #[cfg_attr(feature = "emulated", inline(never))]
        #[cfg_attr(not(feature = "emulated"), inline)]
        fn inlined_piece<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        avx512!(inlined_piece(piece))
    }

    #[inline(always)]
    fn ints(self, value: u32) -> I32x16<VBMI> {
        I32x16::of([value; 16])
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> F32x16<VBMI> {
        F32x16(bytemuck::pod_read_unaligned(&bytes[..64]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F32x16<VBMI> {
        F32x16(avx512!(_mm512_cvtph_ps(bytemuck::pod_read_unaligned(&bytes[..32]))))
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> F32x16<VBMI> {
        (I32x16::<VBMI>(avx512!(_mm512_cvtepu16_epi32(bytemuck::pod_read_unaligned(&bytes[..32])))) << 16).as_floats()
    }

    #[inline(always)]
    fn load_f8(self, bytes: &[u8]) -> F32x16<VBMI> {
        avx512! {
            // The sign lands in the two top bits, and the exclusive or leaves only NaN's carry in the second.
            let shifted = _mm256_slli_epi16::<7>(_mm256_cvtepi8_epi16(bytemuck::pod_read_unaligned(&bytes[..16])));
            let second = _mm256_and_si256(_mm256_add_epi16(shifted, _mm256_set1_epi16(0x80)), _mm256_set1_epi16(0x4000));
            F32x16(_mm512_cvtph_ps(_mm256_xor_si256(shifted, second))) * self.floats(F8_OVER_F16)
        }
    }

    #[inline(always)]
    fn load_transposed(self, rows: StridedRows, offset: usize) -> [I32x16<VBMI>; 4] {
        // Four pointers and two strides reach all sixteen rows. Otherwise the optimizer keeps a pointer for
        // each row, and runs out of registers.
        let (stride, _) = (rows.stride(), rows.columns(offset, 16).row(15));
        let starts = four!(|quarter| rows.row(4 * quarter).as_ptr());
        let starts =
            four!(|quarter| std::ptr::with_exposed_provenance::<u8>(opaque(starts[quarter].expose_provenance())));
        let distances = [0, stride, 2 * stride, opaque(3 * stride)];
        let [a, b, c, d] = four!(|row| self.inline_late(
            #[inline(always)]
            move || I32x16::<VBMI>::of(four!(|quarter| {
                // SAFETY: these are 16 bytes of row `4 * quarter + row`, and the last row was checked to have them.
                unsafe {
                    starts[quarter].wrapping_add(distances[row]).wrapping_add(offset).cast::<__m128i>().read_unaligned()
                }
            }))
            .0
        ));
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

operators!(I32x16<VBMI>: Add add _mm512_add_epi32, BitAnd bitand _mm512_and_si512, BitOr bitor _mm512_or_si512);
operators!(I32x16<VBMI>: BitXor bitxor _mm512_xor_si512);
operators!(F32x16<VBMI>: Add add _mm512_add_ps, Sub sub _mm512_sub_ps, Mul mul _mm512_mul_ps, Div div _mm512_div_ps);

impl<const VBMI: bool> Shl<usize> for I32x16<VBMI> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(avx512!(_mm512_sllv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl<const VBMI: bool> Shr<usize> for I32x16<VBMI> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(avx512!(_mm512_srlv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl<const VBMI: bool> I32x16<VBMI> {
    #[inline(always)]
    fn of(bits: impl bytemuck::Pod) -> Self {
        Self(bytemuck::cast(bits))
    }
}

// SAFETY: the type is a transparent wrapper of sixteen lanes.
unsafe impl<const VBMI: bool> Ints for I32x16<VBMI> {
    type Floats = F32x16<VBMI>;

    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        Avx512::<VBMI>(()).ints(value)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x16<VBMI> {
        F32x16(avx512!(_mm512_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn as_floats(self) -> F32x16<VBMI> {
        F32x16(bytemuck::cast(self.0))
    }

    #[inline(always)]
    fn unpack_f16(self) -> [F32x16<VBMI>; 2] {
        const EVEN_THEN_ODD: [u16; 32] = [
            0, 2, 4, 6, 8, 10, 12, 14, 16, 18, 20, 22, 24, 26, 28, 30, 1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25,
            27, 29, 31,
        ];
        avx512! {
            let [low, high] = bytemuck::cast(_mm512_permutexvar_epi16(Self::of(EVEN_THEN_ODD).0, self.0));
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
    fn lookup_16(self, table: [u8; 16]) -> Self {
        Self(avx512!(_mm512_shuffle_epi8(Self::of([table; 4]).0, self.0)))
    }

    #[inline(always)]
    fn broadcast_byte(self, index: usize) -> Self {
        let pattern = Self::of([LANE_STARTS; 4]) + self.splat(index as u32 * 0x0101_0101);
        Self(avx512!(_mm512_shuffle_epi8(self.0, pattern.0)))
    }

    #[inline(always)]
    fn to_i16_pairs(self, factor: i16) -> [Self; 2] {
        let (factor, eight) = (Self::of([factor; 32]).0, self.splat(0x0008_0008).0);
        avx512! {
            let (even, odd) = (_mm512_srav_epi16((self << 8).0, eight), _mm512_srav_epi16(self.0, eight));
            [Self(_mm512_mullo_epi16(even, factor)), Self(_mm512_mullo_epi16(odd, factor))]
        }
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        Self(avx512!(dot_halves(self.0, a.0, b.0)))
    }

    #[inline(always)]
    fn dot(self, codes: Self, inputs: &[u32], word: usize, _: bool) -> Self {
        Self(avx512!(_mm512_dpbusd_epi32(self.0, codes.0, self.splat(inputs[word]).0)))
    }

    #[inline(always)]
    fn to_scale(self, index: usize, signed: bool) -> Self {
        if signed {
            Self(avx512!(_mm512_srav_epi32((self << (24 - 8 * index)).0, self.splat(24).0)))
        } else {
            (self >> (8 * index)).mask(0xFF)
        }
    }

    #[inline(always)]
    fn bit_fields(self, starts: [i8; 4]) -> Self {
        assert!(VBMI);
        // The instruction counts the bits of two lanes together, modulo 64.
        let in_pair = [starts, four!(|byte| starts[byte] + 32)];
        Self(avx512!(_mm512_multishift_epi64_epi8(Self::of([in_pair; 8]).0, self.0)))
    }

    #[inline(always)]
    fn lookup_64(self, table: &[u8; 64]) -> Self {
        assert!(VBMI);
        Self(avx512!(_mm512_permutexvar_epi8(self.0, Self::of(*table).0)))
    }

    #[inline(always)]
    fn blend(self, mask: u32, other: Self) -> Self {
        const FIRST_PICKS_SECOND_OR_THIRD: i32 = 0xCA;
        Self(avx512!(_mm512_ternarylogic_epi32::<FIRST_PICKS_SECOND_OR_THIRD>(self.splat(mask).0, self.0, other.0)))
    }

    #[inline(always)]
    fn select_by_bit(self, bit: usize, set: Self, clear: Self) -> Self {
        Self(avx512!(_mm512_mask_blend_epi8(
            _mm512_test_epi8_mask(self.0, self.splat(0x0101_0101 << bit).0),
            clear.0,
            set.0
        )))
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        self + Self(avx512!(_mm512_mullo_epi32(sum.0, scale.0)))
    }
}

impl<const VBMI: bool> Floats for F32x16<VBMI> {
    type Ints = I32x16<VBMI>;

    #[inline(always)]
    fn as_ints(self) -> I32x16<VBMI> {
        I32x16::of(self.0)
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..16].copy_from_slice(&bytemuck::cast::<_, [f32; 16]>(self.0));
    }

    #[cfg(not(feature = "emulated"))]
    #[inline(always)]
    fn store_shared(self, out: &[std::sync::atomic::AtomicU32]) {
        #[target_feature(enable = "avx512f")]
        #[inline]
        fn store(values: __m512, out: &[std::sync::atomic::AtomicU32]) {
            let out = out[..16].as_ptr();
            // SAFETY: the sixteen cells exist, and the instruction writes each as a relaxed atomic store would.
            unsafe {
                std::arch::asm!("vmovups [{}], {}", in(reg) out, in(zmm_reg) values, options(nostack, preserves_flags))
            }
        }
        avx512!(store(self.0, out))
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
    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(avx512!(_mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(self.0, limit.0), otherwise.0, then.0)))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        avx512!(_mm512_reduce_max_ps(self.0))
    }
}
