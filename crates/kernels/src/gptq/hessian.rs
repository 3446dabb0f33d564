//! The Gram matrix of a weight's calibration activations, which is the Hessian of its squared output error.

use packwise_simd::quantize::SPAN_COLUMNS;

use super::multiply;
use crate::Cpu;

/// Rows are multiplied in batches of this many, whatever batches they came in.
const BATCH_ROWS: usize = 1024;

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
        let (columns, rows) = (self.columns, self.pending.len() / self.columns);
        if rows == 0 {
            return;
        }
        // Sixteen columns at a time, so that each cache line is read once.
        let mut transposed = vec![0.0; self.pending.len()];
        cpu.pool().for_chunks(&mut transposed, 16 * rows, |task, out| {
            for (index, row) in self.pending.chunks_exact(columns).enumerate() {
                out.chunks_exact_mut(rows).zip(&row[16 * task..]).for_each(|(out, &value)| out[index] = value);
            }
        });
        self.pending.clear();

        self.strips.resize_with(columns.div_ceil(SPAN_COLUMNS), Vec::new);
        let mut products = Vec::new();
        for (first, strip) in (0..).step_by(SPAN_COLUMNS).zip(&mut self.strips) {
            let end = columns.min(first + SPAN_COLUMNS);
            strip.resize((end - first) * end, 0.0);
            products.resize(strip.len(), 0.0);
            multiply(cpu, &transposed[first * rows..end * rows], &transposed[..end * rows], rows, &mut products);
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
