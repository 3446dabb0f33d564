//! The largest values of each row.

use crate::kernel::{Kernel, parameters};
use crate::{Activations, Gpu};

/// A longer row is cut into chunks of about this many values, whose own largest are found first.
const CHUNK: usize = 4096;

impl Gpu {
    /// Gives each row's `k` largest values, each followed by the bits of its index, in ascending order of index. Of equal
    /// values the earlier wins, and NaN is larger than any number. A row must have `k` values at least.
    pub fn top_k(&mut self, rows: &Activations, k: usize, pairs: &mut Activations) {
        assert!((1..=rows.width).contains(&k));
        let chunk = CHUNK.max(4 * k);
        if rows.width <= 2 * chunk {
            return self.top_k_of_chunks(rows, false, rows.width, k, pairs);
        }
        let mut candidates = std::mem::take(&mut self.candidates);
        self.top_k_of_chunks(rows, false, chunk, k, &mut candidates);
        self.top_k_of_chunks(&candidates, true, candidates.width / 2, k, pairs);
        self.candidates = candidates;
    }

    fn top_k_of_chunks(&mut self, rows: &Activations, paired: bool, chunk: usize, k: usize, pairs: &mut Activations) {
        let width = if paired { rows.width / 2 } else { rows.width };
        let chunks = width.div_ceil(chunk);
        self.shape(pairs, rows.count, 2 * k * chunks);
        let parameters = parameters![rows.count * chunks, width, chunk, k, paired];
        self.dispatch(Kernel::TopK, &[&rows.buffer], &[&pairs.buffer], parameters, [rows.count * chunks, 1]);
    }
}
