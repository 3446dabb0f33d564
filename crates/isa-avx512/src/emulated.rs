//! Stand-ins for the AVX-512 intrinsics, so that the code that calls them can be tested on a processor
//! with only AVX2. They keep the real names and signatures, and are built only with the `emulated` feature.
#![allow(clippy::missing_safety_doc)]

use std::arch::x86_64::*;
use std::array::from_fn;

use bytemuck::cast;

/// Defines intrinsics that do to each half of their operands what an AVX2 intrinsic does.
macro_rules! by_halves {
    ($vector:ty: $($wide:ident = $narrow:ident($($operand:ident),*);)*) => {$(
        #[target_feature(enable = "avx2,fma")]
        #[inline(never)]
        pub(super) unsafe fn $wide($($operand: $vector),*) -> $vector {
            $(let $operand: [_; 2] = cast($operand);)*
            cast([$narrow($($operand[0]),*), $narrow($($operand[1]),*)])
        }
    )*};
}

by_halves! { __m512i:
    _mm512_add_epi8 = _mm256_add_epi8(a, b);
    _mm512_add_epi32 = _mm256_add_epi32(a, b);
    _mm512_and_si512 = _mm256_and_si256(a, b);
    _mm512_dpbusd_epi32 = dpbusd(sum, a, b);
    dot_halves = dpwssd(sum, a, b);
    _mm512_mullo_epi16 = _mm256_mullo_epi16(a, b);
    _mm512_mullo_epi32 = _mm256_mullo_epi32(a, b);
    _mm512_or_si512 = _mm256_or_si256(a, b);
    _mm512_shuffle_epi8 = _mm256_shuffle_epi8(a, b);
    _mm512_sllv_epi32 = _mm256_sllv_epi32(a, b);
    _mm512_srav_epi32 = _mm256_srav_epi32(a, b);
    _mm512_srlv_epi32 = _mm256_srlv_epi32(a, b);
    _mm512_unpackhi_epi32 = _mm256_unpackhi_epi32(a, b);
    _mm512_unpackhi_epi64 = _mm256_unpackhi_epi64(a, b);
    _mm512_unpacklo_epi32 = _mm256_unpacklo_epi32(a, b);
    _mm512_unpacklo_epi64 = _mm256_unpacklo_epi64(a, b);
    _mm512_xor_si512 = _mm256_xor_si256(a, b);
}

by_halves! { __m512:
    _mm512_add_ps = _mm256_add_ps(a, b);
    _mm512_div_ps = _mm256_div_ps(a, b);
    _mm512_fmadd_ps = _mm256_fmadd_ps(a, b, c);
    _mm512_max_ps = _mm256_max_ps(a, b);
    _mm512_mul_ps = _mm256_mul_ps(a, b);
    _mm512_sub_ps = _mm256_sub_ps(a, b);
}

/// Defines intrinsics by what they do to arrays: each operand is given with its real type and its view.
macro_rules! by_elements {
    ($($name:ident $(<$constant:ident>)? ($($operand:ident: $real:ty as $view:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(never)]
        pub(super) unsafe fn $name $(<const $constant: i32>)? ($($operand: $real),*) -> $result {
            $(let $operand: $view = cast($operand);)*
            cast($body)
        }
    )*};
}

by_elements! {
    _mm512_cmp_ps_mask<TEST>(a: __m512 as [f32; 16], b: __m512 as [f32; 16]) -> u16 = mask(16, |i| TEST == _CMP_LT_OQ && a[i] < b[i]) as u16;
    _mm512_cmpeq_epi8_mask(a: __m512i as [i8; 64], b: __m512i as [i8; 64]) -> u64 = mask(64, |i| a[i] == b[i]);
    _mm512_cmplt_epi8_mask(a: __m512i as [i8; 64], b: __m512i as [i8; 64]) -> u64 = mask(64, |i| a[i] < b[i]);
    _mm512_cvtepi32_ps(a: __m512i as [i32; 16]) -> __m512 = a.map(|a| a as f32);
    _mm512_cvtepu16_epi32(a: __m256i as [u16; 16]) -> __m512i = a.map(u32::from);
    _mm512_cvtph_ps(a: __m256i as [half::f16; 16]) -> __m512 = a.map(f32::from);
    _mm512_cvtps_ph<ROUNDING>(a: __m512 as [f32; 16]) -> __m256i = a.map(half::f16::from_f32);
    _mm512_mask_blend_ps(k: u16 as u16, a: __m512 as [f32; 16], b: __m512 as [f32; 16]) -> __m512 =
        from_fn::<_, 16, _>(|i| if k >> i & 1 == 1 { b[i] } else { a[i] });
    _mm512_mask_blend_epi8(k: u64 as u64, a: __m512i as [u8; 64], b: __m512i as [u8; 64]) -> __m512i =
        from_fn::<_, 64, _>(|i| if k >> i & 1 == 1 { b[i] } else { a[i] });
    _mm512_multishift_epi64_epi8(starts: __m512i as [u8; 64], a: __m512i as [u64; 8]) -> __m512i =
        from_fn::<_, 64, _>(|i| a[i / 8].rotate_right(u32::from(starts[i] & 63)) as u8);
    _mm512_permutexvar_epi8(indices: __m512i as [u8; 64], a: __m512i as [u8; 64]) -> __m512i = indices.map(|index| a[usize::from(index & 63)]);
    _mm512_permutexvar_epi16(indices: __m512i as [u16; 32], a: __m512i as [u16; 32]) -> __m512i = indices.map(|index| a[usize::from(index & 31)]);
    _mm512_reduce_max_ps(a: __m512 as [f32; 16]) -> f32 = a.into_iter().fold(a[0], f32::max);
    _mm512_ternarylogic_epi32<TABLE>(a: __m512i as [u32; 16], b: __m512i as [u32; 16], c: __m512i as [u32; 16]) -> __m512i =
        from_fn::<_, 16, _>(|i| mask(32, |bit| TABLE >> ((a[i] >> bit & 1) << 2 | (b[i] >> bit & 1) << 1 | c[i] >> bit & 1) & 1 == 1) as u32);
    _mm512_test_epi8_mask(a: __m512i as [u8; 64], b: __m512i as [u8; 64]) -> u64 = mask(64, |i| a[i] & b[i] != 0);
    _mm512_movm_epi8(k: u64 as u64) -> __m512i = from_fn::<_, 64, _>(|i| -((k >> i & 1) as i8));
    _mm512_srav_epi16(a: __m512i as [i16; 32], count: __m512i as [u16; 32]) -> __m512i =
        from_fn::<_, 32, _>(|i| a[i] >> count[i].min(15));
}

fn mask(count: usize, test: impl Fn(usize) -> bool) -> u64 {
    (0..count).map(|i| u64::from(test(i)) << i).sum()
}

/// Adds to each lane the products of four unsigned bytes of `a` and four signed bytes of `b`.
fn dpbusd(sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    let (sum, a, b): ([i32; 8], [u8; 32], [i8; 32]) = (cast(sum), cast(a), cast(b));
    let products = |lane: usize| (4 * lane..4 * lane + 4).map(|i| i32::from(a[i]) * i32::from(b[i])).sum();
    cast(from_fn::<_, 8, _>(|lane| sum[lane].wrapping_add(products(lane))))
}

#[target_feature(enable = "avx2")]
fn dpwssd(sum: __m256i, a: __m256i, b: __m256i) -> __m256i {
    _mm256_add_epi32(sum, _mm256_madd_epi16(a, b))
}
