//! The short causal convolution of recurrent layers, one filter for each channel.

use crate::isa::dispatch_floats;
use crate::{Activation, Cpu};

impl Cpu {
    /// Convolves `x`, which is `[tokens][channels]`, with `taps`, which is `[width][channels]` with the current
    /// token's tap last. Each sequence is its number of tokens and its last `width - 1` inputs, oldest first (zeros at
    /// the start), which this brings up to date.
    pub fn causal_conv(
        &self,
        x: &[f32],
        taps: &[f32],
        channels: usize,
        activation: Option<Activation>,
        sequences: &mut [(usize, &mut [f32])],
        out: &mut [f32],
    ) {
        assert!(out.len() == x.len() && x.len() == channels * sequences.iter().map(|(rows, _)| rows).sum::<usize>());
        let mut start = 0;
        for (rows, state) in sequences {
            assert!(state.len() + channels == taps.len() && taps.len().is_multiple_of(channels));
            let range = start..start + *rows * channels;
            let (x, kept) = (&x[range.clone()], state.len() / channels);
            start = range.end;
            self.for_rows(&mut out[range], channels, |token, out| {
                dispatch_floats!(self.level, |isa| {
                    out.fill(0.0);
                    for (at, taps) in (token..).zip(taps.chunks_exact(channels)) {
                        let inputs = if at < kept { &state[at * channels..] } else { &x[(at - kept) * channels..] };
                        for ((out, input), tap) in out.iter_mut().zip(inputs).zip(taps) {
                            *out += input * tap;
                        }
                    }
                    if let Some(activation) = activation {
                        activation.apply_all(isa, out, None);
                    }
                });
            });
            let (fresh, len) = (x.len().min(state.len()), state.len());
            state.copy_within(fresh.., 0);
            state[len - fresh..].copy_from_slice(&x[x.len() - fresh..]);
        }
    }
}
