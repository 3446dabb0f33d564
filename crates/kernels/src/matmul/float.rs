//! The product in float32: for unquantized weights, and for packed ones in exact mode.
//!
//! Lanes run along a row, and are summed at its end. Each result's operations are the same in a tile of any shape.

use super::task::{Product, Set, Task};
use crate::formats::float::{Element, F32, with_element};
use crate::formats::{self, unroll};
use crate::isa::{Floats, Isa, Level, Rows, dispatch};

/// The inputs that all of a task's rows meet before the next ones: few enough for the second-level cache.
const INPUT_BLOCK_BYTES: usize = 192 * 1024;

/// The number of rows in a set.
pub(super) const ROWS: usize = 4;

pub(super) fn run(level: Level, task: &Task, x: &[f32]) {
    let (product, mut expanded) = (task.product, Vec::new());
    let (kind, columns) = (product.matrix.kind, product.matrix.columns);
    let block = (INPUT_BLOCK_BYTES / 4 / columns).max(1).next_multiple_of(3);
    let blocks = x[product.tokens.start * columns..product.tokens.end * columns].chunks(block * columns);
    for (first, x) in (0..).step_by(block).zip(blocks) {
        for set in task.sets.clone().map(|set| product.set(set, ROWS)) {
            let rows = product.rows(set, 0..ROWS);
            if super::is_wide(kind).is_none() {
                with_element!(kind, E => dispatch!(level, |isa| tiles::<E, _>(isa, product, set, rows, x, first)));
                continue;
            }
            expanded.resize(ROWS * columns, 0.0);
            for (row, out) in expanded.chunks_exact_mut(columns).enumerate() {
                formats::expand(level, kind, rows.row(row), out);
            }
            let rows = Rows::of_floats(&expanded, columns, ROWS, columns);
            dispatch!(level, |isa| tiles::<F32, _>(isa, product, set, rows, x, first));
        }
    }
}

/// Multiplies a set by `x`, which starts at the product's token `first`.
#[inline(always)]
fn tiles<E: Element, I: Isa>(isa: I, product: &Product, set: Set, weights: Rows, x: &[f32], first: usize) {
    let columns = product.matrix.columns;
    for (token, x) in (first..).step_by(3).zip(x.chunks(3 * columns)) {
        match x.len() / columns {
            3 => tile::<E, I, 3>(isa, product, set, weights, x, token),
            2 => tile::<E, I, 2>(isa, product, set, weights, x, token),
            _ => tile::<E, I, 1>(isa, product, set, weights, x, token),
        }
    }
}

#[inline(always)]
fn tile<E: Element, I: Isa, const T: usize>(
    isa: I,
    product: &Product,
    set: Set,
    weights: Rows,
    x: &[f32],
    first: usize,
) {
    let (columns, zero) = (product.matrix.columns, isa.floats(0.0));
    let inputs = Rows::of_floats(x, columns, T, columns);
    let mut sums = [[zero; ROWS]; T];
    macro_rules! accumulate {
        ($load:ident, $weights:ident, $inputs:ident, $column:expr, $count:expr) => {
            let weights = $weights.columns($column * E::BYTES, $count * E::BYTES);
            let inputs = $inputs.columns($column * 4, $count * 4);
            let mut values = [zero; T];
            for (t, value) in values.iter_mut().enumerate() {
                *value = F32::$load(isa, inputs.row(t));
            }
            unroll!(r in [0, 1, 2, 3] {
                let weight = E::$load(isa, weights.row(r));
                for (sums, value) in sums.iter_mut().zip(values) {
                    sums[r] = weight.mul_add(value, sums[r]);
                }
            });
        };
    }
    let (ahead, line) = (weights.row(0).as_ptr().wrapping_add(set.distance), 64 / E::BYTES);
    for start in (0..columns / line).map(|index| index * line) {
        for row in 0..ROWS {
            isa.prefetch(ahead.wrapping_add(row * weights.stride() + start * E::BYTES));
        }
        let (weights, inputs) = (weights.columns(start * E::BYTES, 64), inputs.columns(start * 4, line * 4));
        for step in 0..line / I::LANES {
            accumulate!(load, weights, inputs, step * I::LANES, I::LANES);
        }
    }
    for step in columns / line * line / I::LANES..columns / I::LANES {
        accumulate!(load, weights, inputs, step * I::LANES, I::LANES);
    }
    let rest = columns % I::LANES;
    if rest > 0 {
        accumulate!(load_partial, weights, inputs, columns - rest, rest);
    }
    for (t, sums) in sums.into_iter().enumerate() {
        let mut values = [0.0; ROWS];
        for (value, sum) in values.iter_mut().zip(sums) {
            *value = sum.sum_lanes();
        }
        product.write(first + t, set, &values);
    }
}
