//! The few directions in which a matrix's activations are largest: a low-rank stand-in for their Hessian.

use std::array::from_fn;
use std::collections::HashMap;

/// Four times as many would take only a further 7% off the KL divergence.
pub(crate) const RANK: usize = 8;

/// A value for each direction.
pub(crate) type PerDirection = [f32; RANK];

/// By a tensor's name and the index of one of its matrices.
#[doc(hidden)]
pub type DirectionsByMatrix = HashMap<(String, usize), Directions>;

/// The leading principal components of the rows that have been added, each as long as the rows are along it.
#[doc(hidden)]
pub struct Directions {
    /// `[columns, RANK]`
    components: Vec<PerDirection>,
    /// Each column's sum of squares.
    squares: Vec<f32>,
    rows: usize,
}

impl Directions {
    pub fn new(columns: usize) -> Self {
        Self { components: vec![[0.0; RANK]; columns], squares: vec![0.0; columns], rows: 0 }
    }

    pub(crate) fn columns(&self) -> usize {
        self.components.len()
    }

    /// Adds rows of activations, by one step of subspace iteration on them and the components so far.
    pub fn add(&mut self, rows: &[f32]) {
        let rows: Vec<&[f32]> = rows.chunks_exact(self.columns()).collect();
        if rows.is_empty() {
            return;
        }
        let earlier: [Vec<f32>; RANK] = from_fn(|k| self.components.iter().map(|column| column[k]).collect());
        let all = || earlier.iter().map(Vec::as_slice).chain(rows.iter().copied());

        // Some of the new rows join the starting point, so that no direction stays zero.
        for (index, column) in self.components.iter_mut().enumerate() {
            add_scaled(column, 1.0, from_fn(|k| rows[k * rows.len() / RANK][index]));
        }
        let shares = orthonormal_columns(all().map(|row| self.project(0, row)).collect());
        self.components.fill([0.0; RANK]);
        for (row, share) in all().zip(shares) {
            self.components.iter_mut().zip(row).for_each(|(column, &value)| add_scaled(column, value, share));
        }

        for row in &rows {
            self.squares.iter_mut().zip(*row).for_each(|(sum, value)| *sum += value * value);
        }
        self.rows += rows.len();
    }

    /// The dot product of each direction with `values`, which start at the column `first`.
    pub(crate) fn project(&self, first: usize, values: &[f32]) -> PerDirection {
        let mut sums = [0.0; RANK];
        self.components[first..].iter().zip(values).for_each(|(&column, &value)| add_scaled(&mut sums, value, column));
        sums
    }

    /// What stands for the Hessian in all other directions: a typical column's sum of squares, and more if the rows are
    /// few, since they then show directions that are not there. `None` if the activations were all zero.
    pub(crate) fn damping(&self) -> Option<f32> {
        let mut active: Vec<f32> = self.squares.iter().copied().filter(|&sum| sum > 0.0).collect();
        active.sort_by(f32::total_cmp);
        Some(active.get(active.len() / 2)? * (1.0 + self.columns() as f32 / self.rows as f32))
    }

    pub fn is_finite(&self) -> bool {
        self.components.as_flattened().iter().chain(&self.squares).all(|value| value.is_finite())
    }
}

fn add_scaled(sums: &mut PerDirection, factor: f32, values: PerDirection) {
    *sums = from_fn(|k| sums[k] + factor * values[k]);
}

/// By Gram-Schmidt. A column that depends on those before it becomes zero.
fn orthonormal_columns(rows: Vec<PerDirection>) -> Vec<PerDirection> {
    let mut rows: Vec<[f64; RANK]> = rows.into_iter().map(|row| row.map(f64::from)).collect();
    let dot = |rows: &[[f64; RANK]], a: usize, b: usize| rows.iter().map(|row| row[a] * row[b]).sum::<f64>();
    for k in 0..RANK {
        let whole = dot(&rows, k, k).sqrt();
        for earlier in 0..k {
            let overlap = dot(&rows, k, earlier);
            rows.iter_mut().for_each(|row| row[k] -= overlap * row[earlier]);
        }
        let left = dot(&rows, k, k).sqrt();
        let factor = if left > 1e-9 * whole { 1.0 / left } else { 0.0 };
        rows.iter_mut().for_each(|row| row[k] *= factor);
    }
    rows.into_iter().map(|row| row.map(|value| value as f32)).collect()
}
