//! Turns MODEL arguments into the models to serve, and names them.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Result, ensure};
use packwise_arch::Description;
use packwise_gguf::Gguf;
use packwise_server::ModelSpec;
use packwise_text::Tokenizer;

use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs, Opened};
use crate::speculation::SpeculationArgs;
use crate::terminal::one_line;
use crate::{exit, modelfile};

/// The flags that say how a model is opened.
pub(super) struct ModelOpener {
    pub vision: VisionArgs,
    pub speculation: SpeculationArgs,
    pub runtime: RuntimeArgs,
    pub context: Option<usize>,
}

/// Open files by their canonical paths, so that one that is served under several names is mapped once.
#[derive(Default)]
pub(super) struct OpenFiles(HashMap<PathBuf, Gguf>);

impl OpenFiles {
    pub fn open(&mut self, model: &str) -> Result<Opened> {
        let mut opened = source::open_named(model, Needs::WeightsAndTokenizer)?;
        let path = opened.file.path().canonicalize().unwrap_or_else(|_| opened.file.path().to_owned());
        opened.file = self.0.entry(path).or_insert(opened.file).clone();
        Ok(opened)
    }
}

impl ModelOpener {
    /// The models that the command line names. A folder of several models stands for all of them.
    pub fn open_arguments(&self, arguments: &[String], files: &mut OpenFiles) -> Result<Vec<ModelSpec>> {
        let mut specs = Vec::new();
        for (index, model) in arguments.iter().enumerate() {
            if arguments[..index].contains(model) {
                return Err(exit::usage(format!("{} is named twice", one_line(model))));
            }
            if Path::new(model).is_dir() {
                specs.extend(self.open_folder(model, files)?);
            } else {
                specs.push(self.open_argument(model, files)?);
            }
        }
        // A model may be named both by itself and through its folder.
        let mut seen = HashSet::new();
        specs.retain(|spec| seen.insert(spec.alias.clone()));
        // Models that would share a name are served under what was typed.
        let names: Vec<String> = specs.iter().map(|spec| spec.name.clone()).collect();
        for spec in &mut specs {
            if names.iter().filter(|&name| *name == spec.name).count() > 1 {
                spec.name = spec.alias.clone();
            }
        }
        Ok(specs)
    }

    /// The model that MODEL has opened, under its default names, with its MTP block and what its Modelfile says.
    pub fn spec(&self, model: &str, opened: Opened) -> Result<ModelSpec> {
        let mut spec = ModelSpec::new(opened.name, model, opened.file);
        spec.more_aliases = shorter_names(&spec.name);
        spec.more_aliases.push(file_stem(model));
        spec.mtp_file = self.speculation.mtp_file(model, &spec.file)?;
        if let Some(layers) = &opened.ollama {
            spec.settings = modelfile::settings(&spec.name, layers, &spec.file)?;
            // The flags come before the Modelfile.
            spec.settings.context = spec.settings.context.filter(|_| self.context.is_none());
            spec.settings.adapter.take_if(|_| self.runtime.lora.is_some());
        }
        Ok(spec)
    }

    /// Gives a model `mmproj`, or else the projector that goes with MODEL, if there is one.
    pub fn add_projector(
        &self,
        spec: &mut ModelSpec,
        model: &str,
        mmproj: Option<String>,
        adapter: Option<&Path>,
    ) -> Result<()> {
        let (mut flags, is_named) = (self.vision.clone(), mmproj.is_some());
        flags.mmproj = mmproj;
        let Some(vision) = flags.find(model, &spec.file, adapter)?.map(Arc::new) else { return Ok(()) };
        if is_named {
            // A projector that the user has named must fail now, and not at the first image.
            let (description, tokenizer) = (Description::from_gguf(&spec.file)?, Tokenizer::from_gguf(&spec.file)?);
            vision.load(&vision.open()?, &description, &self.runtime.options(None), &tokenizer)?;
        }
        let opener = vision.clone();
        spec.projector = Some(Arc::new(move || opener.open().map_err(|error| format!("{error:#}"))));
        spec.vision = Some(Arc::new(move |model, options, tokenizer| {
            let loaded = vision.open().and_then(|file| {
                file.watch();
                vision.load(&file, model, options, tokenizer)
            });
            loaded.map_err(|error| format!("{error:#}"))
        }));
        Ok(())
    }

    fn open_argument(&self, model: &str, files: &mut OpenFiles) -> Result<ModelSpec> {
        let mut spec = self.spec(model, files.open(model)?)?;
        self.add_projector(&mut spec, model, self.vision.mmproj.clone(), self.runtime.lora.as_deref())?;
        Ok(spec)
    }

    /// The model that `run` would take from the folder comes first, and also answers to the folder's name.
    fn open_folder(&self, folder: &str, files: &mut OpenFiles) -> Result<Vec<ModelSpec>> {
        let (models, default) = (source::models_in(Path::new(folder))?, source::resolve(folder, Needs::Container).ok());
        let takes_one = self.runtime.lora.is_some() || self.vision.mmproj.is_some();
        if takes_one || models.is_empty() || (models.len() == 1 && default.is_some()) {
            return Ok(vec![self.open_argument(folder, files)?]);
        }
        let mut specs = Vec::new();
        for model in &models {
            let is_default = default.as_ref().is_some_and(|default| default.located.path() == Path::new(model));
            match self.open_argument(model, files).and_then(runnable) {
                Ok(mut spec) if is_default => {
                    spec.more_aliases.extend([folder.to_owned(), file_stem(folder)]);
                    specs.insert(0, spec);
                }
                Ok(spec) => specs.push(spec),
                Err(error) => tracing::warn!("{}", one_line(&format!("{model} is not served: {error:#}"))),
            }
        }
        ensure!(!specs.is_empty(), "none of the models in {folder} can be served");
        Ok(specs)
    }
}

/// Refuses a file that the engine cannot run, such as an adapter or a model of an unknown architecture.
pub(super) fn runnable(spec: ModelSpec) -> Result<ModelSpec> {
    Description::from_gguf(&spec.file)?;
    Ok(spec)
}

/// A name without its owner, its tag, or both. A request may use one that belongs to only one model.
pub(super) fn shorter_names(name: &str) -> Vec<String> {
    let (place, tag) = name.split_at(name.rfind(':').unwrap_or(name.len()));
    let base = place.rsplit(['/', '\\']).next().unwrap_or(place);
    vec![place.to_owned(), base.to_owned(), format!("{base}{tag}")]
}

/// A file's or folder's name without directory or suffix. For a conversion or a snapshot it is a hash.
fn file_stem(model: &str) -> String {
    let path = Path::new(model);
    if path.file_name().is_some() && path.exists() { packwise_hub::file_stem(path) } else { model.to_owned() }
}
