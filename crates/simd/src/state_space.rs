//! The selective scan of Mamba-2. For each token and head, with a state `S` of `[head_dim][state_size]`:
//!
//! ```text
//! S = exp(dt * A) * S + (dt * x) B;  out = S.C + D * x
//! ```

use crate::delta_net::Head;
use crate::isa::{Floats, Isa, MAX_LANES};
use crate::{AlignedBuffer, Output};

#[derive(Clone, Copy, Debug)]
pub struct StateSpace {
    pub heads: usize,
    pub head_dim: usize,
    /// Consecutive heads share one of this many `B` and `C`.
    pub groups: usize,
    pub state_size: usize,
}

/// What all heads of a call share.
pub struct StateSpaceArgs<'a> {
    pub shape: StateSpace,
    /// For each token: `x`, `B` and `C`.
    pub inputs: &'a [f32],
    /// `dt`, as `[tokens][heads]`.
    pub time_steps: &'a [f32],
    /// `A` and `D`, one for each head.
    pub decay_rates: &'a [f32],
    pub skip: &'a [f32],
    pub out: Output<'a>,
}

impl StateSpace {
    /// The length of a token's `x`, `B` and `C`.
    pub fn row_len(&self) -> usize {
        self.heads * self.head_dim + 2 * self.groups * self.state_size
    }
}

#[inline(always)]
pub fn run<I: Isa>(isa: I, args: &StateSpaceArgs, head: &mut Head, scratch: &mut AlignedBuffer) {
    let StateSpace { heads, head_dim, groups, state_size } = args.shape;
    let b_at = heads * head_dim + head.index / (heads / groups) * state_size;
    let (partial_sums, results) = scratch.resize(head_dim * (MAX_LANES + 1)).split_at_mut(head_dim * MAX_LANES);
    let (partial_sums, _) = partial_sums.as_chunks_mut::<MAX_LANES>();
    for token in head.tokens.clone() {
        let (row, at) = (&args.inputs[token * args.shape.row_len()..], token * heads + head.index);
        let x = &row[head.index * head_dim..][..head_dim];
        let (b, b_rest) = row[b_at..][..state_size].as_chunks::<MAX_LANES>();
        let (c, c_rest) = row[b_at + groups * state_size..][..state_size].as_chunks::<MAX_LANES>();
        let time_step = args.time_steps[at];
        let decay = libm::expf(time_step * args.decay_rates[head.index]);
        for ((state, sums), x) in head.state.chunks_exact_mut(state_size).zip(&mut *partial_sums).zip(x) {
            let (input, (state, state_rest)) = (time_step * x, state.as_chunks_mut::<MAX_LANES>());
            for lane in (0..MAX_LANES).step_by(I::LANES) {
                let mut sum = isa.floats(0.0);
                for ((state, b), c) in state.iter_mut().zip(b).zip(c) {
                    let kept = isa.load(&state[lane..]) * isa.floats(decay);
                    let updated = isa.load(&b[lane..]).mul_add(isa.floats(input), kept);
                    updated.store(&mut state[lane..]);
                    sum = updated.mul_add(isa.load(&c[lane..]), sum);
                }
                sum.store(&mut sums[lane..]);
            }
            for (((state, b), c), sum) in state_rest.iter_mut().zip(b_rest).zip(c_rest).zip(sums) {
                *state = *state * decay + b * input;
                *sum += *state * c;
            }
        }
        for ((result, sums), x) in results.iter_mut().zip(&*partial_sums).zip(x) {
            let four: [f32; 4] = std::array::from_fn(|i| (sums[i] + sums[i + 8]) + (sums[i + 4] + sums[i + 12]));
            *result = (four[0] + four[2]) + (four[1] + four[3]) + args.skip[head.index] * x;
        }
        args.out.write(at * head_dim, results);
    }
}
