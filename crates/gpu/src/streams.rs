//! Hyper-connections, whose residual is several streams side by side.

use crate::kernel::{Kernel, lanes, parameters};
use crate::memory::or_placeholder;
use crate::{Activations, Buffer, Gpu};

/// How the outputs of a connection's projection become its weights.
#[derive(Clone, Copy)]
pub struct StreamWeights<'a> {
    pub streams: usize,
    /// A factor each for the weights of the input, of the output and of the streams.
    pub scales: &'a Buffer,
    pub bias: &'a Buffer,
    /// Of Sinkhorn's normalization.
    pub iterations: usize,
    pub epsilon: f32,
}

impl Gpu {
    pub fn stream_weights(&mut self, how: StreamWeights, values: &mut Activations) {
        let parameters = parameters![values.count, values.width, how.streams, how.iterations, how.epsilon];
        self.dispatch(
            Kernel::StreamWeights,
            &[how.scales, how.bias],
            &[&values.buffer],
            parameters,
            lanes(values.count),
        );
    }

    /// Weighted sums of the streams, where a row of `weights` is `[streams, sums]`. Without weights, their mean.
    pub fn combine_streams(
        &mut self,
        streams: usize,
        input: &Activations,
        weights: Option<&Activations>,
        output: &mut Activations,
    ) {
        let (width, sums) = (input.width / streams, weights.map_or(1, |weights| weights.width / streams));
        self.shape(output, input.count, sums * width);
        let inputs = [&input.buffer, or_placeholder(weights.map(|weights| &weights.buffer))];
        let parameters = parameters![output.len(), width, streams, sums, weights.is_some()];
        self.dispatch(Kernel::CombineStreams, &inputs, &[&output.buffer], parameters, lanes(output.len()));
    }

    /// For each stream, the sigmoid of the signed square root of the scaled dot product of its key and its query.
    pub fn match_streams(&mut self, streams: usize, [keys, queries]: [&Activations; 2], gates: &mut Activations) {
        self.shape(gates, keys.count, streams);
        let (inputs, parameters) = ([&keys.buffer, &queries.buffer], parameters![gates.len(), keys.width / streams]);
        self.dispatch(Kernel::MatchStreams, &inputs, &[&gates.buffer], parameters, [gates.len(), 1]);
    }
}
