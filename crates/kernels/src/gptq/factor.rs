//! Factors a Hessian into the weights and factors of error feedback, by a blocked Cholesky decomposition.
//!
//! Columns with large activations are rounded first, which leaves the most others to make up for them. A block's
//! columns must stay together, so whole spans are sorted, and then the runs within each.
//!
//! The decomposition `H = G Gᵀ` takes the columns in the reverse of that order. Column `j` then has the weight
//! `G[j][j]²`, and takes `G[i][j] / G[j][j]` of the error of each column `i` that is rounded before it. `H` is scaled to
//! a unit diagonal first, which keeps single precision enough.

use packwise_simd::quantize::{RUN_COLUMNS, SPAN_COLUMNS, Span};

use super::{Feedback, Hessian, Panel, append_columns, multiply};
use crate::Cpu;

/// The share by which the diagonal is always raised.
const MIN_DAMPING: f32 = 0.05;
/// The diagonal is raised by this times the columns for each row of activations, since few rows show correlations that
/// are not there. With very few, the result is that of an imatrix. GPTQ's usual 1% overfits: on other text, it can give a
/// wide matrix more error than no feedback at all.
const SAMPLING_DAMPING: f32 = 2.5;
/// This share of the median column's activity is added to every column's, so that none counts for nothing.
const FLOOR: f32 = 0.01;

/// The damped Hessian with a unit diagonal, and with its columns in the order of the decomposition.
struct Correlations<'a> {
    hessian: &'a Hessian,
    /// The matrix's column at each place.
    columns: Vec<usize>,
    /// The square root of the damped diagonal at each place.
    norms: Vec<f32>,
}

impl Hessian {
    /// `None` if the activations were all zero, or not finite. The columns must be a multiple of 32.
    pub fn factor(mut self, cpu: &mut Cpu) -> Option<Feedback> {
        self.flush(cpu);
        let diagonal: Vec<f32> = (0..self.columns).filter(|_| self.rows > 0).map(|i| self.get(i, i)).collect();
        if !diagonal.iter().sum::<f32>().is_normal() {
            return None;
        }
        let mut active: Vec<f32> = diagonal.iter().copied().filter(|&value| value > 0.0).collect();
        active.sort_by(f32::total_cmp);
        let median = active[active.len() / 2];
        let damping = MIN_DAMPING + SAMPLING_DAMPING * self.columns as f32 / self.rows as f32;

        let order = rounding_order(&diagonal);
        let runs = order.iter().flat_map(|(first, runs)| runs.iter().map(move |run| first + run * RUN_COLUMNS));
        let columns: Vec<usize> = runs.flat_map(|first| first..first + RUN_COLUMNS).rev().collect();
        let norms =
            columns.iter().map(|&column| (diagonal[column] * (1.0 + damping) + FLOOR * median).sqrt()).collect();
        let correlations = Correlations { hessian: &self, columns, norms };

        // The rows of `G` that are still to be completed, with the columns that are known so far.
        let (mut known, mut spare) = (Vec::new(), Vec::new());
        let (mut panels, mut done) = (Vec::new(), 0);
        for (first_column, runs) in order.into_iter().rev() {
            let len = runs.len() * RUN_COLUMNS;
            let strip = correlations.strip_of_g(cpu, &known, done, len)?;
            panels.push(panel(&strip, &correlations.norms[done..], median, first_column, runs));
            known.drain(..len * done);
            done += len;
            if done < self.columns {
                append_columns(&mut known, &strip[len * len..], self.columns - done, &mut spare);
            }
        }
        panels.reverse();
        Some(Feedback { panels })
    }
}

/// Each span's first column and its runs, both in descending order of activity.
fn rounding_order(diagonal: &[f32]) -> Vec<(usize, Vec<usize>)> {
    let most_active_first = |values: &[f32], len: usize| {
        let sums: Vec<f32> = values.chunks(len).map(|part| part.iter().sum()).collect();
        let mut order: Vec<usize> = (0..sums.len()).collect();
        order.sort_by(|&a, &b| sums[b].total_cmp(&sums[a]));
        order
    };
    let with_runs = |span: usize| {
        let (first, end) = (span * SPAN_COLUMNS, diagonal.len().min((span + 1) * SPAN_COLUMNS));
        (first, most_active_first(&diagonal[first..end], RUN_COLUMNS))
    };
    most_active_first(diagonal, SPAN_COLUMNS).into_iter().map(with_runs).collect()
}

impl Correlations<'_> {
    fn get(&self, a: usize, b: usize) -> f32 {
        if a == b { 1.0 } else { self.hessian.get(self.columns[a], self.columns[b]) / self.norms[a] / self.norms[b] }
    }

    /// The `len` columns of `G` from `done` on, in its rows from `done` on. `known` has those rows' earlier columns.
    fn strip_of_g(&self, cpu: &mut Cpu, known: &[f32], done: usize, len: usize) -> Option<Vec<f32>> {
        let mut remainder = vec![0.0; (self.columns.len() - done) * len];
        if done > 0 {
            multiply(cpu, known, &known[..len * done], done, &mut remainder);
        }
        cpu.pool().for_rows(&mut remainder, len, |row, values| {
            (done..).zip(values).for_each(|(column, value)| *value = self.get(done + row, column) - *value);
        });
        let (top, inverse) = cholesky_and_inverse(&remainder[..len * len], len)?;
        let mut strip = top;
        strip.resize(remainder.len(), 0.0);
        multiply(cpu, &remainder[len * len..], &inverse, len, &mut strip[len * len..]);
        Some(strip)
    }
}

/// The lower triangular factor of a small matrix, and that factor's inverse. `None` unless it is positive definite.
fn cholesky_and_inverse(matrix: &[f32], len: usize) -> Option<(Vec<f32>, Vec<f32>)> {
    // Gaussian elimination, whose row operations turn the matrix into the transposed factor and an identity into the
    // inverse.
    let mut upper: Vec<f64> = matrix.iter().copied().map(f64::from).collect();
    let mut inverse = vec![0.0; len * len];
    for pivot in 0..len {
        inverse[pivot * len + pivot] = 1.0;
        let root = Some(upper[pivot * len + pivot].sqrt()).filter(|root| root.is_normal())?;
        let ((upper_row, upper_below), (inverse_row, inverse_below)) =
            (upper[pivot * len..].split_at_mut(len), inverse[pivot * len..].split_at_mut(len));
        upper_row.iter_mut().chain(&mut *inverse_row).for_each(|value| *value /= root);
        let below = upper_below.chunks_exact_mut(len).zip(inverse_below.chunks_exact_mut(len));
        for (row, (upper, inverse)) in (pivot + 1..).zip(below) {
            let subtract = |(value, above): (&mut f64, &f64)| *value -= upper_row[row] * above;
            upper[row..].iter_mut().zip(&upper_row[row..]).for_each(subtract);
            inverse[..=pivot].iter_mut().zip(&*inverse_row).for_each(subtract);
        }
    }
    let lower =
        |index: usize| if index % len <= index / len { upper[index % len * len + index / len] as f32 } else { 0.0 };
    Some(((0..len * len).map(lower).collect(), inverse.into_iter().map(|value| value as f32).collect()))
}

/// Turns a strip of `G`, whose rows have these `norms`, into the order of rounding. Weights are in units of `unit`.
fn panel(strip: &[f32], norms: &[f32], unit: f32, first_column: usize, runs: Vec<usize>) -> Panel {
    let len = runs.len() * RUN_COLUMNS;
    let earlier = norms.len() - len;
    let pivots: Vec<f32> = (0..len).rev().map(|place| strip[place * len + place] * norms[place]).collect();
    let (mut factors, mut earlier_factors) = (vec![0.0; len * len], vec![0.0; len * earlier]);
    for (from, (row, norm)) in strip.chunks_exact(len).zip(norms).rev().enumerate() {
        let (out, stride, from) =
            if from < earlier { (&mut earlier_factors, earlier, from) } else { (&mut factors, len, from - earlier) };
        for (to, (value, pivot)) in row.iter().rev().zip(&pivots).enumerate() {
            out[to * stride + from] = value * norm / pivot;
        }
    }
    let weights = pivots.iter().map(|pivot| pivot * pivot / unit).collect();
    Panel { first_column, span: Span { factors, weights, runs }, earlier_factors }
}
