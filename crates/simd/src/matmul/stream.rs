//! What the two kernels share that multiply codes while they are still in registers.

use super::inputs::{CHUNK, Chunk};
use super::sums::{Short, SpanEnd, biased, close_span, run_length, start, subtracts_offset_last, sum_factors};
use super::task::Streams;
use crate::formats::Format;
use crate::isa::{Ints, Isa};
use crate::{four, unroll};

/// One block of a vector of rows, as far as it has been unpacked.
pub(super) struct Block<'a, I: Isa> {
    isa: I,
    /// Its place in the chunks of inputs.
    place: usize,
    streams: &'a Streams,
    /// The prefetches that go with its chunk.
    round: *const u8,
    scales: [I::Ints; 4],
    sum_factors: [I::Ints; 8],
}

/// Sixteen codes of each row.
#[derive(Clone, Copy)]
pub(super) struct Slice<I: Isa> {
    isa: I,
    /// Which of a chunk's slices it meets.
    index: usize,
    codes: [I::Ints; 4],
    scale: I::Ints,
}

/// The size of one row's weights for a chunk.
const fn chunk_bytes<F: Format>() -> usize {
    CHUNK / F::VALUES * F::BYTES
}

#[inline(always)]
pub(super) fn streams<F: Format, I: Isa>() -> Streams {
    Streams::new(I::LANES, chunk_bytes::<F>())
}

impl<'a, I: Isa> Block<'a, I> {
    #[inline(always)]
    pub fn new<F: Format>(isa: I, streams: &'a Streams, chunk: usize, place: usize) -> Self {
        let (per_chunk, zero) = (CHUNK / F::VALUES, isa.ints(0));
        let (place, round) = (place % per_chunk, streams.round(chunk * chunk_bytes::<F>()));
        Self { isa, place, streams, round, scales: [zero; 4], sum_factors: [zero; 8] }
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
    pub fn slice<F: Format>(&self, short: Short, index: usize, codes: [I::Ints; 4]) -> Slice<I> {
        let group = index * 16 / F::GROUP;
        let scale = short.scale::<F, _>(self.scales[group / 4], group % 4);
        let (index, codes) = ((self.place * (F::VALUES / 16) + index) % 16, four!(|j| biased::<F, I>(codes[j])));
        self.prefetch::<F>(index);
        Slice { isa: self.isa, index, codes, scale }
    }

    /// Adds one of its spans, whose products come to `sum`, to a token's total.
    #[inline(always)]
    pub fn close<F: Format>(
        &self,
        total: I::Floats,
        sum: I::Ints,
        steps: [I::Floats; 2],
        chunk: &Chunk,
        span: usize,
    ) -> I::Floats {
        let span = self.place * (F::VALUES / F::SPAN) + span;
        let end = SpanEnd { steps, sum_factors: self.sum_factors };
        close_span::<F, I>(total, sum, &end, chunk, span)
    }

    /// Asks for later weights, a share with each of a chunk's sixteen slices.
    #[inline(always)]
    fn prefetch<F: Format>(&self, slice: usize) {
        let (lines, slices_per_piece) = const { (chunk_bytes::<F>().div_ceil(64), 16 / I::LANES) };
        unroll!(nth in [0, 1, 2, 3, 4] {
            let line = nth * slices_per_piece + slice % slices_per_piece;
            if line < lines {
                self.streams.fetch(self.isa, self.round, slice / slices_per_piece, line);
            }
        });
    }
}

impl<I: Isa> Slice<I> {
    /// Adds its scaled products with one token's inputs to `sum`.
    #[inline(always)]
    pub fn add_to<F: Format>(&self, short: Short, is_short: bool, mut sum: I::Ints, chunk: &Chunk) -> I::Ints {
        let Self { isa, index, codes, scale } = *self;
        isa.piece(
            #[inline(always)]
            move || {
                let (run, mut running) = (const { run_length::<F, I>(4) }, isa.ints(0));
                unroll!(j in [0, 1, 2, 3] {
                    let before = if j.is_multiple_of(run) { start::<F, I>(isa, chunk, 4 * index + j) } else { running };
                    running = before.dot(codes[j], &chunk.codes[index], j, F::SIGNED);
                    if (j + 1).is_multiple_of(run) {
                        sum = short.add_run::<F, I>(is_short, sum, running, scale);
                    }
                });
                sum
            },
        )
    }
}
