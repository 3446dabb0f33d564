//! Runs a graph's steps with the CPU's kernels.
//!
//! The caller supplies the [`Weights`] and the [`SequenceState`]. The engine keeps those in a mapped file and a paged
//! cache, and the Python module in torch's tensors. All the arithmetic is here.

mod buffers;
mod compress;
mod encoding;
mod linear;
mod moe;
mod ngrams;
mod routing;
mod sparse;
mod streams;

use std::borrow::Cow;

use packwise_arch::blueprint::{Activation, Conv, Linear, Norm, TensorId};
use packwise_arch::hadamard;
use packwise_gguf::TensorType;
use packwise_kernels::{self as kernels, Cpu, Matrix, Queries, Route};

pub use self::buffers::{Activations, Buffers};
pub use self::encoding::{Encoding, Hadamard, InputTransform};
pub use self::linear::{CHUNK_ROWS, matmul_in_chunks};
pub use self::ngrams::push_ngram_rows;
use crate::{AttentionOp, BufferId, DeltaRule, Graph, KvId, KvSpec, Op, Scan, StateId, Step};

pub trait Weights {
    /// A whole tensor, with the matrices of a stack one below the other.
    fn matrix(&self, id: TensorId, columns: usize) -> Matrix<'_>;
    /// A table of indices has each in the bits of a float.
    fn vector(&self, id: TensorId) -> Cow<'_, [f32]>;
    /// A convolution's weight as the kernel takes it; see [`conv_kernel_layout`].
    fn conv_kernel(&self, conv: Conv) -> Cow<'_, [f32]>;
    fn encoding(&self, id: TensorId) -> Encoding<'_>;
    /// Where a projection's rows start within each expert's matrix.
    fn first_expert_row(&self, linear: &Linear) -> usize {
        linear.first_row
    }
}

/// For each sequence of a batch, its number of rows and one of its recurrent states.
pub type StateSlices<'a, 'b> = &'a mut [(usize, &'b mut [f32])];

/// The positions, KV caches and recurrent states of a batch's sequences.
pub trait SequenceState {
    fn rope(&mut self, cpu: &Cpu, rope: usize, head_dim: usize, x: &mut Activations);
    /// A row's position on the first axis.
    fn position(&self, row: usize) -> usize;
    /// `values` are not read if the cache has none.
    fn write_kv(&mut self, cpu: &Cpu, cache: KvId, keys: &Activations, values: &Activations);
    /// `shape` is complete but for its `kv_type`.
    fn attend(&mut self, cpu: &mut Cpu, cache: KvId, shape: kernels::Attention, queries: &[f32], out: &mut [f32]);
    /// Lets `convolve` read and update each sequence's last inputs, `[kernel_size - 1, channels]`. The new inputs are `x`.
    fn with_conv_history(&mut self, cpu: &Cpu, id: StateId, x: &Activations, convolve: &mut dyn FnMut(StateSlices));
    fn with_state(&mut self, id: StateId, update: &mut dyn FnMut(StateSlices));
    /// Without this, steps that read token ids or single rows of a cache cannot run.
    fn paged(&self) -> Option<&dyn PagedSequences> {
        None
    }
}

/// A batch's token ids, and the rows of its KV caches one by one.
pub trait PagedSequences: Sync {
    fn tokens(&self) -> &[u32];
    fn sequences(&self) -> &[Queries];
    fn kv_type(&self) -> TensorType;
    /// The key and the value that a token wrote.
    fn row(&self, cache: KvId, sequence: usize, head: usize, slot: usize) -> [&[u8]; 2];
}

fn paged(sequences: &dyn SequenceState) -> &dyn PagedSequences {
    sequences.paged().expect("only a paged cache is given such a step")
}

/// Is called with a stack of experts, one expert's index, and the rows that are about to be multiplied by that expert.
pub type ExpertObserver<'a> = &'a mut dyn FnMut(TensorId, usize, &[f32]);

/// Memory that is reused from step to step and from call to call.
#[derive(Default)]
pub struct Workspace {
    pub buffers: Buffers,
    routes: Vec<Route>,
    /// Activations on their way through a matrix's [`Encoding`].
    transformed: Activations,
    /// Rows that are copied out of a KV cache.
    gathered: Vec<u8>,
    /// The weight of norms that have none.
    ones: Vec<f32>,
}

pub struct Executor<'a> {
    pub cpu: &'a mut Cpu,
    pub workspace: &'a mut Workspace,
    pub weights: &'a dyn Weights,
    pub sequences: &'a mut dyn SequenceState,
}

impl Executor<'_> {
    /// Runs any step of `graph` but [`Op::Host`] and [`Op::GetRows`], which need the caller's tokens.
    pub fn run(&mut self, graph: &Graph, step: &Step, observer: Option<ExpertObserver>) {
        let Self { cpu, workspace, weights, sequences } = self;
        let buffers = &mut workspace.buffers;
        match (&step.op, &step.inputs[..], &step.outputs[..]) {
            (Op::Matmul(linears), &[x], outputs) => self.matmul(linears, x, outputs),
            (Op::PerHead(product), &[x], &[y]) => self.per_head(product, x, y),
            (&Op::Join { runs }, &[x, y], &[z]) => {
                let [x, y, z] = buffers.disjoint([x, y, z]);
                let (first, second) = (x.width() / runs, y.width() / runs);
                cpu.pool().for_rows(z.reshape(x.rows(), x.width() + y.width()), first + second, |run, z| {
                    z[..first].copy_from_slice(&x[run * first..][..first]);
                    z[first..].copy_from_slice(&y[run * second..][..second]);
                });
            }
            (Op::Columns { columns, period }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                let y = y.reshape(x.rows(), x.width() / period * columns.len());
                cpu.pool().for_rows(y, columns.len(), |group, y| {
                    y.copy_from_slice(&x[group * period..][columns.clone()]);
                });
            }
            (&Op::Repeat(count), &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                let y = y.reshape(x.rows(), count * x.width());
                cpu.pool().for_rows(y, x.width(), |copy, y| y.copy_from_slice(x.row(copy / count)));
            }
            (&Op::MergeRows { count, interleaved }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                let merged = count * x.width();
                cpu.pool().for_rows(y.reshape(x.rows() / count, merged), merged, |row, y| {
                    let rows = &x[row * merged..][..merged];
                    if interleaved { transpose(rows, x.width(), y) } else { y.copy_from_slice(rows) }
                });
            }
            (&Op::CombineStreams(streams), &[x, factors], &[y]) => self.combine_streams(streams, [x, factors, y]),
            (&Op::MeanOfStreams(streams), &[x], &[y]) => self.mean_of_streams(streams, [x, y]),
            (&Op::MatchStreams(streams), &[keys, queries], &[y]) => self.match_streams(streams, [keys, queries, y]),
            (Op::NgramRows { table, state }, _, &[y]) => self.ngram_rows(table, *state, y),
            (Op::StreamWeights(connection), &[x], _) => self.stream_weights(connection, x),
            (Op::Norm(norm), &[x], &[y]) => self.norm(norm, x, y),
            (&Op::Activation(activation), &[x], _) => cpu.activate(kernel_activation(activation), &mut buffers[x]),
            (&Op::Glu(activation), &[x, up], _) => {
                let [x, up] = buffers.disjoint([x, up]);
                cpu.gate(kernel_activation(activation), x, up);
            }
            (Op::RowGate, &[x, gate], _) => {
                let [x, gate] = buffers.disjoint([x, gate]);
                scale_rows(cpu, x, |row| sigmoid(gate[row]));
            }
            (Op::Add, &[x, y], _) => {
                let [x, y] = buffers.disjoint([x, y]);
                cpu.add(x, y);
            }
            (Op::Mul, &[x, y], _) => {
                let [x, y] = buffers.disjoint([x, y]);
                match x.width() / y.width() {
                    1 => cpu.pool().for_rows(x, y.width(), |row, x| multiply(x, y.row(row))),
                    run => cpu.pool().for_rows(x, run, |index, x| x.iter_mut().for_each(|x| *x *= y[index])),
                }
            }
            (&Op::ScaleColumns(tensor), &[x], _) => {
                let factors = weights.vector(tensor);
                cpu.pool().for_rows(&mut buffers[x], factors.len(), |_, x| multiply(x, &factors));
            }
            (&Op::SubtractColumns(tensor), &[x], _) => {
                cpu.add(&mut buffers[x], &weights.vector(tensor).iter().map(|value| -value).collect::<Vec<_>>());
            }
            (&Op::Clamp(bounds), &[x], _) => {
                let ([least, most], width) = (bounds.map(|bound| weights.vector(bound)[0]), buffers[x].width());
                // Unlike `min` and `max`, this keeps a NaN, and unlike `clamp` it takes any bounds.
                let clamp = |x: f32| {
                    if x < least {
                        least
                    } else if x > most {
                        most
                    } else {
                        x
                    }
                };
                cpu.pool().for_rows(&mut buffers[x], width, |_, x| x.iter_mut().for_each(|x| *x = clamp(*x)));
            }
            (&Op::Temperature(temperature), &[x], _) => {
                let factors: Vec<f32> =
                    (0..buffers[x].rows()).map(|row| temperature.factor(sequences.position(row))).collect();
                scale_rows(cpu, &mut buffers[x], |row| factors[row]);
            }
            (&Op::Scale(factor), &[x], _) => scale_rows(cpu, &mut buffers[x], |_| factor),
            (&Op::ScaleBy(tensor), &[x], _) => {
                let factor = weights.vector(tensor)[0];
                scale_rows(cpu, &mut buffers[x], |_| factor);
            }
            (&Op::SoftCap(cap), &[x], _) => cpu.soft_cap(cap, &mut buffers[x]),
            (&Op::Rope { rope, head_dim }, &[x], _) => sequences.rope(cpu, rope, head_dim, &mut buffers[x]),
            (&Op::Hadamard { head_dim, .. }, &[x], _) => {
                let (task_values, length) = (4 * buffers[x].width(), 1 << head_dim.trailing_zeros());
                cpu.pool().for_chunks(&mut buffers[x], task_values, |_, x| hadamard(x, length));
            }
            (&Op::WriteKv(cache), &[keys, values] | &[keys @ values], _) => {
                sequences.write_kv(cpu, cache, &buffers[keys], &buffers[values]);
            }
            (Op::Attention(op), &[queries], &[y]) => self.attention(op, graph.kv_caches[op.cache.0], queries, y),
            (Op::SparseAttention(op), inputs, &[y]) => self.sparse_attention(graph, op, inputs, y),
            (Op::Compress(op), inputs, &[y]) => self.compress(op, inputs, y),
            (&Op::Select { cache, count }, inputs, &[y]) => self.select(graph, (cache, count), inputs, y),
            (&Op::Conv { conv, history, silu }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                let y = y.reshape(x.rows(), x.width());
                let (kernel, activation) = (weights.conv_kernel(conv), silu.then_some(kernels::Activation::Silu));
                sequences.with_conv_history(cpu, history, x, &mut |histories| {
                    cpu.causal_conv(
                        x,
                        &kernel,
                        conv.channels,
                        activation.filter(|_| conv.bias.is_none()),
                        histories,
                        y,
                    );
                });
                if let Some(bias) = conv.bias {
                    cpu.add(y, &weights.vector(bias));
                    activation.into_iter().for_each(|activation| cpu.activate(activation, y));
                }
            }
            (Op::DeltaRule(rule), &[qkv, decay, beta], &[y]) => self.delta_rule(rule, [qkv, decay, beta, y]),
            (Op::Scan(scan), &[inputs, time_steps], &[y]) => self.scan(scan, [inputs, time_steps, y]),
            (Op::Moe(moe), &[x, logits], &[y]) => self.moe(moe, [x, logits, y], observer),
            _ => unreachable!("the CPU executor cannot run {step:?}"),
        }
    }

    fn norm(&mut self, norm: &Norm, input: BufferId, output: BufferId) {
        let Workspace { buffers, ones, .. } = self.workspace;
        let weight = match norm.weight {
            Some(weight) => self.weights.vector(weight),
            None => {
                ones.resize(norm.width, 1.0);
                Cow::from(&ones[..])
            }
        };
        let (x, y): (Option<&[f32]>, &mut [f32]) = if input == output {
            (None, &mut buffers[output])
        } else {
            let [x, y] = buffers.disjoint([input, output]);
            (Some(x), y.reshape(x.rows(), x.width()))
        };
        if norm.centered {
            let bias = norm.bias.map(|bias| self.weights.vector(bias));
            self.cpu.layer_norm(x, &weight, bias.as_deref(), norm.epsilon, y);
        } else {
            self.cpu.rms_norm(x, &weight, norm.epsilon, y);
        }
    }

    fn attention(&mut self, op: &AttentionOp, cache: KvSpec, queries: BufferId, output: BufferId) {
        let sinks = op.sinks.map(|sinks| self.weights.vector(sinks));
        let shape = attention_shape(op, cache, sinks.as_deref());
        let [queries, output] = self.workspace.buffers.disjoint([queries, output]);
        let output = output.reshape(queries.rows(), op.heads * shape.output_dim());
        self.sequences.attend(self.cpu, op.cache, shape, queries, output);
    }

    fn scan(&mut self, scan: &Scan, buffers: [BufferId; 3]) {
        let (cpu, [inputs, time_steps, output]) = (&*self.cpu, self.workspace.buffers.disjoint(buffers));
        cpu.add(time_steps, &self.weights.vector(scan.time_step_bias));
        cpu.activate(kernels::Activation::Softplus, time_steps);
        let (rates, skip) = (self.weights.vector(scan.decay_rate), self.weights.vector(scan.skip));
        let output = output.reshape(inputs.rows(), scan.shape.heads * scan.shape.head_dim);
        self.sequences.with_state(scan.state, &mut |states| {
            cpu.state_space(&scan.shape, inputs, time_steps, [&rates, &skip], states, output);
        });
    }

    fn delta_rule(&mut self, rule: &DeltaRule, buffers: [BufferId; 4]) {
        let (cpu, heads) = (&*self.cpu, rule.shape.value_heads);
        let [qkv, decay, beta, output] = self.workspace.buffers.disjoint(buffers);
        let (rates, biases) = (self.weights.vector(rule.decay_rate), self.weights.vector(rule.decay_bias));
        cpu.pool().for_chunks(decay, 8 * heads, |_, decay| {
            for (decay, (rate, bias)) in decay.iter_mut().zip(rates.iter().zip(biases.iter()).cycle()) {
                *decay = rate * softplus(*decay + bias);
            }
        });
        cpu.activate(kernels::Activation::Sigmoid, beta);
        let output = output.reshape(qkv.rows(), heads * rule.shape.value_dim);
        self.sequences.with_state(rule.state, &mut |states| {
            cpu.delta_net(&rule.shape, qkv, decay, beta, states, output);
        });
    }
}

/// It is complete but for its `kv_type`.
fn attention_shape<'a>(op: &AttentionOp, cache: KvSpec, sinks: Option<&'a [f32]>) -> kernels::Attention<'a> {
    let (key_dim, value_dim) = match cache.value_dim {
        0 => (cache.key_dim, cache.key_dim),
        rotated if op.latent => (cache.key_dim + rotated, cache.key_dim),
        value_dim => (cache.key_dim, value_dim),
    };
    let mut shape = kernels::Attention::new(op.heads, cache.heads, key_dim, TensorType::F32);
    shape.value_dim = Some(value_dim);
    shape.latent = op.latent;
    shape.scale = op.scale;
    shape.soft_cap = op.soft_cap;
    shape.causal = op.causal;
    shape.window = cache.window;
    shape.sinks = sinks;
    shape
}

/// Transposes a convolution's weight from `[channels, kernel_size]` to the kernel's `[taps, channels]`, with zeros between
/// dilated taps.
pub fn conv_kernel_layout(conv: Conv, weight: &[f32]) -> Vec<f32> {
    let mut kernel = vec![0.0; (conv.history() + 1) * conv.channels];
    for (tap, out) in kernel.chunks_exact_mut(conv.channels).step_by(conv.dilation).enumerate() {
        out.iter_mut().zip(weight.chunks_exact(conv.kernel_size)).for_each(|(out, taps)| *out = taps[tap]);
    }
    kernel
}

/// Makes each of the `width` columns of `values` a row of `out`.
pub fn transpose(values: &[f32], width: usize, out: &mut [f32]) {
    for (column, out) in out.chunks_exact_mut(values.len() / width).enumerate() {
        out.iter_mut().zip(values.chunks_exact(width)).for_each(|(out, row)| *out = row[column]);
    }
}

pub fn kernel_activation(activation: Activation) -> kernels::Activation {
    match activation {
        Activation::Silu => kernels::Activation::Silu,
        Activation::Sigmoid => kernels::Activation::Sigmoid,
        Activation::GeluTanh => kernels::Activation::GeluTanh,
        Activation::GeluErf => kernels::Activation::Gelu,
        Activation::Relu => kernels::Activation::Relu,
        Activation::Softplus => kernels::Activation::Softplus,
        Activation::ClampedSwiglu { alpha, limit } => kernels::Activation::ClampedSilu { alpha, limit },
        Activation::LimitedSwiglu { limit } => kernels::Activation::LimitedSilu { limit },
    }
}

fn multiply(x: &mut [f32], factors: &[f32]) {
    x.iter_mut().zip(factors).for_each(|(x, factor)| *x *= factor);
}

fn scale_rows(cpu: &Cpu, x: &mut Activations, factor_of_row: impl Fn(usize) -> f32 + Sync) {
    let width = x.width();
    cpu.pool().for_rows(x, width, |index, row| {
        let factor = factor_of_row(index);
        row.iter_mut().for_each(|value| *value *= factor);
    });
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}
