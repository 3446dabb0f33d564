//! Routing tokens to experts.

use packwise_arch::Description;
use packwise_arch::blueprint::{Experts, Linear};
use packwise_kernels::{self as kernels, Cpu, Projection, Route};

use super::buffers::Rows;
use super::kernel_activation;
use super::weights::Weights;
use crate::Observer;

/// Fills `chosen` with the best experts for one token's scores, best first. Of equal scores the earlier wins.
pub(super) fn route(experts: &Experts, scales: Option<&[f32]>, scores: &[f32], chosen: &mut [Route]) {
    let last = chosen.len() - 1;
    for (expert, &score) in scores.iter().enumerate() {
        if expert > last && chosen[last].weight >= score {
            continue;
        }
        let kept = expert.min(last);
        let place = chosen[..kept].partition_point(|route| route.weight >= score);
        chosen.copy_within(place..kept, place + 1);
        chosen[place] = Route { expert, weight: score };
    }
    let best = chosen[0].weight;
    let total: f32 = match experts.renormalize {
        true => chosen.iter().map(|route| libm::expf(route.weight - best)).sum(),
        false => scores.iter().map(|score| libm::expf(score - best)).sum(),
    };
    for route in chosen {
        route.weight = libm::expf(route.weight - best) / total * scales.map_or(1.0, |scales| scales[route.expert]);
    }
}

pub(super) struct Mixture<'a> {
    pub cpu: &'a mut Cpu,
    pub weights: &'a Weights,
    pub description: &'a Description,
    pub experts: &'a Experts,
    pub routes: &'a [Route],
}

impl Mixture<'_> {
    pub fn run(self, input: &Rows, output: &mut [f32], observer: Option<&mut (dyn Observer + '_)>) {
        let Experts { count, gate, up, down, activation, .. } = self.experts;
        if observer.is_some() || [gate, up, down].iter().any(|linear| self.description.lora_of(linear).is_some()) {
            return self.run_one_by_one(input, output, observer);
        }
        let [gate, up, down] = [gate, up, down].map(|linear| Projection {
            matrix: self.weights.matrix(linear.weight, linear.inputs),
            first_row: linear.first_row,
            bias: linear.bias.map(|bias| self.weights.vector(bias)),
        });
        let experts = kernels::Experts { count: *count, gate, up, down, activation: kernel_activation(*activation) };
        self.cpu.experts(&experts, input, self.routes, output);
    }

    /// Gives the same result as the kernel, and on the way shows each expert's inputs and applies its adapter.
    fn run_one_by_one(mut self, input: &Rows, output: &mut [f32], mut observer: Option<&mut (dyn Observer + '_)>) {
        let (experts, routes, hidden) = (self.experts, self.routes, input.width);
        let mut results = vec![0.0; routes.len() * hidden];
        for expert in 0..experts.count {
            let taken: Vec<usize> = (0..routes.len()).filter(|&index| routes[index].expert == expert).collect();
            if taken.is_empty() {
                continue;
            }
            let rows: Vec<f32> = taken.iter().flat_map(|index| input.row(index / experts.used)).copied().collect();
            let mut gate = self.project(&experts.gate, expert, &rows, observer.as_deref_mut());
            let up = self.project(&experts.up, expert, &rows, observer.as_deref_mut());
            self.cpu.gate(kernel_activation(experts.activation), &mut gate, &up);
            let down = self.project(&experts.down, expert, &gate, observer.as_deref_mut());
            for (index, row) in taken.iter().zip(down.chunks_exact(hidden)) {
                results[index * hidden..][..hidden].copy_from_slice(row);
            }
        }
        output.fill(0.0);
        for (index, (route, result)) in routes.iter().zip(results.chunks_exact(hidden)).enumerate() {
            let sums = &mut output[index / experts.used * hidden..][..hidden];
            sums.iter_mut().zip(result).for_each(|(sum, value)| *sum += route.weight * value);
        }
    }

    fn project(
        &mut self,
        linear: &Linear,
        expert: usize,
        rows: &[f32],
        observer: Option<&mut (dyn Observer + '_)>,
    ) -> Vec<f32> {
        if let Some(observer) = observer.filter(|_| linear.first_row == 0) {
            observer.matmul_input(self.weights.name(linear.weight), Some(expert), rows);
        }
        let mut output = self.multiply(linear, expert, rows);
        if let Some([a, b]) = self.description.lora_of(linear) {
            let narrow = self.multiply(&a, expert, rows);
            let update = self.multiply(&b, expert, &narrow);
            self.cpu.add(&mut output, &update);
        }
        output
    }

    fn multiply(&mut self, linear: &Linear, expert: usize, rows: &[f32]) -> Vec<f32> {
        let (matrix, bias) = self.weights.linear(linear, expert, self.experts.count);
        let mut output = vec![0.0; rows.len() / linear.inputs * linear.outputs];
        self.cpu.matmul(rows, &mut [(matrix, &mut output)]);
        if let Some(bias) = bias {
            self.cpu.add(&mut output, bias);
        }
        output
    }
}
