//! Turns MODEL arguments into the models to serve, and names them.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::Result;
use packwise_arch::Description;
use packwise_gguf::{Gguf, ShardName};
use packwise_hub::{Hub, Located};
use packwise_server::ModelSpec;
use packwise_text::Tokenizer;

use crate::exit;
use crate::projector::VisionArgs;
use crate::runtime::RuntimeArgs;
use crate::source::{self, Needs};
use crate::speculation::SpeculationArgs;

pub(super) struct ModelRequest<'a> {
    /// A MODEL argument.
    pub model: &'a str,
    pub mmproj: Option<&'a str>,
    /// For the part of the adapter that belongs to the projector.
    pub adapter: Option<&'a Path>,
}

#[derive(Clone)]
pub(super) struct ModelOpener {
    vision: VisionArgs,
    speculation: SpeculationArgs,
    runtime: RuntimeArgs,
    /// By canonical path, so that a file that is served under several names is mapped once.
    files: HashMap<PathBuf, Gguf>,
}

impl ModelOpener {
    pub fn new(vision: &VisionArgs, speculation: &SpeculationArgs, runtime: &RuntimeArgs) -> Self {
        Self {
            vision: vision.clone(),
            speculation: speculation.clone(),
            runtime: runtime.clone(),
            files: HashMap::new(),
        }
    }

    /// The models that the command line names. A folder of several GGUF models stands for all of them.
    pub fn open_arguments(&mut self, arguments: &[String]) -> Result<Vec<ModelSpec>> {
        let mut specs = Vec::new();
        for (index, model) in arguments.iter().enumerate() {
            if arguments[..index].contains(model) {
                return Err(exit::usage(format!("{model:?} is named twice")));
            }
            match gguf_models_in(model) {
                files if files.len() > 1 || is_checkpoint(model) && !files.is_empty() => {
                    specs.extend(self.open_folder(model, &files)?);
                }
                _ => specs.push(self.open_argument(model)?),
            }
        }
        // Models that would share a name are served under what was typed.
        let names: Vec<String> = specs.iter().map(|spec| spec.name.clone()).collect();
        for spec in &mut specs {
            if names.iter().filter(|&name| *name == spec.name).count() > 1 {
                spec.name = spec.alias.clone();
            }
        }
        let mut seen = std::collections::HashSet::new();
        specs.retain(|spec| seen.insert(spec.name.clone()));
        Ok(specs)
    }

    pub fn file(&mut self, model: &str) -> Result<Gguf> {
        let file = source::open(model, Needs::WeightsAndTokenizer)?;
        let path = file.path().canonicalize().unwrap_or_else(|_| file.path().to_owned());
        Ok(self.files.entry(path).or_insert(file).clone())
    }

    /// The model in `file`, with its projector and MTP block, under its default names.
    pub fn spec(&self, request: &ModelRequest, file: Gguf) -> Result<ModelSpec> {
        let ModelRequest { model, mmproj, adapter } = *request;
        let mut vision_args = self.vision.clone();
        vision_args.mmproj = mmproj.map(str::to_owned);
        let vision = vision_args.find(model, &file, adapter)?;
        let mut spec = ModelSpec::new(served_name(model), model, file);
        spec.more_aliases.push(short_name(model).to_owned());
        spec.mtp_file = self.speculation.mtp_file(model, &spec.file)?;
        let Some(vision) = vision.map(Arc::new) else { return Ok(spec) };
        if mmproj.is_some() {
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
        Ok(spec)
    }

    fn open_argument(&mut self, model: &str) -> Result<ModelSpec> {
        let file = self.file(model)?;
        self.spec(
            &ModelRequest { model, mmproj: self.vision.mmproj.as_deref(), adapter: self.runtime.lora.as_deref() },
            file,
        )
    }

    /// `files` are the folder's GGUF models. The one that `run` would take comes first, and answers to the folder's name.
    fn open_folder(&mut self, folder: &str, files: &[PathBuf]) -> Result<Vec<ModelSpec>> {
        let default = Hub::from_env().locate(folder).ok();
        let is_single = self.runtime.lora.is_some() || self.vision.mmproj.is_some();
        if is_single || matches!(default, Some(Located::Checkpoint(_))) {
            let spec = self.open_argument(folder)?;
            let chosen = match default {
                Some(Located::Gguf(path)) => format!("{:?}", path.file_name().unwrap_or_default()),
                _ => "its checkpoint".to_owned(),
            };
            tracing::info!(
                "{folder:?} holds several models, and only {chosen} is served; name a file to serve another"
            );
            return Ok(vec![spec]);
        }
        let mut specs = Vec::new();
        for path in files {
            let opened = self.open_argument(&path.to_string_lossy());
            match opened.and_then(|spec| Ok(Description::from_gguf(&spec.file).map(|_| spec)?)) {
                Ok(mut spec) if default.as_ref().is_some_and(|default| default.path() == path) => {
                    spec.more_aliases.extend([folder, short_name(folder)].map(str::to_owned));
                    specs.insert(0, spec);
                }
                Ok(spec) => specs.push(spec),
                Err(error) => tracing::warn!("{path:?} is not served: {error:#}"),
            }
        }
        anyhow::ensure!(!specs.is_empty(), "none of the GGUF files in {folder:?} can be served");
        Ok(specs)
    }
}

/// The GGUF models in a folder and below it, without projectors and draft models. Anything but a folder has none.
fn gguf_models_in(folder: &str) -> Vec<PathBuf> {
    // No model has this tag, so the refusal lists them all.
    match Path::new(folder).is_dir().then(|| Hub::from_env().locate(&format!("{folder}:*"))) {
        Some(Err(packwise_hub::Error::Choose { choices, .. })) => {
            choices.iter().map(|file| Path::new(folder).join(file)).collect()
        }
        _ => Vec::new(),
    }
}

fn is_checkpoint(folder: &str) -> bool {
    Path::new(folder).is_dir() && matches!(Hub::from_env().locate(folder), Ok(Located::Checkpoint(_)))
}

fn served_name(model: &str) -> String {
    short_name(model).to_owned()
}

/// A file's or folder's name without directory or suffix, or a repository as typed.
fn short_name(model: &str) -> &str {
    let path = Path::new(model);
    let Some(name) = path.file_name().and_then(|name| name.to_str()).filter(|_| path.exists()) else { return model };
    ShardName::parse(name).map_or(name.strip_suffix(".gguf").unwrap_or(name), |shard| shard.stem())
}
