//! Quantizes weights by searching for the best scales. The KV cache is only rounded.

use packwise_gguf::TensorType::{self, *};

use super::lanes::{LANES, Lanes};
use super::pack::{Block, pack};
use super::search::{Quantized, Search, Starts, Tile};
use crate::isa::{Floats, Ints, Isa, StridedRows};
use crate::kernels::BlockKernels;

#[inline(always)]
pub fn groups_of_16<I: Isa>(isa: I, job: &QuantizeJob, out: &mut [u8]) {
    job.run::<I, 16, false>(isa, out);
}

#[inline(always)]
pub fn groups_of_32<I: Isa>(isa: I, job: &QuantizeJob, out: &mut [u8]) {
    job.run::<I, 32, false>(isa, out);
}

#[inline(always)]
pub fn non_linear<I: Isa>(isa: I, job: &QuantizeJob, out: &mut [u8]) {
    job.run::<I, 32, true>(isa, out);
}

/// The starts were chosen on trained weights, as the fewest that come close to an exhaustive search.
pub(super) fn search_for(kind: TensorType, has_imatrix: bool) -> Option<Search> {
    macro_rules! starts {
        ($($count:literal from $first:literal to $last:literal at $side:literal),*) => {
            &[$(Starts { overshoot: ($first, $last), count: $count, side: $side }),*][..]
        };
    }
    let levels = match kind {
        Q2_K => (0.0, 3.0),
        Q3_K => (-4.0, 3.0),
        Q4_0 => (-8.0, 7.0),
        Q4_1 | Q4_K => (0.0, 15.0),
        Q5_0 => (-16.0, 15.0),
        Q5_1 | Q5_K => (0.0, 31.0),
        Q6_K => (-32.0, 31.0),
        IQ4_NL | IQ4_XS => (-127.0, 113.0),
        _ => return None,
    };
    let multipliers = match kind {
        Q2_K => Some((0.0, 15.0)),
        Q4_K | Q5_K => Some((0.0, 63.0)),
        Q3_K | IQ4_XS => Some((-32.0, 31.0)),
        Q6_K => Some((-128.0, 127.0)),
        _ => None,
    };
    let (starts, refinements) = match kind {
        // These four are chosen for speed, so they get a full search only with an imatrix.
        Q4_0 | Q4_1 | Q5_0 | Q5_1 if !has_imatrix => (starts![], 1),
        Q2_K => (starts![4 from -0.3 to 1.2 at 0.0, 4 from -0.3 to 1.2 at 0.5, 4 from -0.3 to 1.2 at 1.0], 2),
        Q4_1 | Q5_1 | Q4_K | Q5_K => {
            (starts![7 from -1.2 to 1.2 at 0.0, 7 from -1.0 to 1.4 at 0.5, 7 from -1.2 to 1.2 at 1.0], 2)
        }
        Q3_K if !has_imatrix => (starts![5 from -0.6 to 0.6 at 0.0], 0),
        Q3_K | Q4_0 => (starts![11 from -1.0 to 1.0 at 0.0, 3 from -0.2 to 0.6 at 1.0], 1),
        Q5_0 => (starts![16 from -2.0 to 1.0 at 0.0], 1),
        Q6_K => (starts![20 from -5.0 to 0.7 at 0.0], 1),
        _ => (starts![6 from -12.0 to 18.0 at 0.0, 5 from -8.0 to 16.0 at 1.0], 1),
    };
    let group = if matches!(kind, Q2_K | Q3_K | Q6_K) { 16 } else { 32 };
    let is_non_linear = matches!(kind, IQ4_NL | IQ4_XS);
    Some(Search { group, levels, is_non_linear, has_min: levels.0 == 0.0, multipliers, starts, refinements })
}

/// Values to be searched for their best blocks.
pub struct QuantizeJob<'a> {
    kind: TensorType,
    search: Search,
    values: &'a [f32],
    imatrix: Option<&'a [f32]>,
}

impl<'a> QuantizeJob<'a> {
    /// `None` for the types that have no search.
    pub fn new(kind: TensorType, values: &'a [f32], imatrix: Option<&'a [f32]>) -> Option<Self> {
        Some(Self { kind, search: search_for(kind, imatrix.is_some())?, values, imatrix })
    }

    pub fn quantize(&self, kernels: &dyn BlockKernels, out: &mut [u8]) {
        match (self.search.group, self.search.is_non_linear) {
            (16, _) => kernels.quantize_groups_of_16(self, out),
            (_, false) => kernels.quantize_groups_of_32(self, out),
            (_, true) => kernels.quantize_non_linear(self, out),
        }
    }

    /// Works through the values a tile at a time, in groups of `N`.
    #[inline(always)]
    fn run<I: Isa, const N: usize, const NON_LINEAR: bool>(&self, isa: I, out: &mut [u8]) {
        let (block_bytes, groups) = (self.kind.block_bytes(), self.kind.block_values() / N);
        let mut tile = Tile::<I, N, NON_LINEAR> { isa, values: [Lanes::ZERO; N], weights: [Lanes::all(1.0); N] };
        let mut imatrix = self.imatrix.map(|columns| columns.as_chunks::<N>().0.iter().cycle());
        let tiles = self.values.as_chunks::<N>().0.chunks(LANES);
        for (values, out) in tiles.zip(out.chunks_mut(LANES / groups * block_bytes)) {
            if values.len() < LANES {
                transpose(isa, &gather(&mut values.iter()), &mut tile.values);
            } else {
                transpose(isa, values, &mut tile.values);
            }
            if let Some(imatrix) = &mut imatrix {
                transpose(isa, &gather(imatrix), &mut tile.weights);
                regularize(&mut tile.weights);
            }
            let Quantized { block_scales, multipliers, codes } = tile.quantize(&self.search);
            out.fill(0);
            for (first, out) in (0..).step_by(groups).zip(out.chunks_exact_mut(block_bytes)) {
                let block = Block {
                    d: block_scales.scale.0[first],
                    dmin: block_scales.min.0[first],
                    scales: &multipliers.scale.0[first..][..groups],
                    mins: &multipliers.min.0[first..][..groups],
                    codes: codes[first..][..groups].as_flattened(),
                };
                pack(self.kind, block, out);
            }
        }
    }
}

/// A tile's worth of groups, with zeros once there are no more.
#[inline(always)]
fn gather<'a, const N: usize>(groups: &mut impl Iterator<Item = &'a [f32; N]>) -> [[f32; N]; LANES] {
    let mut tile = [[0.0; N]; LANES];
    for (place, group) in tile.iter_mut().zip(groups) {
        *place = *group;
    }
    tile
}

/// Puts each group in a lane.
#[inline(always)]
fn transpose<I: Isa, const N: usize>(isa: I, groups: &[[f32; N]], out: &mut [Lanes; N]) {
    for at in (0..LANES).step_by(I::LANES) {
        let rows = StridedRows::of_floats(groups[at..].as_flattened(), N, I::LANES, N);
        for (quad, out) in out.as_chunks_mut::<4>().0.iter_mut().enumerate() {
            for (column, out) in isa.load_transposed(rows, 16 * quad).into_iter().zip(out) {
                column.as_floats().store(&mut out.0[at..]);
            }
        }
    }
}

/// Keeps the weights within a group close enough for single-precision sums to notice them all, and above zero.
#[inline(always)]
pub(super) fn regularize(weights: &mut [Lanes]) {
    let mut largest = Lanes::ZERO;
    for &weight in &*weights {
        largest = largest.max(weight);
    }
    for weight in weights {
        *weight = weight.clamp(0.0, 1e12) + largest.clamp(1e-8, 1e12) * 1e-4;
    }
}
