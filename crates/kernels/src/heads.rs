//! Products in which each head has a matrix of its own, as in latent attention.

use std::cell::RefCell;

use packwise_simd::attention::PADDING;
use packwise_simd::{AlignedBuffer, Output};

use crate::matmul::Product;
use crate::{Cpu, Matrix, ThreadPool};

impl Cpu {
    /// Multiplies head `h` of each token by `matrices[h]`. `x` is `[tokens][heads][columns]`, and `out` is
    /// `[tokens][heads][rows]`.
    #[doc(hidden)]
    pub fn matmul_heads(&mut self, x: &[f32], matrices: &[Matrix], out: &mut [f32]) {
        let (heads, rows, columns) = (matrices.len(), matrices[0].rows(), matrices[0].columns());
        let tokens = x.len() / (heads * columns);
        assert!(x.len() == tokens * heads * columns && out.len() == tokens * heads * rows);
        if tokens == 0 {
            return;
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        let [inputs, results, _] = &mut scratch;
        let (inputs, results) = (inputs.resize(x.len()), results.resize(out.len()));
        swap_axes(&self.pool, x, [tokens, heads, columns], inputs);
        let products = matrices.iter().zip(results.chunks_exact_mut(tokens * rows)).enumerate();
        let products = products.map(|(head, (matrix, out))| {
            assert_eq!(matrix.rows(), rows, "the matrices differ in height");
            Product { weights: matrix.0, tokens: head * tokens..(head + 1) * tokens, out: Output::new(out) }
        });
        self.multiply(inputs, columns, &products.collect::<Vec<_>>());
        swap_axes(&self.pool, results, [heads, tokens, rows], out);
        self.scratch = scratch;
    }

    /// The same with each matrix transposed: `x` is `[tokens][heads][rows]`, and `out` is `[tokens][heads][columns]`.
    /// Blocks lie along the rows, so each matrix is dequantized and the products are in float32.
    #[doc(hidden)]
    pub fn matmul_heads_transposed(&mut self, x: &[f32], matrices: &[Matrix], out: &mut [f32]) {
        let (heads, rows, columns) = (matrices.len(), matrices[0].rows(), matrices[0].columns());
        let (tokens, padded) = (x.len() / (heads * rows), columns.next_multiple_of(PADDING));
        assert!(x.len() == tokens * heads * rows && out.len() == tokens * heads * columns);
        if tokens == 0 {
            return;
        }
        let (floats, [inputs, results, _]) = (self.floats, &mut self.scratch);
        let (inputs, results) = (inputs.resize(x.len()), results.resize(heads * tokens * padded));
        swap_axes(&self.pool, x, [tokens, heads, rows], inputs);
        self.pool.for_chunks(results, tokens * padded, |head, results| {
            thread_local!(static WEIGHTS: RefCell<AlignedBuffer> = const { RefCell::new(AlignedBuffer::new()) });
            WEIGHTS.with_borrow_mut(|weights| {
                let weights = weights.resize(rows * padded);
                for (row, weights) in weights.chunks_exact_mut(padded).enumerate() {
                    matrices[head].slice(row..row + 1).dequantize(&mut weights[..columns]);
                    weights[columns..].fill(0.0);
                }
                floats.combine_rows(&inputs[head * tokens * rows..][..tokens * rows], weights, padded, results);
            });
        });
        swap_axes(&self.pool, results, [heads, tokens, padded], out);
    }
}

/// From `[outer][inner][stride]` to `[inner][outer][width]`, where `width` is what fills `out`.
fn swap_axes(pool: &ThreadPool, x: &[f32], [outer, inner, stride]: [usize; 3], out: &mut [f32]) {
    let width = out.len() / (outer * inner);
    pool.for_rows(out, width, |at, row| row.copy_from_slice(&x[(at % outer * inner + at / outer) * stride..][..width]));
}
