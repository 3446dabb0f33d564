//! AWQ in AutoAWQ's GEMM packing.
//!
//! `qweight` is `[inputs, outputs / 8]` and `qzeros` is `[groups, outputs / 8]`, with eight outputs in a word.
//! `scales` is `[groups, outputs]`. The activation-aware scaling is already folded into the preceding norm or layer.

use packwise_gguf::TensorType;
use serde_json::Value as Json;

use super::groups::{self, Groups};
use super::{Layout, Pieces, Quantization, misfit, numbers, size};
use crate::Result;
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;

const LAYOUTS: &[Layout] = &[Layout { codes: ".qweight", others: &[".qzeros", ".scales"], parameter: ".weight", read }];

struct Awq {
    shape: [usize; 2],
    kind: TensorType,
    group_size: usize,
    codes: SafeTensor,
    zeros: SafeTensor,
    scales: SafeTensor,
}

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut awq = Quantization::new("AWQ", config, LAYOUTS);
    let config = &awq.config;
    for key in ["bits", "w_bit"] {
        awq.allow(config, key, &["4"])?;
    }
    for key in ["version", "format", "checkpoint_format"] {
        awq.allow(config, key, &["gemm"])?;
    }
    for key in ["rotation", "adapter"] {
        awq.allow(config, key, &[])?;
    }
    if config["backend"] == "llm-awq" {
        return Err(awq.refusal("backend", &config["backend"]));
    }
    awq.blocks.extend(size(&config["group_size"]).map(|size| [1, size]));
    Ok(awq)
}

fn read(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let (codes, zeros, scales) = (pieces.take(".qweight")?, pieces.take(".qzeros")?, pieces.take(".scales")?);
    let ([inputs, words], [count, zero_words]) = (numbers::word_matrix(&codes)?, numbers::word_matrix(&zeros)?);
    if zero_words != words {
        return Err(misfit(&zeros));
    }
    let shape = [8 * words, inputs];
    let block = groups::block_for(shape, [shape[0], count], &settings.blocks);
    let [_, group_size] = block.filter(|_| scales.shape == [count, shape[0]]).ok_or_else(|| misfit(&scales))?;
    let layer = Awq { shape, kind: TensorType::F32, group_size, codes, zeros, scales };
    Ok(Parameter::quantized(Awq { kind: layer.groups()?.exact_kind(0.0..=15.0), ..layer }))
}

/// One output's codes, from the columns of words. A word has its four even outputs first, and then the odd ones.
fn unpack(columns: &[u32], output: usize, codes: &mut [f32]) {
    let (words, shift) = (&columns[output / 8 * codes.len()..], 4 * (output % 8 / 2) + 16 * (output % 2));
    codes.iter_mut().zip(words).for_each(|(code, word)| *code = f32::from((word >> shift) as u8 & 15));
}

impl Awq {
    fn groups(&self) -> Result<Groups> {
        let ([outputs, inputs], count) = (self.shape, self.scales.shape[0]);
        let (columns, mut zeros) = (numbers::word_columns(self.zeros.bytes(), outputs / 8), vec![0.0; outputs * count]);
        zeros.chunks_exact_mut(count).enumerate().for_each(|(output, zeros)| unpack(&columns, output, zeros));
        self.zeros.release();
        let scales = numbers::transposed(&numbers::floats(&self.scales, 0..count * outputs)?, outputs);
        let of_column = groups::columns(None, inputs, self.group_size, count)?;
        Ok(Groups { height: 1, count, of_column, scales, zeros })
    }
}

impl Quantized for Awq {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn kind(&self) -> TensorType {
        self.kind
    }

    fn matrix(&self, _: usize) -> Result<Vec<u8>> {
        let columns = numbers::word_columns(self.codes.bytes(), self.shape[0] / 8);
        self.codes.release();
        Ok(self.groups()?.decode(self.kind, self.shape[0], |output, codes| unpack(&columns, output, codes)))
    }

    fn has_fixed_axes(&self) -> bool {
        true
    }
}
