//! The sines and cosines of one chunk's positions, which all its layers share.

use packwise_arch::blueprint::Rope;
use packwise_kernels::Pairing;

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
        let beyond = rope.beyond.as_ref().filter(|(original, _)| context > *original);
        let frequencies = beyond.map_or(&rope.frequencies, |(_, frequencies)| frequencies).clone();
        let pairing = if rope.interleaved { Pairing::Adjacent } else { Pairing::Halves };
        Self { frequencies, magnitude: rope.magnitude, pairing, cos: Vec::new(), sin: Vec::new() }
    }

    pub fn set(&mut self, positions: &[usize]) {
        self.cos.clear();
        self.sin.clear();
        for &position in positions {
            for frequency in &self.frequencies {
                let (sin, cos) = (position as f32 * frequency).sin_cos();
                self.cos.push(cos * self.magnitude);
                self.sin.push(sin * self.magnitude);
            }
        }
    }
}
