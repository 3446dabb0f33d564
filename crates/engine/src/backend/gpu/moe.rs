//! Routed experts, as products whose matrix the device chooses for each row.

use packwise_arch::blueprint::{Experts, Linear, Routing, Scoring};
use packwise_gpu::{self as gpu, Activations, Function, Fusion, Gpu, Router, Routes, Stack};
use packwise_graph::Moe;
use packwise_graph::cpu::ExpertObserver;

use super::steps::function;
use super::weights::GpuWeights;

/// Each has a row for every route: `used` rows for each token.
#[derive(Default)]
pub(super) struct MoeBuffers {
    routes: Routes,
    gate: Activations,
    /// The up projection, and later the down projection.
    projected: Activations,
    low_rank: Activations,
    lora_update: Activations,
}

impl MoeBuffers {
    pub fn run(
        &mut self,
        gpu: &mut Gpu,
        weights: &GpuWeights,
        moe: &Moe,
        token_ids: &gpu::Buffer,
        [x, logits, y]: [&mut Activations; 3],
    ) {
        let Self { routes, gate, projected, low_rank, lora_update } = self;
        let Moe { experts, lora: [gate_lora, up_lora, down_lora] } = moe;
        let Routing { scoring, renormalize, scale, bias, groups, by_token, .. } = experts.routing;
        let scoring = match scoring {
            Scoring::Softmax => gpu::Scoring::Logits,
            Scoring::Sigmoid => gpu::Scoring::Weights,
            Scoring::SqrtSoftplus => gpu::Scoring::SquaredWeights,
        };
        let by_token = by_token.map(|table| [weights.vector(table), token_ids]);
        let [scales, bias] = [experts.scales, bias].map(|id| id.map(|id| weights.vector(id)));
        let groups = groups.map(|groups| [groups.count, groups.used]);
        gpu.route(
            Router { used: experts.used, scoring, by_token, bias, groups, renormalize, scale, scales },
            logits,
            routes,
        );
        let stack = Stack::Experts(routes);
        let mut project = |gpu: &mut Gpu, linear, lora: &Option<[Linear; 2]>, x: &Activations, y: &mut Activations| {
            gpu.project_encoded(weights.projection(linear), x, stack, y);
            if let Some([a, b]) = lora {
                gpu.project_encoded(weights.projection(a), x, stack, low_rank);
                gpu.project_encoded(weights.projection(b), low_rank, stack, lora_update);
                gpu.map(Function::Add, y, Some(lora_update));
            }
        };
        let (activation, both) =
            (function(experts.activation), [&experts.gate, &experts.up].map(|linear| weights.projection(linear)));
        let is_plain = gate_lora.is_none() && up_lora.is_none() && both.iter().all(|(_, encoding)| encoding.is_plain());
        let both = both.map(|(projection, _)| projection);
        if experts.up.is(&experts.gate) {
            project(gpu, &experts.gate, gate_lora, x, gate);
            gpu.copy_rows(gate, 0..gate.count(), projected);
            gpu.map(activation, gate, Some(projected));
        } else if is_plain && gpu.can_fuse(&both, x, stack) {
            gpu.project_fused(&both, x, stack, Fusion { gate: Some(activation), ..Fusion::default() }, &mut [gate]);
        } else {
            project(gpu, &experts.gate, gate_lora, x, gate);
            project(gpu, &experts.up, up_lora, x, projected);
            gpu.map(activation, gate, Some(projected));
        }
        project(gpu, &experts.down, down_lora, gate, projected);
        gpu.combine_experts(routes, projected, y);
    }

    /// Shows each expert's inputs in the last run, whose input was `x`.
    pub fn observe(
        &self,
        gpu: &mut Gpu,
        experts: &Experts,
        x: &Activations,
        observer: ExpertObserver,
    ) -> gpu::Result<()> {
        let routes = gpu.read_routes(&self.routes)?;
        let (mut by_token, mut by_route) = (Vec::new(), Vec::new());
        gpu.read(x, &mut by_token)?;
        gpu.read(&self.gate, &mut by_route)?;
        let inputs = [
            (&experts.gate, &by_token, experts.used),
            (&experts.up, &by_token, experts.used),
            (&experts.down, &by_route, 1),
        ];
        // The parts of a fused tensor all see the same rows, which count once.
        for (linear, values, routes_per_row) in inputs.into_iter().filter(|(linear, ..)| linear.first_row == 0) {
            for expert in 0..experts.count {
                let routed = (0..routes.len()).filter(|&route| routes[route] as usize == expert);
                let rows = routed.flat_map(|route| &values[route / routes_per_row * linear.inputs..][..linear.inputs]);
                let rows: Vec<f32> = rows.copied().collect();
                if !rows.is_empty() {
                    observer(linear.weight, expert, &rows);
                }
            }
        }
        Ok(())
    }
}
