//! AVX2 with FMA and F16C: x86-64 processors since 2013. With `VNNI`, also AVX-VNNI: Intel since Alder Lake.
#![cfg(target_arch = "x86_64")]
#![allow(unsafe_code)]

use std::arch::asm;
use std::arch::x86_64::*;
use std::ops::{Shl, Shr};
use std::sync::atomic::AtomicU32;

use packwise_simd::isa::{Dot, F8_OVER_F16, Floats, Ints, Isa, LANE_STARTS, StridedRows, Tiles};
use packwise_simd::{block_kernels, float_kernels, operators, packed_kernels};

block_kernels!(Avx2<false>, [target_feature(enable = "avx2,fma,f16c")]);
float_kernels!(Avx2<false>, [target_feature(enable = "avx2,fma,f16c")]);
// The build with emulated instructions leaves out what the ordinary build tests.
#[cfg(not(feature = "emulated"))]
packed_kernels!(Avx2<false>, [target_feature(enable = "avx2,fma,f16c")]);

mod vnni {
    use super::*;

    packed_kernels!(
        Avx2<true>,
        [
            target_feature(enable = "avx2,fma,f16c"),
            cfg_attr(not(feature = "emulated"), target_feature(enable = "avxvnni"))
        ]
    );

    /// `vpdpbusd`
    #[cfg(not(feature = "emulated"))]
    pub(super) use std::arch::x86_64::_mm256_dpbusd_avx_epi32 as dot_bytes;

    #[cfg(feature = "emulated")]
    #[inline(never)]
    pub(super) unsafe fn dot_bytes(sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
        let (sum, a, b): ([i32; 8], [u8; 32], [i8; 32]) = (bytemuck::cast(sum), bytemuck::cast(a), bytemuck::cast(b));
        let products = |lane: usize| (4 * lane..4 * lane + 4).map(|i| i32::from(a[i]) * i32::from(b[i])).sum();
        bytemuck::cast(std::array::from_fn::<_, 8, _>(|lane| sum[lane].wrapping_add(products(lane))))
    }

    /// `vpdpwssd`. The compiler would split its intrinsic into two instructions.
    #[target_feature(enable = "avx2")]
    #[inline]
    pub(super) unsafe fn dot_halves(mut sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
        if cfg!(feature = "emulated") {
            return _mm256_add_epi32(sum, _mm256_madd_epi16(a, b));
        }
        // SAFETY: the caller has detected AVX-VNNI.
        unsafe {
            asm!("{{vex}} vpdpwssd {}, {}, {}", inout(ymm_reg) sum, in(ymm_reg) a, in(ymm_reg) b, options(pure, nomem, nostack, preserves_flags));
        }
        sum
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Avx2<const VNNI: bool>(());

#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct I32x8<const VNNI: bool>(__m256i);

#[derive(Clone, Copy)]
pub struct F32x8<const VNNI: bool>(__m256);

/// Runs intrinsics that touch no memory.
macro_rules! avx2 {
    ($($code:tt)*) => {
        // SAFETY: the `Isa` token or vector in use exists only where these extensions were detected.
        unsafe { $($code)* }
    };
}

#[inline(always)]
fn load_16(bytes: &[u8]) -> __m128i {
    bytemuck::pod_read_unaligned(&bytes[..16])
}

impl<const VNNI: bool> Isa for Avx2<VNNI> {
    const LANES: usize = 8;
    const DOT: Dot = if VNNI { Dot::Vnni } else { Dot::Halves };
    // `vpdpbusd` takes five cycles and two start in each, so it needs more independent accumulators than `vpaddw` does.
    const TILES: Tiles = Tiles {
        gemm_tokens: if VNNI { 6 } else { 4 },
        sums_in_registers: false,
        float_gemm_vectors: 2,
        float_gemv_rows: 4,
        attention_rows: 3,
    };

    type Ints = I32x8<VNNI>;
    type Floats = F32x8<VNNI>;

    fn detect() -> Option<Self> {
        let found =
            is_x86_feature_detected!("avx2") && is_x86_feature_detected!("fma") && is_x86_feature_detected!("f16c");
        (found && (!VNNI || is_x86_feature_detected!("avxvnni") || cfg!(feature = "emulated"))).then_some(Self(()))
    }

    #[inline(always)]
    fn inline_late<R>(self, piece: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx2,fma,f16c")]
        #[cfg_attr(feature = "emulated", inline(never))]
        #[cfg_attr(not(feature = "emulated"), inline)]
        fn inlined_piece<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        #[cfg_attr(not(feature = "emulated"), target_feature(enable = "avxvnni"))]
        #[target_feature(enable = "avx2,fma,f16c")]
        #[cfg_attr(feature = "emulated", inline(never))]
        #[cfg_attr(not(feature = "emulated"), inline)]
        fn inlined_piece_vnni<R>(piece: impl FnOnce() -> R) -> R {
            piece()
        }
        avx2!(if const { VNNI } { inlined_piece_vnni(piece) } else { inlined_piece(piece) })
    }

    #[inline(always)]
    fn ints(self, value: u32) -> I32x8<VNNI> {
        I32x8(avx2!(_mm256_set1_epi32(value as i32)))
    }

    #[inline(always)]
    fn load_f32(self, bytes: &[u8]) -> F32x8<VNNI> {
        F32x8(bytemuck::pod_read_unaligned(&bytes[..32]))
    }

    #[inline(always)]
    fn load_f16(self, bytes: &[u8]) -> F32x8<VNNI> {
        F32x8(avx2!(_mm256_cvtph_ps(load_16(bytes))))
    }

    #[inline(always)]
    fn load_bf16(self, bytes: &[u8]) -> F32x8<VNNI> {
        (I32x8::<VNNI>(avx2!(_mm256_cvtepu16_epi32(load_16(bytes)))) << 16).as_floats()
    }

    #[inline(always)]
    fn load_f8(self, bytes: &[u8]) -> F32x8<VNNI> {
        avx2! {
            let bytes = _mm_cvtsi64_si128(bytemuck::pod_read_unaligned(&bytes[..8]));
            // The sign lands in the two top bits, and the exclusive or leaves only NaN's carry in the second.
            let shifted = _mm_slli_epi16::<7>(_mm_cvtepi8_epi16(bytes));
            let second = _mm_and_si128(_mm_add_epi16(shifted, _mm_set1_epi16(0x80)), _mm_set1_epi16(0x4000));
            F32x8(_mm256_cvtph_ps(_mm_xor_si128(shifted, second))) * self.floats(F8_OVER_F16)
        }
    }

    #[inline(always)]
    fn load_transposed(self, rows: StridedRows, offset: usize) -> [I32x8<VNNI>; 4] {
        let rows = rows.columns(offset, 16);
        self.inline_late(
            #[inline(always)]
            || {
                avx2! {
                    let a = _mm256_set_m128i(load_16(rows.row(4)), load_16(rows.row(0)));
                    let b = _mm256_set_m128i(load_16(rows.row(5)), load_16(rows.row(1)));
                    let c = _mm256_set_m128i(load_16(rows.row(6)), load_16(rows.row(2)));
                    let d = _mm256_set_m128i(load_16(rows.row(7)), load_16(rows.row(3)));
                    let (ab_low, ab_high) = (_mm256_unpacklo_epi32(a, b), _mm256_unpackhi_epi32(a, b));
                    let (cd_low, cd_high) = (_mm256_unpacklo_epi32(c, d), _mm256_unpackhi_epi32(c, d));
                    [
                        I32x8(_mm256_unpacklo_epi64(ab_low, cd_low)),
                        I32x8(_mm256_unpackhi_epi64(ab_low, cd_low)),
                        I32x8(_mm256_unpacklo_epi64(ab_high, cd_high)),
                        I32x8(_mm256_unpackhi_epi64(ab_high, cd_high)),
                    ]
                }
            },
        )
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        avx2!(_mm_prefetch::<_MM_HINT_T0>(address.cast()))
    }
}

operators!(I32x8<VNNI>: Add add _mm256_add_epi32, BitAnd bitand _mm256_and_si256, BitOr bitor _mm256_or_si256);
operators!(I32x8<VNNI>: BitXor bitxor _mm256_xor_si256);
operators!(F32x8<VNNI>: Add add _mm256_add_ps, Sub sub _mm256_sub_ps, Mul mul _mm256_mul_ps, Div div _mm256_div_ps);

impl<const VNNI: bool> Shl<usize> for I32x8<VNNI> {
    type Output = Self;

    #[inline(always)]
    fn shl(self, count: usize) -> Self {
        Self(avx2!(_mm256_sllv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl<const VNNI: bool> Shr<usize> for I32x8<VNNI> {
    type Output = Self;

    #[inline(always)]
    fn shr(self, count: usize) -> Self {
        Self(avx2!(_mm256_srlv_epi32(self.0, self.splat(count as u32).0)))
    }
}

impl<const VNNI: bool> I32x8<VNNI> {
    /// Rearranges each lane: every byte of `pattern` is the index of the byte to put there, or 0x80 for a zero.
    #[inline(always)]
    fn shuffle(self, pattern: u32) -> Self {
        let pattern = Self(bytemuck::cast([LANE_STARTS; 2])) + self.splat(pattern);
        Self(avx2!(_mm256_shuffle_epi8(self.0, pattern.0)))
    }

    /// Hides the value's origin from the optimizer, at no cost. Without this it regroups long integer sums into
    /// trees, whose intermediate results do not fit the sixteen registers.
    #[target_feature(enable = "avx2")]
    #[inline]
    fn opaque(mut self) -> Self {
        // SAFETY: the assembly is empty.
        unsafe { asm!("/* {0} */", inout(ymm_reg) self.0, options(nomem, nostack, preserves_flags)) };
        self
    }
}

// SAFETY: the type is a transparent wrapper of eight lanes.
unsafe impl<const VNNI: bool> Ints for I32x8<VNNI> {
    type Floats = F32x8<VNNI>;

    #[inline(always)]
    fn splat(self, value: u32) -> Self {
        Avx2::<VNNI>(()).ints(value)
    }

    #[inline(always)]
    fn to_floats(self) -> F32x8<VNNI> {
        F32x8(avx2!(_mm256_cvtepi32_ps(self.0)))
    }

    #[inline(always)]
    fn as_floats(self) -> F32x8<VNNI> {
        F32x8(avx2!(_mm256_castsi256_ps(self.0)))
    }

    #[inline(always)]
    fn unpack_f16(self) -> [F32x8<VNNI>; 2] {
        avx2! {
            let order = _mm256_broadcastsi128_si256(_mm_setr_epi8(0, 1, 4, 5, 8, 9, 12, 13, 2, 3, 6, 7, 10, 11, 14, 15));
            let sorted = _mm256_shuffle_epi8(self.0, order);
            let (first, second) = (_mm256_castsi256_si128(sorted), _mm256_extracti128_si256::<1>(sorted));
            [
                F32x8(_mm256_cvtph_ps(_mm_unpacklo_epi64(first, second))),
                F32x8(_mm256_cvtph_ps(_mm_unpackhi_epi64(first, second))),
            ]
        }
    }

    #[inline(always)]
    fn add_bytes(self, other: Self) -> Self {
        Self(avx2!(_mm256_add_epi8(self.0, other.0)))
    }

    #[inline(always)]
    fn equal_bytes(self, other: Self) -> Self {
        Self(avx2!(_mm256_cmpeq_epi8(self.0, other.0)))
    }

    #[inline(always)]
    fn less_bytes(self, other: Self) -> Self {
        Self(avx2!(_mm256_cmpgt_epi8(other.0, self.0)))
    }

    #[inline(always)]
    fn lookup_16(self, table: [u8; 16]) -> Self {
        Self(avx2!(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_16(&table)), self.0)))
    }

    #[inline(always)]
    fn broadcast_byte(self, index: usize) -> Self {
        self.shuffle(index as u32 * 0x0101_0101)
    }

    #[inline(always)]
    fn to_i16_pairs(self, factor: i16) -> [Self; 2] {
        avx2! {
            let factor = _mm256_set1_epi16(factor);
            let even = _mm256_srai_epi16::<8>(_mm256_slli_epi16::<8>(self.0));
            [Self(_mm256_mullo_epi16(even, factor)), Self(_mm256_mullo_epi16(_mm256_srai_epi16::<8>(self.0), factor))]
        }
    }

    #[inline(always)]
    fn add_pair_products(self, a: Self, b: Self) -> Self {
        if const { VNNI } {
            Self(avx2!(vnni::dot_halves(self.0, a.0, b.0)))
        } else {
            self + Self(avx2!(_mm256_madd_epi16(a.0, b.0)))
        }
    }

    #[inline(always)]
    fn dot(self, codes: Self, inputs: &[u32], word: usize, signed: bool) -> Self {
        let inputs = self.splat(inputs[word]);
        if const { VNNI } {
            return Self(avx2!(vnni::dot_bytes(self.0, codes.0, inputs.0)));
        }
        avx2! {
            // The instruction takes one unsigned operand, so the sign of a signed code is moved to the input.
            let (codes, inputs) = if signed { (_mm256_abs_epi8(codes.0), _mm256_sign_epi8(inputs.0, codes.0)) } else { (codes.0, inputs.0) };
            Self(_mm256_add_epi16(self.0, _mm256_maddubs_epi16(codes, inputs))).opaque()
        }
    }

    #[inline(always)]
    fn to_scale(self, index: usize, signed: bool) -> Self {
        if const { VNNI } {
            Self(avx2!(_mm256_srai_epi32::<24>((self << (24 - 8 * index)).0)))
        } else if signed {
            Self(avx2!(_mm256_srai_epi16::<8>(self.broadcast_byte(index).0)))
        } else {
            self.shuffle(0x8000_8000 + index as u32 * 0x0001_0001)
        }
    }

    #[inline(always)]
    fn add_scaled(self, sum: Self, scale: Self) -> Self {
        avx2! {
            let scaled = if const { VNNI } { _mm256_mullo_epi32(sum.0, scale.0) } else { _mm256_madd_epi16(sum.0, scale.0) };
            (self + Self(scaled)).opaque()
        }
    }
}

impl<const VNNI: bool> Floats for F32x8<VNNI> {
    type Ints = I32x8<VNNI>;

    #[inline(always)]
    fn as_ints(self) -> I32x8<VNNI> {
        I32x8(avx2!(_mm256_castps_si256(self.0)))
    }

    #[inline(always)]
    fn store(self, out: &mut [f32]) {
        out[..8].copy_from_slice(&bytemuck::cast::<_, [f32; 8]>(self.0));
    }

    #[inline(always)]
    fn store_shared(self, out: &[AtomicU32]) {
        #[target_feature(enable = "avx2")]
        #[inline]
        fn store(values: __m256, out: &[AtomicU32]) {
            let out = out[..8].as_ptr();
            // SAFETY: the eight cells exist, and the instruction writes each as a relaxed atomic store would.
            unsafe { asm!("vmovups [{}], {}", in(reg) out, in(ymm_reg) values, options(nostack, preserves_flags)) }
        }
        avx2!(store(self.0, out))
    }

    #[inline(always)]
    fn store_f16(self, out: &mut [u8]) {
        let halves = avx2!(_mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(self.0));
        out[..16].copy_from_slice(bytemuck::bytes_of(&halves));
    }

    #[inline(always)]
    fn mul_add(self, factor: Self, addend: Self) -> Self {
        Self(avx2!(_mm256_fmadd_ps(self.0, factor.0, addend.0)))
    }

    #[inline(always)]
    fn max(self, other: Self) -> Self {
        Self(avx2!(_mm256_max_ps(self.0, other.0)))
    }

    #[inline(always)]
    fn select_if_less(self, limit: Self, then: Self, otherwise: Self) -> Self {
        Self(avx2!(_mm256_blendv_ps(otherwise.0, then.0, _mm256_cmp_ps::<_CMP_LT_OQ>(self.0, limit.0))))
    }

    #[inline(always)]
    fn max_lane(self) -> f32 {
        avx2! {
            let four = _mm_max_ps(_mm256_castps256_ps128(self.0), _mm256_extractf128_ps::<1>(self.0));
            let two = _mm_max_ps(four, _mm_movehl_ps(four, four));
            _mm_cvtss_f32(_mm_max_ss(two, _mm_movehdup_ps(two)))
        }
    }
}
