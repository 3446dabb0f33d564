//! The GPU back end. The device holds one copy of the weights, still packed.
//!
//! Steps only record dispatches. A batch is one compute pass, which is submitted at its end or at the first read. Only
//! a read waits for the device.

mod cache;
mod moe;
mod split;
mod weights;

use std::ops::Range;

use packwise_arch::blueprint::{Activation, Norm, Temperature};
use packwise_gpu::{self as gpu, Activations, Function, Gpu, Settings};
use packwise_graph::cpu::ExpertObserver;
use packwise_graph::{AttentionOp, BufferId, DeltaRule, Graph, Op, RowIndex, Step};
use packwise_kernels::{Cpu, Pairing};

use self::cache::GpuCache;
use self::moe::MoeBuffers;
use self::split::SplitBackend;
use self::weights::GpuWeights;
use super::rope::RopeTable;
use super::{Backend, CpuBackend, Program};
use crate::batch::Batch;
use crate::{Options, Result};

struct GpuBackend {
    gpu: Gpu,
    weights: GpuWeights,
    cache: GpuCache,
    buffers: Buffers,
    moe: MoeBuffers,
    /// Each RoPE's angles, on the host and on the device.
    ropes: Vec<(RopeTable, Activations)>,
    /// What the model scales its queries by, and the factor of each of the batch's tokens.
    temperature: Option<(Temperature, Activations)>,
    indices: BatchIndices,
    /// What was last read.
    host: Vec<f32>,
}

/// One index for each of the batch's tokens, or of its output rows.
#[derive(Default)]
struct BatchIndices {
    tokens: gpu::Buffer,
    positions: gpu::Buffer,
    token_types: gpu::Buffer,
    output_rows: gpu::Buffer,
}

struct Buffers(Vec<Activations>);

impl Buffers {
    fn disjoint<const N: usize>(&mut self, ids: [BufferId; N]) -> [&mut Activations; N] {
        self.0.get_disjoint_mut(ids.map(|id| id.0)).expect("an operation's buffers are distinct")
    }

    fn get(&mut self, id: BufferId) -> &mut Activations {
        &mut self.0[id.0]
    }
}

/// Puts the model on the best GPU, or as many of its last layers as fit.
pub(super) fn open(program: &Program, options: &Options) -> Result<Box<dyn Backend>> {
    // What the kernels cannot do is refused before any time goes into the upload.
    let lacks = |what: &str| Err(gpu::Error::UnsupportedOperation(what.to_owned()));
    program.steps().try_for_each(|step| match &step.op {
        Op::Moe(moe) => {
            gpu::Router::check(moe.experts.used, moe.experts.routing.groups.map_or(1, |groups| groups.count))
        }
        Op::DeltaRule(rule) => gpu::DeltaNet::check(rule.shape.key_dim, rule.shape.value_dim),
        Op::Repeat(_) => lacks("hyper-connections"),
        Op::PerHead(_) => lacks("latent attention"),
        Op::Scan(_) => lacks("Mamba-2"),
        Op::Join { .. } => lacks("a delta net whose projections are fused as ssm_in"),
        _ => Ok(()),
    })?;
    weights::check(program)?;
    GpuCache::new(program, 0)?;

    let mut gpu = Gpu::open(&Settings::from_env()?)?;
    let weights = GpuWeights::upload(&mut gpu, program)?;
    let (blueprint, first_layer) = (program.description.blueprint(), weights.first_layer);
    let backend = GpuBackend {
        gpu,
        weights,
        cache: GpuCache::new(program, first_layer.unwrap_or(0))?,
        buffers: Buffers((0..program.buffers()).map(|_| Activations::default()).collect()),
        moe: MoeBuffers::default(),
        ropes: blueprint.ropes.iter().map(|rope| (RopeTable::new(rope, program.context), Default::default())).collect(),
        temperature: blueprint
            .layers
            .iter()
            .find_map(|layer| Some((layer.attention()?.temperature?, Default::default()))),
        indices: BatchIndices::default(),
        host: Vec::new(),
    };
    let Some(first_layer) = first_layer else { return Ok(Box::new(backend)) };
    let cpu = CpuBackend::new(program, options)?;
    Ok(Box::new(SplitBackend::new(cpu, backend, first_layer, blueprint.layers.len())))
}

impl GpuBackend {
    fn map(&mut self, function: Function, x: BufferId) {
        self.gpu.map(function, self.buffers.get(x), None);
    }

    fn map_with(&mut self, function: Function, x: BufferId, other: BufferId) {
        let [x, other] = self.buffers.disjoint([x, other]);
        self.gpu.map(function, x, Some(other));
    }

    fn norm(&mut self, norm: &Norm, input: BufferId, output: BufferId) {
        let [weight, bias] = [norm.weight, norm.bias].map(|id| id.map(|id| self.weights.vector(id)));
        let norm = gpu::Norm { width: norm.width, epsilon: norm.epsilon, centered: norm.centered, weight, bias };
        if input == output {
            return self.gpu.normalize(norm, None, self.buffers.get(output));
        }
        let [input, output] = self.buffers.disjoint([input, output]);
        self.gpu.normalize(norm, Some(input), output);
    }

    fn attention(&mut self, op: &AttentionOp, window: Option<usize>, buffers: [BufferId; 2]) {
        let AttentionOp { cache, scale, causal, soft_cap, sinks, .. } = *op;
        let sinks = sinks.map(|sinks| self.weights.vector(sinks));
        let [queries, output] = self.buffers.disjoint(buffers);
        let (table, pages) = self.cache.kv(cache);
        self.gpu.attention(gpu::Attention { scale, causal, window, soft_cap, sinks }, table, pages, queries, output);
    }

    fn delta_rule(&mut self, rule: &DeltaRule, buffers: [BufferId; 4]) {
        let packwise_kernels::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled } = rule.shape;
        let (decay_rate, decay_bias) = (self.weights.vector(rule.decay_rate), self.weights.vector(rule.decay_bias));
        let net = gpu::DeltaNet { key_heads, value_heads, key_dim, value_dim, tiled, decay_rate, decay_bias };
        let [qkv, decay, beta, output] = self.buffers.disjoint(buffers);
        let (spans, slots) = self.cache.state(rule.state);
        self.gpu.delta_net(net, spans, [qkv, decay, beta], slots, output);
    }
}

impl Backend for GpuBackend {
    fn threads(&self) -> usize {
        1
    }

    fn device(&self) -> String {
        self.gpu.name().to_owned()
    }

    fn cpu(&mut self) -> Option<&mut Cpu> {
        None
    }

    fn is_async(&self) -> bool {
        true
    }

    fn prepare_page(&mut self, group: usize, page: usize, copy_of: Option<usize>) {
        self.cache.prepare_page(&mut self.gpu, group, page, copy_of);
    }

    fn prepare_state(&mut self, state: usize, copy_of: Option<usize>) {
        self.cache.prepare_state(&mut self.gpu, state, copy_of);
    }

    /// Everything that the batch needs from the host goes now, since a later write would end the compute pass.
    fn begin(&mut self, batch: &Batch) {
        let positions: Vec<u32> = batch.positions.iter().map(|position| position[0]).collect();
        let output_rows: Vec<u32> = batch.output_rows.iter().map(|&row| row as u32).collect();
        self.gpu.write(&mut self.indices.tokens, &batch.tokens);
        self.gpu.write(&mut self.indices.positions, &positions);
        self.gpu.write(&mut self.indices.token_types, &batch.token_types);
        self.gpu.write(&mut self.indices.output_rows, &output_rows);
        for (table, on_device) in &mut self.ropes {
            table.fill(&batch.positions, None);
            let angles: Vec<f32> = table.cos.iter().zip(&table.sin).flat_map(|(&cos, &sin)| [cos, sin]).collect();
            self.gpu.write_rows(&angles, angles.len() / batch.tokens.len(), on_device);
        }
        if let Some((temperature, on_device)) = &mut self.temperature {
            let factors: Vec<f32> = positions.iter().map(|&position| temperature.factor(position as usize)).collect();
            self.gpu.write_rows(&factors, 1, on_device);
        }
        self.cache.begin(&mut self.gpu, batch);
    }

    fn run(&mut self, graph: &Graph, step: &Step, batch: &Batch, observer: Option<ExpertObserver>) {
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
            (Op::Matmul(linears), &[x], outputs) => {
                for (linear, &y) in linears.iter().zip(outputs) {
                    let [x, y] = buffers.disjoint([x, y]);
                    gpu.project_encoded(weights.projection(linear), x, None, y);
                }
            }
            (Op::Columns { columns, period }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                gpu.pick_columns(x, columns.clone(), *period, y);
            }
            (Op::Norm(norm), &[x], &[y]) => self.norm(norm, x, y),
            (&Op::Activation(activation), &[x], _) => self.map(function(activation), x),
            (&Op::Glu(activation), &[x, up], _) => self.map_with(function(activation), x, up),
            (Op::RowGate, &[x, gate], _) => self.map_with(Function::SigmoidGate, x, gate),
            (Op::Add, &[x, y], _) => self.map_with(Function::Add, x, y),
            (Op::Mul, &[x, y], _) => self.map_with(Function::Multiply(1.0), x, y),
            (&Op::Scale(factor), &[x], _) => self.map(Function::Multiply(factor), x),
            (&Op::ScaleBy(tensor), &[x], _) => gpu.scale_by(weights.vector(tensor), buffers.get(x)),
            (Op::Temperature(_), &[x], _) => {
                let factors = self.temperature.as_ref().map(|(_, factors)| factors);
                gpu.map(Function::Multiply(1.0), buffers.get(x), factors);
            }
            (&Op::SoftCap(cap), &[x], _) => self.map(Function::SoftCap(cap), x),
            (&Op::Rope { rope, head_dim }, &[x], _) => {
                let (table, angles) = &self.ropes[rope];
                gpu.rope(angles, table.pairing == Pairing::Adjacent, head_dim, buffers.get(x));
            }
            (&Op::Hadamard { cache: id, .. }, &[x], _) => gpu.hadamard(cache.kv(id).1, buffers.get(x)),
            (&Op::WriteKv(id), &[keys, values], _) => {
                let (table, pages) = cache.kv(id);
                gpu.write_kv(table, &buffers.0[keys.0], &buffers.0[values.0], pages);
            }
            (Op::Attention(op), &[queries], &[y]) => {
                self.attention(op, graph.kv_caches[op.cache.0].window, [queries, y])
            }
            (&Op::Conv { conv, history, silu }, &[x], &[y]) => {
                let [x, y] = buffers.disjoint([x, y]);
                let (spans, slots) = cache.state(history);
                gpu.causal_conv(weights.vector(conv.weight), silu, spans, x, slots, y);
            }
            (Op::DeltaRule(rule), &[qkv, decay, beta], &[y]) => self.delta_rule(rule, [qkv, decay, beta, y]),
            (Op::Moe(moe), &[x, logits], &[y]) => {
                self.moe.run(gpu, weights, moe, buffers.disjoint([x, logits, y]));
                if let Some(observer) = observer {
                    let _reported_by_end = self.moe.observe(gpu, &moe.experts, buffers.get(x), observer);
                }
            }
            _ => unreachable!("the GPU cannot run {step:?}"),
        }
    }

    fn submit(&mut self) {
        let _reported_by_end = self.gpu.submit();
    }

    fn end(&mut self) -> Result<()> {
        Ok(self.gpu.submit()?)
    }

    fn copy_rows(&mut self, from: BufferId, rows: Range<usize>, to: BufferId) {
        let [from, to] = self.buffers.disjoint([from, to]);
        self.gpu.copy_rows(from, rows, to);
    }

    fn keep_output_rows(&mut self, batch: &Batch, buffer: BufferId) {
        if batch.output_rows.len() < batch.tokens.len() {
            self.gpu.keep_rows(&self.indices.output_rows, batch.output_rows.len(), self.buffers.get(buffer));
        }
    }

    fn write(&mut self, values: &[f32], width: usize, buffer: BufferId) {
        self.gpu.write_rows(values, width, self.buffers.get(buffer));
    }

    fn read(&mut self, buffer: BufferId) -> &[f32] {
        let _reported_by_end = self.gpu.read(self.buffers.get(buffer), &mut self.host);
        &self.host
    }

    fn width(&mut self, buffer: BufferId) -> usize {
        self.buffers.get(buffer).width()
    }
}

fn function(activation: Activation) -> Function {
    match activation {
        Activation::Silu => Function::Silu,
        Activation::Sigmoid => Function::Sigmoid,
        Activation::GeluTanh => Function::GeluTanh,
        Activation::GeluErf => Function::GeluErf,
        Activation::Relu => Function::Relu,
        Activation::Softplus => Function::Softplus,
        Activation::ClampedSwiglu { alpha, limit } => Function::ClampedSwiglu { alpha, limit },
        Activation::LimitedSwiglu { .. } => unreachable!("its only family is refused for its hyper-connections"),
    }
}
