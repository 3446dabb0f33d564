//! Mixture of experts (MoE): tokens are sorted by expert, so that each expert's weights are read once.

use packwise_simd::Output;

use crate::matmul::Product;
use crate::{Activation, Cpu, Matrix};

/// One projection of every expert.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    /// An equal number of rows for each expert, one expert below the other.
    pub matrix: Matrix<'a>,
    /// Where this projection starts among an expert's rows: not 0 if it is fused with another, as in `gate_up`.
    pub first_row: usize,
    /// One value for each row of `matrix`.
    pub bias: Option<&'a [f32]>,
}

/// `count` gated feed-forward networks. If `gate` and `up` are the same projection, it is computed once.
#[derive(Clone, Copy)]
pub struct Experts<'a> {
    pub count: usize,
    pub gate: Projection<'a>,
    pub up: Projection<'a>,
    pub down: Projection<'a>,
    pub activation: Activation,
}

/// What experts need whose stored values are not their weights as they are.
#[doc(hidden)]
#[derive(Default)]
pub struct ExpertAdjustments<'a> {
    /// For the gate, up and down projections: a factor for each expert's products, applied before the bias.
    pub scales: [Option<&'a [f32]>; 3],
    /// Changes each row of the down projection's input.
    pub before_down: Option<&'a RowFunction<'a>>,
}

type RowFunction<'a> = dyn Fn(&mut [f32]) + Sync + 'a;

/// A projection, its scales and its output.
type Part<'a> = (Projection<'a>, Option<&'a [f32]>, &'a mut [f32]);

/// One of the experts that a token goes to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub expert: usize,
    pub weight: f32,
}

impl Projection<'_> {
    fn is(&self, other: &Self) -> bool {
        let place = |it: &Self| (it.matrix.0.data.as_ptr_range(), it.matrix.0.kind, it.first_row);
        place(self) == place(other) && self.bias == other.bias
    }
}

impl Cpu {
    /// Sets each row of `out` to the weighted sum, in the order given, of its token's experts' outputs. `routes` has
    /// the same number of entries for every row of `x`.
    pub fn experts(&mut self, experts: &Experts, x: &[f32], routes: &[Route], out: &mut [f32]) {
        self.adjusted_experts(experts, &ExpertAdjustments::default(), x, routes, out);
    }

    #[doc(hidden)]
    pub fn adjusted_experts(
        &mut self,
        experts: &Experts,
        adjustments: &ExpertAdjustments,
        x: &[f32],
        routes: &[Route],
        out: &mut [f32],
    ) {
        let (hidden, inner) = (experts.gate.matrix.columns(), experts.down.matrix.columns());
        assert!(x.len().is_multiple_of(hidden) && out.len() == x.len(), "the input or output has the wrong size");
        for (part, rows) in [(experts.gate, inner), (experts.up, inner), (experts.down, hidden)] {
            assert!(
                part.matrix.rows().is_multiple_of(experts.count)
                    && part.first_row + rows <= part.matrix.rows() / experts.count
            );
            assert!(part.bias.is_none_or(|bias| bias.len() == part.matrix.rows()), "the bias has the wrong size");
        }
        assert!(routes.iter().all(|route| route.expert < experts.count), "a route names no expert");
        let Some(top_k) = routes.len().checked_div(x.len() / hidden) else { return };
        assert!(top_k > 0 && routes.len() == x.len() / hidden * top_k, "tokens differ in their number of routes");

        let mut order: Vec<usize> = (0..routes.len()).collect();
        order.sort_by_key(|&index| routes[index].expert);
        let sorted: Vec<usize> = order.iter().map(|&index| routes[index].expert).collect();
        let mut sorted_index = vec![0; routes.len()];
        for (at, &index) in order.iter().enumerate() {
            sorted_index[index] = at;
        }

        let mut scratch = std::mem::take(&mut self.scratch);
        let [rows, gate, up] = &mut scratch;
        let (rows, gate, up) =
            (rows.resize(routes.len() * hidden), gate.resize(routes.len() * inner), up.resize(routes.len() * inner));
        self.pool.for_rows(rows, hidden, |at, row| row.copy_from_slice(&x[order[at] / top_k * hidden..][..hidden]));
        let [gate_scales, up_scales, down_scales] = adjustments.scales;
        if experts.gate.is(&experts.up) && gate_scales == up_scales {
            self.project(experts.count, &sorted, rows, &mut [(experts.up, up_scales, up)]);
            gate.copy_from_slice(up);
        } else {
            let mut parts = [(experts.gate, gate_scales, &mut *gate), (experts.up, up_scales, &mut *up)];
            self.project(experts.count, &sorted, rows, &mut parts);
        }
        self.gate(experts.activation, gate, up);
        if let Some(change) = adjustments.before_down {
            self.pool.for_rows(gate, inner, |_, row| change(row));
        }
        self.project(experts.count, &sorted, gate, &mut [(experts.down, down_scales, rows)]);
        self.pool.for_rows(out, hidden, |token, out| {
            out.fill(0.0);
            for index in token * top_k..(token + 1) * top_k {
                for (out, value) in out.iter_mut().zip(&rows[sorted_index[index] * hidden..]) {
                    *out += routes[index].weight * value;
                }
            }
        });
        self.scratch = scratch;
    }

    /// Applies to each row of `x` the expert that `sorted` names for it.
    fn project(&mut self, count: usize, sorted: &[usize], x: &[f32], parts: &mut [Part]) {
        let start_of = |part: &Projection, expert: usize| expert * (part.matrix.rows() / count) + part.first_row;
        let mut products = Vec::new();
        for (part, _, out) in parts.iter_mut() {
            let (rows, mut start, mut rest) = (out.len() / sorted.len(), 0, &mut **out);
            for run in sorted.chunk_by(|a, b| a == b) {
                let (out, after) = rest.split_at_mut(run.len() * rows);
                let matrix = part.matrix.slice(start_of(part, run[0])..start_of(part, run[0]) + rows);
                products.push(Product { weights: matrix.0, tokens: start..start + run.len(), out: Output::new(out) });
                (start, rest) = (start + run.len(), after);
            }
        }
        self.multiply(x, x.len() / sorted.len(), &products);
        for (part, scales, out) in parts {
            if let Some(scales) = *scales {
                self.pool.for_rows(out, out.len() / sorted.len(), |at, row| {
                    row.iter_mut().for_each(|value| *value *= scales[sorted[at]]);
                });
            }
            let Some(bias) = part.bias else { continue };
            self.pool.for_rows(out, out.len() / sorted.len(), |at, row| {
                row.iter_mut().zip(&bias[start_of(part, sorted[at])..]).for_each(|(value, bias)| *value += bias);
            });
        }
    }
}
