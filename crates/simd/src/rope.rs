//! Rotary position embedding (RoPE).

use crate::isa::Isa;

/// Which two values of a head RoPE rotates together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2 * i` and `2 * i + 1`: ggml's normal mode, as in GPT-J.
    Adjacent,
    /// `i` and `i + pairs`: ggml's NeoX mode, and `rotate_half` in transformers.
    Halves,
}

/// Rotates the first `2 * cos.len()` values of each of one token's heads.
#[inline(always)]
pub fn rope<I: Isa>(_: I, row: &mut [f32], head_dim: usize, pairing: Pairing, cos: &[f32], sin: &[f32]) {
    for head in row.chunks_exact_mut(head_dim) {
        let angles = cos.iter().zip(sin);
        match pairing {
            Pairing::Adjacent => {
                for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                    rotate_pair(a, b, *cos, *sin);
                }
            }
            Pairing::Halves => {
                let (first, second) = head.split_at_mut(cos.len());
                for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                    rotate_pair(a, b, *cos, *sin);
                }
            }
        }
    }
}

#[inline(always)]
fn rotate_pair(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
}
