//! The product with one token or a few, which is bound by how fast the weights arrive from memory.

use std::marker::PhantomData;

use super::inputs::{CHUNK, Chunk};
use super::task::{Set, Task};
use super::{close_span, run_length, second_term, sum_weights};
use crate::formats::{Format, Sink, unroll};
use crate::isa::{Floats, Ints, Isa, MAX_LANES, Rows};

/// Prefetches a later chunk of a vector of rows, a little with each 16 values of this one, and each row in turn.
#[derive(Clone, Copy)]
struct Ahead {
    start: *const u8,
    stride: usize,
}

impl Ahead {
    #[inline(always)]
    fn new<F: Format>(rows: Rows, set: Set, chunk: usize) -> Self {
        let start = rows.row(0).as_ptr().wrapping_add(chunk * (CHUNK / F::VALUES) * F::BYTES + set.distance);
        Self { start, stride: rows.stride() }
    }

    #[inline(always)]
    fn fetch<F: Format, I: Isa>(self, isa: I, block: usize, slice: usize) {
        let (blocks, slices) = (CHUNK / F::VALUES, F::VALUES / 16);
        let lines = (blocks * F::BYTES).div_ceil(64);
        let per_block = (I::LANES * lines).div_ceil(blocks);
        unroll!(nth in [0, 1, 2, 3, 4] {
            let index = slice * per_block / slices + nth;
            if index < (slice + 1) * per_block / slices {
                let (line, lane) = ((block * per_block + index) / I::LANES, (block * per_block + index) % I::LANES);
                isa.prefetch(self.start.wrapping_add(lane * self.stride + line * (blocks * F::BYTES).div_ceil(lines)));
            }
        });
    }
}

/// Multiplies one block by `T` tokens.
struct Multiplier<'a, F, I: Isa, const T: usize> {
    isa: I,
    chunks: &'a [Chunk; T],
    /// The block's place in the chunks.
    block: usize,
    ahead: Ahead,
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
        self.ahead.fetch::<F, I>(isa, self.block, slice);
        let group = slice * 16 / F::GROUP;
        let scale = if F::WIDE {
            self.scales[group / 4].to_scale(group % 4, F::SIGNED_SCALES)
        } else {
            isa.ints(1).to_scale(0, false)
        };
        // Loops here would be copied sixteen times before the compiler unrolls them, and that triples the build time.
        let (run, first) = (const { run_length::<F, I>(4) }, (self.block * slices + slice) % 16 * 4);
        macro_rules! multiply {
            ($token:expr) => {
                let mut running = isa.ints(0);
                unroll!(j in [0, 1, 2, 3] {
                    let before = if j % run == 0 { isa.ints(0) } else { running };
                    running = before.dot(codes[j], isa.ints(self.chunks[$token].codes[first + j]), F::SIGNED);
                    if (j + 1) % run == 0 {
                        self.sums[$token] = self.sums[$token].add_scaled(running, scale);
                    }
                });
            };
        }
        multiply!(0);
        if const { T == 2 } {
            multiply!(T - 1);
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
pub(super) fn run<F: Format, I: Isa, const T: usize>(isa: I, task: &Task, inputs: &[Chunk]) {
    assert!(const { T == 1 || T == 2 && I::LANES > 1 });
    let (zero, per_chunk) = (isa.ints(0), CHUNK / F::VALUES);
    let product = task.product;
    let blocks = product.matrix.columns / F::VALUES;
    for (set, first) in task.sets.clone().flat_map(|set| (0..product.tokens.len() / T).map(move |tile| (set, tile * T)))
    {
        let set = product.set(set, I::LANES);
        let rows = product.rows(set, 0..I::LANES);
        let mut totals = [isa.floats(0.0); T];
        for chunk in 0..blocks.div_ceil(per_chunk) {
            let Some(chunks) = inputs[chunk * task.all_tokens + product.tokens.start + first..].first_chunk() else {
                unreachable!("the inputs hold every token");
            };
            for block in 0..per_chunk.min(blocks - chunk * per_chunk) {
                let mut multiplier = Multiplier::<F, I, T> {
                    isa,
                    chunks,
                    block: block % per_chunk,
                    ahead: Ahead::new::<F>(rows, set, chunk),
                    scales: [zero; 4],
                    sum_weights: [zero; 8],
                    sums: [zero; T],
                    totals,
                    format: PhantomData,
                };
                F::unpack(isa, rows.columns((chunk * per_chunk + block) * F::BYTES, F::BYTES), &mut multiplier);
                totals = multiplier.totals;
            }
        }
        for (token, total) in (first..).zip(totals) {
            let mut values = [0.0; MAX_LANES];
            total.store(&mut values);
            product.write(token, set, &values[..I::LANES]);
        }
    }
}
