//! The helpers with which vision towers are written.
//!
//! A key is named without its `clip.`. A setting is named by its place: `vision_config.NAME`, `image_processor.NAME`, or
//! plain `NAME` at the top of the config.

use serde_json::{Value as Json, json};

use super::setting::decimal;
use super::{Describer, Heads, Setting, Source};
use crate::blueprint::{
    Attention, Embedding, ImageAttention, ImageMarkup, ImageProcessing, Layer, Linear, Norm, PatchEmbedding,
    PatchPositions, PositionKind, Resample, Rope, Sizing, Tower,
};
use crate::families::Class;
use crate::families::towers::Projector;
use crate::projector::{ProjectorFile, nest};
use crate::{Blueprint, Description, Error, Order, Result, Role, Transform};

/// Prefixes of keys that do not change what a tower computes.
const HARMLESS_KEYS: &[&str] = &["has_", "audio.", "projector_type", "vision.projector_type"];
const CHANNELS: usize = 3;
const MAX_LAYERS: usize = 256;
const MAX_PATCH_SIZE: usize = 128;
const MAX_MERGE: usize = 16;
/// The longest side that a model may give an image or a tile.
pub(crate) const MAX_SIDE: usize = 8192;
/// Pillow's numbers for its filters, which transformers' settings use.
const RESAMPLES: [(u32, Resample); 3] = [(1, Resample::Lanczos), (2, Resample::Bilinear), (3, Resample::Bicubic)];

#[derive(Clone, Copy)]
pub(crate) struct TowerSizes {
    pub heads: Heads,
    /// The width of an MLP.
    pub width: usize,
    pub patch_size: usize,
}

impl TowerSizes {
    pub fn attention(self, qkv: [Linear; 3], output: Linear, rope: Option<usize>) -> Attention {
        Attention { causal: false, rope, ..self.heads.attention(qkv, output) }
    }
}

impl<'a> Describer<'a> {
    pub fn run_tower(
        projector: &'static Projector,
        class: &'static Class,
        source: Source<'a>,
        layout: Option<&'a ProjectorFile<'a>>,
        model: Option<&'a Description>,
    ) -> Result<Description> {
        let file_settings = layout.map(|layout| layout.settings.clone()).unwrap_or_default();
        let mut describer = Self { layout, model, ..Self::new("clip", class, source, file_settings) };
        describer.set_gguf_unprefixed("general.type", "mmproj");
        describer.set_gguf("has_vision_encoder", true);
        describer.set_gguf("projector_type", projector.name);
        let blueprint = (projector.describe)(&mut describer)?;
        describer.config = nest(std::mem::take(&mut describer.config));
        describer.finish(blueprint, HARMLESS_KEYS)
    }

    /// Whether the source is a language model's file, as Ollama writes it.
    pub fn is_bundled(&self) -> bool {
        self.layout.is_some_and(ProjectorFile::is_bundled)
    }

    pub fn model_has_per_layer_embeddings(&self) -> bool {
        self.model.is_some_and(|model| model.blueprint.embedding.per_layer.is_some())
    }

    /// A size in the config, which in a file is that of an axis of `tensor`.
    pub fn size_or_stored(&mut self, name: &str, tensor: &str, axis: usize) -> Result<usize> {
        let setting = match self.file_shape(tensor) {
            Some(shape) => Setting { name: format!("axis {axis} of {tensor}"), value: shape.get(axis).copied().into() },
            None if self.reads_gguf() => return Err(Error::MissingTensor(tensor.into())),
            None => self.config_value(name),
        };
        let size = setting.count()?;
        self.set_config(name, size);
        Ok(size)
    }

    /// A count from 1 to `most`.
    pub fn bounded(&mut self, key: &str, name: &str, default: impl Into<Option<usize>>, most: usize) -> Result<usize> {
        let default = default.into();
        self.setting(key, name).or_value(default).within(1, most)?;
        self.count_or(key, name, default)
    }

    pub fn switch(&mut self, key: &str, name: &str, default: bool) -> Result<bool> {
        let is_on = self.setting(key, name).or_value(default).flag()?;
        self.set_gguf(key, is_on);
        self.set_config(name, is_on);
        Ok(is_on)
    }

    /// `names` are those of the numbers of layers, heads and channels.
    pub fn tower_sizes(&mut self, names: [&str; 3]) -> Result<TowerSizes> {
        let [layers, heads, channels] = names.map(|name| format!("vision_config.{name}"));
        self.require_config(&channels, CHANNELS)?;
        self.layers = self.bounded("vision.block_count", &layers, None, MAX_LAYERS)?;
        self.hidden = self.count("vision.embedding_length", "vision_config.hidden_size")?;
        let query = self.count("vision.attention.head_count", &heads)?;
        // RoPE needs a pair for each of two axes.
        if !self.hidden.is_multiple_of(4 * query) {
            return Err(self.setting("vision.attention.head_count", &heads).bad("a divisor of a quarter of the width"));
        }
        let dim = self.hidden / query;
        self.gguf_value("vision.attention.head_count_kv").require_absent_or(query)?;
        self.gguf_value("vision.attention.head_dim").require_absent_or(dim)?;
        self.config_value("vision_config.num_key_value_heads").require_absent_or(query)?;
        self.config_value("vision_config.head_dim").require_absent_or(dim)?;

        // Some files have no key for this width and others a wrong one, so it is taken from the tensor.
        let width = self.size_or_stored("vision_config.intermediate_size", "v.blk.0.ffn_up.weight", 0)?;
        self.ignore_keys(&["vision.feed_forward_length"]);
        self.set_gguf_count("vision.feed_forward_length", width);
        Ok(TowerSizes { heads: Heads { query, kv: query, dim }, width, patch_size: self.patch_size()? })
    }

    pub fn patch_size(&mut self) -> Result<usize> {
        self.gguf_value("vision.num_channels").require_absent_or(CHANNELS)?;
        self.bounded("vision.patch_size", "vision_config.patch_size", None, MAX_PATCH_SIZE)
    }

    /// How many patches along a side become one token.
    pub fn merge(&mut self, key: &str, name: &str, default: usize) -> Result<usize> {
        self.bounded(key, name, default, MAX_MERGE)
    }

    /// Gives the norms an epsilon that transformers has no setting for.
    pub fn fixed_epsilon(&mut self, epsilon: f32) {
        self.ignore_keys(&["vision.attention.layer_norm_epsilon"]);
        self.set_gguf("vision.attention.layer_norm_epsilon", epsilon);
        self.epsilon = epsilon;
    }

    /// Requires an MLP's activation to be this kind of GELU.
    pub fn require_gelu(&mut self, name: &str, kind: &str) -> Result<()> {
        self.gguf_value("use_gelu").require_absent_or(true)?;
        self.set_gguf("use_gelu", true);
        self.require_config(name, kind)
    }

    /// The width of the language model. `last` is the tensor that has it on this axis.
    pub fn projection_width(&mut self, last: &str, axis: usize) -> Result<usize> {
        self.ignore_keys(&["vision.projection_dim"]);
        let width = self.size_or_stored("text_config.hidden_size", last, axis)?;
        self.unset_config("text_config.hidden_size");
        self.set_gguf_count("vision.projection_dim", width);
        Ok(width)
    }

    /// A RoPE whose first half of pairs turns with `axes[0]`, and whose second with `axes[1]`. Pair `n` of half `h` has
    /// the frequency `base ^ -exponent(h, n)`.
    pub fn axial_rope(
        &mut self,
        (head_dim, interleaved): (usize, bool),
        default_base: f64,
        axes: [usize; 2],
        exponent: impl Fn(usize, usize) -> f32,
    ) -> Result<Option<usize>> {
        let parameters = self.config_value("vision_config.rope_parameters");
        let kind = parameters.field("rope_type");
        kind.require_absent_or("axial").or_else(|_| kind.require_absent_or("default"))?;
        let configured = parameters.field("rope_theta").or(self.config_value("vision_config.rope_theta"));
        let base = self.gguf_value("vision.rope.freq_base").or(configured).or_value(default_base).positive()?;
        self.set_gguf("vision.rope.freq_base", base as f32);
        self.set_config("vision_config.rope_parameters", json!({"rope_type": "axial", "rope_theta": base}));
        let pairs = || (0..2).flat_map(|half| (0..head_dim / 4).map(move |pair| (half, pair)));
        let frequencies = pairs().map(|(half, pair)| libm::powf(base as f32, exponent(half, pair)).recip()).collect();
        let axes = pairs().map(|(half, _)| axes[half]).collect();
        Ok(Some(self.add_rope(Rope { interleaved, frequencies, axes, long_context: None, magnitude: 1.0, lag: 0 })))
    }

    /// Describes each layer, with names relative to `v.blk.N.` and to item N of the module list `list`.
    pub fn each_tower_layer(&mut self, list: &str, layer: impl FnMut(&mut Self, usize) -> Layer) -> Vec<Layer> {
        self.each_layer_under("v.blk", list, layer)
    }

    /// The projection of patches, from a convolution, or from a linear module whose inputs have the channels last.
    pub fn patch_projection(&mut self, module: &str, size: usize, is_convolution: bool, bias: bool) -> PatchEmbedding {
        let (hidden, inputs) = (self.hidden, CHANNELS * size * size);
        let transform = if is_convolution { Transform::NONE } else { Transform::columns(channels_first(size)) };
        let linear = self.linear_as("v.patch_embd", module, [hidden, inputs], bias, transform);
        self.store_as(linear.weight, Role::Precise, &[hidden, CHANNELS, size, size]);
        if is_convolution {
            self.reshape_parameter(linear.weight, &[hidden, CHANNELS, size, size]);
        }
        PatchEmbedding { frames: 1, pre_norm: None, projections: vec![linear], post_norm: None }
    }

    /// A square grid of position embeddings.
    pub fn position_grid(&mut self, module: &str, side: usize, kind: PositionKind) -> PatchPositions {
        PatchPositions { table: self.f32_table("v.position_embd", module, side * side), side, kind }
    }

    /// The side of the grid of position embeddings, of which the setting `name` is the square.
    pub fn position_side(&mut self, name: &str) -> Result<usize> {
        Ok(self.size_or_stored(name, "v.position_embd.weight", 0)?.isqrt())
    }

    /// Reads the image processor's settings. `resample` is its filter if the source names none.
    pub fn processing(&mut self, sizing: Sizing, resample: Resample) -> Result<ImageProcessing> {
        for step in ["do_resize", "do_rescale"] {
            self.require_config(&format!("image_processor.{step}"), true)?;
        }
        self.config_value("image_processor.do_center_crop").require_absent_or(false)?;
        self.config_value("image_processor.rescale_factor").require_absent_or(1.0 / 255.0)?;
        let default = RESAMPLES.iter().find(|(_, known)| *known == resample).map(|&(number, _)| number);
        let setting = self.setting("vision.preproc_resample", "image_processor.resample").or_value(default);
        let known = RESAMPLES.into_iter().find(|(number, _)| setting.value == *number);
        let (number, resample) = known.ok_or_else(|| setting.bad("1 (Lanczos), 2 (bilinear) or 3 (bicubic)"))?;
        self.set_gguf("vision.preproc_resample", number);
        self.set_config("image_processor.resample", number);

        let normalizes = self.config_value("image_processor.do_normalize").or_value(true).flag()?;
        self.set_config("image_processor.do_normalize", true);
        let mut per_channel = |name: &str, neutral: f32, read: fn(&Setting) -> Result<f64>| {
            let (key, name) = (format!("vision.{name}"), format!("image_processor.{name}"));
            let given = self.setting(&key, &name).per_layer(CHANNELS, |item| Ok(read(item)? as f32));
            let values = if normalizes { given? } else { vec![neutral; CHANNELS] };
            self.set_config(&name, values.iter().map(|&value| decimal(value)).collect::<Json>());
            self.set_gguf(&key, values.clone());
            Result::Ok([values[0], values[1], values[2]])
        };
        let mean = per_channel("image_mean", 0.0, Setting::positive_or_zero)?;
        Ok(ImageProcessing { sizing, resample, mean, std: per_channel("image_std", 1.0, Setting::positive)? })
    }

    /// A tower's blueprint. `norms` come before and after the layers.
    pub fn tower(&self, tower: Tower, layers: Vec<Layer>, [norm, final_norm]: [Option<Norm>; 2]) -> Blueprint {
        let embedding = Embedding { norm, ..Embedding::of(tower.patches.projections[0].weight) };
        Blueprint { final_norm, tower: Some(Box::new(tower)), ..self.encoder(embedding, layers) }
    }
}

impl Tower {
    /// A tower with no learned positions, whose connector is still to be set.
    pub(crate) fn new(
        [patch_size, merge, output]: [usize; 3],
        patches: PatchEmbedding,
        processing: ImageProcessing,
        markup: &'static ImageMarkup,
    ) -> Self {
        Self {
            patch_size,
            merge,
            patches,
            positions: None,
            ropes_halves_apart: false,
            clamps: Vec::new(),
            connector: Vec::new(),
            deepstack: Vec::new(),
            output,
            image_attention: ImageAttention::Causal,
            processing,
            markup,
        }
    }
}

/// From a patch's `[rows, columns, channels]` to `[channels, rows, columns]`.
pub(crate) fn channels_first(size: usize) -> Order {
    Order::Swapped { skip: 0, groups: 1, outer: size * size, inner: CHANNELS, run: 1 }
}
