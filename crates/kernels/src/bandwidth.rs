//! Measures how fast the pool can read memory, which is the ceiling on decoding.

use std::time::Instant;

use crate::Cpu;
use crate::isa::{Isa, dispatch};

impl Cpu {
    /// Reads every cache line of `regions` once, and returns the rate in bytes a second. They should together be
    /// much larger than the processor's caches, and resident.
    pub fn read_bandwidth(&self, regions: &[&[u8]]) -> f64 {
        const PIECE: usize = 256 * 1024;
        const AHEAD: usize = 4096;
        let pieces: Vec<&[u8]> = regions.iter().flat_map(|region| region.chunks(PIECE)).collect();
        let start = Instant::now();
        self.pool.for_each(pieces.len(), |index| {
            dispatch!(self.level, |isa| {
                let mut sum = 0;
                for line in pieces[index].as_chunks::<64>().0 {
                    isa.prefetch(line.as_ptr().wrapping_add(AHEAD));
                    sum ^= line[0];
                }
                std::hint::black_box(sum);
            });
        });
        pieces.iter().map(|piece| piece.len()).sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    }
}
