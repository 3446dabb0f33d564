//! Each of the graph's operations as dispatches.

use packwise_arch::blueprint::{Activation, ConstrainedConnection, Norm, PerHead};
use packwise_gpu::{self as gpu, Function, Keys, NormInput, Projection, Stack};
use packwise_graph::cpu::ExpertObserver;
use packwise_graph::{AttentionOp, BufferId, Compress, DeltaRule, Graph, Op, RowIndex, Scan, Step, Visible};

use super::GpuBackend;
use crate::batch::Batch;

impl GpuBackend {
    pub(super) fn run_step(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>) {
        let Self { gpu, weights, cache, buffers, .. } = self;
        match (&step.op, &step.inputs[..], &step.outputs[..]) {
            (&Op::GetRows { table, index, .. }, _, &[y]) => {
                let indices = match index {
                    RowIndex::Token => &self.indices.tokens,
                    RowIndex::Position => &self.indices.positions,
                    RowIndex::TokenType => &self.indices.token_types,
                };
                gpu.get_rows(weights.matrix(table), indices, batch.tokens.len(), buffers.get(y));
                gpu.decode_rows(weights.encoding(table), buffers.get(y));
            }
            (&Op::NgramRows { ref table, state }, _, &[y]) => {
                gpu.write_rows(&self.ngrams.rows(table, state, batch), table.sizes.len() * table.width, buffers.get(y));
            }
            (Op::Matmul(linears), &[x], outputs) => {
                for (linear, &y) in linears.iter().zip(outputs) {
                    let [x, y] = buffers.disjoint([x, y]);
                    gpu.project_encoded(weights.projection(linear), x, Stack::Single, y);
                }
            }
            (Op::PerHead(product), &[x], &[y]) => self.per_head(product, [x, y]),
            (&Op::Join { runs }, &[x, y], &[z]) => {
                let [x, y, z] = buffers.disjoint([x, y, z]);
                gpu.join([x, y], runs, z);
            }
            (Op::Columns { columns, period }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                gpu.pick_columns(x, columns.clone(), *period, y);
            }
            (&Op::Repeat(copies), &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                gpu.repeat(x, copies, y);
            }
            (&Op::MergeRows { count, interleaved }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                gpu.merge_rows(x, count, interleaved, y);
            }
            (&(Op::CombineStreams(streams) | Op::MeanOfStreams(streams)), inputs, &[y]) => {
                buffers.writing(&[y], |buffers, y| {
                    gpu.combine_streams(streams, &buffers[inputs[0]], inputs.get(1).map(|&id| &buffers[id]), y[0]);
                });
            }
            (&Op::MatchStreams(streams), &[keys, queries], &[y]) => {
                let [keys, queries, y] = buffers.disjoint([keys, queries, y]);
                gpu.match_streams(streams, [keys, queries], y);
            }
            (&Op::StreamWeights(ConstrainedConnection { streams, scales, bias, iterations, epsilon, .. }), &[x], _) => {
                let [scales, bias] = [scales, bias].map(|id| weights.vector(id));
                gpu.stream_weights(gpu::StreamWeights { streams, scales, bias, iterations, epsilon }, buffers.get(x));
            }
            (Op::Norm(norm), &[x], &[y]) => self.norm(norm, x, None, y),
            (&Op::Activation(activation), &[x], _) => self.map(function(activation), x),
            (&Op::Glu(activation), &[x, up], _) => self.map_with(function(activation), x, up),
            (Op::RowGate, &[x, gate], _) => self.map_with(Function::SigmoidGate, x, gate),
            (Op::Add, &[x, y], _) => self.map_with(Function::Add, x, y),
            (Op::Mul, &[x, y], _) => self.map_with(Function::Multiply(1.0), x, y),
            (&Op::Scale(factor), &[x], _) => self.map(Function::Multiply(factor), x),
            (&Op::ScaleBy(tensor), &[x], _) => {
                gpu.map_all(Function::Multiply(1.0), buffers.get(x), weights.vector(tensor))
            }
            (&Op::ScaleColumns(tensor), &[x], _) => {
                gpu.map_columns(Function::Multiply(1.0), buffers.get(x), weights.vector(tensor))
            }
            (&Op::SubtractColumns(tensor), &[x], _) => {
                gpu.map_columns(Function::Subtract, buffers.get(x), weights.vector(tensor))
            }
            (&Op::Clamp([least, most]), &[x], _) => {
                gpu.map_all(Function::AtMost, buffers.get(x), weights.vector(most));
                gpu.map_all(Function::AtLeast, buffers.get(x), weights.vector(least));
            }
            (Op::Temperature(_), &[x], _) => {
                let factors = self.temperature.as_ref().map(|(_, factors)| factors);
                gpu.map(Function::Multiply(1.0), buffers.get(x), factors);
            }
            (&Op::SoftCap(cap), &[x], _) => self.map(Function::SoftCap(cap), x),
            (&Op::Rope { rope, head_dim }, &[x], _) => gpu.rope(self.ropes.get(rope), head_dim, buffers.get(x)),
            (&Op::Hadamard { head_dim, .. }, &[x], _) => gpu.hadamard(1 << head_dim.trailing_zeros(), buffers.get(x)),
            (&Op::WriteKv(id), &[keys, values] | &[keys @ values], _) => {
                let (table, pages) = cache.kv_mut(id);
                gpu.write_kv(table, [&buffers[keys], &buffers[values]], None, pages);
            }
            (Op::Attention(op), inputs, &[y]) => self.attention(graph, op, Visible::WindowAnd(None), inputs, y),
            (Op::SparseAttention(op), inputs, &[y]) => self.attention(graph, &op.dense, op.visible, inputs, y),
            (Op::Compress(op), inputs, &[y]) => self.compress(op, inputs, y),
            (&Op::Select { cache: id, count }, inputs, &[y]) => buffers.writing(&[y], |buffers, y| {
                gpu.select(cache.kv(id), &buffers[inputs[0]], inputs.get(1).map(|&id| &buffers[id]), count, y[0]);
            }),
            (&Op::Conv { conv, history, silu }, &[x], &[y]) => {
                let (filters, bias) = (weights.vector(conv.weight), conv.bias.map(|bias| weights.vector(bias)));
                let conv = gpu::Conv { filters, bias, taps: conv.kernel_size, dilation: conv.dilation, silu };
                let ([x, y], (spans, slots)) = (buffers.disjoint([x, y]), cache.state(history));
                gpu.causal_conv(conv, spans, x, slots, y);
            }
            (Op::DeltaRule(rule), &[qkv, decay, beta], &[y]) => self.delta_rule(rule, [qkv, decay, beta, y]),
            (Op::Scan(scan), &[inputs, time_steps], &[y]) => self.scan(scan, [inputs, time_steps, y]),
            (Op::Moe(moe), &[x, logits], &[y]) => {
                self.moe.run(gpu, weights, moe, &self.indices.tokens, buffers.disjoint([x, logits, y]));
                if let Some(observer) = observer {
                    let _reported_by_end = self.moe.observe(gpu, &moe.experts, buffers.get(x), observer);
                }
            }
            _ => unreachable!("{step:?} is a host step"),
        }
    }

    fn map(&mut self, function: Function, x: BufferId) {
        self.gpu.map(function, self.buffers.get(x), None);
    }

    fn map_with(&mut self, function: Function, x: BufferId, other: BufferId) {
        let [x, other] = self.buffers.disjoint([x, other]);
        self.gpu.map(function, x, Some(other));
    }

    /// Any residual is first added to the input.
    pub(super) fn norm(&mut self, norm: &Norm, input: BufferId, residual: Option<BufferId>, output: BufferId) {
        let [weight, bias] = [norm.weight, norm.bias].map(|id| id.map(|id| self.weights.vector(id)));
        let norm = gpu::Norm { width: norm.width, epsilon: norm.epsilon, centered: norm.centered, weight, bias };
        let written: &[BufferId] = if input == output { &[output] } else { &[output, input] };
        self.buffers.writing(written, |buffers, written| {
            let (rows, apart) = written.split_first_mut().expect("the output is written");
            let source = match apart {
                [input] if residual == Some(output) => NormInput::WithOutput(input),
                [input] => NormInput::Apart(input, residual.map(|id| &buffers[id])),
                _ => NormInput::InPlace(residual.map(|id| &buffers[id])),
            };
            self.gpu.normalize(norm, source, rows);
        });
    }

    fn per_head(&mut self, product: &PerHead, buffers: [BufferId; 2]) {
        let (&PerHead { weight, heads, first_row, rows, transposed, .. }, [x, y]) =
            (product, self.buffers.disjoint(buffers));
        let projection = Projection { matrix: self.weights.matrix(weight), bias: None, first_row, outputs: rows };
        if transposed {
            self.gpu.project_transposed(projection, x, heads, y);
        } else {
            self.gpu.project(projection, x, Stack::Heads(heads), y);
        }
        self.gpu.scale_products((projection, self.weights.encoding(weight)), Stack::Heads(heads), y);
    }

    /// The inputs are the queries and any selection.
    fn attention(&mut self, graph: &Graph, op: &AttentionOp, visible: Visible, inputs: &[BufferId], output: BufferId) {
        let AttentionOp { cache, scale, causal, soft_cap, sinks, latent, .. } = *op;
        let (window, sinks) = (graph.kv_caches[cache.0].window, sinks.map(|sinks| self.weights.vector(sinks)));
        let options = gpu::Attention { scale, causal, window, soft_cap, sinks, latent };
        self.buffers.writing(&[output], |buffers, output| {
            let selection = inputs.get(1).map(|&id| &buffers[id]);
            let caches = match visible {
                Visible::WindowAnd(None) => vec![(cache, gpu::Visible::Window)],
                Visible::WindowAnd(Some(entries)) => {
                    vec![(cache, gpu::Visible::Window), (entries, gpu::Visible::Entries(selection))]
                }
                Visible::Groups(size) => vec![(cache, gpu::Visible::Groups(size, &buffers[inputs[1]]))],
            };
            let keys = caches.into_iter().map(|(id, visible)| {
                let (table, pages) = self.cache.kv(id);
                Keys { table, pages, visible }
            });
            self.gpu.attention(options, &keys.collect::<Vec<_>>(), &buffers[inputs[0]], output[0]);
        });
    }

    fn compress(&mut self, op: &Compress, inputs: &[BufferId], output: BufferId) {
        let (bias, (spans, slots)) = (op.bias.map(|bias| self.weights.vector(bias)), self.cache.state(op.state));
        self.buffers.writing(&[output], |buffers, output| {
            let gates = inputs.get(1).map(|&id| &buffers[id]).zip(bias);
            let compress = gpu::Compress { ratio: op.ratio, width: op.width, gates };
            self.gpu.compress(compress, spans, &buffers[inputs[0]], slots, output[0]);
        });
    }

    fn delta_rule(&mut self, rule: &DeltaRule, buffers: [BufferId; 4]) {
        let packwise_kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled } = rule.shape;
        let (decay_rate, decay_bias) = (self.weights.vector(rule.decay_rate), self.weights.vector(rule.decay_bias));
        let net = gpu::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled, decay_rate, decay_bias };
        let [qkv, decay, beta, output] = self.buffers.disjoint(buffers);
        let (spans, slots) = self.cache.state(rule.state);
        self.gpu.delta_net(net, spans, [qkv, decay, beta], slots, output);
    }

    fn scan(&mut self, op: &Scan, buffers: [BufferId; 3]) {
        let packwise_kernels::StateSpace { heads, head_dim, groups, state_size } = op.shape;
        let [time_step_bias, decay_rate, skip] =
            [op.time_step_bias, op.decay_rate, op.skip].map(|id| self.weights.vector(id));
        let scan = gpu::Scan { heads, head_dim, groups, state_size, time_step_bias, decay_rate, skip };
        let ([inputs, time_steps, output], (spans, slots)) =
            (self.buffers.disjoint(buffers), self.cache.state(op.state));
        self.gpu.scan(scan, spans, [inputs, time_steps], slots, output);
    }
}

pub(super) fn function(activation: Activation) -> Function {
    match activation {
        Activation::Silu => Function::Silu,
        Activation::Sigmoid => Function::Sigmoid,
        Activation::GeluTanh => Function::GeluTanh,
        Activation::GeluErf => Function::GeluErf,
        Activation::Relu => Function::Relu,
        Activation::Softplus => Function::Softplus,
        Activation::ClampedSwiglu { alpha, limit } => Function::ClampedSwiglu { alpha, limit },
        Activation::LimitedSwiglu { limit } => Function::LimitedSwiglu { limit },
    }
}
