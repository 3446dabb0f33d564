//! A tower's keys and tensors under the names that llama.cpp's converter gives them today, whoever wrote the file.

use packwise_gguf::{Gguf, Metadata, Tensor, Value};

use super::{bundles_tower, is_projector};
use crate::{Error, Result};

/// What Ollama bundles with each architecture.
struct Bundle {
    architectures: &'static [&'static str],
    projector: &'static str,
    /// Parts of the usual names of tensors, and Ollama's.
    renamed: &'static [(&'static str, &'static str)],
    mean: [f32; 3],
    std: [f32; 3],
}

const BUNDLES: &[Bundle] = &[
    Bundle {
        architectures: &["qwen3vl", "qwen3vlmoe", "qwen35", "qwen35moe"],
        projector: "qwen3vl_merger",
        renamed: &[
            ("v.position_embd.", "v.pos_embed."),
            ("v.patch_embd.", "v.patch_embed."),
            ("v.post_ln.", "v.merger.norm."),
            ("mm.0.", "v.merger.linear_fc1."),
            ("mm.2.", "v.merger.linear_fc2."),
            (".ffn_up.", ".mlp.linear_fc1."),
            (".ffn_down.", ".mlp.linear_fc2."),
            (".ln1.", ".norm1."),
            (".ln2.", ".norm2."),
            (".fc1.", ".linear_fc1."),
            (".fc2.", ".linear_fc2."),
        ],
        mean: [0.5; 3],
        std: [0.5; 3],
    },
    Bundle {
        architectures: &["gemma3"],
        projector: "gemma3",
        renamed: &[
            ("v.patch_embd.", "v.patch_embedding."),
            ("v.position_embd.", "v.position_embedding."),
            ("v.post_ln.", "v.post_layernorm."),
            (".ln1.", ".layer_norm1."),
            (".ln2.", ".layer_norm2."),
            (".attn_out.", ".attn_output."),
            (".ffn_up.", ".mlp.fc1."),
            (".ffn_down.", ".mlp.fc2."),
            ("mm.", "mm.mm_"),
        ],
        mean: [0.5; 3],
        std: [0.5; 3],
    },
    Bundle { architectures: &["gemma4"], projector: "gemma4v", renamed: &[], mean: [0.0; 3], std: [1.0; 3] },
    Bundle {
        architectures: &["mistral3"],
        projector: "pixtral",
        renamed: &[
            ("v.patch_embd.", "v.patch_conv."),
            ("v.pre_ln.", "v.encoder_norm."),
            (".attn_out.", ".attn_output."),
            (".ln1.", ".attn_norm."),
            (".ln2.", ".ffn_norm."),
            ("mm.1.", "mm.linear_1."),
            ("mm.2.", "mm.linear_2."),
            ("mm.patch_merger.", "mm.patch_merger.merging_layer."),
            ("mm.input_norm.", "mm.norm."),
        ],
        mean: [0.481_454_66, 0.457_827_5, 0.408_210_73],
        std: [0.268_629_54, 0.261_302_6, 0.275_777_1],
    },
];

/// The keys that are taken from Ollama's files: the name after the architecture there, and after `clip.vision.` here.
const BUNDLED_KEYS: &[(&str, &str)] = &[
    ("vision.block_count", "block_count"),
    ("vision.embedding_length", "embedding_length"),
    ("vision.attention.head_count", "attention.head_count"),
    ("vision.attention.layer_norm_epsilon", "attention.layer_norm_epsilon"),
    ("vision.image_size", "image_size"),
    ("vision.patch_size", "patch_size"),
    ("vision.num_channels", "num_channels"),
    ("vision.image_mean", "image_mean"),
    ("vision.image_std", "image_std"),
    ("vision.rope.freq_base", "rope.freq_base"),
    ("vision.projector.scale_factor", "projector.scale_factor"),
    ("vision.spatial_merge_size", "spatial_merge_size"),
    ("spatial_merge_size", "spatial_merge_size"),
    ("vision.shortest_edge", "image_min_pixels"),
    ("vision.longest_edge", "image_max_pixels"),
];

pub(crate) struct ProjectorFile<'a> {
    file: &'a Gguf,
    /// The keys that start with `clip.`.
    pub settings: Metadata,
    bundle: Option<&'static Bundle>,
    /// Ollama numbers the deepstack mergers, where llama.cpp names each by its layer.
    deepstack_layers: Vec<i128>,
    /// Early files call an MLP's first projection `ffn_down`, and its second `ffn_up`.
    swaps_mlp: bool,
}

impl<'a> ProjectorFile<'a> {
    pub fn new(file: &'a Gguf) -> Result<Self> {
        let own = file.metadata().iter().filter(|(key, _)| key.starts_with("clip."));
        let settings = own.map(|(key, value)| (key, value.clone())).collect();
        let mut layout = Self { file, settings, bundle: None, deepstack_layers: Vec::new(), swaps_mlp: false };
        let architecture = file.metadata().optional::<&str>("general.architecture").unwrap_or(None).unwrap_or_default();
        if bundles_tower(file) {
            let bundle = BUNDLES.iter().find(|bundle| bundle.architectures.contains(&architecture));
            layout.unbundle(architecture, bundle.ok_or_else(|| Error::UnknownBundle(architecture.into()))?);
        } else if !is_projector(file) {
            return Err(Error::NotAProjector);
        }
        let hidden = layout.settings.get("clip.vision.embedding_length").and_then(Value::as_integer);
        let up = file.tensor("v.blk.0.ffn_up.weight");
        layout.swaps_mlp = up.is_some_and(|up| hidden == Some(up.rows() as i128) && up.row_len() != up.rows());
        Ok(layout)
    }

    pub fn is_bundled(&self) -> bool {
        self.bundle.is_some()
    }

    pub fn projector_type(&self) -> Result<String> {
        let text = |key| self.settings.optional::<&str>(key).unwrap_or(None);
        match text("clip.projector_type").or(text("clip.vision.projector_type")) {
            _ if self.settings.get("clip.has_vision_encoder") == Some(&Value::Bool(false)) => Err(Error::NoVisionTower),
            Some(name) => Ok(name.to_owned()),
            None if self.settings.get("clip.has_audio_encoder").is_some() => Err(Error::NoVisionTower),
            None => Err(Error::MissingSetting("clip.projector_type".into())),
        }
    }

    /// The tensor that usually has this name.
    pub fn tensor(&self, usual: &str) -> Option<&'a Tensor> {
        let mut name = usual.to_owned();
        if self.swaps_mlp {
            name = if name.contains(".ffn_up.") {
                name.replace(".ffn_up.", ".ffn_down.")
            } else {
                name.replace(".ffn_down.", ".ffn_up.")
            };
        }
        let Some(bundle) = self.bundle.filter(|_| self.file.tensor(&name).is_none()) else {
            return self.file.tensor(&name);
        };
        for (index, layer) in self.deepstack_layers.iter().enumerate() {
            name = name.replace(&format!("v.deepstack.{layer}."), &format!("v.deepstack_merger.{index}."));
        }
        self.file.tensor(&bundle.renamed.iter().fold(name, |name, (usual, theirs)| name.replace(usual, theirs)))
    }

    /// The names in the file of all tensors but a language model's.
    pub fn tower_names(&self) -> impl Iterator<Item = &'a str> {
        let names = self.file.tensors().iter().map(|tensor| tensor.name());
        names.filter(|name| !self.is_bundled() || name.starts_with("v.") || name.starts_with("mm."))
    }

    fn unbundle(&mut self, architecture: &str, bundle: &'static Bundle) {
        let value = |key: &str| self.file.get(&format!("{architecture}.{key}"));
        self.bundle = Some(bundle);
        self.settings.set("clip.projector_type", bundle.projector);
        self.settings.set("clip.vision.image_mean", bundle.mean.to_vec());
        self.settings.set("clip.vision.image_std", bundle.std.to_vec());
        self.settings.set("clip.vision.attention.layer_norm_epsilon", 1e-6_f32);
        self.settings.set("clip.use_silu", bundle.projector == "pixtral");
        for (theirs, usual) in BUNDLED_KEYS {
            // Ollama writes 0, or an empty list, for what the checkpoint did not say.
            let is_set = |value: &&Value| match value {
                Value::Array(items) => !items.is_empty(),
                other => other.as_float() != Some(0.0),
            };
            self.settings
                .extend(value(theirs).filter(is_set).map(|value| (format!("clip.vision.{usual}"), value.clone())));
        }
        if bundle.projector != "qwen3vl_merger" {
            self.settings.remove("clip.vision.image_max_pixels");
            return;
        }
        if let Some(Value::Array(layers)) = value("vision.deepstack_visual_indexes") {
            self.deepstack_layers = layers.iter().filter_map(|layer| layer.as_integer()).collect();
        }
        let layers = value("vision.block_count").and_then(Value::as_integer).unwrap_or(0).min(u16::MAX.into());
        let flags: Vec<bool> = (0..layers).map(|layer| self.deepstack_layers.contains(&layer)).collect();
        self.settings.set("clip.vision.is_deepstack_layers", flags);
    }
}
