//! The selective scan of Mamba-2, with a task for each head of each sequence.

use std::cell::RefCell;

use packwise_simd::delta_net::Head;
use packwise_simd::state_space::StateSpaceArgs;
use packwise_simd::{AlignedBuffer, Output};

use crate::{Cpu, StateSpace};

impl Cpu {
    /// A row of `inputs` is a token's `x`, `B` and `C`. `time_steps` is `[tokens][heads]`, and `out` is
    /// `[tokens][heads][head_dim]`. `decay_rates` and `skip` are `A` and `D`. Each sequence is its number of tokens and its
    /// `[heads][head_dim][state_size]` state.
    #[doc(hidden)]
    pub fn state_space(
        &self,
        shape: &StateSpace,
        inputs: &[f32],
        time_steps: &[f32],
        [decay_rates, skip]: [&[f32]; 2],
        sequences: &mut [(usize, &mut [f32])],
        out: &mut [f32],
    ) {
        let &StateSpace { heads, head_dim, groups, state_size } = shape;
        let tokens: usize = sequences.iter().map(|(rows, _)| rows).sum();
        assert!(heads.is_multiple_of(groups) && decay_rates.len() == heads && skip.len() == heads);
        assert!(inputs.len() == tokens * shape.row_len() && time_steps.len() == tokens * heads);
        assert_eq!(out.len(), tokens * heads * head_dim);

        let (mut tasks, mut start) = (Vec::new(), 0);
        for (rows, state) in sequences.iter_mut().filter(|(rows, _)| *rows > 0) {
            assert_eq!(state.len(), heads * head_dim * state_size);
            let states = state.chunks_exact_mut(head_dim * state_size).enumerate();
            tasks.extend(states.map(|(index, state)| Head { index, tokens: start..start + *rows, state }));
            start += *rows;
        }
        let args = StateSpaceArgs { shape: *shape, inputs, time_steps, decay_rates, skip, out: Output::new(out) };
        self.pool.for_chunks(&mut tasks, 1, |_, head| {
            thread_local!(static SCRATCH: RefCell<AlignedBuffer> = const { RefCell::new(AlignedBuffer::new()) });
            SCRATCH.with_borrow_mut(|scratch| self.floats.state_space(&args, &mut head[0], scratch));
        });
    }
}
