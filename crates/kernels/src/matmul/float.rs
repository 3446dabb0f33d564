//! The product in float32: for unquantized weights, and for packed ones in exact mode.
//!
//! Lanes run along a row, and are summed at its end. Each result's operations are the same in a tile of any shape.
//! With many tokens the columns are cut into strips, so that a tile's inputs stay in the first-level cache while all
//! of a task's sets pass by; the running sums wait in memory from one strip to the next.

use std::cell::RefCell;
use std::ops::Range;

use packwise_gguf::TensorType;

use super::task::{Set, Task};
use crate::formats::float::{Element, F32, with_element};
use crate::formats::{self, unroll};
use crate::grown;
use crate::isa::{Floats, Isa, Level, Rows, dispatch_floats};

/// The number of rows in a set.
pub(super) const ROWS: usize = 4;
/// The fewest sets that make a task worth its while.
pub(super) const SETS: usize = 8;
/// Up to this many tokens, memory bounds the speed.
pub(super) const FEW_TOKENS: usize = 2;
const TILE_TOKENS: usize = 3;
const TOKEN_BLOCK: usize = 16 * TILE_TOKENS;
const STRIP: usize = 1024;
/// From this many tokens on, 16-bit weights are widened once and not in every tile.
const EXPANDED_TOKENS: usize = 12;

pub(super) fn run(level: Level, task: &Task, x: &[f32]) {
    thread_local!(static SCRATCH: RefCell<[Vec<f32>; 2]> = RefCell::default());
    let (product, matrix) = (task.product, task.product.matrix);
    let x = &x[product.tokens.start * matrix.columns..product.tokens.end * matrix.columns];
    SCRATCH.with_borrow_mut(|[sums, expanded]| {
        let few = product.tokens.len() < EXPANDED_TOKENS;
        if matrix.kind == TensorType::F32 || few && super::is_wide(matrix.kind).is_none() {
            return with_element!(matrix.kind, E => dispatch_floats!(level, |isa| strips::<E, _>(isa, task, None, x, sums)));
        }
        let expanded = grown(expanded, task.sets.len() * ROWS * matrix.columns);
        for (index, out) in expanded.chunks_exact_mut(matrix.columns).enumerate() {
            let rows = product.rows(task.set(task.sets.start + index / ROWS, ROWS), 0..ROWS);
            formats::expand(level, matrix.kind, rows.row(index % ROWS), out);
        }
        dispatch_floats!(level, |isa| strips::<F32, _>(isa, task, Some(expanded), x, sums));
    });
}

/// The weights are `expanded`, set by set, or else the product's own.
#[inline(always)]
fn strips<E: Element, I: Isa>(isa: I, task: &Task, expanded: Option<&[f32]>, x: &[f32], sums: &mut Vec<f32>) {
    let (product, columns) = (task.product, task.product.matrix.columns);
    let strip = if product.tokens.len() > TILE_TOKENS { STRIP } else { columns };
    let tile_sums = TILE_TOKENS * ROWS * I::LANES;
    let sums = grown(sums, TOKEN_BLOCK / TILE_TOKENS * task.sets.len() * tile_sums);
    for (block, x) in x.chunks(TOKEN_BLOCK * columns).enumerate() {
        for start in (0..columns).step_by(strip) {
            let tiles = x.chunks(TILE_TOKENS * columns).zip(sums.chunks_exact_mut(task.sets.len() * tile_sums));
            for (token, (x, sums)) in (block * TOKEN_BLOCK..).step_by(TILE_TOKENS).zip(tiles) {
                for (index, sums) in sums.chunks_exact_mut(tile_sums).enumerate() {
                    let set = task.set(task.sets.start + index, ROWS);
                    let weights = match expanded {
                        Some(expanded) => Rows::of_floats(&expanded[index * ROWS * columns..], columns, ROWS, columns),
                        None => product.rows(set, 0..ROWS),
                    };
                    let tile = Tile { task, set, token, weights, x, strip: start..columns.min(start + strip), sums };
                    match x.len() / columns {
                        1 => tile.run::<E, I, 1>(isa),
                        2 => tile.run::<E, I, 2>(isa),
                        _ => tile.run::<E, I, TILE_TOKENS>(isa),
                    }
                }
            }
        }
    }
}

/// One strip of one set, for the tokens from `token` on.
struct Tile<'a> {
    task: &'a Task<'a>,
    set: Set,
    token: usize,
    weights: Rows<'a>,
    x: &'a [f32],
    strip: Range<usize>,
    sums: &'a mut [f32],
}

impl Tile<'_> {
    #[inline(always)]
    fn run<E: Element, I: Isa, const T: usize>(self, isa: I) {
        let Self { task, set, token, weights, x, strip, sums: saved } = self;
        let (columns, zero) = (task.product.matrix.columns, isa.floats(0.0));
        let weights = weights.columns(strip.start * E::BYTES, strip.len() * E::BYTES);
        let inputs = Rows::of_floats(&x[strip.start..], columns, T, strip.len());
        let (mut sums, saved) = ([[zero; ROWS]; T], &mut saved[..T * ROWS * I::LANES]);
        if strip.start > 0 {
            for (sum, saved) in sums.as_flattened_mut().iter_mut().zip(saved.chunks_exact(I::LANES)) {
                *sum = isa.load(saved);
            }
        }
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
        // Only the first tile finds its weights outside the caches.
        let (ahead, line) = (weights.row(0).as_ptr().wrapping_add(set.distance), 64 / E::BYTES);
        let lines = if token == 0 { strip.len() / line } else { 0 };
        for start in (0..lines).map(|index| index * line) {
            for row in 0..ROWS {
                isa.prefetch(ahead.wrapping_add(row * weights.stride() + start * E::BYTES));
            }
            let (weights, inputs) = (weights.columns(start * E::BYTES, 64), inputs.columns(start * 4, line * 4));
            for step in 0..line / I::LANES {
                accumulate!(load, weights, inputs, step * I::LANES, I::LANES);
            }
        }
        for step in lines * line / I::LANES..strip.len() / I::LANES {
            accumulate!(load, weights, inputs, step * I::LANES, I::LANES);
        }
        let rest = strip.len() % I::LANES;
        if rest > 0 {
            accumulate!(load_partial, weights, inputs, strip.len() - rest, rest);
        }
        if strip.end < columns {
            for (sum, saved) in sums.as_flattened().iter().zip(saved.chunks_exact_mut(I::LANES)) {
                sum.store(saved);
            }
            return;
        }
        for (token, sums) in (token..).zip(sums) {
            task.product.write(token, set, &formats::four!(|r| sums[r].sum_lanes()));
        }
    }
}
