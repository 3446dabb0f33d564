//! Rotary position embeddings (RoPE) and their scalings.
//!
//! Both formats are read into [`RopeParameters`] and written from it. They differ most over per-frequency scalings, which
//! transformers computes from a few numbers and GGUF stores as a tensor of divisors.

use std::f64::consts::TAU;

use packwise_gguf::TensorType;
use serde_json::{Value as Json, json};

use super::setting::decimal;
use super::{Describer, Setting, Source};
use crate::blueprint::Rope;
use crate::description::{check_shape, shape_of};
use crate::{Error, Result};

const FACTORS: &str = "rope_freqs.weight";
const SHORT_FACTORS: &str = "rope_factors_short.weight";
const LONG_FACTORS: &str = "rope_factors_long.weight";
/// The frequency divisor with which GGUF marks a pair that is not rotated.
const NO_ROTATION: f32 = 1e30;

#[derive(Clone, Copy)]
pub(crate) struct RopeStyle {
    pub head_dim: usize,
    pub interleaved: bool,
    /// Whether the class can rotate only the first part of each head.
    pub partial: bool,
    /// Whether YaRN rounds the ends of its ramp to whole pairs, for a file that does not say.
    pub round_ramp: bool,
    /// The kind of layer, where the config has settings for each kind.
    pub layer_type: Option<&'static str>,
    /// Whether the model's scaling applies to it.
    pub scales: bool,
    /// The key of the base, if it is not the usual one.
    pub base_key: Option<&'static str>,
    /// The base, for a file that has none.
    pub base: f64,
    /// YaRN's `mscale` and `mscale_all_dim`, which give the magnitude that a file implies.
    pub mscales: [f64; 2],
}

impl RopeStyle {
    /// Pairs made of one value from each half of the head, as in transformers.
    pub fn halves(head_dim: usize) -> Self {
        Self {
            head_dim,
            interleaved: false,
            partial: false,
            round_ramp: true,
            layer_type: None,
            scales: true,
            base_key: None,
            base: 10_000.0,
            mscales: [1.0, 0.0],
        }
    }

    fn yarn_magnitude(self, scaling_factor: f64) -> f64 {
        yarn_mscale(scaling_factor, self.mscales[0]) / yarn_mscale(scaling_factor, self.mscales[1])
    }

    /// Sliding layers with a base of their own are never scaled, and their keys end in `_swa`.
    fn is_local(self) -> bool {
        self.layer_type == Some("sliding_attention")
    }

    fn is_unscaled(self) -> bool {
        self.is_local() || !self.scales
    }

    fn key_of_base(self) -> String {
        self.base_key.map_or_else(|| self.key("freq_base"), Into::into)
    }

    fn key(self, name: &str) -> String {
        format!("rope.{name}{}", if self.is_local() { "_swa" } else { "" })
    }
}

#[derive(Default)]
struct RopeParameters {
    base: f64,
    dims: usize,
    /// The factor by which the context is extended.
    scaling_factor: f64,
    /// YaRN's `beta_fast` and `beta_slow`: pairs with more rotations than the first over the original context are
    /// left alone, and those with fewer than the second are fully interpolated.
    ramp: Option<(f64, f64)>,
    round_ramp: bool,
    original_context: usize,
    magnitude: f64,
    /// A divisor for each frequency, and others for a context longer than the original.
    factors: Option<Vec<f32>>,
    long_factors: Option<Vec<f32>>,
}

impl Describer<'_> {
    /// Adds a RoPE, and returns the index by which layers refer to it.
    pub fn rope(&mut self, style: RopeStyle) -> Result<Option<usize>> {
        let rope = self.read_rope(style)?;
        self.ropes.push(rope);
        Ok(Some(self.ropes.len() - 1))
    }

    /// The index of a RoPE that is derived from another. It is added if it is new.
    pub fn add_rope(&mut self, rope: Rope) -> usize {
        self.ropes.iter().position(|known| *known == rope).unwrap_or_else(|| {
            self.ropes.push(rope);
            self.ropes.len() - 1
        })
    }

    pub fn added_rope(&self, index: usize) -> &Rope {
        &self.ropes[index]
    }

    /// Reads a RoPE's settings, without adding it.
    pub fn read_rope(&mut self, style: RopeStyle) -> Result<Rope> {
        let rope = if self.reads_gguf() { self.rope_from_gguf(style)? } else { self.rope_from_config(style)? };
        self.set_gguf_rope(&rope, style);
        let parameters = rope.parameters(style, self.context);
        match style.layer_type {
            Some(kind) => self.config.entry("rope_parameters").or_insert(json!({}))[kind] = parameters,
            None => self.set_config("rope_parameters", parameters),
        }
        let frequencies = |factors: &Option<_>| rope.frequencies(factors.as_deref());
        let long_context =
            rope.long_factors.is_some().then(|| (rope.original_context, frequencies(&rope.long_factors)));
        let (interleaved, magnitude) = (style.interleaved, rope.magnitude as f32);
        Ok(Rope {
            interleaved,
            frequencies: frequencies(&rope.factors),
            axes: vec![0; rope.dims / 2],
            long_context,
            magnitude,
            lag: 0,
        })
    }

    /// The config's RoPE settings, under their present or their older name.
    pub fn config_rope(&self) -> Setting {
        self.config_value("rope_scaling").or(self.config_value("rope_parameters"))
    }

    /// YaRN's `mscale` of this weight for the RoPE that [`Self::rope`] added, or `None` if that is not plain YaRN.
    pub fn yarn_mscale(&self, weight: f64) -> Option<f64> {
        let parameters = &self.config["rope_parameters"];
        let factor = parameters["factor"].as_f64().filter(|_| parameters["rope_type"] == "yarn")?;
        Some(yarn_mscale(factor, weight))
    }

    /// Adds to the `rope_parameters` that [`Self::rope`] wrote.
    pub fn set_config_rope(&mut self, name: &str, value: impl Into<Json>) {
        self.config["rope_parameters"][name] = value.into();
    }

    /// Makes the last RoPE an interleaved M-RoPE. Its pairs cycle through time, height and width until height and width
    /// have these numbers of pairs, and the rest are time's.
    pub fn interleave_rope_axes(&mut self, [height, width]: [usize; 2]) {
        let rope = self.ropes.last_mut().expect("the family has added a RoPE");
        for (pair, axis) in rope.axes.iter_mut().enumerate() {
            *axis = match pair % 3 {
                1 if pair / 3 < height => 1,
                2 if pair / 3 < width => 2,
                _ => 0,
            };
        }
    }

    /// The context that LongRoPE's short factors are for.
    pub fn original_context(&self) -> usize {
        self.ropes.iter().find_map(|rope| rope.long_context.as_ref()).map_or(self.context, |(length, _)| *length)
    }

    fn rope_from_gguf(&mut self, style: RopeStyle) -> Result<RopeParameters> {
        let base = self.gguf_value(&style.key_of_base()).or_value(style.base).positive()?;
        let dims = self.gguf_value(&style.key("dimension_count")).or_value(style.head_dim);
        let mut rope = RopeParameters::plain(base, checked_dims(dims.count()?, &dims, style)?, self.context);
        if style.is_unscaled() {
            return Ok(rope);
        }
        let legacy_factor = self.gguf_value("rope.scale_linear");
        let mut scaling = |key: &str| self.gguf_value(&format!("rope.scaling.{key}"));
        let (kind, factor) = (scaling("type").or_value("linear"), scaling("factor").or(legacy_factor).or_value(1));
        let original = scaling("original_context_length");
        if original.is_set() && original.value != 0 {
            rope.original_context = original.length()?;
        }
        rope.magnitude = scaling("attn_factor").or_value(1).positive()?;
        match kind.text()? {
            "none" => {}
            "linear" | "longrope" | "yarn" if factor.value.as_f64() == Some(0.0) => {}
            "linear" | "longrope" => rope.scaling_factor = factor.positive()?,
            "yarn" => {
                rope.scaling_factor = factor.positive()?;
                let (fast, slow) = (scaling("yarn_beta_fast").or_value(32), scaling("yarn_beta_slow").or_value(1));
                rope.ramp = Some((fast.positive()?, slow.positive()?));
                rope.round_ramp = scaling("yarn_truncate").or_value(style.round_ramp).flag()?;
                rope.magnitude *=
                    scaling("yarn_attn_factor").or_value(style.yarn_magnitude(rope.scaling_factor)).positive()?;
                scaling("yarn_ext_factor").require_absent_or(1)?;
            }
            _ => return Err(kind.unsupported()),
        }
        let pairs = rope.dims / 2;
        rope.long_factors = self.file_factors(LONG_FACTORS, pairs)?;
        let name = if rope.long_factors.is_some() { SHORT_FACTORS } else { FACTORS };
        rope.factors = self.file_factors(name, pairs)?;
        if rope.long_factors.is_some() && rope.factors.is_none() {
            return Err(Error::MissingTensor(name.into()));
        }
        Ok(rope)
    }

    fn file_factors(&self, name: &str, pairs: usize) -> Result<Option<Vec<f32>>> {
        let Source::Gguf(file) = self.source else { return Ok(None) };
        let Some(tensor) = file.tensor(name) else { return Ok(None) };
        check_shape(name, &shape_of(tensor), &[pairs])?;
        let factors: Vec<f32> = tensor.data().as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect();
        if tensor.kind() != TensorType::F32 || !factors.iter().all(|&factor| factor > 0.0 && factor.is_normal()) {
            return Err(Error::BadTensor { name: name.into(), problem: "must hold positive F32 numbers".into() });
        }
        Ok(Some(factors))
    }

    /// Reads `rope_parameters`, or the older `rope_scaling` with `rope_theta` beside it.
    fn rope_from_config(&self, style: RopeStyle) -> Result<RopeParameters> {
        let modern = self.config_value("rope_parameters");
        let modern = style.layer_type.map_or(modern.clone(), |kind| modern.field(kind));
        let (settings, outer_base) = match style.is_local() {
            true => (modern, self.config_value("rope_local_base_freq")),
            false => (self.config_value("rope_scaling").or(modern), self.config_value("rope_theta")),
        };
        let base = settings.field("rope_theta").or(outer_base).or_value(style.base).positive()?;
        let fraction =
            settings.field("partial_rotary_factor").or(self.config_value("partial_rotary_factor")).or_value(1);
        let rotated = (style.head_dim as f64 * fraction.positive()?) as usize;
        let kind = settings.field("rope_type").or(settings.field("type")).or_value("default");
        let dims = if kind.value == "proportional" { style.head_dim } else { rotated };
        let mut rope = RopeParameters::plain(base, checked_dims(dims, &fraction, style)?, self.context);

        let original = "original_max_position_embeddings";
        let original = self.config_value(original).or(settings.field(original)).or_value(self.context).length()?;
        rope.original_context = original;
        let number = |name| settings.field(name).positive();
        let implied_factor = || settings.field("factor").or_value(self.context as f64 / original as f64).positive();
        let attention_factor = |default: f64| settings.field("attention_factor").or_value(default).positive();
        match kind.text()? {
            "default" => {}
            _ if style.is_unscaled() => return Err(kind.unsupported()),
            "linear" => rope.scaling_factor = number("factor")?,
            "llama3" => {
                let band = (number("low_freq_factor")?, number("high_freq_factor")?);
                rope.factors = Some(rope.llama3_factors(number("factor")?, band, original));
            }
            "proportional" => {
                rope.scaling_factor = settings.field("factor").or_value(1).positive()?;
                rope.factors =
                    Some((0..dims / 2).map(|pair| if pair < rotated / 2 { 1.0 } else { NO_ROTATION }).collect());
            }
            "longrope" | "su" | "yarn" if settings.field("long_factor").is_set() => {
                let factors = |name| settings.field(name).list(dims / 2, |item| Ok(item.positive()? as f32));
                (rope.factors, rope.long_factors) = (Some(factors("short_factor")?), Some(factors("long_factor")?));
                let growth = libm::log(implied_factor()?.max(1.0)) / libm::log(original as f64);
                rope.magnitude = attention_factor((1.0 + growth).sqrt())?;
            }
            "yarn" => {
                rope.round_ramp = settings.field("truncate").or_value(true).flag()?;
                rope.scaling_factor = implied_factor()?;
                let beta = |name, default| settings.field(name).or_value(default).positive();
                rope.ramp = Some((beta("beta_fast", 32)?, beta("beta_slow", 1)?));
                let grown = |weight| yarn_mscale(rope.scaling_factor, weight);
                let weights = number("mscale").ok().zip(number("mscale_all_dim").ok());
                rope.magnitude = attention_factor(weights.map_or(grown(1.0), |(own, all)| grown(own) / grown(all)))?;
            }
            _ => return Err(kind.unsupported()),
        }
        Ok(rope)
    }

    fn set_gguf_rope(&mut self, rope: &RopeParameters, style: RopeStyle) {
        self.set_gguf(&style.key_of_base(), rope.base as f32);
        self.set_gguf_count(&style.key("dimension_count"), rope.dims);
        let mut magnitude = rope.magnitude;
        if rope.scaling_factor != 1.0 || rope.ramp.is_some() {
            self.set_gguf("rope.scaling.type", if rope.ramp.is_some() { "yarn" } else { "linear" });
            self.set_gguf("rope.scaling.factor", rope.scaling_factor as f32);
        }
        if let Some((fast, slow)) = rope.ramp {
            magnitude /= style.yarn_magnitude(rope.scaling_factor);
            self.set_gguf("rope.scaling.yarn_beta_fast", fast as f32);
            self.set_gguf("rope.scaling.yarn_beta_slow", slow as f32);
            if rope.round_ramp != style.round_ramp {
                self.set_gguf("rope.scaling.yarn_truncate", rope.round_ramp);
            }
        }
        if magnitude as f32 != 1.0 {
            self.set_gguf("rope.scaling.attn_factor", magnitude as f32);
        }
        if rope.ramp.is_some() || rope.long_factors.is_some() {
            self.set_gguf_count("rope.scaling.original_context_length", rope.original_context);
        }
        match (rope.factors.clone(), rope.long_factors.clone()) {
            (Some(short), Some(long)) => {
                self.set_gguf("rope.scaling.type", "longrope");
                self.generated.extend([(LONG_FACTORS.into(), long), (SHORT_FACTORS.into(), short)]);
            }
            (factors, _) => self.generated.extend(factors.map(|factors| (FACTORS.into(), factors))),
        }
    }
}

impl RopeParameters {
    fn plain(base: f64, dims: usize, context: usize) -> Self {
        Self { base, dims, scaling_factor: 1.0, original_context: context, magnitude: 1.0, ..Self::default() }
    }

    fn unscaled(&self) -> impl Iterator<Item = f64> {
        (0..self.dims / 2).map(|pair| libm::pow(self.base, -2.0 * pair as f64 / self.dims as f64))
    }

    /// What each frequency is divided by, through every scaling together.
    fn divisors(&self, factors: Option<&[f32]>) -> Vec<f64> {
        let correction_dim = |turns: f64| {
            self.dims as f64 * libm::log(self.original_context as f64 / (turns * TAU)) / (2.0 * libm::log(self.base))
        };
        let ramp = self.ramp.map(|(fast, slow)| {
            let (low, high) = (correction_dim(fast), correction_dim(slow));
            let (low, high) = if self.round_ramp { (low.floor(), high.ceil()) } else { (low, high) };
            (low.max(0.0), high.min(self.dims as f64 - 1.0))
        });
        let divisor = |pair: usize| {
            let stretched =
                ramp.map_or(1.0, |(low, high)| ((pair as f64 - low) / (high - low).max(0.001)).clamp(0.0, 1.0));
            factors.map_or(1.0, |factors| factors[pair].into()) / (1.0 - stretched + stretched / self.scaling_factor)
        };
        (0..self.dims / 2).map(divisor).collect()
    }

    fn frequencies(&self, factors: Option<&[f32]>) -> Vec<f32> {
        self.unscaled().zip(self.divisors(factors)).map(|(frequency, divisor)| (frequency / divisor) as f32).collect()
    }

    /// Llama 3 scales the pairs with fewer than `low` rotations over the original context, and none above `high`.
    fn llama3_factors(&self, scaling_factor: f64, (low, high): (f64, f64), original_context: usize) -> Vec<f32> {
        let factor = |frequency: f64| {
            let turns = original_context as f64 * frequency / TAU;
            let kept = if turns >= high { 1.0 } else { ((turns - low) / (high - low)).max(0.0) };
            (1.0 / (kept + (1.0 - kept) / scaling_factor)) as f32
        };
        self.unscaled().map(factor).collect()
    }

    /// `rope_parameters`, in the simplest form that gives the same angles.
    fn parameters(&self, style: RopeStyle, context: usize) -> Json {
        let original = self.original_context;
        let named = match (&self.factors, self.ramp) {
            (None, Some((fast, slow))) => Some(json!({
                "rope_type": "yarn", "factor": self.scaling_factor, "original_max_position_embeddings": original,
                "beta_fast": fast, "beta_slow": slow, "attention_factor": self.magnitude, "truncate": self.round_ramp,
            })),
            _ if self.magnitude != 1.0 || self.ramp.is_some() || self.long_factors.is_some() => None,
            (None, _) if self.scaling_factor == 1.0 => Some(json!({"rope_type": "default"})),
            (None, _) => Some(json!({"rope_type": "linear", "factor": self.scaling_factor})),
            (Some(factors), _) => self.as_proportional(factors).or_else(|| self.as_llama3(factors)),
        };
        // LongRoPE takes a divisor for each frequency, so it can stand for any scaling.
        let mut parameters = named.unwrap_or_else(|| {
            let (short, long) = (self.factors.as_deref(), self.long_factors.as_deref());
            json!({
                "rope_type": "longrope", "factor": (context as f64 / original as f64).max(1.0),
                "original_max_position_embeddings": original, "attention_factor": self.magnitude,
                "short_factor": self.divisors(short), "long_factor": self.divisors(long.or(short)),
            })
        });
        parameters["rope_theta"] = self.base.into();
        if style.partial {
            parameters["partial_rotary_factor"] = fraction(self.dims, style.head_dim).into();
        }
        parameters
    }

    fn as_proportional(&self, factors: &[f32]) -> Option<Json> {
        let rotated_pairs = factors.iter().position(|&factor| factor != 1.0)?;
        factors[rotated_pairs..].iter().all(|&factor| factor >= NO_ROTATION / 2.0).then(|| {
            let fraction = fraction(2 * rotated_pairs, self.dims);
            json!({"rope_type": "proportional", "factor": self.scaling_factor, "partial_rotary_factor": fraction})
        })
    }

    /// Recognizes the band that all Llama 3 models use, over an original context that is a power of two.
    fn as_llama3(&self, factors: &[f32]) -> Option<Json> {
        let scaling_factor = decimal(*factors.last().filter(|_| self.scaling_factor == 1.0)?);
        let original = (4..24).map(|power| 1 << power).find(|&original| {
            let expected = self.llama3_factors(scaling_factor, (1.0, 4.0), original);
            expected.iter().zip(factors).all(|(expected, found)| (expected / found - 1.0).abs() < 1e-5)
        })?;
        Some(json!({
            "rope_type": "llama3", "factor": scaling_factor, "low_freq_factor": 1.0, "high_freq_factor": 4.0,
            "original_max_position_embeddings": original,
        }))
    }
}

/// A fraction that gives `part` again when transformers multiplies by `whole` and rounds down.
fn fraction(part: usize, whole: usize) -> f64 {
    let fraction = part as f64 / whole as f64;
    if ((fraction * whole as f64) as usize) < part { fraction.next_up() } else { fraction }
}

fn yarn_mscale(scaling_factor: f64, weight: f64) -> f64 {
    1.0 + 0.1 * weight * libm::log(scaling_factor.max(1.0))
}

fn checked_dims(dims: usize, setting: &Setting, style: RopeStyle) -> Result<usize> {
    if dims == 0 || dims > style.head_dim || !dims.is_multiple_of(2) {
        return Err(setting.bad(format!("such that an even number of a head's {} values rotate", style.head_dim)));
    }
    if dims == style.head_dim || style.partial { Ok(dims) } else { Err(setting.unsupported()) }
}
