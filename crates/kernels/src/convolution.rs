//! The short causal convolution of recurrent layers, one filter for each channel.

use crate::{Activation, Cpu};

impl Cpu {
    /// Convolves `x`, which is `[tokens][channels]`, with `taps`, which is `[width][channels]` with the current
    /// token's tap last. Each sequence is its number of tokens and its last `width - 1` inputs, oldest first (zeros at
    /// the start), which this updates.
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
        assert!(taps.len().is_multiple_of(channels));
        assert!(sequences.iter().all(|(_, history)| history.len() + channels == taps.len()));
        // Each sequence's first row, inputs and history.
        let (mut parts, mut first) = (Vec::with_capacity(sequences.len()), 0);
        for (rows, history) in sequences.iter_mut().filter(|(rows, _)| *rows > 0) {
            parts.push((first, &x[first * channels..][..*rows * channels], &mut **history));
            first += *rows;
        }
        self.pool.for_rows(out, channels, |row, out| {
            let (first, x, history) = &parts[parts.partition_point(|(first, ..)| *first <= row) - 1];
            self.floats.convolve(history, x, taps, row - first, out);
            if let Some(activation) = activation {
                self.floats.activate(activation, out, None);
            }
        });
        self.pool.for_chunks(&mut parts, 1, |_, part| {
            let (_, x, history) = &mut part[0];
            let (fresh, len) = (x.len().min(history.len()), history.len());
            history.copy_within(fresh.., 0);
            history[len - fresh..].copy_from_slice(&x[x.len() - fresh..]);
        });
    }
}
