//! A borrowed weight matrix in any supported type.

use std::ops::Range;

use packwise_gguf::TensorType;

use crate::{Error, formats};

/// A matrix with one row for each output. Its bytes need no alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub(crate) kind: TensorType,
    pub(crate) rows: usize,
    pub(crate) columns: usize,
    pub(crate) row_bytes: usize,
    pub(crate) data: &'a [u8],
}

impl<'a> Matrix<'a> {
    pub fn new(kind: TensorType, rows: usize, columns: usize, data: &'a [u8]) -> Result<Self, Error> {
        let row_bytes = formats::check_size(kind, rows, columns, data.len())?;
        if columns == 0 {
            return Err(Error::RaggedRow { kind, columns });
        }
        Ok(Self { kind, rows, columns, row_bytes, data })
    }

    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn columns(&self) -> usize {
        self.columns
    }

    /// Some of the rows. Panics if they are out of range.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self { rows: rows.len(), data: &self.data[rows.start * self.row_bytes..rows.end * self.row_bytes], ..*self }
    }

    /// Expands every row into `out`.
    pub fn dequantize(&self, out: &mut [f32]) {
        assert_eq!(out.len(), self.rows * self.columns);
        formats::expand(crate::self_check::level(), self.kind, self.data, out);
    }
}
