//! Chooses the scales and codes that leave the least weighted squared error.
//!
//! Every format stores a group of values as `scale * level + min`. Given the scale and the min, the best level for a
//! value is the nearest; given the levels, the best scale and min are a least-squares line. Alternating the two
//! settles in the nearest of many small dips, so the search starts from a spread of scales and keeps the best.
//!
//! Sixteen groups are searched at once, one in each lane, so that no step looks across a vector.

use super::lanes::{LANES, Lanes, lanes};
use crate::formats::nonlinear::IQ4_LEVELS;

/// What a format can store, and how hard to search it.
#[derive(Clone, Copy)]
pub(super) struct Search {
    /// The lowest and the highest level.
    pub levels: (f32, f32),
    pub has_min: bool,
    /// In a block of 256, the range of the integers that multiply the block's steps to give a group's scale and min.
    pub multipliers: Option<(f32, f32)>,
    pub starts: &'static [Starts],
    /// How many more times the best start is refitted.
    pub polish: usize,
}

/// Evenly spaced starting points. Each stretches a group's values to overshoot the levels by some amount.
#[derive(Clone, Copy)]
pub(super) struct Starts {
    pub overshoot: (f32, f32),
    pub count: usize,
    /// Where the overshoot goes, from 0 for the lowest level to 1 for the highest. Without a min, it is at one end.
    pub side: f32,
}

/// `N` values of each of [`LANES`] groups, and how much each one's error counts. If `UNEVEN`, the levels are IQ4's.
pub(super) struct Tile<const N: usize, const UNEVEN: bool> {
    pub values: [Lanes; N],
    pub weights: [Lanes; N],
}

#[derive(Clone, Copy)]
pub(super) struct Line {
    pub scale: Lanes,
    pub min: Lanes,
}

/// A tile as it will be stored: a group's line is its `steps` times its `multipliers`.
pub(super) struct Quantized<const N: usize> {
    pub steps: Line,
    pub multipliers: Line,
    /// Counted from the lowest level.
    pub codes: [[u8; N]; LANES],
}

/// Weighted sums over a group, of its values `x` and the levels `q` chosen for them.
#[derive(Clone, Copy)]
struct Sums {
    one: Lanes,
    x: Lanes,
    q: Lanes,
    qq: Lanes,
    qx: Lanes,
}

/// The best that each group has found so far.
struct Best {
    line: Line,
    cost: Lanes,
}

impl Line {
    #[inline(always)]
    fn times(self, other: Self) -> Self {
        Self { scale: self.scale * other.scale, min: self.min * other.min }
    }

    #[inline(always)]
    fn to_half(self) -> Self {
        Self { scale: self.scale.to_half(), min: self.min.to_half() }
    }
}

impl Best {
    #[inline(always)]
    fn new(line: Line) -> Self {
        Self { line, cost: Lanes::all(f32::INFINITY) }
    }

    /// A cost that is NaN, as comes of fitting a line to one point, never wins.
    #[inline(always)]
    fn offer(&mut self, line: Line, cost: Lanes) {
        self.line.scale = cost.if_less(self.cost, line.scale, self.line.scale);
        self.line.min = cost.if_less(self.cost, line.min, self.line.min);
        self.cost = cost.min(self.cost);
    }
}

impl Sums {
    /// The weighted squared error of `line`, less the part that is the same for every line.
    #[inline(always)]
    fn cost(self, Line { scale, min }: Line) -> Lanes {
        scale * (scale * self.qq + (min * self.q - self.qx) * 2.0) + min * (min * self.one - self.x * 2.0)
    }

    /// The least-squares line. It passes through zero unless its min would be under `min_below`.
    #[inline(always)]
    fn fit(self, min_below: f32) -> Line {
        let through_zero = self.qx / self.qq;
        if min_below == f32::NEG_INFINITY {
            return Line { scale: through_zero, min: Lanes::ZERO };
        }
        let spread = self.one * self.qq - self.q * self.q;
        let scale = (self.one * self.qx - self.q * self.x) / spread;
        let min = (self.x - scale * self.q) / self.one;
        // Levels that are all alike leave only rounding noise in the spread.
        let limit = (self.one * self.qq * 1e-5).if_less(spread, Lanes::all(min_below), Lanes::all(f32::NEG_INFINITY));
        Line { scale: min.if_less(limit, scale, through_zero), min: min.if_less(limit, min, Lanes::ZERO) }
    }
}

impl Search {
    /// Blocks of 256 store a min's size but not its sign.
    #[inline(always)]
    fn min_below(&self) -> f32 {
        match (self.has_min, self.multipliers) {
            (false, _) => f32::NEG_INFINITY,
            (true, Some(_)) => 0.0,
            (true, None) => f32::INFINITY,
        }
    }
}

impl<const N: usize, const UNEVEN: bool> Tile<N, UNEVEN> {
    #[inline(always)]
    pub fn quantize(&self, search: &Search) -> Quantized<N> {
        let mut totals = Sums { one: Lanes::ZERO, x: Lanes::ZERO, q: Lanes::ZERO, qq: Lanes::ZERO, qx: Lanes::ZERO };
        for i in 0..N {
            totals.one = totals.one + self.weights[i];
            totals.x = totals.x + self.weights[i] * self.values[i];
        }
        let ideal = self.best_line(search, totals);
        let (steps, multipliers) = match search.multipliers {
            Some(range) => self.share_steps(search, totals, ideal, range),
            None => (ideal.to_half(), Line { scale: Lanes::all(1.0), min: Lanes::all(1.0) }),
        };
        Quantized { steps, multipliers, codes: self.codes(search, steps.times(multipliers)) }
    }

    /// Each group's best line, as if scales could be stored exactly.
    #[inline(always)]
    fn best_line(&self, search: &Search, totals: Sums) -> Line {
        let (mut least, mut most) = (self.values[0], self.values[0]);
        for &value in &self.values {
            (least, most) = (least.min(value), most.max(value));
        }
        let mut best = Best::new(Self::start(search, least, most, 0.0, 0.0));
        for &Starts { overshoot: (first, last), count, side } in search.starts {
            for index in 0..count {
                let overshoot = first + (last - first) * index as f32 / (count.max(2) - 1) as f32;
                self.refit(search, totals, Self::start(search, least, most, overshoot, side), &mut best);
            }
        }
        for _ in 0..search.polish {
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
        let extreme = (least + most).if_less(Lanes::ZERO, least, most);
        Line { scale: extreme * (1.0 / if side == 0.0 { low - overshoot } else { high + overshoot }), min: Lanes::ZERO }
    }

    #[inline(always)]
    fn refit(&self, search: &Search, totals: Sums, line: Line, best: &mut Best) {
        let sums = self.assign(search, totals, line);
        let fitted = sums.fit(search.min_below());
        best.offer(fitted, sums.cost(fitted));
    }

    /// Turns the lines of each block's groups into two shared steps, and small integers to multiply them by.
    #[inline(always)]
    fn share_steps(&self, search: &Search, totals: Sums, ideal: Line, (low, high): (f32, f32)) -> (Line, Line) {
        let (groups, far) = (256 / N, if low < 0.0 { low } else { high });
        let steps = Line { scale: ideal.scale.run_extremes(groups) / far, min: ideal.min.run_extremes(groups) / far };
        let steps = steps.to_half();

        // Rounding a multiplier moves every level, so its neighbours are judged with levels chosen afresh.
        let wanted = ideal.times(Line { scale: steps.scale.inverse(), min: steps.min.inverse() });
        let mut best = Best::new(Line { scale: Lanes::ZERO, min: Lanes::ZERO });
        for nudge in [-0.5, 0.5] {
            let scale = (wanted.scale + nudge).clamp(low, high).round();
            // The min follows the scale, so that the middle of the range stays where it was.
            let shift = (wanted.scale - scale) * steps.scale * (search.levels.1 / 2.0) * steps.min.inverse();
            for &min_nudge in if search.has_min { &[-0.5, 0.5][..] } else { &[0.0] } {
                let multipliers = Line { scale, min: (wanted.min + shift + min_nudge).clamp(0.0, high).round() };
                let line = steps.times(multipliers);
                best.offer(multipliers, self.assign(search, totals, line).cost(line));
            }
        }

        // With levels and multipliers fixed, the two steps are one more least-squares line, through the whole block.
        let (sums, Line { scale, min }) = (self.assign(search, totals, steps.times(best.line)), best.line);
        let block = Sums {
            one: (sums.one * min * min).run_sums(groups),
            x: (sums.x * min).run_sums(groups),
            q: (sums.q * scale * min).run_sums(groups),
            qq: (sums.qq * scale * scale).run_sums(groups),
            qx: (sums.qx * scale).run_sums(groups),
        };
        let fitted = block.fit(search.min_below()).to_half();
        let mut best_steps = Best { line: steps, cost: block.cost(steps) };
        best_steps.offer(fitted, block.cost(fitted));
        (best_steps.line, best.line)
    }

    /// Gives each value its nearest level on `line`.
    #[inline(always)]
    fn assign(&self, search: &Search, mut sums: Sums, line: Line) -> Sums {
        let inverse = line.scale.inverse();
        for i in 0..N {
            let level = Self::nearest::<false>(search, (self.values[i] - line.min) * inverse);
            let weighted = self.weights[i] * level;
            sums.q = sums.q + weighted;
            sums.qq = sums.qq + weighted * level;
            sums.qx = sums.qx + weighted * self.values[i];
        }
        sums
    }

    #[inline(always)]
    fn codes(&self, search: &Search, line: Line) -> [[u8; N]; LANES] {
        let (inverse, mut codes) = (line.scale.inverse(), [[0; N]; LANES]);
        for i in (0..N).step_by(4) {
            let mut words = [0_u32; LANES];
            for byte in 0..4 {
                // Adding 2^23 leaves a small integer in the float's low bits.
                let code = Self::nearest::<true>(search, (self.values[i + byte] - line.min) * inverse) + 8_388_608.0;
                for (word, code) in words.iter_mut().zip(code.0) {
                    *word |= (code.to_bits() & 0xFF) << (8 * byte);
                }
            }
            for (group, word) in codes.iter_mut().zip(words) {
                group[i..i + 4].copy_from_slice(&word.to_le_bytes());
            }
        }
        codes
    }

    /// The level nearest to `position`, or if `CODE`, its number.
    #[inline(always)]
    fn nearest<const CODE: bool>(search: &Search, position: Lanes) -> Lanes {
        let (low, high) = search.levels;
        if !UNEVEN {
            let level = position.clamp(low, high).round();
            return if CODE { level - low } else { level };
        }
        let mut level = Lanes::all(if CODE { 0.0 } else { low });
        for pair in IQ4_LEVELS.windows(2) {
            let (below, above) = (f32::from(pair[0]), f32::from(pair[1]));
            let (boundary, rise) = ((below + above) / 2.0, if CODE { 1.0 } else { above - below });
            level = level + lanes!(|i| if boundary < position.0[i] { rise } else { 0.0 });
        }
        level
    }
}
