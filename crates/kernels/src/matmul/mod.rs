//! Matrix multiplication: `out[token][row] = matrix[row] . x[token]`.
//!
//! Packed weights are multiplied with a matrix row in each vector lane. Within a span everything is an integer sum,
//! which no order can change; then [`close_span`] adds the span to a float total, first span first. Every path keeps
//! to that, so they agree to the bit:
//!
//! - [`direct`] multiplies codes while they are still in registers, for one token.
//! - [`few`] does so for a few tokens.
//! - [`panel`] unpacks a block of two vectors of rows into the cache and runs tiles of four tokens over it.
//! - [`float`] takes unquantized weights, and packed ones in exact mode.

mod direct;
mod few;
mod float;
mod inputs;
mod panel;
mod stream;
mod task;

use packwise_gguf::TensorType;

use crate::formats::{Format, with_format};
use crate::isa::{Floats, Ints, Isa, Level, dispatch};
use crate::pool::Output;
use crate::{Cpu, Matrix};
use inputs::Chunk;
pub(crate) use inputs::Inputs;
pub(crate) use task::Product;
use task::Task;

/// Tasks hold at least this many weights: enough to hide the cost of claiming one.
const TASK_WEIGHTS: usize = 64 * 1024;
/// The most tokens that are ever multiplied without a panel.
const FEW_TOKENS: usize = 16;

impl Cpu {
    /// Multiplies the rows of `x` by each matrix, in one job. Each output has a row of `matrix.rows()` values for
    /// every row of `x`.
    pub fn matmul(&mut self, x: &[f32], products: &mut [(Matrix, &mut [f32])]) {
        let Some(columns) = products.first().map(|(matrix, _)| matrix.columns) else { return };
        let tokens = x.len() / columns;
        let products = products.iter_mut().map(|(matrix, out)| {
            assert_eq!(out.len(), tokens * matrix.rows, "the output has the wrong size");
            Product { matrix: *matrix, tokens: 0..tokens, out: Output::new(out) }
        });
        self.multiply(x, columns, &products.collect::<Vec<_>>());
    }

    pub(crate) fn multiply(&mut self, x: &[f32], columns: usize, products: &[Product]) {
        assert!(x.len().is_multiple_of(columns), "{} values are not rows of {columns}", x.len());
        assert!(products.iter().all(|product| product.matrix.columns == columns), "the matrices differ in width");
        let (level, exact, all_tokens) = (self.level, self.exact, x.len() / columns);
        for wide in [false, true] {
            if !exact && products.iter().any(|product| is_wide(product.matrix.kind) == Some(wide)) {
                self.inputs.fill(&self.pool, level, wide, x, columns);
            }
        }
        let inputs =
            |product: &Product| is_wide(product.matrix.kind).filter(|_| !exact).map(|wide| self.inputs.get(wide));
        let lanes = level.lanes();
        let is_banded = |product: &Product| match inputs(product) {
            Some(_) => product.tokens.len() <= few_tokens(level, product.matrix),
            None => product.tokens.len() <= float::FEW_TOKENS,
        };
        // How many sets a product has, and how many of them make a task.
        let plan = |product: &Product| {
            let (size, fewest) = match inputs(product) {
                None => (float::ROWS, float::SETS),
                Some(_) if is_banded(product) || lanes == 1 => (lanes, 1),
                Some(_) => (2 * lanes, 1),
            };
            let sets = if product.tokens.is_empty() { 0 } else { product.sets(size) };
            (sets, TASK_WEIGHTS.div_ceil(size * columns).max(fewest))
        };
        let mut starts = vec![0; products.len() + 1];
        for (index, (sets, per_task)) in products.iter().map(plan).enumerate() {
            starts[index + 1] = starts[index] + sets.div_ceil(per_task);
        }
        self.pool.for_each(starts[products.len()], |task| {
            let index = starts.partition_point(|&start| start <= task) - 1;
            let (product, (sets, per_task)) = (&products[index], plan(&products[index]));
            let first = (task - starts[index]) * per_task;
            let task =
                Task { product, sets: first..sets.min(first + per_task), all_tokens, is_banded: is_banded(product) };
            match inputs(product) {
                Some(inputs) => packed(level, &task, inputs),
                None => float::run(level, &task, x),
            }
        });
    }
}

/// Which kind of quantized inputs a type takes, if any.
fn is_wide(kind: TensorType) -> Option<bool> {
    with_format!(kind, F => Some(F::WIDE), _ => None)
}

/// Up to how many tokens [`few`] is faster than [`panel`].
fn few_tokens(level: Level, matrix: Matrix) -> usize {
    // Tiles gain little where only two products can be summed before they are scaled.
    let sums_pairs = with_format!(matrix.kind, F => F::WIDE && level.dot_limit() < 16 * 127 * F::MAX_CODE, _ => false);
    match matrix.columns {
        _ if with_format!(matrix.kind, F => F::SLOW, _ => false) => 1,
        // The results of a set's bands lie far apart, and with short rows, storing them is much of the work.
        ..1024 => 5,
        _ if sums_pairs => FEW_TOKENS,
        _ => 8,
    }
}

fn packed(level: Level, task: &Task, inputs: &[Chunk]) {
    with_format!(
        task.product.matrix.kind,
        // With one lane the other paths would gain little, so they are not built.
        F => match task.product.tokens.len() {
            tokens if tokens == 1 || matches!(level, Level::Portable(_)) => for token in 0..tokens {
                dispatch!(level, |isa| direct::run::<F, _>(isa, task, inputs, token))
            },
            _ if task.is_banded => dispatch!(level, |isa| few::run::<F, _>(isa, task, inputs)),
            _ => dispatch!(level, |isa| panel::run::<F, _>(isa, task, inputs)),
        },
        other => unreachable!("{other} is not a packed type"),
    )
}

/// Runs `$body` for each block in chunk `$chunk` of `$rows`, with its place in the chunk and its bytes.
///
/// A wide format has one block there and gets no loop, which the compiler would take seconds to remove.
macro_rules! each_block {
    ($format:ident, $rows:expr, $chunk:expr, |$place:ident, $bytes:ident| $body:block) => {
        let per_chunk = CHUNK / $format::VALUES;
        let (first, mut $place) = ($chunk * per_chunk, 0);
        loop {
            let $bytes = $rows.columns((first + $place) * $format::BYTES, $format::BYTES);
            $body
            $place += 1;
            if const { $format::WIDE } {
                break;
            }
            if $place == per_chunk || (first + $place) * $format::BYTES == $rows.width() {
                break;
            }
        }
    };
}
use each_block;

/// How many vectors of codes, at most `limit`, can go into one running sum without overflow. A power of two.
const fn run_length<F: Format, I: Isa>(limit: usize) -> usize {
    let fits = I::DOT_LIMIT / (4 * 127 * F::MAX_CODE);
    if fits >= limit { limit } else { 1 << fits.ilog2() }
}

/// The weights that a wide format's group sums take in the second term of its values: mins, or scales times minus
/// the offset.
#[inline(always)]
fn sum_weights<F: Format, V: Ints>(mins_or_scales: V) -> [V; 2] {
    mins_or_scales.to_pairs(if F::HAS_MINS { 1 } else { -F::OFFSET })
}

/// Whether a format's values have a second term, which needs the sums of the inputs.
const fn uses_sums<F: Format>() -> bool {
    F::HAS_MINS || F::OFFSET != 0
}

/// The second term of span `span` of `chunk`, in integers. `weights` matter only to wide formats.
#[inline(always)]
fn second_term<F: Format, I: Isa>(isa: I, chunk: &Chunk, span: usize, weights: &[I::Ints; 8]) -> I::Ints {
    let mut term = isa.ints(0);
    if !uses_sums::<F>() {
        return term;
    }
    if F::WIDE {
        let sums: &[u32] = if F::GROUP == 16 { &chunk.sums_of_16 } else { &chunk.sums_of_32 };
        for (&weights, &sums) in weights.iter().zip(sums) {
            term = term.add_pair_products(weights, isa.ints(sums));
        }
        return term;
    }
    let weight = u32::from(if F::HAS_MINS { 1 } else { -F::OFFSET as u16 });
    let weights = if F::SPAN == 32 { weight * 0x0001_0001 } else { weight << (span % 2 * 16) };
    term.add_pair_products(isa.ints(weights), isa.ints(chunk.sums_of_16[span * F::SPAN / 32 % 8]))
}

/// Adds a span to a total. These are the only float operations of a packed product.
#[inline(always)]
fn close_span<F: Format, I: Isa>(
    isa: I,
    total: I::Floats,
    [first, second]: [I::Ints; 2],
    [step, min_step]: [I::Floats; 2],
    chunk: &Chunk,
    span: usize,
) -> I::Floats {
    let input_step = isa.floats(chunk.steps[span * F::SPAN / 32 % 8]);
    if F::HAS_MINS {
        first.to_floats().mul_add(step, second.to_floats() * min_step).mul_add(input_step, total)
    } else {
        (first + second).to_floats().mul_add(step * input_step, total)
    }
}
