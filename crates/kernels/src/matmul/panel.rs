//! The product with many tokens, which is bound by arithmetic.
//!
//! 256 columns of two vectors of rows are unpacked into a panel of a few kilobytes that stays in the first-level
//! cache. Tiles of four tokens then stream past it, four inputs at a time broadcast across the rows.

use std::marker::PhantomData;
use std::slice::{from_mut, from_ref};

use super::inputs::{CHUNK, Chunk};
use super::task::Task;
use super::{close_span, each_block, run_length, second_term, sum_weights};
use crate::formats::{Format, Sink, unroll};
use crate::isa::{Floats, Ints, Isa, MAX_LANES};

/// Tokens are taken this many at a time, which bounds the totals kept on the stack.
const TOKEN_BLOCK: usize = 256;

/// One vector of rows, unpacked.
#[derive(Clone, Copy)]
struct Half<I: Isa> {
    codes: [I::Ints; 64],
    scales: [I::Ints; 16],
    sum_weights: [I::Ints; 8],
    steps: [[I::Floats; 2]; 16],
}

/// Stores one block in a [`Half`].
struct Filler<'a, F, I: Isa> {
    half: &'a mut Half<I>,
    /// The block's place in the panel.
    block: usize,
    format: PhantomData<F>,
}

impl<F: Format, I: Isa> Sink<I> for Filler<'_, F, I> {
    #[inline(always)]
    fn scales(&mut self, quad: usize, scales: I::Ints) {
        for index in 0..4 {
            self.half.scales[4 * quad + index] = scales.to_scale(index, F::SIGNED_SCALES);
        }
        if !F::HAS_MINS {
            self.mins(quad, scales);
        }
    }

    #[inline(always)]
    fn mins(&mut self, quad: usize, mins: I::Ints) {
        [self.half.sum_weights[2 * quad], self.half.sum_weights[2 * quad + 1]] = sum_weights::<F, _>(mins);
    }

    #[inline(always)]
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]) {
        let ([a, b], [c, d]) = (Ints::interleave([codes[0], codes[1]]), Ints::interleave([codes[2], codes[3]]));
        let codes = if I::DOTS_TWO { [a, b, c, d] } else { codes };
        self.half.codes.as_chunks_mut().0[(self.block * F::VALUES / 16 + slice) % 16] = codes;
    }

    #[inline(always)]
    fn steps(&mut self, span: usize, steps: [I::Floats; 2]) {
        self.half.steps[(self.block * F::VALUES / F::SPAN + span) % 16] = steps;
    }
}

/// The cache lines of the next set that are due to be prefetched. Asking for a few at a time, from inside the tiles,
/// lets memory and arithmetic overlap when there are too few tokens for either to dominate.
struct Ahead {
    next: *const u8,
    end: *const u8,
}

impl Ahead {
    #[inline(always)]
    fn fetch(&mut self, isa: impl Isa, lines: usize) {
        if self.next < self.end {
            for line in 0..lines {
                isa.prefetch(self.next.wrapping_add(64 * line));
            }
            self.next = self.next.wrapping_add(64 * lines);
        }
    }
}

/// Sums as many words from `start` on as cannot overflow, and adds them, scaled, to `sums`.
#[inline(always)]
fn add_run<F: Format, I: Isa, const T: usize>(
    isa: I,
    panel: &[Half<I>; 2],
    chunks: &[Chunk],
    start: usize,
    scales: [I::Ints; 2],
    sums: &mut [[I::Ints; 2]],
) {
    let mut running = [[isa.ints(0); 2]; T];
    if const { I::DOTS_TWO } {
        for (tokens, running) in chunks.chunks(2).zip(running.chunks_mut(2)) {
            for (side, half) in panel.iter().enumerate() {
                let mut mixed = [isa.ints(0); 2];
                for word in (start..start + F::GROUP / 4).step_by(2) {
                    // A token without a partner is paired with itself.
                    let (a, b) = (&tokens[0].codes[word..], &tokens[tokens.len() - 1].codes[word..]);
                    mixed = Ints::dot_two(
                        mixed,
                        [half.codes[word], half.codes[word + 1]],
                        [[a[0], a[1]], [b[0], b[1]]],
                        F::SIGNED,
                    );
                }
                for (running, sum) in running.iter_mut().zip(Ints::separate(mixed)) {
                    running[side] = sum;
                }
            }
        }
    }
    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
        if const { !I::DOTS_TWO } && step < const { run_length::<F, I>(F::GROUP / 4) } {
            let codes = [panel[0].codes[start + step], panel[1].codes[start + step]];
            for (running, chunk) in running.iter_mut().zip(chunks) {
                let inputs = isa.ints(chunk.codes[start + step]);
                *running = [running[0].dot(codes[0], inputs, F::SIGNED), running[1].dot(codes[1], inputs, F::SIGNED)];
            }
        }
    });
    for (sums, running) in sums.iter_mut().zip(running) {
        *sums = [sums[0].add_scaled(running[0], scales[0]), sums[1].add_scaled(running[1], scales[1])];
    }
}

/// Adds the first `spans` spans of the panel to the totals of `T` tokens.
#[inline(always)]
fn tile<F: Format, I: Isa, const T: usize>(
    isa: I,
    panel: &[Half<I>; 2],
    spans: usize,
    chunks: &[Chunk],
    totals: &mut [[I::Floats; 2]],
    ahead: &mut Ahead,
) {
    let (chunks, totals, zero) = (&chunks[..T], &mut totals[..T], isa.ints(0));
    let (run, groups) = (const { run_length::<F, I>(F::GROUP / 4) }, F::SPAN / F::GROUP);
    let unit = isa.ints(1).to_scale(0, false);
    for span in 0..spans.min(CHUNK / F::SPAN) {
        let mut sums = [[zero; 2]; T];
        for group in span * groups..(span + 1) * groups {
            ahead.fetch(isa, (2 * I::LANES * F::BYTES * F::GROUP / F::VALUES).div_ceil(64));
            let scales = if F::WIDE { [panel[0].scales[group], panel[1].scales[group]] } else { [unit; 2] };
            // Registers hold either the running sums of all tokens or their scaled sums. Long runs choose the first.
            for start in (0..F::GROUP / 4 / run).map(|part| group * F::GROUP / 4 + part * run) {
                if const { run_length::<F, I>(F::GROUP / 4) > 2 } {
                    add_run::<F, I, T>(isa, panel, chunks, start, scales, &mut sums);
                    std::hint::black_box(&mut sums);
                } else {
                    for (chunk, sums) in chunks.iter().zip(&mut sums) {
                        add_run::<F, I, 1>(isa, panel, from_ref(chunk), start, scales, from_mut(sums));
                    }
                }
            }
        }
        for (token, chunk) in chunks.iter().enumerate() {
            for (side, half) in panel.iter().enumerate() {
                let terms = [sums[token][side], second_term::<F, I>(isa, chunk, span, &half.sum_weights)];
                totals[token][side] =
                    close_span::<F, I>(isa, totals[token][side], terms, half.steps[span], chunk, span);
            }
        }
    }
}

#[inline(always)]
pub(super) fn run<F: Format, I: Isa>(isa: I, task: &Task, inputs: &[Chunk]) {
    assert!(const { I::LANES > 1 });
    // Clearing the totals of a whole token block would be a large part of a small product's time.
    const FEW: usize = 16;
    let (product, zero) = (task.product, [isa.floats(0.0); 2]);
    let (mut few, mut many);
    let totals: &mut [_] = if product.tokens.len() <= FEW {
        few = [zero; FEW];
        &mut few
    } else {
        many = [zero; TOKEN_BLOCK];
        &mut many
    };
    let ints = isa.ints(0);
    let mut panel = [Half::<I> { codes: [ints; 64], scales: [ints; 16], sum_weights: [ints; 8], steps: [zero; 16] }; 2];
    let (blocks, per_chunk) = (product.matrix.columns / F::VALUES, CHUNK / F::VALUES);
    for first in (0..product.tokens.len()).step_by(TOKEN_BLOCK) {
        let totals = &mut totals[..TOKEN_BLOCK.min(product.tokens.len() - first)];
        for set in task.sets.clone() {
            let set = task.set(set, 2 * I::LANES);
            let next = product.rows(set, 0..1).row(0).as_ptr().wrapping_add(set.distance);
            let mut ahead = Ahead { next, end: next };
            for chunk in 0..blocks.div_ceil(per_chunk) {
                let count = per_chunk.min(blocks - chunk * per_chunk);
                for (side, half) in panel.iter_mut().enumerate() {
                    let rows = product.rows(set, side * I::LANES..(side + 1) * I::LANES);
                    each_block!(F, rows, chunk, |place, bytes| {
                        let mut filler = Filler::<F, I> { half, block: place % per_chunk, format: PhantomData };
                        F::unpack(isa, bytes, &mut filler);
                    });
                }
                ahead.end = ahead.end.wrapping_add(2 * I::LANES * count * F::BYTES);
                let spans = count * F::VALUES / F::SPAN;
                let chunks = &inputs[chunk * task.all_tokens + product.tokens.start + first..][..totals.len()];
                for (index, (chunks, totals)) in chunks.chunks(4).zip(totals.chunks_mut(4)).enumerate() {
                    if (chunk + 1) * per_chunk >= blocks {
                        for token in 0..4 {
                            product.prefetch_output(isa, first + 4 * index + token, set, 2 * I::LANES);
                        }
                    }
                    if chunks.len() == 4 {
                        tile::<F, I, 4>(isa, &panel, spans, chunks, totals, &mut ahead);
                        continue;
                    }
                    let pair = chunks.len() & 2;
                    if pair > 0 {
                        tile::<F, I, 2>(isa, &panel, spans, chunks, totals, &mut ahead);
                    }
                    if chunks.len() > pair {
                        tile::<F, I, 1>(isa, &panel, spans, &chunks[pair..], &mut totals[pair..], &mut ahead);
                    }
                }
            }
            for (token, total) in (first..).zip(totals.iter_mut()) {
                let mut values = [0.0; 2 * MAX_LANES];
                total[0].store(&mut values);
                total[1].store(&mut values[I::LANES..]);
                product.write(token, set, &std::hint::black_box(&values)[..2 * I::LANES]);
                *total = zero;
            }
        }
    }
}
