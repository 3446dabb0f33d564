//! Packed matrices in torch tensors.

use packwise_gguf::TensorType;
use packwise_kernels::Matrix;
use pyo3::prelude::*;

use crate::refusal;
use crate::tensor::Tensor;

pub fn kind_named(name: &str) -> PyResult<TensorType> {
    TensorType::from_name(name).ok_or_else(|| refusal(format!("{name:?} is not a GGUF type, as \"Q4_K\" is")))
}

/// The blocks of a matrix, or of a stack of them, and the name of their type.
pub struct Packed {
    blocks: Tensor,
    kind: TensorType,
}

impl FromPyObject<'_, '_> for Packed {
    type Error = PyErr;

    fn extract(pair: Borrowed<PyAny>) -> PyResult<Self> {
        let (blocks, kind): (Tensor, String) = pair.extract()?;
        let packed = Self { blocks, kind: kind_named(&kind)? };
        packed.matrix()?;
        Ok(packed)
    }
}

impl Packed {
    /// A stack's matrices lie one below the other.
    pub fn matrix(&self) -> PyResult<Matrix<'_>> {
        let (Self { blocks, kind }, row_bytes) = (self, self.blocks.width());
        ensure!(
            row_bytes > 0 && row_bytes.is_multiple_of(kind.block_bytes()),
            "a row of {row_bytes} bytes is not made of {kind} blocks, which have {}",
            kind.block_bytes()
        );
        let columns = row_bytes / kind.block_bytes() * kind.block_values();
        Matrix::new(*kind, blocks.len() / row_bytes, columns, blocks.blocks()?).map_err(refusal)
    }

    pub fn shape(&self) -> &[usize] {
        &self.blocks.shape
    }
}
