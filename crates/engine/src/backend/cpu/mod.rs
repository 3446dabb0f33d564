//! The back end that computes on the processor, with weights read from the mapping.

mod angles;
mod buffers;
mod experts;
mod memory;
mod spread;
mod weights;

use std::ops::Range;

use packwise_arch::Description;
use packwise_arch::blueprint::{Activation, Attention, Conv, DeltaNet, Experts, Linear, Norm, TensorId};
use packwise_gguf::{Gguf, TensorType};
use packwise_kernels::{self as kernels, Cpu, Queries, Route, ThreadPool};

pub(super) use self::angles::Angles;
use self::buffers::{Buffers, Rows};
use self::experts::Mixture;
use self::memory::Blocks;
use self::weights::Weights;
use super::{Backend, Buffer, Combine, Index, Plan, Rescale};
use crate::cache::{Layout, PagePlace, StatePlace};
use crate::{Observer, Options, Result};

pub(crate) struct CpuBackend {
    cpu: Cpu,
    weights: Weights,
    /// For the adapter's updates of experts, which are applied between their products.
    description: Description,
    buffers: Buffers,
    kv_type: TensorType,
    pages: Vec<Blocks>,
    states: Blocks,
    angles: Vec<Angles>,
    queries: Vec<Queries>,
    routes: Vec<Route>,
    /// The weight of norms that have none.
    ones: Vec<f32>,
}

impl CpuBackend {
    pub fn new(
        file: &Gguf,
        description: &Description,
        layout: &Layout,
        context: usize,
        options: &Options,
    ) -> Result<Self> {
        let weights = Weights::new(file, description)?;
        let mut cpu = Cpu::new(ThreadPool::shared(options.threads.unwrap_or_else(ThreadPool::default_threads))?)?;
        cpu.set_exact(options.exact);
        Ok(Self {
            cpu,
            weights,
            description: description.clone(),
            buffers: Buffers::default(),
            kv_type: layout.kind,
            pages: layout.pages.iter().map(|kind| Blocks::new(kind.bytes)).collect(),
            states: Blocks::new(layout.state_bytes()),
            angles: description.blueprint().ropes.iter().map(|rope| Angles::new(rope, context)).collect(),
            queries: Vec::new(),
            routes: Vec::new(),
            ones: Vec::new(),
        })
    }

    fn spread_if_quantized(&mut self, heads: Buffer, head_dim: usize) {
        if self.kv_type.block_values() > 1 {
            let rows = &mut self.buffers[heads];
            let width = rows.width;
            self.cpu.pool().for_chunks(rows, 4 * width, |_, rows| spread::spread(rows, head_dim));
        }
    }

    fn project_all<const N: usize>(&mut self, input: Buffer, outputs: [(&Linear, Buffer); N]) {
        let rows = std::mem::take(&mut self.buffers[input]);
        let parts = outputs.map(|(linear, _)| self.weights.linear(linear, 0, 1));
        let mut matrices = parts.iter().map(|(matrix, _)| *matrix);
        let mut products = self.buffers.several(outputs.map(|(_, output)| output)).map(|output| {
            let matrix = matrices.next().expect("one matrix for each output");
            (matrix, output.shaped(rows.count, matrix.rows()))
        });
        self.cpu.matmul(&rows, &mut products);
        for ((_, output), (_, bias)) in products.iter_mut().zip(parts) {
            if let Some(bias) = bias {
                self.cpu.add(output, bias);
            }
        }
        self.buffers[input] = rows;
    }
}

impl Backend for CpuBackend {
    fn threads(&self) -> usize {
        self.cpu.pool().threads()
    }

    fn cpu(&mut self) -> Option<&mut Cpu> {
        Some(&mut self.cpu)
    }

    fn prepare_page(&mut self, pool: usize, page: usize, copy_of: Option<usize>) {
        self.pages[pool].prepare(page, copy_of, false);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.states.prepare(state, copy_of, true);
    }

    fn begin(&mut self, plan: &Plan) {
        self.angles.iter_mut().for_each(|angles| angles.set(&plan.positions, Some(self.cpu.pool())));
        let queries =
            plan.spans.iter().map(|span| Queries { tokens: span.rows.len(), length: span.start + span.rows.len() });
        self.queries.clear();
        self.queries.extend(queries);
    }

    fn look_up(&mut self, plan: &Plan, table: TensorId, width: usize, index: Index, output: Buffer) {
        let table = self.weights.matrix(table, width);
        self.cpu.pool().for_rows(self.buffers[output].shaped(plan.tokens.len(), width), width, |token, row| {
            let index = match index {
                Index::Token => plan.tokens[token] as usize,
                Index::Position => plan.positions[token],
                Index::First => 0,
            };
            table.slice(index..index + 1).dequantize(row);
        });
    }

    fn project(&mut self, input: Buffer, outputs: &[(&Linear, Buffer)]) {
        match *outputs {
            [a] => self.project_all(input, [a]),
            [a, b] => self.project_all(input, [a, b]),
            [a, b, c] => self.project_all(input, [a, b, c]),
            [a, b, c, d] => self.project_all(input, [a, b, c, d]),
            _ => outputs.chunks(4).for_each(|some| self.project(input, some)),
        }
    }

    fn normalize(&mut self, norm: &Norm, input: Buffer, output: Buffer) {
        if norm.weight.is_none() && self.ones.len() < norm.width {
            self.ones.resize(norm.width, 1.0);
        }
        let weight = norm.weight.map_or_else(|| &self.ones[..norm.width], |weight| self.weights.vector(weight));
        let (input, output): (Option<&[f32]>, &mut [f32]) = if input == output {
            (None, &mut self.buffers[output])
        } else {
            let [input, output] = self.buffers.several([input, output]);
            (Some(input), output.shaped_like(input))
        };
        if norm.centered {
            self.cpu.layer_norm(input, weight, norm.bias.map(|bias| self.weights.vector(bias)), norm.epsilon, output);
        } else {
            self.cpu.rms_norm(input, weight, norm.epsilon, output);
        }
    }

    fn activate(&mut self, activation: Activation, gate: Buffer, up: Option<Buffer>) {
        match up {
            Some(up) => {
                let [gate, up] = self.buffers.several([gate, up]);
                self.cpu.gate(kernel_activation(activation), gate, up);
            }
            None => self.cpu.activate(kernel_activation(activation), &mut self.buffers[gate]),
        }
    }

    fn combine(&mut self, how: Combine, target: Buffer, other: Buffer) {
        let [target, other] = self.buffers.several([target, other]);
        let (pool, width) = (self.cpu.pool(), target.width);
        match how {
            Combine::Add => self.cpu.add(target, other),
            Combine::Multiply => pool.for_rows(target, width, |index, row| {
                row.iter_mut().zip(other.row(index)).for_each(|(value, factor)| *value *= factor);
            }),
            Combine::SigmoidGate if other.width == target.width => {
                self.cpu.gate(kernels::Activation::Sigmoid, other, target);
                std::mem::swap(target, other);
            }
            Combine::SigmoidGate => pool.for_rows(target, width, |index, row| {
                let gate = sigmoid(other[index]);
                row.iter_mut().for_each(|value| *value *= gate);
            }),
        }
    }

    fn rescale(&mut self, how: Rescale, target: Buffer) {
        let target = &mut self.buffers[target];
        let factor = match how {
            Rescale::By(factor) => factor,
            Rescale::ByTensor(tensor) => self.weights.vector(tensor)[0],
            Rescale::SoftCap(cap) => return self.cpu.soft_cap(cap, target),
        };
        let width = target.width;
        self.cpu.pool().for_rows(target, width, |_, row| row.iter_mut().for_each(|value| *value *= factor));
    }

    fn pick_columns(&mut self, input: Buffer, columns: Range<usize>, period: usize, output: Buffer) {
        let [input, output] = self.buffers.several([input, output]);
        let output = output.shaped(input.count, input.width / period * columns.len());
        self.cpu.pool().for_rows(output, columns.len(), |run, picked| {
            picked.copy_from_slice(&input[run * period..][columns.clone()]);
        });
    }

    fn copy_rows(&mut self, input: Buffer, rows: Range<usize>, output: Buffer) {
        let [input, output] = self.buffers.several([input, output]);
        output
            .shaped(rows.len(), input.width)
            .copy_from_slice(&input[rows.start * input.width..rows.end * input.width]);
    }

    fn keep_wanted(&mut self, plan: &Plan, target: Buffer) {
        let target = &mut self.buffers[target];
        let width = target.width;
        for (to, &from) in plan.wanted.iter().enumerate() {
            target.copy_within(from * width..(from + 1) * width, to * width);
        }
        target.count = plan.wanted.len();
    }

    fn rotate(&mut self, rope: usize, head_dim: usize, target: Buffer) {
        let (angles, target) = (&self.angles[rope], &mut self.buffers[target]);
        let heads = target.width / head_dim;
        self.cpu.rope(target, heads, head_dim, angles.pairing, &angles.cos, &angles.sin);
    }

    fn remember(&mut self, plan: &Plan, attention: &Attention, place: PagePlace, keys: Buffer, values: Buffer) {
        self.spread_if_quantized(keys, attention.head_dim);
        self.spread_if_quantized(values, attention.head_dim);
        let rows = [&self.buffers[keys], &self.buffers[values]];
        self.pages[place.pool].write(self.cpu.pool(), plan, place, self.kv_type, attention.head_dim, rows);
    }

    fn attend(&mut self, plan: &Plan, attention: &Attention, place: PagePlace, queries: Buffer, output: Buffer) {
        self.spread_if_quantized(queries, attention.head_dim);
        let mut shape = kernels::Attention::new(attention.heads, attention.kv_heads, attention.head_dim, self.kv_type);
        (shape.scale, shape.soft_cap) = (attention.scale, attention.soft_cap);
        (shape.causal, shape.window) = (attention.causal, attention.window);
        shape.sinks = attention.sinks.map(|sinks| self.weights.vector(sinks));
        let [queries, mixed] = self.buffers.several([queries, output]);
        let pages = &self.pages[place.pool];
        self.cpu.attention(&shape, queries, &self.queries, &pages.pages(plan, place), mixed.shaped_like(queries));
        self.spread_if_quantized(output, attention.head_dim);
    }

    fn convolve(&mut self, plan: &Plan, conv: Conv, place: &StatePlace, silu: bool, input: Buffer, output: Buffer) {
        let [input, output] = self.buffers.several([input, output]);
        let (kernel_size, activation) = (self.weights.vector(conv.weight), silu.then_some(kernels::Activation::Silu));
        self.states.with_states(plan, &place.history, |histories| {
            self.cpu.causal_conv(input, kernel_size, conv.channels, activation, histories, output.shaped_like(input));
        });
    }

    fn delta_net(&mut self, plan: &Plan, net: &DeltaNet, place: &StatePlace, inputs: [Buffer; 3], output: Buffer) {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *net;
        let [qkv, decay, beta, output] = self.buffers.several([inputs[0], inputs[1], inputs[2], output]);
        let (rates, biases) = (self.weights.vector(net.decay_rate), self.weights.vector(net.decay_bias));
        self.cpu.pool().for_chunks(decay, 8 * value_heads, |_, decay| {
            for (decay, (rate, bias)) in decay.iter_mut().zip(rates.iter().zip(biases).cycle()) {
                *decay = rate * softplus(*decay + bias);
            }
        });
        self.cpu.activate(kernels::Activation::Sigmoid, beta);
        let shape = kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled: true };
        let output = output.shaped(qkv.count, value_heads * value_dim);
        self.states
            .with_states(plan, &place.matrices, |states| self.cpu.delta_net(&shape, qkv, decay, beta, states, output));
    }

    fn experts(&mut self, experts: &Experts, buffers: [Buffer; 3], observer: Option<&mut (dyn Observer + '_)>) {
        let [scores, input, output]: [&mut Rows; 3] = self.buffers.several(buffers);
        let scales = experts.scales.map(|scales| self.weights.vector(scales));
        self.routes.resize(scores.count * experts.used, Route::default());
        self.cpu.pool().for_chunks(&mut self.routes, experts.used, |token, chosen| {
            experts::route(experts, scales, scores.row(token), chosen);
        });
        let Self { cpu, weights, description, routes, .. } = self;
        let mixture = Mixture { cpu, weights, description, experts, routes };
        mixture.run(input, output.shaped_like(input), observer);
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: Buffer) {
        self.buffers[buffer].shaped(values.len() / width, width).copy_from_slice(values);
    }

    fn read(&mut self, buffer: Buffer) -> &[f32] {
        &self.buffers[buffer]
    }
}

fn kernel_activation(activation: Activation) -> kernels::Activation {
    match activation {
        Activation::Silu => kernels::Activation::Silu,
        Activation::GeluTanh => kernels::Activation::GeluTanh,
        Activation::GeluErf => kernels::Activation::Gelu,
        Activation::ClampedSwiglu { alpha, limit } => kernels::Activation::ClampedSilu { alpha, limit },
    }
}

fn sigmoid(x: f32) -> f32 {
    1.0 / (1.0 + libm::expf(-x))
}

fn softplus(x: f32) -> f32 {
    x.max(0.0) + libm::log1pf(libm::expf(-x.abs()))
}
