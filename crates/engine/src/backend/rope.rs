//! RoPE's sines and cosines for one batch, which all its layers share.

use packwise_arch::blueprint::Rope;
use packwise_kernels::{Pairing, ThreadPool};

use crate::Position;

pub(crate) struct RopeTable {
    frequencies: Vec<f32>,
    axes: Vec<usize>,
    magnitude: f32,
    lag: f32,
    pub pairing: Pairing,
    /// Both are `[tokens, pairs]`.
    pub cos: Vec<f32>,
    pub sin: Vec<f32>,
}

impl RopeTable {
    /// LongRoPE's choice of frequencies follows the context and not the current length, so that cached keys stay valid.
    pub fn new(rope: &Rope, context: usize) -> Self {
        let frequencies = match &rope.long_context {
            Some((original_context, long_frequencies)) if context > *original_context => long_frequencies,
            _ => &rope.frequencies,
        };
        Self {
            frequencies: frequencies.clone(),
            axes: rope.axes.clone(),
            magnitude: rope.magnitude,
            lag: rope.lag as f32,
            pairing: if rope.interleaved { Pairing::Adjacent } else { Pairing::Halves },
            cos: Vec::new(),
            sin: Vec::new(),
        }
    }

    pub fn fill(&mut self, positions: &[Position], pool: Option<&ThreadPool>) {
        const TASK_TOKENS: usize = 8;
        let Self { frequencies, axes, magnitude, lag, cos, sin, .. } = self;
        let pairs = frequencies.len();
        cos.resize(positions.len() * pairs, 0.0);
        sin.resize(positions.len() * pairs, 0.0);
        let mut rows: Vec<_> = cos.chunks_mut(pairs).zip(sin.chunks_mut(pairs)).collect();
        let fill_rows = |task: usize, rows: &mut [(&mut [f32], &mut [f32])]| {
            for ((cos, sin), position) in rows.iter_mut().zip(&positions[task * TASK_TOKENS..]) {
                for (pair, (frequency, &axis)) in frequencies.iter().zip(axes.iter()).enumerate() {
                    let (sine, cosine) = libm::sincosf((position[axis] as f32 - *lag) * frequency);
                    cos[pair] = cosine * *magnitude;
                    sin[pair] = sine * *magnitude;
                }
            }
        };
        match pool {
            Some(pool) => pool.for_chunks(&mut rows, TASK_TOKENS, fill_rows),
            None => fill_rows(0, &mut rows),
        }
    }
}
