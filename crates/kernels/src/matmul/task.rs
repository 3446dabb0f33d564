//! Which rows go together, and how they are fetched.
//!
//! Kernels take a *set* of rows at a time, one for each lane. With a few tokens, memory bounds the speed, and one
//! core reads several long streams half again as fast as it reads one. So the matrix is cut into as many bands as a
//! set has rows, and a set takes the next row of each band. With more tokens a set's rows are neighbours, so that its
//! results are too, and the whole next set is prefetched.

use std::ops::Range;

use crate::Matrix;
use crate::isa::{Isa, Rows};
use crate::pool::Output;

/// How many bytes ahead a band is prefetched.
const DISTANCE: usize = 448;

/// One matrix applied to some of a job's tokens.
pub(crate) struct Product<'a> {
    pub matrix: Matrix<'a>,
    pub tokens: Range<usize>,
    /// One row for each of `tokens`.
    pub out: Output<'a>,
}

/// Some sets of a [`Product`].
pub(super) struct Task<'a> {
    pub product: &'a Product<'a>,
    pub sets: Range<usize>,
    /// The number of tokens in the job.
    pub all_tokens: usize,
    /// Whether a set takes a row from each band.
    pub is_banded: bool,
}

/// The rows `first + lane * step`.
#[derive(Clone, Copy)]
pub(super) struct Set {
    first: usize,
    step: usize,
    /// How many bytes ahead to prefetch.
    pub distance: usize,
}

impl Task<'_> {
    /// No set reaches past the matrix. Where the rows do not come out even, some are computed twice.
    #[inline(always)]
    pub(super) fn set(&self, index: usize, size: usize) -> Set {
        let Matrix { rows, row_bytes, .. } = self.product.matrix;
        let whole = rows / size;
        // An odd height keeps the bands from falling in the same sets of the cache.
        let band = whole.saturating_sub(1) | 1;
        if whole == 0 {
            Set { first: index, step: 0, distance: DISTANCE }
        } else if index < band && self.is_banded {
            Set { first: index, step: band, distance: DISTANCE }
        } else {
            Set { first: (index * size).min(rows - size), step: 1, distance: size * row_bytes }
        }
    }
}

impl Product<'_> {
    /// The number of sets of `size` rows.
    pub(super) fn sets(&self, size: usize) -> usize {
        if self.matrix.rows < size { self.matrix.rows } else { self.matrix.rows.div_ceil(size) }
    }

    /// Some of a set's rows.
    #[inline(always)]
    pub(super) fn rows(&self, set: Set, lanes: Range<usize>) -> Rows<'_> {
        let Matrix { data, row_bytes, .. } = self.matrix;
        Rows::new(
            &data[(set.first + lanes.start * set.step) * row_bytes..],
            set.step * row_bytes,
            lanes.len(),
            row_bytes,
        )
    }

    /// Stores a set's results for one token.
    #[inline(always)]
    pub(super) fn write(&self, token: usize, set: Set, values: &[f32]) {
        self.out.scatter(token * self.matrix.rows + set.first, set.step, values);
    }

    /// Asks for the place of a set's last result for one token.
    #[inline(always)]
    pub(super) fn prefetch_output(&self, isa: impl Isa, token: usize, set: Set, size: usize) {
        isa.prefetch(self.out.address(token * self.matrix.rows + set.first + (size - 1) * set.step));
    }
}
