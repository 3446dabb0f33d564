//! Rotary position embedding.

use crate::Cpu;
use crate::isa::dispatch;

/// Which two values of a head turn together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pairing {
    /// `2 * i` and `2 * i + 1`.
    Adjacent,
    /// `i` and `i + pairs`.
    Halves,
}

impl Cpu {
    /// Turns the first `2 * pairs` values of every head of `x`, which is `[tokens][heads][head_dim]`. `cos` and `sin`
    /// are `[tokens][pairs]`.
    pub fn rope(&self, x: &mut [f32], heads: usize, head_dim: usize, pairing: Pairing, cos: &[f32], sin: &[f32]) {
        let tokens = x.len() / (heads * head_dim);
        let Some(pairs) = cos.len().checked_div(tokens) else { return };
        assert!(
            cos.len() == tokens * pairs && sin.len() == cos.len() && 2 * pairs <= head_dim,
            "the angles do not fit"
        );
        self.for_rows(x, heads * head_dim, |token, row| {
            let (cos, sin) = (&cos[token * pairs..][..pairs], &sin[token * pairs..][..pairs]);
            dispatch!(self.level, |_isa| for head in row.chunks_exact_mut(head_dim) {
                let angles = cos.iter().zip(sin);
                match pairing {
                    Pairing::Adjacent => {
                        for ([a, b], (cos, sin)) in head.as_chunks_mut().0.iter_mut().zip(angles) {
                            turn(a, b, *cos, *sin);
                        }
                    }
                    Pairing::Halves => {
                        let (first, second) = head.split_at_mut(pairs);
                        for ((a, b), (cos, sin)) in first.iter_mut().zip(second).zip(angles) {
                            turn(a, b, *cos, *sin);
                        }
                    }
                }
            });
        });
    }
}

#[inline(always)]
fn turn(a: &mut f32, b: &mut f32, cos: f32, sin: f32) {
    (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
}
