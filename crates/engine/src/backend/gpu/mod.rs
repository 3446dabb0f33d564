//! The back end that computes on a GPU, which holds one copy of the weights, still packed.
//!
//! Operations only record dispatches. A chunk is one compute pass, which starts at its end or at the first read.
//! Only a read waits for the device.

mod experts;
mod memory;
mod split;
mod weights;

use std::ops::Range;

use packwise_arch::Description;
use packwise_arch::blueprint::{Activation, Attention, Conv, DeltaNet, Experts, Layer, Linear, Norm, TensorId};
use packwise_gguf::Gguf;
use packwise_gpu::{self as gpu, Activations, Function, Gpu, Settings};
use packwise_kernels::Pairing;

use self::experts::Mixture;
use self::memory::Memory;
use self::split::SplitBackend;
use self::weights::Weights;
use super::cpu::Angles;
use super::{Backend, Buffer, Combine, CpuBackend, Index, Plan, Rescale};
use crate::cache::{Layout, PagePlace, StatePlace};
use crate::{Observer, Options, Result};

struct GpuBackend {
    gpu: Gpu,
    weights: Weights,
    memory: Memory,
    buffers: Buffers,
    mixture: Mixture,
    /// Each rotary embedding's angles, on the host and on the device.
    angles: Vec<(Angles, Activations)>,
    /// The chunk's tokens, its positions and as many zeros, in the order of [`Index`].
    indices: [gpu::Buffer; 3],
    wanted: gpu::Buffer,
    /// What was last read.
    host: Vec<f32>,
}

#[derive(Default)]
struct Buffers([Activations; Buffer::COUNT]);

impl Buffers {
    fn several<const N: usize>(&mut self, buffers: [Buffer; N]) -> [&mut Activations; N] {
        self.0.get_disjoint_mut(buffers.map(|buffer| buffer as usize)).expect("an operation's buffers are distinct")
    }

    fn one(&mut self, buffer: Buffer) -> &mut Activations {
        &mut self.0[buffer as usize]
    }
}

/// Puts the model on the best GPU, or as much of it as fits.
pub(crate) fn open(
    file: &Gguf,
    description: &Description,
    layout: &Layout,
    context: usize,
    options: &Options,
) -> Result<Box<dyn Backend>> {
    let blueprint = description.blueprint();
    // What the kernels cannot do is refused before any time goes into the upload.
    weights::check(file, description)?;
    Memory::new(blueprint, layout, 0)?;
    blueprint.layers.iter().filter_map(Layer::experts).try_for_each(|experts| gpu::Router::check(experts.used))?;

    let mut gpu = Gpu::open(&Settings::from_env()?)?;
    let weights = Weights::upload(&mut gpu, file, description)?;
    let first_layer = weights.first_layer;
    let backend = GpuBackend {
        gpu,
        weights,
        memory: Memory::new(blueprint, layout, first_layer.unwrap_or(0))?,
        buffers: Buffers::default(),
        mixture: Mixture::new(description),
        angles: blueprint.ropes.iter().map(|rope| (Angles::new(rope, context), Activations::default())).collect(),
        indices: Default::default(),
        wanted: gpu::Buffer::default(),
        host: Vec::new(),
    };
    let Some(first_layer) = first_layer else { return Ok(Box::new(backend)) };
    let cpu = CpuBackend::new(file, description, layout, context, options)?;
    Ok(Box::new(SplitBackend::new(cpu, backend, first_layer, blueprint)))
}

impl GpuBackend {
    fn map_with(&mut self, function: Function, target: Buffer, other: Buffer) {
        let [target, other] = self.buffers.several([target, other]);
        self.gpu.map(function, target, Some(other));
    }
}

impl Backend for GpuBackend {
    fn threads(&self) -> usize {
        1
    }

    fn device(&self) -> String {
        self.gpu.name().to_owned()
    }

    fn queues(&self) -> bool {
        true
    }

    fn prepare_page(&mut self, pool: usize, page: usize, copy_of: Option<usize>) {
        self.memory.prepare_page(&mut self.gpu, pool, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.memory.prepare_state(&mut self.gpu, state, copy_of);
    }

    /// Everything that the chunk needs from the host goes now, since a later write would end the compute pass.
    fn begin(&mut self, plan: &Plan) {
        let words = |numbers: &[usize]| numbers.iter().map(|&number| number as u32).collect::<Vec<_>>();
        let [tokens, positions, zeros] = &mut self.indices;
        self.gpu.write(tokens, &plan.tokens);
        self.gpu.write(positions, &words(&plan.positions));
        self.gpu.write(zeros, &vec![0; plan.tokens.len()]);
        self.gpu.write(&mut self.wanted, &words(&plan.wanted));
        for (angles, rows) in &mut self.angles {
            angles.set(&plan.positions, None);
            let turns: Vec<f32> = angles.cos.iter().zip(&angles.sin).flat_map(|(&cos, &sin)| [cos, sin]).collect();
            self.gpu.write_rows(&turns, turns.len() / plan.tokens.len(), rows);
        }
        self.memory.begin(&mut self.gpu, plan);
    }

    fn end(&mut self) -> Result<()> {
        Ok(self.gpu.submit()?)
    }

    fn look_up(&mut self, plan: &Plan, table: TensorId, _width: usize, index: Index, output: Buffer) {
        let (table, indices) = (self.weights.matrix(table), &self.indices[index as usize]);
        self.gpu.get_rows(table, indices, plan.tokens.len(), self.buffers.one(output));
    }

    fn project(&mut self, input: Buffer, outputs: &[(&Linear, Buffer)]) {
        for &(linear, output) in outputs {
            let [input, output] = self.buffers.several([input, output]);
            self.gpu.project(self.weights.projection(linear), input, None, output);
        }
    }

    fn normalize(&mut self, norm: &Norm, input: Buffer, output: Buffer) {
        let [weight, bias] = [norm.weight, norm.bias].map(|id| id.map(|id| self.weights.vector(id)));
        let norm = gpu::Norm { width: norm.width, epsilon: norm.epsilon, centered: norm.centered, weight, bias };
        if input == output {
            return self.gpu.normalize(norm, None, self.buffers.one(output));
        }
        let [input, output] = self.buffers.several([input, output]);
        self.gpu.normalize(norm, Some(input), output);
    }

    fn activate(&mut self, activation: Activation, gate: Buffer, up: Option<Buffer>) {
        match up {
            Some(up) => self.map_with(function(activation), gate, up),
            None => self.gpu.map(function(activation), self.buffers.one(gate), None),
        }
    }

    fn combine(&mut self, how: Combine, target: Buffer, other: Buffer) {
        let function = match how {
            Combine::Add => Function::Add,
            Combine::Multiply => Function::Multiply(1.0),
            Combine::SigmoidGate => Function::SigmoidGate,
        };
        self.map_with(function, target, other);
    }

    fn rescale(&mut self, how: Rescale, target: Buffer) {
        let target = self.buffers.one(target);
        match how {
            Rescale::By(factor) => self.gpu.map(Function::Multiply(factor), target, None),
            Rescale::ByTensor(tensor) => self.gpu.scale_by(self.weights.vector(tensor), target),
            Rescale::SoftCap(cap) => self.gpu.map(Function::SoftCap(cap), target, None),
        }
    }

    fn pick_columns(&mut self, input: Buffer, columns: Range<usize>, period: usize, output: Buffer) {
        let [input, output] = self.buffers.several([input, output]);
        self.gpu.pick_columns(input, columns, period, output);
    }

    fn copy_rows(&mut self, input: Buffer, rows: Range<usize>, output: Buffer) {
        let [input, output] = self.buffers.several([input, output]);
        self.gpu.copy_rows(input, rows, output);
    }

    fn keep_wanted(&mut self, plan: &Plan, target: Buffer) {
        if plan.wanted.len() < plan.tokens.len() {
            self.gpu.keep_rows(&self.wanted, plan.wanted.len(), self.buffers.one(target));
        }
    }

    fn rotate(&mut self, rope: usize, head_dim: usize, target: Buffer) {
        let (angles, rows) = &self.angles[rope];
        self.gpu.rope(rows, angles.pairing == Pairing::Adjacent, head_dim, self.buffers.one(target));
    }

    fn remember(&mut self, _: &Plan, _: &Attention, place: PagePlace, keys: Buffer, values: Buffer) {
        let ([keys, values], (table, pages)) = (self.buffers.several([keys, values]), self.memory.pages(place));
        self.gpu.hadamard(pages, keys);
        self.gpu.hadamard(pages, values);
        self.gpu.write_kv(table, keys, values, pages);
    }

    fn attend(&mut self, _: &Plan, attention: &Attention, place: PagePlace, queries: Buffer, output: Buffer) {
        let Attention { scale, causal, window, soft_cap, sinks, .. } = *attention;
        let sinks = sinks.map(|sinks| self.weights.vector(sinks));
        let ([queries, output], (table, pages)) = (self.buffers.several([queries, output]), self.memory.pages(place));
        let how = gpu::Attention { scale, causal, window, soft_cap, sinks };
        self.gpu.hadamard(pages, queries);
        self.gpu.attention(how, table, pages, queries, output);
        self.gpu.hadamard(pages, output);
    }

    fn convolve(&mut self, _: &Plan, conv: Conv, place: &StatePlace, silu: bool, input: Buffer, output: Buffer) {
        let ([input, output], (spans, slots)) =
            (self.buffers.several([input, output]), self.memory.states(&place.history));
        self.gpu.causal_conv(self.weights.vector(conv.weight), silu, spans, input, slots, output);
    }

    fn delta_net(&mut self, _: &Plan, net: &DeltaNet, place: &StatePlace, inputs: [Buffer; 3], output: Buffer) {
        let DeltaNet { key_heads, value_heads, key_dim, value_dim, .. } = *net;
        let (decay_rate, decay_bias) = (self.weights.vector(net.decay_rate), self.weights.vector(net.decay_bias));
        let net = gpu::DeltaNet { key_heads, value_heads, key_dim, value_dim, decay_rate, decay_bias };
        let [qkv, decay, beta, output] = self.buffers.several([inputs[0], inputs[1], inputs[2], output]);
        let (spans, slots) = self.memory.states(&place.matrices);
        self.gpu.delta_net(net, spans, [qkv, decay, beta], slots, output);
    }

    fn experts(&mut self, experts: &Experts, buffers: [Buffer; 3], observer: Option<&mut (dyn Observer + '_)>) {
        self.mixture.run(&mut self.gpu, &self.weights, experts, self.buffers.several(buffers));
        if let Some(observer) = observer {
            let input = self.buffers.one(buffers[1]);
            let _reported_at_the_end = self.mixture.show(&mut self.gpu, &self.weights, experts, input, observer);
        }
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: Buffer) {
        self.gpu.write_rows(values, width, self.buffers.one(buffer));
    }

    fn submit(&mut self) {
        let _reported_at_the_end = self.gpu.submit();
    }

    fn read(&mut self, buffer: Buffer) -> &[f32] {
        let _reported_at_the_end = self.gpu.read(self.buffers.one(buffer), &mut self.host);
        &self.host
    }
}

fn function(activation: Activation) -> Function {
    match activation {
        Activation::Silu => Function::Silu,
        Activation::GeluTanh => Function::GeluTanh,
        Activation::GeluErf => Function::GeluErf,
        Activation::ClampedSwiglu { alpha, limit } => Function::ClampedSwiglu { alpha, limit },
    }
}
