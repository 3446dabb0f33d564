//! GPTQ: quantization with error feedback, within the ordinary block types.
//!
//! A matrix's columns are rounded in turn, and those still to come make up for the errors so far, as far as the
//! calibration activations let them. [`Hessian`] collects the activations, and [`Feedback`] is its factored form.
//!
//! Every sum has a fixed order, so the result is the same on any processor and any number of threads.

mod factor;
mod hessian;

use packwise_gguf::TensorType;
use packwise_simd::quantize::{RUN_COLUMNS, SPAN_COLUMNS, Span};

pub use self::hessian::Hessian;
use crate::blocks::{check_size, sequential_quantizer};
use crate::{Cpu, Error, Matrix};

/// The rows of one task, which are those of a tile.
const TASK_ROWS: usize = 16;

/// How the error in each of a matrix's columns is carried to those that are rounded after it.
pub struct Feedback {
    /// In the order that they are rounded.
    panels: Vec<Panel>,
}

/// One span of the matrix's columns.
struct Panel {
    first_column: usize,
    span: Span,
    /// `[the span's columns, the columns of all earlier panels]`
    earlier_factors: Vec<f32>,
}

impl Feedback {
    /// Whether feedback can be used with this type. It would gain nothing at eight bits.
    pub fn supports(kind: TensorType) -> bool {
        sequential_quantizer(kind).is_some()
    }

    /// Quantizes rows of finite `values` into `out`.
    pub fn quantize(&self, cpu: &mut Cpu, kind: TensorType, values: &[f32], out: &mut [u8]) -> Result<(), Error> {
        let quantizer = sequential_quantizer(kind).ok_or(Error::NoQuantizer(kind))?;
        let columns = self.panels.iter().map(|panel| panel.span.weights.len()).sum();
        let rows = values.len() / columns;
        let row_bytes = check_size(kind, rows, columns, out.len())?;
        let bytes_of = |columns: usize| columns / kind.block_values() * kind.block_bytes();

        // Each row's errors so far, in the order of rounding.
        let (mut errors, mut spare) = (Vec::new(), Vec::new());
        for Panel { first_column, span, earlier_factors } in &self.panels {
            let len = span.weights.len();
            let mut span_errors = vec![0.0; rows * len];
            if !errors.is_empty() {
                multiply(cpu, &errors, earlier_factors, errors.len() / rows, &mut span_errors);
            }
            let tasks = values.chunks(TASK_ROWS * columns).zip(span_errors.chunks_mut(TASK_ROWS * len));
            let mut tasks: Vec<_> = tasks.zip(out.chunks_mut(TASK_ROWS * row_bytes)).collect();
            cpu.pool().for_chunks(&mut tasks, 1, |_, task| {
                let ((values, errors), out) = &mut task[0];
                let mut ordered = Vec::with_capacity(errors.len());
                for row in values.chunks_exact(columns) {
                    span.runs
                        .iter()
                        .for_each(|run| ordered.extend(&row[first_column + run * RUN_COLUMNS..][..RUN_COLUMNS]));
                }
                let mut blocks = vec![0; bytes_of(ordered.len())];
                quantizer.quantize_with_feedback(span, &ordered, errors, &mut blocks);
                for (row, blocks) in out.chunks_exact_mut(row_bytes).zip(blocks.chunks_exact(bytes_of(len))) {
                    row[bytes_of(*first_column)..][..blocks.len()].copy_from_slice(blocks);
                }
            });
            append_columns(&mut errors, &span_errors, rows, &mut spare);
        }
        Ok(())
    }
}

/// The dot product of each row of `x` with each row of `matrix`. Both have rows of `columns` values.
fn multiply(cpu: &mut Cpu, x: &[f32], matrix: &[f32], columns: usize, out: &mut [f32]) {
    let matrix = Matrix::new(TensorType::F32, matrix.len() / columns, columns, bytemuck::cast_slice(matrix));
    let matrix = matrix.expect("the matrix is whole rows");
    for (x, out) in x.chunks(SPAN_COLUMNS * columns).zip(out.chunks_mut(SPAN_COLUMNS * matrix.rows())) {
        cpu.matmul(x, &mut [(matrix, out)]);
    }
}

/// Lengthens each of the `rows` rows of `matrix` by its row of `columns`. `spare` is memory to build the result in.
fn append_columns(matrix: &mut Vec<f32>, columns: &[f32], rows: usize, spare: &mut Vec<f32>) {
    let (old_len, added_len) = (matrix.len() / rows, columns.len() / rows);
    spare.clear();
    for row in 0..rows {
        spare.extend_from_slice(&matrix[row * old_len..][..old_len]);
        spare.extend_from_slice(&columns[row * added_len..][..added_len]);
    }
    std::mem::swap(matrix, spare);
}
