//! The integer arithmetic that all packed kernels share.
//!
//! A *run* of codes is multiplied into one accumulator, which is then scaled and added to its span's sum.
//!
//! Where accumulators have 32 bits, a run is a whole group. Its accumulator starts at minus the codes' offset times the
//! sum of the inputs, which is as cheap to load as a zero. With VNNI, an accumulator that fits 16 bits is scaled by one
//! `vpdpwssd`, and any other takes three times as long. In most formats it fits for nearly all inputs but not for all,
//! so each chunk of inputs records whether it is sure to.

use super::inputs::{Chunk, InputLayout};
use crate::formats::Format;
use crate::isa::{Dot, Floats, Ints, Isa};

/// How many words of four codes, at most `limit`, go into one accumulator. A power of two.
pub(super) const fn run_length<F: Format, I: Isa>(limit: usize) -> usize {
    let fits = 2 * i16::MAX as usize / (4 * 127 * F::MAX_CODE);
    if fits < limit && matches!(I::DOT, Dot::Halves) { 1 << fits.ilog2() } else { limit }
}

/// What is added to each code before it is multiplied: VNNI takes no signed ones.
const fn bias<F: Format, I: Isa>() -> i16 {
    if F::SIGNED && matches!(I::DOT, Dot::Vnni) { 128 } else { 0 }
}

/// Whether the offset is subtracted when a super-block ends, because accumulators are too small to begin with it.
pub(super) const fn subtracts_offset_last<F: Format, I: Isa>() -> bool {
    F::IS_SUPER_BLOCK && F::OFFSET != 0 && matches!(I::DOT, Dot::Halves)
}

/// When the accumulators fit 16 bits.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum FitsI16 {
    Never,
    /// Where [`Chunk::fits_i16`].
    Checked,
    Always,
}

impl FitsI16 {
    /// For the runs of the GEMM.
    pub const fn groups<F: Format, I: Isa>() -> Self {
        let (below, above) = (F::OFFSET as usize, F::MAX_CODE - F::OFFSET as usize);
        // The largest sum that a group can have, for each unit of the inputs' mean magnitude.
        let largest_sum = F::GROUP * if below > above { below } else { above };
        if !F::IS_SUPER_BLOCK || F::SIGNED || !matches!(I::DOT, Dot::Vnni) {
            Self::Never
        } else if 127 * largest_sum <= i16::MAX as usize {
            Self::Always
        } else if TYPICAL_INPUT * (below + above) * F::GROUP / 2 <= i16::MAX as usize {
            Self::Checked
        } else {
            Self::Never
        }
    }

    /// For runs of sixteen codes, of which the first in a group takes the whole group's start.
    pub const fn slices<F: Format, I: Isa>() -> Self {
        match Self::groups::<F, I>() {
            Self::Checked if F::OFFSET == 0 && 16 * 127 * F::MAX_CODE <= i16::MAX as usize => Self::Always,
            Self::Checked if F::OFFSET != 0 && F::GROUP > 16 => Self::Never,
            i16_rule => i16_rule,
        }
    }

    /// Whether the accumulators fit 16 bits for all of these chunks.
    #[inline(always)]
    pub fn holds_for(self, chunks: &[Chunk]) -> bool {
        let mut fits_i16 = self != Self::Never;
        if self == Self::Checked {
            for chunk in chunks {
                fits_i16 &= chunk.fits_i16;
            }
        }
        fits_i16
    }

    /// Byte `index` of each lane as a group's scale.
    #[inline(always)]
    pub fn scale<F: Format, V: Ints>(self, scales: V, index: usize) -> V {
        let scale = scales.to_scale(index, F::SIGNED_SCALES);
        if self != Self::Never && F::SIGNED_SCALES { scale.mask(0xFFFF) } else { scale }
    }

    /// Adds an accumulator to its span's sum. Only super-blocks have a `scale`.
    #[inline(always)]
    pub fn add_run<F: Format, I: Isa>(
        self,
        fits_i16: bool,
        sum: I::Ints,
        accumulator: I::Ints,
        scale: I::Ints,
    ) -> I::Ints {
        match I::DOT {
            _ if fits_i16 => sum.add_pair_products(accumulator, scale),
            _ if self != Self::Never && F::SIGNED_SCALES => sum.add_scaled(accumulator, scale.to_scale(0, true)),
            _ if F::IS_SUPER_BLOCK => sum.add_scaled(accumulator, scale),
            Dot::Halves => sum.add_scaled(accumulator, sum.splat(1).to_scale(0, false)),
            _ => sum + accumulator,
        }
    }
}

/// The mean magnitude of a group's inputs is seldom above this, since the largest of 256 is 127.
const TYPICAL_INPUT: usize = 44;

/// An accumulator's initial value, for the run from word `word` on.
#[inline(always)]
pub(super) fn start<F: Format, I: Isa>(isa: I, chunk: &Chunk, word: usize) -> I::Ints {
    if matches!(I::DOT, Dot::Halves) || F::OFFSET + bias::<F, I>() == 0 || !word.is_multiple_of(F::GROUP / 4) {
        return isa.ints(0);
    }
    isa.ints(chunk.starts[word / (F::GROUP / 4) % 16] as u32)
}

/// The inputs that every kernel of an instruction set takes for a format.
pub const fn input_layout<F: Format, I: Isa>() -> InputLayout {
    let factor = match F::IS_SUPER_BLOCK {
        // These formats' mins need each span's plain sum.
        false if F::HAS_MINS => 1,
        true if matches!(I::DOT, Dot::Halves) => 0,
        _ => -(F::OFFSET + bias::<F, I>()),
    };
    let is_checked = matches!(FitsI16::groups::<F, I>(), FitsI16::Checked);
    let code_range = if is_checked { Some([F::OFFSET, F::MAX_CODE as i16 - F::OFFSET]) } else { None };
    InputLayout {
        is_super_block: F::IS_SUPER_BLOCK,
        group: if factor == 0 && !is_checked { 32 } else { F::GROUP },
        factor,
        code_range,
        interleave: F::INTERLEAVE,
    }
}

/// Four mins, or else four scales, as the factors of their groups' sums of inputs; see [`SpanEnd`].
#[inline(always)]
pub(super) fn sum_factors<F: Format, V: Ints>(mins_or_scales: V) -> [V; 2] {
    mins_or_scales.to_i16_pairs(if F::HAS_MINS { 1 } else { -F::OFFSET })
}

/// Codes as [`Ints::dot`] takes them.
#[inline(always)]
pub(super) fn biased<F: Format, I: Isa>(codes: I::Ints) -> I::Ints {
    if const { bias::<F, I>() == 0 } { codes } else { codes ^ codes.splat(0x8080_8080) }
}

/// Adds to `sum` the sum of each group's inputs times that group's factor.
#[inline(always)]
fn add_group_sums<F: Format, V: Ints>(mut sum: V, factors: &[V], chunk: &Chunk) -> V {
    let sums: &[u32] = if F::GROUP == 16 { &chunk.sums_of_16 } else { &chunk.sums_of_32 };
    for (&factors, &sums) in factors.iter().zip(sums) {
        sum = sum.add_pair_products(factors, sum.splat(sums));
    }
    sum
}

/// What ends a span, besides its sum of products.
pub(super) struct SpanEnd<I: Isa> {
    pub block_scales: [I::Floats; 2],
    /// From [`sum_factors`], for super-blocks that have mins or subtract their offset last.
    pub sum_factors: [I::Ints; 8],
}

/// Adds span `span` of `chunk` to a total. These are the only float operations of a packed product.
#[inline(always)]
pub(super) fn accumulate_span<F: Format, I: Isa>(
    total: I::Floats,
    mut sum: I::Ints,
    end: &SpanEnd<I>,
    chunk: &Chunk,
    span: usize,
) -> I::Floats {
    let start = sum.splat(chunk.starts[span % 16] as u32);
    if subtracts_offset_last::<F, I>() {
        sum = add_group_sums::<F, _>(sum, &end.sum_factors, chunk);
    } else if !F::IS_SUPER_BLOCK && F::OFFSET != 0 && matches!(I::DOT, Dot::Halves) {
        sum = sum + start;
    }
    let ([d, dmin], input_scale) = (end.block_scales, total.splat(chunk.scales[span * F::SPAN / 32 % 8]));
    if F::HAS_MINS {
        let mins =
            if F::IS_SUPER_BLOCK { add_group_sums::<F, _>(sum.splat(0), &end.sum_factors, chunk) } else { start };
        sum.to_floats().mul_add(d, mins.to_floats() * dmin).mul_add(input_scale, total)
    } else {
        sum.to_floats().mul_add(d * input_scale, total)
    }
}
