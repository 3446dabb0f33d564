//! Describes the vision tower of a projector file (mmproj), of a model's own file, or of a checkpoint.

mod layout;

use std::collections::HashSet;

use packwise_gguf::Gguf;
use serde_json::{Map, Value as Json};

pub(crate) use self::layout::ProjectorFile;
use crate::blueprint::Tower;
use crate::checkpoint::{self, Checkpoint};
use crate::describer::{Describer, Source};
use crate::description::{check_shape, shape_of};
use crate::families::{Class, towers};
use crate::{Conversion, Description, Error, Result};

/// Add the settings of a checkpoint's image processor to its config under this name.
pub const IMAGE_PROCESSOR_SETTINGS: &str = "image_processor";

/// Prefixes of the tensors of an audio tower.
const AUDIO: [&str; 2] = ["a.", "mm.a."];

/// Whether a file holds nothing but a projector.
pub fn is_projector(file: &Gguf) -> bool {
    let text = |key| file.metadata().optional::<&str>(key).unwrap_or(None);
    text("general.architecture") == Some("clip") || matches!(text("general.type"), Some("mmproj" | "projector"))
}

/// Whether a language model's file holds its vision tower too, as Ollama's do.
pub fn bundles_tower(file: &Gguf) -> bool {
    !is_projector(file) && file.tensors().iter().any(|tensor| tensor.name().starts_with("v."))
}

impl Description {
    /// Describes the vision tower in a projector file, or in a model's file that [bundles](bundles_tower) one. If `model`
    /// is given, it is refused unless it goes with that language model.
    pub fn projector(file: &Gguf, model: Option<&Self>) -> Result<Self> {
        let layout = ProjectorFile::new(file)?;
        let projector = towers::by_name(&layout.projector_type()?)?;
        let fits = |(architecture, _): &&(&str, Class)| model.is_none_or(|model| model.architecture == *architecture);
        let Some((_, class)) = projector.classes.iter().find(fits) else {
            let architecture = model.map_or("", Self::architecture);
            return Err(Error::ForeignProjector(format!("a {} tower does not go with {architecture}", projector.name)));
        };
        let mut description = Describer::run_tower(projector, class, Source::Gguf(file), Some(&layout), model)?;
        description.locate_tower(&layout)?;
        model.map_or(Ok(()), |model| description.check_fit(model))?;
        Ok(description)
    }

    /// Describes the vision tower that the config of a multimodal class stands for, with its
    /// [image processor's settings](IMAGE_PROCESSOR_SETTINGS).
    pub fn projector_from_config(config: &Json) -> Result<Self> {
        describe(&Checkpoint::of_tower(config, [])?)
    }

    /// The parts that only a [projector](Self::projector) has.
    pub fn tower(&self) -> Option<&Tower> {
        self.blueprint.tower.as_deref()
    }

    /// Whether there are projectors for language models of this architecture.
    pub fn may_have_projector(&self) -> bool {
        towers::serves(self.architecture)
    }

    fn locate_tower(&mut self, layout: &ProjectorFile) -> Result<()> {
        for link in &mut self.links {
            let tensor = layout.tensor(&link.tensor).ok_or_else(|| Error::MissingTensor(link.tensor.clone()))?;
            check_shape(tensor.name(), &shape_of(tensor), link.stored_shape())?;
            if tensor.name() != link.tensor {
                link.storage.usual_name = Some(std::mem::replace(&mut link.tensor, tensor.name().to_owned()));
            }
        }
        let used: HashSet<&str> = self.links.iter().map(|link| link.tensor.as_str()).collect();
        let is_ignored = |name: &str| AUDIO.into_iter().chain(self.unlinked()).any(|prefix| name.starts_with(prefix));
        let unused: Vec<&str> = layout.tower_names().filter(|name| !used.contains(name) && !is_ignored(name)).collect();
        if unused.is_empty() { Ok(()) } else { Err(Error::unused(unused)) }
    }

    fn check_fit(&self, model: &Self) -> Result<()> {
        // A Qwen3-VL tower can have the same type and width as a Qwen3.5 tower, which has no deepstack layers. A count
        // of 0 means that a Qwen3-VL file does not state it, and then any number is accepted.
        let deepstack = match model.metadata.optional::<usize>(&format!("{}.n_deepstack_layers", model.architecture)) {
            Ok(Some(count)) => (count > 0).then_some(count),
            _ => Some(0),
        };
        let (tower, model) = (self.tower().expect("a projector has a tower"), &model.blueprint);
        let problem = if tower.output != model.hidden {
            format!("it gives embeddings of width {}, and the model takes {}", tower.output, model.hidden)
        } else if let Some(count) = deepstack.filter(|&count| count != tower.deepstack.len()) {
            format!("it has {} deepstack layers, and the model takes {count}", tower.deepstack.len())
        } else if tower.deepstack.len() >= model.layers.len() {
            format!("it adds to {} layers, and the model has {}", tower.deepstack.len(), model.layers.len())
        } else {
            return Ok(());
        };
        Err(Error::ForeignProjector(problem))
    }
}

impl Conversion {
    /// Plans the projector file of a multimodal checkpoint. `config` is as [`Description::projector_from_config`] takes it.
    pub fn projector<'a>(config: &Json, tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Result<Self> {
        let checkpoint = Checkpoint::of_tower(config, tensors)?;
        Self::of(describe(&checkpoint)?, &checkpoint, check_shape)
    }
}

fn describe(checkpoint: &Checkpoint) -> Result<Description> {
    let (projector, class) = towers::by_model_type(checkpoint.class.model_type)?;
    Describer::run_tower(projector, class, Source::Checkpoint(checkpoint), None, None)
}

impl<'a> Checkpoint<'a> {
    /// The tower's share of a multimodal checkpoint. A nested setting is named by its path, with dots.
    fn of_tower(config: &Json, tensors: impl IntoIterator<Item = (&'a str, &'a [usize])>) -> Result<Self> {
        let (_, class) = towers::by_model_type(config["model_type"].as_str().unwrap_or_default())?;
        let mut settings = Map::new();
        flatten("", &serde_json::from_str(class.defaults).expect("defaults are valid JSON"), &mut settings);
        flatten("", config, &mut settings);
        let tensors = tensors.into_iter().filter(|(name, _)| checkpoint::is_vision(name));
        let tensors = tensors.map(|(name, shape)| (checkpoint::canonical_name(name, class), (name, shape))).collect();
        Ok(Self { is_live: false, class, config: settings, tensors })
    }
}

fn flatten(prefix: &str, object: &Json, settings: &mut Map<String, Json>) {
    for (name, value) in object.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
        flatten(&format!("{prefix}{name}."), value, settings);
        settings.insert(format!("{prefix}{name}"), value.clone());
    }
}

/// Makes nested objects of settings that are named by their paths.
pub(crate) fn nest(settings: Map<String, Json>) -> Map<String, Json> {
    let mut root = Json::Object(Map::new());
    for (path, value) in settings {
        *path.split('.').fold(&mut root, |object, name| &mut object[name]) = value;
    }
    let Json::Object(root) = root else { unreachable!("the root stays an object") };
    root
}
