//! Products of one input with several matrices.

use packwise_arch::blueprint::{Linear, PerHead};
use packwise_kernels::{Cpu, Matrix};

use super::{Activations, Executor, InputTransform, Workspace, scale_rows};
use crate::BufferId;

/// Longer inputs are multiplied this many rows at a time, which bounds working memory and keeps it in the cache.
pub const CHUNK_ROWS: usize = 512;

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
    pub(super) fn per_head(&mut self, product: &PerHead, input: BufferId, output: BufferId) {
        let PerHead { weight, heads, first_row, rows, columns, transposed, .. } = *product;
        let stack = self.weights.matrix(weight, columns);
        let starts = (0..heads).map(|head| head * (stack.rows() / heads) + first_row);
        let matrices: Vec<Matrix> = starts.map(|start| stack.slice(start..start + rows)).collect();
        let ([x, y], outputs) =
            (self.workspace.buffers.disjoint([input, output]), if transposed { columns } else { rows });
        let y = y.reshape(x.rows(), heads * outputs);
        for (x, y) in x.chunks(CHUNK_ROWS * x.width()).zip(y.chunks_mut(CHUNK_ROWS * heads * outputs)) {
            if transposed {
                self.cpu.matmul_heads_transposed(x, &matrices, y);
            } else {
                self.cpu.matmul_heads(x, &matrices, y);
            }
        }
        // There is one factor for the tensor, or one for each head.
        if let Some(scale) = self.weights.encoding(weight).scale {
            self.cpu.pool().for_rows(y, outputs, |head, y| y.iter_mut().for_each(|y| *y *= scale[head % scale.len()]));
        }
    }

    pub(super) fn matmul(&mut self, linears: &[Linear], input: BufferId, outputs: &[BufferId]) {
        let (cpu, weights) = (&mut *self.cpu, self.weights);
        let Workspace { buffers, transformed, .. } = self.workspace;
        let mut results: Vec<Activations> = outputs.iter().map(|&id| std::mem::take(&mut buffers[id])).collect();
        let x = &buffers[input];

        let mut pending = Vec::with_capacity(linears.len());
        for (linear, y) in linears.iter().zip(&mut results) {
            let matrix = weights.matrix(linear.weight, linear.inputs);
            let matrix = matrix.slice(linear.first_row..linear.first_row + linear.outputs);
            pending.push((weights.encoding(linear.weight).input, (matrix, y.reshape(x.rows(), linear.outputs))));
        }
        // Matrices that take their input in the same form are one job.
        while let Some(&(form, _)) = pending.first() {
            let alike = pending.extract_if(.., |(other, _)| *other == form);
            let mut products: Vec<_> = alike.map(|(_, product)| product).collect();
            if form.is_identity() {
                matmul_in_chunks(cpu, x, &mut products);
            } else {
                form.apply(cpu, x, x.width(), transformed.reshape(x.rows(), x.width()));
                matmul_in_chunks(cpu, transformed, &mut products);
            }
        }

        for ((linear, mut y), &id) in linears.iter().zip(results).zip(outputs) {
            let encoding = weights.encoding(linear.weight);
            if encoding.output_order.is_some() {
                let permutation = InputTransform { order: encoding.output_order, hadamard: None };
                permutation.apply(cpu, &y, y.width(), transformed.reshape(y.rows(), y.width()));
                std::mem::swap(&mut y, transformed);
            }
            if let Some(scale) = encoding.scale {
                scale_rows(cpu, &mut y, |_| scale[0]);
            }
            if let Some(bias) = linear.bias {
                cpu.add(&mut y, &weights.vector(bias)[linear.first_row..][..linear.outputs]);
            }
            buffers[id] = y;
        }
    }
}
