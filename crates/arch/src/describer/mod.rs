//! The vocabulary in which families are written.
//!
//! Every method takes a GGUF name first and a transformers name second. It reads from whichever of the two the
//! source has, and records the value under both. This file holds the settings; tensors, rotary embeddings and
//! whole parts of a layer have files of their own.

mod parts;
pub(crate) mod predictor;
mod rope;
mod setting;
mod tensors;

use std::collections::HashSet;

use packwise_gguf::{Gguf, Metadata, Value};
use serde_json::{Map, Value as Json};

pub(crate) use self::parts::{AttentionStyle, ExpertSizes, Heads};
pub(crate) use self::rope::RopeStyle;
pub(crate) use self::setting::Setting;
use crate::blueprint::{Pooling, Rope};
use crate::checkpoint::Checkpoint;
use crate::families::{Class, Family};
use crate::{Blueprint, Description, Link, POOLING_SETTINGS, Result, Values};

const MAX_LAYERS: usize = 1024;

/// Starts of keys that do not change what a text model computes.
const HARMLESS_KEYS: &[&str] =
    &["vocab_size", "vision.", "vision_", "audio.", "mm.", "image_", "attention.layer_norm_", "rope.scaling.finetuned"];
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
    family: &'static Family,
    class: &'static Class,
    wants_predictor: bool,
    asked: HashSet<String>,
    /// What precedes the names of tensors and of parameters in the present layer.
    scope: (String, String),
    metadata: Metadata,
    config: Map<String, Json>,
    links: Vec<Link>,
    generated: Vec<(String, Vec<f32>)>,
    idle: Vec<String>,
    ropes: Vec<Rope>,
}

impl<'a> Describer<'a> {
    pub fn run(family: &'static Family, class: &'static Class, source: Source<'a>) -> Result<Description> {
        Self::describe(family, class, source, false)
    }

    /// Describes the source's prediction block, if it has one that the family knows.
    pub fn run_predictor(
        family: &'static Family,
        class: &'static Class,
        source: Source<'a>,
    ) -> Result<Option<Description>> {
        let description = Self::describe(family, class, source, true)?;
        Ok(description.blueprint.embedding.junction.is_some().then_some(description))
    }

    fn describe(
        family: &'static Family,
        class: &'static Class,
        source: Source<'a>,
        wants_predictor: bool,
    ) -> Result<Description> {
        let mut describer = Self {
            layers: 0,
            hidden: 0,
            context: 0,
            vocabulary: 0,
            epsilon: 0.0,
            norm_values: Values::Same,
            source,
            family,
            class,
            wants_predictor,
            asked: HashSet::new(),
            scope: Default::default(),
            metadata: Metadata::from_iter([("general.architecture", Value::from(family.architecture))]),
            config: Map::new(),
            links: Vec::new(),
            generated: Vec::new(),
            idle: Vec::new(),
            ropes: Vec::new(),
        };
        let blueprint = (family.describe)(&mut describer)?;
        let pooling = describer.pooling(&blueprint)?;
        describer.stored("attention.causal").absent_or(blueprint.is_causal())?;
        describer.configured("is_causal").absent_or(blueprint.is_causal())?;
        describer.refuse_unequal_layers()?;
        describer.refuse_other_keys()?;
        let Self { class, links, config, metadata, generated, idle, ropes, .. } = describer;
        let blueprint = Blueprint { ropes, pooling, ..blueprint };
        Ok(Description {
            architecture: family.architecture,
            class,
            blueprint,
            links,
            config,
            metadata,
            generated,
            idle,
            adapter: Default::default(),
        })
    }

    pub fn reads_gguf(&self) -> bool {
        matches!(self.source, Source::Gguf(_))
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
    pub fn stored(&mut self, key: &str) -> Setting {
        let name = format!("{}.{key}", self.family.architecture);
        let value = if let Source::Gguf(file) = self.source { file.get(&name) } else { None };
        self.asked.insert(key.to_owned());
        Setting::from_gguf(name, value)
    }

    /// A setting of the config. Absent when the source is a GGUF file.
    pub fn configured(&self, name: &str) -> Setting {
        let value = if let Source::Checkpoint(checkpoint) = self.source { checkpoint.config.get(name) } else { None };
        Setting { name: format!("config.json's {name}"), value: value.cloned().unwrap_or_default() }
    }

    pub fn either(&mut self, key: &str, name: &str) -> Setting {
        if self.reads_gguf() { self.stored(key) } else { self.configured(name) }
    }

    pub fn store(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(format!("{}.{key}", self.family.architecture), value);
    }

    /// Stores a key that lacks the architecture's prefix.
    pub fn store_shared(&mut self, key: &str, value: impl Into<Value>) {
        self.metadata.set(key, value);
    }

    pub fn store_count(&mut self, key: &str, count: usize) {
        self.store(key, count as u32);
    }

    /// Stores one count for each layer, or a single one if they agree.
    pub fn store_counts(&mut self, key: &str, counts: &[usize]) {
        match counts {
            [first, rest @ ..] if rest.iter().all(|count| count == first) => self.store_count(key, *first),
            _ => self.store(key, counts.iter().map(|&count| count as i32).collect::<Vec<_>>()),
        }
    }

    pub fn configure(&mut self, name: &str, value: impl Into<Json>) {
        self.config.insert(name.into(), value.into());
    }

    pub fn count(&mut self, key: &str, name: &str) -> Result<usize> {
        self.count_or(key, name, None)
    }

    pub fn count_or(&mut self, key: &str, name: &str, default: impl Into<Option<usize>>) -> Result<usize> {
        let count = self.either(key, name).or_value(default.into()).count()?;
        self.store_count(key, count);
        self.configure(name, count);
        Ok(count)
    }

    /// A positive number, where zero or no value means that the feature is off.
    pub fn optional_number(&mut self, key: &str, name: &str) -> Result<Option<f32>> {
        let setting = self.either(key, name);
        let number = if setting.value.as_f64() == Some(0.0) { None } else { setting.optional(Setting::positive)? };
        if let Some(number) = number {
            self.store(key, number as f32);
        }
        self.configure(name, number);
        Ok(number.map(|number| number as f32))
    }

    /// A setting that GGUF cannot store, and which must therefore have this value.
    pub fn fixed(&mut self, name: &str, value: impl Into<Json>) -> Result<()> {
        let value = value.into();
        self.configured(name).absent_or(value.clone())?;
        self.configure(name, value);
        Ok(())
    }

    /// A switch in the config, which a file shows by holding `tensor`.
    pub fn switch(&mut self, tensor: &str, name: &str) -> Result<bool> {
        let on = self.configured(name).or_value(self.file_shape(tensor).is_some()).flag()?;
        self.configure(name, on);
        Ok(on)
    }

    /// Reads the sizes that every model has, and the RMS norms' epsilon, under their usual names.
    pub fn sizes(&mut self) -> Result<()> {
        self.sizes_named(["num_hidden_layers", "hidden_size", "max_position_embeddings"])?;
        self.norm_epsilon("attention.layer_norm_rms_epsilon", "rms_norm_eps")
    }

    pub fn sizes_named(&mut self, [layers, hidden, context]: [&str; 3]) -> Result<()> {
        // Blocks that draft further tokens are counted with the layers, and need not be in the file.
        let drafts = self.stored("nextn_predict_layers").count_or_zero()?.min(MAX_LAYERS);
        self.layers = self.either("block_count", layers).within(drafts + 1, MAX_LAYERS)? - drafts;
        self.idle.extend((0..drafts).map(|draft| format!("blk.{}.", self.layers + draft)));
        self.context = self.either("context_length", context).length()?;
        self.hidden = self.count("embedding_length", hidden)?;
        self.vocabulary = match self.source {
            Source::Gguf(_) => self.file_rows("token_embd.weight")?,
            Source::Checkpoint(_) => self.configured("vocab_size").count()?,
        };
        let sizes = [("block_count", layers, self.layers), ("context_length", context, self.context)];
        for (key, name, size) in sizes.into_iter().chain([("vocab_size", "vocab_size", self.vocabulary)]) {
            self.store_count(key, size);
            self.configure(name, size);
        }
        Ok(())
    }

    pub fn norm_epsilon(&mut self, key: &str, name: &str) -> Result<()> {
        let epsilon = self.either(key, name).positive()?;
        self.epsilon = epsilon as f32;
        self.store(key, self.epsilon);
        self.configure(name, epsilon);
        Ok(())
    }

    /// For each layer, whether the config's `layer_types` calls it `kind` and not `full_attention`.
    pub fn configured_layer_types(&self, kind: &str) -> Result<Option<Vec<bool>>> {
        let is_kind = |item: &Setting| match item.text()? {
            "full_attention" => Ok(false),
            other if other == kind => Ok(true),
            _ => Err(item.unsupported()),
        };
        self.configured("layer_types").optional(|types| types.list(self.layers, is_kind))
    }

    pub fn configure_layer_types(&mut self, kind: &str, layers: &[bool]) {
        let types: Json = layers.iter().map(|&is_kind| if is_kind { kind } else { "full_attention" }).collect();
        self.configure("layer_types", types);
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

    fn pooling(&mut self, blueprint: &Blueprint) -> Result<Option<Pooling>> {
        const MODES: [(Pooling, u32, &str, &str); 3] = [
            (Pooling::Mean, 1, "pooling_mode_mean_tokens", "mean"),
            (Pooling::First, 2, "pooling_mode_cls_token", "cls"),
            (Pooling::Last, 3, "pooling_mode_lasttoken", "lasttoken"),
        ];
        let setting = self.either("pooling_type", POOLING_SETTINGS);
        let switched_on = |mode: &str| {
            let modes = setting.value.as_object().into_iter().flatten();
            let on = modes.filter(|(name, value)| name.starts_with("pooling_mode_") && **value == true);
            on.map(|(name, _)| name).eq([mode])
        };
        let mode = if setting.is_set() && setting.value != 0 {
            let named = |&(_, id, switch, name): &(_, u32, _, &str)| {
                setting.value == id || switched_on(switch) || setting.value["pooling_mode"] == name
            };
            Some(MODES.into_iter().find(named).ok_or_else(|| setting.unsupported())?)
        } else {
            blueprint.head.is_none().then_some(MODES[0])
        };
        if let Some((_, id, ..)) = mode {
            self.store("pooling_type", id);
        }
        Ok(mode.map(|(pooling, ..)| pooling))
    }

    /// Any config can make its layers differ, and only some families look for that.
    fn refuse_unequal_layers(&self) -> Result<()> {
        let (overrides, types) = (self.configured("per_layer_config"), self.configured("layer_types"));
        if !self.config.contains_key("per_layer_config") {
            overrides.absent_or(Map::new())?;
        }
        if !self.config.contains_key("layer_types") {
            let slides = self.config.get("sliding_window").is_some_and(|window| !window.is_null());
            types.absent_or(vec![if slides { "sliding_attention" } else { "full_attention" }; self.layers])?;
        }
        Ok(())
    }

    fn refuse_other_keys(&self) -> Result<()> {
        let Source::Gguf(file) = self.source else { return Ok(()) };
        let prefix = format!("{}.", self.family.architecture);
        for (name, value) in file.metadata().iter() {
            let Some(key) = name.strip_prefix(&prefix) else { continue };
            let neutral = value.as_float() == Some(NEUTRAL_AT_ONE.contains(&key).into())
                || value.as_float() == Some(0.0)
                || *value == Value::Bool(false);
            if !neutral && !self.asked.contains(key) && !HARMLESS_KEYS.iter().any(|start| key.starts_with(start)) {
                return Err(Setting::from_gguf(name.to_owned(), Some(value)).unsupported());
            }
        }
        Ok(())
    }
}
