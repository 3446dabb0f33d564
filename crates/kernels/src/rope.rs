//! Rotary position embedding (RoPE).

use crate::{Cpu, Pairing};

impl Cpu {
    /// Rotates the first `2 * pairs` values of every head of `x`, which is `[tokens][heads][head_dim]`. `cos` and `sin`
    /// are `[tokens][pairs]`.
    pub fn rope(&self, x: &mut [f32], heads: usize, head_dim: usize, pairing: Pairing, cos: &[f32], sin: &[f32]) {
        let tokens = x.len() / (heads * head_dim);
        let Some(pairs) = cos.len().checked_div(tokens) else { return };
        assert!(
            cos.len() == tokens * pairs && sin.len() == cos.len() && 2 * pairs <= head_dim,
            "the angles do not fit"
        );
        self.pool.for_rows(x, heads * head_dim, |token, row| {
            let (cos, sin) = (&cos[token * pairs..][..pairs], &sin[token * pairs..][..pairs]);
            self.floats.rope(row, head_dim, pairing, cos, sin);
        });
    }
}
