//! The numbers in a quantized layer's tensors: small floats, integers, and integers packed into words.

use std::ops::Range;

use half::{bf16, f16};
use safetensors::Dtype;

use super::misfit;
use crate::Result;
use crate::checkpoint::shards::SafeTensor;

/// An eight-bit float with four bits of exponent. It has no infinity, and one NaN of each sign.
pub(super) fn e4m3(byte: u8) -> f32 {
    // Shifted into half precision, it keeps its subnormals and is 256 times too small.
    let half = f16::from_bits(u16::from(byte & 0x80) << 8 | u16::from(byte & 0x7F) << 7);
    if byte & 0x7F == 0x7F { f32::NAN } else { half.to_f32() * 256.0 }
}

/// A power of two, as its biased exponent.
fn e8m0(byte: u8) -> f32 {
    match byte {
        0 => f32::MIN_POSITIVE / 2.0,
        255 => f32::NAN,
        _ => f32::from_bits(u32::from(byte) << 23),
    }
}

/// The value of each byte, in a type of that size. Unsigned bytes are exponents, as the MX formats store them.
pub(super) fn byte_values(dtype: Dtype) -> Option<[f32; 256]> {
    let value: fn(u8) -> f32 = match dtype {
        Dtype::F8_E4M3 => e4m3,
        Dtype::F8_E5M2 => |byte| f16::from_bits(u16::from(byte) << 8).to_f32(),
        Dtype::F8_E8M0 | Dtype::U8 => e8m0,
        Dtype::I8 => |byte| byte.cast_signed().into(),
        _ => return None,
    };
    Some(std::array::from_fn(|byte| value(byte as u8)))
}

/// Some of the values in a tensor of scales or zero points.
pub(super) fn floats(tensor: &SafeTensor, range: Range<usize>) -> Result<Vec<f32>> {
    fn read<const N: usize>(bytes: &[u8], range: Range<usize>, value: impl Fn([u8; N]) -> f32) -> Option<Vec<f32>> {
        Some(bytes.as_chunks().0.get(range)?.iter().map(|&item| value(item)).collect())
    }
    let bytes = tensor.bytes();
    let values = match tensor.dtype {
        Dtype::F32 => read(bytes, range, f32::from_le_bytes),
        Dtype::F16 => read(bytes, range, |item| f16::from_le_bytes(item).to_f32()),
        Dtype::BF16 => read(bytes, range, |item| bf16::from_le_bytes(item).to_f32()),
        other => byte_values(other).and_then(|table| read(bytes, range, |[byte]| table[usize::from(byte)])),
    };
    tensor.release();
    values.ok_or_else(|| misfit(tensor))
}

pub(super) fn is_zero(tensor: &SafeTensor) -> bool {
    floats(tensor, 0..tensor.count()).is_ok_and(|values| values.iter().all(|&value| value == 0.0))
}

/// Indices or sizes. Those in 16 bits are read as unsigned, because EXL2 stores indices over 32,767 wrapped.
pub(super) fn indices(tensor: &SafeTensor) -> Result<Vec<usize>> {
    let bytes = tensor.bytes();
    match tensor.dtype {
        Dtype::I16 => Ok(bytes.as_chunks().0.iter().map(|&item| u16::from_le_bytes(item).into()).collect()),
        Dtype::I32 => Ok(words(bytes).map(|word| word as usize).collect()),
        Dtype::I64 => Ok(bytes.as_chunks().0.iter().map(|&item| u64::from_le_bytes(item) as usize).collect()),
        _ => Err(misfit(tensor)),
    }
}

/// The `[rows, columns]` of a matrix of 32-bit words.
pub(super) fn word_matrix(tensor: &SafeTensor) -> Result<[usize; 2]> {
    match (&tensor.shape[..], tensor.dtype) {
        (&[rows, columns], Dtype::I32) => Ok([rows, columns]),
        _ => Err(misfit(tensor)),
    }
}

pub(super) fn words(bytes: &[u8]) -> impl Iterator<Item = u32> {
    bytes.as_chunks().0.iter().map(|&word| u32::from_le_bytes(word))
}

/// The number of words that hold `count` codes.
pub(super) fn words_for(count: usize, bits: usize) -> usize {
    count.saturating_mul(bits).div_ceil(32)
}

/// Reads unsigned codes from a little-endian stream of bits, in which a code may span two words.
pub(super) fn unpack(words: impl IntoIterator<Item = u32>, bits: usize, codes: &mut [f32]) {
    let (mut words, mut stream, mut held) = (words.into_iter(), 0_u64, 0);
    for code in codes {
        if held < bits {
            stream |= u64::from(words.next().unwrap_or(0)) << held;
            held += 32;
        }
        *code = f32::from((stream & ((1 << bits) - 1)) as u8);
        (stream, held) = (stream >> bits, held - bits);
    }
}

/// The columns of a matrix, one after another.
pub(super) fn transposed<T: Copy + Default>(matrix: &[T], columns: usize) -> Vec<T> {
    // A band of rows at a time fills whole cache lines of the result.
    const BAND: usize = 16;
    let (rows, mut result) = (matrix.len() / columns, vec![T::default(); matrix.len()]);
    for (band, values) in matrix.chunks(BAND * columns).enumerate() {
        for (column, out) in result.chunks_exact_mut(rows).enumerate() {
            let values = values[column..].iter().step_by(columns);
            out[band * BAND..].iter_mut().zip(values).for_each(|(out, &value)| *out = value);
        }
    }
    result
}

/// The columns of a matrix of words, one after another.
pub(super) fn word_columns(bytes: &[u8], columns: usize) -> Vec<u32> {
    transposed(&words(bytes).collect::<Vec<_>>(), columns)
}
