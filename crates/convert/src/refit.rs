//! Refits the scales of finished blocks, so that their error stays out of the directions where activations are largest.
//!
//! A block's values are linear in its `d` and `dmin`, which are halves, and so move in far finer steps than its levels.
//! Each row gets the shift `s` of its values that minimizes `|Vᵀ(error - s)|² + damping * |s|²`, for the directions `V`.
//! With orthonormal ways to shift it, whose projections on `V` are the rows of `J`, that is `J (JᵀJ + damping)⁻¹ Vᵀ error`.

use std::array::from_fn;

use half::f16;
use packwise_gguf::TensorType::{self, *};
use packwise_kernels::dequantize;

use crate::directions::{PerDirection, RANK};
use crate::{Directions, Result};

/// Where a block has its `d`, and its `dmin` if there is one. Empty for a type that is not refitted.
pub(crate) fn scale_offsets(kind: TensorType) -> &'static [usize] {
    match kind {
        Q1_0 | Q2_0 | Q4_0 | Q5_0 | Q8_0 | IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_NL | IQ4_XS => &[0],
        Q4_1 | Q5_1 | Q4_K | Q5_K => &[0, 2],
        Q2_K => &[80, 82],
        Q3_K => &[108],
        Q6_K => &[208],
        _ => &[],
    }
}

/// A way to shift one block's values by a vector of length one.
struct Shift {
    block: usize,
    /// What it adds to `d` and to `dmin`.
    steps: [f32; 2],
    projection: PerDirection,
}

/// Refits `bytes`, which are rows of blocks that stand for `wanted`. A row without error keeps its bytes.
pub(crate) fn refit_scales(kind: TensorType, directions: &Directions, wanted: &[f32], bytes: &mut [u8]) -> Result<()> {
    let Some(damping) = directions.damping() else { return Ok(()) };
    let columns = directions.columns();
    let row_bytes = columns / kind.block_values() * kind.block_bytes();
    let mut errors = vec![0.0; columns];
    for (wanted, row) in wanted.chunks_exact(columns).zip(bytes.chunks_exact_mut(row_bytes)) {
        dequantize(kind, row, &mut errors)?;
        errors.iter_mut().zip(wanted).for_each(|(value, wanted)| *value = wanted - *value);
        if errors.iter().all(|&error| error == 0.0) {
            continue;
        }
        let shifts = shifts(kind, directions, row)?;
        let solution = solve(&shifts, damping, directions.project(0, &errors));
        let mut steps = vec![[0.0; 2]; columns / kind.block_values()];
        for shift in shifts {
            let amount = shift.projection.iter().zip(solution).map(|(&a, b)| f64::from(a) * b).sum::<f64>() as f32;
            steps[shift.block] = from_fn(|field| steps[shift.block][field] + amount * shift.steps[field]);
        }
        for (block, steps) in row.chunks_exact_mut(kind.block_bytes()).zip(steps) {
            for (&at, step) in scale_offsets(kind).iter().zip(steps) {
                let scale = f16::from_f32(f16::from_le_bytes([block[at], block[at + 1]]).to_f32() + step);
                if scale.is_finite() {
                    block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
                }
            }
        }
    }
    Ok(())
}

/// Orthonormal shifts that span all that a row's scales can do.
fn shifts(kind: TensorType, directions: &Directions, row: &[u8]) -> Result<Vec<Shift>> {
    let (mut by_d, by_dmin) = (slopes(kind, row, 0)?, slopes(kind, row, 1)?);
    let len = kind.block_values();
    let mut shifts = Vec::new();
    for (block, (by_d, by_dmin)) in by_d.chunks_exact_mut(len).zip(by_dmin.chunks_exact(len)).enumerate() {
        let mut add = |values: &[f32], square: f32, steps: [f32; 2]| {
            let (factor, projection) = (1.0 / square.sqrt(), directions.project(block * len, values));
            let (steps, projection) = (steps.map(|step| step * factor), projection.map(|value| value * factor));
            shifts.push(Shift { block, steps, projection });
        };
        let (whole, dmin_square, mut overlap) = (dot(by_d, by_d), dot(by_dmin, by_dmin), 0.0);
        if dmin_square > 0.0 {
            add(by_dmin, dmin_square, [0.0, 1.0]);
            overlap = dot(by_d, by_dmin) / dmin_square;
            by_d.iter_mut().zip(by_dmin).for_each(|(value, other)| *value -= overlap * other);
        }
        // If all levels are about equal, `d` does nothing that `dmin` cannot.
        let left = dot(by_d, by_d);
        if left > 1e-3 * whole {
            add(by_d, left, [1.0, -overlap]);
        }
    }
    Ok(shifts)
}

/// How much each of a row's values grows with its block's `d` (field 0) or `dmin` (field 1).
fn slopes(kind: TensorType, row: &[u8], field: usize) -> Result<Vec<f32>> {
    let mut row = row.to_vec();
    for block in row.chunks_exact_mut(kind.block_bytes()) {
        for (index, &at) in scale_offsets(kind).iter().enumerate() {
            let scale = if index == field { f16::ONE } else { f16::ZERO };
            block[at..at + 2].copy_from_slice(&scale.to_le_bytes());
        }
    }
    let mut values = vec![0.0; row.len() / kind.block_bytes() * kind.block_values()];
    dequantize(kind, &row, &mut values)?;
    Ok(values)
}

/// `(JᵀJ + damping)⁻¹ error`, by Gauss-Jordan elimination. The matrix is positive definite, so it needs no pivoting.
fn solve(shifts: &[Shift], damping: f32, error: PerDirection) -> [f64; RANK] {
    let mut matrix: [[f64; RANK]; RANK] = from_fn(|i| from_fn(|j| if i == j { damping.into() } else { 0.0 }));
    for shift in shifts {
        let projection = shift.projection.map(f64::from);
        for (row, factor) in matrix.iter_mut().zip(projection) {
            *row = from_fn(|j| row[j] + factor * projection[j]);
        }
    }
    let mut right = error.map(f64::from);
    for pivot in 0..RANK {
        for i in (0..RANK).filter(|&i| i != pivot) {
            let factor = matrix[i][pivot] / matrix[pivot][pivot];
            matrix[i] = from_fn(|j| matrix[i][j] - factor * matrix[pivot][j]);
            right[i] -= factor * right[pivot];
        }
    }
    from_fn(|i| right[i] / matrix[i][i])
}

/// For a block's values, in partial sums that the compiler keeps in vectors.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    let mut sums = [0.0; 8];
    for (a, b) in a.as_chunks::<8>().0.iter().zip(b.as_chunks::<8>().0) {
        sums = from_fn(|i| sums[i] + a[i] * b[i]);
    }
    sums.iter().sum()
}

#[cfg(test)]
mod tests {
    use packwise_kernels::quantize_weights;

    use super::*;

    const COLUMNS: usize = 2048;

    fn noise(seed: u64, rows: usize) -> Vec<f32> {
        let mut random = fastrand::Rng::with_seed(seed);
        (0..rows * COLUMNS).map(|_| random.f32() + random.f32() - 1.0).collect()
    }

    /// Noise on top of two strong directions, which are the same for every seed.
    fn activations(seed: u64, rows: usize) -> Vec<f32> {
        let (strong, mut values) = (noise(0, 2), noise(seed, rows));
        for row in values.chunks_exact_mut(COLUMNS) {
            let (a, b) = (20.0 * row[0], 10.0 * row[1]);
            (0..COLUMNS).for_each(|i| row[i] += a * strong[i] + b * strong[COLUMNS + i]);
        }
        values
    }

    #[test]
    fn every_type_loses_most_of_its_error_on_other_activations() {
        let mut directions = Directions::new(COLUMNS);
        for (seed, rows) in [(1, 1), (2, 0), (3, 2000), (4, 3)] {
            directions.add(&activations(seed, rows));
        }
        let (mut weights, others) = (noise(5, 16), activations(6, 16));
        weights[..256].fill(0.0);
        weights[256..512].fill(-0.5);
        let codebooks = [IQ2_XXS, IQ2_XS, IQ2_S, IQ3_XXS, IQ3_S, IQ4_NL, IQ4_XS];
        for kind in
            [Q1_0, Q2_0, Q4_0, Q4_1, Q5_0, Q5_1, Q8_0, Q2_K, Q3_K, Q4_K, Q5_K, Q6_K].into_iter().chain(codebooks)
        {
            let output_error = |bytes: &[u8]| {
                let mut errors = vec![0.0; weights.len()];
                dequantize(kind, bytes, &mut errors).unwrap();
                errors.iter_mut().zip(&weights).for_each(|(value, wanted)| *value -= wanted);
                let outputs = errors.chunks(COLUMNS).flat_map(|row| others.chunks(COLUMNS).map(|x| dot(row, x)));
                outputs.map(|error| error * error).sum::<f32>()
            };
            let mut bytes = vec![0; weights.len() / kind.block_values() * kind.block_bytes()];
            quantize_weights(kind, &weights, None, &mut bytes).unwrap();
            let before = output_error(&bytes);
            refit_scales(kind, &directions, &weights, &mut bytes).unwrap();
            assert!(output_error(&bytes) < 0.3 * before, "{kind}: {} of {before}", output_error(&bytes));
        }
    }
}
