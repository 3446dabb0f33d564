//! The operations of hyper-connections. Comments give the width of a row.

use packwise_arch::blueprint::{Block, HyperConnection};

use super::Lowering;
use crate::Op;
use crate::builder::Value;

/// What a hyper-connection makes of the streams.
struct Mixed {
    input: Value,
    /// The weight of the block's result in each stream.
    output_weights: Option<Value>,
    /// The weight of each stream in each stream.
    stream_weights: Option<Value>,
}

impl Lowering<'_> {
    /// Gives each stream a copy.
    pub(super) fn spread(&mut self, x: Value) -> Value {
        let streams = self.description.blueprint().streams;
        if streams == 1 { x } else { self.graph.compute("streams", streams * x.width, Op::Repeat(streams), &[x]) }
    }

    pub(super) fn connected_block(&mut self, connection: &HyperConnection, block: &Block, streams: Value) -> Value {
        let Mixed { input, output_weights, stream_weights } = self.mix(connection, streams);
        let y = self.branch(block, input);
        let mut update = self.spread(y);
        update = self.graph.map(Op::Mul, &[update, output_weights.expect("a block's connection has an output")]);
        let kept = stream_weights.map_or(streams, |weights| self.combine(streams, weights));
        self.graph.map(Op::Add, &[kept, update])
    }

    pub(super) fn final_mix(&mut self, connection: &HyperConnection, streams: Value) -> Value {
        self.mix(connection, streams).input
    }

    fn mix(&mut self, connection: &HyperConnection, streams: Value) -> Mixed {
        let count = self.description.blueprint().streams;
        match *connection {
            HyperConnection::Constrained(connection) => {
                let normed = self.norm(&Some(connection.norm), streams);
                let logits = self.linear("stream_weights", &connection.projection, normed); // count * (2 + count)
                let weights = self.graph.map(Op::StreamWeights(connection), &[logits]);
                let [input_weights, output_weights, stream_weights] =
                    [0..count, count..2 * count, 2 * count..weights.width].map(|columns| {
                        let is_present = columns.start < weights.width;
                        is_present.then(|| self.columns("stream_weights", columns, weights.width, weights))
                    });
                let input = self.combine(streams, input_weights.expect("there is a stream"));
                Mixed { input, output_weights, stream_weights }
            }
        }
    }

    fn combine(&mut self, streams: Value, weights: Value) -> Value {
        let count = self.description.blueprint().streams;
        let width = streams.width / count * (weights.width / count);
        self.graph.compute("hidden", width, Op::CombineStreams(count), &[streams, weights])
    }
}
