//! What GPTQ, AWQ, FP8 and compressed-tensors have in common: a value is `(code - zero) * scale`, with one scale and
//! one zero point for each group of a row, or for each block of rows and columns.

use std::ops::RangeInclusive;

use half::f16;
use packwise_gguf::TensorType;

use super::{misfit, numbers};
use crate::Result;
use crate::checkpoint::shards::SafeTensor;

/// GGUF's types with one F16 scale for 32 signed integers, and the least integer of each.
const INTEGER_TYPES: [(TensorType, f32); 3] =
    [(TensorType::Q4_0, -8.0), (TensorType::Q5_0, -16.0), (TensorType::Q8_0, -128.0)];
const BLOCK: usize = 32;

/// The scales and zero points of one matrix.
pub(super) struct Groups {
    /// The number of rows that share them.
    pub height: usize,
    /// The number of groups in a row.
    pub count: usize,
    /// The group of each column.
    pub of_column: Vec<usize>,
    /// `[bands of rows, count]`, as are the zero points.
    pub scales: Vec<f32>,
    pub zeros: Vec<f32>,
}

/// Scales that are stored as the matrix is, outputs first: one for all of it, each row, each group or each block.
pub(super) struct ScaleGrid {
    tensor: SafeTensor,
    /// The `[rows, columns]` of one matrix's scales.
    pub shape: [usize; 2],
    block: [usize; 2],
    inputs: usize,
    /// Each column's group, if the columns were quantized in order of their activations.
    order: Option<SafeTensor>,
}

impl Groups {
    /// The smallest type that holds the values exactly, if the codes are integers in this range.
    pub fn exact_kind(&self, codes: RangeInclusive<f32>) -> TensorType {
        let is_half = |&scale: &f32| scale.is_finite() && f16::from_f32(scale).to_f32() == scale;
        let is_one_group = |block: &[usize]| block.len() == BLOCK && block.iter().all(|&group| group == block[0]);
        if !self.of_column.chunks(BLOCK).all(is_one_group) || !self.scales.iter().all(is_half) {
            return TensorType::F32;
        }
        let holds =
            |least: f32, zero: f32| zero.fract() == 0.0 && codes.start() - zero >= least && codes.end() - zero < -least;
        let fits = |&(_, least): &(TensorType, f32)| self.zeros.iter().all(|&zero| holds(least, zero));
        INTEGER_TYPES.into_iter().find(fits).map_or(TensorType::F32, |(kind, _)| kind)
    }

    /// The matrix in F32, or in its [exact kind](Self::exact_kind). `codes_of` gives the codes of a row.
    pub fn decode(&self, kind: TensorType, rows: usize, mut codes_of: impl FnMut(usize, &mut [f32])) -> Vec<u8> {
        let mut codes = vec![0.0; self.of_column.len()];
        let mut bytes = Vec::with_capacity(rows * codes.len() / kind.block_values() * kind.block_bytes());
        for row in 0..rows {
            let first = row / self.height * self.count;
            let (scales, zeros) = (&self.scales[first..][..self.count], &self.zeros[first..][..self.count]);
            codes_of(row, &mut codes);
            if kind == TensorType::F32 {
                for (code, &group) in codes.iter_mut().zip(&self.of_column) {
                    *code = (*code - zeros[group]) * scales[group];
                }
                bytes.extend_from_slice(bytemuck::cast_slice(&codes));
                continue;
            }
            for (codes, &group) in codes.as_chunks::<BLOCK>().0.iter().zip(self.of_column.iter().step_by(BLOCK)) {
                bytes.extend(f16::from_f32(scales[group]).to_le_bytes());
                write_integers(kind, codes.map(|code| (code - zeros[group]) as i8), &mut bytes);
            }
        }
        bytes
    }
}

/// The part of a block that follows its scale.
fn write_integers(kind: TensorType, integers: [i8; BLOCK], bytes: &mut Vec<u8>) {
    if kind == TensorType::Q8_0 {
        return bytes.extend(integers.map(i8::cast_unsigned));
    }
    let has_high_bits = kind == TensorType::Q5_0;
    let codes = integers.map(|integer| (integer + if has_high_bits { 16 } else { 8 }).cast_unsigned());
    if has_high_bits {
        bytes.extend(codes.iter().rev().fold(0_u32, |bits, code| bits << 1 | u32::from(code >> 4)).to_le_bytes());
    }
    bytes.extend((0..16).map(|index| codes[index] & 15 | codes[index + 16] << 4));
}

/// The type that holds every matrix of a stack, given the exact kind of each.
pub(super) fn common_kind(kinds: impl Iterator<Item = Result<TensorType>>) -> Result<TensorType> {
    let kinds = kinds.collect::<Result<Vec<_>>>()?;
    let bits = |kind: &TensorType| kind.block_bytes() * BLOCK / kind.block_values();
    Ok(kinds.into_iter().max_by_key(bits).unwrap_or(TensorType::F32))
}

/// The `[rows, columns]` that share a scale, where a `matrix` has a `grid` of them.
///
/// The last block of a row or column may be partial, so the shapes alone decide only if no configured size fits.
pub(super) fn block_for(matrix: [usize; 2], grid: [usize; 2], configured: &[[usize; 2]]) -> Option<[usize; 2]> {
    let fits = |block: &[usize; 2]| [0, 1].map(|axis| matrix[axis].div_ceil(block[axis])) == grid;
    let mut fitting = configured.iter().map(|block| [0, 1].map(|axis| block[axis].min(matrix[axis]))).filter(fits);
    match fitting.next() {
        Some(block) => fitting.all(|other| other == block).then_some(block),
        None if (0..2).all(|axis| matrix[axis].is_multiple_of(grid[axis])) => {
            Some([0, 1].map(|axis| matrix[axis] / grid[axis]))
        }
        None => None,
    }
}

/// Each column's group: as `order` lists them, or else in runs of `width`.
pub(super) fn columns(order: Option<&SafeTensor>, inputs: usize, width: usize, count: usize) -> Result<Vec<usize>> {
    let Some(order) = order else { return Ok((0..inputs).map(|column| column / width).collect()) };
    let groups = numbers::indices(order)?;
    if groups.len() == inputs && groups.iter().all(|&group| group < count) { Ok(groups) } else { Err(misfit(order)) }
}

impl ScaleGrid {
    /// `weight` is the shape of the matrix, or of the stack.
    pub fn new(tensor: SafeTensor, order: Option<SafeTensor>, weight: &[usize], blocks: &[[usize; 2]]) -> Result<Self> {
        let (matrix, of_matrix) = match (weight, &tensor.shape[..]) {
            (&[outputs, inputs] | &[_, outputs, inputs], _) if tensor.count() == 1 => ([outputs, inputs], &[][..]),
            (&[outputs, inputs], shape) => ([outputs, inputs], shape),
            (&[experts, outputs, inputs], [first, shape @ ..]) if *first == experts => ([outputs, inputs], shape),
            _ => return Err(misfit(&tensor)),
        };
        let shape = match *of_matrix {
            [] => [1, 1],
            [rows] => [rows, 1],
            // ModelOpt shapes its scales for broadcasting.
            [rows, columns] | [rows, 1, columns, 1] => [rows, columns],
            _ => return Err(misfit(&tensor)),
        };
        let block = block_for(matrix, shape, blocks).ok_or_else(|| misfit(&tensor))?;
        // An order of -1 throughout was never filled in.
        let order = order.filter(|order| order.bytes().iter().any(|&byte| byte != 0xFF));
        Ok(Self { tensor, shape, block, inputs: matrix[1], order })
    }

    /// The number of scales, over all matrices.
    pub fn count(&self) -> usize {
        self.tensor.count()
    }

    /// One matrix's share of `tensor`, which has a number for each scale.
    pub fn share(&self, tensor: &SafeTensor, index: usize) -> Result<Vec<f32>> {
        let length = self.shape[0] * self.shape[1];
        let first = index * length % self.count();
        if tensor.count() == self.count() {
            numbers::floats(tensor, first..first + length)
        } else {
            Err(misfit(tensor))
        }
    }

    /// One matrix's groups, all with the same zero point.
    pub fn groups(&self, index: usize, zero: f32) -> Result<Groups> {
        let ([height, width], count, scales) = (self.block, self.shape[1], self.share(&self.tensor, index)?);
        let of_column = columns(self.order.as_ref(), self.inputs, width, count)?;
        Ok(Groups { height, count, of_column, zeros: vec![zero; scales.len()], scales })
    }
}
