//! The short causal convolution of recurrent layers, one filter for each channel.

use crate::isa::Isa;

/// The output for row `token` of a sequence's inputs `x`, which follow its `history`.
#[inline(always)]
pub fn convolve<I: Isa>(_: I, history: &[f32], x: &[f32], taps: &[f32], token: usize, out: &mut [f32]) {
    let channels = out.len();
    let kept = history.len() / channels;
    out.fill(0.0);
    for (at, taps) in (token..).zip(taps.chunks_exact(channels)) {
        let inputs = if at < kept { &history[at * channels..] } else { &x[(at - kept) * channels..] };
        for ((out, input), tap) in out.iter_mut().zip(inputs).zip(taps) {
            *out += input * tap;
        }
    }
}
