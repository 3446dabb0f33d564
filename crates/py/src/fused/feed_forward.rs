//! Gated feed-forward modules, alone or as a routed mixture.

use packwise_kernels::{Cpu, Route};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::experts::{Activation, Experts};
use crate::linear::Linear;

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Mlp {
    gate: Linear,
    up: Linear,
    down: Linear,
    activation: Activation,
}

impl Mlp {
    pub fn check(&self, width: usize) -> PyResult<()> {
        let inner = self.gate.outputs(width)?;
        self.up.check(width, inner)?;
        self.down.check(inner, width)
    }

    pub fn apply(&self, cpu: &mut Cpu, x: &[f32]) -> PyResult<Buffer> {
        let [mut gate, up] = Linear::apply_all(cpu, x, [&self.gate, &self.up])?;
        cpu.gate(self.activation.0, &mut gate, &up);
        self.down.apply(cpu, &gate)
    }
}

#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Mixture {
    router: Linear,
    used: usize,
    /// Whether the chosen experts' weights are scaled to sum to one.
    renormalize: bool,
    experts: Experts,
    /// An expert for every token, scaled by the sigmoid of a gate with one output.
    shared: Option<(Linear, Mlp)>,
}

impl Mixture {
    pub fn check(&self, width: usize) -> PyResult<()> {
        let count = self.experts.count(width)?;
        ensure!((1..=count).contains(&self.used), "a token cannot use {} of {count} experts", self.used);
        self.router.check(width, count)?;
        self.shared.iter().try_for_each(|(gate, mlp)| gate.check(width, 1).and(mlp.check(width)))
    }

    pub fn apply(&self, cpu: &mut Cpu, x: &[f32], width: usize) -> PyResult<Buffer> {
        let (tokens, scores) = (x.len() / width, self.router.apply(cpu, x)?);
        let mut routes = vec![Route::default(); tokens * self.used];
        let count = scores.len() / tokens;
        cpu.pool().for_chunks(&mut routes, self.used, |token, routes| {
            self.route(&scores[token * count..][..count], routes);
        });
        let mut out = Buffer::new(x.len());
        self.experts.apply(cpu, x, &routes, &mut out)?;
        if let Some((gate, mlp)) = &self.shared {
            let (mut gate, shared) = (gate.apply(cpu, x)?, mlp.apply(cpu, x)?);
            cpu.activate(packwise_kernels::Activation::Sigmoid, &mut gate);
            cpu.pool().for_rows(&mut out, width, |token, row| {
                row.iter_mut().zip(&shared[token * width..]).for_each(|(sum, value)| *sum += gate[token] * value);
            });
        }
        Ok(out)
    }

    /// The experts with the highest scores, best first, weighted by a softmax.
    fn route(&self, scores: &[f32], routes: &mut [Route]) {
        let by_score = |a: &usize, b: &usize| scores[*b].total_cmp(&scores[*a]).then(a.cmp(b));
        let mut experts: Vec<usize> = (0..scores.len()).collect();
        experts.select_nth_unstable_by(self.used - 1, by_score);
        experts[..self.used].sort_unstable_by(by_score);
        let weigh = |expert: usize| (scores[expert] - scores[experts[0]]).exp();
        let counted = if self.renormalize { self.used } else { scores.len() };
        let total: f32 = experts[..counted].iter().map(|&expert| weigh(expert)).sum();
        for (route, &expert) in routes.iter_mut().zip(&experts) {
            *route = Route { expert, weight: weigh(expert) / total };
        }
    }
}
