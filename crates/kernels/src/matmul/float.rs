//! The product in float32: for unquantized weights, and for packed ones in exact mode.
//!
//! Lanes run along a row, and are summed at its end. Each result's operations are the same in a tile of any shape.

use super::Task;
use crate::formats::float::{Element, F32, with_element};
use crate::formats::{self, unroll};
use crate::isa::{Floats, Isa, Level, Rows, dispatch};

/// The inputs that all of a task's rows meet before the next ones: few enough for the second-level cache.
const INPUT_BLOCK_BYTES: usize = 192 * 1024;

pub(super) fn run(level: Level, task: &Task, x: &[f32]) {
    let matrix = task.matrix;
    let x = &x[task.tokens.start * matrix.columns..task.tokens.end * matrix.columns];
    if super::is_wide(matrix.kind).is_none() {
        return with_element!(matrix.kind, E => dispatch!(level, |isa| product::<E, _>(isa, task, matrix.data, x)));
    }
    let mut expanded = vec![0.0; matrix.rows * matrix.columns];
    formats::expand(level, matrix.kind, matrix.data, &mut expanded);
    dispatch!(level, |isa| product::<F32, _>(isa, task, bytemuck::cast_slice(&expanded), x));
}

#[inline(always)]
fn product<E: Element, I: Isa>(isa: I, task: &Task, data: &[u8], x: &[f32]) {
    let (rows, columns, tokens) = (task.matrix.rows, task.matrix.columns, task.tokens.len());
    let block = (INPUT_BLOCK_BYTES / 4 / columns).max(1).next_multiple_of(3);
    for first in (0..tokens).step_by(block) {
        let (end, mut row) = (tokens.min(first + block), 0);
        while row < rows {
            let (data, height) = (&data[row * columns * E::BYTES..], if rows - row >= 4 { 4 } else { 1 });
            for token in (first..end).step_by(3) {
                let (x, at) = (&x[token * columns..], [token, row]);
                match (height, end - token) {
                    (4, 1) => tile::<E, I, 4, 1>(isa, task, data, x, at),
                    (4, 2) => tile::<E, I, 4, 2>(isa, task, data, x, at),
                    (4, _) => tile::<E, I, 4, 3>(isa, task, data, x, at),
                    (_, 1) => tile::<E, I, 1, 1>(isa, task, data, x, at),
                    (_, 2) => tile::<E, I, 1, 2>(isa, task, data, x, at),
                    (_, _) => tile::<E, I, 1, 3>(isa, task, data, x, at),
                }
            }
            row += height;
        }
    }
}

/// Computes and stores `R` rows for `T` tokens.
#[inline(always)]
fn tile<E: Element, I: Isa, const R: usize, const T: usize>(
    isa: I,
    task: &Task,
    data: &[u8],
    x: &[f32],
    [token, row]: [usize; 2],
) {
    let (columns, zero) = (task.matrix.columns, isa.floats(0.0));
    let weights = Rows::new(data, columns * E::BYTES, R, columns * E::BYTES);
    let inputs = Rows::of_floats(x, columns, T, columns);
    let ahead = data.as_ptr().wrapping_add(R * columns * E::BYTES);
    let mut sums = [[zero; R]; T];
    macro_rules! accumulate {
        ($load:ident, $column:expr, $count:expr) => {
            let weights = weights.columns($column * E::BYTES, $count * E::BYTES);
            let inputs = inputs.columns($column * 4, $count * 4);
            let mut values = [zero; T];
            for (t, value) in values.iter_mut().enumerate() {
                *value = F32::$load(isa, inputs.row(t));
            }
            unroll!(r in [0, 1, 2, 3] {
                if r < R {
                    let weight = E::$load(isa, weights.row(r));
                    for (sums, value) in sums.iter_mut().zip(values) {
                        sums[r] = weight.mul_add(value, sums[r]);
                    }
                }
            });
        };
    }
    for step in 0..columns / I::LANES {
        let bytes = R * I::LANES * E::BYTES;
        for line in 0..bytes.div_ceil(64) {
            isa.prefetch(ahead.wrapping_add(step * bytes + 64 * line));
        }
        accumulate!(load, step * I::LANES, I::LANES);
    }
    let rest = columns % I::LANES;
    if rest > 0 {
        accumulate!(load_partial, columns - rest, rest);
    }
    for (t, sums) in sums.into_iter().enumerate() {
        let mut values = [0.0; R];
        for (value, sum) in values.iter_mut().zip(sums) {
            *value = sum.sum_lanes();
        }
        task.write(token + t, row, &values);
    }
}
