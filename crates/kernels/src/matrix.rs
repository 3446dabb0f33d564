//! A borrowed weight matrix in any supported type.

use std::ops::Range;

use packwise_gguf::TensorType;
use packwise_simd::matmul::Weights;

use crate::{Error, blocks, self_check};

/// A matrix with one row for each output. Its bytes need no alignment.
#[derive(Clone, Copy)]
pub struct Matrix<'a>(pub(crate) Weights<'a>);

impl<'a> Matrix<'a> {
    pub fn new(kind: TensorType, rows: usize, columns: usize, data: &'a [u8]) -> Result<Self, Error> {
        let row_bytes = blocks::check_size(kind, rows, columns, data.len())?;
        if columns == 0 {
            return Err(Error::RaggedRow { kind, columns });
        }
        Ok(Self(Weights { kind, rows, columns, row_bytes, data }))
    }

    pub fn rows(&self) -> usize {
        self.0.rows
    }

    pub fn columns(&self) -> usize {
        self.0.columns
    }

    /// Some of the rows. Panics if they are out of range.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        Self(self.0.slice(rows))
    }

    /// Dequantizes every row into `out`.
    pub fn dequantize(&self, out: &mut [f32]) {
        assert_eq!(out.len(), self.0.rows * self.0.columns);
        self_check::level().blocks.dequantize(self.0.kind, self.0.data, out);
    }
}
