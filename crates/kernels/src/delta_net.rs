//! The recurrence of a gated delta net. For each token and value head, with a state `S` of `[key_dim][value_dim]`:
//!
//! ```text
//! S = decay * S;  S += k (beta * (v - k.S));  out = q.S
//! ```
//!
//! Columns of `S` do not affect each other, so a strip of them stays in the first-level cache across all the tokens,
//! and one pass over it updates it, reads out this token's result and reads the next token's `k.S`.

use std::cell::RefCell;
use std::ops::Range;

use crate::isa::{Floats, Isa, MAX_LANES, dispatch_floats};
use crate::norm::sum_of;
use crate::pool::Output;
use crate::{Cpu, grown};

/// A strip is this many vectors wide.
const STRIP: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Value head `h` uses key head `h % key_heads`, as GGUF stores them. Otherwise neighbours share a key head.
    pub tiled: bool,
}

/// One value head of one sequence.
struct Head<'a> {
    index: usize,
    tokens: Range<usize>,
    state: &'a mut [f32],
}

/// What all heads of a call share.
struct Work<'a> {
    shape: DeltaNet,
    qkv: &'a [f32],
    log_decay: &'a [f32],
    beta: &'a [f32],
    out: Output<'a>,
}

impl DeltaNet {
    fn row_len(&self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }
}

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
        assert!(value_heads.is_multiple_of(key_heads) && qkv.len() == tokens * shape.row_len());
        assert!(log_decay.len() == tokens * value_heads && beta.len() == log_decay.len());
        assert_eq!(out.len(), tokens * value_heads * value_dim);
        self.for_rows(qkv, shape.row_len(), |_, row| {
            dispatch_floats!(self.level, |_isa| for (index, head) in
                row.chunks_exact_mut(key_dim).take(2 * key_heads).enumerate()
            {
                let length = if index < key_heads { 1.0 / (key_dim as f32).sqrt() } else { 1.0 };
                let factor = length / (sum_of(head, |value| value * value) + 1e-6).sqrt();
                for value in head {
                    *value *= factor;
                }
            });
        });

        let (mut heads, mut start) = (Vec::new(), 0);
        for (rows, state) in sequences.iter_mut().filter(|(rows, _)| *rows > 0) {
            assert_eq!(state.len(), value_heads * key_dim * value_dim);
            let states = state.chunks_exact_mut(key_dim * value_dim).enumerate();
            heads.extend(states.map(|(index, state)| Head { index, tokens: start..start + *rows, state }));
            start += *rows;
        }
        let work = Work { shape: *shape, qkv, log_decay, beta, out: Output::new(out) };
        self.pool.for_chunks(&mut heads, 1, |_, head| {
            thread_local!(static SCRATCH: RefCell<Vec<f32>> = const { RefCell::new(Vec::new()) });
            SCRATCH.with_borrow_mut(|scratch| dispatch_floats!(self.level, |isa| work.run(isa, &mut head[0], scratch)));
        });
    }
}

/// A strip's worth of `values`, filled up with zeros.
#[inline(always)]
fn load_strip<I: Isa>(isa: I, values: &[f32]) -> [I::Floats; STRIP] {
    let mut padded;
    let values = if values.len() == STRIP * I::LANES {
        values
    } else {
        padded = [0.0; STRIP * MAX_LANES];
        padded[..values.len()].copy_from_slice(values);
        &padded[..STRIP * I::LANES]
    };
    crate::formats::four!(|j| isa.load(&values[j * I::LANES..]))
}

#[inline(always)]
fn store_strip<I: Isa>(vectors: [I::Floats; STRIP], out: &mut [f32]) {
    for (vector, out) in vectors.into_iter().zip(out.chunks_exact_mut(I::LANES)) {
        vector.store(out);
    }
}

impl Work<'_> {
    #[inline(always)]
    fn run<I: Isa>(&self, isa: I, head: &mut Head, scratch: &mut Vec<f32>) {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled } = self.shape;
        let key_head = if tiled { head.index % key_heads } else { head.index / (value_heads / key_heads) };
        let (query_at, key_at) = (key_head * key_dim, (key_heads + key_head) * key_dim);
        let value_at = 2 * key_heads * key_dim + head.index * value_dim;
        let (row_len, full, zero) = (self.shape.row_len(), STRIP * I::LANES, [isa.floats(0.0); STRIP]);
        let strip = grown(scratch, key_dim * full);
        let mut ahead = head.state.as_ptr_range().end.cast::<u8>();
        for column in (0..value_dim).step_by(full) {
            let width = full.min(value_dim - column);
            let mut recalled = zero;
            let first_key = &self.qkv[head.tokens.start * row_len + key_at..][..key_dim];
            for ((row, state), &key) in
                strip.chunks_exact_mut(full).zip(head.state.chunks_exact(value_dim)).zip(first_key)
            {
                let state = load_strip(isa, &state[column..][..width]);
                store_strip::<I>(state, row);
                for j in 0..STRIP {
                    recalled[j] = state[j].mul_add(isa.floats(key), recalled[j]);
                }
            }
            for token in head.tokens.clone() {
                let (row, at) = (&self.qkv[token * row_len..], token * value_heads + head.index);
                let next_row = if token + 1 < head.tokens.end { &row[row_len..] } else { row };
                let (decay, beta) = (isa.floats(self.log_decay[at].exp()), isa.floats(self.beta[at]));
                let mut change = load_strip(isa, &row[value_at + column..][..width]);
                for j in 0..STRIP {
                    change[j] = (change[j] - recalled[j] * decay) * beta;
                }
                recalled = zero;
                let mut result = zero;
                let scalars = row[query_at..][..key_dim].iter().zip(&row[key_at..]).zip(&next_row[key_at..]);
                for (state, ((&query, &key), &next_key)) in strip.chunks_exact_mut(full).zip(scalars) {
                    if token == head.tokens.start {
                        // The next head's state follows this one, and is most likely this thread's next task.
                        for _ in 0..(4 * full).div_ceil(64) {
                            isa.prefetch(ahead);
                            ahead = ahead.wrapping_add(64);
                        }
                    }
                    for (j, state) in state.chunks_exact_mut(I::LANES).enumerate() {
                        let updated = change[j].mul_add(isa.floats(key), isa.load(state) * decay);
                        updated.store(state);
                        result[j] = updated.mul_add(isa.floats(query), result[j]);
                        recalled[j] = updated.mul_add(isa.floats(next_key), recalled[j]);
                    }
                }
                let mut values = [0.0; STRIP * MAX_LANES];
                store_strip::<I>(result, &mut values);
                self.out.write(at * value_dim + column, &values[..width]);
            }
            for (row, state) in strip.chunks_exact(full).zip(head.state.chunks_exact_mut(value_dim)) {
                if width == full {
                    state[column..][..full].copy_from_slice(row);
                } else {
                    state[column..].copy_from_slice(&row[..width]);
                }
            }
        }
    }
}
