//! A mixture of experts: tokens are sorted by expert, so that each expert's weights are read once.

use crate::matmul::Product;
use crate::pool::Output;
use crate::{Activation, Cpu, Matrix, grown};

/// One projection of every expert.
#[derive(Clone, Copy)]
pub struct Projection<'a> {
    /// The experts' matrices, one below the other.
    pub matrix: Matrix<'a>,
    /// One value for each row of `matrix`.
    pub bias: Option<&'a [f32]>,
}

/// `count` gated feed-forward networks.
#[derive(Clone, Copy)]
pub struct Experts<'a> {
    pub count: usize,
    pub gate: Projection<'a>,
    pub up: Projection<'a>,
    pub down: Projection<'a>,
    pub activation: Activation,
}

/// One of the experts that a token goes to.
#[derive(Clone, Copy, Debug, Default)]
pub struct Route {
    pub expert: usize,
    pub weight: f32,
}

impl Cpu {
    /// Sets each row of `out` to the weighted sum, in the order given, of its token's experts' outputs. `routes` has
    /// the same number of entries for every row of `x`.
    pub fn experts(&mut self, experts: &Experts, x: &[f32], routes: &[Route], out: &mut [f32]) {
        let (hidden, inner) = (experts.gate.matrix.columns, experts.down.matrix.columns);
        assert!(x.len().is_multiple_of(hidden) && out.len() == x.len(), "the input or output has the wrong size");
        assert!([experts.gate, experts.up].iter().all(|part| part.matrix.rows == experts.count * inner));
        assert_eq!(experts.down.matrix.rows, experts.count * hidden);
        assert!(routes.iter().all(|route| route.expert < experts.count), "a route names no expert");
        let Some(used) = routes.len().checked_div(x.len() / hidden) else { return };
        assert!(used > 0 && routes.len() == x.len() / hidden * used, "tokens differ in their number of routes");

        let mut order: Vec<usize> = (0..routes.len()).collect();
        order.sort_by_key(|&index| routes[index].expert);
        let sorted: Vec<usize> = order.iter().map(|&index| routes[index].expert).collect();
        let mut place = vec![0; routes.len()];
        for (at, &index) in order.iter().enumerate() {
            place[index] = at;
        }

        let mut scratch = std::mem::take(&mut self.scratch);
        let [rows, gate, up] = &mut scratch;
        let (rows, gate, up) =
            (grown(rows, routes.len() * hidden), grown(gate, routes.len() * inner), grown(up, routes.len() * inner));
        self.for_rows(rows, hidden, |at, row| row.copy_from_slice(&x[order[at] / used * hidden..][..hidden]));
        self.project(experts.count, &sorted, rows, &mut [(experts.gate, gate), (experts.up, up)]);
        self.gate(experts.activation, gate, up);
        self.project(experts.count, &sorted, gate, &mut [(experts.down, rows)]);
        self.for_rows(out, hidden, |token, out| {
            out.fill(0.0);
            for index in token * used..(token + 1) * used {
                for (out, value) in out.iter_mut().zip(&rows[place[index] * hidden..]) {
                    *out += routes[index].weight * value;
                }
            }
        });
        self.scratch = scratch;
    }

    /// Applies to each row of `x` the expert that `sorted` names for it.
    fn project(&mut self, count: usize, sorted: &[usize], x: &[f32], parts: &mut [(Projection, &mut [f32])]) {
        let mut products = Vec::new();
        for (Projection { matrix, .. }, out) in parts.iter_mut() {
            let (rows, mut start, mut rest) = (matrix.rows / count, 0, &mut **out);
            for run in sorted.chunk_by(|a, b| a == b) {
                let (out, after) = rest.split_at_mut(run.len() * rows);
                let matrix = matrix.slice(run[0] * rows..(run[0] + 1) * rows);
                products.push(Product { matrix, tokens: start..start + run.len(), out: Output::new(out) });
                (start, rest) = (start + run.len(), after);
            }
        }
        self.multiply(x, x.len() / sorted.len(), &products);
        for (Projection { matrix, bias }, out) in parts {
            let Some(bias) = bias else { continue };
            assert_eq!(bias.len(), matrix.rows, "the bias has the wrong size");
            self.for_rows(out, matrix.rows / count, |at, row| {
                let bias = &bias[sorted[at] * row.len()..];
                row.iter_mut().zip(bias).for_each(|(value, bias)| *value += bias);
            });
        }
    }
}
