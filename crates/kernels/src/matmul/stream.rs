//! What the two paths share that multiply codes while they are still in registers.

use super::inputs::{CHUNK, Chunk};
use super::task::Set;
use super::{close_span, run_length, second_term, sum_weights};
use crate::formats::{Format, unroll};
use crate::isa::{Ints, Isa, Rows};

/// One block of a vector of rows, as far as it has been unpacked.
pub(super) struct Block<I: Isa> {
    isa: I,
    /// Its place in the chunks of inputs.
    place: usize,
    /// The first row's bytes that are due to be prefetched with this chunk, and the distance to the next row's.
    ahead: *const u8,
    stride: usize,
    scales: [I::Ints; 4],
    sum_weights: [I::Ints; 8],
}

/// Sixteen codes of each row.
#[derive(Clone, Copy)]
pub(super) struct Slice<I: Isa> {
    isa: I,
    /// Where its inputs begin in a chunk.
    first: usize,
    codes: [I::Ints; 4],
    scale: I::Ints,
}

impl<I: Isa> Block<I> {
    #[inline(always)]
    pub fn new<F: Format>(isa: I, rows: Rows, set: Set, chunk: usize, place: usize) -> Self {
        let (per_chunk, zero) = (CHUNK / F::VALUES, isa.ints(0));
        let ahead = rows.row(0).as_ptr().wrapping_add(chunk * per_chunk * F::BYTES + set.distance);
        Self { isa, place: place % per_chunk, ahead, stride: rows.stride(), scales: [zero; 4], sum_weights: [zero; 8] }
    }

    #[inline(always)]
    pub fn scales<F: Format>(&mut self, quad: usize, scales: I::Ints) {
        self.scales[quad] = scales;
        if const { !F::HAS_MINS } {
            self.mins::<F>(quad, scales);
        }
    }

    #[inline(always)]
    pub fn mins<F: Format>(&mut self, quad: usize, mins: I::Ints) {
        [self.sum_weights[2 * quad], self.sum_weights[2 * quad + 1]] = sum_weights::<F, _>(mins);
    }

    #[inline(always)]
    pub fn slice<F: Format>(&self, index: usize, codes: [I::Ints; 4]) -> Slice<I> {
        self.prefetch::<F>(index);
        let group = index * 16 / F::GROUP;
        let scale = if const { F::WIDE } {
            self.scales[group / 4].to_scale(group % 4, F::SIGNED_SCALES)
        } else {
            self.isa.ints(1).to_scale(0, false)
        };
        Slice { isa: self.isa, first: (self.place * (F::VALUES / 16) + index) % 16 * 4, codes, scale }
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
        let terms = [sum, second_term::<F, I>(self.isa, chunk, span, &self.sum_weights)];
        close_span::<F, I>(self.isa, total, terms, steps, chunk, span)
    }

    /// Asks for a later chunk of the rows, a little with each slice of this one, and each row in turn.
    #[inline(always)]
    fn prefetch<F: Format>(&self, slice: usize) {
        let (blocks, slices) = const { (CHUNK / F::VALUES, F::VALUES / 16) };
        let lines = (blocks * F::BYTES).div_ceil(64);
        let (per_block, gap) = ((I::LANES * lines).div_ceil(blocks), (blocks * F::BYTES).div_ceil(lines));
        unroll!(nth in [0, 1, 2, 3, 4] {
            let index = slice * per_block / slices + nth;
            if index < (slice + 1) * per_block / slices {
                let index = self.place * per_block + index;
                self.isa.prefetch(self.ahead.wrapping_add(index % I::LANES * self.stride + index / I::LANES * gap));
            }
        });
    }
}

impl<I: Isa> Slice<I> {
    /// Adds its scaled products with one token's inputs to `sum`.
    #[inline(always)]
    pub fn add_to<F: Format>(&self, mut sum: I::Ints, chunk: &Chunk) -> I::Ints {
        let Self { isa, first, codes, scale } = *self;
        let inputs: &[u32; 4] = chunk.codes[first..].first_chunk().expect("a slice has four words");
        isa.piece(
            #[inline(always)]
            move || {
                let (run, mut running) = (const { run_length::<F, I>(4) }, isa.ints(0));
                unroll!(j in [0, 1, 2, 3] {
                    let before = if j.is_multiple_of(run) { isa.ints(0) } else { running };
                    running = before.dot(codes[j], isa.ints(inputs[j]), F::SIGNED);
                    if (j + 1).is_multiple_of(run) {
                        sum = sum.add_scaled(running, scale);
                    }
                });
                sum
            },
        )
    }
}
