//! GEMM: the matmul with many tokens, as in prefill. It is bound by arithmetic.
//!
//! 256 columns of a few vectors of rows are unpacked into a panel that stays in the L1 cache. Tiles of two
//! vectors and several tokens then pass over it, with four inputs at a time broadcast across the rows.

use std::marker::PhantomData;
use std::slice::{from_mut, from_ref};

use super::inputs::{CHUNK, Chunk};
use super::sums::{FitsI16, SpanEnd, accumulate_span, biased, run_length, start, subtracts_offset_last, sum_factors};
use super::task::{Kernel, MatmulTask, PanelPrefetcher};
use super::{PANEL_SETS, each_block};
use crate::formats::{Format, Sink};
use crate::isa::{Dot, Floats, Ints, Isa};
use crate::{AlignedBuffer, four, unroll};

pub const KERNEL: Kernel = Kernel::Gemm;

/// One vector of rows, unpacked: its parts start at the offsets below.
type Unpacked<V> = [V; UNPACKED];
const CODES: usize = 0;
const SCALES: usize = 64;
const SUM_FACTORS: usize = 80;
/// The bits of `d` and `dmin` for each span.
const BLOCK_SCALES: usize = 88;
const UNPACKED: usize = 120;

/// The float totals of one token, as bits.
type Totals<V> = [[V; 2]; PANEL_SETS / 2];

/// Stores one block in the panel.
struct PanelWriter<'a, F, I: Isa> {
    unpacked: &'a mut Unpacked<I::Ints>,
    /// The block's index in the panel.
    block: usize,
    format: PhantomData<F>,
}

impl<F: Format, I: Isa> Sink<I> for PanelWriter<'_, F, I> {
    #[inline(always)]
    fn scales(&mut self, quad: usize, scales: I::Ints) {
        let i16_rule = const { FitsI16::groups::<F, I>() };
        self.unpacked[SCALES..].as_chunks_mut().0[quad] = four!(|index| i16_rule.scale::<F, _>(scales, index));
        if const { subtracts_offset_last::<F, I>() } {
            self.mins(quad, scales);
        }
    }

    #[inline(always)]
    fn mins(&mut self, quad: usize, mins: I::Ints) {
        self.unpacked[SUM_FACTORS..].as_chunks_mut().0[quad] = sum_factors::<F, _>(mins);
    }

    #[inline(always)]
    fn codes(&mut self, slice: usize, codes: [I::Ints; 4]) {
        let mut codes = four!(|j| biased::<F, I>(codes[j]));
        if const { matches!(I::DOT, Dot::Matrix) } {
            let ([a, b], [c, d]) = (Ints::interleave([codes[0], codes[1]]), Ints::interleave([codes[2], codes[3]]));
            codes = [a, b, c, d];
        }
        self.unpacked[CODES..].as_chunks_mut().0[(self.block * F::VALUES / 16 + slice) % 16] = codes;
    }

    #[inline(always)]
    fn block_scales(&mut self, span: usize, block_scales: [I::Floats; 2]) {
        let at = BLOCK_SCALES + (self.block * F::VALUES / F::SPAN + span) % 16 * 2;
        self.unpacked[at] = block_scales[0].as_ints();
        if F::HAS_MINS {
            self.unpacked[at + 1] = block_scales[1].as_ints();
        }
    }
}

/// The accumulators of `T` tokens over one run of a group, from its word `first` on.
#[inline(always)]
fn run_sums<F: Format, I: Isa, const T: usize>(
    isa: I,
    panel: &[Unpacked<I::Ints>; 2],
    chunks: &[Chunk],
    group: usize,
    first: usize,
) -> [[I::Ints; 2]; T] {
    let run = const { run_length::<F, I>(F::GROUP / 4) };
    let word = group * F::GROUP / 4 + first;
    let codes = [&panel[0][CODES + word..][..run], &panel[1][CODES + word..][..run]];
    let mut accumulator = [[isa.ints(0); 2]; T];
    for (accumulator, chunk) in accumulator.iter_mut().zip(chunks) {
        *accumulator = [start::<F, I>(isa, chunk, word); 2];
    }
    if const { matches!(I::DOT, Dot::Matrix) } {
        for (tokens, accumulator) in chunks.chunks(2).zip(accumulator.chunks_mut(2)) {
            // A token without a partner is paired with itself.
            let last = tokens.len() - 1;
            for (side, codes) in codes.into_iter().enumerate() {
                let mut interleaved = Ints::interleave_tokens([accumulator[0][side], accumulator[last][side]]);
                for (slice, &codes) in (word / 4..).zip(codes.as_chunks().0) {
                    interleaved =
                        Ints::dot_two(interleaved, codes, [&tokens[0].codes[slice], &tokens[last].codes[slice]]);
                }
                [accumulator[0][side], accumulator[last][side]] = Ints::deinterleave_tokens(interleaved);
            }
        }
        return accumulator;
    }
    unroll!(step in [0, 1, 2, 3, 4, 5, 6, 7] {
        if step < run {
            for (accumulator, chunk) in accumulator.iter_mut().zip(chunks) {
                let inputs = &chunk.codes.as_flattened()[word..][..run][step / 4 * 4..];
                unroll!(side in [0, 1] {
                    accumulator[side] = accumulator[side].dot(codes[side][step], inputs, step % 4, F::SIGNED);
                });
            }
        }
    });
    accumulator
}

/// Adds one run of a group, scaled, to `sums`.
#[inline(always)]
fn add_run<F: Format, I: Isa, const T: usize>(
    isa: I,
    panel: &[Unpacked<I::Ints>; 2],
    chunks: &[Chunk],
    [group, first]: [usize; 2],
    fits_i16: bool,
    sums: &mut [[I::Ints; 2]],
) {
    let (i16_rule, accumulator) =
        (const { FitsI16::groups::<F, I>() }, run_sums::<F, I, T>(isa, panel, chunks, group, first));
    let scales = [panel[0][SCALES + group], panel[1][SCALES + group]];
    macro_rules! add_all {
        ($fits_i16:literal) => {
            for (sums, accumulator) in sums.iter_mut().zip(accumulator) {
                unroll!(side in [0, 1] {
                    sums[side] = i16_rule.add_run::<F, I>($fits_i16, sums[side], accumulator[side], scales[side]);
                });
            }
        };
    }
    if fits_i16 { add_all!(true) } else { add_all!(false) }
}

/// What the tiles of one chunk share.
struct Panel<'a, I: Isa> {
    isa: I,
    pairs: &'a [[Unpacked<I::Ints>; 2]],
    spans: usize,
    next: &'a mut PanelPrefetcher,
}

impl<I: Isa> Panel<'_, I> {
    /// Adds the panel's products with `T` tokens to their totals.
    #[inline(always)]
    fn tiles<F: Format, const T: usize>(&mut self, chunks: &[Chunk], totals: &mut [Totals<I::Ints>]) {
        let (chunks, totals) = (&chunks[..T], &mut totals[..T]);
        let fits_i16 = const { FitsI16::groups::<F, I>() }.holds_for(chunks);
        for (pair, panel) in self.pairs.iter().enumerate().take(PANEL_SETS / 2) {
            self.next.fetch_for_tile(self.isa);
            // Without scaled sums, 32 registers have room for the totals.
            let holds_totals = const { !F::IS_SUPER_BLOCK && I::TILES.sums_in_registers };
            let mut held = [[self.isa.ints(0); 2]; T];
            for (held, totals) in held.iter_mut().zip(&*totals).filter(|_| holds_totals) {
                *held = totals[pair];
            }
            for span in 0..if F::IS_SUPER_BLOCK { 1 } else { self.spans.min(CHUNK / F::SPAN) } {
                let sums = self.span_sums::<F, T>(panel, chunks, span, fits_i16, pair);
                let ends = [span_end::<I>(&panel[0], span), span_end::<I>(&panel[1], span)];
                unroll!(token in [0, 1, 2, 3, 4, 5] {
                    if token < T {
                        let totals = if holds_totals { &mut held[token] } else { &mut totals[token][pair] };
                        *totals = accumulate::<F, I>(*totals, sums[token], &ends, &chunks[token], span);
                    }
                });
            }
            for (held, totals) in held.into_iter().zip(&mut *totals).filter(|_| holds_totals) {
                totals[pair] = held;
            }
        }
    }

    #[inline(always)]
    fn span_sums<F: Format, const T: usize>(
        &mut self,
        panel: &[Unpacked<I::Ints>; 2],
        chunks: &[Chunk],
        span: usize,
        fits_i16: bool,
        pair: usize,
    ) -> [[I::Ints; 2]; T] {
        let (isa, run, groups) = (self.isa, const { run_length::<F, I>(F::GROUP / 4) }, F::SPAN / F::GROUP);
        let mut sums = [[isa.ints(0); 2]; T];
        for group in span * groups..(span + 1) * groups {
            self.next.fetch_for_step(isa);
            prefetch_next_inputs::<F, I, T>(isa, chunks, pair * (CHUNK / F::GROUP) + group);
            for part in 0..F::GROUP / 4 / run {
                let place = [group, part * run];
                // Sixteen registers can hold the tokens' accumulators or their scaled sums, not both. With long runs
                // the accumulators get them.
                if const { run_length::<F, I>(F::GROUP / 4) > 2 } {
                    add_run::<F, I, T>(isa, panel, chunks, place, fits_i16, &mut sums);
                    if !I::TILES.sums_in_registers && (F::IS_SUPER_BLOCK || run < F::GROUP / 4) {
                        std::hint::black_box(&mut sums);
                    }
                } else {
                    for (chunk, sums) in chunks.iter().zip(&mut sums) {
                        add_run::<F, I, 1>(isa, panel, from_ref(chunk), place, fits_i16, from_mut(sums));
                    }
                }
            }
        }
        sums
    }
}

/// Prefetches part of the next tile's inputs, which follow `chunks`. It is called in each step of this tile.
#[inline(always)]
fn prefetch_next_inputs<F: Format, I: Isa, const T: usize>(isa: I, chunks: &[Chunk], step: usize) {
    let lines = const { (T * size_of::<Chunk>()).div_ceil(64 * (PANEL_SETS / 2) * (CHUNK / F::GROUP)) };
    let first = chunks.as_ptr_range().end.cast::<u8>().wrapping_add(64 * lines * step);
    for line in 0..lines {
        isa.prefetch(first.wrapping_add(64 * line));
    }
}

#[inline(always)]
fn span_end<I: Isa>(unpacked: &Unpacked<I::Ints>, span: usize) -> SpanEnd<I> {
    SpanEnd {
        block_scales: [
            unpacked[BLOCK_SCALES + 2 * span].as_floats(),
            unpacked[BLOCK_SCALES + 2 * span + 1].as_floats(),
        ],
        sum_factors: unpacked[SUM_FACTORS..].as_chunks().0[0],
    }
}

/// One token's totals after a span.
#[inline(always)]
fn accumulate<F: Format, I: Isa>(
    totals: [I::Ints; 2],
    sums: [I::Ints; 2],
    ends: &[SpanEnd<I>; 2],
    chunk: &Chunk,
    span: usize,
) -> [I::Ints; 2] {
    [
        accumulate_span::<F, I>(totals[0].as_floats(), sums[0], &ends[0], chunk, span).as_ints(),
        accumulate_span::<F, I>(totals[1].as_floats(), sums[1], &ends[1], chunk, span).as_ints(),
    ]
}

#[inline(always)]
pub fn run<F: Format, I: Isa>(isa: I, task: &MatmulTask, inputs: &[Chunk], scratch: &mut AlignedBuffer) {
    let (tokens, tile_tokens) = (task.inputs.len(), I::TILES.gemm_tokens);
    let scratch = isa.vectors(scratch.resize(PANEL_SETS * (UNPACKED + tokens) * I::LANES));
    let (unpacked, totals) = scratch.split_at_mut(PANEL_SETS * UNPACKED);
    let unpacked: &mut [Unpacked<I::Ints>] = unpacked.as_chunks_mut().0;
    let totals: &mut [Totals<I::Ints>] = totals.as_chunks_mut().0.as_chunks_mut().0;
    let (blocks, per_chunk) = (task.weights.columns / F::VALUES, CHUNK / F::VALUES);
    let tiles = tokens / tile_tokens + (tokens % tile_tokens).div_ceil(2);
    for first in task.sets.clone().step_by(PANEL_SETS) {
        let sets = PANEL_SETS.min(task.sets.end - first);
        let mut next = PanelPrefetcher::new(task, task.set(first, I::LANES), sets * I::LANES);
        totals.fill([[isa.ints(0); 2]; PANEL_SETS / 2]);
        for chunk in 0..blocks.div_ceil(per_chunk) {
            let count = per_chunk.min(blocks - chunk * per_chunk);
            // A last set that has no partner is paired with itself. Stale values there could be slow subnormals.
            for (set, unpacked) in unpacked[..sets.next_multiple_of(2)].iter_mut().enumerate() {
                let rows = task.rows(task.set(first + set.min(sets - 1), I::LANES), I::LANES);
                each_block!(F, rows, chunk, |place, bytes| {
                    let mut writer = PanelWriter::<F, I> { unpacked, block: place % per_chunk, format: PhantomData };
                    F::unpack(isa, bytes, &mut writer);
                });
            }
            let pairs = &unpacked.as_chunks().0[..sets.div_ceil(2)];
            next.schedule(sets * I::LANES * count * F::BYTES, tiles * pairs.len(), count * F::VALUES / F::GROUP);
            let mut panel = Panel { isa, pairs, spans: count * F::VALUES / F::SPAN, next: &mut next };
            let chunks = &inputs[chunk * task.all_inputs + task.inputs.start..][..tokens];
            let mut token = 0;
            while token < tokens {
                let (chunks, totals) = (&chunks[token..], &mut totals[token..]);
                if (chunk + 1) * per_chunk >= blocks {
                    for token in token..token + tile_tokens {
                        task.prefetch_output(isa, token, task.set(first, I::LANES), PANEL_SETS * I::LANES);
                    }
                }
                if chunks.len() >= tile_tokens {
                    if const { I::TILES.gemm_tokens == 6 } {
                        panel.tiles::<F, 6>(chunks, totals);
                    } else {
                        panel.tiles::<F, 4>(chunks, totals);
                    }
                    token += tile_tokens;
                } else if chunks.len() >= 2 {
                    panel.tiles::<F, 2>(chunks, totals);
                    token += 2;
                } else {
                    panel.tiles::<F, 1>(chunks, totals);
                    token += 1;
                }
            }
        }
        for (token, terms) in totals.chunks_exact(task.terms).enumerate() {
            for set in 0..sets {
                let mut total = terms[0].as_flattened()[set].as_floats();
                for term in &terms[1..] {
                    total = total + term.as_flattened()[set].as_floats();
                }
                task.write_vector::<I>(token, task.set(first + set, I::LANES), total);
            }
        }
    }
}
