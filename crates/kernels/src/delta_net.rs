//! The recurrence of a gated delta net, with a task for each value head of each sequence.

use std::cell::RefCell;

use packwise_simd::delta_net::{DeltaNetArgs, Head, row_len};
use packwise_simd::{AlignedBuffer, Output};

use crate::{Cpu, DeltaNet};

impl Cpu {
    /// A row of `qkv` is a token's queries, keys and values. This scales each key to length 1 and each query to
    /// `1 / sqrt(key_dim)`, in place. `log_decay` and `beta` are `[tokens][value_heads]`, and `out` is
    /// `[tokens][value_heads][value_dim]`. Each sequence is its number of tokens and its
    /// `[value_heads][key_dim][value_dim]` state.
    pub fn delta_net(
        &self,
        shape: &DeltaNet,
        qkv: &mut [f32],
        log_decay: &[f32],
        beta: &[f32],
        sequences: &mut [(usize, &mut [f32])],
        out: &mut [f32],
    ) {
        let &DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = shape;
        let tokens: usize = sequences.iter().map(|(rows, _)| rows).sum();
        assert!(value_heads.is_multiple_of(key_heads) && qkv.len() == tokens * row_len(shape));
        assert!(log_decay.len() == tokens * value_heads && beta.len() == log_decay.len());
        assert_eq!(out.len(), tokens * value_heads * value_dim);
        self.pool.for_rows(qkv, row_len(shape), |_, row| self.floats.normalize_heads(shape, row));

        let (mut heads, mut start) = (Vec::new(), 0);
        for (rows, state) in sequences.iter_mut().filter(|(rows, _)| *rows > 0) {
            assert_eq!(state.len(), value_heads * key_dim * value_dim);
            let states = state.chunks_exact_mut(key_dim * value_dim).enumerate();
            heads.extend(states.map(|(index, state)| Head { index, tokens: start..start + *rows, state }));
            start += *rows;
        }
        let args = DeltaNetArgs { shape: *shape, qkv, log_decay, beta, out: Output::new(out) };
        self.pool.for_chunks(&mut heads, 1, |_, head| {
            thread_local!(static SCRATCH: RefCell<AlignedBuffer> = const { RefCell::new(AlignedBuffer::new()) });
            SCRATCH.with_borrow_mut(|scratch| self.floats.delta_net(&args, &mut head[0], scratch));
        });
    }
}
