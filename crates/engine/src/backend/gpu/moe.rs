//! Routed experts, as products whose matrix the device chooses for each row.

use packwise_arch::blueprint::{Experts, Linear, Routing, Scoring};
use packwise_gpu::{self as gpu, Activations, Function, Gpu, Router, Routes};
use packwise_graph::Moe;
use packwise_graph::cpu::ExpertObserver;

use super::function;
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
    pub fn run(&mut self, gpu: &mut Gpu, weights: &GpuWeights, moe: &Moe, [x, logits, y]: [&mut Activations; 3]) {
        let Self { routes, gate, projected, low_rank, lora_update } = self;
        let Moe { experts, lora: [gate_lora, up_lora, down_lora] } = moe;
        let Routing { scoring, renormalize, scale, bias, groups, .. } = experts.routing;
        let sigmoid = scoring == Scoring::Sigmoid;
        let [scales, bias] = [experts.scales, bias].map(|id| id.map(|id| weights.vector(id)));
        let groups = groups.map(|groups| [groups.count, groups.used]);
        gpu.route(Router { used: experts.used, sigmoid, bias, groups, renormalize, scale, scales }, logits, routes);
        let mut project = |gpu: &mut Gpu, linear, lora: &Option<[Linear; 2]>, x: &Activations, y: &mut Activations| {
            gpu.project_encoded(weights.projection(linear), x, Some(routes), y);
            if let Some([a, b]) = lora {
                gpu.project_encoded(weights.projection(a), x, Some(routes), low_rank);
                gpu.project_encoded(weights.projection(b), low_rank, Some(routes), lora_update);
                gpu.map(Function::Add, y, Some(lora_update));
            }
        };
        project(gpu, &experts.gate, gate_lora, x, gate);
        if experts.up.is(&experts.gate) {
            gpu.copy_rows(gate, 0..gate.count(), projected);
        } else {
            project(gpu, &experts.up, up_lora, x, projected);
        }
        gpu.map(function(experts.activation), gate, Some(projected));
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
