//! The recurrence of a gated delta net. For each token and value head, with a state `S` of `[key_dim][value_dim]`:
//!
//! ```text
//! S = decay * S;  S += k (beta * (v - k.S));  out = q.S
//! ```
//!
//! Columns of `S` do not affect each other, so a strip of them stays in the L1 cache across all the tokens,
//! and one pass over it updates it, reads out this token's result and reads the next token's `k.S`.

use std::ops::Range;

use crate::isa::{Floats, Isa, MAX_LANES};
use crate::norm::sum_of;
use crate::{AlignedBuffer, Output, four};

/// A strip is this many vectors wide.
const STRIP: usize = 4;

#[derive(Clone, Copy, Debug)]
pub struct DeltaNet {
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
    /// Value head `h` uses key head `h % key_heads`, as GGUF stores them. Otherwise consecutive value heads share a key
    /// head.
    pub tiled: bool,
}

/// One value head of one sequence.
pub struct Head<'a> {
    pub index: usize,
    pub tokens: Range<usize>,
    pub state: &'a mut [f32],
}

/// What all heads of a call share.
pub struct DeltaNetArgs<'a> {
    pub shape: DeltaNet,
    pub qkv: &'a [f32],
    pub log_decay: &'a [f32],
    pub beta: &'a [f32],
    pub out: Output<'a>,
}

/// The length of a token's queries, keys and values.
pub fn row_len(shape: &DeltaNet) -> usize {
    2 * shape.key_heads * shape.key_dim + shape.value_heads * shape.value_dim
}

/// Scales each of a token's keys to length 1, and each query to `1 / sqrt(key_dim)`.
#[inline(always)]
pub fn normalize_heads<I: Isa>(_: I, shape: &DeltaNet, row: &mut [f32]) {
    for (index, head) in row.chunks_exact_mut(shape.key_dim).take(2 * shape.key_heads).enumerate() {
        let length = if index < shape.key_heads { 1.0 / (shape.key_dim as f32).sqrt() } else { 1.0 };
        let factor = length / (sum_of(head, |value| value * value) + 1e-6).sqrt();
        for value in head {
            *value *= factor;
        }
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
    four!(|j| isa.load(&values[j * I::LANES..]))
}

#[inline(always)]
fn store_strip<I: Isa>(vectors: [I::Floats; STRIP], out: &mut [f32]) {
    for (vector, out) in vectors.into_iter().zip(out.chunks_exact_mut(I::LANES)) {
        vector.store(out);
    }
}

#[inline(always)]
pub fn run<I: Isa>(isa: I, args: &DeltaNetArgs, head: &mut Head, scratch: &mut AlignedBuffer) {
    let DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled } = args.shape;
    let key_head = if tiled { head.index % key_heads } else { head.index / (value_heads / key_heads) };
    let (query_at, key_at) = (key_head * key_dim, (key_heads + key_head) * key_dim);
    let value_at = 2 * key_heads * key_dim + head.index * value_dim;
    let (row_len, full, zero) = (row_len(&args.shape), STRIP * I::LANES, [isa.floats(0.0); STRIP]);
    let strip = scratch.resize(key_dim * full);
    let mut ahead = head.state.as_ptr_range().end.cast::<u8>();
    for column in (0..value_dim).step_by(full) {
        let width = full.min(value_dim - column);
        let mut key_dot_state = zero;
        let first_key = &args.qkv[head.tokens.start * row_len + key_at..][..key_dim];
        for ((row, state), &key) in strip.chunks_exact_mut(full).zip(head.state.chunks_exact(value_dim)).zip(first_key)
        {
            let state = load_strip(isa, &state[column..][..width]);
            store_strip::<I>(state, row);
            for j in 0..STRIP {
                key_dot_state[j] = state[j].mul_add(isa.floats(key), key_dot_state[j]);
            }
        }
        for token in head.tokens.clone() {
            let (row, at) = (&args.qkv[token * row_len..], token * value_heads + head.index);
            let next_row = if token + 1 < head.tokens.end { &row[row_len..] } else { row };
            let (decay, beta) = (isa.floats(libm::expf(args.log_decay[at])), isa.floats(args.beta[at]));
            let mut delta = load_strip(isa, &row[value_at + column..][..width]);
            for j in 0..STRIP {
                delta[j] = (delta[j] - key_dot_state[j] * decay) * beta;
            }
            key_dot_state = zero;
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
                    let updated = delta[j].mul_add(isa.floats(key), isa.load(state) * decay);
                    updated.store(state);
                    result[j] = updated.mul_add(isa.floats(query), result[j]);
                    key_dot_state[j] = updated.mul_add(isa.floats(next_key), key_dot_state[j]);
                }
            }
            let mut values = [0.0; STRIP * MAX_LANES];
            store_strip::<I>(result, &mut values);
            args.out.write(at * value_dim + column, &values[..width]);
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
