//! Linear layers in ExLlamaV2's format.
//!
//! The inputs are reordered and cut into groups, each with its own bit width. For each output, a group's codes
//! are one little-endian bit stream that runs down the rows of `q_weight`. A value is
//! `(code - 2^(bits - 1)) * (s + 1)^2 * q_scale_max[group] / 256`, where `s` is a nibble of `q_scale`.

use std::ops::Range;

use safetensors::Dtype;

use super::shards::SafeTensor;
use crate::{Error, Result, floats};

#[derive(Clone)]
pub(super) struct Exl2 {
    /// `[outputs, inputs]`
    pub shape: [usize; 2],
    /// `[rows of words, padded outputs]`
    codes: SafeTensor,
    /// `[groups, padded outputs / 8]`
    scales: SafeTensor,
    groups: Vec<Group>,
    /// The input that each stored position belongs to.
    inputs: Vec<usize>,
}

#[derive(Clone)]
struct Group {
    bits: usize,
    first_word: usize,
    positions: Range<usize>,
    largest_scale: f32,
}

impl Exl2 {
    /// `take` gives the layer's tensors by the last part of their names. `outputs` is their number before padding, if
    /// known.
    pub fn new(mut take: impl FnMut(&str) -> Result<SafeTensor>, outputs: Option<usize>) -> Result<Self> {
        let (codes, scales, table) = (take("q_weight")?, take("q_scale")?, take("q_groups")?);
        let (largest, order) = (take("q_scale_max")?, take("q_invperm")?);
        let malformed = |tensor: &SafeTensor| Error::tensor(&tensor.name, "does not fit the rest of its EXL2 layer");

        let (&[words, padded], Dtype::I32) = (&codes.shape[..], codes.dtype) else { return Err(malformed(&codes)) };
        let largest = floats(&largest.part(0, [largest.shape.iter().product(), 1])?)?;
        if scales.dtype != Dtype::I32 || scales.shape != [largest.len(), padded / 8] || !padded.is_multiple_of(8) {
            return Err(malformed(&scales));
        }
        let inputs = integers(&order).and_then(|order| invert(&order)).ok_or_else(|| malformed(&order))?;
        let groups = integers(&table).and_then(|table| read_groups(&table, &largest, words, inputs.len()));
        let groups = groups.ok_or_else(|| malformed(&table))?;
        let outputs = outputs.filter(|&outputs| outputs <= padded && padded - outputs < 32).unwrap_or(padded);
        Ok(Self { shape: [outputs, inputs.len()], codes, scales, groups, inputs })
    }

    pub fn values(&self) -> Vec<f32> {
        let ([outputs, width], padded) = (self.shape, self.codes.shape[1]);
        let (words, scales) = (self.codes.bytes().as_chunks::<4>().0, self.scales.bytes());
        let mut values = vec![0.0; outputs * width];
        for (output, row) in values.chunks_exact_mut(width).enumerate() {
            for (index, group) in self.groups.iter().enumerate() {
                let root = f32::from(scales[(index * padded + output) / 2] >> (output % 2 * 4) & 15) + 1.0;
                let (scale, zero) = (root * root * group.largest_scale / 256.0, (1 << (group.bits - 1)) as f32);
                let (mut stream, mut held, mut word) = (0_u64, 0, group.first_word);
                for &input in &self.inputs[group.positions.clone()] {
                    if held < group.bits {
                        stream |= u64::from(u32::from_le_bytes(words[word * padded + output])) << held;
                        (held, word) = (held + 32, word + 1);
                    }
                    row[input] = ((stream & ((1 << group.bits) - 1)) as f32 - zero) * scale;
                    (stream, held) = (stream >> group.bits, held - group.bits);
                }
            }
        }
        self.codes.release();
        values
    }
}

/// Both widths are read as unsigned, because indices over 32,767 are stored wrapped in 16 bits.
fn integers(tensor: &SafeTensor) -> Option<Vec<usize>> {
    let bytes = tensor.bytes();
    match tensor.dtype {
        Dtype::I16 => Some(bytes.as_chunks().0.iter().map(|&item| u16::from_le_bytes(item).into()).collect()),
        Dtype::I32 => Some(bytes.as_chunks().0.iter().map(|&item| u32::from_le_bytes(item) as usize).collect()),
        _ => None,
    }
}

/// The inverse of a permutation, or `None` if `order` is not one.
fn invert(order: &[usize]) -> Option<Vec<usize>> {
    let mut inverse = vec![None; order.len()];
    for (index, &position) in order.iter().enumerate() {
        *inverse.get_mut(position)? = Some(index);
    }
    inverse.into_iter().collect::<Option<Vec<_>>>().filter(|inverse| !inverse.is_empty())
}

/// `table` has each group's bit width and its first row of words. Only the last group may end inside a word.
fn read_groups(table: &[usize], largest: &[f32], words: usize, inputs: usize) -> Option<Vec<Group>> {
    if table.len() != 2 * largest.len() {
        return None;
    }
    let (mut groups, mut start) = (Vec::new(), 0);
    for (index, &largest_scale) in largest.iter().enumerate() {
        let (bits, first_word) = (Some(table[2 * index]).filter(|bits| (2..=8).contains(bits))?, table[2 * index + 1]);
        let end_word = Some(table.get(2 * index + 3).copied().unwrap_or(words)).filter(|&end| end <= words)?;
        let count = (end_word.checked_sub(first_word)?.checked_mul(32)? / bits).min(inputs - start);
        if (count * bits).div_ceil(32) != end_word - first_word {
            return None;
        }
        groups.push(Group { bits, first_word, positions: start..start + count, largest_scale });
        start += count;
    }
    (start == inputs).then_some(groups)
}
