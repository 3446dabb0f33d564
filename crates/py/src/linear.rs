//! Packed matrices, and linear modules made of them.

use packwise_gguf::TensorType;
use packwise_kernels::{Cpu, Matrix};
use pyo3::prelude::*;

use crate::buffer::Buffer;
use crate::refusal;
use crate::tensor::Tensor;

/// Long inputs are worked through this many rows at a time, which bounds working memory and keeps it in the cache.
pub const CHUNK_ROWS: usize = 512;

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

/// [`Cpu::matmul`] for any number of rows.
pub fn multiply(cpu: &mut Cpu, x: &[f32], products: &mut [(Matrix, &mut [f32])]) {
    let columns = products[0].0.columns();
    for (index, x) in x.chunks(CHUNK_ROWS * columns).enumerate() {
        let parts = products.iter_mut().map(|(matrix, out)| {
            (*matrix, &mut out[index * CHUNK_ROWS * matrix.rows()..][..x.len() / columns * matrix.rows()])
        });
        cpu.matmul(x, &mut parts.collect::<Vec<_>>());
    }
}

/// A linear module. The orders undo what GGUF's converter did to the matrix's columns and rows.
#[derive(FromPyObject)]
#[pyo3(from_item_all)]
pub struct Linear {
    weight: Packed,
    bias: Option<Tensor>,
    input_order: Option<Tensor>,
    output_order: Option<Tensor>,
}

impl Linear {
    /// Requires the module to take `inputs` values, and returns how many it gives.
    pub fn outputs(&self, inputs: usize) -> PyResult<usize> {
        let matrix = self.weight.matrix()?;
        ensure!(matrix.columns() == inputs, "a matrix of {} columns is given {inputs} values", matrix.columns());
        let (rows, fits) = (matrix.rows(), |part: &Option<Tensor>, len| part.iter().all(|part| part.len() == len));
        ensure!(
            rows > 0 && fits(&self.bias, rows) && fits(&self.output_order, rows) && fits(&self.input_order, inputs),
            "a bias or an order does not fit its matrix"
        );
        Ok(rows)
    }

    pub fn check(&self, inputs: usize, outputs: usize) -> PyResult<()> {
        ensure!(self.outputs(inputs)? == outputs, "a matrix should have {outputs} rows");
        Ok(())
    }

    pub fn apply(&self, cpu: &mut Cpu, x: &[f32]) -> PyResult<Buffer> {
        let reordered = self.input_order.as_ref().map(|order| reorder(cpu, x, order)).transpose()?;
        let [out] = Self::products(cpu, reordered.as_deref().unwrap_or(x), [self])?;
        Ok(out)
    }

    /// Applies several modules to one input, in one job.
    pub fn apply_all<const N: usize>(cpu: &mut Cpu, x: &[f32], linears: [&Self; N]) -> PyResult<[Buffer; N]> {
        ensure!(linears.iter().all(|linear| linear.input_order.is_none()), "these modules need different inputs");
        Self::products(cpu, x, linears)
    }

    fn products<const N: usize>(cpu: &mut Cpu, x: &[f32], linears: [&Self; N]) -> PyResult<[Buffer; N]> {
        let matrices = linears.iter().map(|linear| linear.weight.matrix()).collect::<PyResult<Vec<_>>>()?;
        let tokens = x.len() / matrices[0].columns();
        let mut outs = std::array::from_fn(|index| Buffer::new(tokens * matrices[index].rows()));
        multiply(cpu, x, &mut matrices.into_iter().zip(outs.iter_mut().map(|out| &mut **out)).collect::<Vec<_>>());
        for (linear, out) in linears.iter().zip(&mut outs) {
            if let Some(order) = &linear.output_order {
                *out = reorder(cpu, out, order)?;
            }
            if let Some(bias) = &linear.bias {
                cpu.add(out, &bias.floats()?);
            }
        }
        Ok(outs)
    }
}

/// `x[:, order]`
fn reorder(cpu: &Cpu, x: &[f32], order: &Tensor) -> PyResult<Buffer> {
    let (order, mut out) = (order.indices()?, Buffer::new(x.len()));
    cpu.pool().for_rows(&mut out, order.len(), |index, row| {
        let x = &x[index * order.len()..][..order.len()];
        row.iter_mut().zip(order).for_each(|(value, &source)| *value = x[source as usize]);
    });
    Ok(out)
}
