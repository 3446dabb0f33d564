//! Consecutive columns of sixteen rows, with a row in each lane, and the loss that their rounding should minimize.
//!
//! With errors `e`, the loss is the sum over columns `j` of `weights[j] * (e[j] + carried[j])²`, where `carried[j]` is
//! the sum over `i < j` of `factors[j][i] * e[i]`. That is the LDLᵀ form of the squared error in the matrix's outputs.
//! Rounding each column's value plus what is carried to it is GPTQ's error feedback.

use std::ops::Range;

use super::codebook::{Codebook, VECTOR};
use super::lanes::Lanes;
use super::search::{Line, Search};
use crate::formats::nonlinear::IQ4_LEVELS;
use crate::isa::Isa;

/// The most values that share a scale.
pub(super) const MAX_GROUP: usize = 32;

/// What a group's values are rounded to.
#[derive(Clone, Copy)]
pub enum Grid {
    Levels(Search),
    Points(&'static Codebook),
}

/// A view of the unit lower triangular matrix of factors, from some row and column on.
#[derive(Clone, Copy)]
pub struct Factors<'a> {
    pub(super) values: &'a [f32],
    pub(super) stride: usize,
}

#[derive(Clone, Copy)]
pub struct Columns<'a> {
    pub(super) values: &'a [Lanes],
    pub(super) weights: &'a [Lanes],
    /// Without factors, each value is rounded by itself.
    pub(super) factors: Option<Factors<'a>>,
}

/// A group's signed levels, and their loss.
pub struct Rounded {
    pub(super) levels: [Lanes; MAX_GROUP],
    pub(super) loss: Lanes,
}

impl Rounded {
    pub(super) fn new() -> Self {
        Self { levels: [Lanes::ZERO; MAX_GROUP], loss: Lanes::ZERO }
    }
}

impl Factors<'_> {
    #[inline(always)]
    pub(super) fn starting_at(self, row: usize, column: usize) -> Self {
        Self { values: &self.values[row * self.stride + column..], ..self }
    }

    #[inline(always)]
    pub(super) fn get(self, row: usize, column: usize) -> f32 {
        self.values[row * self.stride + column]
    }
}

impl Columns<'_> {
    /// Some of the columns, with other values.
    pub(super) fn part<'b>(&'b self, range: Range<usize>, values: &'b [Lanes]) -> Columns<'b> {
        let factors = self.factors.map(|factors| factors.starting_at(range.start, range.start));
        Columns { values, weights: &self.weights[range], factors }
    }
}

/// Adds to each of `carried`, whose length is a multiple of four, its row of `factors` times `errors`.
#[inline(always)]
pub fn carry<I: Isa>(_: I, factors: Factors, errors: &[Lanes], carried: &mut [Lanes]) {
    for (quad, carried) in carried.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let [a, b, c, d] = [0, 1, 2, 3].map(|row| &factors.starting_at(4 * quad + row, 0).values[..errors.len()]);
        let mut sums = *carried;
        for (i, &error) in errors.iter().enumerate() {
            sums = [sums[0] + error * a[i], sums[1] + error * b[i], sums[2] + error * c[i], sums[3] + error * d[i]];
        }
        *carried = sums;
    }
}

/// Rounds a group to the grid under `line`, one value or one vector after another.
#[inline(always)]
pub fn round_group<I: Isa>(_: I, grid: &Grid, group: &Columns, line: &Line, out: &mut Rounded) {
    let (len, inverse) = (group.values.len(), line.scale.inverse());
    let mut targets = [Lanes::ZERO; MAX_GROUP];
    targets[..len].copy_from_slice(group.values);
    out.loss = Lanes::ZERO;
    for j in 0..len {
        match grid {
            Grid::Levels(search) => out.levels[j] = nearest_level(search, (targets[j] - line.min) * inverse),
            Grid::Points(codebook) if j.is_multiple_of(VECTOR) => {
                let (mut vector, weights) = vector_at(group, &targets, j);
                for value in &mut vector {
                    *value = *value * inverse;
                }
                codebook.round(&mut vector, &weights);
                out.levels[j..j + VECTOR].copy_from_slice(&vector);
            }
            Grid::Points(_) => {}
        }
        let rounded = out.levels[j] * line.scale + line.min;
        out.loss = out.loss + (targets[j] - rounded) * (targets[j] - rounded) * group.weights[j];
        if let Some(factors) = group.factors {
            let error = group.values[j] - rounded;
            for (later, target) in targets.iter_mut().enumerate().take(len).skip(j + 1) {
                *target = *target + error * factors.get(later, j);
            }
        }
    }
}

/// The best values for the vector that starts at column `first`, and what an error in each of them alone would cost.
#[inline(always)]
fn vector_at(group: &Columns, targets: &[Lanes], first: usize) -> ([Lanes; VECTOR], [Lanes; VECTOR]) {
    let (mut values, mut weights) = ([Lanes::ZERO; VECTOR], [Lanes::ZERO; VECTOR]);
    values.copy_from_slice(&targets[first..][..VECTOR]);
    weights.copy_from_slice(&group.weights[first..][..VECTOR]);
    if let Some(factors) = group.factors {
        for i in 0..VECTOR {
            let error = group.values[first + i] - values[i];
            for j in i + 1..VECTOR {
                let factor = factors.get(first + j, first + i);
                values[j] = values[j] + error * factor;
                weights[i] = weights[i] + weights[j] * (factor * factor);
            }
        }
    }
    (values, weights)
}

#[inline(always)]
fn nearest_level(search: &Search, position: Lanes) -> Lanes {
    if !search.is_non_linear {
        return position.clamp(search.levels.0, search.levels.1).round();
    }
    let mut level = Lanes::all(f32::from(IQ4_LEVELS[0]));
    for pair in IQ4_LEVELS.windows(2) {
        let (low, high) = (f32::from(pair[0]), f32::from(pair[1]));
        level = Lanes::all((low + high) / 2.0).select_if_less(position, Lanes::all(high), level);
    }
    level
}
