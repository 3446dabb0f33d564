//! Matmul with float weights, in float32.
//!
//! Both kernels sum in one order. The columns are cut into strips of 1,024. Within a strip, partial sum `p` of 16
//! takes columns `p`, `p + 16` and so on, and the partial sums are then added to the total, first to last.
//!
//! In the GEMV the partial sums are the lanes of a vector, or of several narrower ones. The GEMM transposes the
//! weights so that each lane holds a row, and computes one partial sum after another.

use super::PANEL_SETS;
use super::task::{MatmulTask, PanelPrefetcher, Prefetcher};
use crate::formats::float::{Element, F32, with_element};
use crate::isa::{Floats, Ints, Isa, MAX_LANES, StridedRows};
use crate::{AlignedBuffer, unroll};

const PARTS: usize = MAX_LANES;
/// The most columns in a partial sum.
const STEPS: usize = 64;
const STRIP: usize = PARTS * STEPS;
const TILE_TOKENS: usize = 6;
/// The GEMV multiplies this many tokens with a strip while it is in the L1 cache.
const GEMV_TOKENS: usize = 16;

/// Multiplies each of the task's rows of `x` by its sets of `float_gemv_rows` rows.
#[inline(always)]
pub fn gemv<I: Isa>(isa: I, task: &MatmulTask, x: &[f32]) {
    with_element!(task.weights.kind, E => if const { I::TILES.float_gemv_rows == 8 } {
        gemv_of::<E, I, 8>(isa, task, x)
    } else {
        gemv_of::<E, I, 4>(isa, task, x)
    })
}

#[inline(always)]
fn gemv_of<E: Element, I: Isa, const R: usize>(isa: I, task: &MatmulTask, x: &[f32]) {
    let (columns, mut prefetcher) = (task.weights.columns, Prefetcher::new(R, 64));
    let x = &x[task.inputs.start * columns..task.inputs.end * columns];
    for (block, x) in x.chunks(GEMV_TOKENS * columns).enumerate() {
        let tokens = x.len() / columns;
        for set in task.sets.clone() {
            let set = task.set(set, R);
            let (rows, mut totals) = (task.rows(set, R), [[0.0; R]; GEMV_TOKENS]);
            prefetcher.begin(task, set);
            for first in (0..columns).step_by(STRIP) {
                let width = STRIP.min(columns - first);
                let strip = rows.columns(first * E::BYTES, width * E::BYTES);
                // Several tokens share the prefetching of the next strip, so that memory is busy all the while.
                let start = (if tokens > 1 { first + width } else { first }) * E::BYTES;
                let each_line = 64_usize.div_ceil(tokens);
                for (token, x) in x.chunks_exact(columns).enumerate() {
                    let progress = PrefetchProgress {
                        prefetcher: &prefetcher,
                        passed: start + token * width * E::BYTES * each_line / 64,
                        each_line,
                    };
                    add_strip::<E, I, R>(isa, strip, &x[first..][..width], progress, &mut totals[token]);
                }
            }
            for (token, totals) in (block * GEMV_TOKENS..).zip(&totals[..tokens]) {
                task.write(token, set, totals);
            }
        }
    }
}

/// How far the prefetches have come in each row, and how many bytes they advance with each line that is multiplied.
struct PrefetchProgress<'a> {
    prefetcher: &'a Prefetcher,
    passed: usize,
    each_line: usize,
}

#[inline(always)]
fn add_strip<E: Element, I: Isa, const R: usize>(
    isa: I,
    rows: StridedRows,
    x: &[f32],
    mut progress: PrefetchProgress,
    totals: &mut [f32; R],
) {
    let (line, mut sums) = (64 / E::BYTES, [[isa.floats(0.0); PARTS]; R]);
    for index in 0..x.len() / line {
        let round = progress.prefetcher.round(progress.passed);
        progress.passed += progress.each_line;
        if progress.passed % 64 < progress.each_line {
            for row in 0..R {
                progress.prefetcher.fetch(isa, round, row, 0);
            }
        }
        add_line::<E, I, R>(isa, rows.columns(64 * index, 64), &x[index * line..][..line], &mut sums);
    }
    let rest = &x[x.len() / line * line..];
    if !rest.is_empty() {
        let (mut weights, mut inputs) = ([[0; 64]; R], [0.0; 64]);
        copy_ends(rows, rest.len() * E::BYTES, &mut weights);
        inputs[..rest.len()].copy_from_slice(rest);
        add_line::<E, I, R>(isa, StridedRows::new(weights.as_flattened(), 64, R, 64), &inputs[..line], &mut sums);
    }
    let mut parts = [[0.0; PARTS]; R];
    for row in 0..R {
        for vector in 0..PARTS / I::LANES {
            sums[row][vector].store(&mut parts[row][vector * I::LANES..]);
        }
    }
    // Through memory, each part is one load. Taken from a register, it would cost shuffles.
    let parts = std::hint::black_box(&parts);
    for row in 0..R {
        for part in parts[row] {
            totals[row] += part;
        }
    }
}

/// Adds the products with 64 bytes of each row.
#[inline(always)]
fn add_line<E: Element, I: Isa, const R: usize>(
    isa: I,
    rows: StridedRows,
    x: &[f32],
    sums: &mut [[I::Floats; PARTS]; R],
) {
    for vector in 0..64 / E::BYTES / I::LANES {
        let (inputs, part) = (isa.load(&x[vector * I::LANES..]), vector % (PARTS / I::LANES));
        let rows = rows.columns(vector * I::LANES * E::BYTES, I::LANES * E::BYTES);
        for (row, sums) in sums.iter_mut().enumerate() {
            sums[part] = E::load(isa, rows.row(row)).mul_add(inputs, sums[part]);
        }
    }
}

/// Copies the last `bytes` of each row to the start of a buffer of zeros.
#[inline(always)]
fn copy_ends(rows: StridedRows, bytes: usize, out: &mut [[u8; 64]]) {
    for (row, out) in out.iter_mut().enumerate() {
        out[..bytes].copy_from_slice(&rows.row(row)[rows.width() - bytes..]);
    }
}

/// The length of a row of inputs after [`pack`]. The padding keeps the rows in different sets of the cache.
pub fn packed_len(columns: usize) -> usize {
    columns.next_multiple_of(STRIP) + STEPS
}

/// Puts a row of inputs in the order that the GEMM reads: `[strip][part][step]`.
#[inline(always)]
pub fn pack<I: Isa>(isa: I, row: &[f32], out: &mut [f32]) {
    let mut padded;
    for (mut strip, out) in row.chunks(STRIP).zip(out.chunks_exact_mut(STRIP)) {
        let steps = strip.len().div_ceil(PARTS);
        if strip.len() < STRIP {
            padded = [0.0; STRIP];
            padded[..strip.len()].copy_from_slice(strip);
            strip = &padded;
        }
        for step in (0..steps).step_by(I::LANES) {
            let rows = StridedRows::of_floats(&strip[step * PARTS..], PARTS, I::LANES, PARTS);
            for quad in 0..PARTS / 4 {
                for (index, words) in isa.load_transposed(rows, 16 * quad).into_iter().enumerate() {
                    words.as_floats().store(&mut out[(4 * quad + index) * STEPS + step..]);
                }
            }
        }
    }
}

/// Multiplies the task's rows of `packed` inputs by its sets of one row for each lane.
#[inline(always)]
pub fn gemm<I: Isa>(isa: I, task: &MatmulTask, packed: &[f32], scratch: &mut AlignedBuffer) {
    if const { I::TILES.float_gemm_vectors == 4 } {
        gemm_of::<I, 4>(isa, task, packed, scratch)
    } else {
        gemm_of::<I, 2>(isa, task, packed, scratch)
    }
}

/// The weights of one partial sum, as bits. The last step is padding, as in [`packed_len`].
type Part<V> = [[V; PANEL_SETS]; STEPS + 1];

#[inline(always)]
fn gemm_of<I: Isa, const R: usize>(isa: I, task: &MatmulTask, packed: &[f32], scratch: &mut AlignedBuffer) {
    let (tokens, columns) = (task.inputs.len(), task.weights.columns);
    let scratch = isa.vectors(scratch.resize((PARTS * (STEPS + 1) + tokens) * PANEL_SETS * I::LANES));
    let (panel, totals) = scratch.as_chunks_mut::<PANEL_SETS>().0.split_at_mut(PARTS * (STEPS + 1));
    let panel: &mut [Part<I::Ints>; PARTS] = panel.as_chunks_mut().0.first_chunk_mut().expect("it was sized so");
    let stride = packed_len(columns);
    let packed = &packed[task.inputs.start * stride..];
    for first in task.sets.clone().step_by(PANEL_SETS) {
        let sets = PANEL_SETS.min(task.sets.end - first);
        let mut next = PanelPrefetcher::new(task, task.set(first, I::LANES), sets * I::LANES);
        totals.fill([isa.ints(0); PANEL_SETS]);
        for column in (0..columns).step_by(STRIP) {
            let width = STRIP.min(columns - column);
            let steps = width.div_ceil(PARTS);
            // The last row set is repeated to fill its tile. Stale values there could be slow subnormals.
            for set in 0..sets.next_multiple_of(R) {
                let rows = task.rows(task.set(first + set.min(sets - 1), I::LANES), I::LANES);
                with_element!(task.weights.kind, E => {
                    transpose::<E, I>(isa, rows.columns(column * E::BYTES, width * E::BYTES), set, panel)
                });
            }
            let tiles = PARTS * sets.div_ceil(R) * (tokens / TILE_TOKENS + (tokens % TILE_TOKENS).div_ceil(2));
            next.schedule(
                sets * I::LANES * width * (task.weights.row_bytes / columns),
                tiles,
                steps.div_ceil(STEPS_PER_FETCH),
            );
            for (part, weights) in panel.iter().enumerate() {
                let (weights, mut token) = (&weights[..steps], 0);
                while token < tokens {
                    let inputs = &packed[token * stride + column + part * STEPS..];
                    let totals = &mut totals[token..];
                    let count = if totals.len() >= TILE_TOKENS { TILE_TOKENS } else { totals.len().min(2) };
                    for side in 0..sets.div_ceil(R).min(PANEL_SETS / R) {
                        let tile = Tile { isa, weights, side, inputs, stride, next: &mut next };
                        match count {
                            TILE_TOKENS => tile.add_to::<R, TILE_TOKENS>(totals),
                            2 => tile.add_to::<R, 2>(totals),
                            _ => tile.add_to::<R, 1>(totals),
                        }
                    }
                    token += count;
                }
            }
        }
        for (token, totals) in totals.iter().enumerate() {
            for (set, total) in (first..first + sets).zip(totals) {
                task.write_vector::<I>(token, task.set(set, I::LANES), total.as_floats());
            }
        }
    }
}

/// Widens one strip of a set's rows into the panel.
#[inline(always)]
#[expect(clippy::needless_range_loop, reason = "`step` is the second index")]
fn transpose<E: Element, I: Isa>(isa: I, rows: StridedRows, set: usize, panel: &mut [Part<I::Ints>; PARTS]) {
    let (step_bytes, per_word) = (PARTS * E::BYTES, 4 / E::BYTES);
    let mut ends;
    for step in 0..rows.width().div_ceil(step_bytes).min(STEPS) {
        let rows = if (step + 1) * step_bytes <= rows.width() {
            rows.columns(step * step_bytes, step_bytes)
        } else {
            ends = [[0; 64]; MAX_LANES];
            copy_ends(rows, rows.width() % step_bytes, &mut ends[..I::LANES]);
            StridedRows::new(ends.as_flattened(), 64, I::LANES, step_bytes)
        };
        for quad in 0..step_bytes / 16 {
            let words = isa.load_transposed(rows, 16 * quad);
            unroll!(j in [0, 1, 2, 3] {
                unroll!(index in [0, 1, 2, 3] {
                    if index < per_word {
                        panel[(4 * quad + j) * per_word + index][step][set] = E::extract::<I>(words[j], index).as_ints();
                    }
                });
            });
        }
    }
}

/// The steps that one cache line of inputs holds.
const STEPS_PER_FETCH: usize = 16;

/// One partial sum of some of the panel's sets, for the tokens whose rows of inputs begin `inputs`.
struct Tile<'a, I: Isa> {
    isa: I,
    weights: &'a [[I::Ints; PANEL_SETS]],
    /// Which of the panel's groups of sets it takes.
    side: usize,
    inputs: &'a [f32],
    stride: usize,
    next: &'a mut PanelPrefetcher,
}

impl<I: Isa> Tile<'_, I> {
    /// For `R` sets and `T` tokens.
    #[inline(always)]
    fn add_to<const R: usize, const T: usize>(self, totals: &mut [[I::Ints; PANEL_SETS]]) {
        let Self { isa, weights, side, inputs, stride, next } = self;
        next.fetch_for_tile(isa);
        let mut sums = [[isa.floats(0.0); R]; T];
        for (line, weights) in weights.chunks(STEPS_PER_FETCH).enumerate() {
            let inputs = StridedRows::of_floats(&inputs[line * STEPS_PER_FETCH..], stride, T, STEPS_PER_FETCH);
            next.fetch_for_step(isa);
            for token in 0..T {
                isa.prefetch(inputs.row(token).as_ptr().wrapping_add(T * inputs.stride()));
            }
            for (step, weights) in weights.iter().enumerate().take(STEPS_PER_FETCH) {
                let (weights, inputs) =
                    (weights.as_chunks::<R>().0[side], inputs.columns(step * F32::BYTES, F32::BYTES));
                for (token, sums) in sums.iter_mut().enumerate() {
                    let input = isa.floats(bytemuck::pod_read_unaligned(inputs.row(token)));
                    for set in 0..R {
                        sums[set] = weights[set].as_floats().mul_add(input, sums[set]);
                    }
                }
            }
        }
        for (totals, sums) in totals[..T].iter_mut().zip(sums) {
            for (total, sum) in totals.as_chunks_mut::<R>().0[side].iter_mut().zip(sums) {
                *total = (total.as_floats() + sum).as_ints();
            }
        }
    }
}
