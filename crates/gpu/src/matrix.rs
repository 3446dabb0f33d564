//! Packed matrices on the device.

use std::sync::Arc;

use packwise_gguf::{Tensor, TensorType};

use crate::kernel::{Kernel, RUN, lanes, parameters};
use crate::memory::PADDING_BYTES;
use crate::source::unpacker;
use crate::{Activations, Buffer, Error, Gpu, Result, codebook};

/// A matrix, or a stack of them, in the file's own blocks. One too large for a buffer is split between rows.
///
/// The rows of a float type may have any length. On the device, zeros fill them up to whole runs.
pub struct Matrix {
    pub(crate) kind: TensorType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    /// With any zeros.
    pub(crate) row_bytes: usize,
    pub(crate) parts: Vec<Part>,
    codebook: Option<Arc<Buffer>>,
}

pub(crate) struct Part {
    buffer: Buffer,
    pub start: usize,
    pub rows: usize,
}

impl Matrix {
    /// Whether the kernels can read this type.
    pub fn check(kind: TensorType) -> Result<()> {
        unpacker(kind).map(drop).ok_or(Error::UnsupportedType(kind))
    }

    pub(crate) fn runs(&self) -> usize {
        self.columns.div_ceil(RUN)
    }

    pub(crate) fn is_padded(&self) -> bool {
        !self.columns.is_multiple_of(RUN)
    }

    /// The buffers that its format's source binds, for one of its parts.
    pub(crate) fn bindings<'a>(&'a self, part: &'a Part) -> Vec<&'a Buffer> {
        [&part.buffer].into_iter().chain(self.codebook.as_deref()).collect()
    }
}

impl Gpu {
    /// Makes the buffers for a tensor. If memory runs out, the device can still be used.
    pub fn allocate_matrix(&mut self, tensor: &Tensor) -> Result<Matrix> {
        let (kind, columns, rows) = (tensor.kind(), tensor.row_len(), tensor.rows());
        Matrix::check(kind)?;
        let row_bytes = kind.row_bytes(columns.next_multiple_of(RUN)).expect("a block is whole runs, or one value");
        let codebook = self.codebook(kind)?;
        let max_part_rows = ((self.largest_buffer - PADDING_BYTES) / row_bytes).max(1);
        let parts = (0..rows).step_by(max_part_rows).map(|start| {
            let rows = max_part_rows.min(rows - start);
            let buffer = match row_bytes == tensor.row_bytes() {
                true => self.allocate_for(&tensor.slice_rows(start..start + rows)),
                false => self.allocate(rows * row_bytes),
            };
            Ok(Part { buffer: buffer?, start, rows })
        });
        Ok(Matrix { kind, rows, columns, row_bytes, parts: parts.collect::<Result<_>>()?, codebook })
    }

    /// Uploads what the device does not read in place, and lets the system take that out of the host's memory.
    pub fn fill_matrix(&mut self, matrix: &Matrix, tensor: &Tensor) -> Result<()> {
        for part in matrix.parts.iter().filter(|part| !part.buffer.is_mapped()) {
            let rows = tensor.slice_rows(part.start..part.start + part.rows);
            if matrix.is_padded() {
                let mut padded = vec![0; part.rows * matrix.row_bytes];
                for (to, row) in padded.chunks_exact_mut(matrix.row_bytes).zip(rows.data().chunks(rows.row_bytes())) {
                    to[..row.len()].copy_from_slice(row);
                }
                self.fill(&part.buffer, &padded)?;
            } else {
                self.fill(&part.buffer, rows.data())?;
            }
            rows.release();
        }
        Ok(())
    }

    /// Dequantizes the rows named by the first `count` of `indices`.
    pub fn get_rows(&mut self, table: &Matrix, indices: &Buffer, count: usize, output: &mut Activations) {
        let (kernel, runs) = (Kernel::GetRows(table.kind), table.runs());
        self.unpadding(output, table.columns, |gpu, output| {
            gpu.shape(output, count, runs * RUN);
            for part in &table.parts {
                let inputs = [table.bindings(part), vec![indices]].concat();
                let parameters = parameters![count, runs, table.row_bytes, part.start, part.rows];
                gpu.dispatch(kernel, &inputs, &[&output.buffer], parameters, lanes(count * runs));
            }
        });
    }

    fn codebook(&mut self, kind: TensorType) -> Result<Option<Arc<Buffer>>> {
        if !self.codebooks.contains_key(&kind)
            && let Some(bytes) = codebook::bytes(kind)
        {
            let buffer = self.upload(&bytes)?;
            self.codebooks.insert(kind, Arc::new(buffer));
        }
        Ok(self.codebooks.get(&kind).cloned())
    }
}
