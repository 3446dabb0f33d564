//! The helpers with which families are written.
//!
//! Every method takes a GGUF name first and a transformers name second. It reads from whichever of the two the
//! source has, and records the value under both. This file holds the settings; tensors, RoPE and the usual
//! modules have files of their own.

mod experts;
mod mamba;
pub(crate) mod mtp;
mod ngrams;
mod parts;
mod pooled;
mod rope;
mod setting;
mod tensors;
mod tower;

use std::collections::HashSet;

use packwise_gguf::{Gguf, Metadata, Value};
use serde_json::{Map, Value as Json};

pub(crate) use self::experts::ExpertSizes;
pub(crate) use self::mamba::{MambaNames, MambaSizes};
pub(crate) use self::parts::{AttentionStyle, Heads};
pub(crate) use self::rope::RopeStyle;
pub(crate) use self::setting::Setting;
pub(crate) use self::tower::{MAX_SIDE, TowerSizes, channels_first};
use crate::blueprint::Rope;
use crate::checkpoint::Checkpoint;
use crate::families::{Class, Family};
use crate::projector::ProjectorFile;
use crate::{Blueprint, Constant, Description, Link, Result, Values, usual_settings};

const MAX_LAYERS: usize = 1024;
const MAX_STREAMS: usize = 64;

/// Prefixes of keys that do not change what a text model computes.
const HARMLESS_KEYS: &[&str] = &[
    "vocab_size",
    "vision.",
    "vision_",
    "audio.",
    "mm.",
    "image_",
    "spatial_merge_size",
    "attention.layer_norm_",
    "rope.scaling.finetuned",
    // Text has the same position on every axis of M-RoPE.
    "rope.dimension_sections",
    "rope.mrope_",
    "mrope_sections",
    // These describe a classifier's head, and converters write them for models without one too.
    "classifier.",
    // Whoever asks for an embedding says whether it is normalized.
    "normalize_embeddings",
];
/// Keys that change nothing at 1. Any other key that no family asked for is taken to change nothing at 0.
const NEUTRAL_AT_ONE: &[&str] = &["expert_weights_scale", "expert_group_count", "expert_group_used_count"];

#[derive(Clone, Copy)]
pub(crate) enum Source<'a> {
    Gguf(&'a Gguf),
    Checkpoint(&'a Checkpoint<'a>),
}

pub(crate) struct Describer<'a> {
    pub layers: usize,
    pub hidden: usize,
    pub context: usize,
    pub vocabulary: usize,
    /// The epsilon of every norm.
    pub epsilon: f32,
    /// What the file holds for a norm's weight.
    pub norm_values: Values,

    source: Source<'a>,
    /// For a tower in a file: how the file names things, and the language model if that is known.
    layout: Option<&'a ProjectorFile<'a>>,
    model: Option<&'a Description>,
    architecture: &'static str,
    class: &'static Class,
    wants_mtp: bool,
    /// Whether a checkpoint numbers its MTP block as one more layer.
    mtp_follows_layers: bool,
    /// Settings that take the place of the config's.
    config_overrides: Map<String, Json>,
    /// A file's own keys, under their usual names.
    file_settings: Metadata,
    read_keys: HashSet<String>,
    /// The prefixes of tensor names and of parameter names in the current layer.
    scope: (String, String),
    metadata: Metadata,
    config: Map<String, Json>,
    links: Vec<Link>,
    generated: Vec<(String, Vec<f32>)>,
    constants: Vec<Constant>,
    ignored: Vec<String>,
    ropes: Vec<Rope>,
}

impl<'a> Describer<'a> {
    pub fn run(family: &'static Family, class: &'static Class, source: Source<'a>) -> Result<Description> {
        Self::describe(family, class, source, false)
    }

    /// Describes the source's MTP block, if it has one that the family knows.
    pub fn run_mtp(family: &'static Family, class: &'static Class, source: Source<'a>) -> Result<Option<Description>> {
        let description = Self::describe(family, class, source, true)?;
        Ok(description.blueprint.embedding.mtp_input.is_some().then_some(description))
    }

    fn new(architecture: &'static str, class: &'static Class, source: Source<'a>, file_settings: Metadata) -> Self {
        Self {
            layers: 0,
            hidden: 0,
            context: 0,
            vocabulary: 0,
            epsilon: 0.0,
            norm_values: Values::Same,
            source,
            layout: None,
            model: None,
            architecture,
            class,
            wants_mtp: false,
            mtp_follows_layers: false,
            config_overrides: Map::new(),
            file_settings,
            read_keys: HashSet::new(),
            scope: Default::default(),
            metadata: Metadata::from_iter([("general.architecture", Value::from(architecture))]),
            config: Map::new(),
            links: Vec::new(),
            generated: Vec::new(),
            constants: Vec::new(),
            ignored: Vec::new(),
            ropes: Vec::new(),
        }
    }

    fn describe(
        family: &'static Family,
        class: &'static Class,
        source: Source<'a>,
        wants_mtp: bool,
    ) -> Result<Description> {
        let file_settings = if let Source::Gguf(file) = source { usual_settings(file) } else { Metadata::new() };
        let mut describer = Self { wants_mtp, ..Self::new(family.architecture, class, source, file_settings) };
        let blueprint = (family.describe)(&mut describer)?;
        let blueprint = describer.pooled(blueprint)?;
        describer.gguf_value("attention.causal").require_absent_or(blueprint.is_causal())?;
        describer.config_value("is_causal").require_absent_or(blueprint.is_causal())?;
        describer.refuse_unequal_layers()?;
        describer.gguf_value("rope.section_order").require_absent_or("tyxz")?;
        if !describer.read_keys.contains("rope.freq_base_swa") {
            let base = describer.gguf_value("rope.freq_base").value;
            describer.gguf_value("rope.freq_base_swa").require_absent_or(base)?;
        }
        describer.finish(blueprint, HARMLESS_KEYS)
    }

    /// Refuses the keys that were not read, but for those with a `harmless` prefix.
    fn finish(self, blueprint: Blueprint, harmless: &[&str]) -> Result<Description> {
        self.refuse_other_keys(harmless)?;
        let Self { architecture, class, links, config, metadata, generated, constants, ignored, ropes, .. } = self;
        let blueprint = Blueprint { ropes, ..blueprint };
        Ok(Description {
            architecture,
            class,
            blueprint,
            links,
            config,
            metadata,
            generated,
            constants,
            ignored,
            adapter: Default::default(),
        })
    }

    pub fn reads_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
    }

    /// Whether the source is a model in memory. Its parameters are then described whole, even where a file splits them.
    pub fn is_live(&self) -> bool {
        matches!(self.source, Source::Checkpoint(checkpoint) if checkpoint.is_live)
    }

    /// Chooses the architecture that a checkpoint converts to, before any key is stored. A file has made its own choice.
    pub fn choose_architecture(&mut self, architecture: &'static str) {
        if !self.reads_gguf() {
            self.architecture = architecture;
            self.metadata.set("general.architecture", architecture);
        }
    }

    /// Whether the source is a checkpoint of this class.
    pub fn is_class(&self, class: &Class) -> bool {
        !self.reads_gguf() && self.class.model_type == class.model_type
    }

    /// Chooses among the family's classes. A checkpoint has made its own choice.
    pub fn choose_class(&mut self, class: &'static Class) {
        if self.reads_gguf() {
            self.class = class;
        }
    }

    /// A key of the file, without the architecture's prefix. Absent when the source is a checkpoint.
    pub fn gguf_value(&mut self, key: &str) -> Setting {
        let name = format!("{}.{key}", self.architecture);
        let value = self.file_settings.get(&name);
        self.read_keys.insert(key.to_owned());
        Setting::from_gguf(name, value)
    }

    /// Takes a file that lacks this key to have this value.
    pub fn gguf_default(&mut self, key: &str, value: impl Into<Value>) {
        let name = format!("{}.{key}", self.architecture);
        if self.reads_gguf() && self.file_settings.get(&name).is_none() {
            self.file_settings.set(name, value);
        }
    }

    /// A setting of the config. Absent when the source is a GGUF file.
    pub fn config_value(&self, name: &str) -> Setting {
        let value = if let Source::Checkpoint(checkpoint) = self.source {
            self.config_overrides.get(name).or(checkpoint.config.get(name))
        } else {
            None
        };
        let name = match name.strip_prefix("image_processor.") {
            Some(name) => format!("preprocessor_config.json's {name}"),
            None => format!("config.json's {name}"),
        };
        Setting { name, value: value.cloned().unwrap_or_default() }
    }

    /// Takes the config to have this value, which its class derives from other settings.
    pub fn override_config(&mut self, name: &str, value: impl Into<Json>) {
        self.config_overrides.insert(name.into(), value.into());
    }

    /// Takes a setting from another name for it, if the config has that.
    pub fn config_alias(&mut self, name: &str, alias: &str) {
        let alias = self.config_value(alias);
        if alias.is_set() {
            self.override_config(name, alias.value);
        }
    }

    /// Accepts keys that a file may have although no layer depends on them.
    pub fn ignore_keys(&mut self, keys: &[&str]) {
        self.read_keys.extend(keys.iter().map(|&key| key.to_owned()));
    }

    pub fn setting(&mut self, key: &str, name: &str) -> Setting {
        if self.reads_gguf() { self.gguf_value(key) } else { self.config_value(name) }
    }

    pub fn set_gguf(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.architecture), value);
    }

    /// Stores a key that lacks the architecture's prefix.
    pub fn set_gguf_unprefixed(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(key, value);
    }

    pub fn set_gguf_count(&mut self, key: &str, count: usize) {
        self.set_gguf(key, count as u32);
    }

    /// Stores one count for each layer, or a single one if they agree.
    pub fn set_gguf_counts(&mut self, key: &str, counts: &[usize]) {
        match counts {
            [first, rest @ ..] if rest.iter().all(|count| count == first) => self.set_gguf_count(key, *first),
            _ => self.set_gguf(key, counts.iter().map(|&count| count as i32).collect::<Vec<_>>()),
        }
    }

    pub fn set_config(&mut self, name: &str, value: impl Into<Json>) {
        self.config.insert(name.into(), value.into());
    }

    pub fn unset_config(&mut self, name: &str) {
        self.config.shift_remove(name);
    }

    pub fn count(&mut self, key: &str, name: &str) -> Result<usize> {
        self.count_or(key, name, None)
    }

    pub fn count_or(&mut self, key: &str, name: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        let count = self.setting(key, name).or_value(default.into()).count()?;
        self.set_gguf_count(key, count);
        self.set_config(name, count);
        Ok(count)
    }

    /// A positive number, where zero or no value means that the feature is off.
    pub fn optional_number(&mut self, key: &str, name: &str) -> Result<Option<f32>> {
        let setting = self.setting(key, name);
        let number = if setting.value.as_f64() == Some(0.0) { None } else { setting.optional(Setting::positive)? };
        if let Some(number) = number {
            self.set_gguf(key, number as f32);
        }
        self.set_config(name, number);
        Ok(number.map(|number| number as f32))
    }

    /// A positive factor. In a file, 0 or no value stands for `default`.
    pub fn factor(&mut self, key: &str, name: &str, default: f64) -> Result<f32> {
        let setting = self.setting(key, name).or_value(default);
        let factor =
            if self.reads_gguf() && setting.value.as_f64() == Some(0.0) { default } else { setting.positive()? };
        self.set_gguf(key, factor as f32);
        self.set_config(name, factor);
        Ok(factor as f32)
    }

    /// A setting that GGUF cannot store, and which must therefore have this value.
    pub fn require_config(&mut self, name: &str, value: impl Into<Json>) -> Result<()> {
        let value = value.into();
        self.config_value(name).require_absent_or(value.clone())?;
        self.set_config(name, value);
        Ok(())
    }

    /// A boolean in the config. For a GGUF file, it is whether `tensor` is present.
    pub fn flag_or_tensor(&mut self, tensor: &str, name: &str) -> Result<bool> {
        let on = self.config_value(name).or_value(self.file_holds(tensor)).flag()?;
        self.set_config(name, on);
        Ok(on)
    }

    /// Reads the sizes that every model has, and the RMS norms' epsilon, under their usual names.
    pub fn sizes(&mut self) -> Result<()> {
        self.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
        self.norm_epsilon("attention.layer_norm_rms_epsilon", "rms_norm_eps")
    }

    pub fn sizes_named(&mut self, [layers, hidden, context]: [&str; 3]) -> Result<()> {
        // MTP blocks are counted with the layers, and need not be in the file.
        let mtp_layers = self.gguf_value("nextn_predict_layers").count_or_zero()?.min(MAX_LAYERS);
        self.layers = self.setting("block_count", layers).within(mtp_layers + 1, MAX_LAYERS)? - mtp_layers;
        self.ignored.extend((0..mtp_layers).map(|draft| format!("blk.{}.", self.layers + draft)));
        self.context = self.setting("context_length", context).length()?;
        self.hidden = self.count("embedding_length", hidden)?;
        self.vocabulary = match self.source {
            Source::Gguf(_) => self.file_rows("token_embd.weight")?,
            Source::Checkpoint(_) => self.config_value("vocab_size").count()?,
        };
        let sizes = [("block_count", layers, self.layers), ("context_length", context, self.context)];
        for (key, name, size) in sizes.into_iter().chain([("vocab_size", "vocab_size", self.vocabulary)]) {
            self.set_gguf_count(key, size);
            self.set_config(name, size);
        }
        Ok(())
    }

    /// The number of residual streams of a model with hyper-connections.
    pub fn streams(&mut self, name: &str) -> Result<usize> {
        self.setting("hyper_connection.count", name).within(2, MAX_STREAMS)?;
        let streams = self.count("hyper_connection.count", name)?;
        // Here this key is the width of all streams, and not that of a pooled embedding.
        self.gguf_value("embedding_length_out").require_absent_or(streams * self.hidden)?;
        self.file_settings.remove(&format!("{}.embedding_length_out", self.architecture));
        Ok(streams)
    }

    pub fn norm_epsilon(&mut self, key: &str, name: &str) -> Result<()> {
        let epsilon = self.setting(key, name).positive()?;
        self.epsilon = epsilon as f32;
        self.set_gguf(key, self.epsilon);
        self.set_config(name, epsilon);
        Ok(())
    }

    /// For each layer, whether the config's `layer_types` calls it `kind` and not `full_attention`.
    pub fn config_layer_types(&self, kind: &str) -> Result<Option<Vec<bool>>> {
        let is_kind = |item: &Setting| match item.text()? {
            "full_attention" | "attention" => Ok(false),
            "mamba" if kind == "linear_attention" => Ok(true),
            other if other == kind => Ok(true),
            _ => Err(item.unsupported()),
        };
        self.config_value("layer_types").optional(|types| types.list(self.layers, is_kind))
    }

    pub fn set_config_layer_types(&mut self, kind: &str, layers: &[bool]) {
        let types: Json = layers.iter().map(|&is_kind| if is_kind { kind } else { "full_attention" }).collect();
        self.set_config("layer_types", types);
    }

    /// For each layer, whether a file gives this key the value 0 there. A list may go on with MTP blocks.
    pub fn gguf_zeros(&mut self, key: &str) -> Result<Vec<bool>> {
        let setting = self.gguf_value(key);
        let length = setting.value.as_array().map_or(0, Vec::len).max(self.layers);
        Ok(setting.per_layer(length, |count| Ok(count.value == 0))?[..self.layers].to_vec())
    }

    /// Stores `count` for the layers that have something, and 0 for the others.
    pub fn set_gguf_count_where(&mut self, key: &str, count: usize, has: impl Iterator<Item = bool>) {
        self.set_gguf_counts(key, &has.map(|has| if has { count } else { 0 }).collect::<Vec<_>>());
    }

    /// For each layer, true unless it is the last of a `period`.
    pub fn periodic(&self, period: usize) -> Vec<bool> {
        (1..=self.layers).map(|layer| layer % period != 0).collect()
    }

    /// The period for which [`Self::periodic`] gives this pattern.
    pub fn period_of(&self, pattern: &[bool]) -> Option<usize> {
        let period = pattern.iter().position(|&other| !other).unwrap_or(pattern.len()) + 1;
        (self.periodic(period) == pattern).then_some(period)
    }

    /// Refuses per-layer settings in a config, unless the family has read them.
    fn refuse_unequal_layers(&self) -> Result<()> {
        let (overrides, types) = (self.config_value("per_layer_config"), self.config_value("layer_types"));
        if !self.config.contains_key("per_layer_config") {
            overrides.require_absent_or(Map::new())?;
        }
        if !self.config.contains_key("layer_types") {
            let slides = self.config.get("sliding_window").is_some_and(|window| !window.is_null());
            types.require_absent_or(vec![if slides { "sliding_attention" } else { "full_attention" }; self.layers])?;
        }
        Ok(())
    }

    fn refuse_other_keys(&self, harmless: &[&str]) -> Result<()> {
        let prefix = format!("{}.", self.architecture);
        for (name, value) in self.file_settings.iter() {
            let Some(key) = name.strip_prefix(&prefix) else { continue };
            let neutral = value.as_float() == Some(NEUTRAL_AT_ONE.contains(&key).into())
                || value.as_float() == Some(0.0)
                || *value == Value::Bool(false);
            if !neutral && !self.read_keys.contains(key) && !harmless.iter().any(|start| key.starts_with(start)) {
                return Err(Setting::from_gguf(name.to_owned(), Some(value)).unsupported());
            }
        }
        Ok(())
    }
}
