//! Matmul tasks: which weight rows are read together, and how they are prefetched.
//!
//! Kernels take a *set* of rows at a time, usually one for each lane. With few tokens memory bounds the speed, and
//! processors differ in how many streams a core reads fastest, so the [`Prefetch`] pattern is tuned.

use std::ops::Range;

use crate::isa::{Floats, Isa, MAX_LANES, StridedRows};
use crate::{Output, TensorType};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kernel {
    Gemv,
    SmallBatch,
    Gemm,
}

/// The order in which weights are read from memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Prefetch {
    /// The matrix is cut into as many bands as a set has rows, and a set takes the next row of each band. Every band
    /// is a stream, prefetched this many bytes ahead. Not for the GEMM.
    Bands { distance: usize },
    /// A set's rows are neighbours, and the next set is prefetched in this many streams, a power of two.
    NextSet { streams: usize },
}

/// A matrix whose size has been checked.
#[derive(Clone, Copy)]
pub struct Weights<'a> {
    pub kind: TensorType,
    pub rows: usize,
    pub columns: usize,
    pub row_bytes: usize,
    pub data: &'a [u8],
}

/// Some sets of a matrix's rows, applied to some of a job's tokens.
pub struct MatmulTask<'a> {
    pub weights: Weights<'a>,
    pub sets: Range<usize>,
    /// Its rows of the job's inputs, of which each token has `terms`.
    pub inputs: Range<usize>,
    pub terms: usize,
    /// The number of rows in the job's inputs.
    pub all_inputs: usize,
    pub prefetch: Prefetch,
    /// A row for each of its tokens, `out_stride` apart.
    pub out: Output<'a>,
    pub out_stride: usize,
}

/// The rows `first + lane * step`.
#[derive(Clone, Copy)]
pub(super) struct RowSet {
    first: usize,
    step: usize,
}

/// What to prefetch while a set is read.
pub(super) struct Prefetcher {
    size: usize,
    piece: usize,
    /// The row step for which `offsets` and `pace` were computed.
    step: usize,
    /// Each round fetches a piece for every row of the set. These are the first round's offsets from `start`.
    offsets: [usize; MAX_LANES],
    start: *const u8,
    /// Reading `n` bytes of each row moves every stream on by `n * pace`.
    pace: usize,
}

impl Prefetcher {
    /// For sets of `size` rows, that are read `piece` bytes at a time.
    #[inline(always)]
    pub fn new(size: usize, piece: usize) -> Self {
        Self { size, piece, step: usize::MAX, offsets: [0; MAX_LANES], start: std::ptr::null(), pace: 0 }
    }

    #[inline(always)]
    pub fn begin(&mut self, task: &MatmulTask, set: RowSet) {
        let (Weights { data, rows, row_bytes, .. }, size) = (task.weights, self.size);
        let (count, distance) = match task.prefetch {
            Prefetch::Bands { distance } => (size, distance),
            Prefetch::NextSet { streams } => {
                (streams.min(size), if set.first + size < rows { size * row_bytes } else { 0 })
            }
        };
        self.start = data.as_ptr().wrapping_add(set.first * row_bytes + distance);
        if self.step != set.step {
            (self.step, self.pace) = (set.step, size >> count.ilog2());
            self.offsets = stream_offsets(count, self.pace * set.step * row_bytes, self.piece);
        }
    }

    /// The start of the round to prefetch once `passed` bytes of each row have been read.
    #[inline(always)]
    pub fn round(&self, passed: usize) -> *const u8 {
        self.start.wrapping_add(passed * self.pace)
    }

    /// Prefetches one line of a round's piece `index`.
    #[inline(always)]
    pub fn fetch(&self, isa: impl Isa, round: *const u8, index: usize, line: usize) {
        isa.prefetch(round.wrapping_add(self.offsets[index]).wrapping_add(64 * line));
    }
}

impl Weights<'_> {
    pub fn slice(self, rows: Range<usize>) -> Self {
        Self { rows: rows.len(), data: &self.data[rows.start * self.row_bytes..rows.end * self.row_bytes], ..self }
    }

    /// The number of sets of `size` rows.
    pub fn sets(&self, size: usize) -> usize {
        if self.rows < size { self.rows } else { self.rows.div_ceil(size) }
    }
}

impl MatmulTask<'_> {
    /// No set reaches past the matrix. Where the rows do not come out even, some are computed twice.
    #[inline(always)]
    pub(super) fn set(&self, index: usize, size: usize) -> RowSet {
        let rows = self.weights.rows;
        let whole = rows / size;
        // An odd height keeps the bands from aliasing in the CPU's caches.
        let band = whole.saturating_sub(1) | 1;
        if whole == 0 {
            RowSet { first: index, step: 0 }
        } else if index < band && matches!(self.prefetch, Prefetch::Bands { .. }) {
            RowSet { first: index, step: band }
        } else {
            RowSet { first: (index * size).min(rows - size), step: 1 }
        }
    }

    #[inline(always)]
    pub(super) fn rows(&self, set: RowSet, size: usize) -> StridedRows<'_> {
        let Weights { data, row_bytes, .. } = self.weights;
        StridedRows::new(&data[set.first * row_bytes..], set.step * row_bytes, size, row_bytes)
    }

    /// Stores a set's results for one of the task's tokens.
    #[inline(always)]
    pub(super) fn write(&self, token: usize, set: RowSet, values: &[f32]) {
        self.out.scatter(token * self.out_stride + set.first, set.step, values);
    }

    /// The same for a set with a row in each lane.
    #[inline(always)]
    pub(super) fn write_vector<I: Isa>(&self, token: usize, set: RowSet, results: I::Floats) {
        if set.step == 1 {
            return results.store_shared(self.out.cells(token * self.out_stride + set.first));
        }
        let mut values = [0.0; MAX_LANES];
        results.store(&mut values);
        self.write(token, set, &values[..I::LANES]);
    }

    /// Prefetches one token's outputs for `count` rows, from a set's first on.
    #[inline(always)]
    pub(super) fn prefetch_output(&self, isa: impl Isa, token: usize, set: RowSet, count: usize) {
        for row in (0..count).step_by(16) {
            isa.prefetch(self.out.address(token * self.out_stride + set.first + row));
        }
    }
}

/// Prefetches the rows that follow a panel, a few lines at a time from inside the GEMM's tiles. That lets memory and
/// arithmetic overlap when there are too few tokens for either to dominate.
pub(super) struct PanelPrefetcher {
    /// The next burst goes to these offsets from `start`, which then advances.
    offsets: [usize; BURST],
    start: *const u8,
    advance: usize,
    /// The bytes that are due, and those that each tile or else each step of a tile adds.
    due: usize,
    each_tile: usize,
    each_step: usize,
}

/// The lines that are prefetched together.
const BURST: usize = 8;

impl PanelPrefetcher {
    /// For a panel of `rows` rows that starts with set `first`.
    #[inline(always)]
    pub fn new(task: &MatmulTask, first: RowSet, rows: usize) -> Self {
        let Weights { data, row_bytes, .. } = task.weights;
        let Prefetch::NextSet { streams } = task.prefetch else { panic!("the GEMM does not read bands") };
        let (start, count) = (data.as_ptr().wrapping_add((first.first + rows) * row_bytes), streams.min(BURST));
        let offsets = stream_offsets(count, (rows * row_bytes) >> count.ilog2(), 64);
        Self { offsets, start, advance: (64 * BURST) >> count.ilog2(), due: 0, each_tile: 0, each_step: 0 }
    }

    /// Spreads `bytes` more over the next `tiles` tiles, and over their `steps` steps too if they are few.
    #[inline(always)]
    pub fn schedule(&mut self, bytes: usize, tiles: usize, steps: usize) {
        let each_tile = bytes.div_ceil(tiles);
        (self.each_tile, self.each_step) =
            if each_tile <= 64 * BURST { (each_tile, 0) } else { (0, each_tile.div_ceil(steps)) };
    }

    #[inline(always)]
    pub fn fetch_for_tile(&mut self, isa: impl Isa) {
        self.fetch(isa, self.each_tile);
    }

    #[inline(always)]
    pub fn fetch_for_step(&mut self, isa: impl Isa) {
        if self.each_step > 0 {
            self.fetch(isa, self.each_step);
        }
    }

    #[inline(always)]
    fn fetch(&mut self, isa: impl Isa, bytes: usize) {
        self.due += bytes;
        while self.due >= 64 * BURST {
            // Read from memory, the addresses take no registers from the tile.
            for &offset in std::hint::black_box(&self.offsets) {
                isa.prefetch(self.start.wrapping_add(offset));
            }
            self.start = self.start.wrapping_add(self.advance);
            self.due -= 64 * BURST;
        }
    }
}

/// The first `N` offsets to prefetch from `count` streams that are `stride` apart, taking them in turn.
#[inline(always)]
fn stream_offsets<const N: usize>(count: usize, stride: usize, gap: usize) -> [usize; N] {
    let mut offsets = [0; N];
    for (index, offset) in offsets.iter_mut().enumerate() {
        *offset = (index & (count - 1)) * stride + (index >> count.ilog2()) * gap;
    }
    offsets
}
