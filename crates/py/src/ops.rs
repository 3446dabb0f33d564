//! The functions behind `torch.ops.packwise`. Each runs one kernel, and writes its result into `out`.

use std::sync::OnceLock;

use packwise_graph::cpu::matmul_in_chunks;
use packwise_kernels::{Attention, Route};
use pyo3::exceptions::PyIndexError;
use pyo3::prelude::*;

use crate::attention::{KvTensors, attend};
use crate::experts::Experts;
use crate::packed::{Packed, kind_named};
use crate::tensor::Tensor;
use crate::{mask, refusal, worker};

fn check_output(out: &Tensor, len: usize) -> PyResult<()> {
    ensure!(out.len() == len, "the output has {} values, not {len}", out.len());
    Ok(())
}

fn checked_index(index: i64, count: usize, what: &str) -> PyResult<usize> {
    let valid = usize::try_from(index).ok().filter(|&index| index < count);
    valid.ok_or_else(|| PyIndexError::new_err(format!("index {index} is out of range for {count} {what}")))
}

/// The number of values and of bytes in a block.
#[pyfunction]
pub fn block_size(kind: &str) -> PyResult<(usize, usize)> {
    let kind = kind_named(kind)?;
    if !packwise_kernels::supports(kind) {
        return Err(refusal(packwise_kernels::Error::UnsupportedType(kind)));
    }
    Ok((kind.block_values(), kind.block_bytes()))
}

/// `x @ weight.T`
#[pyfunction]
pub fn matmul(py: Python, x: Tensor, weight: Packed, exact: bool, mut out: Tensor) -> PyResult<()> {
    ensure!(weight.shape().len() == 2, "the blocks must have 2 axes, not {:?}", weight.shape());
    let matrix = weight.matrix()?;
    ensure!(
        x.width() == matrix.columns(),
        "the input is {:?}, but the matrix has {} columns",
        x.shape,
        matrix.columns()
    );
    check_output(&out, x.len() / matrix.columns() * matrix.rows())?;
    worker::run(py, exact, |cpu| out.update(|out| x.floats().map(|x| matmul_in_chunks(cpu, &x, &mut [(matrix, out)]))))
}

#[pyfunction]
pub fn dequantize(py: Python, weight: Packed, out: Tensor) -> PyResult<()> {
    expand_rows(py, &weight, weight.matrix()?.rows(), |row| row, out)
}

/// `weight[indices]`
#[pyfunction]
pub fn gather(py: Python, weight: Packed, indices: Tensor, out: Tensor) -> PyResult<()> {
    ensure!(weight.shape().len() == 2, "the blocks must have 2 axes, not {:?}", weight.shape());
    let rows = indices.indices()?.iter().map(|&index| checked_index(index, weight.shape()[0], "rows"));
    let rows = rows.collect::<PyResult<Vec<_>>>()?;
    expand_rows(py, &weight, rows.len(), |index| rows[index], out)
}

fn expand_rows(
    py: Python,
    weight: &Packed,
    count: usize,
    source: impl Fn(usize) -> usize + Sync,
    mut out: Tensor,
) -> PyResult<()> {
    let matrix = weight.matrix()?;
    check_output(&out, count * matrix.columns())?;
    let expand = |index, row: &mut [f32]| matrix.slice(source(index)..source(index) + 1).dequantize(row);
    worker::run(py, true, |cpu| {
        out.update(|out| {
            cpu.pool().for_rows(out, matrix.columns(), expand);
            Ok(())
        })
    })
}

/// Packs the rows of `values` with the converter's quantizer.
#[pyfunction]
pub fn quantize(py: Python, values: Tensor, kind: &str, mut out: Tensor) -> PyResult<()> {
    let (kind, columns) = (kind_named(kind)?, values.width());
    let row_bytes = kind.row_bytes(columns).filter(|&bytes| bytes > 0);
    let row_bytes = row_bytes.ok_or_else(|| refusal(packwise_kernels::Error::RaggedRow { kind, columns }))?;
    out.blocks()?;
    check_output(&out, values.len() / columns * row_bytes)?;
    worker::run(py, true, |cpu| {
        let (values, failure) = (values.floats()?, OnceLock::new());
        ensure!(values.iter().all(|value| value.is_finite()), "a weight that is NaN or infinite cannot be packed");
        cpu.pool().for_rows(out.memory_mut(), row_bytes, |row, out| {
            if let Err(error) = packwise_kernels::quantize_weights(kind, &values[row * columns..][..columns], None, out)
            {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), |error| Err(refusal(error)))
    })
}

/// The weighted sum, for each row of `x`, of the experts in its row of `indices`.
#[pyfunction]
pub fn experts(
    py: Python,
    x: Tensor,
    experts: Experts,
    indices: Tensor,
    weights: Tensor,
    exact: bool,
    mut out: Tensor,
) -> PyResult<()> {
    let ([tokens, hidden], [routed, used]) = (x.axes("the input")?, indices.axes("the indices")?);
    ensure!(routed == tokens && used > 0 && weights.shape == indices.shape, "each token needs indices and weights");
    check_output(&out, x.len())?;
    let (count, weights) = (experts.count(hidden)?, weights.floats()?);
    let route = |(&index, &weight)| Ok(Route { expert: checked_index(index, count, "experts")?, weight });
    let routes = indices.indices()?.iter().zip(&*weights).map(route).collect::<PyResult<Vec<_>>>()?;
    worker::run(py, exact, |cpu| out.update(|out| experts.apply(cpu, &x.floats()?, &routes, out)))
}

/// `queries` and `out` are `[batch, tokens, heads, head_dim]`.
#[pyfunction]
pub fn attention(
    py: Python,
    inputs: [Tensor; 3],
    mask: Option<Tensor>,
    causal: bool,
    scoring: (f32, Option<f32>, Option<Tensor>),
    mut out: Tensor,
) -> PyResult<()> {
    let ([queries, keys, values], (scale, soft_cap, sinks)) = (inputs, scoring);
    let [batches, tokens, heads, head_dim] = queries.axes("queries")?;
    let (kv, [kv_batches, kv_heads, length, kv_dim]) = (KvTensors::of(&keys, &values)?, keys.axes("keys")?);
    ensure!(
        (kv_batches, kv_dim) == (batches, head_dim) && heads * head_dim > 0 && heads.is_multiple_of(kv_heads),
        "queries of {:?} do not fit keys of {:?}",
        queries.shape,
        keys.shape
    );
    ensure!(values.shape == keys.shape, "keys are {:?} but values are {:?}", keys.shape, values.shape);
    ensure!(sinks.iter().all(|sinks| sinks.len() == heads), "there must be one sink for each head");
    check_output(&out, queries.len())?;
    worker::run(py, true, |cpu| {
        let groups = mask::query_groups(mask.as_ref(), causal, [batches, tokens, length])?;
        let sinks = sinks.as_ref().map(Tensor::floats).transpose()?;
        let mut shape = Attention::new(heads, kv_heads, head_dim, keys.float_kind()?);
        (shape.scale, shape.soft_cap, shape.sinks) = (scale, soft_cap, sinks.as_deref());
        out.update(|out| queries.floats().map(|queries| attend(cpu, shape, &queries, kv, &groups, out)))
    })
}
