//! Measures how fast the pool can read memory, which is the ceiling on decoding.

use std::time::Instant;

use crate::Cpu;
use crate::isa::{Isa, dispatch};

impl Cpu {
    /// Reads every cache line of `regions` once, and returns the rate in bytes a second. They should together be
    /// much larger than the processor's caches, and resident.
    pub fn read_bandwidth(&self, regions: &[&[u8]]) -> f64 {
        // Read as the matmul kernels do: several streams at once, each prefetched a little ahead.
        const PIECE: usize = 1 << 20;
        const STREAMS: usize = 8;
        const AHEAD: usize = 256;
        let pieces: Vec<&[[u8; 64]]> =
            regions.iter().flat_map(|region| region.as_chunks().0.chunks(PIECE / 64)).collect();
        let start = Instant::now();
        self.pool.for_each(pieces.len(), |index| {
            dispatch!(self.level, |isa| {
                let (lines, mut sum) = (pieces[index], 0);
                let band = lines.len().div_ceil(STREAMS) | 1;
                for first in 0..band {
                    for line in (0..STREAMS).filter_map(|stream| lines.get(stream * band + first)) {
                        isa.prefetch(line.as_ptr().wrapping_add(AHEAD));
                        sum ^= line[0];
                    }
                }
                std::hint::black_box(sum);
            });
        });
        pieces.iter().map(|piece| 64 * piece.len()).sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    }
}
