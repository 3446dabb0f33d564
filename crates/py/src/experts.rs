//! Stacks of packed experts, for the `experts` operator.

use packwise_arch::blueprint::Activation;
use packwise_graph::cpu::{CHUNK_ROWS, kernel_activation};
use packwise_kernels::{Cpu, Projection, Route};
use pyo3::prelude::*;

use crate::packed::Packed;
use crate::refusal;
use crate::tensor::Tensor;

/// From Python, a name and the function's constants.
#[derive(Clone, Copy)]
pub struct NamedActivation(pub Activation);

impl FromPyObject<'_, '_> for NamedActivation {
    type Error = PyErr;

    fn extract(pair: Borrowed<PyAny>) -> PyResult<Self> {
        let (name, numbers): (String, Vec<f32>) = pair.extract()?;
        Ok(Self(match (&name[..], &numbers[..]) {
            ("silu", []) => Activation::Silu,
            ("relu", []) => Activation::Relu,
            ("gelu_tanh", []) => Activation::GeluTanh,
            ("clamped_silu", &[alpha, limit]) => Activation::ClampedSwiglu { alpha, limit },
            ("limited_silu", &[limit]) => Activation::LimitedSwiglu { limit },
            _ => return Err(refusal(format!("there is no activation {name:?} with {} numbers", numbers.len()))),
        }))
    }
}

/// The gate, up and down projections of every expert. The first two may be one stack, with each gate's rows first.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Experts {
    weights: [Packed; 3],
    biases: [Option<Tensor>; 3],
    activation: NamedActivation,
}

impl Experts {
    /// Requires the experts to take and give `hidden` values, and returns their number.
    pub fn count(&self, hidden: usize) -> PyResult<usize> {
        let (count, inner) = (self.weights[2].shape()[0], self.weights[2].matrix()?.columns());
        let first = (self.up_row()? + inner, hidden);
        let sizes = [first, first, (hidden, inner)];
        for ((weight, bias), (rows, columns)) in self.weights.iter().zip(&self.biases).zip(sizes) {
            let matrix = weight.matrix()?;
            ensure!(
                count > 0 && matrix.rows() == count * rows && matrix.columns() == columns,
                "the blocks {:?} are not {count} experts of {rows} rows and {columns} columns",
                weight.shape()
            );
            ensure!(bias.iter().all(|bias| bias.len() == count * rows), "an expert's bias has the wrong size");
        }
        Ok(count)
    }

    /// Where an expert's up projection starts among its rows.
    fn up_row(&self) -> PyResult<usize> {
        let (up, inner) = (self.weights[1].shape(), self.weights[2].matrix()?.columns());
        Ok(if up.get(1) == Some(&(2 * inner)) { inner } else { 0 })
    }

    /// `routes` has the same number of entries for each row of `x`.
    pub fn apply(&self, cpu: &mut Cpu, x: &[f32], routes: &[Route], out: &mut [f32]) -> PyResult<()> {
        let biases = self.biases.iter().map(|bias| bias.as_ref().map(Tensor::floats).transpose());
        let biases = biases.collect::<PyResult<Vec<_>>>()?;
        let part = |index: usize, first_row| {
            self.weights[index].matrix().map(|matrix| Projection { matrix, first_row, bias: biases[index].as_deref() })
        };
        let (gate, up, down) = (part(0, 0)?, part(1, self.up_row()?)?, part(2, 0)?);
        let (count, activation) = (self.weights[2].shape()[0], kernel_activation(self.activation.0));
        let experts = packwise_kernels::Experts { count, gate, up, down, activation };
        let hidden = experts.gate.matrix.columns();
        let Some(used) = routes.len().checked_div(x.len() / hidden) else { return Ok(()) };
        let rows = x.chunks(CHUNK_ROWS * hidden).zip(out.chunks_mut(CHUNK_ROWS * hidden));
        for ((x, out), routes) in rows.zip(routes.chunks(CHUNK_ROWS * used)) {
            cpu.experts(&experts, x, routes, out);
        }
        Ok(())
    }
}
