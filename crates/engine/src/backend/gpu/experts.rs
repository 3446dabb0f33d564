//! A mixture of experts, as products whose matrix the device chooses for each row.

use packwise_arch::Description;
use packwise_arch::blueprint::{Experts, Linear};
use packwise_gpu::{self as gpu, Activations, Function, Gpu, Router, Routes};

use super::function;
use super::weights::Weights;
use crate::Observer;

/// The working memory, with a row for each route.
pub(super) struct Mixture {
    /// For the adapter's updates of experts, which are applied between their products.
    description: Description,
    routes: Routes,
    gate: Activations,
    up: Activations,
    narrow: Activations,
    update: Activations,
}

impl Mixture {
    pub fn new(description: &Description) -> Self {
        let [gate, up, narrow, update] = Default::default();
        Self { description: description.clone(), routes: Routes::default(), gate, up, narrow, update }
    }

    pub fn run(&mut self, gpu: &mut Gpu, weights: &Weights, experts: &Experts, buffers: [&mut Activations; 3]) {
        let (Self { description, routes, gate, up, narrow, update }, [scores, input, output]) = (self, buffers);
        let scales = experts.scales.map(|scales| weights.vector(scales));
        gpu.route(Router { used: experts.used, renormalize: experts.renormalize, scales }, scores, routes);
        let mut project = |gpu: &mut Gpu, linear: &Linear, input: &Activations, output: &mut Activations| {
            gpu.project(weights.projection(linear), input, Some(routes), output);
            if let Some([a, b]) = description.lora_of(linear) {
                gpu.project(weights.projection(&a), input, Some(routes), narrow);
                gpu.project(weights.projection(&b), narrow, Some(routes), update);
                gpu.map(Function::Add, output, Some(update));
            }
        };
        project(gpu, &experts.gate, input, gate);
        project(gpu, &experts.up, input, up);
        gpu.map(function(experts.activation), gate, Some(up));
        let results = up;
        project(gpu, &experts.down, gate, results);
        gpu.combine_experts(routes, results, output);
    }

    /// Shows each expert's inputs in the last run.
    pub fn show(
        &self,
        gpu: &mut Gpu,
        weights: &Weights,
        experts: &Experts,
        input: &Activations,
        observer: &mut dyn Observer,
    ) -> gpu::Result<()> {
        let (routes, mut by_token, mut by_route) = (gpu.read_routes(&self.routes)?, Vec::new(), Vec::new());
        gpu.read(input, &mut by_token)?;
        gpu.read(&self.gate, &mut by_route)?;
        let mut show = |linear: &Linear, values: &[f32], share: usize| {
            for expert in (0..experts.count).filter(|_| linear.first_row == 0) {
                let taken = (0..routes.len()).filter(|&route| routes[route] as usize == expert);
                let rows = taken.flat_map(|route| &values[route / share * linear.inputs..][..linear.inputs]);
                let rows: Vec<f32> = rows.copied().collect();
                if !rows.is_empty() {
                    observer.matmul_input(weights.name(linear.weight), Some(expert), &rows);
                }
            }
        };
        show(&experts.gate, &by_token, experts.used);
        show(&experts.up, &by_token, experts.used);
        show(&experts.down, &by_route, 1);
        Ok(())
    }
}
