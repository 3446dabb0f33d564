//! The Gram matrix of a weight's calibration activations, which is the Hessian of its squared output error.

use packwise_gguf::TensorType;
use packwise_simd::quantize::SPAN_COLUMNS;

use crate::{Cpu, Matrix, quantize};

/// Rows are multiplied in batches of this many, whatever batches they came in.
const BATCH_ROWS: usize = 1024;
/// The products are taken at eight bits, which is three times as fast. The error is far less than the damping.
const PRODUCT_TYPE: TensorType = TensorType::Q8_0;

pub struct Hessian {
    pub(super) columns: usize,
    pub(super) rows: usize,
    /// Rows that are not in `strips` yet. An expert that sees few rows thus takes little memory.
    pending: Vec<f32>,
    /// The lower triangle. Each strip has up to [`SPAN_COLUMNS`] rows, and the columns up to its last row's.
    strips: Vec<Vec<f32>>,
}

impl Hessian {
    pub fn new(columns: usize) -> Self {
        Self { columns, rows: 0, pending: Vec::new(), strips: Vec::new() }
    }

    /// Adds rows of activations.
    pub fn add(&mut self, cpu: &mut Cpu, rows: &[f32]) {
        for row in rows.chunks_exact(self.columns) {
            self.pending.extend_from_slice(row);
            self.rows += 1;
            if self.rows.is_multiple_of(BATCH_ROWS) {
                self.flush(cpu);
            }
        }
    }

    pub(super) fn flush(&mut self, cpu: &mut Cpu) {
        if self.pending.is_empty() {
            return;
        }
        // Rows of zeros fill the last block.
        let columns = self.columns;
        let rows = (self.pending.len() / columns).next_multiple_of(PRODUCT_TYPE.block_values());
        let column_bytes = PRODUCT_TYPE.row_bytes(rows).expect("the rows fill whole blocks");
        let (mut transposed, mut packed) = (vec![0.0; columns * rows], vec![0; columns * column_bytes]);
        // Sixteen columns at a time, so that each cache line is read once.
        cpu.pool().for_chunks(&mut transposed, 16 * rows, |task, out| {
            for (index, row) in self.pending.chunks_exact(columns).enumerate() {
                out.chunks_exact_mut(rows).zip(&row[16 * task..]).for_each(|(out, &value)| out[index] = value);
            }
        });
        self.pending.clear();
        cpu.pool().for_rows(&mut packed, column_bytes, |column, out| {
            quantize(PRODUCT_TYPE, &transposed[column * rows..][..rows], out).expect("the sizes agree");
        });
        let packed = Matrix::new(PRODUCT_TYPE, columns, rows, &packed).expect("the sizes agree");

        self.strips.resize_with(columns.div_ceil(SPAN_COLUMNS), Vec::new);
        let mut products = Vec::new();
        for (first, strip) in (0..).step_by(SPAN_COLUMNS).zip(&mut self.strips) {
            let end = columns.min(first + SPAN_COLUMNS);
            strip.resize((end - first) * end, 0.0);
            products.resize(strip.len(), 0.0);
            cpu.matmul(&transposed[first * rows..end * rows], &mut [(packed.slice(0..end), &mut products)]);
            cpu.add(strip, &products);
        }
    }

    /// One entry, after a flush.
    pub(super) fn get(&self, a: usize, b: usize) -> f32 {
        let (row, column) = (a.max(b), a.min(b));
        let end = self.columns.min((row / SPAN_COLUMNS + 1) * SPAN_COLUMNS);
        self.strips[row / SPAN_COLUMNS][row % SPAN_COLUMNS * end + column]
    }
}
