//! Linear layers in ExLlamaV2's format.
//!
//! The inputs are reordered and cut into groups, each with its own bit width. For each output, a group's codes
//! are one little-endian bit stream that runs down the rows of `q_weight`. A value is
//! `(code - 2^(bits - 1)) * (s + 1)^2 * q_scale_max[group] / 256`, where `s` is a nibble of `q_scale`.

use std::ops::Range;

use safetensors::Dtype;

use super::{Layout, Pieces, Quantization, misfit, numbers};
use crate::Result;
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;

pub(super) const LAYOUT: Layout = Layout {
    codes: ".q_weight",
    others: &[".q_scale", ".q_scale_max", ".q_groups", ".q_invperm", ".q_perm"],
    parameter: ".weight",
    read,
};

struct Exl2 {
    /// `[outputs, inputs]`. The outputs are padded to a multiple of 32.
    shape: [usize; 2],
    /// `[rows of words, outputs]`
    codes: SafeTensor,
    /// `[groups, outputs / 8]`
    scales: SafeTensor,
    groups: Vec<Group>,
    /// The stored position of each input.
    positions: SafeTensor,
}

struct Group {
    bits: usize,
    first_word: usize,
    positions: Range<usize>,
    largest_scale: f32,
}

fn read(pieces: &mut Pieces, _: &Quantization) -> Result<Parameter> {
    let (codes, scales, table) = (pieces.take(".q_weight")?, pieces.take(".q_scale")?, pieces.take(".q_groups")?);
    let (largest, positions) = (pieces.take(".q_scale_max")?, pieces.take(".q_invperm")?);
    pieces.optional(".q_perm");

    let ([words, outputs], inputs) = (numbers::word_matrix(&codes)?, positions.count());
    let largest = numbers::floats(&largest, 0..largest.count())?;
    if scales.dtype != Dtype::I32 || scales.shape != [largest.len(), outputs / 8] || !outputs.is_multiple_of(8) {
        return Err(misfit(&scales));
    }
    if !is_permutation(&numbers::indices(&positions)?) {
        return Err(misfit(&positions));
    }
    let groups = read_groups(&numbers::indices(&table)?, &largest, words, inputs).ok_or_else(|| misfit(&table))?;
    Ok(Parameter::quantized(Exl2 { shape: [outputs, inputs], codes, scales, groups, positions }))
}

impl Quantized for Exl2 {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn matrix(&self, _: usize) -> Result<Vec<u8>> {
        let ([outputs, inputs], positions) = (self.shape, numbers::indices(&self.positions)?);
        let (streams, scales) = (numbers::word_columns(self.codes.bytes(), outputs), self.scales.bytes());
        let (mut row, mut bytes) = (vec![0.0; inputs], Vec::with_capacity(4 * outputs * inputs));
        for (output, words) in streams.chunks_exact(self.codes.shape[0]).enumerate() {
            for (index, group) in self.groups.iter().enumerate() {
                let root = f32::from(scales[(index * outputs + output) / 2] >> (output % 2 * 4) & 15) + 1.0;
                let (scale, zero) = (root * root * group.largest_scale / 256.0, (1 << (group.bits - 1)) as f32);
                let codes = &mut row[group.positions.clone()];
                numbers::unpack(words[group.first_word..].iter().copied(), group.bits, codes);
                codes.iter_mut().for_each(|code| *code = (*code - zero) * scale);
            }
            bytes.extend(positions.iter().flat_map(|&position| row[position].to_le_bytes()));
        }
        self.codes.release();
        self.scales.release();
        Ok(bytes)
    }

    fn has_fixed_axes(&self) -> bool {
        true
    }
}

fn is_permutation(order: &[usize]) -> bool {
    let mut seen = vec![false; order.len()];
    order.iter().all(|&index| seen.get_mut(index).is_some_and(|seen| !std::mem::replace(seen, true)))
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
