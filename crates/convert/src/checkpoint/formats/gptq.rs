//! GPTQ, as AutoGPTQ and GPTQModel save it.
//!
//! Each output's codes are one bit stream down a column of `qweight`. `scales` is `[groups, outputs]`, and each row
//! of `qzeros` is a bit stream of one group's zero points. `g_idx` gives each input's group.

use packwise_gguf::TensorType;
use serde_json::Value as Json;

use super::groups::{self, Groups};
use super::numbers::{self, words_for};
use super::{Layout, Pieces, Quantization, misfit, size};
use crate::checkpoint::parameter::{Parameter, Quantized};
use crate::checkpoint::shards::SafeTensor;
use crate::{Error, Result};

const LAYOUTS: &[Layout] =
    &[Layout { codes: ".qweight", others: &[".qzeros", ".scales", ".g_idx"], parameter: ".weight", read }];

struct Gptq {
    shape: [usize; 2],
    kind: TensorType,
    bits: usize,
    group_size: usize,
    /// The first version of the format stores each zero point less one.
    is_v1: bool,
    codes: SafeTensor,
    zeros: SafeTensor,
    scales: SafeTensor,
    order: Option<SafeTensor>,
}

pub(super) fn settings(config: Json) -> Result<Quantization> {
    let mut gptq = Quantization::new("GPTQ", config, LAYOUTS);
    // `dynamic` gives other settings to the modules that match a pattern.
    let overrides = gptq.config["dynamic"].as_object().into_iter().flat_map(|patterns| patterns.values());
    for settings in [&gptq.config].into_iter().chain(overrides) {
        gptq.allow(settings, "bits", &["2", "3", "4", "8"])?;
        gptq.allow(settings, "pack_dtype", &["int32", "torch.int32"])?;
        for key in ["checkpoint_format", "format"] {
            gptq.allow(settings, key, &["gptq", "gptq_v2"])?;
        }
        for key in ["is_marlin_format", "rotation", "adapter"] {
            gptq.allow(settings, key, &[])?;
        }
        gptq.bits.extend(size(&settings["bits"]));
        gptq.blocks.extend(size(&settings["group_size"]).map(|size| [1, size]));
    }
    if gptq.bits.is_empty() {
        return Err(gptq.refusal("bits", &gptq.config["bits"]));
    }
    Ok(gptq)
}

fn read(pieces: &mut Pieces, settings: &Quantization) -> Result<Parameter> {
    let (codes, zeros, scales) = (pieces.take(".qweight")?, pieces.take(".qzeros")?, pieces.take(".scales")?);
    let ([words, outputs], [count, zero_words]) = (numbers::word_matrix(&codes)?, numbers::word_matrix(&zeros)?);
    if scales.shape != [count, outputs] {
        return Err(misfit(&scales));
    }
    let config = &settings.config;
    let is_reordered = config["desc_act"] == true && count > 1;
    let order = if is_reordered { Some(pieces.take(".g_idx")?) } else { pieces.optional(".g_idx") };
    let inputs_at = |bits: usize| order.as_ref().map_or(words * 32 / bits, SafeTensor::count);
    let fits = |&bits: &usize| words_for(outputs, bits) == zero_words && words_for(inputs_at(bits), bits) == words;
    let bits = settings.bits.iter().copied().find(fits).ok_or_else(|| misfit(&codes))?;
    let shape = [outputs, inputs_at(bits)];
    let group_size = match order {
        Some(_) => shape[1],
        None => groups::block_for(shape, [outputs, count], &settings.blocks).ok_or_else(|| misfit(&scales))?[1],
    };
    let format = config["format"].as_str().or(config["checkpoint_format"].as_str());
    let is_v1 = !format.is_some_and(|format| format.eq_ignore_ascii_case("gptq_v2"));

    let layer = Gptq { shape, kind: TensorType::F32, bits, group_size, is_v1, codes, zeros, scales, order };
    let groups = layer.groups()?;
    // Wrong zero points that are all alike come from the other version, or from the three-bit files of an older
    // GPTQModel. Others only mean that the config is mistaken about symmetry.
    let (middle, zeros) = ((1 << (bits - 1)) as f32, &groups.zeros);
    let is_suspect = bits == 3 || zeros.iter().all(|&zero| zero == zeros[0]);
    if config["sym"] == true && is_suspect && zeros.iter().any(|&zero| zero != middle) {
        let problem = "is not symmetric, though the config says so; its checkpoint_format (gptq or gptq_v2) or its sym \
                       is wrong";
        return Err(Error::tensor(&layer.zeros.name, problem));
    }
    Ok(Parameter::quantized(Gptq { kind: groups.exact_kind(0.0..=((1 << bits) - 1) as f32), ..layer }))
}

impl Gptq {
    fn groups(&self) -> Result<Groups> {
        let ([outputs, inputs], count, bits) = (self.shape, self.scales.shape[0], self.bits);
        // GPTQModel subtracts the ones from a whole word, so a zero point of 0 borrows from its neighbour. With three
        // bits it wraps each field by itself.
        let ones = if self.is_v1 && bits != 3 { u32::MAX / ((1 << bits) - 1) } else { 0 };
        let mut zeros = vec![0.0; count * outputs];
        for (zeros, row) in zeros.chunks_exact_mut(outputs).zip(self.zeros.bytes().chunks(4 * self.zeros.shape[1])) {
            numbers::unpack(numbers::words(row).map(|word| word.wrapping_add(ones)), bits, zeros);
        }
        if self.is_v1 && bits == 3 {
            zeros.iter_mut().for_each(|zero| *zero = if *zero == 7.0 { 0.0 } else { *zero + 1.0 });
        }
        self.zeros.release();
        Ok(Groups {
            height: 1,
            count,
            of_column: groups::columns(self.order.as_ref(), inputs, self.group_size, count)?,
            scales: numbers::transposed(&numbers::floats(&self.scales, 0..count * outputs)?, outputs),
            zeros: numbers::transposed(&zeros, outputs),
        })
    }
}

impl Quantized for Gptq {
    fn shape(&self) -> &[usize] {
        &self.shape
    }

    fn kind(&self) -> TensorType {
        self.kind
    }

    fn matrix(&self, _: usize) -> Result<Vec<u8>> {
        let (outputs, length) = (self.shape[0], self.codes.shape[0]);
        let streams = numbers::word_columns(self.codes.bytes(), outputs);
        self.codes.release();
        Ok(self.groups()?.decode(self.kind, outputs, |output, codes| {
            numbers::unpack(streams[output * length..][..length].iter().copied(), self.bits, codes);
        }))
    }

    fn has_fixed_axes(&self) -> bool {
        true
    }
}
