//! Finds the nearest point in the codebook of an IQ2 or IQ3 type, for sixteen vectors at once.
//!
//! A point's squared distance is that of its first half plus that of its second, and a half has at most 81 values.
//! So the search tabulates both halves, and then needs only one minimum for each point.

use std::sync::LazyLock;

use packwise_gguf::TensorType::{self, *};

use super::lanes::{LANES, Lanes};
use crate::formats::{codebooks, grid};
use crate::isa::Table;

/// Signs are stored for this many values together, which is one point of IQ2 or two of IQ3.
pub(super) const VECTOR: usize = 8;
/// More than the values that half a point can have. While it is compared, a cost has its half in these low bits.
const HALVES: usize = 128;

pub struct Codebook {
    /// The magnitudes, in units of the block's `d` times the group's odd multiplier.
    levels: Vec<f32>,
    /// The values in a point.
    pub(super) point_len: usize,
    /// The values that share a multiplier.
    pub(super) group: usize,
    /// Whether each vector must have an even number of negative values.
    has_parity: bool,
    /// Each first half that occurs, with the second halves that follow it.
    points: Vec<(u8, Vec<u8>)>,
    /// A point's index, by its two halves.
    indices: Vec<u16>,
    /// The ranks of the levels in each half.
    ranks: Vec<[u8; 4]>,
    /// The root mean square of the points' values.
    pub(super) typical_level: f32,
}

impl Codebook {
    pub(super) fn of(kind: TensorType) -> Option<&'static Self> {
        macro_rules! built_once {
            ($kind:ident, $levels:ident, $factor:literal) => {{
                static BOOK: LazyLock<Codebook> =
                    LazyLock::new(|| Codebook::new($kind, &codebooks::$kind, &grid::$levels, $factor));
                Some(&*BOOK)
            }};
        }
        match kind {
            IQ2_XXS => built_once!(IQ2_XXS, IQ2_LEVELS, 0.125),
            IQ2_XS => built_once!(IQ2_XS, IQ2_LEVELS, 0.125),
            IQ2_S => built_once!(IQ2_S, IQ2_LEVELS, 0.125),
            IQ3_XXS => built_once!(IQ3_XXS, IQ3_XXS_LEVELS, 0.25),
            IQ3_S => built_once!(IQ3_S, IQ3_S_LEVELS, 1.0),
            _ => None,
        }
    }

    fn new<const N: usize>(kind: TensorType, table: &Table<N>, levels: &[i8; 16], factor: f32) -> Self {
        let levels: Vec<f32> =
            levels.iter().filter(|&&level| level > 0).map(|&level| f32::from(level) * factor).collect();
        let point_len = if matches!(kind, IQ3_XXS | IQ3_S) { 4 } else { 8 };
        let rank_of = |half: usize, place: usize| (half / levels.len().pow(place as u32) % levels.len()) as u8;
        let halves = 0..levels.len().pow(point_len as u32 / 2);
        let ranks = halves.map(|half| std::array::from_fn(|place| rank_of(half, place))).collect();

        let (mut followers, mut indices) = (vec![Vec::new(); HALVES], vec![0; HALVES * HALVES]);
        let mut squares = 0.0;
        for index in 0..N {
            let rank = |i: usize| (table.get(index) >> (i % 4 * 8 + i / 4 * 4) & 7) as usize;
            let point: Vec<usize> = (0..point_len).map(rank).collect();
            let [first, second] = halves_of(&point, levels.len());
            followers[first].push(second as u8);
            indices[first * HALVES + second] = index as u16;
            squares += point.iter().map(|&rank| levels[rank] * levels[rank]).sum::<f32>();
        }
        Self {
            levels,
            point_len,
            group: if matches!(kind, IQ2_XS | IQ2_S) { 16 } else { 32 },
            has_parity: matches!(kind, IQ2_XXS | IQ2_XS | IQ3_XXS),
            points: (0..).zip(followers).filter(|(_, seconds)| !seconds.is_empty()).collect(),
            indices,
            ranks,
            typical_level: (squares / (N * point_len) as f32).sqrt(),
        }
    }

    pub(super) fn top_level(&self) -> f32 {
        self.levels[self.levels.len() - 1]
    }

    /// The index of the point that has the magnitudes of these levels.
    pub(super) fn index(&self, point: &[f32]) -> u16 {
        let mut ranks = [0; VECTOR];
        for (rank, value) in ranks.iter_mut().zip(point) {
            *rank = self.levels.iter().filter(|&&level| level < value.abs()).count();
        }
        let [first, second] = halves_of(&ranks[..point.len()], self.levels.len());
        self.indices[first * HALVES + second]
    }

    /// Replaces each of a vector's values with its signed level in the nearest point.
    #[inline(always)]
    pub(super) fn round(&self, values: &mut [Lanes; VECTOR], weights: &[Lanes; VECTOR]) {
        let mut signs = [Lanes::ZERO; VECTOR];
        for i in 0..VECTOR {
            signs[i] = values[i].select_if_less(Lanes::ZERO, Lanes::all(-1.0), Lanes::all(1.0));
        }
        if self.has_parity {
            make_signs_even(&mut signs, values, weights);
        }
        for i in 0..VECTOR {
            values[i] = values[i] * signs[i];
        }
        for first in (0..VECTOR).step_by(self.point_len) {
            self.round_point(&mut values[first..][..self.point_len], &weights[first..]);
        }
        for i in 0..VECTOR {
            values[i] = values[i] * signs[i];
        }
    }

    #[inline(always)]
    fn round_point(&self, magnitudes: &mut [Lanes], weights: &[Lanes]) {
        let half_len = self.point_len / 2;
        let mut costs = [[Lanes::ZERO; HALVES]; 2];
        for (side, costs) in costs.iter_mut().enumerate() {
            self.tabulate(&magnitudes[side * half_len..][..half_len], &weights[side * half_len..], costs);
        }
        let [first_costs, second_costs] = &mut costs;
        for (half, cost) in second_costs[..self.ranks.len()].iter_mut().enumerate() {
            *cost = cost.with_low_bits(HALVES as u32 - 1, half as u32);
        }

        // The first point is all of the lowest level, so it stands in where no cost is finite.
        let (mut best_cost, mut best_first, mut best_second) = (Lanes::all(f32::INFINITY), Lanes::ZERO, Lanes::ZERO);
        for (first, seconds) in &self.points {
            let mut second = Lanes::all(f32::INFINITY);
            for &half in seconds {
                second = second_costs[usize::from(half) % HALVES].min(second);
            }
            let cost = first_costs[usize::from(*first) % HALVES] + second;
            best_first = cost.select_if_less(best_cost, Lanes::all(f32::from(*first)), best_first);
            best_second = cost.select_if_less(best_cost, second, best_second);
            best_cost = cost.min(best_cost);
        }
        for lane in 0..LANES {
            let halves = [best_first.0[lane] as usize, best_second.0[lane].to_bits() as usize % HALVES];
            for (half, magnitudes) in halves.into_iter().zip(magnitudes.chunks_exact_mut(half_len)) {
                for (magnitude, rank) in magnitudes.iter_mut().zip(self.ranks[half]) {
                    magnitude.0[lane] = self.levels[usize::from(rank)];
                }
            }
        }
    }

    /// The weighted squared distance of `magnitudes` from every possible half. `costs` must start with zero.
    #[inline(always)]
    fn tabulate(&self, magnitudes: &[Lanes], weights: &[Lanes], costs: &mut [Lanes; HALVES]) {
        let mut known = 1;
        for (&magnitude, &weight) in magnitudes.iter().zip(weights) {
            // Rank 0 overwrites the costs so far, so it comes last.
            for (rank, &level) in self.levels.iter().enumerate().rev() {
                let cost = (magnitude - level) * (magnitude - level) * weight;
                for half in 0..known {
                    costs[(rank * known + half) % HALVES] = costs[half % HALVES] + cost;
                }
            }
            known *= self.levels.len();
        }
    }
}

/// Each half of a point as a number, whose digits are its ranks with the first as the lowest.
fn halves_of(ranks: &[usize], levels: usize) -> [usize; 2] {
    let (first, second) = ranks.split_at(ranks.len() / 2);
    [first, second].map(|half| half.iter().rev().fold(0, |number, rank| number * levels + rank))
}

/// Where an odd number of signs are negative, flips the one that costs least.
#[inline(always)]
fn make_signs_even(signs: &mut [Lanes; VECTOR], values: &[Lanes; VECTOR], weights: &[Lanes; VECTOR]) {
    let (mut product, mut least, mut cheapest) = (Lanes::all(1.0), Lanes::all(f32::INFINITY), Lanes::ZERO);
    for i in 0..VECTOR {
        let cost = values[i].abs() * weights[i];
        cheapest = cost.select_if_less(least, Lanes::all(i as f32), cheapest);
        (product, least) = (product * signs[i], cost.min(least));
    }
    for (i, sign) in signs.iter_mut().enumerate() {
        *sign = (cheapest - i as f32).abs().select_if_less(Lanes::all(0.5), *sign * product, *sign);
    }
}
