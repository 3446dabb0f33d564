//! Chooses the scales and codes that leave the least weighted squared error.
//!
//! Every format stores a group of values as `scale * level + min`. Given the scale and the min, the best level for a
//! value is the nearest; given the levels, the best scale and min are a least-squares line. Alternating the two
//! converges to one of many local minima, so the search starts from a range of scales and keeps the best.
//!
//! Sixteen groups are searched at once, one in each lane, so that no step looks across a vector.

use super::columns::Columns;
use super::lanes::{LANES, Lanes, SHIFT};
use super::weights::regularize;
use crate::formats::nonlinear::IQ4_LEVELS;
use crate::four;
use crate::isa::{Floats, Ints, Isa, Lookups, Table};

/// What a format can store, and how hard to search it.
#[derive(Clone, Copy)]
pub struct Search {
    /// The values that share a scale.
    pub(super) group: usize,
    /// The lowest and the highest level.
    pub(super) levels: (f32, f32),
    /// Whether the levels are IQ4's.
    pub(super) is_non_linear: bool,
    pub(super) has_min: bool,
    /// In a block of 256, the range of the integers that multiply the block's `d` and `dmin` to give a group's scale
    /// and min.
    pub(super) multipliers: Option<(f32, f32)>,
    pub(super) starts: &'static [Starts],
    /// How many more times the best start is refitted.
    pub(super) refinements: usize,
}

/// Evenly spaced starting points. Each stretches a group's values to overshoot the levels by some amount.
#[derive(Clone, Copy)]
pub(super) struct Starts {
    pub overshoot: (f32, f32),
    pub count: usize,
    /// Where the overshoot goes, from 0 for the lowest level to 1 for the highest. Without a min, it is at one end.
    pub side: f32,
}

/// `N` values of each of [`LANES`] groups, and how much each one's error counts. If `NON_LINEAR`, the levels are IQ4's.
pub(super) struct Tile<I, const N: usize, const NON_LINEAR: bool> {
    pub isa: I,
    pub values: [Lanes; N],
    pub weights: [Lanes; N],
}

#[derive(Clone, Copy)]
pub struct Line {
    pub(super) scale: Lanes,
    pub(super) min: Lanes,
}

/// A tile as it will be stored: a group's line is its `block_scales` times its `multipliers`.
pub(super) struct Quantized<const N: usize> {
    pub block_scales: Line,
    pub multipliers: Line,
    /// Counted from the lowest level.
    pub codes: [[u8; N]; LANES],
}

/// Weighted sums over a group, of its values `x` and the levels `q` chosen for them.
#[derive(Clone, Copy)]
pub(super) struct Sums {
    one: Lanes,
    x: Lanes,
    q: Lanes,
    qq: Lanes,
    qx: Lanes,
}

/// The best that each group has found so far.
pub(super) struct Best {
    pub line: Line,
    pub cost: Lanes,
}

impl Line {
    pub(super) const ZERO: Self = Self { scale: Lanes::ZERO, min: Lanes::ZERO };

    #[inline(always)]
    pub(super) fn times(self, other: Self) -> Self {
        Self { scale: self.scale * other.scale, min: self.min * other.min }
    }

    #[inline(always)]
    pub(super) fn to_half(self) -> Self {
        Self { scale: self.scale.to_half(), min: self.min.to_half() }
    }
}

impl Best {
    #[inline(always)]
    pub fn new(line: Line) -> Self {
        Self { line, cost: Lanes::all(f32::INFINITY) }
    }

    /// A cost that is NaN, as from fitting a line to one point, never wins.
    #[inline(always)]
    pub fn keep_if_better(&mut self, line: Line, cost: Lanes) {
        self.line.scale = cost.select_if_less(self.cost, line.scale, self.line.scale);
        self.line.min = cost.select_if_less(self.cost, line.min, self.line.min);
        self.cost = cost.min(self.cost);
    }
}

impl Sums {
    /// For fitting `values` with `scale * levels + min * ones`. `ones` is empty if there is no min.
    pub fn of(weights: &[Lanes], values: &[Lanes], levels: &[Lanes], ones: &[Lanes]) -> Self {
        let dot = |a: &[Lanes], b: &[Lanes]| {
            weights.iter().zip(a).zip(b).fold(Lanes::ZERO, |sum, ((&weight, &a), &b)| sum + weight * a * b)
        };
        Self {
            one: dot(ones, ones),
            x: dot(ones, values),
            q: dot(ones, levels),
            qq: dot(levels, levels),
            qx: dot(levels, values),
        }
    }

    /// The weighted squared error of `line`, less the part that is the same for every line.
    #[inline(always)]
    pub fn cost(self, Line { scale, min }: Line) -> Lanes {
        scale * (scale * self.qq + (min * self.q - self.qx) * 2.0) + min * (min * self.one - self.x * 2.0)
    }

    /// The least-squares line. It passes through zero unless its min would be under `min_below`.
    #[inline(always)]
    pub fn fit(self, min_below: f32) -> Line {
        let through_zero = self.qx / self.qq;
        if min_below == f32::NEG_INFINITY {
            return Line { scale: through_zero, min: Lanes::ZERO };
        }
        let determinant = self.one * self.qq - self.q * self.q;
        let scale = (self.one * self.qx - self.q * self.x) / determinant;
        let min = (self.x - scale * self.q) / self.one;
        // If all levels are equal, the determinant is only rounding noise.
        let limit = (self.one * self.qq * 1e-5).select_if_less(
            determinant,
            Lanes::all(min_below),
            Lanes::all(f32::NEG_INFINITY),
        );
        Line { scale: min.select_if_less(limit, scale, through_zero), min: min.select_if_less(limit, min, Lanes::ZERO) }
    }
}

impl Search {
    /// Blocks of 256 store a min's magnitude but not its sign.
    #[inline(always)]
    pub(super) fn min_below(&self) -> f32 {
        match (self.has_min, self.multipliers) {
            (false, _) => f32::NEG_INFINITY,
            (true, Some(_)) => 0.0,
            (true, None) => f32::INFINITY,
        }
    }

    /// The two multipliers on either side of `ideal`, or with a min, the four.
    #[inline(always)]
    pub(super) fn multipliers_near(&self, ideal: Line, block_scales: Line) -> impl Iterator<Item = Line> + use<> {
        let (low, high) = self.multipliers.expect("only a block of several groups has multipliers");
        let wanted = ideal.times(Line { scale: block_scales.scale.inverse(), min: block_scales.min.inverse() });
        let (mut lines, mut count) = ([Line::ZERO; 4], 0);
        for nudge in [-0.5, 0.5] {
            let scale = (wanted.scale + nudge).clamp(low, high).round();
            // The min follows the scale, so that the middle of the range stays where it was.
            let shift =
                (wanted.scale - scale) * block_scales.scale * (self.levels.1 / 2.0) * block_scales.min.inverse();
            for &min_nudge in if self.has_min { &[-0.5, 0.5][..] } else { &[0.0] } {
                lines[count] = Line { scale, min: (wanted.min + shift + min_nudge).clamp(0.0, high).round() };
                count += 1;
            }
        }
        lines.into_iter().take(count)
    }
}

/// Finds the best line for one group in each lane, as if scales could be stored exactly.
#[inline(always)]
pub fn search_line<I: Isa>(isa: I, search: &Search, group: &Columns, line: &mut Line) {
    *line = match (search.group, search.is_non_linear) {
        (16, _) => Tile::<I, 16, false>::line_for(isa, search, group),
        (_, false) => Tile::<I, 32, false>::line_for(isa, search, group),
        (_, true) => Tile::<I, 32, true>::line_for(isa, search, group),
    };
}

impl<I: Isa, const N: usize, const NON_LINEAR: bool> Tile<I, N, NON_LINEAR> {
    #[inline(always)]
    pub fn quantize(&self, search: &Search) -> Quantized<N> {
        let (totals, least, most) = self.statistics();
        let ideal = self.best_line(search, totals, least, most);
        let (block_scales, multipliers) = match search.multipliers {
            Some(range) => self.fit_block_scales(search, totals, ideal, range),
            None => (ideal.to_half(), Line { scale: Lanes::all(1.0), min: Lanes::all(1.0) }),
        };
        Quantized { block_scales, multipliers, codes: self.codes(search, block_scales.times(multipliers)) }
    }

    #[inline(always)]
    fn line_for(isa: I, search: &Search, group: &Columns) -> Line {
        let mut tile = Self { isa, values: [Lanes::ZERO; N], weights: [Lanes::ZERO; N] };
        tile.values.copy_from_slice(group.values);
        tile.weights.copy_from_slice(group.weights);
        regularize(&mut tile.weights);
        let (totals, least, most) = tile.statistics();
        tile.best_line(search, totals, least, most)
    }

    /// The sums that do not depend on levels, and each group's least and greatest value.
    #[inline(always)]
    fn statistics(&self) -> (Sums, Lanes, Lanes) {
        let [mut one, mut x, mut least, mut most] = [Lanes::ZERO; 4];
        for at in (0..LANES).step_by(I::LANES) {
            let (zero, first) = (self.isa.floats(0.0), self.load(&self.values[0], at));
            let (mut weight_sum, mut value_sum, mut low, mut high) = (zero, zero, first, first);
            for i in 0..N {
                let (value, weight) = (self.load(&self.values[i], at), self.load(&self.weights[i], at));
                (weight_sum, value_sum) = (weight_sum + weight, value_sum + weight * value);
                (low, high) = (value.select_if_less(low, value, low), high.select_if_less(value, value, high));
            }
            for (vector, lanes) in [(weight_sum, &mut one), (value_sum, &mut x), (low, &mut least), (high, &mut most)] {
                vector.store(&mut lanes.0[at..]);
            }
        }
        (Sums { one, x, q: Lanes::ZERO, qq: Lanes::ZERO, qx: Lanes::ZERO }, least, most)
    }

    /// Each group's best line, as if scales could be stored exactly.
    #[inline(always)]
    fn best_line(&self, search: &Search, totals: Sums, least: Lanes, most: Lanes) -> Line {
        let mut best = Best::new(Self::start(search, least, most, 0.0, 0.0));
        for &Starts { overshoot: (first, last), count, side } in search.starts {
            for index in 0..count {
                let overshoot = first + (last - first) * index as f32 / (count.max(2) - 1) as f32;
                self.refit(search, totals, Self::start(search, least, most, overshoot, side), &mut best);
            }
        }
        for _ in 0..search.refinements {
            self.refit(search, totals, best.line, &mut best);
        }
        best.line
    }

    #[inline(always)]
    fn start(search: &Search, least: Lanes, most: Lanes, overshoot: f32, side: f32) -> Line {
        let (low, high) = search.levels;
        if search.has_min {
            let least = least.min(Lanes::all(search.min_below()));
            let scale = (most - least) * (1.0 / (high + overshoot));
            return Line { scale, min: least + scale * (overshoot * (1.0 - side)) };
        }
        let extreme = (least + most).select_if_less(Lanes::ZERO, least, most);
        Line { scale: extreme * (1.0 / if side == 0.0 { low - overshoot } else { high + overshoot }), min: Lanes::ZERO }
    }

    #[inline(always)]
    fn refit(&self, search: &Search, totals: Sums, line: Line, best: &mut Best) {
        let sums = self.assign(search, totals, line);
        let fitted = sums.fit(search.min_below());
        best.keep_if_better(fitted, sums.cost(fitted));
    }

    /// Turns the lines of each block's groups into a shared `d` and `dmin`, and small integers to multiply them by.
    #[inline(always)]
    fn fit_block_scales(&self, search: &Search, totals: Sums, ideal: Line, (low, high): (f32, f32)) -> (Line, Line) {
        let (groups, far) = (256 / N, if low < 0.0 { low } else { high });
        let block_scales =
            Line { scale: ideal.scale.run_extremes(groups) / far, min: ideal.min.run_extremes(groups) / far };
        let block_scales = block_scales.to_half();

        // Rounding a multiplier moves every level, so its neighbours are judged with levels chosen afresh.
        let mut best = Best::new(Line::ZERO);
        for multipliers in search.multipliers_near(ideal, block_scales) {
            let line = block_scales.times(multipliers);
            best.keep_if_better(multipliers, self.assign(search, totals, line).cost(line));
        }

        // With levels and multipliers fixed, `d` and `dmin` are one more least-squares line, through the whole block.
        let (sums, Line { scale, min }) = (self.assign(search, totals, block_scales.times(best.line)), best.line);
        let block = Sums {
            one: (sums.one * min * min).run_sums(groups),
            x: (sums.x * min).run_sums(groups),
            q: (sums.q * scale * min).run_sums(groups),
            qq: (sums.qq * scale * scale).run_sums(groups),
            qx: (sums.qx * scale).run_sums(groups),
        };
        let fitted = block.fit(search.min_below()).to_half();
        let mut best_scales = Best { line: block_scales, cost: block.cost(block_scales) };
        best_scales.keep_if_better(fitted, block.cost(fitted));
        (best_scales.line, best.line)
    }

    /// For non-linear levels, the entry of `table` for each value of the lanes from `at` on.
    #[inline(always)]
    fn cells<'a>(
        &self,
        search: &Search,
        table: &'a Table<512>,
        at: usize,
        min: I::Floats,
        inverse: I::Floats,
    ) -> Option<Lookups<'a, I::Ints, 512, N>> {
        if !NON_LINEAR {
            return None;
        }
        let mut cells = Lookups::new(table, self.isa.ints(0));
        for (quad, values) in self.values.as_chunks::<4>().0.iter().enumerate() {
            cells.set(quad, four!(|j| self.place(search, (self.load(&values[j], at) - min) * inverse).as_ints()));
        }
        Some(cells)
    }

    /// Gives each value its nearest level on `line`.
    #[inline(always)]
    fn assign(&self, search: &Search, mut sums: Sums, line: Line) -> Sums {
        let inverse = line.scale.inverse();
        for at in (0..LANES).step_by(I::LANES) {
            let (min, inverse) = (self.load(&line.min, at), self.load(&inverse, at));
            let [mut q, mut qq, mut qx] = [self.isa.floats(0.0); 3];
            let cells = self.cells(search, &IQ4_CELLS.0, at, min, inverse);
            for i in 0..N {
                let value = self.load(&self.values[i], at);
                let level = match &cells {
                    Some(cells) => cells.get(i).as_floats(),
                    None => self.place(search, (value - min) * inverse) - value.splat(SHIFT),
                };
                let weighted = self.load(&self.weights[i], at) * level;
                (q, qq, qx) = (q + weighted, qq + weighted * level, qx + weighted * value);
            }
            q.store(&mut sums.q.0[at..]);
            qq.store(&mut sums.qq.0[at..]);
            qx.store(&mut sums.qx.0[at..]);
        }
        sums
    }

    #[inline(always)]
    fn codes(&self, search: &Search, line: Line) -> [[u8; N]; LANES] {
        let (inverse, mut codes) = (line.scale.inverse(), [[0; N]; LANES]);
        let offset = self.isa.ints(-search.levels.0 as u32);
        for at in (0..LANES).step_by(I::LANES) {
            let (min, inverse) = (self.load(&line.min, at), self.load(&inverse, at));
            let cells = self.cells(search, &IQ4_CELLS.1, at, min, inverse);
            for i in (0..N).step_by(4) {
                let (mut word, mut words) = (self.isa.ints(0), Lanes::ZERO);
                for byte in 0..4 {
                    let place = self.place(search, (self.load(&self.values[i + byte], at) - min) * inverse).as_ints();
                    let code = if let Some(cells) = &cells { cells.get(i + byte) } else { (place + offset).mask(0xFF) };
                    word = word >> 8 | code << 24;
                }
                word.as_floats().store(&mut words.0);
                for (group, word) in codes[at..][..I::LANES].iter_mut().zip(words.0) {
                    group[i..i + 4].copy_from_slice(&word.to_le_bytes());
                }
            }
        }
        codes
    }

    /// [`SHIFT`] plus the level nearest to `position`, or for non-linear levels, plus its index in [`IQ4_CELLS`].
    #[inline(always)]
    fn place(&self, search: &Search, position: I::Floats) -> I::Floats {
        let (low, high) = (position.splat(search.levels.0), position.splat(search.levels.1));
        let inside = position.max(low);
        let inside = inside.select_if_less(high, inside, high);
        let place = if NON_LINEAR { inside + inside + inside.splat(253.5) } else { inside };
        place + place.splat(SHIFT)
    }

    #[inline(always)]
    fn load(&self, lanes: &Lanes, at: usize) -> I::Floats {
        self.isa.load(&lanes.0[at..])
    }
}

/// The bits of the nearest IQ4 level, and its code, for each half unit from -127 up.
static IQ4_CELLS: (Table<512>, Table<512>) = {
    let (mut levels, mut codes, mut cell, mut code) = ([0; 512], [0; 512], 0, 0);
    while cell < 512 {
        if code < 15 && IQ4_LEVELS[code] as i32 + IQ4_LEVELS[code + 1] as i32 <= cell as i32 - 254 {
            code += 1;
        }
        (levels[cell], codes[cell]) = ((IQ4_LEVELS[code] as f32).to_bits(), code as u32);
        cell += 1;
    }
    (Table::new(levels), Table::new(codes))
};
