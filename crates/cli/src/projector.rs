//! Finds a model's vision tower: named by `--mmproj`, in its own file, beside it, or in its checkpoint.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use packwise_arch::{Description, bundles_tower};
use packwise_engine::{Options, Projector};
use packwise_generation::{DEFAULT_MAX_IMAGE_TOKENS, Vision};
use packwise_gguf::Gguf;
use packwise_hub::Located;
use packwise_text::Tokenizer;

use crate::source::{self, Needs};

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Images")]
pub(crate) struct VisionArgs {
    /// The multimodal projector: a file, or owner/repo:file.gguf [default: the one beside the model]
    #[arg(long, value_name = "FILE")]
    pub mmproj: Option<String>,

    /// Scale an image down to at most this many tokens, if the model can take other sizes
    #[arg(long, value_name = "N", default_value_t = NonZeroUsize::new(DEFAULT_MAX_IMAGE_TOKENS).expect("it is not 0"))]
    image_max_tokens: NonZeroUsize,
}

/// Where a tower is. Nothing of it has been fetched or read yet.
#[derive(Clone)]
pub(crate) enum TowerSource {
    /// A MODEL argument that names a file with a tower.
    Named(String),
    Bundled(PathBuf),
    Checkpoint(PathBuf),
}

impl TowerSource {
    /// The tower that goes with MODEL, whose open file is `file`.
    pub(crate) fn of(model: &str, file: &Gguf) -> Result<Option<Self>> {
        if !Description::from_gguf(file).is_ok_and(|description| description.may_have_projector()) {
            return Ok(None);
        }
        if bundles_tower(file) {
            return Ok(Some(Self::Bundled(file.path().to_owned())));
        }
        Ok(match source::resolve(model, Needs::Container)?.located {
            Located::Checkpoint(folder) => {
                packwise_convert::has_vision_tower(&folder)?.then_some(Self::Checkpoint(folder))
            }
            Located::Gguf(_) => source::find_projector(model)?.map(Self::Named),
        })
    }

    /// Downloads or converts it first if need be.
    pub(crate) fn open(&self) -> Result<Gguf> {
        match self {
            Self::Named(name) => source::open_projector(name),
            Self::Bundled(path) => Ok(Gguf::open(path)?),
            Self::Checkpoint(folder) => Ok(Gguf::open(source::converted_projector(folder)?)?),
        }
    }
}

/// What is needed to load a model's projector when the first image comes.
pub(crate) struct LazyVision {
    source: TowerSource,
    lora: Option<PathBuf>,
    max_tokens: usize,
}

impl VisionArgs {
    /// `None` if the model has no projector.
    pub(crate) fn find(&self, model: &str, file: &Gguf, lora: Option<&Path>) -> Result<Option<LazyVision>> {
        let source = match &self.mmproj {
            Some(name) => Some(TowerSource::Named(name.clone())),
            None => TowerSource::of(model, file)?,
        };
        let (lora, max_tokens) = (lora.map(Path::to_owned), self.image_max_tokens.get());
        Ok(source.map(|source| LazyVision { source, lora, max_tokens }))
    }

    /// Finds and loads the projector, or says that the model cannot see.
    pub(crate) fn load(
        &self,
        model: &str,
        file: &Gguf,
        lora: Option<&Path>,
        options: &Options,
        tokenizer: &Tokenizer,
    ) -> Result<Vision> {
        let description = Description::from_gguf(file)?;
        let lazy = self
            .find(model, file, lora)?
            .ok_or_else(|| anyhow!(packwise_generation::cannot_see(model, &description)))?;
        lazy.load(&lazy.open()?, &description, options, tokenizer)
    }
}

impl LazyVision {
    pub(crate) fn open(&self) -> Result<Gguf> {
        self.source.open()
    }

    pub(crate) fn load(
        &self,
        file: &Gguf,
        model: &Description,
        options: &Options,
        tokenizer: &Tokenizer,
    ) -> Result<Vision> {
        let load = || {
            let adapter = self.lora.as_deref().map(|path| packwise_convert::read_tower_adapter(path, file, model));
            let projector = Projector::load(file, model, options, adapter.transpose()?.flatten().as_ref())?;
            anyhow::Ok(Vision::new(projector, tokenizer, self.max_tokens)?)
        };
        load().with_context(|| format!("cannot use the projector {}", file.path().display()))
    }
}
