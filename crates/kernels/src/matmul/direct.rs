//! The product with one token or a few, which is bound by how fast the weights arrive from memory.
//!
//! A vector of rows is as many separate streams, and memory serves one long stream best. So while these rows are
//! multiplied, the next ones are prefetched in address order, a line or two after every 16 values.

use std::marker::PhantomData;

use super::inputs::{CHUNK, Chunk};
use super::{Task, close_span, run_length, second_term, sum_weights};
use crate::formats::{Format, Sink};
use crate::isa::{Floats, Ints, Isa, MAX_LANES};

/// Multiplies one block by `T` tokens.
struct Multiplier<'a, F, I: Isa, const T: usize> {
    isa: I,
    chunks: &'a [Chunk; T],
    /// The block's place in the chunks.
    block: usize,
    ahead: *const u8,
    scales: [I::Ints; 4],
    sum_weights: [I::Ints; 8],
    sums: [I::Ints; T],
    totals: [I::Floats; T],
    format: PhantomData<F>,
}

impl<F: Format, I: Isa, const T: usize> Sink<I> for Multiplier<'_, F, I, T> {
    #[inline(always)]
    fn scales(&mut self, quad: usize, scales: I::Ints) {
        self.scales[quad] = scales;
        if !F::HAS_MINS {
            self.mins(quad, scales);
        }
    }

    #[inline(always)]
    fn mins(&mut self, quad: usize, mins: I::Ints) {
        [self.sum_weights[2 * quad], self.sum_weights[2 * quad + 1]] = sum_weights::<F, _>(mins);
    }

    #[inline(always)]
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]) {
        let (isa, slices) = (self.isa, F::VALUES / 16);
        let lines = (I::LANES * F::BYTES).div_ceil(64);
        for line in slice * lines / slices..(slice + 1) * lines / slices {
            isa.prefetch(self.ahead.wrapping_add(64 * line));
        }
        let group = slice * 16 / F::GROUP;
        let scale = if F::WIDE {
            self.scales[group / 4].to_scale(group % 4, F::SIGNED_SCALES)
        } else {
            isa.ints(1).to_scale(0, false)
        };
        let run = const { run_length::<F, I>(4) };
        for (sum, chunk) in self.sums.iter_mut().zip(self.chunks) {
            let inputs = &chunk.codes[(self.block * slices + slice) % 16 * 4..][..4];
            for start in 0..4 / run {
                let mut running = isa.ints(0);
                for j in start * run..(start + 1) * run {
                    running = running.dot(codes[j], isa.ints(inputs[j]), F::SIGNED);
                }
                *sum = sum.add_scaled(running, scale);
            }
        }
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        let span = self.block * (F::VALUES / F::SPAN) + span;
        for (token, chunk) in self.chunks.iter().enumerate() {
            let terms = [self.sums[token], second_term::<F, I>(self.isa, chunk, span, &self.sum_weights)];
            self.totals[token] = close_span::<F, I>(self.isa, self.totals[token], terms, steps, chunk, span);
            self.sums[token] = self.isa.ints(0);
        }
    }
}

#[inline(always)]
pub(super) fn run<F: Format, I: Isa, const T: usize>(isa: I, task: &Task, data: &[u8], inputs: &[Chunk]) {
    let (zero, per_chunk) = (isa.ints(0), CHUNK / F::VALUES);
    let blocks = task.matrix.columns / F::VALUES;
    for row in (0..task.matrix.rows).step_by(I::LANES) {
        let rows = task.lanes::<I>(data, row);
        let mut ahead = data.as_ptr().wrapping_add((row + I::LANES) * task.matrix.row_bytes);
        let mut totals = [isa.floats(0.0); T];
        for chunk in 0..blocks.div_ceil(per_chunk) {
            let Some(chunks) = inputs[chunk * task.all_tokens + task.tokens.start..].first_chunk() else {
                unreachable!("the inputs hold every token");
            };
            for block in 0..per_chunk.min(blocks - chunk * per_chunk) {
                let mut multiplier = Multiplier::<F, I, T> {
                    isa,
                    chunks,
                    block: block % per_chunk,
                    ahead,
                    scales: [zero; 4],
                    sum_weights: [zero; 8],
                    sums: [zero; T],
                    totals,
                    format: PhantomData,
                };
                F::unpack(isa, rows.columns((chunk * per_chunk + block) * F::BYTES, F::BYTES), &mut multiplier);
                totals = multiplier.totals;
                ahead = ahead.wrapping_add(I::LANES * F::BYTES);
            }
        }
        for (token, total) in totals.into_iter().enumerate() {
            let mut values = [0.0; MAX_LANES];
            total.store(&mut values);
            task.write(token, row, &values[..I::LANES]);
        }
    }
}
