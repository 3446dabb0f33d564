//! Measures how fast the pool can read memory, which is the ceiling on decoding.

use std::time::Instant;

use crate::Cpu;

impl Cpu {
    /// Reads every cache line of `regions` once, and returns the rate in bytes a second. They should together be
    /// much larger than the processor's caches, and resident.
    pub fn read_bandwidth(&self, regions: &[&[u8]]) -> f64 {
        const PIECE: usize = 1 << 20;
        const STREAMS: usize = 8;
        let pieces: Vec<&[[u8; 64]]> =
            regions.iter().flat_map(|region| region.as_chunks().0.chunks(PIECE / 64)).collect();
        let start = Instant::now();
        self.pool.for_each(pieces.len(), |index| self.floats.read_lines(pieces[index], STREAMS));
        pieces.iter().map(|piece| 64 * piece.len()).sum::<usize>() as f64 / start.elapsed().as_secs_f64()
    }
}
