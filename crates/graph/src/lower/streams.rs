//! The operations of hyper-connections, and of blocks that work on all streams. Comments give the width of a row.

use packwise_arch::blueprint::{Activation, Block, GatedConnection, HyperConnection, NgramEmbedding, StreamNorm};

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
            HyperConnection::Gated(GatedConnection { norm, down, up, inject, .. }) => {
                let (normed, share) = (self.stream_norm(norm, streams), (count as f32).recip());
                let mut low_rank = self.linear("low_rank_gates", &down, normed);
                low_rank = self.scale(share, low_rank);
                low_rank = self.graph.map(Op::Activation(Activation::Silu), &[low_rank]);
                let gates = self.linear("gates", &up, low_rank); // streams.width
                let gated = self.graph.map(Op::Glu(Activation::Sigmoid), &[gates, normed]);
                let input = self.graph.compute("hidden", streams.width / count, Op::MeanOfStreams(count), &[gated]);
                let output_weights = inject.map(|inject| {
                    let mut weights = self.linear("output_weights", &inject, normed); // count
                    weights = self.scale(share, weights);
                    weights = self.graph.map(Op::Activation(Activation::Sigmoid), &[weights]);
                    self.scale(2.0, weights)
                });
                Mixed { input, output_weights, stream_weights: None }
            }
        }
    }

    pub(super) fn ngram_embedding(&mut self, block: &NgramEmbedding, streams: Value) -> Value {
        let count = self.description.blueprint().streams;
        let op = Op::NgramRows { table: block.table.clone(), state: self.state(block.table.multipliers.len() - 1) };
        let rows = self.graph.compute("ngram_rows", block.key.inputs, op, &[]);
        let keys = self.linear("keys", &block.key, rows); // streams.width
        let values = self.linear("values", &block.value, rows); // hidden
        let inputs = [self.stream_norm(block.key_norm, keys), self.stream_norm(block.query_norm, streams)];
        let gates = self.graph.compute("gates", count, Op::MatchStreams(count), &inputs);
        let mut gated = self.spread(values);
        gated = self.graph.map(Op::Mul, &[gated, gates]);
        let normed = self.stream_norm(block.conv_norm, gated);
        let convolved = self.conv(block.conv, true, normed);
        self.graph.map(Op::Add, &[gated, convolved])
    }

    fn stream_norm(&mut self, norm: StreamNorm, streams: Value) -> Value {
        let normed = self.norm(&Some(norm.norm), streams);
        self.graph.map(Op::ScaleColumns(norm.weight), &[normed])
    }

    fn combine(&mut self, streams: Value, weights: Value) -> Value {
        let count = self.description.blueprint().streams;
        let width = streams.width / count * (weights.width / count);
        self.graph.compute("hidden", width, Op::CombineStreams(count), &[streams, weights])
    }
}
