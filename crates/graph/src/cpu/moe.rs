//! Routes tokens to experts, and runs the experts.

use std::borrow::Cow;

use packwise_arch::blueprint::Linear;
use packwise_kernels::{self as kernels, Cpu, Projection, Route};

use super::routing::{Choice, route};
use super::{Activations, Executor, ExpertObserver, Weights, Workspace, kernel_activation, paged};
use crate::{BufferId, Moe};

impl Executor<'_> {
    pub(super) fn moe(&mut self, moe: &Moe, buffers: [BufferId; 3], observer: Option<ExpertObserver>) {
        let (experts, weights) = (&moe.experts, self.weights);
        let Workspace { buffers: all_buffers, routes, transformed, .. } = self.workspace;
        let [x, logits, y] = all_buffers.disjoint(buffers);
        let y = y.reshape(x.rows(), x.width());

        let [scales, bias] = [experts.scales, experts.routing.bias].map(|id| id.map(|id| weights.vector(id)));
        let table = experts.routing.by_token.map(|table| (weights.vector(table), paged(self.sequences).tokens()));
        routes.resize(x.rows() * experts.used, Route::default());
        self.cpu.pool().for_chunks(routes, experts.used, |token, chosen| {
            let choice = match &table {
                Some((table, ids)) => Choice::Listed(&table[ids[token] as usize * experts.used..]),
                None => Choice::Best(bias.as_deref()),
            };
            route(&experts.routing, choice, logits.row(token), chosen);
            if let Some(scales) = &scales {
                chosen.iter_mut().for_each(|route| route.weight *= scales[route.expert]);
            }
        });

        let linears = moe.projections();
        let encodings = linears.map(|linear| weights.encoding(linear.weight));
        let [gate_form, up_form, down_form] = encodings.map(|encoding| encoding.input);
        if observer.is_some() || moe.lora.iter().any(Option::is_some) || gate_form != up_form {
            return ExpertLoop { cpu: self.cpu, weights, moe, observer }.run(x, routes, y);
        }
        let biases = linears.map(|linear| linear.bias.map(|bias| weights.vector(bias)));
        let [gate, up, down] = std::array::from_fn(|index| Projection {
            matrix: weights.matrix(linears[index].weight, linears[index].inputs),
            first_row: weights.first_expert_row(linears[index]),
            bias: biases[index].as_deref(),
        });
        let activation = kernel_activation(experts.activation);
        let mut x = &*x;
        if !gate_form.is_identity() {
            gate_form.apply(self.cpu, x, x.width(), transformed.reshape(x.rows(), x.width()));
            x = transformed;
        }
        let before_down = down_form.hadamard.map(|hadamard| move |row: &mut [f32]| hadamard.apply(row));
        let adjustments = kernels::ExpertAdjustments {
            scales: encodings.map(|encoding| encoding.scale),
            before_down: before_down.as_ref().map(|function| function as _),
        };
        let experts = kernels::Experts { count: experts.count, gate, up, down, activation };
        self.cpu.adjusted_experts(&experts, &adjustments, x, routes, y);
    }
}

/// Runs one expert at a time, so that it can show each expert's inputs and apply its LoRA. Without LoRA the result is
/// the kernel's, to the bit.
struct ExpertLoop<'a, 'o> {
    cpu: &'a mut Cpu,
    weights: &'a dyn Weights,
    moe: &'a Moe,
    observer: Option<ExpertObserver<'o>>,
}

impl ExpertLoop<'_, '_> {
    fn run(mut self, x: &Activations, routes: &[Route], y: &mut [f32]) {
        let (Moe { experts, lora: [gate_lora, up_lora, down_lora] }, hidden) = (self.moe, x.width());
        let mut results = vec![0.0; routes.len() * hidden];
        for expert in 0..experts.count {
            let routed: Vec<usize> = (0..routes.len()).filter(|&index| routes[index].expert == expert).collect();
            if routed.is_empty() {
                continue;
            }
            let rows: Vec<f32> = routed.iter().flat_map(|index| x.row(index / experts.used)).copied().collect();
            let mut gate = self.project(&experts.gate, gate_lora, expert, &rows);
            let up = if experts.up.is(&experts.gate) {
                gate.clone()
            } else {
                self.project(&experts.up, up_lora, expert, &rows)
            };
            self.cpu.gate(kernel_activation(experts.activation), &mut gate, &up);
            let down = self.project(&experts.down, down_lora, expert, &gate);
            for (index, row) in routed.iter().zip(down.chunks_exact(hidden)) {
                results[index * hidden..][..hidden].copy_from_slice(row);
            }
        }
        y.fill(0.0);
        for (index, (route, result)) in routes.iter().zip(results.chunks_exact(hidden)).enumerate() {
            let sums = &mut y[index / experts.used * hidden..][..hidden];
            sums.iter_mut().zip(result).for_each(|(sum, value)| *sum += route.weight * value);
        }
    }

    fn project(&mut self, linear: &Linear, lora: &Option<[Linear; 2]>, expert: usize, rows: &[f32]) -> Vec<f32> {
        // The parts of a fused tensor all see the same rows, which count once.
        if let Some(observer) = self.observer.as_mut().filter(|_| linear.first_row == 0) {
            observer(linear.weight, expert, rows);
        }
        let mut output = self.multiply(linear, expert, rows);
        if let Some([a, b]) = lora {
            let low_rank = self.multiply(a, expert, rows);
            let update = self.multiply(b, expert, &low_rank);
            self.cpu.add(&mut output, &update);
        }
        output
    }

    fn multiply(&mut self, linear: &Linear, expert: usize, rows: &[f32]) -> Vec<f32> {
        let stack = self.weights.matrix(linear.weight, linear.inputs);
        let first_row = expert * (stack.rows() / self.moe.experts.count) + self.weights.first_expert_row(linear);
        let its_rows = first_row..first_row + linear.outputs;
        let mut output = vec![0.0; rows.len() / linear.inputs * linear.outputs];
        let (encoding, mut input) = (self.weights.encoding(linear.weight), Cow::from(rows));
        if !encoding.input.is_identity() {
            encoding.input.apply(self.cpu, rows, linear.inputs, input.to_mut());
        }
        self.cpu.matmul(&input, &mut [(stack.slice(its_rows.clone()), &mut output)]);
        if let Some(scale) = encoding.scale {
            output.iter_mut().for_each(|value| *value *= scale[expert]);
        }
        if let Some(bias) = linear.bias {
            self.cpu.add(&mut output, &self.weights.vector(bias)[its_rows]);
        }
        output
    }
}
