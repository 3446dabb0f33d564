//! Matrix multiplication: `out[token][row] = matrix[row] . x[token]`.
//!
//! Packed weights are multiplied with a matrix row in each vector lane. Within a span everything is an integer sum,
//! which no order can change; then [`close_span`] adds the span to a float total, first span first. Every path keeps
//! to that, so they agree to the bit:
//!
//! - [`direct`] multiplies codes while they are still in registers, for one token or a few.
//! - [`panel`] unpacks a block of two vectors of rows into the cache and runs tiles of four tokens over it.
//! - [`float`] takes unquantized weights, and packed ones in exact mode.

mod direct;
mod float;
mod inputs;
mod panel;

use std::ops::Range;

use packwise_gguf::TensorType;

use crate::formats::{Format, with_format};
use crate::isa::{Floats, Ints, Isa, Level, MAX_LANES, Rows, dispatch};
use crate::pool::Output;
use crate::{Cpu, Matrix};
use inputs::Chunk;
pub(crate) use inputs::Inputs;

/// Tasks are a multiple of this many rows, which is a whole number of panels on every instruction set.
const TASK_ROWS: usize = 2 * MAX_LANES;
/// Tasks hold at least this many weights: enough to hide the cost of claiming one.
const TASK_WEIGHTS: usize = 64 * 1024;

/// One matrix applied to some of a job's tokens.
pub(crate) struct Product<'a> {
    pub matrix: Matrix<'a>,
    pub tokens: Range<usize>,
    /// One row for each of `tokens`.
    pub out: Output<'a>,
}

/// Some rows of a [`Product`].
struct Task<'a> {
    matrix: Matrix<'a>,
    tokens: Range<usize>,
    /// The number of tokens in the job.
    all_tokens: usize,
    out: Output<'a>,
    out_offset: usize,
    out_stride: usize,
}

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
        let task_rows = TASK_WEIGHTS.div_ceil(columns).next_multiple_of(TASK_ROWS);
        let mut starts = vec![0; products.len() + 1];
        for (index, product) in products.iter().enumerate() {
            let tasks = if product.tokens.is_empty() { 0 } else { product.matrix.rows.div_ceil(task_rows) };
            starts[index + 1] = starts[index] + tasks;
        }
        self.pool.for_each(starts[products.len()], |task| {
            let index = starts.partition_point(|&start| start <= task) - 1;
            let Product { matrix, ref tokens, out } = products[index];
            let first = (task - starts[index]) * task_rows;
            let task = Task {
                matrix: matrix.slice(first..matrix.rows.min(first + task_rows)),
                tokens: tokens.clone(),
                all_tokens,
                out,
                out_offset: first,
                out_stride: matrix.rows,
            };
            match is_wide(matrix.kind) {
                Some(wide) if !exact => packed(level, &task, self.inputs.get(wide)),
                _ => float::run(level, &task, x),
            }
        });
    }
}

/// Which kind of quantized inputs a type takes, if any.
fn is_wide(kind: TensorType) -> Option<bool> {
    with_format!(kind, F => Some(F::WIDE), _ => None)
}

fn packed(level: Level, task: &Task, inputs: &[Chunk]) {
    // The kernels read whole vectors of rows, so a matrix's last few are copied and padded with zeros.
    let Matrix { rows, row_bytes, data, .. } = task.matrix;
    let padded;
    let data = if rows.is_multiple_of(TASK_ROWS) {
        data
    } else {
        padded = [data, &vec![0; (TASK_ROWS - rows % TASK_ROWS) * row_bytes]].concat();
        &padded
    };
    with_format!(
        task.matrix.kind,
        F => match task.tokens.len() {
            1 => dispatch!(level, |isa| direct::run::<F, _, 1>(isa, task, data, inputs)),
            2 => dispatch!(level, |isa| direct::run::<F, _, 2>(isa, task, data, inputs)),
            _ => dispatch!(level, |isa| panel::run::<F, _>(isa, task, data, inputs)),
        },
        other => unreachable!("{other} is not a packed type"),
    )
}

impl Task<'_> {
    /// Where a result goes in the output.
    #[inline(always)]
    fn offset(&self, token: usize, row: usize) -> usize {
        token * self.out_stride + self.out_offset + row
    }

    /// Stores the results of one of the task's tokens for the rows from `row` on, less any that are padding.
    #[inline(always)]
    fn write(&self, token: usize, row: usize, values: &[f32]) {
        let offset = self.offset(token, row);
        if row + values.len() <= self.matrix.rows {
            self.out.write(offset, values);
        } else if row < self.matrix.rows {
            self.out.write(offset, &values[..self.matrix.rows - row]);
        }
    }

    /// One vector's worth of rows of `data`, from `row` on.
    #[inline(always)]
    fn lanes<'a, I: Isa>(&self, data: &'a [u8], row: usize) -> Rows<'a> {
        let row_bytes = self.matrix.row_bytes;
        Rows::new(&data[row * row_bytes..], row_bytes, I::LANES, row_bytes)
    }
}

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
