//! The one quantization of a matmul's inputs: eight bits, with a float step for every 256 values or every 32.
//!
//! Wide formats take the first kind, so that a whole block sums in integers. The others have a float step for each
//! 32 weights anyway, so the finer kind costs them nothing.

use crate::Pool;
use crate::isa::{Level, dispatch};

/// The number of values in a [`Chunk`].
pub(super) const CHUNK: usize = 256;

/// 256 quantized inputs of one token. Words are what the kernels broadcast across lanes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Chunk {
    /// Four signed bytes each.
    pub codes: [u32; 64],
    /// The sums of every 16 codes, two to a word. A wide chunk pairs them as `Ints::to_pairs` pairs scales.
    pub sums_of_16: [u32; 8],
    /// The sums of every 32 codes, paired likewise. Wide chunks only.
    pub sums_of_32: [u32; 4],
    /// The step of every 32 codes. A wide chunk has only the first.
    pub steps: [f32; 8],
}

impl Chunk {
    const ZERO: Self = Self { codes: [0; 64], sums_of_16: [0; 8], sums_of_32: [0; 4], steps: [0.0; 8] };

    #[inline(always)]
    fn fill(&mut self, values: &[f32], wide: bool) {
        let codes: &mut [i8; CHUNK] = bytemuck::cast_mut(&mut self.codes);
        if wide {
            self.steps[0] = quantize(&values[..CHUNK], codes);
        } else {
            for (span, values) in values.as_chunks::<32>().0.iter().enumerate() {
                self.steps[span] = quantize(values, &mut codes[32 * span..][..32]);
            }
        }
        let mut sums = [0; 16];
        for (sum, codes) in sums.iter_mut().zip(codes.as_chunks::<16>().0) {
            // Summing unsigned bytes takes one instruction.
            let mut biased = 0;
            for &code in codes {
                biased += u32::from(code as u8 ^ 0x80);
            }
            *sum = biased as i16 - 16 * 128;
        }
        let pair = |low: i16, high: i16| u32::from(low as u16) | u32::from(high as u16) << 16;
        for word in 0..8 {
            let (low, gap) = if wide { (word / 2 * 4 + word % 2, 2) } else { (2 * word, 1) };
            self.sums_of_16[word] = pair(sums[low], sums[low + gap]);
        }
        for word in 0..4 {
            let low = word / 2 * 8 + word % 2 * 2;
            self.sums_of_32[word] = pair(sums[low] + sums[low + 1], sums[low + 4] + sums[low + 5]);
        }
    }
}

/// Rounds to the nearest of 255 levels and returns their step, which is not finite if any value is not.
#[inline(always)]
fn quantize(values: &[f32], codes: &mut [i8]) -> f32 {
    // Adding this leaves the rounded value in the low bits of the mantissa.
    const ROUNDER: f32 = 12_582_912.0;
    let mut largest = 0;
    for value in values {
        largest = largest.max(value.abs().to_bits());
    }
    let largest = f32::from_bits(largest);
    let inverse = if largest > 1e-35 { 127.0 / largest } else { 0.0 };
    for (code, value) in codes.iter_mut().zip(values) {
        *code = (value * inverse + ROUNDER).to_bits() as i8;
    }
    largest / 127.0
}

/// Quantized inputs of both kinds. All tokens' first chunks come first, which is the order a tile reads them in.
#[derive(Default)]
pub(crate) struct Inputs([Vec<Chunk>; 2]);

impl Inputs {
    pub(super) fn get(&self, wide: bool) -> &[Chunk] {
        &self.0[usize::from(wide)]
    }

    pub(super) fn fill(&mut self, pool: &Pool, level: Level, wide: bool, x: &[f32], columns: usize) {
        const TASK_CHUNKS: usize = 64;
        let (tokens, chunks) = (x.len() / columns, &mut self.0[usize::from(wide)]);
        let count = tokens * columns.div_ceil(CHUNK);
        if chunks.len() < count {
            chunks.resize(count, Chunk::ZERO);
        }
        pool.for_chunks(&mut chunks[..count], TASK_CHUNKS, |task, chunks| {
            dispatch!(level, |_isa| for (index, chunk) in (task * TASK_CHUNKS..).zip(chunks) {
                let row = &x[index % tokens * columns..][..columns];
                let start = index / tokens * CHUNK;
                chunk.fill(&row[start..columns.min(start + CHUNK)], wide);
            })
        });
    }
}
