//! Quantizes a matmul's activations to int8, with a float scale for every 256 values or every 32, like ggml's Q8_K and
//! Q8_0.
//!
//! Formats with super-blocks use one scale for 256, so that a whole block sums in integers. The others have a float
//! scale for every 32 weights anyway, so the finer scales cost them nothing.
//!
//! In exact mode the rounding residual is quantized again, twice. The three *terms* go through the kernels as three
//! tokens would, and their results are added. That keeps 23 bits of the largest activation under each scale.

use crate::four;
use crate::isa::{Floats, Ints, Isa, StridedRows};

/// The number of values in a [`Chunk`].
pub const CHUNK: usize = 256;

/// What a kernel needs in its [`Chunk`]s.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct InputLayout {
    /// Whether 256 values share a scale.
    pub(super) is_super_block: bool,
    /// A start is the sum of this many codes, 16 or 32, times `factor`.
    pub(super) group: usize,
    pub(super) factor: i16,
    /// How far the weights' codes reach below and above their offset, if `fits_i16` is wanted.
    pub(super) code_range: Option<[i16; 2]>,
    /// The order of the codes: the format's [`INTERLEAVE`](crate::formats::Format::INTERLEAVE).
    pub(super) interleave: usize,
}

/// 256 quantized inputs of one token. Words are what the kernels broadcast across lanes.
#[derive(Clone, Copy)]
#[repr(C, align(16))]
pub struct Chunk {
    /// Four signed bytes in a word, and four words in a slice.
    pub(super) codes: [[u32; 4]; 16],
    /// The sums of every 32 codes, two to a word, paired as `Ints::to_i16_pairs` pairs scales. For super-blocks only.
    pub(super) sums_of_32: [u32; 4],
    /// Whether every group's sum of products fits 16 bits, whatever the weights.
    pub(super) fits_i16: bool,
    /// The scale of every 32 codes. For super-blocks only the first is used.
    pub(super) scales: [f32; 8],
    /// The accumulators' initial values; see [`InputLayout`].
    pub(super) starts: [i32; 16],
    /// As `sums_of_32`.
    pub(super) sums_of_16: [u32; 8],
}

impl Chunk {
    pub const ZERO: Self = Self {
        codes: [[0; 4]; 16],
        sums_of_32: [0; 4],
        scales: [0.0; 8],
        fits_i16: false,
        starts: [0; 16],
        sums_of_16: [0; 8],
    };

    #[inline(always)]
    fn fill<I: Isa>(&mut self, isa: I, values: &[f32], layout: InputLayout) {
        let codes: &mut [i8; CHUNK] = bytemuck::cast_mut(&mut self.codes);
        if layout.is_super_block {
            self.scales[0] = quantize(&values[..CHUNK], codes);
        } else {
            for (span, values) in values.as_chunks::<32>().0.iter().enumerate() {
                self.scales[span] = quantize(values, &mut codes[32 * span..][..32]);
            }
        }
        let sums_of_16 = sums_of_16(isa, codes);
        let sums_of_32 = pair_sums(&sums_of_16);
        let sums = if layout.group == 16 { &sums_of_16 } else { &sums_of_32 };
        for (start, sum) in self.starts.iter_mut().zip(sums) {
            *start = sum * i32::from(layout.factor);
        }
        if let Some([below, above]) = layout.code_range {
            let mut magnitudes = *codes;
            for magnitude in &mut magnitudes {
                *magnitude = magnitude.wrapping_abs();
            }
            let magnitudes = self::sums_of_16(isa, &magnitudes);
            let (magnitudes, mut worst) = (if layout.group == 16 { magnitudes } else { pair_sums(&magnitudes) }, 0);
            // Twice the sum with the weights at whichever ends of their range suit the inputs' signs.
            for (magnitude, sum) in magnitudes.iter().zip(sums) {
                worst = worst.max(i32::from(above + below) * magnitude + i32::from(above - below).abs() * sum.abs());
            }
            self.fits_i16 = worst <= 2 * i32::from(i16::MAX);
        }
        if layout.is_super_block {
            pair_up(&sums_of_16, &mut self.sums_of_16);
            pair_up(&sums_of_32, &mut self.sums_of_32);
        }
    }

    /// Subtracts this chunk's dequantized values from `values`, which leaves the residual.
    #[inline(always)]
    fn subtract_from(&self, values: &mut [f32], layout: InputLayout) {
        let codes: &[[i8; 32]; 8] = bytemuck::cast_ref(&self.codes);
        for (span, (values, codes)) in values.as_chunks_mut::<32>().0.iter_mut().zip(codes).enumerate() {
            let scale = -self.scales[if layout.is_super_block { 0 } else { span }];
            for (value, &code) in values.iter_mut().zip(codes) {
                *value = f32::from(code).mul_add(scale, *value);
            }
        }
    }

    /// Puts the codes in the order of the weights' codes. None leaves its group, so the sums stay right.
    #[inline(always)]
    fn reorder(&mut self, layout: InputLayout) {
        match layout.interleave {
            1 => {}
            4 => interleave::<4>(&mut self.codes),
            8 => interleave::<8>(&mut self.codes),
            other => unreachable!("no format interleaves {other} words"),
        }
    }
}

/// Quantizes up to [`CHUNK`] values into the first of `terms`, and each term's residual into the next. It also
/// prefetches the `next` values.
#[inline(always)]
pub fn quantize_inputs<I: Isa>(isa: I, layout: InputLayout, values: &[f32], next: &[f32], terms: &mut [Chunk]) {
    for line in next.chunks(16) {
        isa.prefetch(line.as_ptr().cast());
    }
    if let [only] = terms {
        only.fill(isa, values, layout);
        return only.reorder(layout);
    }
    let mut rest = [0.0; CHUNK];
    let rest = &mut rest[..values.len()];
    rest.copy_from_slice(values);
    for term in terms {
        term.fill(isa, rest, layout);
        term.subtract_from(rest, layout);
        term.reorder(layout);
    }
}

/// Transposes each run of `N` words, from four rows of `N` codes to `N` rows of four.
#[inline(always)]
fn interleave<const N: usize>(codes: &mut [[u32; 4]; 16]) {
    let bytes: &mut [u8; CHUNK] = bytemuck::cast_mut(codes);
    let before = *bytes;
    let runs = before.as_chunks::<N>().0.as_chunks::<4>().0;
    for (words, run) in bytes.as_chunks_mut::<4>().0.as_chunks_mut::<N>().0.iter_mut().zip(runs) {
        for (j, word) in words.iter_mut().enumerate() {
            *word = four!(|i| run[i][j]);
        }
    }
}

/// Rounds to the nearest of 255 levels and returns the scale, which is not finite if any value is not.
#[inline(always)]
fn quantize(values: &[f32], codes: &mut [i8]) -> f32 {
    // Adding this leaves the rounded value in the low bits of the mantissa.
    const ROUNDER: f32 = 12_582_912.0;
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let largest = f32::from_bits(largest);
    let inverse = if largest > 1e-35 { 127.0 / largest } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits() as i8;
    }
    largest / 127.0
}

#[inline(always)]
fn sums_of_16<I: Isa>(isa: I, codes: &[i8; CHUNK]) -> [i32; 16] {
    let (mut sums, ones) = ([0.0; 16], isa.ints(0x0001_0001));
    for first in (0..16).step_by(I::LANES) {
        let mut sum = isa.ints(0);
        for word in
            isa.load_transposed(StridedRows::new(bytemuck::cast_slice(&codes[16 * first..]), 16, I::LANES, 16), 0)
        {
            let [even, odd] = word.to_i16_pairs(1);
            sum = sum.add_pair_products(even, ones).add_pair_products(odd, ones);
        }
        sum.as_floats().store(&mut sums[first..]);
    }
    bytemuck::cast(sums)
}

/// The eight sums of neighbours, and then zeros.
#[inline(always)]
fn pair_sums(values: &[i32; 16]) -> [i32; 16] {
    let mut sums = [0; 16];
    for (sum, [first, second]) in sums.iter_mut().zip(values.as_chunks().0) {
        *sum = first + second;
    }
    sums
}

/// Of every four sums, puts the first and third in one word, and the second and fourth in the next.
#[inline(always)]
fn pair_up(sums: &[i32], out: &mut [u32]) {
    for (&[a, b, c, d], out) in sums.as_chunks().0.iter().zip(bytemuck::cast_slice_mut::<_, [i16; 4]>(out)) {
        *out = [a as i16, c as i16, b as i16, d as i16];
    }
}
