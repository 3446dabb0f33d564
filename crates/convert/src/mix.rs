//! The named quantization mixes, such as Q4_K_M. A name means what it means in llama.cpp, so that files of one name
//! have the same size and types.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use packwise_arch::Blueprint;
use packwise_arch::blueprint::{Body, Layer};
use packwise_gguf::TensorInfo;
use packwise_gguf::TensorType::{self, *};
use packwise_kernels::Feedback;

use crate::{Source, Weight};

/// A type for most matrices, with more bits for those that usually need them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Mix {
    name: &'static str,
    base: TensorType,
    /// The value of `general.file_type`.
    pub(crate) file_type: u32,
}

const fn mix(name: &'static str, base: TensorType, file_type: u32) -> Mix {
    Mix { name, base, file_type }
}

const MIXES: &[Mix] = &[
    mix("F32", F32, 0),
    mix("F16", F16, 1),
    mix("BF16", BF16, 32),
    Mix::Q8_0,
    mix("Q6_K", Q6_K, 18),
    mix("Q5_K_M", Q5_K, 17),
    mix("Q5_K_S", Q5_K, 16),
    mix("Q5_1", Q5_1, 9),
    mix("Q5_0", Q5_0, 8),
    mix("Q4_K_M", Q4_K, 15),
    mix("Q4_K_S", Q4_K, 14),
    mix("Q4_1", Q4_1, 3),
    mix("Q4_0", Q4_0, 2),
    mix("IQ4_NL", IQ4_NL, 25),
    mix("IQ4_XS", IQ4_XS, 30),
    mix("Q3_K_L", Q3_K, 13),
    mix("Q3_K_M", Q3_K, 12),
    mix("Q3_K_S", Q3_K, 11),
    mix("IQ3_M", IQ3_S, 27),
    mix("IQ3_S", IQ3_S, 26),
    mix("IQ3_XS", IQ3_S, 22),
    mix("IQ3_XXS", IQ3_XXS, 23),
    mix("Q2_K", Q2_K, 10),
    mix("Q2_K_S", Q2_K, 21),
    mix("IQ2_M", IQ2_S, 29),
    mix("IQ2_S", IQ2_XS, 28),
    mix("IQ2_XS", IQ2_XS, 20),
    mix("IQ2_XXS", IQ2_XXS, 19),
    mix("Q2_0", Q2_0, 41),
    mix("Q1_0", Q1_0, 40),
];

/// A file's size is explained if it is this much more than that of its mix's main type.
const NOTABLE_GROWTH: f64 = 0.15;

/// What the choice of types depends on, apart from the tensor.
struct MixContext {
    layers: usize,
    /// Query heads for each KV head. The more there are, the less it costs to give `attn_v` more bits.
    gqa_ratio: usize,
    /// Mixtral's attention is a small share of the model.
    eight_experts: bool,
    four_or_more_experts: bool,
    has_imatrix: bool,
}

impl Mix {
    pub const Q8_0: Self = mix("Q8_0", Q8_0, 7);

    /// The mix for the projector of a model of this mix. A tower is small and suffers from fewer than eight bits.
    pub fn for_projector(self) -> Self {
        if self.base.block_values() == 1 { self } else { Self::Q8_0 }
    }

    /// The mix that is named for `kind`.
    pub(crate) fn mostly(kind: TensorType) -> Option<Self> {
        // The mix that is called IQ2_S is mostly of IQ2_XS.
        if kind == IQ2_S { "IQ2_M" } else { kind.name() }.parse().ok()
    }

    /// Whether it is of use only with an imatrix.
    #[doc(hidden)]
    pub fn needs_imatrix(self) -> bool {
        self.is_iq2() || matches!(self.name, "IQ3_XXS" | "IQ3_XS")
    }

    /// Whether its main type can be written with error feedback.
    #[doc(hidden)]
    pub fn takes_feedback(self) -> bool {
        Feedback::supports(self.base)
    }

    /// Why the file has more bits for each weight than the mix's name suggests, if it has many more.
    #[doc(hidden)]
    pub fn explain_size(self, source: &Source, tensors: &[TensorInfo]) -> Option<String> {
        let bits = |kind: TensorType| 8.0 * kind.block_bytes() as f64 / kind.block_values() as f64;
        let values = tensors.iter().map(TensorInfo::values).sum::<usize>() as f64;
        let (mut narrow, mut tables, mut favoured, mut lengths) = (0.0, 0.0, 0.0, BTreeSet::new());
        for (weight, info) in source.weights.iter().zip(tensors) {
            let added = (bits(info.kind()) - bits(self.base)) * info.values() as f64 / values;
            if weight.fixed_kind().is_some() || is_token_embedding(info.name()) || info.name() == "output.weight" {
                tables += added;
            } else if !info.row_len().is_multiple_of(self.base.block_values()) {
                narrow += added;
                lengths.insert(info.row_len().to_string());
            } else {
                favoured += added;
            }
        }
        let lengths = Vec::from_iter(lengths).join(" or ");
        let block = self.base.block_values();
        let causes = [
            (narrow, format!("larger types for rows of {lengths} values, which do not fill blocks of {block}")),
            (tables, "the embedding, the head and the norms".to_owned()),
            (favoured, "the matrices that the mix gives a larger type".to_owned()),
        ];
        let causes =
            causes.iter().filter(|(added, _)| *added >= 0.05).map(|(added, cause)| format!("{added:.2} for {cause}"));
        let is_notable = narrow + tables + favoured >= NOTABLE_GROWTH * bits(self.base);
        is_notable.then(|| {
            format!(
                "{} takes {:.2} bits per weight, and {self} adds {}",
                self.base,
                bits(self.base),
                causes.collect::<Vec<_>>().join("; ")
            )
        })
    }

    fn is_iq2(self) -> bool {
        matches!(self.base, IQ2_XXS | IQ2_XS | IQ2_S)
    }

    /// What an IQ2 mix gives the tensors that need more bits.
    fn above_iq2(self) -> TensorType {
        if matches!(self.name, "IQ2_S" | "IQ2_M") { IQ3_S } else { Q2_K }
    }

    /// A type for each of the source's weights.
    pub(crate) fn kinds(self, source: &Source, has_imatrix: bool) -> Vec<TensorType> {
        let blueprint = source.description.blueprint();
        let mut context = MixContext::new(blueprint, has_imatrix);
        context.layers += usize::from(source.weights.iter().any(|weight| source.is_mtp(weight)));
        let head = blueprint.head.map_or("token_embd.weight", |head| &source.description.links()[head.weight.0].tensor);
        let layer_tensors = source.weights.iter().filter_map(|weight| parse_layer_tensor(weight.info.name()));
        let mut value_layers: Vec<usize> =
            layer_tensors.filter(|(_, part)| is_attn_v(part)).map(|(at, _)| at).collect();
        value_layers.sort_unstable();

        let kind = |weight: &Weight| match parse_layer_tensor(weight.info.name()) {
            _ if self.base.block_values() == 1 => self.base,
            // These weights were trained in this type, so no other holds them as well.
            _ if matches!(weight.info.kind(), MXFP4 | NVFP4) => weight.info.kind(),
            _ if self.base == Q8_0 => Q8_0,
            _ if weight.info.name() == head => self.for_head(weight.info.row_len()),
            _ if is_token_embedding(weight.info.name()) => self.for_embedding(),
            Some((layer, part)) if is_attn_v(part) => {
                self.for_attn_v(&context, value_layers.partition_point(|&other| other < layer), value_layers.len())
            }
            Some((_, "attn_k")) if context.eight_experts && self.is_iq2() => Q4_K,
            Some((_, "attn_k")) if context.eight_experts => Q8_0,
            Some((_, "attn_q" | "attn_k")) if self.name == "IQ3_XS" => IQ3_XXS,
            Some((_, "attn_q" | "attn_k")) if self.name == "IQ3_XXS" => IQ2_S,
            Some((_, "attn_output")) => self.for_attn_output(&context),
            Some((layer, part)) if part.starts_with("ffn_down") => self.for_ffn_down(&context, layer),
            Some((layer, part)) if part.starts_with("ffn_gate") || part.starts_with("ffn_up") => {
                let is_inner = (context.layers / 8..7 * context.layers / 8).contains(&layer);
                if self.name == "IQ3_XS" && is_inner { IQ3_XXS } else { self.base }
            }
            _ => self.base,
        };
        // A quantized checkpoint's integers are not rounded again into a type that is no smaller.
        let keeps_integers = source.gguf.is_none() && source.quantization.is_some() && self.base.block_values() > 1;
        let kind = |weight: &Weight| {
            let (own, row_len) = (weight.info.kind(), weight.info.row_len());
            let chosen = weight.fixed_kind().unwrap_or_else(|| fallback_type(kind(weight), row_len));
            let is_no_larger = own.block_values() > 1 && own.row_bytes(row_len) <= chosen.row_bytes(row_len);
            if keeps_integers && is_no_larger { own } else { chosen }
        };
        source.weights.iter().map(kind).collect()
    }

    fn for_head(self, row_len: usize) -> TensorType {
        let is_small = self.is_iq2() || self.name == "IQ3_XXS";
        if is_small && row_len.is_multiple_of(Q5_K.block_values()) { Q5_K } else { Q6_K }
    }

    fn for_embedding(self) -> TensorType {
        match self.name {
            "Q2_0" => Q4_K,
            "IQ3_XXS" => IQ3_S,
            _ if self.is_iq2() => self.above_iq2(),
            _ => self.base,
        }
    }

    fn for_attn_v(self, context: &MixContext, index: usize, count: usize) -> TensorType {
        if self.is_iq2() {
            return if context.gqa_ratio >= 4 || context.four_or_more_experts { Q4_K } else { self.above_iq2() };
        }
        let kind = match self.name {
            _ if context.eight_experts => Q8_0,
            "Q2_K" | "Q2_K_S" | "IQ3_XXS" | "IQ3_XS" | "IQ3_S" if context.gqa_ratio >= 4 => Q4_K,
            "IQ3_M" => Q4_K,
            "Q2_K" => Q3_K,
            "Q3_K_M" if index >= 2 => Q4_K,
            "Q3_K_M" | "Q3_K_L" => Q5_K,
            "IQ4_NL" | "IQ4_XS" if context.gqa_ratio >= 4 => Q5_K,
            "Q4_K_S" if index < 4 => Q5_K,
            "Q4_K_M" | "Q5_K_M" if use_more_bits(index, count) => Q6_K,
            _ => self.base,
        };
        let like_llama_70b = context.layers == 80 && context.gqa_ratio > 1;
        if like_llama_70b && matches!(kind, Q3_K | Q4_K) { Q5_K } else { kind }
    }

    fn for_attn_output(self, context: &MixContext) -> TensorType {
        match (self.name, context.eight_experts) {
            ("Q2_K" | "Q3_K_S" | "Q3_K_M" | "Q4_K_S" | "Q4_K_M" | "IQ4_NL" | "IQ4_XS", true) => Q5_K,
            (_, true) if self.is_iq2() || matches!(self.base, IQ3_XXS | IQ3_S) => Q5_K,
            ("IQ2_S" | "IQ2_M" | "IQ3_XXS", false) => IQ3_S,
            ("Q2_K", false) => Q3_K,
            ("Q3_K_M" | "IQ3_M", false) => Q4_K,
            ("Q3_K_L", false) => Q5_K,
            _ => self.base,
        }
    }

    fn for_ffn_down(self, context: &MixContext, layer: usize) -> TensorType {
        let early = layer < context.layers / 8;
        match self.name {
            "Q2_K" => Q3_K,
            _ if self.is_iq2() && early => self.above_iq2(),
            "Q2_K_S" | "IQ3_M" if early => Q4_K,
            "IQ3_M" if context.eight_experts && use_more_bits(layer, context.layers) => Q4_K,
            "Q3_K_M" if layer >= context.layers / 16 => Q4_K,
            "Q3_K_M" | "Q3_K_L" => Q5_K,
            "IQ4_NL" | "IQ4_XS" if early && !context.has_imatrix => Q5_K,
            "Q4_0" if early && context.has_imatrix => Q4_1,
            "Q5_0" if early && context.has_imatrix => Q5_1,
            "Q4_K_S" if early => Q5_K,
            "Q4_K_M" | "Q5_K_M" if use_more_bits(layer, context.layers) => Q6_K,
            _ => self.base,
        }
    }
}

impl MixContext {
    fn new(blueprint: &Blueprint, has_imatrix: bool) -> Self {
        let attention = blueprint.layers.iter().find_map(Layer::attention);
        let gqa_ratio = attention.map(|attention| attention.heads / attention.kv_heads);
        let experts = blueprint.layers.iter().flat_map(Layer::bodies).find_map(|body| match body {
            Body::Experts(experts) => Some(experts.count),
            _ => None,
        });
        Self {
            layers: blueprint.layers.len(),
            gqa_ratio: gqa_ratio.unwrap_or(1),
            eight_experts: experts == Some(8),
            four_or_more_experts: experts >= Some(4),
            has_imatrix,
        }
    }
}

/// The layer and the part in `blk.LAYER.PART.weight`.
fn parse_layer_tensor(name: &str) -> Option<(usize, &str)> {
    let (layer, part) = name.strip_prefix("blk.")?.strip_suffix(".weight")?.split_once('.')?;
    Some((layer.parse().ok()?, part))
}

fn is_token_embedding(name: &str) -> bool {
    matches!(name, "token_embd.weight" | "per_layer_token_embd.weight")
}

fn is_attn_v(part: &str) -> bool {
    matches!(part, "attn_v" | "attn_qkv" | "attn_qkv_gate" | "attn_kv_b")
}

/// The first and the last eighth of the layers, and every third one between.
fn use_more_bits(index: usize, count: usize) -> bool {
    !(count / 8..7 * count / 8).contains(&index) || (index - count / 8) % 3 == 2
}

/// `kind`, or a type at least as good whose blocks fill rows of this length.
fn fallback_type(kind: TensorType, row_len: usize) -> TensorType {
    let narrow = match kind {
        Q1_0 | Q2_0 | Q2_K | Q3_K => Q4_0,
        IQ2_XXS | IQ2_XS | IQ2_S | IQ3_XXS | IQ3_S | IQ4_XS => IQ4_NL,
        Q4_K => Q5_0,
        Q5_K => Q5_1,
        _ => Q8_0,
    };
    [kind, narrow].into_iter().find(|kind| row_len.is_multiple_of(kind.block_values())).unwrap_or(F16)
}

impl FromStr for Mix {
    type Err = String;

    /// `Q3_K`, `Q4_K` and `Q5_K` stand for their medium mixes.
    fn from_str(name: &str) -> Result<Self, String> {
        let find = |name: &str| MIXES.iter().copied().find(|mix| mix.name.eq_ignore_ascii_case(name));
        let names = || MIXES.iter().map(|mix| mix.name).collect::<Vec<_>>().join(", ");
        find(name).or_else(|| find(&format!("{name}_M"))).ok_or_else(|| format!("the types are {}", names()))
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name)
    }
}
