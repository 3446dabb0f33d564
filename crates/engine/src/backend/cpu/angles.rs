//! The sines and cosines of one chunk's positions, which all its layers share.

use packwise_arch::blueprint::Rope;
use packwise_kernels::{Pairing, ThreadPool};

pub(crate) struct Angles {
    frequencies: Vec<f32>,
    magnitude: f32,
    pub pairing: Pairing,
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
}

impl Angles {
    /// LongRoPE's choice of frequencies follows the context and not the present length, so that cached keys stay valid.
    pub fn new(rope: &Rope, context: usize) -> Self {
        let long_context = rope.long_context.as_ref().filter(|(original, _)| context > *original);
        let frequencies = long_context.map_or(&rope.frequencies, |(_, frequencies)| frequencies).clone();
        let pairing = if rope.interleaved { Pairing::Adjacent } else { Pairing::Halves };
        Self { frequencies, magnitude: rope.magnitude, pairing, cos: Vec::new(), sin: Vec::new() }
    }

    pub fn set(&mut self, positions: &[usize], pool: Option<&ThreadPool>) {
        const TASK_POSITIONS: usize = 8;
        let Self { frequencies, magnitude, cos, sin, .. } = self;
        let pairs = frequencies.len();
        cos.resize(positions.len() * pairs, 0.0);
        sin.resize(positions.len() * pairs, 0.0);
        let mut rows: Vec<_> = cos.chunks_mut(pairs.max(1)).zip(sin.chunks_mut(pairs.max(1))).collect();
        let fill = |task: usize, rows: &mut [(&mut [f32], &mut [f32])]| {
            for ((cos, sin), &position) in rows.iter_mut().zip(&positions[task * TASK_POSITIONS..]) {
                for (pair, frequency) in frequencies.iter().enumerate() {
                    let (sine, cosine) = libm::sincosf(position as f32 * frequency);
                    (cos[pair], sin[pair]) = (cosine * *magnitude, sine * *magnitude);
                }
            }
        };
        match pool {
            Some(pool) => pool.for_chunks(&mut rows, TASK_POSITIONS, fill),
            None => fill(0, &mut rows),
        }
    }
}
