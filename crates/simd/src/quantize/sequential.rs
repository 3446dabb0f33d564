//! Quantizes a span of up to 256 columns one group after another, in sixteen rows at once.
//!
//! This is how the codebook types are always written, and how every type is written with error feedback. Each group's
//! scale is chosen when its turn comes, for its values as the errors before it have left them.

use std::ops::Range;

use packwise_gguf::TensorType;

use super::codebook::{Codebook, VECTOR};
use super::columns::{Columns, Factors, Grid, MAX_GROUP, Rounded};
use super::lanes::{LANES, Lanes};
use super::pack::{Block, pack};
use super::pack_points::pack_points;
use super::search::{Best, Line, Sums};
use super::weights::{regularize, search_for};
use crate::formats::nonlinear::IQ4_LEVELS;
use crate::kernels::BlockKernels;

/// The most columns in a span, which is the longest block.
pub const SPAN_COLUMNS: usize = 256;
/// A span's columns may be reordered in runs of this many.
pub const RUN_COLUMNS: usize = MAX_GROUP;
/// A codebook group's multiplier is an odd number up to this.
const TOP_MULTIPLIER: f32 = 31.0;
/// The scales that a codebook group's search starts from.
const CODEBOOK_STARTS: usize = 4;
/// The multipliers that are tried around a codebook group's best scale.
const MULTIPLIER_STEPS: [f32; 5] = [-4.0, -2.0, 0.0, 2.0, 4.0];

/// The loss for some columns of a matrix, in the order that they are rounded. [`super::columns`] defines it.
pub struct Span {
    /// `[columns, columns]`
    pub factors: Vec<f32>,
    pub weights: Vec<f32>,
    /// For each run of [`RUN_COLUMNS`] columns, which of the span's runs it is in the matrix.
    pub runs: Vec<usize>,
}

pub struct Quantizer<'a> {
    kernels: &'a dyn BlockKernels,
    kind: TensorType,
    grid: Grid,
}

/// A span as it will be stored: a value is `level * scale + min` on the line `block_scales` times `multipliers`.
struct Quantized {
    block_scales: Line,
    multipliers: Vec<Line>,
    levels: Vec<Lanes>,
}

impl<'a> Quantizer<'a> {
    /// `None` for a type that has neither a search nor a codebook.
    pub fn new(kernels: &'a dyn BlockKernels, kind: TensorType) -> Option<Self> {
        let grid = Codebook::of(kind).map(Grid::Points).or(search_for(kind, true).map(Grid::Levels))?;
        Some(Self { kernels, kind, grid })
    }

    /// Packs whole blocks of 256 with no feedback. With an `imatrix`, `values` are rows of its length.
    pub fn quantize(&self, values: &[f32], imatrix: Option<&[f32]>, out: &mut [u8]) {
        let mut importance = imatrix.unwrap_or(&[1.0; SPAN_COLUMNS]).chunks_exact(SPAN_COLUMNS).cycle();
        let runs: Vec<usize> = (0..SPAN_COLUMNS / RUN_COLUMNS).collect();
        for (values, out) in values.chunks(LANES * SPAN_COLUMNS).zip(out.chunks_mut(LANES * self.kind.block_bytes())) {
            let values = to_lanes(values.chunks_exact(SPAN_COLUMNS), SPAN_COLUMNS);
            let mut weights = to_lanes(importance.by_ref().take(LANES), SPAN_COLUMNS);
            weights.chunks_exact_mut(self.group()).for_each(regularize);
            let quantized = self.quantize_span(&Columns { values: &values, weights: &weights, factors: None });
            self.pack(&quantized, &runs, out);
        }
    }

    /// Packs the span of each row of `values` into `out`. On entry `errors` holds what the errors of earlier spans carry
    /// to these columns, and on return the errors of these columns.
    pub fn quantize_with_feedback(&self, span: &Span, values: &[f32], errors: &mut [f32], out: &mut [u8]) {
        let len = span.weights.len();
        let factors = Factors { values: &span.factors, stride: len };
        let weights: Vec<Lanes> = span.weights.iter().map(|&weight| Lanes::all(weight)).collect();
        let tile_bytes = LANES * len / self.kind.block_values() * self.kind.block_bytes();
        let tiles = values.chunks(LANES * len).zip(errors.chunks_mut(LANES * len));
        for ((values, errors), out) in tiles.zip(out.chunks_mut(tile_bytes)) {
            let values = to_lanes(values.chunks_exact(len), len);
            let best_values = self.compensate(factors, &values, to_lanes(errors.chunks_exact(len), len));
            let quantized =
                self.quantize_span(&Columns { values: &best_values, weights: &weights, factors: Some(factors) });
            for (column, &value) in values.iter().enumerate() {
                let line = quantized.block_scales.times(quantized.multipliers[column / self.group()]);
                let error = value - (quantized.levels[column] * line.scale + line.min);
                errors.chunks_exact_mut(len).zip(error.0).for_each(|(row, error)| row[column] = error);
            }
            self.pack(&quantized, &span.runs, out);
        }
    }

    fn group(&self) -> usize {
        match &self.grid {
            Grid::Levels(search) => search.group,
            Grid::Points(codebook) => codebook.group,
        }
    }

    /// The values that would have no loss, given what earlier columns carry to them.
    fn compensate(&self, factors: Factors, values: &[Lanes], mut carried: Vec<Lanes>) -> Vec<Lanes> {
        let mut errors: Vec<Lanes> = Vec::with_capacity(values.len());
        for first in (0..values.len()).step_by(VECTOR) {
            self.kernels.carry(factors.starting_at(first, 0), &errors, &mut carried[first..first + VECTOR]);
            for j in first..first + VECTOR {
                let carried = (first..j).fold(carried[j], |sum, i| sum + errors[i] * factors.get(j, i));
                errors.push(Lanes::ZERO - carried);
            }
        }
        values.iter().zip(errors).map(|(&value, error)| value - error).collect()
    }

    fn quantize_span(&self, span: &Columns) -> Quantized {
        let (len, group) = (span.values.len(), self.group());
        let groups = || (0..len).step_by(group).map(|first| first..first + group);
        let has_block_scales = self.kind.block_values() > group;
        let first_look = |range: Range<usize>| self.best_line(&span.part(range.clone(), &span.values[range]));
        let first_lines: Vec<Line> = groups().filter(|_| has_block_scales).map(first_look).collect();
        let block_scales = self.block_scales(&first_lines);

        let mut quantized = Quantized { block_scales, multipliers: Vec::new(), levels: Vec::with_capacity(len) };
        let mut errors: Vec<Lanes> = Vec::with_capacity(len);
        for (index, range) in groups().enumerate() {
            let mut values = span.values[range.clone()].to_vec();
            if let Some(factors) = span.factors {
                let mut carried = vec![Lanes::ZERO; group];
                self.kernels.carry(factors.starting_at(range.start, 0), &errors, &mut carried);
                values = self.compensate(factors.starting_at(range.start, range.start), &values, carried);
            }
            let columns = span.part(range.clone(), &values);
            let candidates = self.candidates(&columns, first_lines.get(index).copied(), block_scales);
            let (multipliers, levels) = self.best_candidate(&columns, block_scales, &candidates);
            let line = block_scales.times(multipliers);
            errors.extend(
                span.values[range].iter().zip(levels).map(|(&value, level)| value - (level * line.scale + line.min)),
            );
            quantized.multipliers.push(multipliers);
            quantized.levels.extend(&levels[..group]);
        }
        if has_block_scales {
            self.refit_block_scales(span, &mut quantized);
        }
        quantized
    }

    /// A group's best line without feedback, as if scales could be stored exactly.
    fn best_line(&self, group: &Columns) -> Line {
        let mut line = Line::ZERO;
        match &self.grid {
            Grid::Levels(search) => self.kernels.search_line(search, group, &mut line),
            Grid::Points(codebook) => line = self.best_codebook_line(codebook, &Columns { factors: None, ..*group }),
        }
        line
    }

    /// The starts go from somewhat under the scale that matches the group's energy to one that reaches its peak.
    fn best_codebook_line(&self, codebook: &Codebook, group: &Columns) -> Line {
        let energy = group.values.iter().fold(Lanes::ZERO, |sum, &value| sum + value * value);
        let peak = group.values.iter().fold(Lanes::ZERO, |peak, value| peak.max(value.abs()));
        let matching = (energy / group.values.len() as f32).sqrt() / codebook.typical_level;
        let (low, high) = (matching * 0.85, (matching * 1.2).max(peak / codebook.top_level()));
        let (mut best, mut rounded) = (Best::new(Line::ZERO), Rounded::new());
        for start in 0..CODEBOOK_STARTS {
            let scale = low + (high - low) * (start as f32 / (CODEBOOK_STARTS - 1) as f32);
            self.kernels.round_group(&self.grid, group, &Line { scale, min: Lanes::ZERO }, &mut rounded);
            let sums = Sums::of(group.weights, group.values, &rounded.levels, &[]);
            let fitted = sums.fit(f32::NEG_INFINITY);
            best.keep_if_better(fitted, sums.cost(fitted));
        }
        best.line
    }

    /// The `d` and `dmin` that give the most extreme of these lines the last multiplier. Without lines, they are 1.
    fn block_scales(&self, lines: &[Line]) -> Line {
        let last = match self.grid {
            Grid::Points(_) => TOP_MULTIPLIER,
            Grid::Levels(search) => match search.multipliers {
                Some((low, high)) => {
                    if low < 0.0 {
                        low
                    } else {
                        high
                    }
                }
                None => return Line { scale: Lanes::all(1.0), min: Lanes::all(1.0) },
            },
        };
        let further = |far: Lanes, other: Lanes| far.abs().select_if_less(other.abs(), other, far);
        let extreme = |part: fn(&Line) -> Lanes| lines.iter().map(part).fold(Lanes::ZERO, further) / last;
        Line { scale: extreme(|line| line.scale), min: extreme(|line| line.min) }.to_half()
    }

    /// The multipliers worth trying. `first_line` was the group's best before any feedback, and is within their range.
    fn candidates(&self, group: &Columns, first_line: Option<Line>, block_scales: Line) -> Vec<Line> {
        match (&self.grid, first_line) {
            (_, None) => vec![self.best_line(group).to_half()],
            (Grid::Levels(search), Some(first_line)) => {
                let near = |line| search.multipliers_near(line, block_scales);
                [self.best_line(group), first_line].into_iter().flat_map(near).collect()
            }
            (Grid::Points(_), Some(first_line)) => {
                let wanted = (first_line.scale * block_scales.scale.inverse()).clamp(1.0, TOP_MULTIPLIER);
                let middle = ((wanted - 1.0) * 0.5).round() * 2.0 + 1.0;
                let near = |step: f32| Line { scale: (middle + step).clamp(1.0, TOP_MULTIPLIER), min: Lanes::ZERO };
                MULTIPLIER_STEPS.map(near).to_vec()
            }
        }
    }

    fn best_candidate(&self, group: &Columns, block_scales: Line, candidates: &[Line]) -> (Line, [Lanes; MAX_GROUP]) {
        let (mut best, mut rounded) = (Best::new(candidates[0]), Rounded::new());
        let mut levels = rounded.levels;
        for (index, &multipliers) in candidates.iter().enumerate() {
            self.kernels.round_group(&self.grid, group, &block_scales.times(multipliers), &mut rounded);
            for (kept, &level) in levels.iter_mut().zip(&rounded.levels[..group.values.len()]) {
                *kept = if index == 0 { level } else { rounded.loss.select_if_less(best.cost, level, *kept) };
            }
            best.keep_if_better(multipliers, rounded.loss);
        }
        (best.line, levels)
    }

    /// With levels and multipliers fixed, `d` and `dmin` are a least-squares line through the whole block.
    fn refit_block_scales(&self, span: &Columns, quantized: &mut Quantized) {
        let multipliers = || quantized.multipliers.iter().flat_map(|line| std::iter::repeat_n(line, self.group()));
        let scaled: Vec<Lanes> =
            multipliers().zip(&quantized.levels).map(|(line, &level)| line.scale * level).collect();
        let min_below = match &self.grid {
            Grid::Levels(search) => search.min_below(),
            Grid::Points(_) => f32::NEG_INFINITY,
        };
        let mins: Vec<Lanes> = multipliers().map(|line| line.min).filter(|_| min_below.is_finite()).collect();
        let [values, scaled, mins] =
            [span.values, &scaled, &mins].map(|values| self.with_carried(span.factors, values));
        let sums = Sums::of(span.weights, &values, &scaled, &mins);
        let fitted = sums.fit(min_below).to_half();
        let mut best = Best { line: quantized.block_scales, cost: sums.cost(quantized.block_scales) };
        best.keep_if_better(fitted, sums.cost(fitted));
        quantized.block_scales = best.line;
    }

    /// Each value plus what the values before it carry to it.
    fn with_carried(&self, factors: Option<Factors>, values: &[Lanes]) -> Vec<Lanes> {
        let Some(factors) = factors else { return values.to_vec() };
        // The factors have ones on the diagonal, and zeros above it.
        let mut sums = vec![Lanes::ZERO; values.len()];
        for (first, sums) in (0..).step_by(VECTOR).zip(sums.chunks_exact_mut(VECTOR)) {
            self.kernels.carry(factors.starting_at(first, 0), &values[..first + VECTOR], sums);
        }
        sums
    }

    /// Writes the blocks of one lane after another, with the runs of columns back in their places.
    fn pack(&self, quantized: &Quantized, runs: &[usize], out: &mut [u8]) {
        let (len, group, block_values) = (quantized.levels.len(), self.group(), self.kind.block_values());
        let place = |column: usize| runs[column / RUN_COLUMNS] * RUN_COLUMNS + column % RUN_COLUMNS;
        let (mut levels, mut scales, mut mins) = ([0.0; SPAN_COLUMNS], [0.0; 16], [0.0; 16]);
        out.fill(0);
        for (lane, out) in out.chunks_exact_mut(len / block_values * self.kind.block_bytes()).enumerate() {
            for (column, level) in quantized.levels.iter().enumerate() {
                levels[place(column)] = level.0[lane];
            }
            for (index, line) in quantized.multipliers.iter().enumerate() {
                let index = place(index * group) / group;
                (scales[index], mins[index]) = (line.scale.0[lane], line.min.0[lane]);
            }
            let (d, dmin) = (quantized.block_scales.scale.0[lane], quantized.block_scales.min.0[lane]);
            let search = match &self.grid {
                Grid::Levels(search) => search,
                Grid::Points(codebook) => {
                    pack_points(self.kind, codebook, d, &scales, &levels, out);
                    continue;
                }
            };
            let codes = levels.map(|level| match search.is_non_linear {
                true => IQ4_LEVELS.iter().filter(|&&lower| lower < level as i8).count() as u8,
                false => (level - search.levels.0) as u8,
            });
            if block_values > group {
                pack(self.kind, Block { d, dmin, scales: &scales[..len / group], mins: &mins, codes: &codes }, out);
                continue;
            }
            for (index, (codes, out)) in
                codes.chunks_exact(group).zip(out.chunks_exact_mut(self.kind.block_bytes())).enumerate()
            {
                pack(self.kind, Block { d: scales[index], dmin: mins[index], scales: &[], mins: &[], codes }, out);
            }
        }
    }
}

/// Puts each of up to sixteen rows in a lane. The other lanes are zero.
fn to_lanes<'a>(rows: impl Iterator<Item = &'a [f32]>, len: usize) -> Vec<Lanes> {
    let mut columns = vec![Lanes::ZERO; len];
    for (lane, row) in rows.enumerate() {
        columns.iter_mut().zip(row).for_each(|(column, &value)| column.0[lane] = value);
    }
    columns
}
