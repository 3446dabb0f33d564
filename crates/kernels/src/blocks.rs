//! Quantization and dequantization.

use packwise_gguf::TensorType;
use packwise_simd::formats;
use packwise_simd::quantize::{QuantizeJob, Quantizer, can_round, low_bit};

use crate::{Error, self_check};

/// Whether the kernels can compute with tensors of this type.
pub fn supports(kind: TensorType) -> bool {
    formats::supports(kind)
}

/// Checks that `bytes` is the size of `rows` rows of `columns` values in a supported type; returns a row's size.
pub(crate) fn check_size(kind: TensorType, rows: usize, columns: usize, bytes: usize) -> Result<usize, Error> {
    if !supports(kind) {
        return Err(Error::UnsupportedType(kind));
    }
    let row_bytes = kind.row_bytes(columns).ok_or(Error::RaggedRow { kind, columns })?;
    if row_bytes.checked_mul(rows) != Some(bytes) {
        return Err(Error::Size { kind, rows, columns, bytes });
    }
    Ok(row_bytes)
}

/// Dequantizes whole blocks, with exactly the values that the format defines.
pub fn dequantize(kind: TensorType, blocks: &[u8], out: &mut [f32]) -> Result<(), Error> {
    check_size(kind, 1, out.len(), blocks.len())?;
    self_check::level().blocks.dequantize(kind, blocks, out);
    Ok(())
}

/// Quantizes `values`, which must fill whole blocks, by rounding to nearest. It takes F32, F16, BF16, Q8_0 and Q4_0.
pub fn quantize(kind: TensorType, values: &[f32], out: &mut [u8]) -> Result<(), Error> {
    check_size(kind, 1, values.len(), out.len())?;
    if !can_round(kind) {
        return Err(Error::NoQuantizer(kind));
    }
    self_check::level().blocks.quantize(kind, values, out);
    Ok(())
}

/// Quantizes finite `values` into `out` with the least squared error that a quick search finds.
///
/// `imatrix` says how much the error in each column counts; `values` are then whole rows of that length.
/// Q8_0 and the wider floats are simply rounded. The result is the same on every processor.
pub fn quantize_weights(
    kind: TensorType,
    values: &[f32],
    imatrix: Option<&[f32]>,
    out: &mut [u8],
) -> Result<(), Error> {
    let job = QuantizeJob::new(kind, values, imatrix);
    let sequential = sequential_quantizer(kind);
    if sequential.is_none() && !low_bit::writes(kind) {
        return quantize(kind, values, out);
    }
    let columns = imatrix.map_or(values.len(), <[f32]>::len);
    check_size(kind, values.len() / columns.max(1), columns, out.len())?;
    check_size(kind, 1, values.len(), out.len())?;
    match (job, sequential) {
        (Some(job), _) => job.quantize(self_check::level().blocks, out),
        (None, Some(codebook)) => codebook.quantize(values, imatrix, out),
        (None, None) => low_bit::quantize(kind, values, imatrix, out),
    }
    Ok(())
}

pub(crate) fn sequential_quantizer(kind: TensorType) -> Option<Quantizer<'static>> {
    Quantizer::new(self_check::level().blocks, kind)
}
