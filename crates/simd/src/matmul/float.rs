//! The product with unquantized weights, in float32.
//!
//! Both kernels sum in one order. The columns are cut into strips of 1,024. Within a strip, partial sum `p` of 16
//! takes columns `p`, `p + 16` and so on, and the partial sums are then added to the total, first to last.
//!
//! In the GEMV the partial sums are the lanes of a vector, or of several narrower ones. The GEMM transposes the
//! weights so that each lane holds a row, and computes one partial sum after another.

use super::task::{NextPanel, Streams, Task};
use crate::formats::float::{Element, F32, with_element};
use crate::isa::{Floats, Ints, Isa, MAX_LANES, Rows};
use crate::{grown, unroll};

const PARTS: usize = MAX_LANES;
/// The most columns in a partial sum.
const STEPS: usize = 64;
const STRIP: usize = PARTS * STEPS;
const TILE_TOKENS: usize = 6;

/// Multiplies each of the task's rows of `x` by its sets of `float_gemv_rows` rows.
#[inline(always)]
pub fn gemv<I: Isa>(isa: I, task: &Task, x: &[f32]) {
    with_element!(task.weights.kind, E => if const { I::TILES.float_gemv_rows == 8 } {
        gemv_of::<E, I, 8>(isa, task, x)
    } else {
        gemv_of::<E, I, 4>(isa, task, x)
    })
}

#[inline(always)]
fn gemv_of<E: Element, I: Isa, const R: usize>(isa: I, task: &Task, x: &[f32]) {
    let (columns, line) = (task.weights.columns, 64 / E::BYTES);
    let mut streams = Streams::new(R, 64);
    for set in task.sets.clone() {
        let set = task.set(set, R);
        let rows = task.rows(set, R);
        streams.begin(task, set);
        for (token, x) in x.chunks_exact(columns).skip(task.inputs.start).take(task.inputs.len()).enumerate() {
            let mut totals = [0.0; R];
            for (first, x) in (0..).step_by(STRIP).zip(x.chunks(STRIP)) {
                let mut sums = [[isa.floats(0.0); PARTS]; R];
                let mut lines = x.chunks_exact(line);
                for (column, x) in (first..).step_by(line).zip(&mut lines) {
                    let round = streams.round(column * E::BYTES);
                    for row in 0..R {
                        streams.fetch(isa, round, row, 0);
                    }
                    add_line::<E, I, R>(isa, rows.columns(column * E::BYTES, 64), x, &mut sums);
                }
                let rest = lines.remainder();
                if !rest.is_empty() {
                    let (mut weights, mut inputs) = ([[0; 64]; R], [0.0; 32]);
                    copy_ends(rows, rest.len() * E::BYTES, &mut weights);
                    inputs[..rest.len()].copy_from_slice(rest);
                    add_line::<E, I, R>(isa, Rows::new(weights.as_flattened(), 64, R, 64), &inputs[..line], &mut sums);
                }
                let mut parts = [[0.0; PARTS]; R];
                for row in 0..R {
                    for vector in 0..PARTS / I::LANES {
                        sums[row][vector].store(&mut parts[row][vector * I::LANES..]);
                    }
                }
                // Through memory, each part is one load. Taken from a register, it would cost shuffles.
                for (total, parts) in totals.iter_mut().zip(std::hint::black_box(&parts)) {
                    for part in parts {
                        *total += part;
                    }
                }
            }
            task.write(token, set, &totals);
        }
    }
}

/// Adds the products with 64 bytes of each row.
#[inline(always)]
fn add_line<E: Element, I: Isa, const R: usize>(isa: I, rows: Rows, x: &[f32], sums: &mut [[I::Floats; PARTS]; R]) {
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
fn copy_ends(rows: Rows, bytes: usize, out: &mut [[u8; 64]]) {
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
            let rows = Rows::of_floats(&strip[step * PARTS..], PARTS, I::LANES, PARTS);
            for quad in 0..PARTS / 4 {
                for (index, words) in isa.load_across(rows, 16 * quad).into_iter().enumerate() {
                    words.as_floats().store(&mut out[(4 * quad + index) * STEPS + step..]);
                }
            }
        }
    }
}

/// Multiplies the task's rows of `packed` inputs by its sets of one row for each lane.
#[inline(always)]
pub fn gemm<I: Isa>(isa: I, task: &Task, packed: &[f32], scratch: &mut Vec<f32>) {
    if const { I::TILES.float_gemm_vectors == 4 } {
        gemm_of::<I, 4>(isa, task, packed, scratch)
    } else {
        gemm_of::<I, 2>(isa, task, packed, scratch)
    }
}

/// The weights of one partial sum, as bits. The last step is padding, as in [`packed_len`].
type Part<V, const R: usize> = [[V; R]; STEPS + 1];

#[inline(always)]
fn gemm_of<I: Isa, const R: usize>(isa: I, task: &Task, packed: &[f32], scratch: &mut Vec<f32>) {
    let (tokens, columns) = (task.inputs.len(), task.weights.columns);
    let scratch = isa.vectors(grown(scratch, (PARTS * (STEPS + 1) + tokens) * R * I::LANES));
    let (panel, totals) = scratch.as_chunks_mut::<R>().0.split_at_mut(PARTS * (STEPS + 1));
    let panel: &mut [Part<I::Ints, R>; PARTS] = panel.as_chunks_mut().0.first_chunk_mut().expect("it was sized so");
    let stride = packed_len(columns);
    let packed = &packed[task.inputs.start * stride..];
    for first in task.sets.clone().step_by(R) {
        // Vectors beyond the last set are multiplied with what was left in the panel, and dropped.
        let sets = R.min(task.sets.end - first);
        let mut next = NextPanel::new(task, task.set(first, I::LANES), sets * I::LANES);
        totals.fill([isa.ints(0); R]);
        for column in (0..columns).step_by(STRIP) {
            let width = STRIP.min(columns - column);
            let steps = width.div_ceil(PARTS);
            for set in 0..sets {
                let rows = task.rows(task.set(first + set, I::LANES), I::LANES);
                with_element!(task.weights.kind, E => {
                    transpose::<E, I, R>(isa, rows.columns(column * E::BYTES, width * E::BYTES), set, panel)
                });
            }
            let tiles = PARTS * (tokens / TILE_TOKENS + (tokens % TILE_TOKENS).div_ceil(2));
            next.spread(
                sets * I::LANES * width * (task.weights.row_bytes / columns),
                tiles,
                steps.div_ceil(STEPS_PER_FETCH),
            );
            for (part, weights) in panel.iter().enumerate() {
                let (weights, mut token) = (&weights[..steps], 0);
                while token < tokens {
                    let inputs = &packed[token * stride + column + part * STEPS..];
                    let totals = &mut totals[token..];
                    token += match totals.len() {
                        TILE_TOKENS.. => tile::<I, R, TILE_TOKENS>(isa, weights, inputs, stride, totals, &mut next),
                        2.. => tile::<I, R, 2>(isa, weights, inputs, stride, totals, &mut next),
                        _ => tile::<I, R, 1>(isa, weights, inputs, stride, totals, &mut next),
                    };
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
fn transpose<E: Element, I: Isa, const R: usize>(
    isa: I,
    rows: Rows,
    set: usize,
    panel: &mut [Part<I::Ints, R>; PARTS],
) {
    let (step_bytes, per_word) = (PARTS * E::BYTES, 4 / E::BYTES);
    let mut ends;
    for step in 0..rows.width().div_ceil(step_bytes).min(STEPS) {
        let rows = if (step + 1) * step_bytes <= rows.width() {
            rows.columns(step * step_bytes, step_bytes)
        } else {
            ends = [[0; 64]; MAX_LANES];
            copy_ends(rows, rows.width() % step_bytes, &mut ends[..I::LANES]);
            Rows::new(ends.as_flattened(), 64, I::LANES, step_bytes)
        };
        for quad in 0..step_bytes / 16 {
            let words = isa.load_across(rows, 16 * quad);
            unroll!(j in [0, 1, 2, 3] {
                for (index, values) in E::split::<I>(words[j]).into_iter().enumerate().take(per_word) {
                    panel[(4 * quad + j) * per_word + index][step][set] = values.as_ints();
                }
            });
        }
    }
}

/// The steps that one cache line of inputs holds.
const STEPS_PER_FETCH: usize = 16;

/// Adds one partial sum to the totals of `T` tokens, and returns `T`.
#[inline(always)]
fn tile<I: Isa, const R: usize, const T: usize>(
    isa: I,
    weights: &[[I::Ints; R]],
    inputs: &[f32],
    stride: usize,
    totals: &mut [[I::Ints; R]],
    next: &mut NextPanel,
) -> usize {
    next.fetch_for_tile(isa);
    let mut sums = [[isa.floats(0.0); R]; T];
    for (line, weights) in weights.chunks(STEPS_PER_FETCH).enumerate() {
        let inputs = Rows::of_floats(&inputs[line * STEPS_PER_FETCH..], stride, T, STEPS_PER_FETCH);
        next.fetch_for_step(isa);
        for token in 0..T {
            isa.prefetch(inputs.row(token).as_ptr().wrapping_add(T * inputs.stride()));
        }
        for (step, weights) in weights.iter().enumerate().take(STEPS_PER_FETCH) {
            let inputs = inputs.columns(step * F32::BYTES, F32::BYTES);
            for (token, sums) in sums.iter_mut().enumerate() {
                let input = isa.floats(bytemuck::pod_read_unaligned(inputs.row(token)));
                for (sum, weights) in sums.iter_mut().zip(weights) {
                    *sum = weights.as_floats().mul_add(input, *sum);
                }
            }
        }
    }
    for (totals, sums) in totals[..T].iter_mut().zip(sums) {
        for (total, sum) in totals.iter_mut().zip(sums) {
            *total = (total.as_floats() + sum).as_ints();
        }
    }
    T
}
