//! Shared by the GEMV and the small-batch kernel, which both multiply codes while they are still in registers.

use super::inputs::{CHUNK, Chunk};
use super::sums::{FitsI16, SpanEnd, accumulate_span, biased, run_length, start, subtracts_offset_last, sum_factors};
use super::task::Prefetcher;
use crate::formats::Format;
use crate::isa::{Ints, Isa};
use crate::{four, unroll};

/// One block of a vector of rows, as far as it has been unpacked.
pub(super) struct Block<'a, I: Isa> {
    isa: I,
    /// Its index within a chunk of inputs.
    place: usize,
    prefetcher: &'a Prefetcher,
    /// The prefetches that go with its chunk.
    round: *const u8,
    scales: [I::Ints; 4],
    sum_factors: [I::Ints; 8],
}

/// Sixteen codes of each row.
#[derive(Clone, Copy)]
pub(super) struct Slice<I: Isa> {
    isa: I,
    /// The index of the slice of inputs that it is multiplied with.
    index: usize,
    codes: [I::Ints; 4],
    scale: I::Ints,
}

/// The size of one row's weights for a chunk.
const fn chunk_bytes<F: Format>() -> usize {
    CHUNK / F::VALUES * F::BYTES
}

#[inline(always)]
pub(super) fn prefetcher<F: Format, I: Isa>() -> Prefetcher {
    Prefetcher::new(I::LANES, chunk_bytes::<F>())
}

impl<'a, I: Isa> Block<'a, I> {
    #[inline(always)]
    pub fn new<F: Format>(isa: I, prefetcher: &'a Prefetcher, chunk: usize, place: usize) -> Self {
        let (per_chunk, zero) = (CHUNK / F::VALUES, isa.ints(0));
        let (place, round) = (place % per_chunk, prefetcher.round(chunk * chunk_bytes::<F>()));
        Self { isa, place, prefetcher, round, scales: [zero; 4], sum_factors: [zero; 8] }
    }

    #[inline(always)]
    pub fn scales<F: Format>(&mut self, quad: usize, scales: I::Ints) {
        self.scales[quad] = scales;
        if const { subtracts_offset_last::<F, I>() } {
            self.mins::<F>(quad, scales);
        }
    }

    #[inline(always)]
    pub fn mins<F: Format>(&mut self, quad: usize, mins: I::Ints) {
        self.sum_factors.as_chunks_mut().0[quad] = sum_factors::<F, _>(mins);
    }

    #[inline(always)]
    pub fn slice<F: Format>(&self, i16_rule: FitsI16, index: usize, codes: [I::Ints; 4]) -> Slice<I> {
        let group = index * 16 / F::GROUP;
        let scale = i16_rule.scale::<F, _>(self.scales[group / 4], group % 4);
        let (index, codes) = ((self.place * (F::VALUES / 16) + index) % 16, four!(|j| biased::<F, I>(codes[j])));
        self.prefetch::<F>(index);
        Slice { isa: self.isa, index, codes, scale }
    }

    /// Adds one of its spans, whose products come to `sum`, to a token's total.
    #[inline(always)]
    pub fn accumulate<F: Format>(
        &self,
        total: I::Floats,
        sum: I::Ints,
        block_scales: [I::Floats; 2],
        chunk: &Chunk,
        span: usize,
    ) -> I::Floats {
        let span = self.place * (F::VALUES / F::SPAN) + span;
        let end = SpanEnd { block_scales, sum_factors: self.sum_factors };
        accumulate_span::<F, I>(total, sum, &end, chunk, span)
    }

    /// Prefetches later weights, a few lines with each of a chunk's sixteen slices.
    #[inline(always)]
    fn prefetch<F: Format>(&self, slice: usize) {
        let (lines, slices_per_piece) = const { (chunk_bytes::<F>().div_ceil(64), 16 / I::LANES) };
        unroll!(nth in [0, 1, 2, 3, 4] {
            let line = nth * slices_per_piece + slice % slices_per_piece;
            if line < lines {
                self.prefetcher.fetch(self.isa, self.round, slice / slices_per_piece, line);
            }
        });
    }
}

impl<I: Isa> Slice<I> {
    /// Adds its scaled products with one token's inputs to `sum`.
    #[inline(always)]
    pub fn add_to<F: Format>(&self, i16_rule: FitsI16, fits_i16: bool, mut sum: I::Ints, chunk: &Chunk) -> I::Ints {
        let Self { isa, index, codes, scale } = *self;
        isa.inline_late(
            #[inline(always)]
            move || {
                let (run, mut accumulator) = (const { run_length::<F, I>(4) }, isa.ints(0));
                unroll!(j in [0, 1, 2, 3] {
                    let before = if j.is_multiple_of(run) { start::<F, I>(isa, chunk, 4 * index + j) } else { accumulator };
                    accumulator = before.dot(codes[j], &chunk.codes[index], j, F::SIGNED);
                    if (j + 1).is_multiple_of(run) {
                        sum = i16_rule.add_run::<F, I>(fits_i16, sum, accumulator, scale);
                    }
                });
                sum
            },
        )
    }
}
