//! Products of one input with several matrices.

use packwise_arch::blueprint::Linear;
use packwise_kernels::{Cpu, Matrix};

use super::{Activations, Executor, Workspace};
use crate::BufferId;

/// Longer inputs are multiplied this many rows at a time, which bounds working memory and keeps it in the cache.
pub const CHUNK_ROWS: usize = 512;

/// How to reorder activations around a matrix whose rows or columns are stored in another order than the model's:
/// `y = matmul(x[:, input])[:, output]`.
#[derive(Clone, Copy, Default)]
pub struct Permutations<'a> {
    pub input: Option<&'a [i64]>,
    pub output: Option<&'a [i64]>,
}

/// [`Cpu::matmul`] for any number of rows.
pub fn matmul_in_chunks(cpu: &mut Cpu, x: &[f32], products: &mut [(Matrix, &mut [f32])]) {
    let Some(columns) = products.first().map(|(matrix, _)| matrix.columns()) else { return };
    if x.len() <= CHUNK_ROWS * columns {
        return cpu.matmul(x, products);
    }
    for (index, x) in x.chunks(CHUNK_ROWS * columns).enumerate() {
        let (first_row, rows) = (index * CHUNK_ROWS, x.len() / columns);
        let mut chunk_products = Vec::with_capacity(products.len());
        for (matrix, out) in products.iter_mut() {
            chunk_products.push((*matrix, &mut out[first_row * matrix.rows()..][..rows * matrix.rows()]));
        }
        cpu.matmul(x, &mut chunk_products);
    }
}

impl Executor<'_> {
    pub(super) fn matmul(&mut self, linears: &[Linear], input: BufferId, outputs: &[BufferId]) {
        let (cpu, weights) = (&mut *self.cpu, self.weights);
        let Workspace { buffers, permuted, .. } = self.workspace;
        let mut results: Vec<Activations> = outputs.iter().map(|&id| std::mem::take(&mut buffers[id])).collect();
        let x = &buffers[input];

        let mut products = Vec::with_capacity(linears.len());
        for (linear, y) in linears.iter().zip(&mut results) {
            let matrix = weights.matrix(linear.weight, linear.inputs);
            let matrix = matrix.slice(linear.first_row..linear.first_row + linear.outputs);
            let y = y.reshape(x.rows(), linear.outputs);
            if let Some(order) = weights.permutations(linear.weight).input {
                permute(cpu, x, order, permuted);
                matmul_in_chunks(cpu, permuted, &mut [(matrix, y)]);
            } else {
                products.push((matrix, y));
            }
        }
        matmul_in_chunks(cpu, x, &mut products);

        for ((linear, mut y), &id) in linears.iter().zip(results).zip(outputs) {
            if let Some(order) = weights.permutations(linear.weight).output {
                permute(cpu, &y, order, permuted);
                std::mem::swap(&mut y, permuted);
            }
            if let Some(bias) = linear.bias {
                cpu.add(&mut y, &weights.vector(bias)[linear.first_row..][..linear.outputs]);
            }
            buffers[id] = y;
        }
    }
}

/// `y = x[:, order]`
fn permute(cpu: &Cpu, x: &Activations, order: &[i64], y: &mut Activations) {
    cpu.pool().for_rows(y.reshape(x.rows(), x.width()), x.width(), |index, y| {
        let x = x.row(index);
        y.iter_mut().zip(order).for_each(|(y, &source)| *y = x[source as usize]);
    });
}
